"""Pure functions of the ranks' records. They read no clock and no file, and need no PyTorch."""

from everyrank._hangs.analysis import Fault, find_fault
from everyrank._hangs.wording import Finding, explain_fault, explain_timeout

__all__ = ["Fault", "Finding", "explain_fault", "explain_timeout", "find_fault"]
