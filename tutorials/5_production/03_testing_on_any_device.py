"""
Testing on any device
=====================

Your distributed tests need two NVIDIA GPUs, so on your laptop, in most CI and on every other
accelerator they are skipped. How do you make them run everywhere, and what does a pass on the CPU
prove?

You will run one file of tests on any device, the way PyTorch runs its own, and see how a CUDA-only
test is ported to that form. A pytest plugin then gives your own project the same. Last, you will
plant bugs, to see which of them threads or a fake process group let through. Read
:lesson:`silent_bugs` and :lesson:`compiled_collectives` first. This lesson needs the course's
``testing`` :doc:`extra </install>`, which brings pytest.
"""

# %%
# Tests for any device
# --------------------
# This file tests functional collectives, a compiled DDP model and FSDP2, each on two processes. It
# is built on PyTorch's own test classes, and no vendor's name decides where it runs.

from everyrank import examples

examples.show("device_tests/test_ported.py")

# %%
# We copy it with its neighbours to a project folder, and run it beside a test that needs CUDA.

import os
import shutil
import tempfile

from everyrank import current_device

project = tempfile.TemporaryDirectory()
shutil.copytree(examples.path("device_tests"), project.name, dirs_exist_ok=True)
os.environ["PYTORCH_TESTING_DEVICE_ONLY_FOR"] = f"cpu,{current_device().type}"

output = examples.show_run("pytest -qq -rp test_cuda_only.py test_ported.py", project.name)
for name in ("collectives", "compiled_ddp", "fsdp"):
    assert f"PASSED test_ported.py::TestPortedCPU::test_{name}_cpu" in output

# %%
# The three tests ran on two real processes. On a machine with GPUs the same file adds tests that
# end in ``_cuda`` or ``_xpu``. What they check is in plain functions of a device, which any test
# runner can call. As in :lesson:`silent_bugs`, ranks get different data and the answer comes from
# one process.

examples.show("device_tests/checks.py")

# %%
# A test that is green because it never ran
# -----------------------------------------
# The ``s`` in pytest's first line is this test. Without two CUDA devices it is skipped, and pytest
# is content. ``MultiProcessTestCase`` starts a process for each rank and runs the method in all of
# them. Nothing that it checks is particular to CUDA. How many of its lines are?

examples.show("device_tests/test_cuda_only.py", "TestOriginal")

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
# How the port works
# ------------------
# **A class for each type of device.** ``instantiate_device_type_tests`` treats ``TestPorted`` as a
# template. It replaces it with one class for each type of device that is present, ``TestPortedCPU``
# and perhaps ``TestPortedCUDA``, and passes each test a ``device``. XPU is included only with
# ``allow_xpu=True``, and ``PYTORCH_TESTING_DEVICE_ONLY_FOR`` narrows the choice. That ``device`` is
# the same string on every rank, such as ``"cuda:0"``, so we use only its type.
#
# **A device for each rank.** In ``rank_setup``, ``torch.accelerator.current_accelerator`` names the
# machine's type of accelerator, and returns ``None`` if there is none, which we read as the CPU.
# Pass ``check_available=True``, or a CUDA build answers "cuda" on a machine with no GPU.
#
# **Ranks that last.** ``MultiProcContinuousTest`` starts its ranks and their group once for all the
# tests of a class, and so pays for importing torch once. But Dynamo's cache and counters belong to
# the process, so a test could reuse a graph from an earlier one, or count its compilations as its
# own. Each rank clears them for itself: a reset in the parent process reaches none of them.
# PyTorch's version of ``rank_setup`` is called ``_dynamo_dist_per_rank_init``.
#
# These classes come from ``torch.testing._internal``. That package is private: it needs
# ``expecttest`` installed, may change with any release, and changes PyTorch's global settings when
# imported.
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

tests = "test_collectives", "test_compiled_ddp", "test_fsdp", "test_broadcast"
examples.show("device_tests/test_with_plugin.py", *tests)

# %%
# pytest ends with status 1 when a test fails.

import re


def outcomes(output: str) -> dict[str, str]:
    """Read each test's name and outcome from pytest's verbose output."""
    return dict(re.findall(r"(?m)^\S+::(test_.+?) (PASSED|FAILED|SKIPPED|ERROR)", output))


output = examples.run("pytest -v test_with_plugin.py", project.name, status=1)
results = outcomes(output)
for name, outcome in results.items():
    print(f"{outcome:<9}{name}")
    assert outcome in ("SKIPPED", "FAILED" if "broadcast" in name else "PASSED"), output
    assert outcome != "SKIPPED" or name.endswith("[accelerator]"), output
