"""Measure ``everyrank watch``: its cost, its memory, its delay, and the judging of a large job.

make bench BENCH=watch
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _large_job import hung_job
from _report import machine, spread

from everyrank._guard import saved as folder

EVERYRANK = [sys.executable, "-m", "everyrank"]


def watch(name: str, *options: str) -> str:
    command = [*EVERYRANK, "watch", "--nproc=2", *options, Path(__file__).parent / "_watched.py"]
    done = subprocess.run([*map(str, command), name], capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return done.stdout


def main() -> None:
    print(f"everyrank watch on two ranks. {machine()}")
    for name in ("DDP", "FSDP2"):
        on, off = json.loads(watch(name))
        costs = [100 * (a / b - 1) for a, b in zip(on, off, strict=True)]
        low, median, high = statistics.quantiles(costs)
        print(
            f"{name:6} {1000 * statistics.median(off):4.0f} ms a step, {median:+5.1f}% "
            f"(quartiles {low:+.1f} and {high:+.1f}, n={len(costs)})"
        )
    each, share = json.loads(watch("processor"))
    print(f"Processor time: {1e6 * each:.0f} us a collective, and {share:.2%} in its own threads")
    with tempfile.TemporaryDirectory() as out:
        sizes = ", ".join(f"{n / 1e6:.0f}" for n in json.loads(watch("memory", "--out", out)))
        print(f"MB of a rank after each 20,000 operations, with --out and ever new tags: {sizes}")
    for name in ("mismatch", "deadlock"):
        delays = [-float(watch(name)) + time.time() for _ in range(3)]
        print(f"Seconds from a {name} to the job's end: {spread(delays, 1)}")
    with tempfile.TemporaryDirectory() as out:
        folder.write(out, 1, hung_job(4096, culprit=1234), [])
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            text = subprocess.check_output([*EVERYRANK, "explain", out], text=True)
            seconds.append(time.perf_counter() - began)
    print(
        f"Seconds for `everyrank explain` on 4,096 ranks' records: {spread(seconds, 1)}\n\n{text}"
    )


if __name__ == "__main__":
    main()
