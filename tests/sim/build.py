"""Build the simulated accelerator into a folder, against this interpreter's PyTorch.

python tests/sim/build.py build/sim
PYTHONPATH=$PWD/build/sim SIM_DEVICES=2 everyrank run fsdp
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).resolve().parent / "simulator"
METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: sim-plugin\nVersion: 0\n",
    "entry_points.txt": "[torch.backends]\nsim = sim_plugin:load\n",
}


def compiler():
    return os.environ.get("CXX") or "c++"


def build(folder):
    """Bring the folder up to date. Each file is replaced whole, so it may be in use."""
    (info := folder / "sim_plugin-0.dist-info").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        _compile(folder / "_sim_native.so")
        for source in SOURCES.glob("*.py"):
            _write(folder / source.name, source.read_text())
        for name, text in METADATA.items():
            _write(info / name, text)


def _compile(library):
    torch = Path(find_spec("torch").origin).parent  # Importing it would load the old build.
    includes = [torch / "include", torch / "include/torch/csrc/api/include"]
    command = [
        *(compiler(), "-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden"),
        *(f"-isystem{path}" for path in [*includes, sysconfig.get_path("include")]),
        "module.cpp",
        *(f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}"),
        *("-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"),
    ]
    texts = [path.read_text() for path in [*sorted(SOURCES.glob("*.cpp")), SOURCES / "sim.h"]]
    digest = hashlib.sha256(repr([command, version("torch"), texts]).encode()).hexdigest()
    stamp, fresh = library.with_suffix(".sha256"), library.with_suffix(".new")
    if library.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    print("Compiling the simulated accelerator, which takes about a minute.", flush=True)
    subprocess.run([*command, "-o", fresh.resolve()], cwd=SOURCES, check=True)
    fresh.replace(library)
    _write(stamp, digest)


def _write(path, text):
    fresh = path.with_suffix(".new")
    fresh.write_text(text)
    fresh.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not shutil.which(compiler()):
        sys.exit(f"There is no C++ compiler named {compiler()}. Install one, or name it in CXX.")
    build(folder)
