"""A Sphinx extension that keeps the addresses of merged pages working.

``moved_pages`` in docs/conf.py maps an old page's name to ``page`` or ``page#section``. An anchor
in the old address is passed on, so a section that moves keeps its heading or gets it as a label.
"""

from collections.abc import Iterator
from typing import Any

from sphinx.application import Sphinx


def _pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    for old, new in app.config.moved_pages.items():
        page, mark, section = new.partition("#")
        target = app.builder.get_relative_uri(old, page)
        yield old, {"target": target, "section": mark + section}, "moved.html"


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_config_value("moved_pages", {}, "html")
    app.connect("html-collect-pages", _pages)
    return {"parallel_read_safe": True}
