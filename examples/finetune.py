"""Fine-tune a pretrained language model on plain text or on conversations, with FSDP2.

    torchrun --standalone --nproc-per-node 2 finetune.py --text notes.txt --out run
    torchrun --standalone --nproc-per-node 2 finetune.py --text chats.jsonl --out run \\
        --lora 8 --lr 5e-4 --bf16

If that stalls, this machine's name may not resolve: add --local-addr 127.0.0.1 after torchrun.

The same command resumes from the last checkpoint in --out. At the end, OUT/model holds weights that
transformers loads, and OUT/report.json the losses and each rank's memory. Copy finetune_data.py
along with this file.
"""

import argparse
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import finetune_data as data
import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from filelock import FileLock, Timeout
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from everyrank import current_device, init_distributed

FORMAT_VERSION = 3
FORMAT_1_IMPLIES = {"chat": False, "lora": None, "bf16": False}
SCRATCH = ".finetune-partial"  # Everything is written in this folder of --out, and then renamed.
LOCK = ".finetune-lock"
Run = dict[str, Any]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < 1e30:  # Beyond that, AdamW's own arithmetic may overflow.
        raise argparse.ArgumentTypeError(f"needs a small positive number, as 5e-5 is, not {text!r}")
    return float(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, help="plain text, or JSON Lines of chat messages")
    add("--out", type=Path, required=True, help="a folder that all ranks can see")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a causal language model's name or folder (default: `%(default)s`)",
    )
    add("--steps", type=positive, default=100, help="optimizer steps in all (default: 100)")
    add("--batch-size", type=positive, default=8, help="examples a step, on all ranks (default: 8)")
    add("--length", type=positive, default=128, help="most tokens in an example (default: 128)")
    add("--lr", type=rate, default=5e-5, help="AdamW's learning rate (default: 5e-5)")
    add("--lora", type=positive, metavar="RANK", help="train only LoRA adapters of this rank")
    add("--bf16", action="store_true", help="compute in bfloat16; updates stay in float32")
    add(
        "--save-every",
        type=positive,
        default=25,
        metavar="STEPS",
        help="save that often (default: 25)",
    )
    add("--ddp", action="store_true", help="replicate the model, to compare with sharding it")
    return parser


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


# The model and its loss


def load_pretrained(name: str, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)  # Weights that the files lack are drawn, alike on each rank and each time.
    try:
        # Its kernels from the hub exist for some devices only, and it raises on the others.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_kernels=False
        )
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: --model {name} is no causal language model's name or folder:\n{error}")


def add_adapters(model: Any, rank: int) -> Any:
    import peft

    torch.manual_seed(0)  # Adapters begin partly random, and fully_shard broadcasts nothing.
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return peft.get_peft_model(model, config)  # It makes them float32, on a bfloat16 model too.


def distribute(model: Any, flags: argparse.Namespace) -> Any:
    device, ranks = current_device(), dist.get_world_size()
    if ranks == 1:  # Nothing to share. DDP would still communicate, which Apple's GPU can't.
        return model.to(device)
    if flags.ddp:
        return DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    mesh = init_device_mesh(device.type, (ranks,))
    policy = MixedPrecisionPolicy(torch.bfloat16 if flags.bf16 else None, torch.float32)
    for module in list(model.modules()):
        if type(module).__name__ in (model._no_split_modules or ()):  # its transformer blocks
            fully_shard(module, mesh=mesh, mp_policy=policy)
    # The root takes the rest. That keeps a tied embedding and output layer in one unit.
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def my_loss(model: Any, batch: list[data.Example], bf16: bool) -> torch.Tensor:
    """Return a loss whose mean over the ranks is the mean over the whole batch's tokens."""
    device, ranks = current_device(), dist.get_world_size()
    inputs, targets = data.pad(batch[dist.get_rank() :: ranks])
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        logits = model(input_ids=inputs.to(device), use_cache=False).logits
    total = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten().to(device), reduction="sum"
    )
    # Ranks have unequal numbers of tokens to learn. Each knows the batch, so it can count them all.
    return total * ranks / sum(int((each.labels[1:] != data.IGNORED).sum()) for each in batch)


def mean_of_ranks(loss: torch.Tensor) -> float:
    total = loss.detach().clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    if not math.isfinite(mean := total.item() / dist.get_world_size()):
        sys.exit(
            "error: training diverged, and these weights were not saved. Lower --lr, and change "
            "--out if it has a checkpoint."
        )
    return mean