print("", re.search(r"(?m)^Rank 1 of 2 raised .*", output)[0], sep="\n")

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

examples.show("device_tests/test_planted_bugs.py", "centred_batch")

# %%
# One check serves for every kind of group. It makes rank 1 a little late, as some rank always is.
# We run it on the CPU on any machine, since the question is what a machine without a GPU can find.
# The tests on processes use the plugin, and these use the stand-ins.

parts = "check_centred", "fake_group", "test_fake_on_meta", "test_two_threads"
examples.show("device_tests/test_planted_bugs.py", *parts)

# %%
# Each test runs once on the correct code, and once for each bug. If it fails, it has caught that
# bug.

results = outcomes(examples.run("pytest -v --tb=no test_planted_bugs.py", project.name, status=1))
project.cleanup()
assert results["test_fake_values_are_wrong"] == "PASSED"  # Even those of the correct code.

bugs, caught = examples.load("device_tests/test_planted_bugs.py").BUGS, {}
for kind in ("one_process", "fake_on_cpu", "fake_on_meta", "two_threads", "two_processes"):
    assert results[f"test_{kind}[no bug]"] == "PASSED", f"{kind} rejects the correct code"
    caught[kind] = {bug for bug in bugs if results[f"test_{kind}[{bug}]"] == "FAILED"}
    print(f"{kind:>13}: catches {len(caught[kind])} of {len(bugs)}")

two_ranks, not_gathered, own_rows, a_global, no_wait, stacked, no_device = bugs
assert caught == {
    "one_process": {two_ranks, stacked},
    "fake_on_cpu": {two_ranks, not_gathered},
    "fake_on_meta": {two_ranks, not_gathered, no_device},
    "two_threads": {not_gathered, own_rows},
    "two_processes": {not_gathered, own_rows, a_global, no_wait, stacked},
}, caught

# %%
# The counts hide that they catch *different* bugs.

from everyrank import figures

fig, ax = figures.subplots(figsize=(6.4, 3.7))
for column, kind in enumerate(caught):
    for row, bug in enumerate(bugs):
        hit = bug in caught[kind]
        ax.barh(row, 0.94, height=0.88, left=column - 0.47, color="0.2" if hit else "0.93")
        word, colour = ("caught", "white") if hit else ("missed", "0.35")
        ax.text(column, row, word, color=colour, ha="center", va="center")
ax.set_xticks(range(len(caught)), [kind.replace("_", "\n") for kind in caught])
ax.set_yticks(range(len(bugs)), bugs)
ax.set(title="No one kind of test catches every bug", ylim=(len(bugs) - 0.5, -0.5))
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

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank import check


def assert_global_mean(mean: Callable[[Tensor], Tensor], device: torch.device) -> None:
    """Runs on every rank. Call ``mean`` once, on a vector, and assert on the result."""
    raise NotImplementedError


# %%
# The check hands your test a correct function and four faulty ones, on two ranks and on three. A
# bug is caught if any rank objects.

from functools import partial

FAULTS = [
    "never communicates",
    "is right on rank 0 only",
    "averages the ranks' means",
    "leaves out the last rank",
]


def candidate(bug: str | None, x: Tensor) -> Tensor:
    sums = torch.stack([x.sum(), x.new_tensor(len(x))])
    if bug == "averages the ranks' means":
        sums = sums / len(x)
    if bug == "leaves out the last rank" and dist.get_rank() == dist.get_world_size() - 1:
        sums.zero_()
    if bug != "never communicates":
        dist.all_reduce(sums)
    if bug == "is right on rank 0 only" and dist.get_rank() > 0:
        return x.mean()
    return sums[0] / sums[1]


def test_the_test() -> None:
    for bug in (None, *FAULTS):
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


check(test_the_test)

# %%
# .. dropdown:: Solution
#
#    Every rank builds all the shares, so it knows the answer without communicating. The shares
#    differ in their values and in their lengths.
#
#    .. code-block:: python
#
#       def assert_global_mean(mean, device) -> None:
#           shares = [torch.arange(r + 1.0, device=device) for r in range(dist.get_world_size())]
#           torch.testing.assert_close(mean(shares[dist.get_rank()]), torch.cat(shares).mean())
#
# .. dropdown:: A plausible wrong answer
#
#    The values differ between ranks, but the lengths don't, and then a mean of means is right.
#    Real processes on real GPUs would pass it too.
#
#    .. code-block:: python
#
#       def assert_global_mean(mean, device) -> None:
#           batch = torch.arange(4.0 * dist.get_world_size(), device=device)
#           torch.testing.assert_close(mean(batch.view(-1, 4)[dist.get_rank()]), batch.mean())
