"""`everyrank watch` as a command: the script runs as it would without it."""

import json
import os
import sys

import pytest

from everyrank._cli import main

WATCH = ("-m", "everyrank", "watch")
ABOUT_ITSELF = """
import atexit, json, pickle, sys
class Own: pass
atexit.register(lambda: print("at exit", pickle.loads(pickle.dumps(Own())).__class__ is Own))
ours = [name for name in sys.modules if name.partition(".")[0] in ("torch", "everyrank", "msgspec")]
spec = __spec__ and __spec__.name
print(json.dumps([sys.argv, sys.path, __name__, __file__, spec, ours, sys.flags.optimize]))
exec(sys.argv[1])
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own é").mkdir()
    for name in ("own é/script.py", "module.py"):
        (tmp_path / name).write_text(ABOUT_ITSELF)
    return tmp_path


@pytest.mark.parametrize("ending", ["pass", "sys.exit(7)", "1 / 0", "raise KeyboardInterrupt"])
@pytest.mark.parametrize("program", [["own é/script.py"], ["-m", "module"]])
def test_the_script_cannot_tell(python, folder, program, ending):
    words = [*program, ending, "--out", "-m", "--", "--help", "a b"]
    (plain,), (watched,) = python("-O", *words), python("-O", *WATCH, *words)
    assert "at exit True" in plain.stdout
    assert (watched.returncode, watched.stdout, watched.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_the_users_own_sitecustomize_still_runs(python, folder, child_environment):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("mark = 'mine'")
    path = os.pathsep.join([str(folder / "site"), child_environment["PYTHONPATH"]])
    code = "print(sys.modules['sitecustomize'].mark)"
    (done,) = python(*WATCH, "module.py", code, each=[{"PYTHONPATH": path}])
    assert "\nmine\n" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["missing.py"], "there is no script missing.py"),
        (["python", "module.py"], "Leave out `python`"),
        (["--nproc", "0", "module.py"], "at least 1"),
        (["--nproc", "5000", "module.py"], "past the limit"),
        (["--stall", "nan", "module.py"], "positive number of seconds"),
        (["--out", "module.py", "module.py"], "can't write in module.py"),
        (["--out", "x" * 300, "module.py"], "Name another folder"),
        (["--out", ".", "module.py"], "trace.json is not from an earlier watch"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(folder, capsys, words, advice):
    (folder / "trace.json").write_text("the user's own")
    with pytest.raises(SystemExit, match="2"):
        main(["watch", *words])
    assert advice in capsys.readouterr().err


def test_nproc_under_a_launcher_is_refused(folder, capsys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    with pytest.raises(SystemExit, match="2"):
        main(["watch", "--nproc=2", "module.py"])
    assert "Leave --nproc out" in capsys.readouterr().err


SPAWNS = """
import os
os.environ["OMP_NUM_THREADS"] = "1"  # Read when torch is imported.
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

class Numbers(Dataset):
    def __len__(self): return 3
    def __getitem__(self, index): return index

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    batches = DataLoader(Numbers(), num_workers=1 - rank, multiprocessing_context=None if rank else "spawn")
    print("got", sum(map(int, batches)), torch.get_num_threads())
    dist.all_reduce(torch.ones(1 + rank))
"""  # noqa: E501


def test_nproc_starts_ranks_whose_workers_spawn(python, folder):
    (folder / "train.py").write_text(SPAWNS)
    (done,) = python(*WATCH, "--nproc=2", "--out=run", "train.py", each=[{"OMP_NUM_THREADS": "2"}])
    assert done.returncode == 1 and done.stdout.count("got 3 1") == 2, done.stderr
    assert done.stderr.count("the shapes differ") == 1 and "Traceback" not in done.stderr
    assert json.loads((folder / "run/records.json").read_text())["format_version"] == 1


# PyTorch for Windows refuses to make a store with libuv, be it a server or a client.
WITHOUT_LIBUV = """
import os
import torch.distributed as dist

os.environ["USE_LIBUV"] = "0"
original = dist.TCPStore.__init__

def init(*args, use_libuv=True, **options):
    assert not use_libuv, "PyTorch was built without libuv support"
    original(*args, use_libuv=False, **options)

dist.TCPStore.__init__ = init
"""
SAVES_AT_CTRL_C = """
import os, signal, time
os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")  # As written for mp.spawn.
import without_libuv, torch, torch.distributed as dist

dist.init_process_group("gloo")
try:
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(0.5)  # Rank 1 goes into a call, where no signal wakes it.
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)
    dist.barrier()
except KeyboardInterrupt:
    if dist.get_rank() == 0:
        time.sleep(1)
        print("saved")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="signals")
def test_nproc_needs_no_libuv_nor_its_own_port_and_ctrl_c_gives_the_summary(python, folder):
    (folder / "without_libuv.py").write_text(WITHOUT_LIBUV)
    (folder / "train.py").write_text(SAVES_AT_CTRL_C)
    main = "import without_libuv, sys, everyrank._cli as cli; sys.exit(cli.main())"
    (done,) = python("-c", main, "watch", "--nproc=2", "train.py")
    said = " ".join(done.stderr.split())
    assert done.stdout == "saved\n" and said.count("Verdict:") == 1, done.stderr
    assert said.count("meet at port 12355, where nobody listens") == 1
    assert "Likely cause" not in said and "Killing" not in said


NEVER_JOINS = """
import os, sys, torch

if os.environ["STEPS"]:
    sys.modules["accelerate"] = None
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    optimizer.step(), optimizer.step()
    print("trained", file=sys.stderr)
"""


def test_processes_that_never_join_are_told_so_at_their_first_step_or_their_end(python, folder):
    (folder / "train.py").write_text(NEVER_JOINS)
    place = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    runs = python(*WATCH, "train.py", each=[place | {"STEPS": steps} for steps in ("yes", "")])
    trains, ends = (" ".join(done.stderr.split()) for done in runs)
    assert [done.returncode for done in runs] == [0, 0]
    assert trains.count("never joined") == ends.count("never joined: rank 0 has ended") == 1
    assert trains.index("ACCELERATE_USE_CPU=1") < trains.index("trained")
    assert "Call torch.distributed.init_process_group()" in ends
