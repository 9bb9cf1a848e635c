"""Run the lessons and a short training on this machine, and report where each passed."""

import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from everyrank._base.lessons import ROOT
from everyrank._tools.doctor import machine, software, variables
from everyrank._tools.doctor.course import pool, results
from everyrank._tools.doctor.course.results import Result
from everyrank._tools.doctor.course.tasks import choose, longest_first
from everyrank._tools.doctor.report import Report, count


def examine_course(
    names: Sequence[str], limit: float, jobs: int | None, file: Path | None, root: Path = ROOT
) -> int:
    """Run the tasks of these names, or all if there are none, and return the exit code."""
    tasks = choose(names, root)
    report = Report()
    software.describe(report)
    variables.check_own(report)
    machine.check(report)
    if not software.check_torch(report):
        return report.show()
    # This imports torch, which may be the very thing that is broken.
    from everyrank._tools.doctor.course import hardware

    described = hardware.describe(report)
    if report.show():
        print("No lesson was run.")
        return 1
    jobs = min(jobs or hardware.room(), len(tasks))
    print(f"\nRunning {count(len(tasks), 'check')}, {jobs} at a time.\n", flush=True)

    began, width = time.monotonic(), max(len(task.name) for task in tasks)
    found = {task.name: Result(task.name, "unfinished") for task in tasks}

    def save() -> str | None:
        content = {
            **described,
            "jobs": jobs,
            "limit_seconds": limit,
            "seconds": round(time.monotonic() - began, 1),
            "results": [asdict(result) for result in found.values()],
        }
        return results.save(file, content) if file else None

    def ended(result: Result) -> None:
        found[result.name] = result
        save()  # A machine that dies in the next lesson still leaves this much.
        print(results.line(result, width), flush=True)

    threads = max(1, hardware.cores() // (2 * jobs))  # Most launches have two ranks.
    pool.run(longest_first(tasks), jobs, threads, limit, ended)
    unsaved = save()
    text = results.summary(list(found.values()), time.monotonic() - began)
    encoding = sys.stdout.encoding or "utf-8"  # It may lack a character that a lesson printed.
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if file:
        print(f"The report couldn't be saved as {file}: {unsaved}." if unsaved else f"Saved {file}")
    statuses = {result.status for result in found.values()}
    return 130 if "unfinished" in statuses else int("failed" in statuses or bool(unsaved))
