"""
Testing on any device
=====================

Your distributed tests need two NVIDIA GPUs, so on your laptop, in most CI and on every other
accelerator they are skipped. How do you make them run everywhere, and what does a pass on the CPU
prove?

You will port a CUDA-only test the way PyTorch ports its own, run it on functional collectives, a
compiled DDP model and FSDP2, and get the same for your own project from a pytest plugin. Then you
will plant bugs, to see which of them threads or a fake process group let through. Read
:lesson:`silent_bugs` and :lesson:`compiled_collectives` first.
"""

# %%
# A test that is green because it never ran
# -----------------------------------------
# Here is a test in the style of PyTorch's own suite. ``MultiProcessTestCase`` starts a process for
# each rank and runs the method in all of them. Nothing that it checks is particular to CUDA. How
# many of its lines are?

ORIGINAL = """
import unittest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.testing._internal.common_distributed import MultiProcessTestCase, requires_nccl

@requires_nccl()
@unittest.skipIf(torch.cuda.device_count() < 2, "needs 2 GPUs")
class TestOriginal(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_original(self):
        torch.cuda.set_device(self.rank)
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("nccl", store=store, rank=self.rank, world_size=2)
        x = torch.full((4,), self.rank + 1.0).cuda()
        self.assertEqual(funcol.all_reduce(x, "sum", dist.group.WORLD).tolist(), [3.0] * 4)
"""

