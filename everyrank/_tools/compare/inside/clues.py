"""Note the calls that the usual mistakes go through, and take BatchNorm out of the question."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from everyrank._base.imports import wrap
from everyrank._tools.compare.inside.callers import readers_line
from everyrank._tools.compare.inside.notes import Notes
from everyrank._tools.compare.inside.sketches import eps_of, is_split


def install(notes: Notes) -> None:
    facts = notes.facts

    def clip(
        clip_norm: Callable[..., Any], parameters: Any, max_norm: float, *a: Any, **k: Any
    ) -> Any:
        norm = clip_norm(parameters, max_norm, *a, **k)
        # Clipping has just made the same collective, so every rank that shares it is here.
        whole = norm.full_tensor() if is_split(norm) else norm
        notes.step.clips.append((float(max_norm), whole.item()))
        return norm

    def cross_entropy(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(loss).bind(*args, **kwargs)
        call.apply_defaults()
        given, target = call.arguments, call.arguments["target"]
        counts = not (target.is_floating_point() or is_split(target))
        if given["input"].requires_grad and counts:
            step = notes.step
            noted = step.means_over if given["reduction"] == "mean" else step.sums_over
            noted.append(int((target != given["ignore_index"]).sum()))
        return loss(*args, **kwargs)

    def gather(all_gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output, tensor, *_ = inspect.signature(all_gather).bind(*args, **kwargs).arguments.values()
        work = all_gather(*args, **kwargs)
        if tensor.requires_grad and torch.is_grad_enabled():
            facts.gather = facts.gather or readers_line()
            if notes.process.orders.probe and work is None:
                for piece in output if isinstance(output, list) else [output]:
                    piece.data.mul_(1.5)
        return work

    def comm_hook(register: Callable[..., Any], ddp: Any, state: Any, hook: Any) -> Any:
        facts.comm_hook = getattr(hook, "__name__", "a hook")
        for word, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            if word in facts.comm_hook:
                facts.eps = max(facts.eps, eps_of(dtype))
        return register(ddp, state, hook)

    def batch_norm(normalise: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """In eval mode a fresh network would not be normalised at all, and might overflow."""
        call = inspect.signature(normalise).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if given["training"] and notes.process.orders.keeps_batch_norm:
            facts.keeps_batch_norm = True
        elif given["training"]:
            facts.batch_norm = True
            x, weight, bias = given["input"], given["weight"], given["bias"]
            return torch.group_norm(x, 1, weight, bias, given["eps"]).to(x.dtype)
        return normalise(*args, **kwargs)

    def rescale(update: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> None:
        scale = scaler.get_scale()
        update(scaler, *args, **kwargs)
        notes.step.overflows += scaler.get_scale() < scale

    wrap(torch.nn.utils, "clip_grad_norm_", clip)
    wrap(torch.nn.functional, "cross_entropy", cross_entropy)
    wrap(torch.nn.functional, "batch_norm", batch_norm)
    wrap(DistributedDataParallel, "register_comm_hook", comm_hook)
    wrap(torch.amp.GradScaler, "update", rescale)
    for name in ("all_gather", "all_gather_into_tensor", "all_gather_single"):
        if hasattr(dist, name):
            wrap(dist, name, gather)
