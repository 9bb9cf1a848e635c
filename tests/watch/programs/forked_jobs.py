"""Run many watched jobs for one import of torch. Start this under `everyrank watch`.

    forked_jobs.py JOBS_FILE FOLDER

Each function of that file with a ``@job`` is a rank's program. FOLDER/NAME gets each rank's output,
and the exit codes.
"""

import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")
JOBS = []
here = None


@dataclass
class Job:
    program: object
    size: int = 2
    store: str = "launcher"
    """Or "rank 0", as under srun, or "file"."""
    stall: float = 30
    keep_running: bool = False
    watched: bool = True
    until: str = ""
    """End the ranks once they have all said this."""
    waits_for: tuple = ()
    """The ranks whose end is the job's end, if not all."""

    def start(self, root):
        self.folder = root / self.program.__name__
        self.folder.mkdir()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.deadline = self.listener.getsockname()[1], time.monotonic() + 150
        self.server = FORK.Process(target=self._serve)
        self.server.start()
        self.ranks = [FORK.Process(target=self._rank, args=(r,)) for r in range(self.size)]
        for process in self.ranks:
            process.start()
        self.listener.close()

    def _master(self):
        fd = self.listener.detach()
        return dist.TCPStore("127.0.0.1", self.port, None, True, wait_for_workers=False,
                             master_listen_fd=fd)  # fmt: skip

    def _serve(self):
        if self.store == "launcher":
            self.kept = self._master()
            time.sleep(600)

    def _rank(self, rank):
        global here
        here = self
        self.rank = rank
        output = os.open(self.folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1), os.dup2(output, 2)
        sys.stdout.reconfigure(line_buffering=True)
        os.chdir(self.folder)
        torch.set_num_threads(1)
        settings = {"out": str(self.folder / "out"), "stall": self.stall}
        settings["keep_running"] = self.keep_running
        os.environ["EVERYRANK_WATCH"] = json.dumps(settings) if self.watched else ""
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
        os.environ.update(WORLD_SIZE=str(self.size), LOCAL_WORLD_SIZE=str(self.size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(self.port))
        if self.store == "launcher":
            os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RUN_ID="test")
        if self.store != "rank 0" or rank:
            self.listener.close()
        try:
            self.program(rank)
        except Exception as error:  # As in a script of its own. Multiprocessing ignores the hook.
            sys.last_value = error
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(1)

    def join(self, backend="gloo", **options):
        if self.store == "file":
            options["init_method"] = (self.folder / "store").as_uri()
        elif self.store == "rank 0":
            options["store"] = (
                dist.TCPStore("127.0.0.1", self.port) if self.rank else self._master()
            )
        dist.init_process_group(backend, rank=self.rank, world_size=self.size, **options)

    def is_over(self):
        ranks = self.waits_for or range(self.size)
        files = [self.folder / f"{rank}.txt" for rank in ranks]
        texts = [" ".join(f.read_text().split()) if f.exists() else "" for f in files]
        said = self.until and all(self.until in text for text in texts)
        ended = all(self.ranks[rank].exitcode is not None for rank in ranks)
        return said or ended or time.monotonic() > self.deadline

    def finish(self):
        time.sleep(2 * bool(self.until))  # Would they have ended by themselves?
        codes = [process.exitcode for process in self.ranks]
        (self.folder / "codes.json").write_text(json.dumps(codes))
        for process in (*self.ranks, self.server):
            process.kill()
            process.join()


def job(**options):
    return lambda program: JOBS.append(Job(program, **options)) or program


def join(*args, **options):
    here.join(*args, **options)
    return here


if __name__ == "__main__":
    sys.modules["forked_jobs"] = sys.modules["__main__"]
    at_once = runpy.run_path(sys.argv[1]).get("AT_ONCE", 4)
    JOBS[:] = [job for job in JOBS if job.program.__name__ in sys.argv[3:] or not sys.argv[3:]]
    running = []
    while JOBS or running:
        while JOBS and len(running) < at_once:
            running.append(JOBS.pop(0))
            running[-1].start(Path(sys.argv[2]))
        for each in [each for each in running if each.is_over()]:
            each.finish()
            running.remove(each)
        time.sleep(0.05)
