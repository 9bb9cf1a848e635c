"""What the checks found, and how it is printed."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Finding(NamedTuple):
    level: str
    """A "Problem" fails the check. A "Warning" may be deliberate, or harms only some programs."""
    what: str
    fix: str
    blocks: bool = False
    """Whether it makes an all-reduce not worth trying."""
    stops_gloo: bool = False
    """Whether it does so in a job whose ranks use Gloo."""


@dataclass
class Report:
    facts: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    table: list[list[str]] = field(default_factory=list)

    def problem(self, what: str, fix: str, blocks: bool = False) -> None:
        self.findings.append(Finding("Problem", what, fix, blocks))

    def warn(self, what: str, fix: str) -> None:
        self.findings.append(Finding("Warning", what, fix))

    @property
    def blocked(self) -> bool:
        return any(finding.blocks for finding in self.findings)

    def show(self) -> int:
        """Print the report in one piece, and return the exit code."""
        parts = [_columns(self.table), _columns([list(fact) for fact in self.facts.items()])]
        for level, what, fix, *_ in sorted(self.findings, key=lambda finding: finding.level):
            parts.append(f"{_wrap(f'{level}: ', what)}\n{_wrap('    Fix: ', fix)}")
        problems = sum(finding.level == "Problem" for finding in self.findings)
        warnings = len(self.findings) - problems
        tail = f", {count(warnings, 'warning')}" if warnings else ""
        parts.append(f"{count(problems, 'problem') if problems else 'No problems'}{tail}.")
        print("\n\n".join(filter(None, parts)) + "\n", end="", flush=True)
        return int(problems > 0)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Turn 0, 1, 2, 5 into ``ranks 0-2, 5``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    text = ", ".join("-".join(map(str, run)) for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def gist(error: BaseException) -> str:
    """Give an error on one line, without the C++ stack that PyTorch may append."""
    text = " ".join(str(error).split("Exception raised from")[0].split())
    return (
        f"{type(error).__name__}: {text if len(text) < 600 else text[:300] + ' ... ' + text[-300:]}"
    )


def _columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _wrap(label: str, text: str) -> str:
    return textwrap.fill(
        label + text,
        88,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
