"""Who made the call that is being recorded."""

import sys

from everyrank._base.phrases import printable
from everyrank._trace import sites

_FRAMEWORKS = {
    "Trainer": ("transformers.trainer",),
    "Lightning": ("lightning.", "pytorch_lightning."),
    "Accelerate": ("accelerate.",),
}


def readers_line() -> str:
    site = sites.with_source(sites.find_site(sys._getframe()))
    return printable(f"{site.file}:{site.line}: {site.text}") if site else ""


def framework() -> str:
    """The library whose loop, or whose wrapper of the optimizer, made the call."""
    modules = [frame.f_globals.get("__name__", "") for frame in sites.stack_of(sys._getframe())]
    for name, starts in _FRAMEWORKS.items():
        if any(module.startswith(starts) for module in modules):
            return name
    return ""


def called_by_reader() -> bool:
    owners = (sites.owner(frame.f_code.co_filename) for frame in sites.stack_of(sys._getframe()))
    return next((owner for owner in owners if owner in ("reader", "library")), "") == "reader"
