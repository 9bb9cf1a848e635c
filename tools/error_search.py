"""A Sphinx extension that gives the search page the messages of each troubleshooting entry.

Sphinx finds a page only if it has every word of the query, and a pasted error has words of its own.
docs/_static/error-search.js looks for these messages in the query instead. They are an entry's
heading, and what it sets in bold.
"""

from typing import Any

from docutils import nodes
from sphinx.application import Sphinx

_PAGE = "troubleshooting"


def _entry(section: nodes.section) -> dict[str, Any]:
    title = section[0].astext()
    marked = (node for node in section.findall(nodes.strong) if not node.astext().endswith(":"))
    return {
        "page": _PAGE,
        "anchor": section["ids"][0],
        "title": title,
        "messages": [title, *(node.astext() for node in marked)],
    }


def _add_entries(app: Sphinx, page: str, template: str, context: dict[str, Any], _: Any) -> None:
    if page == "search" and _PAGE in app.env.found_docs:
        sections = app.env.get_doctree(_PAGE).findall(nodes.section)
        innermost = (section for section in sections if not section.next_node(nodes.section))
        context["entries"] = [_entry(section) for section in innermost]


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("html-page-context", _add_entries)
    return {"parallel_read_safe": True}
