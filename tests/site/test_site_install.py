"""Installing from the site alone, with the repository's address and without it.

Nothing here reaches GitHub or Colab: git is sent to a folder, and IPython runs the cell.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
import zipfile
from pathlib import Path

import nbformat
import pytest

from everyrank._base.lessons import ROOT, find_lesson

pytestmark = pytest.mark.site

ADDRESS = os.environ.get("SITE_REPOSITORY") or "https://github.com/example/course"
LESSON = find_lesson("cifar_training")  # It has an extra package, pyarrow.
PAGE = f"lessons/{LESSON.part}/{LESSON.name}"
WORKFLOW = (ROOT / ".github/workflows/ci.yml").read_text()


def call(*command, cwd, **variables):
    env = os.environ | {"GIT_ALLOW_PROTOCOL": "file", "PYTHONPATH": ""} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sites(site, repository):
    """The built site, and three pages of the other kind, made without running a lesson."""
    has_address = bool(os.environ.get("SITE_REPOSITORY"))
    options = ["-D", "plot_gallery=0", "-D", f"include_patterns=index.md,install.md,{PAGE}.rst"]
    command = [sys.executable, "-m", "sphinx", *options, "docs", "docs/_build/html"]
    call(*command, cwd=repository, SITE_REPOSITORY="" if has_address else ADDRESS)
    other = repository / "docs/_build/html"
    return {"git": site, "wheel": other} if has_address else {"git": other, "wheel": site}


def show(tab, site, page):
    tab.goto((site / f"{page}.html").as_uri())
    return tab.inner_text("article")


def download(tab, suffix):
    links = tab.locator(f"article a[href$='{suffix}'][download]")
    link = links.first.evaluate("link => link.href")
    return Path(link.removeprefix("file://"))


def test_with_an_address_pages_and_downloads_have_the_clone_line_and_colab(sites, new_tab):
    tab, line = new_tab(), f"git clone {ADDRESS}"
    for page in ("index", "install", PAGE):
        assert line in show(tab, sites["git"], page)
    assert not list(sites["git"].rglob("*.whl"))
    colab = tab.get_by_role("link", name="Open in Colab").get_attribute("href")
    assert colab.startswith(ADDRESS.replace("github.com", "colab.research.google.com/github"))
    assert line in download(tab, ".py").read_text()
    notebook = download(tab, ".ipynb").read_text()
    assert line in notebook and colab in notebook
    links = re.findall(r"\]\(([^)#]*\.(?:ipynb|md))", notebook.replace(colab, ""))
    assert links and all((ROOT / x.removeprefix(f"{ADDRESS}/blob/HEAD/")).exists() for x in links)


def test_without_an_address_pages_offer_the_wheel(sites, new_tab):
    tab = new_tab()
    for page in (PAGE, "index", "install"):
        text = show(tab, sites["wheel"], page)
        assert "git clone" not in text and "Open in Colab" not in text
        assert download(tab, ".whl").is_file()
    assert f'pip install "{download(tab, ".whl").name}[lab]"' in text


def test_the_workflow_publishes_the_notebook_where_the_button_points(sites, new_tab, tmp_path):
    assert "SITE_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}" in WORKFLOW
    uploaded, fetched = re.findall(r"name: notebooks\n +path: (.*)", WORKFLOW)
    script = re.search(r"for Colab\n +run: \|\n((?: {10}.*\n)+)", WORKFLOW)[1]
    call("git", "init", "--bare", "origin", cwd=tmp_path)
    call("git", "clone", "origin", "checkout", cwd=tmp_path)
    shutil.copy(ROOT / ".gitignore", tmp_path / "checkout")
    shutil.copytree(sites["git"].parents[2] / uploaded, tmp_path / "checkout" / fetched)
    call("bash", "-e", "-c", textwrap.dedent(script), cwd=tmp_path / "checkout")

    show(tab := new_tab(), sites["git"], PAGE)
    colab = tab.get_by_role("link", name="Open in Colab").get_attribute("href")
    branch, path = colab.partition("/blob/")[2].split("/")
    published = call("git", "show", f"{branch}:{path}", cwd=tmp_path / "origin")
    assert published == download(tab, ".ipynb").read_text()


@pytest.mark.parametrize("kind", ["git", "wheel"])
def test_a_downloaded_notebook_installs_what_it_needs(sites, repository, new_tab, tmp_path, kind):
    # An environment with all that this one has, but for the course and the lesson's extra.
    venv.create(tmp_path / "venv", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "venv"}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("everyrank|pyarrow|__pycache__", path.name):
            (packages / path.name).symlink_to(path)
    with zipfile.ZipFile(tmp_path / "pyarrow-999-py3-none-any.whl", "w") as stand_in:
        about = "pyarrow-999.dist-info"
        stand_in.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: pyarrow\nVersion: 999")
        stand_in.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        stand_in.writestr(f"{about}/RECORD", "")

    show(tab := new_tab(), sites[kind], PAGE)
    if kind == "wheel":
        shutil.copy(download(tab, ".whl"), tmp_path)
    cells = nbformat.read(download(tab, ".ipynb"), as_version=4).cells
    first = next(cell.source for cell in cells if cell.cell_type == "code")
    (tmp_path / "cell.ipy").write_text(f"{first}\nprint(everyrank.__file__)")
    offline = {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{repository.as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": ADDRESS,
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "PIP_COMPILE": "0",
        "PIP_FIND_LINKS": str(tmp_path),
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # Pip reads this one the other way round.
    }
    output = call(
        tmp_path / "venv/bin/python", "-m", "IPython", "cell.ipy", cwd=tmp_path, **offline
    )
    assert str(packages / "everyrank/__init__.py") in output
    assert (packages / "everyrank/_course" / LESSON.notebook.relative_to(ROOT)).is_file()
    assert (packages / "pyarrow-999.dist-info").is_dir()
