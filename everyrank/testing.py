"""A pytest plugin: run a test on every type of device, and on several ranks.

Installing everyrank registers it. It adds the :func:`device` fixture and the markers ``ranks``,
``min_accelerators`` and ``min_backend_version``, and imports torch only for tests that use them.
"""

import contextlib
import inspect
import os
import pickle
import textwrap
import unittest
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from everyrank._base.errors import DeadlockError, RankError
from everyrank._base.launchers import launcher
from everyrank._launch import terminal
from everyrank._torch.versions import prepare_torch

if TYPE_CHECKING:
    import torch

__all__ = ["device"]


# Each marker's arguments are those of the function that checks them.


def _ranks(n: int, *, timeout: float | timedelta | None = 300) -> tuple[int, timedelta | None]:
    from everyrank.accelerator import as_timedelta

    return _count(n), as_timedelta(timeout)


def _count(n: int) -> int:
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ValueError(f"it needs a whole number of at least 1, not {n!r}")
    return n


def _versions(**versions: tuple[int, ...]) -> tuple[int, ...]:
    if versions.keys() != {"nccl"}:
        raise ValueError("it takes nccl= alone, since PyTorch gives no other backend's version")
    version = versions["nccl"]
    if not (isinstance(version, tuple) and version and all(type(n) is int for n in version)):
        raise ValueError(f"a version is a tuple of whole numbers, not {version!r}")
    return version


_MARKERS: dict[str, tuple[Callable[..., Any], str, str]] = {
    "ranks": (_ranks, "2, timeout=300", "run the test on that many ranks, in a process group"),
    "min_accelerators": (_count, "2", "skip unless the test has that many accelerator devices"),
    "min_backend_version": (_versions, "nccl=(2, 19)", "skip if that backend is in use and older"),
}


def _marker(item: pytest.Item, name: str) -> Any:
    """Return the checked arguments of the marker, or None if the test doesn't have it."""
    if (mark := item.get_closest_marker(name)) is None:
        return None
    read, example, _ = _MARKERS[name]
    try:
        inspect.signature(read).bind(*mark.args, **mark.kwargs)
        return read(*mark.args, **mark.kwargs)
    except (TypeError, ValueError) as error:
        problem = str(error).rstrip(".")
    _fail(f"Bad {name} marker: {problem}. Write, for example, @pytest.mark.{name}({example}).")


def _fail(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True)


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """Let a rank's debugger reach the terminal, as pytest's own does."""
    capture = session.config.pluginmanager.getplugin("capturemanager")

    @contextlib.contextmanager
    def uncaptured() -> Iterator[None]:
        capture.suspend(in_=True)
        try:
            yield
        finally:
            capture.resume()

    if capture is not None:
        with uncaptured():
            if terminal.is_there():
                terminal.uncaptured = uncaptured
        capture.suspend()  # Outside tests it is off, or it would take pytest's own output.
    terminal.debugs_failures = session.config.getoption("usepdb", False)


def pytest_configure(config: pytest.Config) -> None:
    for name, (_, example, meaning) in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}({example}): {meaning} (everyrank).")


@pytest.fixture(params=["cpu", "accelerator"])
def device(request: pytest.FixtureRequest) -> "torch.device":
    """Run the test twice: on the CPU, and on this machine's accelerator or else as a skip.

    In a test marked ``ranks``, each rank gets the device that it is bound to.
    """
    import torch

    prepare_torch()
    device_type = request.param
    if device_type == "accelerator":
        found = torch.accelerator.current_accelerator(check_available=True)
        device_type = _preferred_device()
        if device_type == "cpu":
            asked = os.environ.get("EVERYRANK_DEVICE")
            _skip(f"EVERYRANK_DEVICE={asked}" if asked else "this machine has no accelerator")
        if torch.device(device_type).type != str(found):
            raise RuntimeError(f"EVERYRANK_DEVICE={device_type} was asked for, but none is here.")
    chosen = torch.device(device_type)
    _skip_unless_capable(request.node, chosen.type)  # Before other fixtures put work on it.
    return chosen


def _preferred_device() -> str:
    """A test with no group can use an accelerator that has no collectives, such as MPS."""
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return os.environ.get("EVERYRANK_DEVICE") or str(found or "cpu")


