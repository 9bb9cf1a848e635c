"""Follow every module's forward pass and every optimizer's step, through PyTorch's global hooks."""

import atexit
import functools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from everyrank._base.channel import FolderChannel
from everyrank._base.imports import wrap
from everyrank._tools.compare.inside import Process, clues
from everyrank._tools.compare.inside.callers import framework
from everyrank._tools.compare.inside.epochs import EpochCutShort, Epochs
from everyrank._tools.compare.inside.names import Models
from everyrank._tools.compare.inside.notes import Notes
from everyrank._tools.compare.inside.offline import go_offline
from everyrank._tools.compare.inside.randomness import Randomness
from everyrank._tools.compare.inside.settings import Schedulers, settings_of
from everyrank._tools.compare.inside.shaker import Shaker
from everyrank._tools.compare.inside.sketches import eps_of, is_split, rows_of, sketch, zero_sketch
from everyrank._tools.compare.records import (
    CUT,
    ENOUGH,
    NEXT_EPOCH,
    RATES,
    Epoch,
    Evaluation,
    Sketch,
    Step,
)
from everyrank._torch import source
from everyrank._torch.training import local_optimizer
from everyrank._trace.sites import stack_of

# A loader's prefetching may keep the first epoch going for some optimizer calls after the cut.
_MOST_AFTER_CUT = 8


