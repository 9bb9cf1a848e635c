"""Compare a cell's fresh figures with its stored ones, which nbval does by their alt text alone."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

# A figure of timings differs from run to run, but not by this factor.
_MOST_LOSS = 5


def faded(stored: Iterable[Any], fresh: Iterable[Any]) -> str | None:
    """Describe a figure that has lost most of what it showed."""
    for number, (old, new) in enumerate(zip(_inks(stored), _inks(fresh), strict=False), 1):
        for kind in old:
            if new[kind] * _MOST_LOSS < old[kind]:
                return f"Figure {number} has {new[kind]} {kind} pixels, and had {old[kind]}."
    return None


def _inks(outputs: Iterable[Any]) -> list[dict[str, int]]:
    """Axes and labels are grey, so colour is what shows that the data was drawn."""
    inks = []
    for output in outputs:
        if text := output.get("data", {}).get("image/png"):
            pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB"))
            coloured, dark = np.ptp(pixels, axis=2) > 30, pixels.max(axis=2) < 128
            inks.append({"coloured": int(coloured.sum()), "dark": int(dark.sum())})
    return inks
