"""What `everyrank watch` does for, and never to, the programs of programs/plain_jobs.py."""

import json
import sys
from pathlib import Path

import pytest

from everyrank._cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks ranks, and uses /dev/full")

ACCUSATIONS = ("Likely cause", "don't match", "no longer make progress")


@pytest.fixture(scope="module")
def jobs(watched_jobs):
    return watched_jobs(Path(__file__).parent / "programs/plain_jobs.py")


def explained(job, capsys):
    assert main(["explain", str(job.out), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert " ".join(found["explanation"].split()) in job.text  # The same words, afterwards.
    return found


@pytest.mark.parametrize(
    ("name", "codes", "culprits", "cause"),
    [
        ("metric_on_rank_0", [1, 1, 1], [0], "depends on `if rank == 0`"),
        ("both_receive", [1, 1], [], "each rank receives first"),
        ("unused_parameter", [1, 1], [1], "no gradient to two.weight, two.bias"),
        ("groups_in_turn", [1, 1], [], "collective 1 on the default group"),
        ("rank_0_has_gone_and_gloo_says_nothing", [0, 1], [1], "A rank has left"),
    ],
)
def test_a_certain_fault_is_told_once_and_ends_the_job(jobs, capsys, name, codes, culprits, cause):
    job = jobs[name]
    assert job.codes == codes and job.text.count("Likely cause") == 1, job.text
    assert cause in job.text and "# here" in job.text and "Traceback" not in job.text
    assert explained(job, capsys)["culprits"] == culprits


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("expects_a_timeout", ["timeout of its own, of 8 s", "Timed out waiting 8000ms"]),
        ("other_reduction", ["different reduce operations", "so the job goes on"]),
        ("transposed_on_one_rank", ["in the order [1, 0]", "the layouts differ"]),
        (
            "other_experts_in_one_unit",
            ["no gradient for 1.weight", "different parameters have gradients on different ranks"],
        ),
    ],
)
def test_a_job_that_pytorch_lets_finish_is_told_of_its_fault_and_finishes(jobs, name, said):
    job = jobs[name]
    assert job.codes == [0, 0] and job.text.count("total 2.0") == 2, job.text
    assert job.text.count("Likely cause") == job.text.count("Verdict:") == 1, job.text
    assert [phrase for phrase in said if phrase not in job.text] == [], job.text


@pytest.mark.parametrize(
    ("name", "codes", "saves"),
    [
        ("saves_when_it_fails", [0, 0], 2),
        ("a_save_outlasts_the_others_deadlock", [1, 1, 1], 1),
        ("a_threads_save_outlasts_a_mismatch", [1, 1], 1),
    ],
)
def test_no_save_is_cut_short(jobs, name, codes, saves):
    job = jobs[name]
    assert job.codes == codes and job.text.split().count("saved") == saves, job.text
    assert job.text.count("Likely cause") == 1 and "Traceback" not in job.text, job.text


def test_a_rank_that_gives_no_answer_may_be_saving(jobs):
    job = jobs["rank_0_frozen_and_a_mismatch"]
    assert job.codes == [None] * 3 and job.text.count("Likely cause") == 1, job.text
    assert "Rank 0 gave no answer" in job.text and "rank 0 may be at work" in job.text


def test_all_reduces_that_no_sync_should_have_saved_are_counted(jobs):
    wrong, right = (jobs[f"no_sync_around_{name}"].text for name in ("backward", "both"))
    assert "8 rounds of all-reduce for each optimizer step" in wrong, wrong
    assert "Verdict:" in right and "rounds of all-reduce" not in right, right


def test_ranks_that_have_not_met_say_where_they_wait_and_why(jobs):
    late, nobody = jobs["rank_1_joins_late"].text, jobs["nobody_holds_the_store"].text
    assert "Rank 0 has waited for 1 s at 127.0.0.1:" in late and "for the other ranks" in late
    assert late.count("total 2.0") == 2
    assert nobody.count("where no store answers. Under torchrun no rank starts one") == 2, nobody


def test_a_hung_jobs_trace_has_every_rank(jobs):
    trace = json.loads((jobs["metric_on_rank_0"].out / "trace.json").read_text())
    calls = [(e["pid"], e["name"]) for e in trace["traceEvents"] if e["ph"] == "X"]
    assert {(rank, "all_reduce") for rank in range(3)} <= set(calls)


