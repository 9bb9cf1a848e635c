"""Find the reader's own line in a stack that is mostly PyTorch's."""

import ast
import contextlib
import functools
import gc
import linecache
import os
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Literal, TypeVar

from everyrank._torch.source import DDP_BACKWARD, DDP_BUFFERS, role, runs_backward, torch_path
from everyrank._watch.records import Site

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED_LESSONS = _PACKAGE + "_course" + os.sep
_OURS = (_PACKAGE + "_", _PACKAGE + "accelerator.py")
_STDLIB = ("<frozen ", sysconfig.get_path("stdlib") + os.sep)

_paused_thresholds: list[int] = []
file_names: dict[str, str] = {}
"""What the reader calls a file whose name is made up, such as ``Cell In[3]``."""


@functools.cache
def owner(file: str) -> Literal["torch", "machinery", "library", "reader"]:
    if torch_path(file):
        return "torch"
    if file.startswith(_INSTALLED_LESSONS):
        return "reader"
    if file.startswith(_OURS):
        return "machinery"
    if "site-packages" in file or "dist-packages" in file:
        return "machinery" if f"{os.sep}tqdm{os.sep}" in file else "library"
    if file.startswith(_STDLIB):
        return "machinery"
    return "library" if file.startswith(_PACKAGE) else "reader"


def find_site(frame: FrameType | None) -> Site | None:
    # DDP's reducer is C++, so nothing stands between the autograd engine and its all-reduce.
    if frame is not None:
        return _walk(frame, DDP_BACKWARD if runs_backward(frame) else None)
    with other_threads() as frames:  # An accelerator's backward pass has a thread of its own.
        return _walk(frames.get(threading.main_thread().ident or 0), DDP_BACKWARD)


@contextlib.contextmanager
def other_threads() -> Iterator[dict[int, FrameType]]:
    """Lend each other thread's innermost frame. A frame that is kept keeps its tensors."""
    # Python 3.11 can collect garbage halfway through a step along a stack. If that lets the
    # stack's thread run, the process crashes.
    if sys.version_info < (3, 12) and (threshold := gc.get_threshold()[0]):
        _paused_thresholds.append(threshold)
        gc.set_threshold(0)
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    try:
        yield frames
    finally:
        frames.clear()
        _resume_collecting()


def _resume_collecting() -> None:
    with contextlib.suppress(IndexError):
        gc.set_threshold(_paused_thresholds.pop())


if hasattr(os, "register_at_fork"):  # A DataLoader may fork during a pause.
    os.register_at_fork(after_in_child=_resume_collecting)


def _walk(frame: FrameType | None, through: str | None) -> Site | None:
    function = fallback = None
    while frame is not None and frame.f_code is not run_program.__code__:
        code = frame.f_code
        whose = owner(code.co_filename)
        if whose == "reader":
            return Site(code.co_filename, frame.f_lineno, function, through)
        if whose == "library" and fallback is None:
            fallback = Site(code.co_filename, frame.f_lineno, function, through)
        name, part = role(code.co_filename, code.co_name)
        function = name or function
        if part and through != DDP_BUFFERS:
            through = part
        frame = frame.f_back
    return fallback


def run_program(program: Callable[..., T], *args: object) -> T:
    """Call a program. No line of whatever started it is then taken for one of its own."""
    return program(*args)


@functools.lru_cache(1024)
def with_source(site: Site | None) -> Site | None:
    """Add what a judge needs that can't open this process's files."""
    return site and site._replace(
        file=file_names.get(site.file) or os.path.basename(site.file),
        text=linecache.getline(site.file, site.line).strip(),
        rank_test=_rank_test(site),
    )


def _rank_test(site: Site) -> str | None:
    tests = [
        ast.unparse(node.test)
        for node in _branches(site.file)
        if node.body[0].lineno <= site.line <= (node.end_lineno or 0)
    ]
    return next((t for t in reversed(tests) if re.search(r"rank|is_main|is_master", t, re.I)), None)


@functools.lru_cache(16)
def _branches(file: str) -> list[ast.If]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # A cell may use IPython's syntax.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.If)]
