"""``display`` in a rank, which has no kernel: it formats the object, and the caller shows it."""

import base64
import builtins
import io
import sys
import uuid
from collections.abc import Callable
from types import ModuleType
from typing import Any

from everyrank._base.imports import after_import

send: Callable[..., None] | None = None
"""Set in the ranks of a notebook."""


def send_displays(sender: Callable[..., None]) -> None:
    global send
    send = sender
    vars(builtins)["display"] = display
    for module in ("IPython.core.display_functions", "IPython.core.display"):  # The second in 7.
        after_import(module, _take_over)


def _take_over(functions: ModuleType) -> None:
    # One rank's clear_output would wipe the others' output too.
    vars(functions).update(display=display, clear_output=lambda wait=False: None)


def display(*objects: Any, raw: bool = False, display_id: Any = None, **options: Any) -> Any:
    assert send is not None
    name = uuid.uuid4().hex if display_id is True else display_id
    update = bool(options.get("update"))
    for each in objects:
        data, metadata = (each, {}) if raw else formats(each)
        metadata |= options.get("metadata") or {}
        send("display", data=as_text(data), metadata=metadata, name=name, update=update)
    if name is None or update:
        return None
    from IPython.display import DisplayHandle

    return DisplayHandle(name)


def is_figure(value: Any) -> bool:
    figure = sys.modules.get("matplotlib.figure")
    return figure is not None and isinstance(value, figure.Figure)


def formats(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if is_figure(value):
        value.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        return {"image/png": png.getvalue(), "text/plain": repr(value)}, {}
    if not any(name.startswith("_repr_") for name in dir(type(value))):
        return {"text/plain": repr(value)}, {}  # Importing IPython takes a third of a second.
    from IPython.core.formatters import DisplayFormatter

    data, metadata = DisplayFormatter().format(value)
    return data, metadata


def as_text(data: dict[str, Any]) -> dict[str, Any]:
    return {k: base64.b64encode(v).decode() if isinstance(v, bytes) else v for k, v in data.items()}


def show_open_figures() -> None:
    """As a notebook does at the end of a cell."""
    if send and (pyplot := sys.modules.get("matplotlib.pyplot")):
        for number in pyplot.get_fignums():
            display(pyplot.figure(number))
        pyplot.close("all")


def show(rank: int, data: Any, metadata: Any, name: str | None, update: bool) -> None:
    """The caller's half."""
    from IPython.display import display

    if not update:
        print(f"Rank {rank}:", flush=True)
    own_name = name and f"{name}-{rank}"
    display(data, raw=True, metadata=metadata, display_id=own_name, update=update)
