"""`everyrank compare` leaves the user's files as it found them, and still compares every step."""

import os
import sys
from pathlib import Path

import pytest

from everyrank._cli import main
from everyrank._tools.compare import confine

SCRIPT = Path(__file__).parent / "programs/writer.py"
THEIRS = {
    "results/model.pt": "a week's work",
    "results/log.txt": "old\n",
    "old_run/model.pt": "last week's",
    "cache/download.bin": "fetched",
    "cache/model.pt": "cached",
    "uv.lock": "pins",
    "dvc.lock": "stages",
    "runs.db": "",
    "scores.parquet": "scores",
    "notes é.txt": "mine",
}
WAYS = {"overlay": confine.overlay.view, "landlock": confine.sandbox.with_landlock}


def fill(folder):
    for name, text in THEIRS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "latest").symlink_to("results/model.pt")


def assert_untouched(folder):
    files = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir()}
    assert files == {*THEIRS, "latest"}
    assert {name: (folder / name).read_text() for name in THEIRS} == THEIRS


@pytest.fixture(scope="module")
def verdicts(comparisons):
    def case(way, *words):
        return [f"WAY={way}", "XDG_CACHE_HOME={folder}/cache", "--nproc", 2, "--steps", 4, *words]

    cases = {way: case(way, SCRIPT, "everything") for way in WAYS}
    cases["by its real path"] = case("landlock", SCRIPT, "escape")
    cases["from the temporary folder"] = case("any", SCRIPT, "replace_from_temporary")
    cases["agreed"] = case("none", "--allow-unconfined", SCRIPT, "append")
    # macOS's usual TMPDIR has 48 bytes, and its sockets' paths 4 fewer than Linux's.
    classifier = SCRIPT.with_name("classifier.py")
    cases["macOS"] = ["TMPDIR_BYTES=52", *case("any", classifier, "workers")]
    return comparisons(cases, "torch.distributed.optim", "pyarrow.parquet", fill=fill)


def available(verdict):
    if "can't keep the script away" in verdict.log:
        pytest.skip(verdict.log)
    return verdict


@pytest.mark.parametrize("way", WAYS)
def test_a_script_that_changes_everything_is_compared_to_its_last_step(verdicts, way):
    verdict = available(verdicts[way])
    assert verdict.status == 0 and "For 4 steps" in verdict.text, verdict.text + verdict.log
    assert_untouched(verdict.folder)


def test_a_write_that_is_refused_is_named_and_is_not_called_the_same(verdicts):
    verdict = available(verdicts["by its real path"])
    assert verdict.status == 2 and "kept from changing one of your files" in verdict.text
    assert "Permission denied" in verdict.log
    assert_untouched(verdict.folder)


def test_what_one_way_refuses_is_tried_in_the_next(verdicts):
    available(verdicts["landlock"])
    verdict = verdicts["from the temporary folder"]
    assert verdict.status == 0, verdict.text + verdict.log
    assert_untouched(verdict.folder)


def test_workers_find_room_for_their_sockets_on_macos(verdicts):
    assert verdicts["macOS"].status == 0, verdicts["macOS"].log


def test_with_consent_the_script_really_runs_and_nothing_is_removed(verdicts):
    verdict = verdicts["agreed"]
    assert verdict.status == 0 and "really run" in " ".join(verdict.log.split())
    assert (verdict.folder / "results/log.txt").read_text() == "old\nnew\nnew\n"


@pytest.mark.parametrize(("answer", "runs"), {None: False, "": False, "y": True}.items())
def test_without_confinement_it_starts_only_after_a_yes(
    plain_environment, monkeypatch, tmp_path, capsys, answer, runs
):
    (script := tmp_path / "train.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr(confine, "WAYS", {})
    keyboard, terminal = os.openpty() if answer is not None else os.pipe()[::-1]
    os.write(keyboard, f"{'y' if answer is None else answer}\n".encode())
    with open(terminal) as stdin, open(keyboard, "wb"):
        monkeypatch.setattr(sys, "stdin", stdin)
        assert main(["compare", "--nproc", "2", str(script)]) == 2
    out, err = capsys.readouterr()
    assert (tmp_path / "ran").exists() == runs
    assert "really run" in " ".join(err.split()) and ("--allow-unconfined" in out) != runs
