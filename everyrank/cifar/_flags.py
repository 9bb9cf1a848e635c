"""Turn the flags, the recipe and the config file into one job, or say where they disagree.

The flags of DeepSpeed's CIFAR example keep their names and meanings.
"""

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from ._job import Job
from .engine.config import Config, ConfigError, read_config, resolve_config
from .engine.on_deepspeed import require_deepspeed
from .recipes import RECIPES
from .recipes.lenet import MoEOptions

# From each of MoEOptions' fields to the flag that sets it.
_EXPERT_FLAGS = {f.name: f.name for f in fields(MoEOptions)} | {"param_group": "moe_param_group"}
_EXAMPLES_LOSS_SCALING = {"initial_scale_power": 15, "loss_scale_window": 500}
_TIMEOUT_SECONDS = 300


class UsageError(Exception):
    """A command that cannot be carried out. The message names the flag or file, and the fix."""


def build_parser(prog: str = "everyrank cifar") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [--data PATH | --download] [options]",
        description="Train on CIFAR-10 on several ranks, as a DeepSpeed config describes.",
        allow_abbrev=False,
    )

    add = parser.add_argument_group("data").add_mutually_exclusive_group().add_argument
    add(
        "--data",
        type=_path,
        metavar="PATH",
        help="an archive or a folder (default: EVERYRANK_CIFAR10, then what the cache holds)",
    )
    add("--download", action="store_true", help="fetch CIFAR-10 into the cache, once, and use it")

    add = parser.add_argument_group("training").add_argument
    add(
        "--recipe",
        choices=RECIPES,
        default="lenet",
        help="the model, optimizer and augmentation (default: lenet, as in DeepSpeed's example)",
    )
    add(
        "-e",
        "--epochs",
        type=_whole(1),
        metavar="N",
        help="passes over the data, less any partial batch (default: the recipe's; lenet's is 2)",
    )
    add(
        "--max-steps",
        type=_whole(1),
        metavar="N",
        help="stop early, after N optimizer steps; the schedule stays that of --epochs",
    )
    add(
        "--seed",
        type=_whole(0),
        default=0,
        metavar="N",
        help="decides the first weights and the images' order, on any number of ranks (default: 0)",
    )
    add(
        "--batch-size",
        type=_whole(1),
        metavar="N",
        help="train_batch_size: images per step over all ranks (default: the recipe's)",
    )
    add(
        "--dtype",
        choices=("fp32", "bf16", "fp16"),
        help="the precision (default: the config's, or fp32 on a CPU and 16 bits on a GPU)",
    )
    add(
        "--deepspeed_config",
        "--deepspeed-config",
        type=_path,
        metavar="FILE",
        help="a DeepSpeed JSON config in place of the recipe's",
    )

    add = parser.add_argument_group("ranks and engine").add_argument
    add("--nproc", type=_whole(1), metavar="N", help="ranks (default: one per accelerator, or 1)")
    add(
        "--engine",
        choices=("torch", "deepspeed"),
        default="torch",
        help="PyTorch's own DDP and sharding, or the DeepSpeed library (default: torch)",
    )
    add("--stage", type=int, choices=range(4), help="the ZeRO stage (default: the config's, or 0)")
    add("--deepspeed", action="store_true", help="no effect, as in DeepSpeed; see --engine")
    add(
        "--local_rank",
        "--local-rank",
        type=int,
        metavar="N",
        help="added by the deepspeed launcher; LOCAL_RANK, which it also sets, decides",
    )

    add = parser.add_argument_group("results").add_argument
    add(
        "--log-interval",
        type=_whole(1),
        default=2000,
        metavar="N",
        help="print the mean loss every N micro-batches of an epoch, rounded up to whole steps "
        "(default: 2000)",
    )
    add("--eval-every", type=_whole(1), metavar="STEPS", help="also score the test set that often")
    add("--report", type=_path, metavar="FILE", help="write the results there, as JSON")
    add("--export", type=_path, metavar="FILE", help="write the model there, as a plain state_dict")
    add("--checkpoint-dir", type=_path, metavar="DIR", help="save there, and resume from there")
    add(
        "--save-every",
        type=_whole(1),
        metavar="STEPS",
        help="save that often and at the end (default: every epoch)",
    )

    add = parser.add_argument_group("mixture of experts").add_argument
    # The defaults are MoEOptions', so that a flag that was given can be told from one left out.
    add("--moe", action="store_true", help="add layers of experts before LeNet's last layer")
    add("--ep-world-size", type=_whole(1), metavar="N", help="ranks to spread them on (default: 1)")
    add(
        "--num-experts",
        type=_whole(1),
        nargs="+",
        metavar="N",
        help="one layer of N experts for each N (default: 1)",
    )
    add(
        "--mlp-type",
        choices=("standard", "residual"),
        help="`residual` adds a dense layer's output, mixed by learned weights (default: standard)",
    )
    add("--top-k", type=int, choices=(1, 2), help="experts per image (default: 1)")
    add(
        "--min-capacity",
        type=_whole(0),
        metavar="N",
        help="the fewest images that an expert has room for (default: 0)",
    )
    add(
        "--noisy-gate-policy",
        choices=("None", "RSample", "Jitter"),
        help="in training, `RSample` samples the expert (top-1 only), and `Jitter` scales the "
        "gate's input by up to 1%% at random (default: None)",
    )
    add(
        "--moe-param-group",
        action="store_true",
        default=None,
        help="no effect: experts always get their own parameter groups",
    )
    return parser


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"needs a whole number from {least} up, not {text!r}")
        return int(text)

    return parse


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("needs a path, not an empty string")
    if (path := os.path.expanduser(text)).startswith("~") and not os.path.lexists(path):
        raise argparse.ArgumentTypeError(f"{text} is in the home of a user who doesn't exist")
    return Path(path)


