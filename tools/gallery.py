"""A Sphinx extension that makes the site's lesson pages with Sphinx-Gallery.

Sphinx-Gallery reads copies of the scripts, made without their numbers so that a page keeps its
address when the course is reordered. The copies leave out parts that have no lesson yet.
"""

import hashlib
import itertools
import os
import re
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ConfigError
from sphinx.util.docutils import ReferenceRole

from everyrank import figures
from everyrank._base.lessons import Lesson, LessonError, all_lessons
from tools import ENVIRONMENT, downloads, route

_HEADER = "GALLERY_HEADER.rst"
_COPIES = "_build/scripts"
_PAGES = "lessons"
_lessons: dict[str, Lesson] = {}
_shown: list[tuple[bytes, str, int]] = []


def position(filename: str) -> int:
    """Return a lesson's place in the course, given the name of its copy."""
    return list(_lessons).index(Path(filename).stem)


def scrape_figures(block: Any, variables: dict[str, Any], conf: dict[str, Any]) -> str:
    """Save the figures that a cell has shown, and return the reST that displays them."""
    rst = ""
    while _shown:
        png, alt, width = _shown.pop(0)
        path = Path(next(variables["image_path_iterator"]))
        path.write_bytes(png)
        rst += (
            f"\n.. image:: /{path.relative_to(conf['src_dir']).as_posix()}\n"
            f"   :alt: {alt}\n   :width: {width}px\n   :class: lesson-figure dark-light\n"
        )
    return rst


def fingerprint(lesson: Lesson) -> str:
    """Digest what a lesson's outputs depend on besides its script, which Sphinx-Gallery watches.

    That is the package, less the trainer unless the lesson names it, the examples if it names
    them, and the version of torch.
    """
    package = lesson.root / "everyrank"
    files = sorted(package.glob("*"))
    for folder in sorted(package.glob("*/")):
        if folder.name.startswith("_") or folder.name in lesson.read():
            files += sorted(folder.rglob("*"))
    if "examples" in lesson.read():
        files += sorted(lesson.root.glob("examples/**/*"))
    digest = hashlib.sha256(version("torch").encode())
    for path in files:
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _page(lesson: Lesson) -> str:
    return f"{_PAGES}/{lesson.part}/{lesson.name}"


def _prepare(app: Sphinx, config: Config) -> None:
    docs = Path(app.srcdir)
    try:
        _lessons.update(all_lessons(docs.parent))
    except LessonError as error:
        raise ConfigError(str(error)) from None
    _copy_scripts(docs)
    _forget_outdated_pages(docs)
    os.environ.update(ENVIRONMENT)
    figures._sink = lambda *figure: _shown.append(figure)
    config.sphinx_gallery_conf = {
        "examples_dirs": _COPIES,
        "gallery_dirs": _PAGES,
        "filename_pattern": r"\.py$",
        "within_subsection_order": f"{__name__}.position",
        "image_scrapers": (f"{__name__}.scrape_figures",),
        "notebook_extensions": set(),
        "only_warn_on_example_error": True,  # Warnings fail the build, without a crash report.
        "download_all_examples": False,
        "write_computation_times": False,
        "min_reported_time": float("inf"),
        "remove_config_comments": True,
        "show_signature": False,
        "inspect_global_variables": False,
        "thumbnail_size": (560, 350),
    }


def _copy_scripts(docs: Path) -> None:
    shutil.rmtree(docs / _COPIES, ignore_errors=True)
    (docs / _COPIES).mkdir(parents=True)
    shutil.copy(docs.parent / "tutorials" / _HEADER, docs / _COPIES)
    for lesson in _lessons.values():
        header = lesson.script.with_name(_HEADER)
        if not header.is_file():
            raise ConfigError(f"{header} is missing: give the part a title and an introduction")
        part = docs / _COPIES / lesson.part
        part.mkdir(exist_ok=True)
        shutil.copy(header, part)
        shutil.copy(lesson.script, part / f"{lesson.name}.py")


def _forget_outdated_pages(docs: Path) -> None:
    for page in docs.glob(f"{_PAGES}/*/*.rst"):
        part = docs / _COPIES / page.parent.name
        if not (part if page.stem == "index" else part / f"{page.stem}.py").exists():
            page.unlink()
    for lesson in _lessons.values():
        page = docs / f"{_page(lesson)}.rst"
        stamp, current = page.with_suffix(".helper"), fingerprint(lesson)
        if not (page.is_file() and stamp.is_file() and stamp.read_text() == current):
            page.with_suffix(".py.md5").unlink(missing_ok=True)
            page.parent.mkdir(parents=True, exist_ok=True)
            stamp.write_text(current)


def _offer_downloads(app: Sphinx, docname: str, source: list[str]) -> None:
    """Replace Sphinx-Gallery's downloads with the course's own, under the title."""
    lesson = _lessons.get(docname.rpartition("/")[2])
    if lesson is None or docname != _page(lesson):
        return
    links = downloads.buttons(app.config, lesson)
    body = source[0][source[0].index(".. _sphx_glr_") : source[0].index(".. _sphx_glr_download_")]
    title = rf"{re.escape(lesson.title)}\n\S+\n"
    source[0] = re.sub(title, lambda match: match[0] + links, body, count=1)


def _signpost_route(app: Sphinx, docname: str, source: list[str]) -> None:
    """Link to the short route from the gallery, and from each of its lessons to the next."""
    stops = route.lessons(Path(app.srcdir).parent)
    if stops and docname == f"{_PAGES}/index":
        sign = f":ref:`{route.TITLE} <afternoon>`, read {len(stops)} of them.\n\n"
        source[0] = source[0].replace(".. raw:: html", f"{sign}.. raw:: html", 1)
    for lesson, following in itertools.pairwise(stops):
        if docname == _page(lesson):
            source[0] = source[0].rstrip() + (
                "\n\n.. container:: route-next\n\n"
                f"   Next on :ref:`the afternoon's route <afternoon>`: :lesson:`{following.name}`\n"
            )


class _LessonRole(ReferenceRole):
    """``:lesson:`name``` links to a lesson's page, under its title unless one is given."""

    def run(self) -> tuple[list[nodes.Node], list[nodes.system_message]]:
        if self.target not in _lessons:
            message = f"No lesson is named {self.target!r}. Choose from: {', '.join(_lessons)}"
            return [], [self.inliner.reporter.error(message, line=self.lineno)]
        link = addnodes.pending_xref(
            self.rawtext,
            nodes.inline("", self.title),
            refdoc=self.env.docname,
            refdomain="std",
            reftype="doc",
            reftarget=f"/{_page(_lessons[self.target])}",
            refexplicit=self.has_explicit_title,
            refwarn=True,
        )
        return [link], []


def setup(app: Sphinx) -> dict[str, Any]:
    app.setup_extension("sphinx_gallery.gen_gallery")
    app.setup_extension(downloads.__name__)
    app.connect("config-inited", _prepare, priority=5)  # Sphinx-Gallery reads its settings at 10.
    app.connect("source-read", _offer_downloads)
    app.connect("source-read", _signpost_route)
    app.add_role("lesson", _LessonRole())
    return {"parallel_read_safe": True}
