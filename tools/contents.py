"""The pages of docs/, in the order of the site's sidebar and of the welcome page."""

import re
from pathlib import Path

from everyrank._base.lessons import LessonError

CONTENTS = {
    "Guides": "ladder parallelism notebooks step_through troubleshooting cluster finetune "
    "cheat_sheet glossary pytorch_tutorials",
    "Reference": "launch watch compare plan explainer timeline doctor testing cifar cifar_config "
    "cifar_data flags api performance contributing",
}


def pages(docs: Path, names: str) -> list[Path]:
    return [page for name in names.split() if (page := docs / f"{name}.md").is_file()]


def heading(markdown: str, path: Path) -> str:
    if (match := re.search(r"(?m)^#+ (.+)", markdown)) is None:
        raise LessonError(f"{path} has no title: begin it with `# Title`")
    return match[1]