class Recorder(Notes):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self.orders, self.models = process.orders, Models()
        self.randomness = Randomness(self, self.begin_epoch)
        self.shaker = Shaker(self.orders.shake) if self.orders.shake else None
        self.epochs, self.schedulers = Epochs(), Schedulers()
        shared = FolderChannel(process.channel.folder.parent)
        rates = shared.read(RATES, list[dict[str, float]]) if self.orders.follows else None
        self._rates = rates or []
        self._own_rates: list[Any] = []
        self._cut_at = 0
        self._began = 0.0
        self.pid = os.getpid()
        self._taken: Counter[int] = Counter()
        self._thread = threading.local()
        self._depth = 0
        self._first_buffers: dict[tuple[int, str], Sketch] = {}
        self._seen: set[str] = set()
        self._sampler: Epoch | None = None
        self._evaluation: Evaluation | None = None

    def install(self) -> None:
        self.randomness.install()
        self.epochs.install()
        self.schedulers.install()
        clues.install(self)
        # Global hooks don't see keyword arguments before a forward pass.
        wrap(nn.Module, "__call__", self._call)
        modules.register_module_forward_hook(self._after_layer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self.at_exit)

    def begin_epoch(self, epoch: Epoch) -> None:
        self.facts.epochs.append(epoch)
        self._sampler = epoch

    # Forward passes

    def _call(
        self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(module, nn.RNNBase) and module.dropout:
            self.randomness.switch_off(module.dropout * module.training)
            module.dropout = 0.0
        if getattr(self._thread, "inside", False) or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        self._thread.inside = True
        try:
            self._before_model(module, args, kwargs)
            return call(module, *args, **kwargs)
        finally:
            self._thread.inside = False
            self.randomness.look("the model" * torch.is_grad_enabled())

    def _before_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.randomness.look("the training loop")
        if not torch.is_grad_enabled():
            self._evaluate()
            return
        self.step.begins, self._sampler = self.step.begins or self._sampler, None
        if self._evaluation:
            self._evaluation.end, self._evaluation = self._printed(), None
        if not (trained := [p for p in model.parameters() if p.requires_grad]):
            return
        if id(model) not in self.models.called:
            self.models.called[id(model)] = model
            self.randomness.device = trained[0].device
            self.randomness.look("")
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    self._first_buffers.setdefault((id(module), name), sketch(buffer))
        self.has_begun, self._began = True, self._began or time.monotonic()
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self.step.last_ddp_call = "sync" if model.require_backward_grad_sync else "no_sync"
        inputs = list(_tensors_in([args, kwargs]))
        # What carries a gradient is another module's output, and no sample.
        if inputs and not any(tensor.grad_fn for tensor in inputs):
            self.step.inputs.append(rows_of(*inputs))

    def _evaluate(self) -> None:
        if self._evaluation is None or self._sampler:
            self._evaluation = Evaluation(self.calls, self._sampler)
            self.facts.evaluations.append(self._evaluation)
            self._sampler = None
        self._evaluation.start = self._printed()

    def _printed(self) -> int:
        return (self.process.channel.folder / f"{self.process.rank}.output").stat().st_size

    def _after_layer(self, module: nn.Module, args: Any, output: Any) -> Any:
        facts = self.facts
        own: Any = next(module.parameters(recurse=False), None)
        if own is None or not torch.is_grad_enabled():
            return None
        if is_split(own):  # FSDP's are whole during the pass.
            facts.together = max(facts.together, own.device_mesh.size())
        for tensor in _tensors_in(output):
            facts.eps = max(facts.eps, eps_of(tensor.dtype))
        if torch.is_autocast_enabled(kind := own.device.type):
            facts.eps = max(facts.eps, eps_of(torch.get_autocast_dtype(kind)))
        return self.shaker.output(output) if self.shaker else None

    # Steps

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        self._depth += 1  # One optimizer's step may call another's, or its parent class's.
        files = (frame.f_code.co_filename for frame in stack_of(sys._getframe()))
        # Asking for a state dict takes a step of zero, to make the optimizer's state.
        if self._depth > 1 or any(source.role(file, "")[1] == source.STATE_DICT for file in files):
            return None
        if self._taken[id(optimizer)] == self.orders.steps and not self._cut_at:
            self._after_last_step()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._record(optimizer)
            return None

        @functools.wraps(closure)
        def and_record() -> Any:  # Lightning, like L-BFGS, computes the gradient in here.
            loss = closure()
            if not self.step.number:
                self._record(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": and_record}
        return (args[0], and_record, *args[2:]), kwargs

    def _record(self, optimizer: Optimizer) -> None:
        self._check_place()
        self.randomness.look("the training loop")
        step, facts = self.step, self.facts
        self._taken[id(optimizer)] += 1
        step.number, step.optimizer = (
            max(self._taken.values()),
            type(local_optimizer(optimizer)).__name__,
        )
        step.schedules, step.after_cut = self.schedulers.of(optimizer), bool(self._cut_at)
        facts.framework = framework()
        held = [(n, p) for n, group in enumerate(optimizer.param_groups) for p in group["params"]]
        self.models.include(p for _, p in held)
        groups, first_name = {id(p): n for n, p in held}, dict[int, str]()
        scale = getattr(optimizer, "grad_scale", None)  # A fused optimizer unscales for itself.
        for name, parameter in self.models.parameters():
            if (first := first_name.setdefault(id(parameter), name)) != name:
                facts.tied[name] = first
                continue
            if parameter.requires_grad or name not in self._seen:
                self._seen.add(name)
                step.before[name] = sketch(parameter)
            facts.sharded |= is_split(parameter)
            if id(parameter) in groups and parameter.requires_grad:
                facts.eps = max(facts.eps, eps_of(parameter.dtype))
                facts.device = parameter.device.type
                step.group_of[name] = groups[id(parameter)]
                step.gradients[name] = self._gradient(parameter, 1 / float(scale or 1))
                if parameter.grad is None:
                    step.without_gradient.add(name)
        self._take_ports_rates(optimizer)
        step.settings = [settings_of(group) for group in optimizer.param_groups]
        facts.loose, facts.replicas = list(self.models.loose), self.models.replicas()
        for name, module, own_name, buffer in self.models.buffers():
            if facts.batch_norm and own_name == "num_batches_tracked":
                continue
            step.buffers[name] = sketch(buffer)
            if first_value := self._first_buffers.get((id(module), own_name)):
                facts.first_buffers[name] = first_value

    def _take_ports_rates(self, optimizer: Optimizer) -> None:
        """For this step only: many schedulers compute the next rate from the last."""
        if self.calls < len(self._rates):
            self._own_rates = [group["lr"] for group in optimizer.param_groups]
            for name, rate in self._rates[self.calls].items():
                if name in self.step.group_of:
                    optimizer.param_groups[self.step.group_of[name]]["lr"] = rate

    def _gradient(self, parameter: Tensor, scale: float) -> Sketch:
        if parameter.grad is None:
            return zero_sketch(parameter)
        if self.shaker:
            with torch.no_grad():
                parameter.grad.copy_(self.shaker.shaken(parameter.grad))
        return sketch(parameter.grad, scale)

    def _check_place(self) -> None:
        self.facts.grouped = dist.is_initialized()
        size = dist.get_world_size() if self.facts.grouped else self.orders.size
        # On Windows, a virtual environment's python starts the real one.
        parents = [parent.pid for parent in psutil.Process().parents()[: 1 + (os.name == "nt")]]
        if size != self.orders.size or self.orders.parent not in parents:
            self.process.stop(
                "it starts ranks of its own, or sets their number. Have it read RANK and "
                "WORLD_SIZE, as under torchrun"
            )

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth or not self.step.number:
            return
        step, self.step = self.step, Step()
        for group, rate in zip(optimizer.param_groups, self._own_rates, strict=False):
            group["lr"] = rate
        self._own_rates = []
        self.randomness.look("")
        step.after = {n: sketch(p) for n, p in self.models.parameters() if n in step.gradients}
        self.process.channel.post(f"{self.process.rank}.step{self.calls}", step)
        self.calls = self.facts.calls = self.calls + 1
        self._follow_epochs()
        self._post_facts()
        if not self._cut_at and min(self._taken.values(), default=0) == self.orders.steps:
            self._after_last_step()
        elif self._cut_at and self.epochs.in_next_epoch:
            self._finish(NEXT_EPOCH)
        elif self._cut_at and self.calls == self._cut_at + _MOST_AFTER_CUT:
            self._finish(ENOUGH)

    # The end

    def _follow_epochs(self) -> None:
        facts, epochs = self.facts, self.epochs
        epochs.after_step()
        facts.has_loader |= bool(epochs.passes)
        facts.from_stream, facts.passed_an_epoch = epochs.from_stream, epochs.have_passed_one()

    def _after_last_step(self) -> None:
        """The port goes on into its second epoch, if it is still in its first."""
        step_seconds = (time.monotonic() - self._began) / self.orders.steps if self._began else 0
        wanted = self.epochs.in_first_epoch and not self.orders.follows
        if not self.process.all_agree("cut", wanted, step_seconds):
            self._finish(ENOUGH)
        self.facts.ending, self._cut_at = CUT, self.calls
        self._post_facts()
        self.epochs.cut()
        go_offline()

    def at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        causes = error, getattr(error, "__cause__", None)  # A generator turns it into another.
        self.facts.ran_dry = any(isinstance(each, EpochCutShort) for each in causes)
        self._post_facts()

    def _post_facts(self) -> None:
        if self.calls and os.getpid() == self.pid:  # Not in a worker, or any other child.
            self.process.channel.post(f"{self.process.rank}.facts", self.facts)

    def _finish(self, ending: str) -> None:
        self.facts.ending = ending
        self._post_facts()
        self.process.channel.post(f"{self.process.rank}.{ENOUGH}")
        self.process.wait_for_the_end()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """The one that most likely holds the samples comes first."""
    if isinstance(value, Tensor):
        if value.ndim and value.numel() and value.layout == torch.strided and not value.is_nested:
            yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors_in(each)
    elif isinstance(value, Mapping):
        yield from _tensors_in([value[key] for key in sorted(value, key=_least_like_a_sample)])


def _least_like_a_sample(key: object) -> tuple[bool, bool]:
    return any(word in str(key) for word in ("mask", "label", "pos")), "input" not in str(key)