def _skip_unless_capable(item: pytest.Item, device_type: str | None) -> None:
    import torch

    from everyrank._launch.devices import decide, shares_devices
    from everyrank.accelerator import Place, collective_backend

    prepare_torch()
    ranks, wanted, oldest = (_marker(item, name) for name in _MARKERS)
    size = ranks[0] if ranks else 1
    if not device_type:
        chosen = decide(Place(0, size, 0, size)).device if ranks else _preferred_device()
        device_type = torch.device(chosen).type
    backend = collective_backend(device_type)
    if device_type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if str(accelerator) == device_type else 0
        if count < (needed := max(1 if shares_devices() else size, wanted or 1)):
            _skip(f"needs {needed} {device_type} device(s), and this machine has {count}")
    elif wanted:
        _skip(f"needs {wanted} accelerator device(s), and is on the CPU")
    if size > 1 and backend is None:
        _skip(f"this build of PyTorch has no backend for collectives on {device_type}")
    if oldest and backend == "nccl" and (found := torch.cuda.nccl.version()[:3]) < oldest:
        _skip(f"needs nccl {'.'.join(map(str, oldest))}, and found {'.'.join(map(str, found))}")


def _device_type(item: pytest.Item) -> str | None:
    """Return the type of the test's ``device``, which may be the project's own fixture."""
    import torch

    value = getattr(item, "funcargs", {}).get("device")
    return torch.device(value).type if isinstance(value, str | torch.device) else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # A bad marker is an error on every machine, not only on those where the test would run.
    ranks, *_ = [_marker(item, name) for name in _MARKERS]
    if not ranks:
        return
    from everyrank.accelerator import find_place

    if not isinstance(item, pytest.Function) or isinstance(item.instance, unittest.TestCase):
        _fail("The ranks marker needs a test function, or a method of a class that is no TestCase.")
    if inspect.iscoroutinefunction(item.obj) or inspect.isasyncgenfunction(item.obj):
        _fail("The ranks marker can't run an async test. Call asyncio.run() in a plain one.")
    if (place := find_place()) is not None:
        _fail(
            f"A test marked ranks starts its own, but this is rank {place.rank} of a job already. "
            f"Run pytest without {launcher()}, and with RANK and WORLD_SIZE unset."
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if any(map(item.get_closest_marker, _MARKERS)):
        _skip_unless_capable(item, _device_type(item))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (ranks := _marker(pyfuncitem, "ranks")) is None:
        return None
    outcomes = _launch(pyfuncitem, *ranks)
    for rank, (outcome, reason) in enumerate(outcomes):
        if len(set(outcomes)) > 1:
            reason += f" (on rank {rank})"
        if outcome == "skip":
            _skip(reason)
        elif outcome == "xfail":
            pytest.xfail(reason)
        elif outcome == "returned":
            message = f"{pyfuncitem.nodeid} returned a {reason}. Did you mean to assert it?"
            warnings.warn(pytest.PytestReturnNotNoneWarning(message), stacklevel=1)
    return True


def _launch(item: pytest.Function, size: int, timeout: timedelta | None) -> list[tuple[str, str]]:
    from everyrank._launch.shipping import Call
    from everyrank._launch.supervisor import Supervisor
    from everyrank._launch.under_pytest import Rewriting, difference, run_test

    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    device_type = _device_type(item)
    own_device = device_type is not None and "device" in arguments
    parts = {"the test": item.obj} | {f"the test's argument {k}": v for k, v in arguments.items()}
    call = Call(run_test, (Rewriting(item.module.__name__), item.obj, arguments, own_device), parts)
    try:
        with Supervisor(size, device_type) as session:
            return session.call(call, timeout, last=True)
    except pickle.PicklingError as error:
        report = str(error)
    except (RankError, DeadlockError) as error:
        # xfail(raises=...) goes by the type of the exception, so it needs the rank's own.
        if any("raises" in mark.kwargs for mark in item.iter_markers("xfail")):
            if cause := error.__cause__:
                cause.add_note(str(error))
                raise cause from None
            raise
        report = str(error)
        if lines := difference(item, error.__cause__):
            report += "\n\n" + textwrap.indent("\n".join(lines), "  ")
    _fail(report)  # Out here, so that pytest doesn't print the same error twice.
