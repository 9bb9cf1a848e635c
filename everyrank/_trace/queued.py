"""Tell issued from finished, where a backend only queues an operation on the device.

A synchronous call gives no handle there, and a ``wait`` returns at once. An event that is recorded
on the stream right afterwards is passed only when the operation has finished.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

# Asking a device about an event, from any thread, spoils a graph that is being captured.
_asking = threading.Lock()
_capturing: set[int] = set()
_thread = threading.local()
device: torch.device | None = None
"""That of the rank's latest operation on one."""


class Mark:
    """Stands in for the operation's handle, and holds none of its tensors."""

    def __init__(self, stream: torch.Stream) -> None:
        self.event = torch.Event(stream.device)
        self.event.record(stream)
        self.on_main_stream = stream.stream_id == 0

    def is_completed(self) -> bool:
        return self.event.query()


def mark() -> Mark | None:
    return None if _capturing else Mark(torch.accelerator.current_stream())


def is_complete(work: Any) -> bool:
    with _asking:
        if _capturing:
            return False
        if getattr(_thread, "device", device) != device and device is not None:
            torch.accelerator.set_device_index(device)
            _thread.device = device
        return bool(work.is_completed())


def follow_the_device() -> None:
    """Have this thread, which is one of ours, bind the rank's device before it asks about one.

    A new thread's device is the first. Dropping an event there opens a context on that device.
    """
    _thread.device = None


@contextlib.contextmanager
def minding_graphs() -> Iterator[None]:
    graphs = (getattr(torch.cuda, "CUDAGraph", None), getattr(torch.xpu, "XPUGraph", None))
    with contextlib.ExitStack() as undo:
        for graph in filter(None, graphs):
            _mind(graph, undo)
        yield


def _mind(kind: Any, undo: contextlib.ExitStack) -> None:
    begin, end = kind.capture_begin, kind.capture_end

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with _asking:
            _capturing.add(id(graph))
        return begin(graph, *args, **kwargs)

    def capture_end(graph: Any) -> Any:
        try:
            return end(graph)
        finally:
            _capturing.discard(id(graph))

    for name, old, new in (("begin", begin, capture_begin), ("end", end, capture_end)):
        setattr(kind, f"capture_{name}", new)
        undo.callback(setattr, kind, f"capture_{name}", old)
