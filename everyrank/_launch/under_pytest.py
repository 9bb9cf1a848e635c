"""A rank's half of the pytest plugin, and the only user of pytest's assertion machinery."""

import ast
import contextlib
import io
import sys
import traceback
import unittest
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import CodeType
from typing import Any

import pytest
import torch.distributed as dist
from _pytest.assertion import rewrite, util

from everyrank._launch.own_modules.mirror import Loader
from everyrank._launch.shipping import load_result, save_result
from everyrank.accelerator import current_device


class Rewriting:
    """Unpickling this makes a rank import the modules that pytest has rewritten as pytest does.

    It must come first among the arguments, since unpickling the test is what imports its module.
    """

    def __init__(self, test_module: str) -> None:
        self.files = {
            name: spec.origin
            for name, module in list(sys.modules.items())
            # Asking a lazy module for an attribute could load it.
            if (spec := getattr(module, "__dict__", {}).get("__spec__"))
            and isinstance(spec.loader, rewrite.AssertionRewritingHook)
            # pytest rewrites every package that has a plugin too, which would only cost time.
            and (name == test_module or not _is_library(name, spec.origin))
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self.files,)


def _is_library(name: str, path: str) -> bool:
    return name.partition(".")[0] == "everyrank" or "site-packages" in path


def _install(files: dict[str, str]) -> None:
    class Rewritten:
        def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
            if name not in files:
                return None
            return spec_from_file_location(name, files[name], loader=_Loader(name, files[name]))

    class Parents:
        """Under --import-mode=importlib, a test module's packages need not be importable."""

        def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
            is_parent = any(module.startswith(f"{name}.") for module in files)
            return ModuleSpec(name, None, is_package=True) if is_parent else None

    sys.meta_path[:] = [Rewritten(), *sys.meta_path, Parents()]


class _Loader(Loader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite.rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


def run_test(
    _: object, test: Callable[..., object], arguments: dict[str, Any], own_device: bool
) -> tuple[str, str]:
    """Run the test as this rank. Unless it fails, return its outcome and the reason."""
    if own_device:
        arguments["device"] = current_device()
    compared: dict[object, tuple[str, object, object]] = {}

    def remember(operator: str, left: object, right: object) -> None:
        assertion = sys._getframe(2)
        compared[assertion, assertion.f_lineno] = operator, left, right

    util._reprcompare = remember
    try:
        result = test(**arguments)
    except (pytest.skip.Exception, unittest.SkipTest, pytest.xfail.Exception) as stop:
        # Raising would stop the other ranks, and could hide that one was about to fail.
        outcome = "xfail" if isinstance(stop, pytest.xfail.Exception) else "skip"
        print(f"Rank {dist.get_rank()} left the test by {outcome}: {stop}", file=sys.stderr)
        return outcome, str(stop)
    except AssertionError as error:
        # Explaining a difference takes pytest's configuration and hooks, which only the caller has.
        *_, place = traceback.walk_tb(error.__traceback__)
        with contextlib.suppress(Exception):  # It was no comparison, or can't be pickled.
            save_result(compared[place], saved := io.BytesIO(), [])
            vars(error)["_compared"] = saved.getvalue()
        raise
    return ("pass", "") if result is None else ("returned", type(result).__name__)


def difference(item: pytest.Item, error: BaseException | None) -> list[str]:
    """Return pytest's account of how the two sides of a rank's failed comparison differ."""
    with contextlib.suppress(Exception):
        operator, left, right = load_result(io.BytesIO(vars(error)["_compared"]), [])
        hook = item.ihook.pytest_assertrepr_compare
        for lines in hook(config=item.config, op=operator, left=left, right=right):
            if lines:
                return list(lines)
    return []
