"""A rank's tqdm bars, redrawn in place by the caller."""

import inspect
import itertools
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from everyrank._base.imports import after_import
from everyrank._launch.cells import in_notebook

# Where nothing can be redrawn, as in a log, a bar gets a line this often, and at its end.
_LOG_EVERY_SECONDS = 30.0


class _BarFile:
    """What one bar writes to. tqdm draws with a carriage return, and ends with a newline."""

    encoding, _numbers = "utf-8", itertools.count()

    def __init__(self, send: Callable[..., None], redraws: bool) -> None:
        self.send, self.redraws = send, redraws
        self.key, self.text = f"{os.getpid()}.{next(self._numbers)}", ""

    def write(self, text: str) -> None:
        if text.startswith("\r") and text != "\r":
            self.text = text.strip()
            self.send("bar", key=self.key, text=self.text, ended=not self.text)
        elif text == "\n":
            self.send("bar", key=self.key, text=self.text, ended=True)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return self.redraws


def send_bars(tqdm: Any, send: Callable[..., None], redraws: bool) -> None:
    create = tqdm.__init__
    signature = inspect.signature(create)

    def create_sending(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("file") in (None, sys.stderr, sys.stdout):
            call.arguments.update(file=_BarFile(send, redraws), position=0)
        create(*call.args, **call.kwargs)

    tqdm.__init__ = create_sending
    after_import("tqdm.notebook", _without_widgets)


def _without_widgets(notebook: ModuleType) -> None:
    """A widget needs a kernel, so a rank gets the plain bar under its names."""
    from tqdm.std import tqdm, trange

    vars(notebook).update(tqdm=tqdm, tqdm_notebook=tqdm, trange=trange, tnrange=trange)


def can_redraw() -> bool:
    return in_notebook() or (sys.stderr is not None and sys.stderr.isatty())


class Bars:
    def __init__(self) -> None:
        self.open: dict[tuple[int, str], Any] = {}
        self.texts: dict[tuple[int, str], str] = {}
        self.spare: dict[int, list[Any]] = {}

    def show(self, rank: int, key: str, text: str, ended: bool) -> None:
        bar, line = (rank, key), text and f"Rank {rank}: {text}"
        self.texts[bar] = text
        if in_notebook():
            self._in_notebook(bar, line, ended)
        elif can_redraw():
            self._in_terminal(bar, line, ended)
        elif sys.stderr is not None:
            due = (
                time.monotonic() - self.open.setdefault(bar, time.monotonic()) > _LOG_EVERY_SECONDS
            )
            if line and (ended or due):
                print(line, file=sys.stderr, flush=True)
                self.open[bar] = time.monotonic()
        if ended:
            self.open.pop(bar, None)
            del self.texts[bar]

    def _in_notebook(self, bar: tuple[int, str], line: str, ended: bool) -> None:
        from IPython.display import display

        spare = self.spare.setdefault(bar[0], [])
        if bar not in self.open and spare:  # An inner loop's bars take turns on one line.
            self.open[bar] = spare.pop()
        if bar in self.open:
            self.open[bar].update({"text/plain": line}, raw=True)
        else:
            self.open[bar] = display({"text/plain": line}, raw=True, display_id=True)
        if ended and not line:
            spare.append(self.open[bar])

    def _in_terminal(self, bar: tuple[int, str], line: str, ended: bool) -> None:
        from tqdm import tqdm

        if bar not in self.open:
            self.open[bar] = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
        self.open[bar].set_description_str(line)
        if ended:
            self.open[bar].close()
            if line:
                tqdm.write(line, file=sys.stderr)

    def print(self, write: Callable[[], None]) -> None:
        """In a terminal, text goes above the open bars."""
        if not self.open or in_notebook() or not can_redraw():
            write()
            return
        from tqdm import tqdm

        with tqdm.external_write_mode():
            write()

    def leave(self) -> None:
        """The call is over. A bar that lives on gets a new line in the next."""
        for (rank, key), text in list(self.texts.items()):
            self.show(rank, key, text, ended=True)
        self.spare.clear()
