"""Name the reader's source the way they know it."""

import re
import sys


def cell_name(filename: str) -> str | None:
    """Return ``Cell In[3]`` for the made-up file name under which IPython ran that cell."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    name = shell and shell.compile.format_code_name(filename)
    return " ".join(name) if name else None


def name_cells(traceback: str) -> str:
    return re.sub(r'File "([^"]+)"', lambda match: cell_name(match[1]) or match[0], traceback)