# %%
# Five, and each has a replacement that names no vendor.
#
# .. list-table::
#    :header-rows: 1
#
#    * - CUDA only
#      - Any device
#    * - ``x.cuda()``
#      - ``x.to(device)``, where the test is given its ``device``
#    * - ``torch.cuda.set_device(rank)``
#      - ``torch.accelerator.set_device_index(rank)``, unless on the CPU
#    * - ``init_process_group("nccl")``
#      - The backend that ``dist.get_default_backend_for_device(device)`` names
#    * - ``@requires_nccl()``
#      - Skip unless ``dist.is_backend_available(backend)``
#    * - ``torch.cuda.device_count() < 2``
#      - ``torch.accelerator.device_count() < 2``, unless on the CPU, which ranks can share
#
# Tests that take a device
# ------------------------
# First, what to check. These three are plain functions of a device, so that any test runner can
# call them. As in :lesson:`silent_bugs`, ranks get different data and the answer comes from one
# process.

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def check_collectives(device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = torch.arange(4.0 * size, device=device).view(size, 4)
    mesh = init_device_mesh(device.type, (size,))
    assert_close(funcol.all_reduce(rows[rank], "sum", mesh), rows.sum(0))
    assert_close(funcol.broadcast(rows[rank], 1, mesh), rows[1])


def problem(device: torch.device) -> tuple[nn.Module, Tensor, list[Tensor]]:
    """A model, this rank's share of a batch, and one process's gradients on the whole of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3), nn.Tanh())
    batch = torch.randn(dist.get_world_size(), 4, 8)
    expected = torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))
    return model.to(device), batch[dist.get_rank()].to(device), [g.to(device) for g in expected]


def check_compiled_ddp(device: torch.device) -> None:
    model, share, expected = problem(device)
    compiled: Any = torch.compile(model, backend="aot_eager", fullgraph=True)
    ddp = DistributedDataParallel(compiled)
    ddp(share).square().mean().backward()
    assert_close([p.grad for p in model.parameters()], expected)
    # Had nothing been compiled, the gradients would still be right.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def check_fsdp(device: torch.device) -> None:
    model, share, expected = problem(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    model(share).square().mean().backward()
    grads: list[Any] = [p.grad for p in model.parameters()]
    assert all(len(g.to_local()) < len(g) for g in grads)
    assert_close([g.full_tensor() for g in grads], expected)


# %%
# Setting up each rank
# --------------------
# A rank has to find its own device. ``torch.accelerator.current_accelerator`` names the machine's
# type of accelerator, and returns ``None`` if there is none, which we read as the CPU. Pass
# ``check_available=True``, or a CUDA build answers "cuda" on a machine with no GPU.
#
# Compiled code needs more. Dynamo's cache and counters belong to the process, so a rank that runs
# several tests could reuse a graph from an earlier one, or count its compilations as its own.
# Each rank clears them for itself: a reset in the parent process reaches none of them. PyTorch's
# version of this function is called ``_dynamo_dist_per_rank_init``.

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def rank_setup(device_type: str) -> Iterator[torch.device]:
    device = torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True) or device
    if device_type != "cpu":
        assert device_type == present.type, f"this machine has no {device_type} device"
        device = torch.device(device_type, dist.get_rank())
        torch.accelerator.set_device_index(dist.get_rank())
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    try:
        yield device
    finally:
        torch.compiler.reset()


# %%
# The port
# --------
# ``instantiate_device_type_tests`` treats a class as a template. It replaces it with one class for
# each type of device that is present, ``TestPortedCPU`` and perhaps ``TestPortedCUDA``, and passes
# each test a ``device``. XPU is included only with ``allow_xpu=True``. That ``device`` is the same
# string on every rank, such as ``"cuda:0"``, so we use only its type.
#
# We also change the base class. ``MultiProcContinuousTest`` starts its ranks and their group once
# for all the tests of a class, and so pays for importing torch once.

PORTED = """
import torch
import torch.distributed as dist
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_distributed import MultiProcContinuousTest
from checks import check_collectives, check_compiled_ddp, check_fsdp, rank_setup

class TwoRanks(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return dist.get_default_backend_for_device(cls.device_type)

    def setUp(self):
        if not dist.is_backend_available(self.backend_str()):
            self.skipTest(f"needs {self.backend_str()}")
        if self.device_type != "cpu" and torch.accelerator.device_count() < self.world_size:
            self.skipTest(f"needs {self.world_size} devices")
        super().setUp()

class TestPorted(TwoRanks):
    def test_collectives(self, device):
        with rank_setup(torch.device(device).type) as mine:
            check_collectives(mine)

    def test_compiled_ddp(self, device):
        with rank_setup(torch.device(device).type) as mine:
            check_compiled_ddp(mine)

    def test_fsdp(self, device):
        with rank_setup(torch.device(device).type) as mine:
            check_fsdp(mine)

instantiate_device_type_tests(TestPorted, globals(), allow_xpu=True)
"""

# %%
# Now we write these into a new project folder and run pytest there. It gets a process of its own,
# because importing ``torch.testing._internal`` changes PyTorch's global settings. That package is
# private: it needs ``expecttest`` installed, and may change with any release. We start pytest from
# a ``launch`` of one rank, so that it runs only once even if this lesson runs under ``torchrun``.

import inspect
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from everyrank import check, current_device, figures, launch

CHECKS = """
from __future__ import annotations
from contextlib import contextmanager
import torch, torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
"""
functions: list[Any] = [check_collectives, problem, check_compiled_ddp, check_fsdp, rank_setup]
CHECKS += "\n".join(map(inspect.getsource, functions))


def run_pytest(files: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Print and return each test's outcome and message."""
    job = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(job)}
    env["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n.startswith("lo"))
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Whatever else is installed only costs time.
    if current_device().type == "cpu":
        env["PYTORCH_TESTING_DEVICE_ONLY_FOR"] = "cpu"
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"checks": CHECKS, **files}.items():
            Path(folder, f"{name}.py").write_text(text)
        options = ["-p", "everyrank.testing", "--junitxml=out.xml", "--color=no"]
        command = [sys.executable, "-m", "pytest", *options]
        run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert run.returncode in (0, 1), run.stdout + run.stderr
        report = ElementTree.parse(Path(folder, "out.xml"))
    results = {}
    for test in report.iter("testcase"):
        outcome = (test[0].tag, test[0].text or "") if len(test) else ("passed", "")
        results[test.attrib["name"]] = outcome
        print(f"{outcome[0]:<9}{test.attrib['name']}")
    return results


(results,) = launch(run_pytest, {"test_original": ORIGINAL, "test_ported": PORTED}, world_size=1)
assert all(outcome in ("passed", "skipped") for outcome, _ in results.values()), results
for name in ("collectives", "compiled_ddp", "fsdp"):
    assert results[f"test_{name}_cpu"][0] == "passed", results

# %%
# Without two CUDA devices the original is skipped, and pytest is content. The port ran on two real
# processes. On a machine with GPUs the same file adds tests that end in ``_cuda`` or ``_xpu``.
#
# Skip for what a test lacks
# --------------------------
# A guard should name what the test needs, and not where it was written. Ours ask for a backend and
# for a device per rank. A test of something new in NCCL 2.19 needs that version *if it runs on
# NCCL*, and should still run on Gloo and XCCL. Read PyTorch's own guards before you borrow them:
#
# - ``requires_accelerator_dist_backend()`` widens ``requires_nccl()`` to XCCL and HCCL. It asks
#   what was compiled in, not what the machine has, and Gloo doesn't count.
# - ``skip_if_lt_x_gpu(2)`` counts XPUs too, but skips on the CPU unless given ``allow_cpu=True``.
# - ``requires_nccl_version((2, 19), "why")`` does nothing on a machine without CUDA.
#
# The same for your project
# -------------------------
# Outside PyTorch's repository you may not want to build on a private package. Installing this
# course installs a small pytest plugin (:doc:`/testing`) with the same ideas. A test that asks for
# ``device`` runs on the CPU and on the accelerator. ``ranks(n)`` runs it on ``n`` fresh processes,
# each bound to its device and in a group, so there is no compiled code to clear. The last test
# below is wrong on purpose.

YOURS = """
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import checks

@pytest.mark.ranks(3)
@pytest.mark.min_backend_version(nccl=(2, 10))
def test_collectives(device):
    checks.check_collectives(device)

@pytest.mark.ranks(2)
def test_compiled_ddp(device):
    checks.check_compiled_ddp(device)

@pytest.mark.ranks(2)
def test_fsdp(device):
    checks.check_fsdp(device)

@pytest.mark.ranks(2)
def test_broadcast(device):
    x = torch.tensor([7, dist.get_rank()], device=device)
    funcol.broadcast(x, 0, dist.group.WORLD).wait()  # This returns its result, and leaves x alone.
    assert x.tolist() == [7, 0]
"""

(results,) = launch(run_pytest, {"test_yours": YOURS}, world_size=1)
failed = [name for name, (outcome, _) in results.items() if outcome not in ("passed", "skipped")]
assert all(name.startswith("test_broadcast") for name in failed), results
for name in ("collectives", "compiled_ddp", "fsdp"):
    assert results[f"test_{name}[cpu]"][0] == "passed", results
message = results["test_broadcast[cpu]"][1].splitlines()
assert "Rank 1 of 2" in message[0], message
print("", message[0], *(line for line in message if "At index" in line), sep="\n")

# %%
# The failure names the rank and shows the values, as pytest does in one process. A hang fails too,
# with the explanation that you met in :lesson:`hangs`. And what this machine couldn't test is
# listed as skipped, with a reason that ``pytest -rs`` prints.
#
# Cheaper than processes
# ----------------------
# Processes are slow to start and awkward to debug, so PyTorch has two stand-ins.
#
# - With the *threaded* group, each rank is a thread, and a collective is a few lines of Python that
#   copy between their tensors. ``MultiThreadedTestCase`` is its base class, and
#   ``spawn_threads_and_init_comms`` its decorator.
# - With the *fake* group, one process plays one rank of as many as you like, and collectives return
#   at once with nothing sent. Values are meaningless, so a test can check only shapes and that the
#   code runs. That also works on the ``meta`` device, whose tensors have no data.
#
# What do you give up? This function takes a rank's rows of three numbers, subtracts the whole
# batch's mean, and gives every rank all the rows. It has a switch for each of seven bugs. Predict
# which of them a test on threads will miss.

BUGS = [
    "two ranks assumed",
    "rows not gathered",
    "divides by own rows",
    "rank 0 sets a global",
    "reads before wait()",
    "stacked output",
    "no device given",
]
shared: dict[str, Tensor] = {}


def centred_batch(x: Tensor, bug: str | None) -> Tensor:
    ranks = 2 if bug == "two ranks assumed" else dist.get_world_size()
    total = torch.zeros(3, device=None if bug == "no device given" else x.device)
    total = total + x.sum(0)
    work: Any = dist.all_reduce(total, async_op=True)
    if bug != "reads before wait()":
        work.wait()
    mean = total / (len(x) if bug == "divides by own rows" else len(x) * ranks)
    work.wait()
    if bug == "rank 0 sets a global":  # where it should broadcast
        if dist.get_rank() == 0:
            shared["mean"] = mean
        dist.barrier()
        mean = shared.get("mean", torch.zeros_like(mean))
    if bug == "rows not gathered":
        return x - mean
    whole = x.new_empty((ranks, *x.shape) if bug == "stacked output" else (ranks * len(x), 3))
    dist.all_gather_single(whole, x - mean)
    return whole.view(-1, 3)


# %%
# One test serves for every kind of group. It makes rank 1 a little late, as some rank always is.
# We run it on the CPU on any machine, since the question is what a machine without a GPU can find.
# The stand-ins replace the process group, so they run inside a launch of one rank.

import logging
import time


def passes(bug: str | None, values: bool = True, device: str = "cpu") -> bool:
    batch = torch.arange(dist.get_world_size() * 12.0, device=device).view(-1, 3)
    dist.barrier()
    time.sleep(0.1 * dist.get_rank())
    try:
        got = centred_batch(batch.chunk(dist.get_world_size())[dist.get_rank()], bug)
    except RuntimeError:
        return False
    return got.shape == batch.shape and (not values or torch.allclose(got, batch - batch.mean(0)))


def try_each(**options: Any) -> list[bool]:
    """Whether the correct code passes, and then whether each bug does."""
    shared.clear()
    return [passes(bug, **options) for bug in [None, *BUGS]]


def stand_ins() -> dict[str, list[list[bool]]]:
    logging.getLogger("torch.utils.cpp_extension").setLevel("ERROR")  # It looks for a CUDA toolkit.
    from torch.testing._internal.common_distributed import spawn_threads_and_init_comms
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torch.testing._internal.distributed.multi_threaded_pg import ThreadLocalWorld

    setattr(ThreadLocalWorld, "comms", [])  # noqa: B010 (PyTorch 2.11 needs it to tidy up)
    found = {"1 process": [try_each()]}
    dist.destroy_process_group()  # The real group of one, which launch made.

    pretended = 64
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=pretended)
    assert not passes(None), "a fake group gets even the correct code's values wrong"
    found["fake (cpu)"] = [try_each(values=False)]
    found["fake (meta)"] = [try_each(values=False, device="meta")]
    dist.destroy_process_group()

    @spawn_threads_and_init_comms(world_size=2)
    def on_threads(self: None) -> None:
        found.setdefault("2 threads", []).append(try_each())

    on_threads(None)  # The decorator expects a method.
    return found


