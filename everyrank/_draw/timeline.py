"""A band for each rank: its spans above, its communication below."""

import re
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.text import Text

from everyrank._draw.colors import rank_color, tint

if TYPE_CHECKING:
    from everyrank._watch.timeline import Event, Timeline

_FILLS = [("0.25", ""), ("0.8", ""), ("white", "////"), ("0.55", ""), ("white", "xxxx"), ("w", "")]
_TINTS = (0.3, 0.7, 0.12, 0.5)
_SPAN_HEIGHT, _CALL_HEIGHT, _GAP = 1.0, 0.55, 0.45
_MOST_LANES = 3


class _Label(Text):
    """Text that is drawn only if it fits its bar, which is known only once the layout is."""

    bar: Rectangle

    def draw(self, renderer: Any) -> None:
        if self.get_window_extent(renderer).width < self.bar.get_window_extent(renderer).width:
            super().draw(renderer)


def draw_timeline(ax: Axes, timeline: "Timeline", *, during: str | None = None) -> None:
    """Draw each rank's spans, in its colour, and its communication beneath them, in greys.

    With ``during``, only what began inside the span of that name is drawn, and time starts there.
    Spans whose names differ only in a final number share a shade. A name that doesn't fit its bar
    is left out.
    """
    from everyrank._watch.events import lanes

    calls = timeline.collectives(during=during)
    spans = [event for event in timeline.spans(during=during) if event.name != during]
    if not calls and not spans:
        raise ValueError("The timeline is empty. Call launch inside `with record() as timeline:`.")
    zero = min(event.start for event in calls + spans)
    names = list(dict.fromkeys(event.name for event in calls))
    fills = {name: _FILLS[i % len(_FILLS)] for i, name in enumerate(names)}
    kinds = list(dict.fromkeys(_kind(event) for event in spans))

    def bar(event: "Event", top: float, height: float, **look: Any) -> Rectangle:
        corner, width = (1000 * (event.start - zero), top), 1000 * (event.end - event.start)
        ax.add_patch(patch := Rectangle(corner, width, height * 0.9, linewidth=0.6, **look))
        return patch

    y, ticks = 0.0, {}
    for rank in sorted({event.rank for event in calls + spans}):
        top, color = y, rank_color(rank)
        for lane in lanes(event for event in spans if event.rank == rank):
            for event in lane:
                shade = tint(color, _TINTS[kinds.index(_kind(event)) % len(_TINTS)])
                patch = bar(event, y, _SPAN_HEIGHT, facecolor=shade, edgecolor=color)
                x, middle = patch.get_xy()[0] + patch.get_width() / 2, y + patch.get_height() / 2
                label = _Label(x, middle, event.name, ha="center", va="center", size=9)
                label.bar = patch
                ax.add_artist(label).set_in_layout(False)
            y += _SPAN_HEIGHT
        rows = lanes(event for event in calls if event.rank == rank)
        height = _CALL_HEIGHT * min(1, _MOST_LANES / max(1, len(rows)))
        for lane in rows:
            for event in lane:
                face, hatch = fills[event.name]
                bar(event, y, height, facecolor=face, hatch=hatch, edgecolor="0.25")
            y += height
        ticks[f"rank {rank}"] = (top + y) / 2
        y += _GAP

    ax.set_yticks(list(ticks.values()), list(ticks))
    ax.tick_params(axis="y", length=0)
    ax.grid(False)
    length = 1000 * (max(event.end for event in calls + spans) - zero)
    ax.set(xlabel="time (ms)", ylim=(y - _GAP / 2, -_GAP / 2))
    # Axes that share their time scale must all fit.
    shared = ax.get_xlim()[1] if not ax.get_autoscalex_on() else 0
    ax.set_xlim(0, max(shared, length * 1.01))
    if fills:
        keys = [Patch(fc=f, hatch=h, ec="0.25", lw=0.6, label=n) for n, (f, h) in fills.items()]
        ax.legend(
            handles=keys,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            fontsize=9,
            handlelength=1.2,
            borderaxespad=0.2,
        )


def _kind(event: "Event") -> str:
    return re.sub(r"[\s\d.]+$", "", event.name)
