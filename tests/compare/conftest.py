import json
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def comparisons(python, tmp_path_factory):
    """Run `everyrank compare` on each list of words, in a folder that `fill` has prepared."""

    def run(cases, *imports, fill=lambda folder: None):
        root = tmp_path_factory.mktemp("compare")
        folders = {name: root / str(number) / "work" for number, name in enumerate(cases)}
        for folder in folders.values():
            folder.mkdir(parents=True)
            fill(folder)
        listed = {str(folders[name]): list(map(str, words)) for name, words in cases.items()}
        (root / "cases.json").write_text(json.dumps(listed))
        driver = Path(__file__).parent / "programs/forked_comparisons.py"
        [done] = python(driver, root / "cases.json", *imports, timeout=900)
        assert done.returncode == 0, done.stderr
        results = {n: (f.with_name("verdict.json")).read_text() for n, f in folders.items()}
        return {n: SimpleNamespace(**json.loads(r), folder=folders[n]) for n, r in results.items()}

    return run
