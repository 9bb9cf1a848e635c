"""Keep PyTorch's stores on loopback, and working on Windows, in a process that we started.

``python -m everyrank._launch.loopback SCRIPT ...``, or ``-m MODULE ...``, runs a program that way.
"""

import contextlib
import socket
import sys
from typing import Any

import torch.distributed as dist

from everyrank._launch.forking import run_as_python
from everyrank.accelerator import uses_libuv

_LOOPBACK = ("127.0.0.1", "localhost")


def confine_stores() -> None:
    """Change what ``TCPStore`` does when torchrun or ``init_process_group`` makes one.

    Neither has a setting for this. Their servers listen on every interface, whatever the address,
    and torchrun and its ranks ask for libuv, whatever ``USE_LIBUV`` says.
    """
    store: Any = dist.TCPStore
    original = store.__init__

    def init(
        self: dist.TCPStore,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *rest: Any,
        **options: Any,
    ) -> None:
        if is_master and host_name in _LOOPBACK and options.get("master_listen_fd") is None:
            with contextlib.suppress(OSError):  # TCPStore shares that port, or reports it as taken.
                listener = socket.create_server(("127.0.0.1", port), backlog=4096)
                port = listener.getsockname()[1]
                options["master_listen_fd"] = listener.detach()
        if not uses_libuv():
            options["use_libuv"] = False
        original(self, host_name, port, world_size, is_master, *rest, **options)

    store.__init__ = init


if __name__ == "__main__":
    confine_stores()
    run_as_python(sys.argv[1:])
