"""What a cell on living ranks costs, beside ipyparallel's %%px, in one IPython and on loopback."""

import contextlib
import io
import os
import tempfile
import time

import ipyparallel
from _report import machine, spread
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

ROUNDS, CELLS = 5, 40


def milliseconds(shell: InteractiveShell, cell: str) -> float:
    time.sleep(0.05)  # A reader pauses between cells, and a poller may doze off meanwhile.
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_cell(cell).raise_error()
    return 1000 * (time.perf_counter() - began)


def main(folder: str) -> None:
    os.environ.update(IPYTHONDIR=folder, EVERYRANK_DEVICE="cpu")
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_line_magic("load_ext", "everyrank")
    print(f"{machine()}, ipyparallel {ipyparallel.__version__}")
    for size in (2, 4):
        with ipyparallel.Cluster(n=size, controller_ip="127.0.0.1", log_level=40) as client:
            client[:].activate()
            first = {"%%ranks": f"%%ranks {size}", "%%px": "%%px --block"}
            times: dict[str, list[float]] = {name: [] for name in first}
            for line in first.values():
                milliseconds(shell, f"{line}\nx = 0")
            for _ in range(ROUNDS):
                for name, line in first.items():
                    times[name] += [milliseconds(shell, f"{line}\nx += 1; x") for _ in range(CELLS)]
            shell.run_cell("%%ranks --out x\npass").raise_error()
            assert shell.user_ns["x"] == client[:]["x"] == [ROUNDS * CELLS] * size
        shell.run_line_magic("ranks", "stop")
        for name, samples in times.items():
            print(f"{size} ranks, {name:8} {spread(samples, 1)} ms a cell")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