[verdicts] = launch(stand_ins, world_size=1, device="cpu", explain=False)
verdicts["2 processes"] = launch(try_each, device="cpu")

caught = {}
for kind, by_rank in verdicts.items():
    correct, *buggy = (all(ranks) for ranks in zip(*by_rank, strict=True))
    assert correct, f"{kind} rejects the correct code"
    caught[kind] = {bug for bug, passed in zip(BUGS, buggy, strict=True) if not passed}
    print(f"{kind:>11}: catches {len(caught[kind])} of {len(BUGS)}")

two_ranks, not_gathered, own_rows, a_global, no_wait, stacked, no_device = BUGS
assert caught == {
    "1 process": {two_ranks, stacked},
    "fake (cpu)": {two_ranks, not_gathered},
    "fake (meta)": {two_ranks, not_gathered, no_device},
    "2 threads": {not_gathered, own_rows},
    "2 processes": {not_gathered, own_rows, a_global, no_wait, stacked},
}, caught

fig, ax = figures.subplots(figsize=(6.4, 3.7))
for column, kind in enumerate(caught):
    for row, bug in enumerate(BUGS):
        hit = bug in caught[kind]
        ax.barh(row, 0.94, height=0.88, left=column - 0.47, color="0.2" if hit else "0.93")
        word, colour = ("caught", "white") if hit else ("missed", "0.35")
        ax.text(column, row, word, color=colour, ha="center", va="center")
