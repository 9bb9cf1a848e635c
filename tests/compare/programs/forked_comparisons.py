"""Run many comparisons for one import of torch, with forked ranks in place of new interpreters.

forked_comparisons.py CASES.json [MODULE_TO_IMPORT_FIRST ...]

A case has a folder, and the words of a command line. Each folder gets `verdict.json` beside it.
"""

import contextlib
import functools
import gc
import importlib
import io
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

from everyrank._cli import compare as command
from everyrank._compare import inside
from everyrank._torch.source import LAZY_IMPORTS
from everyrank._watch.inside.attach import attach


class Forked(multiprocessing.get_context("fork").Process):
    def __init__(self, words, env, stdin, stdout):
        super().__init__()
        self.words, self.env, self.stdout = words[words.index("--") + 1 :], env, stdout
        self.start()

    def run(self):
        import torch

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.environ.update(self.env)
        os.dup2(self.stdout.fileno(), 1)
        sys.stdout, sys.stderr, sys.argv = sys.__stdout__, sys.__stderr__, self.words
        sys.stdout.reconfigure(line_buffering=True)
        tempfile.tempdir = None
        torch.set_num_threads(1)
        inside.at_start()
        attach()
        inside.after_torch()
        runpy.run_path(self.words[0], run_name="__main__")
        sys.modules["everyrank._compare.inside.chance"]._chance.recorder._post_facts()  # atexit

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


if __name__ == "__main__":
    for name in (*LAZY_IMPORTS, "torch.distributed.checkpoint.state_dict", *sys.argv[2:]):
        module, _, attribute = name.partition(":")
        getattr(importlib.import_module(module), attribute or "__name__")
    gc.freeze()  # Or each rank would search, and so copy, all that was imported.
    command.compare = functools.partial(command.compare, start=Forked)
    for folder, words in json.loads(Path(sys.argv[1]).read_text()).items():
        os.chdir(folder)
        err = io.StringIO()
        out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = command.main(words)
        text = " ".join(out.buffer.getvalue().decode().split())
        result = {"status": status, "text": text, "log": err.getvalue()}
        Path(folder).with_name("verdict.json").write_text(json.dumps(result))
