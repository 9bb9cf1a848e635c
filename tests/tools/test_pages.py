"""The way from docs/ to Markdown and the welcome page, tried on a tiny course."""

import nbformat
import pytest

from everyrank._base.lessons import LessonError, all_lessons
from everyrank._cli import copy
from tools import pages

FILES = {
    "docs/conf.py": "",
    "docs/index.rst": "Top\n===\n\n.. toctree::\n   :caption: More\n\n   lessons/index\n   page\n",
    "docs/page.rst": """\
The page
========

See :lesson:`tiny`, :ref:`there <Place>`, a :term:`rank`, :func:`shlex.quote`,
:doc:`all <lessons/index>` and :download:`a file <../examples/a.py>`.

.. _Place:

Details
-------

.. glossary::

   rank
      A process.

.. autofunction:: shlex.quote
""",
    "examples/a.py": "",
    "tutorials/1_first/GALLERY_HEADER.rst": "First\n-----\n",
    "tutorials/1_first/01_tiny.py": '"""\nOn ``x``\n========\n"""\n',
}


@pytest.fixture
def course(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def write_guide(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)]), path)


def test_roles_become_links_and_docstrings_are_included(course):
    pages.build(course)
    page = (course / "notebooks/docs/page.md").read_text()
    assert (
        "See [On `x`](../1_first/01_tiny.ipynb), [there](#place), a [rank](#term-rank), "
        "[`shlex.quote()`](#shlex.quote), [all](../welcome.ipynb) and "
        "[a file](../../examples/a.py)."
    ) in page
    assert '<a id="place"></a>\n\n## Details\n\n- <a id="term-rank"></a>**rank**' in page
    assert "### `quote`\n\n```python\nshlex.quote(s)\n```\n\nReturn a shell" in page


def test_the_check_names_what_is_stale_and_a_build_removes_only_its_own_files(course):
    pages.build(course)
    assert pages.check(course) == []
    (mine := course / "notebooks/docs/mine.md").write_text("My notes")
    (course / "docs/page.rst").rename(course / "docs/moved.rst")
    (course / "docs/index.rst").write_text(FILES["docs/index.rst"].replace("page", "moved"))
    assert [problem.splitlines()[0] for problem in pages.check(course)] == [
        "notebooks/docs/page.md has no source",
        "notebooks/docs/moved.md is out of date",
        "notebooks/welcome.ipynb is out of date",
    ]
    pages.build(course)
    assert {path.name for path in mine.parent.iterdir()} == {"mine.md", "moved.md"}
    (course / "docs/moved.rst").write_text(FILES["docs/page.rst"].replace("process", "program"))
    [problem] = pages.check(course)
    assert "moved.md is out of date" in problem and "make pages" in problem


@pytest.mark.parametrize(
    ("rst", "message"),
    [
        (":lesson:`nothing`", "No lesson is named 'nothing'"),
        (":doc:`nothing`", "unknown document"),
        ("| A line block", "cannot show a reST line_block"),
    ],
)
def test_a_faulty_page_fails_with_its_line_and_nothing_is_written(course, rst, message):
    (course / "docs/page.rst").write_text(f"Page\n====\n\n{rst}\n")
    with pytest.raises(LessonError, match=rf"page\.rst:4: .*{message}"):
        pages.build(course)
    assert not (course / "notebooks").exists()


def test_a_guide_is_listed_and_copied_but_a_readers_own_notebook_is_not(course, monkeypatch):
    write_guide(course / "notebooks/1_first/01_tiny.ipynb", "# On x")
    write_guide(course / "notebooks/guide.ipynb", "# A guide\n\n[a](../examples/a.py)")
    pages.build(course)
    assert "[A guide](guide.ipynb)" in (course / "notebooks/welcome.ipynb").read_text()
    write_guide(course / "notebooks/Untitled.ipynb", "")
    with pytest.raises(LessonError, match=r"Untitled\.ipynb has no title"):
        pages.check(course)

    monkeypatch.setattr(copy, "ROOT", course)
    monkeypatch.setattr(copy, "_NOTEBOOKS", course / "notebooks")
    monkeypatch.setattr(copy, "all_lessons", lambda: all_lessons(course))
    assert copy.main([str(course / "copied")]) == 0
    assert {path.stem for path in course.glob("copied/*.ipynb")} == {"guide", "welcome"}
    assert "[a](examples/a.py)" in (course / "copied/guide.ipynb").read_text()
