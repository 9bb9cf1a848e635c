"""How the CIFAR-10 benchmarks find their data and run the trainer."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from everyrank.cifar import Dataset
from everyrank.cifar.data import find_cifar10


def cifar10() -> Dataset | None:
    data = find_cifar10(True)
    if data is None:
        print(
            "Not measured: there is no copy of CIFAR-10. Set EVERYRANK_CIFAR10 to an archive or a "
            "folder, or fetch one: python -m everyrank.cifar --download --max-steps 1"
        )
    return data


def run_trainer(*flags: str) -> dict[str, Any]:
    """Run the command as a user would, and return its report."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [
            sys.executable,
            "-m",
            "everyrank.cifar",
            "--nproc=2",
            f"--report={report}",
            *flags,
        ]
        env = os.environ | {"EVERYRANK_DEVICE": "cpu"}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env)
        return json.loads(report.read_text())
