"""The public ``launch``."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from everyrank._launch.joined import launch_joined
from everyrank._launch.limits import checked_world_size
from everyrank._launch.shipping import Call
from everyrank._launch.supervisor import Supervisor
from everyrank._trace.timeline import record_launches_only
from everyrank.accelerator import as_timedelta, find_place

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    *args: Any,
    world_size: int = 2,
    device: str | torch.device | None = None,
    timeout: float | timedelta | None = None,
    explain: bool = True,
    debug: bool = False,
) -> list[T]:
    """Run ``fn(*args)`` on ``world_size`` fresh ranks, and return their results in rank order.

    Each rank is a process that has been through :func:`init_distributed`. It works on copies of
    ``args`` and of the variables that ``fn`` uses, so the caller's own are unchanged: return what
    you want to keep. Tensors arrive on the CPU, in both directions.

    Under ``torchrun``, ``srun`` or ``mpirun`` nothing is started. The calling process takes part
    as its own rank, runs rank 0's copy of the call, and still gets every rank's result.

    Args:
        fn: Any function, including one from a notebook cell or a script with no main guard.
        args: Its arguments, the same for every rank.
        world_size: The number of ranks, at most 128.
        device: A device type, as for :func:`init_distributed`.
        timeout: A limit for the whole job, in seconds or as a ``timedelta``. In another
            launcher's job, it limits each wait for other ranks instead.
        explain: Whether to watch the ranks' communication for hangs and mismatches. Without it,
            PyTorch's own behaviour shows.
        debug: Whether to open pdb on a fresh rank that raises, before the ranks are stopped.

    Raises:
        RankError: A rank failed. The others have been stopped.
        DeadlockError: The ranks can no longer make progress, or their calls don't match.
        TimeoutError: The job ran past ``timeout``. On fresh ranks, this says where each one was,
            and is a ``DeadlockError`` too.
    """
    _check_callable(fn, args)
    world_size = checked_world_size(world_size)
    limit = as_timedelta(timeout)
    call = Call(fn, args)
    record_launches_only()
    if (place := find_place()) is not None:
        return launch_joined(place, call, world_size, device, limit, explain)
    with Supervisor(world_size, device, explain) as ranks:
        return ranks.call(call, limit, last=True, debug=debug)


def _check_callable(fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if not callable(fn):
        raise TypeError(
            f"launch needs a function, not a {type(fn).__name__}. "
            "Write launch(train, x), not launch(train(x))."
        )
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*args)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError as error:
        raise TypeError(
            f"launch can't call {getattr(fn, '__name__', fn)} with the {len(args)} argument(s) "
            f"given: {error}. Unlike mp.spawn it passes no rank: call dist.get_rank(). The "
            "number of ranks goes by keyword: world_size=4."
        ) from None
