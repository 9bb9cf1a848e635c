"""Pure functions of the ranks' records. They read no clock and no file, and need no PyTorch."""

from everyrank._watch.judge.analysis import Fault, find_fault
from everyrank._watch.judge.causes import likely_cause
from everyrank._watch.judge.wording import explain_fault, explain_timeout

__all__ = ["Fault", "explain_fault", "explain_timeout", "find_fault", "likely_cause"]
