"""Each way of confining a run, tried with shell commands."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from everyrank._tools.compare import confine
from everyrank._tools.compare.confine import downloads, mirror, overlay, sandbox

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="These are Linux's ways.")
WAYS = {"overlay": overlay.view, "landlock": sandbox.with_landlock}
ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Its name has what a list of mount options would trip over."""
    for name in ("a,b: c/run/model.pt", "data/text", "home/.cache/huggingface/hub/model"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "a,b: c/linked").symlink_to(tmp_path / "a,b: c/run")
    monkeypatch.chdir(tmp_path / "a,b: c")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    before = snapshot(tmp_path)
    yield tmp_path
    assert snapshot(tmp_path) == before


@pytest.fixture
def scratch():
    yield (folder := Path(tempfile.mkdtemp()))
    confine.remove(folder)
    assert not folder.exists()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def shell(way, scratch, line, *words, **variables):
    try:
        with WAYS[way](scratch, ["/bin/sh", "-ec", line, "sh", *map(str, words)]) as view:
            environ = {**os.environ, **view.environ, **variables}
            options = {"cwd": view.folder, "env": environ, "preexec_fn": view.enter}
            done = subprocess.run(view.command, capture_output=True, text=True, **options)
    except confine.Unavailable as why:
        pytest.skip(str(why))
    return done.stdout + done.stderr


@pytest.mark.parametrize("way", WAYS)
def test_each_run_reads_back_its_own_changes_and_no_earlier_runs(project, scratch, way):
    line = """cat run/model.pt ../data/text; echo -n ' new' >>linked/model.pt; mv run old
        echo -n ' home' >~/made; echo -n ' given' >"$1/text"; cat old/model.pt ~/made "$1/text"
        mkdir -p locked/in; chmod 0 locked; rm -r old ~/.cache"""
    for _ in range(2):
        assert shell(way, scratch, line, project / "data") == "mineminemine new home given"


@pytest.mark.parametrize("way", WAYS)
def test_a_path_that_no_argument_names_is_safe_too(project, scratch, way):
    line = 'for f in "$THERE"/text "$THERE"/new; do echo x >"$f" || true; done; rm -rf "$THERE"'
    refused = "Permission denied" in shell(way, scratch, line, THERE=str(project / "data"))
    assert refused == (way == "landlock")


def test_what_no_layer_covers_is_read_only(project, scratch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        assert "Read-only" in shell("overlay", scratch, 'echo >"$THERE/new"', THERE=folder)
        assert os.listdir(folder) == []


def test_files_in_shared_memory_are_kept_or_the_way_is_not_taken(project, scratch):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        with pytest.raises(confine.Unavailable), WAYS["landlock"](scratch, ["python", file.name]):
            pass
        assert shell("overlay", scratch, 'rm "$1"', file.name) == ""
        assert os.path.exists(file.name)


@pytest.mark.parametrize("way", WAYS)
def test_a_download_is_made_once_for_all_runs(project, scratch, way):
    caches = downloads.shared_caches(scratch)
    line = 'cd "$HF_HOME/hub"; cat model; test -e more || echo -n " fetch"; touch more'
    assert [shell(way, scratch, line, **caches) for _ in range(2)] == ["mine fetch", "mine"]


def test_what_is_too_large_to_copy_is_linked(tmp_path, scratch, monkeypatch):
    monkeypatch.setattr(mirror, "MOST_ENTRIES", 8)
    for name in ("a.pt", "b.pt"):
        (tmp_path / name).write_bytes(bytes(100_000))
    (tmp_path / "images").mkdir()
    for number in range(9):
        (tmp_path / f"images/{number}").touch()
    mirror.mirror(scratch / "root", {tmp_path: 150_000})
    copy = Path(mirror.inside(scratch / "root", tmp_path))
    linked = {path.name: path.is_symlink() for path in copy.iterdir()}
    assert linked == {"a.pt": False, "b.pt": True, "images": True}


def test_a_sandbox_that_does_not_hold_is_not_used(project, scratch, tmp_path_factory, monkeypatch):
    """macOS is imitated by a `sandbox-exec` that takes the real one's options, and does nothing."""
    fake = tmp_path_factory.mktemp("bin") / "sandbox-exec"
    fake.write_text(f'#!/bin/sh\necho "$@" >{fake}.log; shift 4; exec "$@"')
    fake.chmod(0o755)
    monkeypatch.setenv("PATH", str(fake.parent), prepend=os.pathsep)
    monkeypatch.setattr(confine, "WAYS", {sys.platform: confine.WAYS["darwin"]})
    with pytest.raises(confine.Unavailable, match="a trial of the sandbox failed"):
        next(confine.working(scratch, ["python"]))
    given = fake.with_suffix(".log").read_text()
    assert f"-D SCRATCH={scratch} -p" in given and "(deny file-write*)" in given


AS_A_USER = """
import os, subprocess, sys, tempfile, pathlib
from everyrank._tools.compare import confine
scratch = pathlib.Path(tempfile.mkdtemp())
for way in confine.working(scratch, ["sh"]):
    with way(scratch, ["sh"]) as view:
        line = "echo -n new >>run/model.pt; cat run/model.pt; rm -r run; mkdir run; ls run; id -u"
        subprocess.run(["sh", "-ec", line], cwd=view.folder, preexec_fn=view.enter)
confine.remove(scratch)
print(scratch.exists())
"""


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="It takes root.")
def test_both_ways_work_without_privilege(project, scratch):
    """The user's folder is inside one of root's, as in /data/projects/me."""
    for way in WAYS:
        shell(way, scratch, "true")
    python = shutil.which("python3", path="/usr/bin")
    if not python or subprocess.run(["unshare", "-Um", "true"], user=65534).returncode:
        pytest.skip("Other users have no Python, or no namespaces.")
    with contextlib.ExitStack() as stack:
        (top := Path(stack.enter_context(tempfile.TemporaryDirectory()))).chmod(0o755)
        for package in (ROOT / "everyrank", Path(overlay.psutil.__file__).parent):
            shutil.copytree(package, top / package.name)
        (home := shutil.copytree(".", top / "me", ignore=shutil.ignore_patterns("linked")))
        for path in (home, *home.rglob("*")):
            os.chown(path, 65534, 65534)
        environ = {"PYTHONPATH": str(top), "HOME": str(home), "PATH": "/usr/bin:/bin"}
        user = {"user": 65534, "group": 65534, "extra_groups": []}
        done = subprocess.run(
            [python, "-c", AS_A_USER], cwd=home, env=environ, capture_output=True, text=True, **user
        )
        assert done.stdout == "minenew65534\n" * 2 + "False\n", done.stderr
        assert (home / "run/model.pt").read_text() == "mine"
