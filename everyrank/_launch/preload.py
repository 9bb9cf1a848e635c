"""Import, once, what every rank of every launch would otherwise import by itself."""

import contextlib
import gc
import importlib
from collections.abc import Iterable

from everyrank._torch.source import LAZY_IMPORTS


def preload(more: Iterable[str] = ()) -> None:
    gc.disable()  # Imports make many objects and little garbage.
    for module in ("everyrank._launch.rank", *LAZY_IMPORTS, *more):
        with contextlib.suppress(Exception):  # A rank that needs it will report this itself.
            importlib.import_module(module)
    with contextlib.suppress(Exception):
        # The first mention of a backend has PyTorch search every installed package for it.
        importlib.import_module("torch.distributed").BackendConfig("gloo")
    # Keeps the collector from touching, and so copying, the pages that forked ranks share.
    gc.freeze()
    gc.enable()