def test_each_group_in_turn_keeps_its_records(jobs):
    names = sorted(path.name for path in jobs["groups_in_turn"].out.iterdir())
    assert names == [f"{kind}{n}.json" for kind in ("records", "trace") for n in ("-2", "-3", "")]


def test_a_flag_leaves_a_deadlocked_job_running(jobs):
    job = jobs["kept_for_a_debugger"]
    assert job.codes == [None, None] and job.text.count("Likely cause") == 1
    assert job.text.count("is left running, on") == 2


@pytest.mark.parametrize(
    ("name", "codes", "culprits", "said"),
    [
        ("rank_0_has_fewer_batches", [0, 1], [], "rank 0 made the call at line"),
        ("rank_1_has_fewer_batches", [1, 0], [], "rank 1 made the call at line"),
        ("rank_1_is_killed", [1, -9, 1], [1], "rank 1 can't be reached"),
        ("rank_1_raises", [1, 1], [1], "Rank 1 raised KeyError: 'no such batch' plain_jobs.py"),
    ],
)
def test_a_rank_that_left_is_named_and_exit_codes_are_kept(
    jobs, capsys, name, codes, culprits, said
):
    job = jobs[name]
    assert job.codes == codes and job.text.count(said) == 1, job.text
    assert "forked_jobs.py, line" not in job.text  # The frames of the process that forked it.
    assert explained(job, capsys)["culprits"] == culprits


def test_a_dead_store_points_to_rank_0(jobs):
    job = jobs["rank_0_is_killed_with_the_store"]
    assert job.codes == [-9, 1] and "Rank 0 or its launcher holds it, and has died" in job.text


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("slow_save", ["Rank 1 is running: plain_jobs.py", "rank 0 waits for rank 1"]),
        ("rank_2_is_frozen_for_a_while", ["Rank 2 gave no answer", "at: rank 2:", "total 3.0"]),
        ("a_thread_sends_late", ["If it stays so, the likely cause is: each rank receives"]),
    ],
)
def test_a_stall_is_reported_and_the_job_goes_on(jobs, name, said):
    job = jobs[name]
    assert set(job.codes) == {0} and "so the job goes on" in job.text, job.text
    assert [phrase for phrase in said if phrase not in job.text] == []
    assert not any(phrase in job.text for phrase in ACCUSATIONS)


@pytest.mark.parametrize(
    ("name", "said", "times"),
    [
        ("store_is_killed", "The job's store doesn't answer", 1),
        ("store_is_frozen", "trained", 2),
        ("disk_is_full", "Can't write the records", 1),
        ("log_is_full", "trained", 2),
        ("the_watcher_has_a_bug", "is no longer watched", 2),
        ("what_gloo_lets_pass", "total 3.0", 3),
        ("what_gloo_lets_pass", "is not contiguous", 3),
        ("what_gloo_lets_pass", "share their storage", 3),
        ("recovers_from_a_failure", "total 2.0", 2),
        ("forked_workers", "sum 12.0", 2),
    ],
)
def test_a_sound_job_comes_to_no_harm(jobs, name, said, times):
    job = jobs[name]
    assert set(job.codes) == {0} and job.text.count(said) == times, job.text
    assert not any(phrase in job.text for phrase in (*ACCUSATIONS, "Traceback"))


def test_a_full_disk_leaves_no_part_of_a_file(jobs):
    assert list(jobs["disk_is_full"].out.iterdir()) == []


def test_no_port_is_opened(jobs):
    watched, plain = (jobs[f"ports_when_{name}"].text for name in ("watched", "not"))
    assert watched.count("ports 1") == plain.count("ports 1") == 2
    assert "everyrank" in watched and "everyrank" not in plain


def test_the_summary_names_the_straggler_and_its_line(jobs, capsys):
    job = jobs["straggler"]
    assert job.text.count("Verdict: a straggler, rank 1") == 1
    assert "augment time.sleep(0.08 * rank) # here" in job.text
    assert explained(job, capsys)["culprits"] == []


def test_ctrl_c_gives_the_summary_and_blames_nobody(jobs):
    text = jobs["interrupted"].text
    assert text.count("Verdict: a straggler, rank 1") == 1 and "failed first" not in text, text
