"""``launch`` and ``init_distributed`` in a job that another launcher started."""

import json
import socket
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "programs" / "in_a_job.py"


def under_torchrun(python, folder):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", "--nproc-per-node=3", *meeting, PROGRAM, folder)


def under_srun(python, folder):
    """Slurm's variables alone: rank 0 holds the store, and nobody kills a failed rank's peers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    step = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_ID": "0", "MASTER_PORT": str(port)}
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "012"]
    return python(PROGRAM, folder, each=tasks)


@pytest.fixture(
    scope="module",
    params=[under_torchrun, pytest.param(under_srun, marks=pytest.mark.slow)],
    ids=["torchrun", "srun"],
)
def job(request, python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    runs = request.param(python, folder)
    files = sorted(folder.glob("*.json"))
    assert len(files) == 3, "\n".join(run.stderr for run in runs)
    return request.param, runs, [json.loads(file.read_text()) for file in files]


@pytest.fixture
def agreed(job):
    """What a case gave, which must be the same on every rank."""

    def get(name):
        first, *others = (seen[name] for seen in job[2])
        assert others == [first, first]
        return first

    return get


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("results", [[0, 6, "cpu"], [1, 6, "cpu"], [2, 6, "cpu"]]),
        ("starts_nothing", True),
        ("fewer_ranks", [[[3, "2"], [3, "2"]], [1], "3"]),
        ("group_made_again", [[3, 3], [6, 6, 6]]),
        ("copies", [[3, 3, 3], 2, []]),
        ("same_arguments", ["from rank 0"] * 3),
        ("classes", True),
        ("own_bit_generator", True),
        ("default_group_of_lazy_imports", [None]),
        ("unexplained", [None, None]),
        ("keeps_the_exception_hook", True),
        ("after_failures", [6, 6, 6]),
        ("own_group_again", 6),
    ],
)
def test_every_process_gets(agreed, name, expected):
    assert agreed(name) == expected


def test_ranks_draw_different_numbers_and_the_callers_state_is_kept(agreed):
    seen = agreed("random_state")
    assert seen["kept"]
    assert [len(set(draws)) for draws in zip(*seen["ranks"], strict=True)] == [3, 3, 3]


@pytest.mark.parametrize(
    ("name", "kind", "rank", "text"),
    [
        ("failure_while_peer_waits", "RankError", 1, 'raise KeyError("no such batch")'),
        ("failure_after_cleanup", "RankError", 2, "Rank 2 of 3 raised KeyError: 'the cause'"),
        ("failure_while_peer_waits_in_a_subgroup", "RankError", 0, "no such batch"),
        ("times_out", "TimeoutError", None, "timeout of 1 s"),
        ("mismatch", "DeadlockError", None, "`if dist.get_rank() == 0`"),
        ("mismatch_in_own_group", "DeadlockError", None, "`if dist.get_rank() == 0`"),
        ("deadlock", "DeadlockError", None, "each rank receives first"),
        ("never_matched", "DeadlockError", None, "rank 0: returned without making it"),
        ("exits", "RankError", 1, "called sys.exit(0)"),
        ("unpicklable", "PicklingError", None, "argument 1, a lock"),
        ("own_group_of_another_size", "ValueError", None, "already in a group of 3"),
    ],
)
def test_every_process_raises(agreed, name, kind, rank, text):
    error = agreed(name)
    assert (error["type"], error["rank"]) == (kind, rank)
    assert text in " ".join(error["text"].split())


def test_a_shard_is_refused_by_name(agreed):
    assert "Can't send the result['weight'], a DTensor" in agreed("shards")["text"]


def test_the_explainer_names_the_culprit_and_the_straggler(agreed):
    assert agreed("mismatch")["culprits"] == [0]
    assert "a straggler, rank 1" in agreed("summary")


def test_too_many_ranks_gives_this_launchers_command(job, agreed):
    command = "torchrun --nproc-per-node 4" if job[0] is under_torchrun else "srun --ntasks 4"
    assert f"`{command} {PROGRAM}`" in agreed("too_many_ranks")["text"]


def test_init_distributed_joins_the_job_and_launch_keeps_its_group(job):
    assert [seen["own_group"] for seen in job[2]] == [["cpu", r, 6, [6] * 3, 6] for r in range(3)]


def test_an_uncaught_failure_ends_every_process(job):
    for run in job[1]:
        assert run.returncode == 1
        assert "RankError: Rank 1 of 3 raised ZeroDivisionError" in run.stderr


def test_idle_ranks_are_mentioned_once(job):
    assert "".join(run.stderr for run in job[1]).count("uses 2 of the job's 3 ranks") == 1
