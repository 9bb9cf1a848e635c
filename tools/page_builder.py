"""A Sphinx extension that turns the pages in docs/ into plain Markdown.

Sphinx reads them, so that the API reference, the glossary and cross-references are the site's. The
Markdown is only what both JupyterLab and GitHub show.
"""

import os
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.builders.dummy import DummyBuilder
from sphinx.environment import BuildEnvironment
from sphinx.util.docutils import ReferenceRole, SphinxDirective

from everyrank._base.lessons import PAGES, WELCOME, LessonError, find_lesson
from tools.markdown import Writer, code_span, escape

_WIDTH = 88  # A longer signature gets a line for each parameter.


class PageBuilder(DummyBuilder):
    """Leaves each page's Markdown in ``texts``, and writes no file."""

    name = "pages"

    def init(self) -> None:
        self.root = Path(self.srcdir).parent
        self.texts: dict[str, str] = {}

    def link(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.root / PAGES)).as_posix()

    def get_target_uri(self, docname: str, typ: str | None = None) -> str:
        return self.link(self.root / WELCOME) if docname == "index" else f"{docname}.md"

    def write_doc(self, docname: str, doctree: nodes.document) -> None:
        if docname != "index":  # The welcome page stands in for it.
            self.texts[docname] = _PageWriter(self, docname).blocks(doctree.children)


class _PageWriter(Writer):
    """Markdown for the nodes that pages use, beyond those of lessons."""

    def __init__(self, builder: PageBuilder, docname: str) -> None:
        super().__init__(Path(builder.srcdir, f"{docname}.rst"))
        self.builder = builder

    def block(self, node: Any) -> str:
        match node.tagname:
            case "section":
                return f"{_anchors(node)}\n\n{super().block(node)}".lstrip()
            case "container" if "sd-card-title" in node["classes"]:
                return self.heading(escape(node.astext()))
            case "container" | "compound" | "glossary" if "summary" not in node:
                return self.blocks(node.children)
            case "rubric":
                return f"**{self.inlines(node)}**"
            case "desc":
                return self.described(node)
            case "field_list":
                fields = (f"**{self.inlines(name)}**\n\n{self.blocks(body)}" for name, body in node)
                return "\n\n".join(fields)
            case "doctest_block":
                return self.block(nodes.literal_block("", node.astext(), language="pycon"))
            case "image":
                target = self.builder.link(self.source.parent / node["uri"])
                return f"![{escape(' '.join(node.get('alt', '').split()))}]({target})"
            case "index":
                return ""
        return super().block(node)

    def inline(self, node: Any) -> str:
        match node.tagname:
            case "reference" if node.get("internal") or "refid" in node:
                page, _, anchor = node.get("refuri", f"#{node.get('refid')}").partition("#")
                return f"[{self.inlines(node)}]({page}{f'#{anchor.lower()}' if anchor else ''})"
            case "download_reference":
                target = self.builder.env.relfn2path(node["reftarget"], self.source.stem)[1]
                return f"[{escape(node.astext())}]({self.builder.link(Path(target))})"
            case "#text" if node.astext() == " -- ":  # After a parameter's name.
                return ": "
            case "literal_strong":
                return code_span(node.astext())
            case "inline" | "literal_emphasis" | "abbreviation":
                return self.inlines(node)
            case "index":
                return ""
        return super().inline(node)

    def definition(self, item: Any) -> str:
        return "".join(map(_anchors, item.children[:-1])) + super().definition(item)

    def described(self, node: Any) -> str:
        """Return a function, class or member that autodoc has described."""
        signature, body = node[0], node[-1]
        text = signature.astext().replace("\n\n", "")
        if len(text) > _WIDTH and (parameters := signature.next_node(addnodes.desc_parameterlist)):
            lines = "".join(f"    {parameter.astext()},\n" for parameter in parameters)
            text = text.replace(parameters.astext(), f"(\n{lines})")
        title = self.heading(code_span(signature["fullname"]))
        self.depth += 1
        parts = [nodes.literal_block("", text, language="python"), *body]
        described = f"{_anchors(signature)}\n\n{title}\n\n{self.blocks(parts)}"
        self.depth -= 1
        return described.lstrip()

    def heading(self, text: str) -> str:
        return f"{'#' * (self.depth + 1)} {text}"


def _anchors(node: Any) -> str:
    # JupyterLab and GitHub each derive a different anchor from a heading, but both honour these.
    return "".join(f'<a id="{name.lower()}"></a>' for name in node["ids"])


class _LessonRole(ReferenceRole):
    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        try:
            lesson = find_lesson(self.target, Path(self.env.srcdir).parent)
        except LessonError as error:
            return [], [self.inliner.reporter.error(str(error), line=self.lineno)]
        title = self.title if self.has_explicit_title else lesson.title
        pieces = enumerate(title.split("``"))
        words = [nodes.literal("", text) if n % 2 else nodes.Text(text) for n, text in pieces]
        link = Path(os.path.relpath(lesson.notebook, lesson.root / PAGES)).as_posix()
        return [nodes.reference("", "", *words, refuri=link)], []


class _Stepper(SphinxDirective):
    required_arguments = 1
    has_content = True

    def run(self) -> list[nodes.Node]:
        where = "Only the site can step through this run. In a clone, ``make serve`` builds it."
        text = "\n".join([*self.content, "", where])
        return [nodes.note("", *self.parse_text_to_nodes(text))]


class _Installation(SphinxDirective):
    """Whoever reads the Markdown has the course already, and gets the directive's own content."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        return self.parse_content_to_nodes()


def _link_to_gallery(
    app: Sphinx, env: BuildEnvironment, node: addnodes.pending_xref, text: nodes.Element
) -> nodes.reference | None:
    """Send a link to one of the gallery's pages, which only the site has, to its notebook."""
    folder, _, page = node["reftarget"].lstrip("/").partition("/")
    if node["reftype"] != "doc" or folder != "lessons" or not isinstance(app.builder, PageBuilder):
        return None
    name, root = page.rpartition("/")[2], app.builder.root
    path = root / WELCOME if name == "index" else find_lesson(name, root).notebook
    return nodes.reference("", "", text, refuri=app.builder.link(path))


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_builder(PageBuilder)
    app.add_role("lesson", _LessonRole())
    app.add_directive("stepper", _Stepper)
    app.add_directive("installation", _Installation)
    app.connect("missing-reference", _link_to_gallery)
    return {"parallel_read_safe": True}
