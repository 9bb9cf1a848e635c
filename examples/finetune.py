"""Fine-tune a pretrained language model on a text file, with FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py --text notes.txt --out run

The same command resumes from the last checkpoint in --out. At the end, OUT/model holds weights that
transformers loads, and OUT/report.json the losses and each rank's memory.
"""

import argparse
import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from everyrank import current_device, init_distributed

FORMAT_VERSION = 1


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 up, not {text!r}")
    return int(text)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, required=True, help="a UTF-8 text file")
    add("--out", type=Path, required=True, help="a folder that all ranks can see")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--steps", type=positive, default=100, help="optimizer steps in all (default: 100)")
    add("--batch-size", type=positive, default=8, help="passages per step, over all ranks (8)")
    add("--length", type=positive, default=128, help="tokens in a passage (default: 128)")
    add("--lr", type=float, default=5e-5, help="AdamW's learning rate (default: 5e-5)")
    add("--save-every", type=positive, default=25, metavar="STEPS", help="(default: 25)")
    add("--ddp", action="store_true", help="replicate the model, to compare with sharding it")
    return parser.parse_args()


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: can't read {path}: {error.strerror}. Name a text file with --text.")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        sys.exit(f"error: {path} is not UTF-8 text. Convert it, for instance with iconv.")
    return text


def load_pretrained(name: str) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        sys.exit('error: this script needs transformers. In the clone: pip install ".[finetune]"')
    transformers.utils.logging.disable_progress_bar()
    try:
        # Small updates would be rounded away in the bfloat16 in which weights are often stored.
        # Its kernels from the hub exist for some devices only, and it raises on the others.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, use_kernels=False
        )
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: --model {name} is no causal language model's name or folder:\n{error}")


def cut_passages(tokens: list[int], flags: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Return passages to train on, and one batch from the end of the text that is held out."""
    needed = 2 * flags.batch_size * (flags.length + 1)
    if len(tokens) < needed:
        sys.exit(
            f"error: {flags.text} has {len(tokens):,} tokens, and two batches take {needed:,}. "
            "Use more text, or lower --length or --batch-size."
        )
    passages = torch.tensor(tokens).unfold(0, flags.length + 1, flags.length + 1)
    return passages[: -flags.batch_size], passages[-flags.batch_size :]


def batch_for(step: int, passages: torch.Tensor, size: int) -> torch.Tensor:
    """The batch follows from the step alone, so a checkpoint needs no position in the data."""
    epoch, index = divmod(step, len(passages) // size)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(epoch))
    return passages[order[index * size : (index + 1) * size]]


def shard(model: Any) -> Any:
    mesh = init_device_mesh(current_device().type, (dist.get_world_size(),))
    for module in list(model.modules()):
        if type(module).__name__ in (model._no_split_modules or ()):  # its transformer blocks
            fully_shard(module, mesh=mesh)
    # The root takes the rest. That keeps a tied embedding and output layer in one unit.
    return fully_shard(model, mesh=mesh)


def my_loss(model: Any, batch: torch.Tensor) -> torch.Tensor:
    mine = batch.chunk(dist.get_world_size())[dist.get_rank()].to(current_device())
    logits = model(input_ids=mine[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), mine[:, 1:].flatten())


def mean_of_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    return total.item() / dist.get_world_size()


@torch.no_grad()
def held_out_loss(model: Any, batch: torch.Tensor) -> float:
    loss = mean_of_ranks(my_loss(model.eval(), batch))
    if hasattr(model, "reshard"):  # FSDP keeps the root gathered, for a backward pass.
        model.reshard()
    return loss


def save(out: Path, model: Any, optimizer: torch.optim.Optimizer, run: dict[str, Any]) -> None:
    weights, moments = states.get_state_dict(model, optimizer)
    folder = out / f"step-{len(run['losses'])}"
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        # Replacing this one file is what makes the new checkpoint the current one.
        (out / "run.partial").write_text(json.dumps(run))
        (out / "run.partial").replace(out / "run.json")
        for older in out.glob("step-*"):
            if older != folder:
                shutil.rmtree(older)
    dist.barrier()


def restore(folder: Path, model: Any, optimizer: torch.optim.Optimizer) -> None:
    weights, moments = states.get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def open_run(flags: argparse.Namespace, text: str) -> dict[str, Any]:
    """Return the record of the run in --out, or begin one. Never take over another's folder."""
    settings = {name: getattr(flags, name) for name in ("model", "batch_size", "length", "lr")}
    settings |= {"text": hashlib.sha256(text.encode()).hexdigest(), "format": FORMAT_VERSION}
    path = flags.out / "run.json"
    if dist.get_rank() == 0 and not (flags.out.exists() and any(flags.out.glob("*"))):
        flags.out.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"settings": settings, "losses": []}))
    dist.barrier()
    if not path.is_file():
        sys.exit(f"error: {flags.out} holds other files, or this rank can't see it. Change --out.")
    run: dict[str, Any] = json.loads(path.read_text())
    if changed := [name for name in settings if run["settings"].get(name) != settings[name]]:
        sys.exit(f"error: the run in {flags.out} has another {', '.join(changed)}. Change --out.")
    return run


def export(model: Any, flags: argparse.Namespace) -> None:
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = states.get_model_state_dict(model, options=options)  # on every rank: it gathers
    if dist.get_rank() == 0:
        plain, tokenizer = load_pretrained(flags.model)
        plain.load_state_dict(weights)
        plain.save_pretrained(flags.out / "model")
        tokenizer.save_pretrained(flags.out / "model")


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


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    flags = parse_flags()
    text = read_text(flags.text)
    device, ranks = init_distributed(), dist.get_world_size()
    if flags.batch_size % ranks:
        sys.exit(f"error: --batch-size must be a multiple of the {ranks} ranks.")
    model, tokenizer = load_pretrained(flags.model)
    passages, held_out = cut_passages(tokenizer(text, verbose=False).input_ids, flags)
    run = open_run(flags, text)

    if ranks == 1:  # Nothing to share. DDP would still communicate, which Apple's GPU can't.
        model = model.to(device)
    elif flags.ddp:
        model = DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    else:
        model = shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), flags.lr, weight_decay=0.0)
    losses = run["losses"]
    if losses:
        restore(flags.out / f"step-{len(losses)}", model, optimizer)
        say(f"resumed after step {len(losses)}")
    else:
        run["held_out_before"] = held_out_loss(model, held_out)

    for step in range(len(losses), flags.steps):
        torch.manual_seed(step * ranks + dist.get_rank())  # for dropout, if the model has any
        optimizer.zero_grad()
        loss = my_loss(model.train(), batch_for(step, passages, flags.batch_size))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(mean_of_ranks(loss))
        say(f"step {step + 1}: loss {losses[-1]:.4f}")
        if not torch.tensor(losses[-1]).isfinite():
            sys.exit("error: training diverged. Lower --lr, and change --out.")
        if (step + 1) % flags.save_every == 0 or step + 1 == flags.steps:
            run["memory"] = [None] * ranks
            dist.all_gather_object(run["memory"], memory_now(model, optimizer))
            save(flags.out, model, optimizer, run)

    run["held_out_after"] = held_out_loss(model, held_out)
    say(f"held-out loss: {run['held_out_before']:.4f} before, {run['held_out_after']:.4f} after")
    export(model, flags)
    if dist.get_rank() == 0:
        (flags.out / "report.json").write_text(json.dumps(run, indent=2))
    say(f"wrote {flags.out / 'model'}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
