"""Figures in the course's look, with alt text, wherever a lesson runs.

Start a figure with :func:`subplots`, draw on it with Matplotlib as usual, and end it with
:func:`show`. Nothing here changes ``matplotlib.rcParams`` or opens a window.
"""

import base64
import io
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib.rcsetup
import matplotlib.style
from matplotlib.figure import Figure
from PIL import Image, ImageChops

from everyrank._draw.colors import COLORS, rank_color
from everyrank._draw.placement import draw_placement
from everyrank._draw.timeline import draw_timeline
from everyrank._launch.cells import in_notebook
from everyrank._launch.output import displays

__all__ = ["draw_placement", "draw_timeline", "rank_color", "show", "subplots"]

_AXES_OPTIONS = (
    "sharex",
    "sharey",
    "squeeze",
    "width_ratios",
    "height_ratios",
    "subplot_kw",
    "gridspec_kw",
)
# An image has more pixels than it takes up on the page, to be sharp on dense screens.
_PIXELS_PER_CSS_PIXEL = 1.75
_INVISIBLE_ERROR = 16  # of 255, in any channel of any pixel

# While the site is built, this receives each figure's PNG, alt text and width on the page.
_sink: Callable[[bytes, str, int], None] | None = None
_numbers = itertools.count(1)


def subplots(nrows: int = 1, ncols: int = 1, **options: Any) -> tuple[Figure, Any]:
    """Return a figure and its axes in the course's look.

    It takes the arguments of ``matplotlib.pyplot.subplots``, but pyplot does not know the figure:
    draw with the methods of the axes, then call :func:`show`. Text stays readable on a phone up
    to a ``figsize`` about 7 inches wide.
    """
    axes_options = {name: options.pop(name) for name in _AXES_OPTIONS if name in options}
    with _look():
        fig = Figure(**options)
        return fig, fig.subplots(nrows, ncols, **axes_options)


def show(fig: Figure, *, alt: str) -> None:
    """Show ``fig``, with ``alt`` as its description for readers who cannot see it.

    In a notebook and on the site, the figure appears under its cell. A script prints ``alt`` and,
    if the environment variable ``EVERYRANK_FIGURES`` names a folder, saves the figure there.
    A notebook's ranks can show figures too. Under ``torchrun`` only rank 0 does so.
    """
    if not isinstance(fig, Figure):
        raise TypeError(f"show() takes the figure from subplots(), not {type(fig).__name__}")
    if not isinstance(alt, str) or not alt.strip():
        raise ValueError("alt must say in words what the figure shows")
    alt = " ".join(alt.split())
    png, width = _render(fig)
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(fig)  # A notebook would show a figure that pyplot made a second time.
    if _sink is not None:
        _sink(png, alt, width)
    elif displays.send or in_notebook():
        from IPython.display import display

        display(
            {"image/png": base64.b64encode(png).decode(), "text/plain": f"Figure: {alt}"},
            metadata={"image/png": {"alt": alt, "width": width}},
            raw=True,
        )
    elif os.environ.get("RANK", "0") == "0":
        print(f"Figure: {alt}\n  ({_save(png)})")


def _look() -> AbstractContextManager[None]:
    colors: Any = {"axes.prop_cycle": matplotlib.rcsetup.cycler(color=COLORS)}
    return matplotlib.style.context(["default", Path(__file__).parent / "course.mplstyle", colors])


def _render(fig: Figure) -> tuple[bytes, int]:
    """Return the figure as a small PNG, and its width on the page."""
    drawn, png = io.BytesIO(), io.BytesIO()
    with _look():
        fig.savefig(drawn, format="png")
    image = Image.open(drawn).convert("RGB")
    # A palette of 256 colours shrinks a chart, but would tint a photograph. Of Pillow's
    # methods, this one has the smallest worst error.
    reduced = image.quantize(method=Image.Quantize.MAXCOVERAGE)
    if max(ImageChops.difference(image, reduced.convert("RGB")).tobytes()) <= _INVISIBLE_ERROR:
        image = reduced
    image.save(png, format="png", optimize=True)
    return png.getvalue(), round(image.width / _PIXELS_PER_CSS_PIXEL)


def _save(png: bytes) -> str:
    """Save the image if the reader asked for that, and say where it is."""
    folder = os.environ.get("EVERYRANK_FIGURES")
    if not folder:
        return "to save figures, set EVERYRANK_FIGURES to a folder"
    path = Path(folder, f"figure_{next(_numbers)}.png").absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png)
    except OSError as error:
        raise OSError(
            f"cannot save {path} ({error.strerror}): set EVERYRANK_FIGURES to a writable folder"
        ) from error
    return f"saved as {path}"
