"""Keep a script that was hurried to the end of an epoch from uploading what it then saves."""

import os
import re
import socket
import sys
from typing import Any

# These can only change files, which are confined.
_ONLY_FILES = re.compile(r"(/bin/sh -c )?(\S*/)?(rm|mv|cp|ln|mkdir|touch) [^;&|`$()\n]*")


def refusal(event: str, args: tuple[Any, ...]) -> str | None:
    if event == "socket.connect" and args[0].family in (socket.AF_INET, socket.AF_INET6):
        return f"connect to {args[1][0]}"
    if event == "http.client.send":
        return f"send to {args[0].host}"
    if event in ("os.system", "subprocess.Popen"):
        words = args[0] if event == "os.system" else args[1]
        words = words if isinstance(words, list | tuple) else [words]
        if not _ONLY_FILES.fullmatch(command := " ".join(map(os.fsdecode, words))):
            return f"run `{command}`"
    return None


def go_offline() -> None:
    def refuse(event: str, args: tuple[Any, ...]) -> None:
        if what := refusal(event, args):
            raise PermissionError(f"everyrank compare won't {what} after cutting an epoch short")

    sys.addaudithook(refuse)
