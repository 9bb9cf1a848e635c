"""The notebook that the caller may be in: its cells' names, and how it shows an error."""

import linecache
import re
import sys
import traceback
from typing import Any, NoReturn, Self, TypeVar

E = TypeVar("E", bound=BaseException)


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def cell_name(filename: str) -> str | None:
    """Return ``Cell In[3]`` for the made-up file name under which IPython ran that cell."""
    if not shell():
        return None
    if hasattr(shell().compile, "format_code_name"):
        name = shell().compile.format_code_name(filename)
        return " ".join(name) if name else None
    # IPython 7 keeps no number for such a name, but it keeps each number's text.
    lines = "".join(linecache.getlines(filename)).rstrip().splitlines()
    history = enumerate(shell().history_manager.input_hist_parsed)
    numbers = [number for number, text in history if text.rstrip().splitlines() == lines]
    return f"Cell In[{numbers[-1]}]" if lines and numbers else None


def name_cells(traceback: str) -> str:
    named = re.sub(r'File "([^"]+)"', lambda match: cell_name(match[1]) or match[0], traceback)
    return re.sub(r'File "(Cell In\[\d+\])"', r"\1", named)


def without_traceback(error: E) -> E:
    """IPython then shows the message alone. The caller's frames would all be ours."""
    lines = name_cells("".join(traceback.format_exception_only(error))).splitlines()
    vars(error)["_render_traceback_"] = lambda: lines
    return error


def needs_a_kernel(what: str) -> str:
    return f"A rank runs plain Python, without IPython's magics. Put {what} in an ordinary cell."


class RankShell:
    """What ``get_ipython()`` is in a launched function, where IPython wrote it for a magic."""

    def get_ipython(self) -> Self:
        return self

    def run_line_magic(self, name: str, line: str) -> None:
        if (name, line.strip()) != ("matplotlib", "inline"):  # A rank's figures are inline anyway.
            raise RuntimeError(needs_a_kernel(f"`%{name}`"))

    def system(self, command: str) -> NoReturn:
        raise RuntimeError(needs_a_kernel(f"`!{command}`"))

    getoutput = system
