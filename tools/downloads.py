"""A Sphinx extension that lets someone who has only the site install the course.

Given ``repository`` in docs/conf.py, pages and downloads say how to clone it, and each lesson gets
an Open in Colab button. Without it, the site builds a wheel and offers that.

The notebooks in notebooks/ hold no address. The site offers copies whose first code cell installs
what they need. Colab can't open a site's files, so the workflow pushes those copies to a branch.
"""

import os
import re
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from hatchling.builders.wheel import WheelBuilder
from nbformat import v4
from packaging.version import Version
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ConfigError

from everyrank._base.lessons import Lesson, all_lessons
from tools.welcome import guides

# .github/workflows/ci.yml pushes this folder of docs/ to this branch.
NOTEBOOKS, BRANCH = "_build/downloads/notebooks", "colab"
_FOLDER = "_build/downloads"
_GITHUB = "https://github.com/"
_SETUP = """\
# This cell installs what is missing. It replaces nothing, since this kernel may have loaded it.
import pathlib, subprocess, sys, tempfile
from importlib import metadata

installed = {{each.name for each in metadata.distributions()}} - {{None}}
needed = {extras!r}
if "everyrank" not in installed:
    needed.append({source!r})
if needed:
    with tempfile.TemporaryDirectory() as folder:
        kept = pathlib.Path(folder, "kept.txt")
        kept.write_text("".join(f"{{name}}==={{metadata.version(name)}}\\n" for name in installed))
        command = [sys.executable, "-m", "pip", "install", "--constraint", kept, *needed]
        pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        quoted = " ".join(f'"{{each}}"' for each in needed)
        raise RuntimeError(
            f"{{pip.stdout[-1000:]}}\\n{{pip.stderr}}\\n"
            "Nothing was replaced. If pip reports a conflict, a package here is too old. To "
            f"replace it, run `%pip install {{quoted}}` in a new cell, and restart the kernel."
        )
import everyrank"""


@dataclass(frozen=True)
class Repository:
    """The course as a repository on GitHub."""

    address: str

    @property
    def requirement(self) -> str:
        return f"git+{self.address}"

    def steps(self) -> str:
        folder = self.address.rpartition("/")[2]
        return _bash(f"git clone {self.address}", f"cd {folder}", 'pip install ".[lab]"')

    def first_step(self) -> str:
        return f"run ``git clone {self.address}``"

    def note(self, notebook: Path) -> str:
        return (
            f"**[Open in Colab]({self.colab(notebook)})**, or get the whole course with "
            f"`git clone {self.address}`."
        )

    def colab(self, notebook: Path) -> str:
        name = self.address.removeprefix(_GITHUB)
        return f"https://colab.research.google.com/github/{name}/blob/{BRANCH}/{notebook.name}"


@dataclass(frozen=True)
class Wheel:
    """The course as a file on the site."""

    requirement: str

    def steps(self) -> str:
        install = _bash(f'pip install "{self.requirement}[lab]"')
        link = f"[{self.requirement}](/{_FOLDER}/{self.requirement})"
        return f"Download {link}, and in its folder run:\n\n{install}"

    def first_step(self) -> str:
        return f"download :download:`its wheel </{_FOLDER}/{self.requirement}>`"

    def note(self, notebook: Path) -> str:
        return (
            f"Unless the course is installed, download `{self.requirement}` from the site's "
            "Installing page, and put it beside this notebook. Links to other lessons and pages "
            "work in the notebooks that `everyrank copy` makes."
        )


def _bash(*lines: str) -> str:
    return "\n".join(["```bash", *lines, "```"])