ax.set_xticks(range(len(caught)), [kind.replace(" ", "\n") for kind in caught])
ax.set_yticks(range(len(BUGS)), BUGS)
ax.set(title="No one kind of test catches every bug", ylim=(len(BUGS) - 0.5, -0.5))
ax.tick_params(length=0)
ax.spines[:].set_visible(False)
ax.grid(False)
figures.show(
    fig,
    alt="A grid of seven bugs by five kinds of test. Two processes catch the most, and alone catch "
    "the global variable and the early read. Only the fake group on the meta device catches the "
    "missing device. No column is full.",
)

# %%
# Read it column by column.
#
# - **One process** has a real backend, but a sum over one rank changes nothing.
# - **The fake group** reaches a size that you don't have, here 64, and sees no wrong value. On
#   ``meta`` it also finds a tensor that was left on the CPU. Every test on the CPU passes that
#   bug, and on a GPU it would raise at once.
# - **Threads** check arithmetic. But they share their globals, the random generator among them,
#   and their collectives have finished on return, so a missing broadcast or wait does no harm.
# - **Processes** share nothing and obey a real backend's rules. PyTorch documents the stacked
#   output, and both stand-ins accept it, but Gloo doesn't. Yet two ranks can't show that the code
#   works for three.
#
# What a pass on the CPU proves
# -----------------------------
# It proves the logic: who sends what to whom, and that the result equals one process's. It says
# nothing of races between streams, an accelerator's kernels, rounding and memory, or the rules of
# NCCL and XCCL. Nor does ``aot_eager`` test the code that Inductor generates. This page was made on
# a CPU, so its ``accelerator`` tests were skipped. Run the same files on the real device before you
# rely on it.
#
# - Give tests a device, take the backend from it, and bind each rank to its own.
# - Skip for a missing capability, and read the list of skips. On a CI machine that should have a
#   GPU, set ``EVERYRANK_DEVICE=cuda``, and the plugin makes its absence an error.
# - Clear the compiler's state in every rank, and assert that something was compiled.
# - Use a fake group for shapes at scale and threads for many quick cases. Keep some tests on real
#   processes, at more than one size.
#
# Next, :lesson:`multi_node` takes the tested program to several machines.
#
# Exercise
# --------
# Test the test. ``mean(x)`` should return, on every rank, the mean of all ranks' values together.
# Write assertions that accept a correct ``mean`` and reject faulty ones, on any device.


