"""PyTorch's torchrun, with its own arguments, for a job that stays on this machine's loopback.

Where ranks can be forked, its workers are, which spares each of them the import of PyTorch.
"""

import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import record

from everyrank._launch import loopback
from everyrank._launch.client import uses_fork
from everyrank._launch.devices import ALONE, decide
from everyrank._launch.forking import forking_pythons
from everyrank._launch.preload import preload
from everyrank.accelerator import uses_libuv


def main() -> None:
    loopback.confine_stores()
    # Left to itself, torchrun sends its ranks to the host's name, which may not resolve.
    args = run.parse_args(["--local-addr=127.0.0.1", *sys.argv[1:]])
    if os.environ.get("EVERYRANK_DEVICE") == "cpu":  # A plain script doesn't read that.
        os.environ.update(decide(ALONE).mask)
    if uses_fork():
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # As for the launch server
        preload()
        with forking_pythons():
            return run.run(args)
    # As a rule the ranks only connect to torchrun's store, and can run as they are.
    rank_0_serves = os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    if (rank_0_serves or not uses_libuv()) and not (args.no_python or args.run_path):
        program = ["-m", args.training_script] if args.module else [args.training_script]
        args.training_script_args = [*program, *args.training_script_args]
        args.module, args.training_script = True, loopback.__name__
    run.run(args)


if __name__ == "__main__":
    record(main)()
