"""What one process has found out so far. The recorder and its helpers all write here."""

from everyrank._tools.compare.inside import Process
from everyrank._tools.compare.records import Facts, Step


class Notes:
    def __init__(self, process: Process) -> None:
        self.process, self.facts, self.step = process, Facts(), Step()
        self.has_begun = False
        self.calls = 0
        """Of any optimizer."""
