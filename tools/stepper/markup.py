"""A run as HTML: data for ``stepper.js``, and a picture for paper or a page without scripts."""

import base64
import dataclasses
import html
import json

from everyrank import figures
from tools.stepper.runs import Run


def markup(name: str, run: Run, alt: str) -> str:
    colors = [figures.rank_color(rank) for rank in range(len(run.before))]
    data = json.dumps(dataclasses.asdict(run) | {"colors": colors})
    png, width = _draw(run, colors)
    # The data is inline, because a page opened as a file can't fetch any.
    return (
        f'<div class="stepper" id="run-{name}" data-run="{html.escape(data)}">'
        f'<img class="lesson-figure dark-light" width="{width}" alt="{html.escape(alt)}" '
        f'src="data:image/png;base64,{base64.b64encode(png).decode()}"></div>'
    )


def _draw(run: Run, colors: list[str]) -> tuple[bytes, int]:
    bars = [(step.rank, bar) for step in run.steps for bar in step.bars]
    rows = 1 + max(bar.row for _, bar in bars)
    pitch = rows + 0.4
    fig, ax = figures.subplots(figsize=(7, 1 + 0.24 * pitch * len(colors)))
    for rank, bar in bars:
        color, y = "0.5" if bar.is_call else colors[rank], rank * pitch + bar.row
        drawn = ax.barh(y, bar.end - bar.start, 0.9, bar.start, fc=(color, 0.35), ec=color, lw=0.6)
        ax.bar_label(drawn, [bar.label], label_type="center", size=7.5)
    ranks = range(len(colors))
    ax.set_yticks([rank * pitch + (rows - 1) / 2 for rank in ranks], [f"rank {r}" for r in ranks])
    ax.set(title=run.title, xticks=[], xlim=(0, max(bar.end for _, bar in bars)))
    ax.set_xlabel(run.key, size=9)
    ax.invert_yaxis()
    ax.grid(False)
    return figures._render(fig)
