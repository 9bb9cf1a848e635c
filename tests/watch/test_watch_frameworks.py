"""`everyrank watch` on programs whose collectives a library makes."""

import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks ranks"),
    pytest.mark.parametrize("library", ["accelerate", "trainer", "lightning", "deepspeed"]),
]


@pytest.fixture(scope="module")
def jobs(watched_jobs):
    return watched_jobs(Path(__file__).parent / "programs/framework_jobs.py")


def test_a_sound_program_trains(jobs, library):
    job = jobs[f"sound_{library}"]
    assert job.codes == [0, 0] and job.text.count("trained") == 2, job.text
    assert job.text.count("Verdict:") == 1 and "Likely cause" not in job.text


def test_a_call_on_rank_0_alone_gets_the_users_line_and_condition(jobs, library):
    job = jobs[f"faulty_{library}"]
    assert job.codes == [1, 1] and job.text.count("Likely cause") == 1, job.text
    assert f"# {library}" in job.text
    assert "or not faulty` (framework_jobs.py" in job.text and "only rank 0 reached it" in job.text
