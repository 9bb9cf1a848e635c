"""Let the runs of one comparison share what they download, in scratch space."""

import os
from pathlib import Path

from everyrank._tools.compare.confine.mirror import inside, mirror


def shared_caches(scratch: Path) -> dict[str, str]:
    """Return the variables that send Hugging Face and ``torch.hub`` to mirrors of their caches."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folders = {"HF_HOME": cache / "huggingface", "TORCH_HOME": cache / "torch"}
    for name in (*folders, "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        if value := os.environ.get(name):
            folders[name] = Path(value).expanduser()
    mirror(root := scratch / "caches", {folder.resolve(): 0 for folder in folders.values()})
    return {name: inside(root, folder) for name, folder in folders.items()}