def extra_packages(lesson: Lesson) -> list[str]:
    """Return what the Makefile installs for a lesson, with the extras' highest lower bounds."""
    makefile = (lesson.root / "Makefile").read_text(encoding="utf-8")
    names = " ".join(re.findall(rf"(?m)^NEEDS\.lesson-{lesson.name} := (.*)", makefile)).split()
    project = tomllib.loads((lesson.root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    bounds = [
        (Version(match[2]), match[1], requirement)
        for extra in project["optional-dependencies"].values()
        for requirement in extra
        if (match := re.match(r"([\w-]+)>=([\d.]+)", requirement))
    ]
    highest = {name: requirement for _, name, requirement in sorted(bounds)}
    return [highest.get(name, name) for name in names]


def buttons(config: Config, lesson: Lesson) -> str:
    """Return the reST that stands under a lesson's title."""
    source = config.course_source
    links = [
        f":download:`Notebook </{NOTEBOOKS}/{lesson.notebook.name}>`",
        f":download:`Notebook as a script </{_FOLDER}/{lesson.script.name}>`",
        f"``everyrank run {lesson.name}``",
    ]
    if isinstance(source, Repository):
        links.insert(0, f"`Open in Colab <{source.colab(lesson.notebook)}>`__")
    return (
        f"\n.. container:: lesson-downloads\n\n   {' '.join(links)}\n\n"
        f"   To get the course, {source.first_step()} and :doc:`install it </install>`.\n\n"
    )


def _prepare(app: Sphinx, config: Config) -> None:
    docs = Path(app.srcdir)
    shutil.rmtree(docs / _FOLDER, ignore_errors=True)
    (docs / NOTEBOOKS).mkdir(parents=True)
    source = config.course_source = _source(config.repository, docs)
    for lesson in all_lessons(docs.parent).values():
        extras = extra_packages(lesson)
        _write_script(lesson, source, extras, docs)
        if lesson.notebook.is_file():  # Otherwise Sphinx warns that the download is missing.
            _write_notebook(lesson.notebook, source, extras, docs)
    for guide in guides(docs.parent):
        _write_notebook(guide, source, [], docs)


def _source(address: str, docs: Path) -> Repository | Wheel:
    if not address:
        builder = WheelBuilder(str(docs.parent))
        [wheel] = builder.build(directory=str(docs / _FOLDER), versions=["standard"])
        return Wheel(Path(wheel).name)
    if match := re.fullmatch(rf"({re.escape(_GITHUB)}[\w.-]+/[\w.-]+?)(\.git)?/?", address):
        return Repository(match[1])
    raise ConfigError(f"SITE_REPOSITORY must be empty or like {_GITHUB}OWNER/NAME, not {address!r}")


def _quoted(requirements: list[str]) -> str:
    return " ".join(f'"{each}"' for each in requirements)


def _write_script(
    lesson: Lesson, source: Repository | Wheel, extras: list[str], docs: Path
) -> None:
    if isinstance(source, Repository):
        get = f"The whole course: git clone {source.address}"
    else:
        get = "The course's wheel is on the site's Installing page."
    header = f"# {get}\n# This script needs: pip install {_quoted([source.requirement, *extras])}\n"
    (docs / _FOLDER / lesson.script.name).write_text(header + lesson.read(), encoding="utf-8")


def install_cell(requirement: str, extras: list[str]) -> str:
    return _SETUP.format(source=requirement, extras=extras)


def _write_notebook(path: Path, source: Repository | Wheel, extras: list[str], docs: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    if isinstance(source, Repository):
        folder = path.parent.relative_to(docs.parent)
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = _linked_to_github(cell.source, folder, source.address)
    setup = install_cell(source.requirement, extras)
    # A lesson's second cell only checks for the package, and gives way. A guide has no such cell.
    end = 1 if path in guides(docs.parent) else 2
    notebook.cells[1:end] = [
        v4.new_markdown_cell(source.note(path), id="get-the-course"),
        v4.new_code_cell(setup, id="install"),
    ]
    nbformat.write(notebook, docs / NOTEBOOKS / path.name)


def _linked_to_github(markdown: str, folder: Path, address: str) -> str:
    """A notebook that is opened alone has no neighbours to link to."""

    def absolute(match: re.Match[str]) -> str:
        return f"]({address}/blob/HEAD/{Path(os.path.normpath(folder / match[1])).as_posix()}"

    return re.sub(r"\]\(([\w./-]+\.(?:ipynb|md))(?=[#)])", absolute, markdown)


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_config_value("repository", "", "env")
    app.add_config_value("course_source", None, "env", types=(Repository, Wheel))
    app.connect("config-inited", _prepare)
    return {"parallel_read_safe": True}
