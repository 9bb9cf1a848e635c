"""What the pages on parallelism and troubleshooting tell a reader to type, and to expect."""

import json
import re
import runpy
import subprocess
import sys
import tomllib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from everyrank import examples, launch
from everyrank._base.lessons import ROOT

PARALLELISM = (ROOT / "docs/parallelism.md").read_text(encoding="utf-8")
CONFIG = re.search(r"(?s)```json\n(.*?)```", PARALLELISM)[1]


def test_the_page_on_parallelism_needs_no_clone():
    rows = re.findall(r"(?m)^\|(.*)\|$", PARALLELISM)
    assert rows and all(cell.strip() for row in rows for cell in row.split("|"))
    assert "`make " not in PARALLELISM and "MODEL" not in PARALLELISM
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extra = " ".join(f'"{each}"' for each in project["optional-dependencies"]["plan"])
    assert f"pip install {extra}\n" in PARALLELISM


def test_its_models_are_those_that_were_measured():
    llamas = runpy.run_path(str(ROOT / "benchmarks/_llamas.py"))["LLAMAS"]
    larger = {name: int(size) for name, size in re.findall(r"`(\w+)`\s(\d+)", PARALLELISM)}
    assert (json.loads(CONFIG), json.loads(CONFIG) | larger) == (llamas["8B"], llamas["70B"])


@pytest.mark.slow
def test_its_command_prints_the_first_column(tmp_path):
    (tmp_path / "config.json").write_text(CONFIG)
    output = examples.run(re.search(r"(?m)^everyrank plan .*", PARALLELISM)[0], tmp_path)
    column = re.findall(r"(?m)^\|[^|]+\| \**([\d.]+)\** \|", PARALLELISM)
    assert len(column) == 6 and set(column) <= set(re.findall(r"(?:yes|no) +([\d.]+)", output))


def entry_for(error):
    """Return the heading of the one entry that has a message of this error."""
    page, found = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8"), []
    for heading, body in re.findall(r"(?ms)^### (.*?)\n(.*?)(?=^#|\Z)", page):
        messages = [heading.replace("`", ""), *re.findall(r"\*\*`(.*?)`\*\*", body)]
        if any(all(part.strip() in error for part in each.split("…")) for each in messages):
            found.append(heading)
    [heading] = found
    return heading


def error_of(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


@pytest.mark.parametrize("kept", [0, 0.5], ids=["empty", "half"])
def test_a_checkpoint_that_is_still_being_written_has_an_entry(tmp_path, kept):
    torch.save(torch.ones(100_000), path := tmp_path / "model.pt")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert entry_for(error_of(lambda: torch.load(path))) == "PytorchStreamReader failed"


def test_shuffling_twice_has_an_entry():
    sampler = DistributedSampler(range(4), num_replicas=2, rank=0)
    error = error_of(lambda: DataLoader(range(4), sampler=sampler, shuffle=True))
    assert "shuffle" in entry_for(error)


def test_device_ids_on_the_cpu_has_an_entry():
    def wrap():
        with pytest.raises(ValueError) as caught:
            DistributedDataParallel(torch.nn.Linear(1, 1), device_ids=[0])
        return str(caught.value)

    assert "device_ids" in entry_for(launch(wrap, world_size=1)[0])


@pytest.mark.skipif(torch.accelerator.is_available(), reason="here rank 0 is a device")
def test_moving_to_a_rank_on_the_cpu_has_an_entry():
    assert "CUDA" in entry_for(error_of(lambda: torch.ones(1).to(0)))


def test_spawning_a_function_that_no_file_holds_has_an_entry():
    code = "import torch\ndef train(rank): pass\ntorch.multiprocessing.spawn(train)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    in_the_rank, in_the_caller = re.findall(r"(?m)^[\w.]+(?:Error|Exception): .*", done.stderr)
    assert entry_for(in_the_rank) == entry_for(in_the_caller)
    assert entry_for(in_the_rank).startswith("Can't get attribute")
