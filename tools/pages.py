"""Make the welcome page, and the Markdown in notebooks/docs/ from docs/. No lesson is run.

python -m tools.pages
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

import nbformat
from nbformat import v4
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

from everyrank._base.lessons import PAGES, ROOT, WELCOME, LessonError
from tools import METADATA
from tools.page_builder import PageBuilder
from tools.welcome import welcome

# In place of docs/conf.py's settings, whose extensions would run the lessons.
_OVERRIDES = {
    "extensions": [
        "sphinx.ext.autodoc",
        "sphinx.ext.napoleon",
        "sphinx_design",
        "tools.flags",
        "tools.page_builder",
    ],
    "exclude_patterns": ["_build", "lessons"],
    "suppress_warnings": ["toc.excluded", "toc.not_readable"],  # The index lists the gallery.
    "highlight_language": "text",
    "smartquotes": False,
}


def build(root: Path = ROOT) -> list[Path]:
    """Bring the files up to date, and return those that were written or removed."""
    changes = _changes(root)
    for path, text in changes.items():
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
    return list(changes)


def check(root: Path = ROOT) -> list[str]:
    """Return a message for each file that is not what its sources make."""
    return [
        f"{path.relative_to(root)} {'has no source' if text is None else 'is out of date'}\n"
        "  It is generated. Edit only its source, then run: make pages"
        for path, text in _changes(root).items()
    ]


def _changes(root: Path) -> dict[Path, str | None]:
    """Return what each outdated file should hold, or None if it should go."""
    texts, contents = _read(root)
    changes: dict[Path, str | None] = {
        path: None
        for path in sorted((root / PAGES).glob("*.md"))
        if path.stem not in texts and path.read_text(encoding="utf-8").startswith(_notice(path))
    }
    for name, text in texts.items():
        path = root / PAGES / f"{name}.md"
        page = f"{_notice(path)}\n\n[Contents](../{WELCOME.name})\n\n{text}\n"
        if not path.is_file() or path.read_text(encoding="utf-8") != page:
            changes[path] = page
    if _sources(root / WELCOME) != [text := welcome(root, contents)]:
        notebook = v4.new_notebook(cells=[v4.new_markdown_cell(text, id="cell-0")])
        notebook.metadata = nbformat.from_dict(METADATA)
        changes[root / WELCOME] = nbformat.writes(notebook) + "\n"
    return changes


def _notice(page: Path) -> str:
    return f"<!-- Made from docs/{page.stem}.rst by `make pages`. Edit that file. -->"


def _sources(notebook: Path) -> list[str]:
    """Return the cells alone, because JupyterLab rewrites the metadata of what it opens."""
    try:
        return [cell.source for cell in nbformat.read(notebook, as_version=4).cells]
    except (FileNotFoundError, ValueError, nbformat.ValidationError):
        return []


def _read(root: Path) -> tuple[dict[str, str], dict[str, list[tuple[str, str]]]]:
    """Return each page's Markdown, and the names and titles under each caption of the index."""
    docs, warnings = root / "docs", io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, patch_docutils(docs), docutils_namespace():
        folders = (docs, docs, Path(scratch, "out"), Path(scratch, "doctrees"))
        app = Sphinx(*folders, PageBuilder.name, dict(_OVERRIDES), status=None, warning=warnings)
        app.build()
        if warnings.getvalue():
            raise LessonError(f"Sphinx found faults in {docs}:\n{warnings.getvalue()}")
        contents: dict[str, list[tuple[str, str]]] = {}
        for tree in app.env.get_doctree("index").findall(addnodes.toctree):
            entries = [(name, app.env.titles[name].astext()) for name in tree["includefiles"]]
            contents.setdefault(tree["caption"] or "Guides", []).extend(entries)
    assert isinstance(app.builder, PageBuilder)
    return app.builder.texts, contents


def main() -> None:
    argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    ).parse_args()
    update()


def update() -> None:
    for path in build():
        print(f"{'wrote' if path.exists() else 'removed'} {path.relative_to(ROOT)}")


if __name__ == "__main__":
    try:
        main()
    except LessonError as error:
        sys.exit(str(error))
