"""Put a guard into each process of a script that knows nothing of us.

Python runs ``startup`` first, which calls ``attach`` once the script has imported torch.
``joining`` speaks for ranks that never meet.
"""

import dataclasses
import json
import os
from collections.abc import Mapping

from everyrank._guard.settings import VARIABLE, Settings


def watching(environ: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Return the environment for processes that are to be watched."""
    startup = os.path.join(os.path.dirname(__file__), "startup")
    path = os.pathsep.join(filter(None, [startup, environ.get("PYTHONPATH")]))
    return {**environ, "PYTHONPATH": path, VARIABLE: json.dumps(dataclasses.asdict(settings))}
