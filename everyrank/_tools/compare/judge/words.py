"""Small pieces of a verdict's sentences."""

import math

from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.tolerance import Gap, is_coarse


def some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    if share >= 0.095:
        return f"{share:.0%}"
    return f"{share:.{max(0, -math.floor(math.log10(share)) - 2)}%}" if share else "0%"


def allowance(pair: Pair) -> str:
    name = "bfloat16" if pair.eps > 2**-8 else "float16" if is_coarse(pair.eps) else "float32"
    return f"In {name}" + ", going by a rerun with added noise" * bool(pair.twins)


def worst(gaps: list[Gap]) -> Gap:
    """Of those that are about equally far off, the last: a backward pass comes to it first."""
    most = max(gap.relative if math.isfinite(gap.relative) else math.inf for gap in gaps)
    return [gap for gap in gaps if not gap.relative < 0.9 * most][-1]


def off_by(gap: Gap) -> str:
    if not math.isfinite(gap.relative):
        return "It is not finite."
    return f"It is about {percent(gap.relative)} off the reference's."


def measured(pair: Pair, gap: Gap, count: int) -> str:
    others = f" {some(count - 1, 'other tensor')} went past the limit too." * (count > 1)
    return f"{allowance(pair)}, its tolerance is {percent(gap.allowed)}.{others}"
