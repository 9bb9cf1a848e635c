"""``everyrank list``: the lessons, in the order of the course."""

import argparse
import itertools
from collections.abc import Sequence

from everyrank._base.lessons import all_lessons, first_heading


def main(argv: Sequence[str]) -> int:
    argparse.ArgumentParser("everyrank list", description="Show the lessons.").parse_args(argv)
    lessons = all_lessons()
    width = max(map(len, lessons))
    for folder, part in itertools.groupby(lessons.values(), lambda lesson: lesson.script.parent):
        header = folder / "GALLERY_HEADER.rst"
        print(first_heading(header.read_text(encoding="utf-8"), header))
        for lesson in part:
            print(f"  {lesson.name:{width}}  {lesson.title.replace('``', '')}")
        print()
    print("Run one with `everyrank run NAME`, or get the notebooks with `everyrank copy DIR`.")
    return 0
