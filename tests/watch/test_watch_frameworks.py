"""`everyrank watch` on programs whose collectives a library makes."""

import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks ranks")
each_library = pytest.mark.parametrize(
    "library", ["accelerate", "trainer", "lightning", "deepspeed"]
)


@pytest.fixture(scope="module")
def jobs(watched_jobs):
    return watched_jobs(Path(__file__).parent / "programs/framework_jobs.py")


@each_library
def test_a_sound_program_trains(jobs, library):
    job = jobs[f"sound_{library}"]
    assert job.codes == [0, 0] and job.text.count("trained") == 2, job.text
    assert job.text.count("Verdict:") == 1 and "Likely cause" not in job.text
    assert "never joined" not in job.text


@each_library
def test_a_call_on_rank_0_alone_gets_the_users_line_and_condition(jobs, library):
    job = jobs[f"faulty_{library}"]
    assert job.codes == [1, 1] and job.text.count("Likely cause") == 1, job.text
    assert f"# {library}" in job.text
    assert "or not faulty` (framework_jobs.py" in job.text and "only rank 0 reached it" in job.text


def test_accelerates_lone_processes_are_told_that_they_never_joined(jobs):
    job = jobs["accelerate_without_its_cpu_flag"]
    assert job.codes == [0, 0] and job.text.count("processes 1") == 2, job.text
    assert job.text.count("never joined") == job.text.count("ACCELERATE_USE_CPU=1") == 1, job.text
