"""The helper, from ``accelerator``, and the tools that start ranks and say what they did."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from everyrank._base.errors import DeadlockError, RankError

if TYPE_CHECKING:
    from everyrank._exercises import check
    from everyrank._launch.api import launch
    from everyrank._launch.session import Session
    from everyrank._tools.plan.api import plan
    from everyrank._trace.timeline import Event, Timeline, record, span
    from everyrank.accelerator import current_device, init_distributed

__all__ = [
    "DeadlockError",
    "Event",
    "RankError",
    "Session",
    "Timeline",
    "check",
    "current_device",
    "init_distributed",
    "launch",
    "plan",
    "record",
    "span",
]

# Importing torch takes seconds, and can fail. Whatever needs it is loaded on first use, so that
# the launch server and the command line can start without it.
_LAZY = {
    "Event": "_trace.timeline",
    "Session": "_launch.session",
    "Timeline": "_trace.timeline",
    "check": "_exercises",
    "current_device": "accelerator",
    "init_distributed": "accelerator",
    "launch": "_launch.api",
    "plan": "_tools.plan.api",
    "record": "_trace.timeline",
    "span": "_trace.timeline",
}


def load_ipython_extension(shell: Any) -> None:
    """``%load_ext everyrank`` calls this."""
    import_module("everyrank._torch.versions").prepare_torch()
    shell.register_magics(import_module("everyrank._launch.magics").RankMagics)


def unload_ipython_extension(shell: Any) -> None:
    shell.magics_manager.registry["RankMagics"].stop()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'everyrank' has no attribute {name!r}")
        if name in ("launch", "Session"):
            import_module("everyrank._launch.client").start_early()
        import_module("everyrank._torch.versions").prepare_torch()
        return getattr(import_module(f"everyrank.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})