def assert_global_mean(mean: Callable[[Tensor], Tensor], device: torch.device) -> None:
    """Runs on every rank. Call ``mean`` once, on a vector, and assert on the result."""
    raise NotImplementedError


# %%
# The check hands your test a correct function and three faulty ones, on three ranks. A bug is
# caught if any rank objects.

from functools import partial


def candidate(bug: str | None, x: Tensor) -> Tensor:
    sums = torch.stack([x.sum(), x.new_tensor(len(x))])
    if bug == "averages the ranks' means":
        sums = sums / len(x)
    if bug != "never communicates":
        dist.all_reduce(sums)
    if bug == "is right on rank 0 only" and dist.get_rank() > 0:
        return x.mean()
    return sums[0] / sums[1]


def test_the_test() -> None:
    for bug in (None, "never communicates", "is right on rank 0 only", "averages the ranks' means"):
        objections = torch.zeros(1, device=current_device())
        try:
            assert_global_mean(partial(candidate, bug), current_device())
        except AssertionError:
            objections += 1
        dist.all_reduce(objections)
        if bug is None:
            assert not objections, "your test rejects the correct function"
        else:
            assert objections, f"your test accepts a function that {bug}"


check(test_the_test, world_size=3)

# %%
# .. dropdown:: Solution
#
#    Every rank builds all the shares, so it knows the answer without communicating. The shares
#    differ in their values and in their lengths.
#
#    .. code-block:: python
#
#       def assert_global_mean(mean, device):
#           shares = [torch.arange(r + 1.0, device=device) for r in range(dist.get_world_size())]
#           assert_close(mean(shares[dist.get_rank()]), torch.cat(shares).mean())
#
# .. dropdown:: A plausible wrong answer
#
#    The values differ between ranks, but the lengths don't, and then a mean of means is right.
#    Real processes on real GPUs would pass it too.
#
#    .. code-block:: python
#
#       def assert_global_mean(mean, device):
#           batch = torch.arange(4.0 * dist.get_world_size(), device=device)
#           assert_close(mean(batch.view(-1, 4)[dist.get_rank()]), batch.mean())
