"""Say how far apart two runs' tensors may be, by how far rounding moves the reference itself.

A *twin* is the reference again, with noise in each layer's output and gradient.
"""

import functools
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from everyrank._tools.compare.records import Rank, Sketch

Kind = Literal["gradient", "update", "buffer"]
Vector = NDArray[np.float64]

MARGIN = 4
# A short tensor's noise may be near zero by chance. It is allowed the model's usual noise in each
# element, and a tiny one also the most that it had at any step.
_SHORT, _TINY = 256, 16


def is_coarse(eps: float) -> bool:
    return eps > 1e-5


def shake_for(eps: float) -> float:
    """Where there are bits to spare, shake much harder than rounding does.

    Rounding may tip a ReLU or a router over its edge, a rare event with a large effect. One of two
    mirrored twins is then all but sure to tip the same one.
    """
    return eps if is_coarse(eps) else 64 * eps


def vector(sketch: Sketch) -> Vector:
    return np.frombuffer(sketch.sums)


def length(values: Vector) -> float:
    return norm if math.isfinite(norm := float(np.linalg.norm(values))) else math.inf


def equal(a: Sketch, b: Sketch) -> bool:
    close = 4 * max(a.eps, b.eps) * length(vector(a))
    return a.sums == b.sums or length(vector(a) - vector(b)) <= close < math.inf


def tensors(rank: Rank, index: int, kind: Kind) -> dict[str, Vector]:
    step = rank.steps[index]
    if kind != "update":
        return {
            n: vector(s)
            for n, s in (step.gradients if kind == "gradient" else step.buffers).items()
        }
    # Up to the next step, so that it counts what a script does to the weights after this one.
    later = rank.steps[index + 1].before if index + 1 < len(rank.steps) else step.after
    return {n: vector(s) - vector(step.before[n]) for n, s in later.items() if n in step.before}


class Gap(NamedTuple):
    name: str
    relative: float
    allowed: float
    """As a share of the reference's length, too."""


class Tolerance:
    def __init__(self, reference: Rank, twins: list[Rank], eps: float) -> None:
        self.reference, self.twins, self.eps = reference, twins, eps
        self.limits = functools.cache(self._limits)
        self._noise = functools.cache(self._measure)

    def gaps(self, index: int, kind: Kind, found: Mapping[str, Vector]) -> list[Gap]:
        """Return those of ``found`` that are further from the reference than rounding goes."""
        wanted, limits = tensors(self.reference, index, kind), self.limits(index, kind)
        gaps = []
        for name in (name for name in wanted if name in found):
            if (distance := length(found[name] - wanted[name])) > limits[name]:
                size = length(wanted[name]) or length(found[name])
                gaps.append(Gap(name, distance / size, limits[name] / size))
        return gaps

    def share(self, index: int, kind: Kind = "gradient") -> float:
        """How far all tensors of a kind may be off, as a share of their length."""
        earlier = (self._noise(each, kind)[1] for each in range(index + 1))
        return max(shake_for(self.eps), MARGIN * max(earlier))

    def _measure(self, index: int, kind: Kind) -> tuple[dict[str, float], float]:
        wanted = tensors(self.reference, index, kind)
        noise = dict.fromkeys(wanted, 0.0)
        for twin in self.twins:
            for name, found in tensors(twin, index, kind).items():
                if name in wanted:
                    noise[name] = max(noise[name], length(found - wanted[name]))
        whole = math.hypot(*map(length, wanted.values()))
        return noise, math.hypot(*noise.values()) / whole if 0 < whole < math.inf else 0.0

    def _limits(self, index: int, kind: Kind) -> dict[str, float]:
        step = self.reference.steps[index]
        own = step.buffers if kind == "buffer" else step.before
        noise, share = self._noise(index, kind)[0], self.share(index, kind)
        counts = {name: max(1, math.prod(own[name].shape)) for name in noise}
        each = math.hypot(*noise.values()) / math.sqrt(sum(counts.values()) or 1)
        limits = {}
        for name, wanted in tensors(self.reference, index, kind).items():
            pooled = each * math.sqrt(counts[name]) if counts[name] < _SHORT else 0.0
            if counts[name] < _TINY:
                steps = range(len(self.reference.steps))
                pooled = max(pooled, *(self._noise(n, kind)[0].get(name, 0.0) for n in steps))
            limits[name] = max(share * length(wanted), MARGIN * max(noise[name], pooled))
            if kind == "update":  # The weights are rounded too.
                limits[name] += own[name].eps * length(vector(own[name]))
                if is_coarse(self.eps):  # Adam goes a whole step either way from a gradient near 0.
                    limits[name] += MARGIN * length(wanted) / math.sqrt(counts[name])
        return limits
