"""A band for each rank: its spans above, its communication below."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from matplotlib.text import Text

from everyrank._draw.colors import rank_color, tint

if TYPE_CHECKING:
    from everyrank._trace.timeline import Event, Timeline

_FILLS = [("0.25", ""), ("0.8", ""), ("white", "////"), ("0.55", ""), ("white", "xxxx"), ("w", "")]
_TINTS = (0.3, 0.7, 0.12, 0.5)
_SPAN_HEIGHT, _CALL_HEIGHT, _GAP = 1.0, 0.55, 0.45
_MOST_LANES = 3
_NARROWEST_LABEL = 4  # pixels


class _Labels(Artist):
    """Names that are drawn only if they fit their bars, which is known only once the layout is."""

    zorder = Text.zorder

    def __init__(self, ax: Axes, bars: list[tuple[str, float, float, float]]) -> None:
        super().__init__()
        self.ax, self.bars = ax, bars
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        for text in self.fitting(renderer):
            text.draw(renderer)

    def fitting(self, renderer: Any) -> Iterator[Text]:
        start, end = self.ax.get_xlim()
        scale = self.ax.bbox.width / (end - start)
        for name, left, right, y in self.bars:
            if (room := (right - left) * scale) > _NARROWEST_LABEL:
                text = Text((left + right) / 2, y, name, ha="center", va="center", size=9)
                text.set(figure=self.ax.figure, transform=self.ax.transData, parse_math=False)
                if text.get_window_extent(renderer).width < room:
                    yield text


def draw_timeline(ax: Axes, timeline: "Timeline", *, during: str | None = None) -> None:
    """Draw each rank's spans, in its colour, and its communication beneath them, in greys.

    With ``during``, only what began inside the span of that name is drawn, and time starts there.
    Spans whose names differ only in a final number share a shade. A name that doesn't fit its bar
    is left out.
    """
    from everyrank._trace.events import lanes

    calls = timeline.collectives(during=during)
    spans = [event for event in timeline.spans(during=during) if event.name != during]
    if not calls and not spans:
        raise ValueError("The timeline is empty. Call launch inside `with record() as timeline:`.")
    zero = min(event.start for event in calls + spans)
    names = list(dict.fromkeys(event.name for event in calls))
    fills = {name: _FILLS[i % len(_FILLS)] for i, name in enumerate(names)}
    kinds = {kind: i for i, kind in enumerate(dict.fromkeys(map(_kind, spans)))}

    # One artist for each look: one for each bar would take seconds to draw.
    shapes: dict[tuple[Any, Any, str], list[Any]] = defaultdict(list)
    labels = []

    def bar(event: "Event", top: float, height: float, *look: Any) -> tuple[float, float, float]:
        left, right, bottom = 1000 * (event.start - zero), 1000 * (event.end - zero), top + height
        shapes[look].append([(left, top), (right, top), (right, bottom), (left, bottom)])
        return left, right, top + height / 2

    y, ticks = 0.0, {}
    for rank in sorted({event.rank for event in calls + spans}):
        top, color = y, rank_color(rank)
        for lane in lanes(event for event in spans if event.rank == rank):
            for event in lane:
                shade = tint(color, _TINTS[kinds[_kind(event)] % len(_TINTS)])
                labels.append((event.name, *bar(event, y, 0.9 * _SPAN_HEIGHT, shade, color, "")))
            y += _SPAN_HEIGHT
        rows = lanes(event for event in calls if event.rank == rank)
        height = _CALL_HEIGHT * min(1, _MOST_LANES / max(1, len(rows)))
        for lane in rows:
            for event in lane:
                face, hatch = fills[event.name]
                bar(event, y, 0.9 * height, face, "0.25", hatch)
            y += height
        ticks[f"rank {rank}"] = (top + y) / 2
        y += _GAP

    for (face, edge, hatch), corners in shapes.items():
        ax.add_collection(PolyCollection(corners, fc=face, ec=edge, hatch=hatch, lw=0.6), False)
    ax.add_artist(_Labels(ax, labels))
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