def plan(args: argparse.Namespace, world_size: int, device: str, images: int | None = None) -> Job:
    """The job for ``images`` training images. Without that number, check all that can be."""
    recipe = RECIPES[args.recipe]
    epochs = args.epochs or recipe.epochs
    if args.save_every and not args.checkpoint_dir:
        raise UsageError("--save-every needs a place to save: add --checkpoint-dir DIR")
    raw = _raw_config(args, device)
    config = _resolve(args, raw, world_size, samples=1)
    if images is not None:
        if config.batch_size > images:
            raise ConfigError(
                f"a batch of {config.batch_size:,} is more than the {images:,} training images: "
                'lower --batch-size or "train_batch_size"'
            )
        config = _resolve(args, raw, world_size, epochs * (images - images % config.batch_size))
    job = Job(
        config,
        recipe,
        epochs,
        args.seed,
        max_steps=args.max_steps,
        eval_every=args.eval_every,
        engine=args.engine,
        experts=_experts(args),
        log_interval=args.log_interval,
        save_every=args.save_every,
        export=args.export is not None,
        timeout=_TIMEOUT_SECONDS,
    )
    if recipe.own_optimizer and (config.stage or job.engine != "torch"):
        raise UsageError(
            f"--recipe {recipe.name} brings its own optimizer, which runs only with --engine torch "
            "at --stage 0: use those, or --recipe lenet"
        )
    config.check_engine(job.engine)
    if job.experts:
        job.experts.check(world_size, config.stage, job.engine)
    if job.engine == "deepspeed":
        require_deepspeed()
    return job


def idle_flags(args: argparse.Namespace) -> list[str]:
    """Flags for experts in a command without ``--moe``, which DeepSpeed's example accepts too."""
    given = [name for name in _EXPERT_FLAGS.values() if getattr(args, name) is not None]
    return [] if args.moe else [f"--{name.replace('_', '-')}" for name in given]


def default_dtype(device: str) -> str:
    """Sixteen bits where the hardware is built for them, and bf16 if it can: it needs no scale."""
    if device == "cuda":
        return (
            "bf16" if torch.version.hip or torch.cuda.get_device_capability(0)[0] >= 8 else "fp16"
        )
    return "bf16" if device == "xpu" else "fp32"


def _experts(args: argparse.Namespace) -> MoEOptions | None:
    if not args.moe:
        return None
    if args.recipe != "lenet":
        raise UsageError(f"--moe adds experts to LeNet: leave out --recipe {args.recipe}")
    given = {option: getattr(args, flag) for option, flag in _EXPERT_FLAGS.items()}
    given["num_experts"] = args.num_experts and tuple(args.num_experts)
    return MoEOptions(**{k: value for k, value in given.items() if value not in (None, "None")})


def _resolve(args: argparse.Namespace, raw: dict[str, Any], ranks: int, samples: int) -> Config:
    try:
        return resolve_config(raw, ranks, samples=samples)
    except ConfigError as error:
        raise ConfigError(f"{args.deepspeed_config or '--batch-size'}: {error}") from None


def _raw_config(args: argparse.Namespace, device: str) -> dict[str, Any]:
    recipe, file = RECIPES[args.recipe], args.deepspeed_config
    raw = read_config(file or recipe.config())
    # Configs written for other trainers often leave the optimizer to the program.
    if not recipe.own_optimizer and not raw.get("optimizer"):
        default = recipe.config()["optimizer"]
        raw["optimizer"] = default | {"params": dict.fromkeys(default["params"], "auto")}

    def put(name: str, value: Any, flag: str) -> None:
        section, _, key = name.rpartition(".")
        if section and raw.get(section) is None:
            raw[section] = {}
        holder = raw[section] if section else raw
        if not isinstance(holder, dict):
            return  # resolve_config says what is wrong with it
        if file and holder.get(key) not in (None, "auto", value):
            raise ConfigError(
                f'the command has {flag}, but {file} sets "{name}" to {json.dumps(holder[key])}: '
                'leave the flag out, or write "auto" there'
            )
        holder[key] = value

    if args.batch_size:
        put("train_batch_size", args.batch_size, f"--batch-size {args.batch_size}")
    if args.stage is not None:
        put("zero_optimization.stage", args.stage, f"--stage {args.stage}")

    sections = {"bf16": "bfloat16" if "bfloat16" in raw else "bf16", "fp16": "fp16"}
    stated = {
        dtype: raw[section].get("enabled")
        for dtype, section in sections.items()
        if isinstance(raw.get(section), dict)
    }
    dtype = args.dtype
    if dtype is None and True not in stated.values():
        # To DeepSpeed, a file that is silent on precision means fp32.
        suited = default_dtype(device)
        dtype = suited if stated.get(suited) == "auto" or not (file or stated) else None
    if dtype:
        for name, section in sections.items():
            if name == dtype or name in stated:
                put(f"{section}.enabled", name == dtype, f"--dtype {dtype}")
        if dtype == "fp16" and not file:
            raw["fp16"] = _EXAMPLES_LOSS_SCALING | raw["fp16"]
    return raw
