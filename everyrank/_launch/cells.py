"""The notebook that the caller may be in: its cells' names, and how it shows an error."""

import re
import sys
import traceback
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def cell_name(filename: str) -> str | None:
    """Return ``Cell In[3]`` for the made-up file name under which IPython ran that cell."""
    name = shell() and shell().compile.format_code_name(filename)
    return " ".join(name) if name else None


def name_cells(traceback: str) -> str:
    named = re.sub(r'File "([^"]+)"', lambda match: cell_name(match[1]) or match[0], traceback)
    return re.sub(r'File "(Cell In\[\d+\])"', r"\1", named)


def without_traceback(error: E) -> E:
    """IPython then shows the message alone. The caller's frames would all be ours."""
    lines = name_cells("".join(traceback.format_exception_only(error))).splitlines()
    vars(error)["_render_traceback_"] = lambda: lines
    return error
