"""``everyrank copy DIR``: the notebooks, for a reader to work in."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from everyrank._lessons import ROOT, all_lessons


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "everyrank copy",
        description="Copy the notebooks, their pages and the examples. No file is overwritten.",
    )
    parser.add_argument("folder", metavar="DIR", help="made if it doesn't exist")
    if not (name := parser.parse_args(argv).folder):
        parser.error("DIR is empty. For the current folder, write a dot.")
    folder, copied, kept = Path(name).expanduser(), 0, []
    files = _files()
    for place, content in files.items():
        path = folder / place
        try:
            if _create(path, content):
                copied += 1
            elif not (path.is_file() and path.read_bytes() == content):
                kept.append(path)
        except OSError as error:
            reason = f"{error.filename or path}: {error.strerror}"
            print(f"everyrank copy: {reason}. Name a folder you can write to.", file=sys.stderr)
            return 1
    print(f"Copied {copied} of {len(files)} files to {folder}.")
    if kept:
        print("These differ from the course's and were kept. Rename one to get a fresh copy:")
        print("".join(f"  {path}\n" for path in kept), end="")
    print(f"Open them with JupyterLab (pip install jupyterlab): jupyter lab {shlex.quote(name)}")
    return 0


def _files() -> dict[str, bytes]:
    files = {}
    for lesson in all_lessons().values():
        content = lesson.notebook.read_bytes()
        for page in re.findall(rb"\]\(\.\./\.\./(docs/\w+\.rst)\)", content):
            files[page.decode()] = (ROOT / page.decode()).read_bytes()
        # The pages go inside the folder, where Jupyter can reach them.
        content = content.replace(b"](../../docs/", b"](../docs/")
        files[f"{lesson.part}/{lesson.notebook.name}"] = content
    for example in sorted((ROOT / "examples").rglob("*.*")):
        if "__pycache__" not in example.parts and not example.name.startswith("."):
            files[example.relative_to(ROOT).as_posix()] = example.read_bytes()
    return files


def _create(path: Path, content: bytes) -> bool:
    """Write a new file, and return False if the name is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()  # Half a file would pass for the reader's edit next time.
        raise
    return True
