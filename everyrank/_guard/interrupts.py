"""Know that the job was told to stop, even if the script catches that or is blocked in C++.

Python writes a signal's number to its wake-up socket, whatever the handler. So none is replaced.
"""

import contextlib
import math
import signal
import socket
import threading
import time

# A script that is still running so much later has chosen to go on.
_RECENT_SECONDS = 600.0

_sockets: list[socket.socket] = []
_last = -math.inf


def listen() -> None:
    if _sockets or threading.current_thread() is not threading.main_thread():
        return
    _sockets.extend(socket.socketpair())
    for each in _sockets:
        each.setblocking(False)
    _replace(-1, _sockets[1].fileno())


def forget() -> None:
    """A forked worker's signals are not the rank's."""
    if _sockets:
        _replace(_sockets[1].fileno(), -1)
        while _sockets:
            _sockets.pop().close()


def _replace(old: int, new: int) -> None:
    if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != old:
        signal.set_wakeup_fd(found)  # An event loop has it.


def are_recent() -> bool:
    global _last
    with contextlib.suppress(OSError):
        if _sockets and not {signal.SIGINT, signal.SIGTERM}.isdisjoint(_sockets[0].recv(4096)):
            _last = time.monotonic()
    return time.monotonic() - _last < _RECENT_SECONDS
