"""Figures in the course's look, with alt text, wherever a lesson runs.

Start a figure with :func:`subplots`, draw on it with Matplotlib as usual, and end it with
:func:`show`. The commonest plots take one call. Nothing here changes ``matplotlib.rcParams`` or
opens a window.
"""

import base64
import io
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib.rcsetup
import matplotlib.style
from matplotlib.figure import Figure
from PIL import Image, ImageChops

from everyrank._draw.charts import draw_bars, draw_curves
from everyrank._draw.colors import COLORS, rank_color
from everyrank._draw.placement import draw_placement
from everyrank._draw.timeline import draw_timeline
from everyrank._launch.cells import in_notebook
from everyrank._launch.output import displays

if TYPE_CHECKING:
    from everyrank._trace.timeline import Timeline

__all__ = [
    "draw_placement",
    "draw_timeline",
    "rank_color",
    "show",
    "show_bars",
    "show_curves",
    "show_timeline",
    "subplots",
]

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
    if the environment variable ``EVERYRANK_FIGURES`` names a folder, saves the figure there,
    under the first free name of ``figure_1.png``, ``figure_2.png`` and so on.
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


def show_curves(
    curves: Mapping[str, Any], *, title: str, alt: str, reference: str | None = None, **axes: Any
) -> None:
    """Show a line for each name. A curve is its values, or a tuple ``(xs, ys)``.

    A name that begins like ``rank 1`` gets that rank's colour, and the one named by ``reference``
    is wide and pale, behind the others. ``axes`` goes to ``Axes.set``, as in ``xlabel="step"``.
    """
    fig, ax = subplots(figsize=(6.4, 3.7))
    draw_curves(ax, curves, reference)
    ax.set(**axes)
    _finish(fig, title, alt)


def show_bars(
    bars: Mapping[str, Any], *, title: str, alt: str, xlabel: str, label: str = "{:g}"
) -> None:
    """Show a horizontal bar for each name: a number, or a dictionary of up to four parts to stack.

    ``label`` formats the total at the end of each bar.
    """
    fig, ax = subplots(figsize=(6.4, 1.5 + 0.36 * len(bars)))
    draw_bars(ax, bars, label)
    ax.set_xlabel(xlabel)
    _finish(fig, title, alt)


def show_timeline(
    timeline: "Timeline | Mapping[str, Timeline]",
    *,
    title: str,
    alt: str,
    during: str | None = None,
) -> None:
    """Show what :func:`draw_timeline` draws. Timelines by name are stacked, on one clock."""
    named = timeline if isinstance(timeline, Mapping) else {"": timeline}
    ranks = [len({e.rank for e in (*t.spans(), *t.collectives())}) for t in named.values()]
    heights = [0.65 + 0.45 * count for count in ranks]
    fig, axes = subplots(len(named), sharex=True, squeeze=False, figsize=(6.4, 0.9 + sum(heights)))
    for ax, (name, each) in zip(axes[:, 0], named.items(), strict=True):
        draw_timeline(ax, each, during=during)
        ax.set_title(name, loc="left", size=10)
        ax.label_outer()
    fig.suptitle(title)
    show(fig, alt=alt)


def _finish(fig: Figure, title: str, alt: str) -> None:
    """Title a chart, with its legend where no data can be."""
    names = fig.axes[0].get_legend_handles_labels()[1]
    if len(names) > 1:
        columns = max(1, min(len(names), 72 // (max(map(len, names)) + 8)))
        fig.legend(loc="outside lower center", ncols=columns, frameon=False)
    fig.suptitle(title)
    show(fig, alt=alt)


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
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = Path(folder, f"figure_{number}.png").absolute()
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(png)
                break
    except OSError as error:
        raise OSError(
            f"cannot save in {folder} ({error.strerror}): set EVERYRANK_FIGURES to a writable one"
        ) from error
    return f"saved as {path}"