@torch.no_grad()
def held_out_loss(model: Any, batch: list[data.Example], bf16: bool) -> float:
    loss = mean_of_ranks(my_loss(model.eval(), batch, bf16))
    if hasattr(model, "reshard"):  # FSDP keeps the root gathered, for a backward pass.
        model.reshard()
    return loss


def memory_now(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, int]:
    tensors = [tensor for p in model.parameters() for tensor in (p, p.grad) if tensor is not None]
    tensors += [tensor for state in optimizer.state.values() for tensor in state.values()]
    local = [t.to_local() if isinstance(t, DTensor) else t for t in tensors]
    vendor = torch.get_device_module(current_device())
    if hasattr(vendor, "memory_reserved"):
        used = vendor.memory_reserved()
    else:  # The CPU, or a device that shares its memory, such as Apple's GPU.
        used = psutil.Process().memory_info().rss
    return {"state_bytes": sum(tensor.nbytes for tensor in local), "process_bytes": used}


# The folder of a run


def cannot_write(out: Path, error: BaseException) -> str:
    free = f" It has {shutil.disk_usage(out).free / 1e6:,.0f} MB free." if out.is_dir() else ""
    return f"error: can't write in {out}: {error}.{free} Make room, or change --out."


def on_rank_0(out: Path, write: Callable[[], None]) -> None:
    """All ranks wait for rank 0 to write, and all stop if it can't."""
    problem: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            write()
        except SystemExit as refusal:
            problem = [refusal.code]
        except Exception as error:  # safetensors and tokenizers don't raise OSError.
            problem = [cannot_write(out, error)]
            shutil.rmtree(out / SCRATCH, ignore_errors=True)
    dist.broadcast_object_list(problem)
    if problem[0]:
        sys.exit(problem[0])


def fresh_scratch(out: Path) -> Path:
    shutil.rmtree(out / SCRATCH, ignore_errors=True)
    (out / SCRATCH).mkdir(parents=True)
    return out / SCRATCH


def write_record(out: Path, run: Run) -> None:
    with (partial := fresh_scratch(out) / "run.json").open("w") as file:
        json.dump(run, file, allow_nan=False)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(out / "run.json")
    partial.parent.rmdir()


def set_aside(path: Path) -> None:
    """Free a name that we need, and keep whatever has it."""
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.kept-{n}") for n in itertools.count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        say(f"note: {path} was in the way, and may be yours. It is now {kept.name}.")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_record(out: Path) -> Run | None:
    """Return the record of the run in --out, if it holds anything. Refuse another's folder."""
    if out.is_file():
        sys.exit(f"error: {out} is a file. Name a folder with --out.")
    if all(path.name in (SCRATCH, LOCK) for path in out.glob("*")):
        return None
    try:
        run: Run = json.loads((out / "run.json").read_bytes())
        version, _ = run["settings"]["format"], run["losses"]
    except FileNotFoundError:
        sys.exit(f"error: {out} holds other files. Change --out.")
    except (OSError, ValueError, LookupError, TypeError):
        sys.exit(f"error: {out / 'run.json'} is damaged, or is not this script's. Change --out.")
    if version not in (1, 2, FORMAT_VERSION):
        sys.exit(f"error: the run in {out} has format {version}. Use the script that began it.")
    return run


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Keep other jobs out of the folder. The system frees the lock of a job that is killed."""

    def take() -> None:
        read_record(out)  # Another's folder doesn't get so much as a lock.
        out.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(out / LOCK, timeout=0))
        except Timeout:
            sys.exit(f"error: another job holds {out / LOCK}. Stop it, or change --out.")
        except (OSError, NotImplementedError) as error:  # Some clusters' file systems have none.
            say(f"note: can't lock {out}, so start no second job there: {error}")

    with ExitStack() as held:
        on_rank_0(out, take)
        yield


# Is it the same run?


def open_run(flags: argparse.Namespace, text: str) -> Run:
    """Return the record of the run in --out if these flags continue it, or begin one."""
    names = ("model", "batch_size", "length", "lr", "lora", "bf16")
    settings = {name: getattr(flags, name) for name in names}
    settings["chat"] = data.is_chat(flags.text, text)
    settings["text"] = hashlib.sha256(text.encode()).hexdigest()
    out, new = flags.out, {"settings": settings | {"format": FORMAT_VERSION}, "losses": []}

    def begin() -> None:
        if read_record(out) is None:
            write_record(out, new)

    on_rank_0(out, begin)
    if (run := read_record(out)) is None:
        sys.exit(f"error: rank {dist.get_rank()} can't see rank 0's {out}. Name a shared --out.")
    if not run["losses"]:  # It failed before its first checkpoint, so other settings lose nothing.
        return new
    stored = FORMAT_1_IMPLIES | run["settings"]
    if changed := [name for name in settings if stored.get(name) != settings[name]]:
        was = "".join(f" {name} was {stored.get(name)}." for name in changed if name != "text")
        sys.exit(f"error: the run in {out} has another {', '.join(changed)}.{was} Change --out.")
    if (done := len(run["losses"])) > flags.steps:
        sys.exit(
            f"error: the run in {out} is at step {done}, and can't go back to --steps "
            f"{flags.steps}. For a shorter run, change --out."
        )
    return run


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(f"{tuple(tensor.shape)}".encode())
        found.update(tensor.detach().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()


def refuse_model(flags: argparse.Namespace, change: str) -> NoReturn:
    sys.exit(
        f"error: --model {flags.model} has changed since the run in {flags.out} began: {change}. "
        "Put back the files that it had, or change --out."
    )


def check_contents(
    run: Run, model: Any, examples: list[data.Example], flags: argparse.Namespace
) -> None:
    """A model's name stays the same when its files are replaced."""
    found = {
        "weights": fingerprint(weight for _, weight in sorted(model.state_dict().items())),
        "tokens": fingerprint(row for example in examples for row in example),
    }
    stored = run.setdefault("fingerprints", found)  # Formats 1 and 2 began without them.
    if stored["weights"] != found["weights"]:
        refuse_model(flags, "it has other weights")
    if stored["tokens"] != found["tokens"]:
        refuse_model(flags, "its tokenizer or chat template makes other tokens of the text")


