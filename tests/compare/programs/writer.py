"""A sound script that, after its second step, calls the function that it is given."""

import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet
import torch
import torch.distributed as dist


def everything():
    cache = Path(os.environ["XDG_CACHE_HOME"])
    shutil.move(cache / "download.bin", "download.bin")
    assert Path("download.bin").read_text() == "fetched"
    torch.save(1, cache / "model.pt")
    Path("uv.lock").write_text("other pins")
    os.remove("dvc.lock")
    torch.jit.save(torch.jit.script(torch.nn.Identity()), "latest")
    torch.serialization.save(torch.ones(2), Path("results/model.pt").resolve())
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (loss)")  # It would exist, had a run before left it.
    pyarrow.parquet.write_table(pyarrow.table({"loss": [1]}), "scores.parquet")
    assert os.system("rm -rf old_run") == 0 and not Path("old_run").exists()
    os.truncate("notes é.txt", 0)
    append()
    assert Path("results/log.txt").read_text() == "old\nnew\n"
    os.mkdir("step-2")
    shutil.move("results", "step-2/results")


def append():
    with open("results/log.txt", "a") as log:
        log.write("new\n")


def escape():
    Path(os.environ["REAL_FOLDER"], "results/model.pt").write_text("lost")


def replace_from_temporary():
    os.replace(tempfile.mkstemp()[1], "results/model.pt")


dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, batch in enumerate(torch.randn(6, 4, 4), 1):
    model(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()
    if step == 2 and dist.get_rank() == 0:
        globals()[sys.argv[1]]()
    dist.barrier()
    if step == 2 and sys.argv[1] == "everything":  # Every rank reads what rank 0 wrote.
        assert torch.load("step-2/results/model.pt").sum() == 2
