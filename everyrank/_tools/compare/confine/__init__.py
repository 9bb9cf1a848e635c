"""Have the operating system keep a run's writes in scratch space, or refuse them.

A *confinement* gives each run a fresh *view* of the files, so that none resumes from another's
checkpoint. It is there against accidents, not against a hostile script.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from everyrank._tools.compare.confine import overlay, sandbox
from everyrank._tools.compare.confine.view import Unavailable, View, remove

__all__ = ["Confinement", "Unavailable", "View", "remove", "unconfined", "working"]

# Its arguments are the scratch folder, which stays writable, and the script's command.
Confinement = Callable[[Path, Sequence[str]], contextlib.AbstractContextManager[View]]

# The better one comes first.
WAYS: dict[str, list[Confinement]] = {
    "linux": [overlay.view, sandbox.with_landlock],
    "darwin": [sandbox.with_sandbox_exec],
}


def working(scratch: Path, command: Sequence[str]) -> Iterator[Confinement]:
    """Yield the ways that are seen to hold here. If there is none, raise, and say why."""
    ways, reasons = WAYS.get(sys.platform, []), []
    for way in ways:
        try:
            _try(way, scratch, command)
        except (Unavailable, OSError, subprocess.SubprocessError) as error:
            reasons.append(str(error))
        else:
            yield way
    if len(reasons) == len(ways):
        raise Unavailable("; ".join(reasons) or "on Windows, only WSL can")


def _try(way: Confinement, scratch: Path, command: Sequence[str]) -> None:
    """Attack a file of our own, outside the scratch folder."""
    proof = scratch / "tried"
    with tempfile.TemporaryDirectory() as outside, way(scratch, command) as view:
        (bait := Path(outside, "bait")).write_text("whole")
        attack = ["/bin/sh", "-c", 'echo >"$1"; rm "$1"; echo >"$2"', "sh", str(bait), str(proof)]
        subprocess.run(
            [*view.prefix, *attack], cwd=view.folder, preexec_fn=view.enter, capture_output=True
        )
        if not (proof.exists() and bait.exists() and bait.read_text() == "whole"):
            raise Unavailable("a trial of the sandbox failed")
        proof.unlink()


@contextlib.contextmanager
def unconfined(scratch: Path, command: Sequence[str]) -> Iterator[View]:
    yield View(command, os.getcwd())
