"""Find the reader's own line in a stack that is mostly PyTorch's."""

import contextlib
import functools
import gc
import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from types import CodeType, FrameType
from typing import Literal, TypeVar

from everyrank._base.lessons import ROOT
from everyrank._torch import source
from everyrank._torch.source import DDP_BACKWARD, role, runs_backward, torch_path
from everyrank._trace.conditions import guards_of
from everyrank._trace.records import Frame, Site

T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED_LESSONS = _PACKAGE + "_course" + os.sep
_TINY_MODEL = str(ROOT / "examples" / "ladder" / "model.py")  # A library's, as everyrank.tiny
_OURS = (_PACKAGE + "_", _PACKAGE + "accelerator.py")
_STDLIB = ("<frozen ", sysconfig.get_path("stdlib") + os.sep)

THREAD_NAME = "everyrank"
"""Of each thread of ours, which can wake no rank."""

_MOST_KNOWN = 1024
# The code objects are kept so that no others get their ids.
_known: dict[tuple[int, ...], tuple[Site | None, list[CodeType]]] = {}
_paused_thresholds: list[int] = []
file_names: dict[str, str] = {}
"""What the reader calls a file whose name is made up, such as ``Cell In[3]``."""


@functools.cache
def owner(file: str) -> Literal["torch", "machinery", "library", "reader"]:
    if torch_path(file):
        return "torch"
    if file == _TINY_MODEL:
        return "library"
    if file.startswith(_INSTALLED_LESSONS):
        return "reader"
    if file.startswith(_OURS):
        return "machinery"
    if "site-packages" in file or "dist-packages" in file:
        return "machinery" if f"{os.sep}tqdm{os.sep}" in file else "library"
    if file.startswith(_STDLIB):
        return "machinery"
    return "library" if file.startswith(_PACKAGE) else "reader"


def find_site(frame: FrameType | None, foreign: bool = False) -> Site | None:
    """``foreign`` is for a thread that Python didn't start: an accelerator's backward pass."""
    if frame is None or foreign:
        with other_threads() as others:
            main = others.get(threading.main_thread().ident or 0)
            return _walk([*stack_of(frame), *stack_of(main)], _reducer(frame))
    # A loop comes by the same instructions again and again.
    path: list[int] = []
    outer: FrameType | None = frame
    while outer is not None and (code := id(outer.f_code)) not in _STARTERS:
        path += code, outer.f_lasti
        outer = outer.f_back
    if (known := _known.get(key := tuple(path))) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        frames = list(stack_of(frame))
        known = _known[key] = _walk(frames, _reducer(frame)), [each.f_code for each in frames]
    return known[0]


def _reducer(frame: FrameType | None) -> str | None:
    """DDP's reducer is C++, so nothing stands between the autograd engine and its all-reduce."""
    return DDP_BACKWARD if frame is None or runs_backward(frame) else None


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and id(frame.f_code) not in _STARTERS:
        yield frame
        frame = frame.f_back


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


def _walk(frames: list[FrameType], through: str | None) -> Site | None:
    function = library = pytorch = None
    own: list[tuple[str, int]] = []
    for frame in frames:
        code = frame.f_code
        if (whose := owner(code.co_filename)) == "torch":
            name, part = role(code.co_filename, code.co_name)
            if not own:
                pytorch, function = frame, name or function
                if part and through != source.DDP_BUFFERS and part != source.RECOMPUTATION:
                    through = part
            if part == source.RECOMPUTATION and through is None:
                through = part
        elif whose == "reader":
            own.append((code.co_filename, frame.f_lineno))
        elif whose == "library":
            library = library or frame
    if own:
        return _site(tuple(own), function, through)
    if (shown := library or pytorch) is None:
        return None
    return Site(shown.f_code.co_filename, shown.f_lineno, function, through)


@functools.lru_cache(1024)
def _site(own: tuple[tuple[str, int], ...], function: str | None, through: str | None) -> Site:
    return Site(*own[0], function, through, stack=tuple(Frame(*at) for at in reversed(own)))


def run_program(program: Callable[..., T], *args: object) -> T:
    """Call a program. No line of whatever started it is then taken for one of its own."""
    return program(*args)


# Above the second, a forked process has its parent's frames.
_STARTERS = {id(run_program.__code__), id(BaseProcess.run.__code__)}


@functools.lru_cache(1024)
def with_source(site: Site | None) -> Site | None:
    """Add what a judge needs that can't open this process's files."""
    if site is None:
        return None
    file, _, text, _ = _quoted(site.file, site.line)
    stack = tuple(_quoted(frame.file, frame.line) for frame in site.stack)
    return site._replace(file=file, text=text, stack=stack)


def _quoted(file: str, line: int) -> Frame:
    name = file_names.get(file) or os.path.basename(file)
    guards = guards_of(file, line) if owner(file) == "reader" else ()
    return Frame(name, line, linecache.getline(file, line).strip(), guards)
