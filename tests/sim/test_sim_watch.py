"""Where the backend only queues, the watcher tells issued from finished."""

import functools
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def jobs(watched_jobs, on_sim):
    python = functools.partial(on_sim, SIM_DEVICES="4")
    return watched_jobs(Path(__file__).parent / "programs/queued_jobs.py", python)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("crossed_groups", ["queued on the device", "is suspected", "now at", "different orders"]),
        ("other_reduction", ["different reduce operations", "total 2.0"]),
        ("split_on_one_rank", ["call 1 of split_group", "only some ranks split a group"]),
    ],
)
def test_a_fault_is_told_once_and_the_ending_is_left_to_the_backend(jobs, name, said):
    job = jobs[name]
    assert job.codes == ([0, 0] if name == "other_reduction" else [None, None]), job.text
    assert job.text.count("Likely cause") == job.text.count("the job is not ended") == 1, job.text
    assert [phrase for phrase in (*said, "# here") if phrase not in job.text] == [], job.text


def test_a_rank_that_blocks_later_is_shown_at_the_call_that_it_waits_for(jobs):
    text = jobs["slow_peer"].text
    assert "queued on the device: queued_jobs.py" in text and "# here now at" in text, text
    assert "rank 0 waits for rank 1" in text


def test_a_finished_call_is_waited_for_by_nobody(jobs):
    text = jobs["finished_long_ago"].text
    assert "Ranks 0 and 1 are running" in text and "queued on" not in text, text


@pytest.mark.parametrize(
    "name", ["slow_peer", "finished_long_ago", "host_is_free_behind_its_device", "hybrid_sharding"]
)
def test_a_sound_job_finishes(jobs, name):
    job = jobs[name]
    assert set(job.codes) == {0} and job.text.count("total 2.0") == len(job.codes), job.text
    assert "Likely cause" not in job.text and "no longer watched" not in job.text
