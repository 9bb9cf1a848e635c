"""Curves and bars with names: the two plainest plots, which many lessons make."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes

from everyrank._draw.colors import rank_color

_LINES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))
_SHADES = ("0.25", "0.8", "0.52", "white")


def _color_of_rank(name: str) -> str | None:
    return rank_color(int(found[1])) if (found := re.match(r"rank (\d+)\b", name)) else None


def draw_curves(ax: Axes, curves: Mapping[str, Any], reference: str | None) -> None:
    if reference is not None and reference not in curves:
        raise ValueError(f"No curve is named {reference!r}. Choose from: {', '.join(curves)}")
    lines = itertools.cycle(_LINES)
    for name, curve in curves.items():
        look: dict[str, Any]
        if name == reference:
            look = {"color": "0.78", "linewidth": 5, "zorder": 1.9}
        elif color := _color_of_rank(name):
            look = {"color": color}
        else:
            look = {"color": "0.15", "linestyle": next(lines)}
        ax.plot(*(curve if isinstance(curve, tuple) else [curve]), label=name, **look)


def draw_bars(ax: Axes, bars: Mapping[str, Any], label: str) -> None:
    rows = [value if isinstance(value, Mapping) else {"": value} for value in bars.values()]
    parts = list(dict.fromkeys(part for row in rows for part in row))
    if not 0 < len(parts) <= len(_SHADES):
        raise ValueError(f"Give at least one bar, of at most {len(_SHADES)} parts.")
    ends = [0.0] * len(rows)
    for part, shade in zip(parts, _SHADES, strict=False):
        sizes = [float(row.get(part, 0)) for row in rows]
        colors = [_color_of_rank(part or name) or shade for name in bars]
        drawn = ax.barh(list(bars), sizes, left=ends, color=colors, ec="0.25", lw=0.6, label=part)
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    ax.bar_label(drawn, [label.format(end) for end in ends], padding=3)
    ax.set_xlim(0, 1.16 * max(ends) or 1)
    ax.invert_yaxis()
    ax.grid(False, axis="y")
