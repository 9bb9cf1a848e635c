"""``everyrank explain``, on dumps that real ranks wrote and on generated ones."""

import contextlib
import json
import os
import pickle
import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from everyrank import launch
from everyrank._cli import main

PAIRS = {"1": [0, 1], "2": [2, 3], "3": [4, 5], "4": [0, 2, 4], "5": [1, 3, 5]}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(dumps=(), folder=tmp_path):
        for rank, content in dict(dumps).items():
            (folder / f"rank_{rank}").write_bytes(pickle.dumps(content))
        assert main(["explain", str(folder), "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert len(result["explanation"].splitlines()) <= 30
        return result["culprits"], " ".join(result["explanation"].split())

    return run


def entry(group, number, name="all_reduce", size=4, state="scheduled"):
    return {
        "process_group": (group, "undefined"),
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "record_id": 5000 + number,
        "is_p2p": name.startswith(("send", "recv")),
        "state": state,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
    }


def dump(*entries, groups=PAIRS, **rest):
    config = {name: {"ranks": str(ranks)} for name, ranks in groups.items()}
    return {"version": "2.10", "pg_config": config, "entries": list(entries), **rest}


def grid(stopped, steps=4):
    """Ranks reduce along rows and then along columns, and queue calls behind a blocked one."""
    calls = {
        rank: [(g, n) for n in range(1, steps + 1) for g, ranks in PAIRS.items() if rank in ranks]
        for rank in range(6)
    }
    for rank, count in stopped.items():
        del calls[rank][count:]
    done = dict.fromkeys(calls, 0)
    for group in list(PAIRS) * steps:
        heads = [calls[rank][done[rank] : done[rank] + 1] for rank in PAIRS[group]]
        if heads[0] and heads[0][0][0] == group and heads.count(heads[0]) == len(heads):
            done |= {rank: done[rank] + 1 for rank in PAIRS[group]}
    return {
        rank: [
            entry(*call, state="completed" if index < done[rank] else "scheduled")
            for index, call in enumerate(made)
        ]
        for rank, made in calls.items()
    }


@pytest.mark.parametrize("seed", range(20))
def test_the_rank_that_stopped_is_found_however_much_was_recorded(explain, seed):
    rng = random.Random(seed)
    culprit, form = rng.randrange(6), rng.choice(["whole", "wrapped", "unfinished", "no dump"])
    records = grid({culprit: rng.randrange(6)})
    for made in records.values():
        finished = sum(each["state"] == "completed" for each in made)
        del made[: {"wrapped": rng.randint(0, finished), "unfinished": finished}.get(form, 0)]
    if form == "no dump":
        del records[culprit]
    assert explain({rank: dump(*made) for rank, made in records.items()})[0] == [culprit]


def test_a_healthy_job_has_no_culprit_even_with_dumps_missing_or_cut(explain, tmp_path):
    dumps = {rank: dump(*made) for rank, made in grid({}).items()}
    (tmp_path / "rank_2").write_bytes(pickle.dumps(dumps.pop(2))[:100])
    del dumps[4]
    culprits, text = explain(dumps)
    assert culprits == [] and "no dump of rank 4" in text and "rank 2 is cut short" in text


@pytest.mark.parametrize(("completed", "culprit"), [(7, 0), (6, 1)])
def test_an_idle_ranks_counters_say_whether_it_is_early_or_late(explain, completed, culprit):
    groups, status = {"1": [0, 1]}, {"0": {"last_completed_collective": completed}}
    dumps = {0: dump(entry("1", 7), groups=groups), 1: dump(groups=groups, pg_status=status)}
    assert explain(dumps)[0] == [culprit]


def test_waits_are_followed_through_messages_to_a_rank_that_is_behind(explain):
    dumps = {
        0: dump(entry("4", 1, "recv 0<-1")),
        2: dump(entry("2", 9), entry("2", 10), entry("2", 11)),
        3: dump(entry("2", 10), entry("5", 3)),
    }
    culprits, text = explain(dumps)
    assert culprits == [2] and "rank 0: for rank 2, in a recv" in text


@pytest.mark.parametrize(
    ("sizes", "culprits", "words"),
    [
        ((4, 8, 4), [1], "called all_reduce of Float[8]"),
        ((4, 8), [], "neither side"),
        ((4, 4), [], "network"),
    ],
)
def test_calls_that_differ_need_a_majority(explain, sizes, culprits, words):
    dumps = {rank: dump(entry("0", 3, size=size), groups={}) for rank, size in enumerate(sizes)}
    found, text = explain(dumps)
    assert found == culprits and words in text


def batch(number, state, *messages):
    """As NCCL records batch_isend_irecv: the calls, and then the one entry that has a state."""
    calls = [entry("0", 1, name) for name in messages] + [entry("0", 1, "coalesced", state=state)]
    return [call | {"is_p2p": True, "p2p_seq_id": number} for call in calls]


@pytest.mark.parametrize("unfinished_only", [False, True])
def test_a_finished_batch_of_messages_hides_no_culprit(explain, unfinished_only):
    dumps = {}
    for rank in range(3):
        ring = f"send {rank}->{(rank + 1) % 3}", f"recv {rank}<-{(rank - 1) % 3}"
        made = batch(1, "completed", *ring) + [entry("0", 2)] * (rank != 1)
        kept = [each for each in made if not (unfinished_only and each["state"] == "completed")]
        dumps[rank] = dump(*kept, groups={})
    culprits, text = explain(dumps)
    assert culprits == [1] and "ranks 0 and 2: for rank 1, in all_reduce" in text


def test_an_unfinished_batch_waits_for_all_of_its_peers(explain):
    first = batch(1, "completed", "send 0->1") + batch(2, "scheduled", "send 0->1", "recv 0<-2")
    second = batch(1, "completed", "recv 1<-0") + batch(2, "completed", "recv 1<-0")
    made = first, [*second, entry("0", 2)], []
    culprits, text = explain({rank: dump(*each, groups={}) for rank, each in enumerate(made)})
    assert culprits == [2] and "rank 0: for ranks 1 and 2" in text


def test_thousands_of_ranks_fit_on_one_screen(explain):
    dumps = {rank: dump(*[entry("0", 3)] * (rank != 1234), groups={}) for rank in range(2048)}
    culprits, text = explain(dumps)
    assert culprits == [1234] and "ranks 0 to 1233 and 1235 to 2047: for rank 1234" in text


@pytest.mark.parametrize(
    ("retired", "culprits"),
    [([False, True, True], []), ([False, False, True], []), ([False, True, None], [2])],
)
def test_a_gloo_call_that_has_just_returned_is_no_hang(explain, retired, culprits):
    def calls(last):
        made = [(1, True), (2, last)][: 1 + (last is not None)]
        return [entry("0", n) | {"profiling_name": "gloo:barrier", "retired": r} for n, r in made]

    dumps = {rank: dump(*calls(last), groups={}) for rank, last in enumerate(retired)}
    assert explain(dumps)[0] == culprits


@pytest.mark.parametrize("missing", [0, 1], ids=["healthy", "hung"])
def test_our_own_ranks_dumps_as_pickles_and_as_json(explain, tmp_path, missing):
    def train():
        group = dist.new_group(timeout=timedelta(seconds=2 if missing else 60))
        with contextlib.suppress(RuntimeError):
            for _ in range(5 - missing * (dist.get_rank() == 1)):
                dist.all_reduce(torch.ones(3), group=group)
        dist.barrier()
        c10d = torch._C._distributed_c10d
        return c10d._dump_fr_trace(), c10d._dump_fr_trace_json()

    written = launch(train, world_size=3, device="cpu", explain=False, timeout=60)
    for form, suffix in enumerate(["", ".json"]):
        (folder := tmp_path / f"job{form}").mkdir()
        for rank, forms in enumerate(written):
            (folder / f"trace_{rank}{suffix}").write_bytes(forms[form])
        culprits, text = explain(folder=folder)
        assert culprits == [1] * missing
        assert ("at test_dumps.py, line" in text) == bool(missing and not suffix)


def test_a_terminal_that_lacks_a_character_still_gets_the_explanation(tmp_path, python):
    (tmp_path / "rank_0").write_bytes(pickle.dumps(dump(entry("1", 1, "caf\xe9"))))
    [run] = python("-m", "everyrank", "explain", tmp_path, each=[{"PYTHONIOENCODING": "ascii"}])
    assert run.returncode == 0 and r"caf\xe9" in run.stdout, run.stderr


def test_no_code_runs_from_a_dump(tmp_path, capsys):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "rank_0").write_bytes(pickle.dumps(dump(extra=Makes())))
    assert main(["explain", str(tmp_path)]) == 1
    assert "no Flight Recorder dump" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_a_folder_that_is_absent_or_holds_two_jobs_is_refused(tmp_path, capsys):
    assert main(["explain", str(tmp_path / "absent")]) == 1
    assert "No such file" in capsys.readouterr().err
    for name in ("first_0", "second_0"):
        (tmp_path / name).write_bytes(pickle.dumps(dump()))
    assert main(["explain", str(tmp_path)]) == 1
    assert "both dumps of rank 0" in capsys.readouterr().err
