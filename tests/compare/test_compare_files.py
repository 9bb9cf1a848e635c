"""`everyrank compare` leaves the user's files as it found them."""

from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "programs/writer.py"
THEIRS = {"results/model.pt": "a week's work", "results/log.txt": "old\n", "notes é.txt": "mine"}

GOES_ON = {
    "torch.save": "torch.save(torch.ones(2), 'results/model.pt');"
    "assert torch.load('results/model.pt').sum() == 2",
    "an absolute path": "torch.save(1, Path('results/model.pt').resolve())",
    "safetensors": "import safetensors.torch as s;"
    "s.save_file({'w': torch.ones(2)}, 'results/model.pt')",
    "a link": "Path('latest').write_text('x')",
    "append": "open('results/log.txt', 'a').write('new');"
    "assert Path('results/log.txt').read_text() == 'old\\nnew'",
    "logging": "logging.FileHandler('results/log.txt', 'w').stream.write('x')",
    "bytes": "open(os.fsencode('notes é.txt'), 'r+b').write(b'x')",
    "replace": "Path('part').write_text('x'); os.replace('part', 'results/model.pt')",
    "new files": "os.makedirs('run/1'); torch.save(1, 'run/1/a'); open('results/b', 'x');"
    "os.rename('run', 'done'); os.symlink('done', 'best')",
    "its own files": "os.mkdir('a'); Path('a/b').touch(); shutil.rmtree('a');"
    "Path('c').touch(); os.remove('c')",
}
IS_STOPPED = {
    "os.remove('results/model.pt')": "delete",
    "shutil.rmtree('results')": "delete",
    "os.rename('results', 'old')": "move",
    "os.replace('results/log.txt', 'results/model.pt')": "move",
    "os.truncate('results/model.pt', 0)": "cut",
    "os.open('results/model.pt', os.O_WRONLY | os.O_TRUNC)": "write to",
}


def fill(folder):
    (folder / "results").mkdir()
    for name, text in THEIRS.items():
        (folder / name).write_text(text)
    (folder / "latest").symlink_to("results/model.pt")


@pytest.fixture(scope="module")
def verdicts(comparisons):
    code = GOES_ON | {line: line for line in IS_STOPPED}
    cases = {name: ["--nproc", 2, "--steps", 4, SCRIPT, line] for name, line in code.items()}
    return comparisons(cases, fill=fill)


@pytest.mark.parametrize("case", GOES_ON | IS_STOPPED)
def test_nothing_is_changed_and_nothing_is_left(verdicts, case):
    folder = verdicts[case].folder
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    assert names == {*THEIRS, "results", "latest"}
    assert {name: (folder / name).read_text() for name in THEIRS} == THEIRS


@pytest.mark.parametrize("case", GOES_ON)
def test_a_script_that_writes_goes_on(verdicts, case):
    assert verdicts[case].status == 0 and "For 4 steps" in verdicts[case].text, verdicts[case]


@pytest.mark.parametrize("case", IS_STOPPED)
def test_a_script_that_would_destroy_something_is_stopped(verdicts, case):
    text = verdicts[case].text
    assert "For 2 steps" in text and f"it was about to {IS_STOPPED[case]} /" in text, text
