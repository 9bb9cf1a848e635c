"""Do what Python does at exit, in a rank that will be killed, or kept for the next launch.

Only the program's own objects are looked at: what was there before it has been frozen.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import io
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

from everyrank._trace.sites import THREAD_NAME

# Their objects write nothing when they go, and may be what the other ranks still talk through.
_STILL_NEEDED = ("everyrank", "multiprocessing", "torch")


def begin() -> None:
    atexit._clear()  # Those handlers tear down torch, which is slow and, here, needless.
    atexit.register(logging.shutdown)


def finish(ours: Path) -> bool:
    """Return whether the program had no threads. Files in the folder ``ours`` stay open."""
    alone = not any(map(_is_the_programs, threading.enumerate()))
    if not alone:
        threading._shutdown()  # type: ignore[attr-defined]
        threading.excepthook = lambda _: None  # At a real exit, a daemon never sees files close.
    atexit._run_exitfuncs()
    objects = gc.get_objects()
    for each in _of_kinds(objects, lambda kind: kind is weakref.finalize):
        if each.atexit and not _is_still_needed(each.peek()[1]):
            each()
    for each in _of_kinds(objects, _has_finalizer):  # A ZipFile writes its index only now.
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(each))
    for file in _written_files(objects, ours):
        try:
            file.close()
        except OSError as error:
            raise OSError(error.errno, error.strerror, getattr(file, "name", None)) from None
    return alone


def flush_files(ours: Path) -> None:
    """Save what a program that has failed had written, and leave its files open for a debugger."""
    for file in _written_files(gc.get_objects(), ours):
        with contextlib.suppress(Exception):
            file.flush()


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    _c_library().fflush(None)


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _is_the_programs(thread: threading.Thread) -> bool:
    ours = thread is threading.main_thread() or thread.name == THREAD_NAME
    return not (ours or isinstance(thread, threading._DummyThread))


def _of_kinds(objects: list[Any], is_wanted: Callable[[type], bool]) -> list[Any]:
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [each for each in objects if type(each) in kinds] if kinds else []


def _is_still_needed(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _STILL_NEEDED


def _has_finalizer(kind: type) -> bool:
    finalizer = next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), 0)
    return type(finalizer) is FunctionType and not _is_still_needed(finalizer)


def _written_files(objects: list[Any], ours: Path) -> list[Any]:
    """Return them in an order in which each comes before the one that it writes to."""
    files = []
    for file in _of_kinds(objects, lambda kind: io.IOBase.__base__ in kind.__mro__):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or in memory.
            name = getattr(file, "name", None)
            is_ours = isinstance(name, str | os.PathLike) and Path(name).is_relative_to(ours)
            if file.writable() and file.fileno() > 2 and not is_ours:
                files.append(file)
    return sorted(files, key=_depth)


def _depth(file: Any) -> int:
    if isinstance(file, io.TextIOBase):
        return 0
    if isinstance(file, io.BufferedWriter | io.BufferedRandom):
        return 2
    return 3 if isinstance(file, io.RawIOBase) else 1  # Compression comes between.
