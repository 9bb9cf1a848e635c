"""In a lesson's own process: run its script, and note the devices that each launch's ranks get."""

import json
import runpy
import sys
from typing import Any

import torch.distributed as dist

from everyrank._launch.supervisor import Supervisor


def main(script: str, notes: str) -> None:
    call = Supervisor.call

    def noted(self: Supervisor, *args: Any, **options: Any) -> list[Any]:
        if self.calls == 0:
            setups = [setup for _, setup in self.spec.ranks]
            backend = dist.get_default_backend_for_device(setups[0].device)
            launch = [backend, [str(s.device) for s in setups]]
            # Written at once, because this process may be killed.
            with open(notes, "a", encoding="utf-8") as file:
                file.write(json.dumps(launch) + "\n")
        return call(self, *args, **options)

    Supervisor.call = noted  # type: ignore[method-assign]
    sys.argv[:] = [script]
    runpy.run_path(script, run_name="__main__")