def check_first_loss(run: Run, loss: float, tokenizer: Any, flags: argparse.Namespace) -> None:
    """This sees an edited configuration too, and is the only evidence in formats 1 and 2."""
    stored = run.setdefault("held_out_before", loss)
    # Other ranks and devices round differently, and those formats kept no date for the template.
    dated = run["settings"]["format"] < 3 and "strftime_now" in str(tokenizer.chat_template)
    slack = 0.05 if flags.bf16 or dated else 1e-3
    if not math.isclose(loss, stored, rel_tol=slack, abs_tol=slack):
        refuse_model(flags, f"its held-out loss before training was {stored:.4f}, not {loss:.4f}")


# Checkpoints and the export


def training_state(model: Any, optimizer: torch.optim.Optimizer, lora: bool) -> dict[str, Any]:
    weights, moments = states.get_state_dict(model, optimizer)
    if lora:  # The frozen weights are in --model.
        weights = {name: weight for name, weight in weights.items() if "lora_" in name}
    return {"model": weights, "optimizer": moments}


def save(out: Path, state: dict[str, Any], run: Run, previous: Path | None) -> None:
    name = f"step-{len(run['losses'])}"

    def make_current() -> None:
        set_aside(out / name)
        (out / SCRATCH / name).rename(out / name)
        write_record(out, run)  # Replacing that one file makes this checkpoint the current one.
        if previous and previous.is_dir() and not previous.is_symlink():
            for file in previous.iterdir():
                if re.fullmatch(r"\.metadata|__\d+_\d+\.distcp", file.name):  # dcp's own
                    file.unlink()
            if not any(previous.iterdir()):
                previous.rmdir()

    on_rank_0(out, lambda: shutil.rmtree(out / SCRATCH, ignore_errors=True))
    try:
        dcp.save(state, checkpoint_id=out / SCRATCH / name)
    except dcp.CheckpointException as error:  # It is raised on every rank.
        cause, _ = next(iter(error.failures.values()))
        problem = cannot_write(out, cause.__context__ or cause)
        on_rank_0(out, lambda: shutil.rmtree(out / SCRATCH, ignore_errors=True))
        sys.exit(problem)
    on_rank_0(out, make_current)


def restore(folder: Path, model: Any, optimizer: torch.optim.Optimizer, lora: bool) -> None:
    state = training_state(model, optimizer, lora)
    try:
        dcp.load(state, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        sys.exit(
            f"error: the checkpoint {folder} is damaged, incomplete or another model's: "
            f"{cause!r}\n"
            "Put back a whole copy of it, or begin again with another --out."
        )
    states.set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=states.StateDictOptions(strict=not lora),
    )


