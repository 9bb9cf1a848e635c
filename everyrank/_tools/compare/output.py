"""What the user sees while the runs go on: one line of progress, and nothing of the script's."""

import sys
from pathlib import Path

_OURS = b"everyrank: "
_LAST_LINES = 20


class Progress:
    def __init__(self) -> None:
        self._open = False
        self._said: set[str] = set()

    def running(self, what: str) -> None:
        start = ", " if self._open else "everyrank: running "
        print(start + what, end="", file=sys.stderr, flush=True)
        self._open = True

    def say(self, text: str = "") -> None:
        """End the line, and print ``text`` below it unless that was said before."""
        if text in self._said:
            return
        print("\n" * self._open + f"{text}\n" * bool(text), end="", file=sys.stderr, flush=True)
        self._open = False
        self._said |= {text} - {""}


class Logs:
    """The files that take a run's standard output and error."""

    def __init__(self, folder: Path, size: int) -> None:
        self.outputs = [folder / f"{rank}.output" for rank in range(size)]
        self.errors = [folder / f"{rank}.errors" for rank in range(size)]
        self._read = dict.fromkeys(self.errors, 0)
        self._passed_on: list[bytes] = []
        for file in self.outputs + self.errors:
            file.touch()

    def pass_on_ours(self, progress: Progress) -> None:
        """The explanation of a hang must not wait for the run's end."""
        for file, start in self._read.items():
            with file.open("rb") as stream:
                stream.seek(start)
                new = stream.read()
            self._read[file] += len(new)
            if _OURS in new:
                self._passed_on.append(ours := new[new.index(_OURS) :].rpartition(b"\n")[0])
                progress.say(ours.decode(errors="replace"))

    def last_lines(self) -> str:
        """Those of the first rank to raise an error, or else rank 0's."""
        raised = [file for file in self.errors if b"Traceback (most" in file.read_bytes()]
        first = min(raised, key=lambda file: file.stat().st_mtime_ns, default=self.errors[0])
        files = self.outputs[self.errors.index(first)], first
        return "\n".join(line for file in files for line in self._lines(file)[-_LAST_LINES:])

    def _lines(self, file: Path) -> list[str]:
        """Those that are not shown yet, and of a progress bar only its last state."""
        text = file.read_bytes()
        for ours in self._passed_on:
            text = text.replace(ours, b"")
        lines = text.decode(errors="replace").split("\n")
        return [shown for line in lines if (shown := line.rstrip().rpartition("\r")[2])]
