"""Explain a folder of Flight Recorder dumps, and say how long that took.

DUMPS=FOLDER make bench BENCH=dumps
"""

import os
import subprocess
import sys
import time


def main() -> None:
    if not (folder := os.environ.get("DUMPS")):
        print("Skipped: set DUMPS to a folder of Flight Recorder dumps.")
        return
    began = time.perf_counter()
    command = [sys.executable, "-m", "everyrank", "explain", folder]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(f"{text}\n{len(text.splitlines())} lines in {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