def export(
    model: Any, tokenizer: Any, state: dict[str, Any], flags: argparse.Namespace, run: Run
) -> None:
    weights = {}
    for name, weight in state["model"].items():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight  # a collective
        if dist.get_rank() == 0:
            weights[name] = whole.cpu()

    def write() -> None:
        scratch = fresh_scratch(flags.out)
        if flags.lora:
            adapted = model.module if isinstance(model, DistributedDataParallel) else model
            adapted.save_pretrained(
                scratch / "model", state_dict=weights, save_embedding_layers=False
            )
        else:
            plain, _ = load_pretrained(flags.model)
            plain.load_state_dict(weights)
            plain.save_pretrained(scratch / "model")
        tokenizer.save_pretrained(scratch / "model")
        exported = run.pop("exported", {})
        (scratch / "report.json").write_text(json.dumps(run, indent=2, allow_nan=False))

        if not (flags.out / "model").is_dir():
            set_aside(flags.out / "model")
        for file in sorted(path for path in scratch.rglob("*") if path.is_file()):
            name, new = file.relative_to(scratch).as_posix(), digest(file)
            target = flags.out / name
            if not (target.is_file() and digest(target) in (exported.get(name), new)):
                set_aside(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
            exported[name] = new
        write_record(flags.out, run | {"exported": exported})

    on_rank_0(flags.out, write)


# The job


def train(run: Run, flags: argparse.Namespace, text: str) -> None:
    ranks, lora = dist.get_world_size(), flags.lora is not None
    # bfloat16 would round a small update away, so only frozen weights are kept in it.
    dtype = torch.bfloat16 if lora and flags.bf16 else torch.float32
    model, tokenizer = load_pretrained(flags.model, dtype)
    if hasattr(model, "peft_config"):
        sys.exit(
            f"error: --model {flags.model} holds adapters. Resume their run, or make a model of "
            "them with peft's merge_and_unload."
        )
    if data.is_chat(flags.text, text):
        day = date.fromisoformat(run.setdefault("date", date.today().isoformat()))
        examples, notes = data.chat_examples(text, tokenizer, flags, run["settings"]["format"], day)
        say("\n".join([f"{len(examples):,} conversations; the assistant's part is learnt", *notes]))
    else:
        examples, notes = data.text_examples(text, tokenizer, flags)
        say("\n".join([f"{len(examples):,} passages of plain text", *notes]))
    check_contents(run, model, examples, flags)
    examples, held_out = data.hold_out(examples, flags.batch_size)

    model = distribute(add_adapters(model, flags.lora) if lora else model, flags)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, flags.lr, weight_decay=0.0)
    check_first_loss(run, held_out_loss(model, held_out, flags.bf16), tokenizer, flags)
    losses, checkpoint = run["losses"], None
    if losses:
        restore(checkpoint := flags.out / f"step-{len(losses)}", model, optimizer, lora)
        say(f"resumed after step {len(losses)}")
        run["held_out_after"] = held_out_loss(model, held_out, flags.bf16)

    for step in range(len(losses), flags.steps):
        torch.manual_seed(step * ranks + dist.get_rank())  # for dropout, if the model has any
        optimizer.zero_grad()
        loss = my_loss(model.train(), data.batch_for(step, examples, flags.batch_size), flags.bf16)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(mean_of_ranks(loss))
        say(f"step {step + 1}: loss {losses[-1]:.4f}")
        if (step + 1) % flags.save_every == 0 or step + 1 == flags.steps:
            run["memory"] = [None] * ranks
            dist.all_gather_object(run["memory"], memory_now(model, optimizer))
            # A step's loss comes before its update, so only this sees what the last update did.
            run["held_out_after"] = held_out_loss(model, held_out, flags.bf16)
            save(flags.out, training_state(model, optimizer, lora), run, previous=checkpoint)
            checkpoint = flags.out / f"step-{len(losses)}"

    say(f"held-out loss: {run['held_out_before']:.4f} before, {run['held_out_after']:.4f} after")
    if run["held_out_after"] > run["held_out_before"]:
        say(
            "note: the model got worse at what it has not seen. Begin again in another --out, "
            "with a lower --lr or fewer --steps."
        )
    export(model, tokenizer, training_state(model, optimizer, lora), flags, run)
    say(f"wrote {flags.out / 'model'}")


def finetune(flags: argparse.Namespace, text: str) -> None:
    if flags.batch_size % dist.get_world_size():
        sys.exit(f"error: --batch-size must be a multiple of the {dist.get_world_size()} ranks.")
    with claim(flags.out):
        train(open_run(flags, text), flags, text)


def main() -> None:
    flags = build_parser().parse_args()
    for name in ("transformers", "peft") if flags.lora else ("transformers",):
        if find_spec(name) is None:
            sys.exit(f'error: this needs {name}. In the clone: pip install ".[finetune]"')
    text = data.read_text(flags.text)
    init_distributed()
    finetune(flags, text)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
