"""Who made the call that is being recorded."""

import sys

from everyrank._watch import sites
from everyrank._watch.judge.phrases import printable


def readers_line() -> str:
    site = sites.with_source(sites.find_site(sys._getframe()))
    return printable(f"{site.file}:{site.line}: {site.text}") if site else ""


def called_by_reader() -> bool:
    owners = (sites.owner(frame.f_code.co_filename) for frame in sites.stack_of(sys._getframe()))
    return next((owner for owner in owners if owner in ("reader", "library")), "") == "reader"
