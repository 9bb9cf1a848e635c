"""``%%ranks`` and ``%ranks``, for IPython and Jupyter."""

import argparse
import ast
import itertools
import pickle
import re
import shlex
import sys
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class
from IPython.display import display

from everyrank._base.errors import DeadlockError, RankError
from everyrank._base.phrases import name_ranks
from everyrank._launch import agreement, namespace
from everyrank._launch.cells import needs_a_kernel, without_traceback
from everyrank._launch.namespace import Shown
from everyrank._launch.session import Session
from everyrank._launch.shipping import Call


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Write {self.usage}")


def _parser() -> _Parser:
    usage = "%%ranks [N] [--device TYPE] [--on RANK ...] [--in NAME ...] [--out NAME ...]"
    parser = _Parser("%%ranks", usage, add_help=False, allow_abbrev=False)
    parser.add_argument("size", nargs="?", type=int, metavar="N")
    parser.add_argument("--device")
    parser.add_argument("--on", nargs="+", type=int)
    parser.add_argument("--in", nargs="+", default=[], dest="given")
    parser.add_argument("--out", nargs="+", default=[])
    return parser


@magics_class
class RankMagics(Magics):
    shell: Any
    session: Session | None = None

    @line_cell_magic
    def ranks(self, line: str, cell: str | None = None) -> None:
        """Run a cell on ranks that keep their variables.

        %%ranks N            start N ranks, unless N are there, and run the cell on them
        %%ranks              run it on the ranks that are there
          --device TYPE      such as cpu, with N
          --on 0 2           on these ranks only
          --in a b           first copy these variables of the notebook to the ranks
          --out c d          afterwards copy these to the notebook, as lists with one item a rank

        %ranks               say which ranks there are
        %ranks restart       forget their variables
        %ranks stop          end them
        %ranks debug         open pdb on the rank that last raised an exception
        """
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise UsageError(f"{error}, in {line!r}") from None
        try:
            if cell is None:
                self._command(" ".join(words))
            else:
                self._cell(_parser().parse_args(words), cell)
        except (RankError, DeadlockError, pickle.PickleError) as error:
            raise without_traceback(error) from None

    def _command(self, word: str) -> None:
        if word not in ("", "restart", "stop", "debug"):
            raise UsageError(
                f"%ranks takes restart, stop or debug, not {word!r}. To run code, begin its cell "
                "with %%ranks."
            )
        if self.session is None:
            print("There are no ranks. Start some with %%ranks 2.")
        elif word == "stop":
            self.stop()
        elif word == "restart":
            self.session.restart()
        elif word == "debug":
            try:
                self.session.debug()
            except RuntimeError as error:
                raise UsageError(str(error)) from None
        else:
            print(f"There are {self.session.world_size} ranks.")

    def stop(self) -> None:
        if self.session is not None:
            self.session.close()
            self.session = None

    def _cell(self, options: argparse.Namespace, cell: str) -> None:
        variables = self.shell.user_ns
        if missing := [name for name in options.given if name not in variables]:
            raise UsageError(f"--in {missing[0]}: the notebook has no such variable.")
        source, name = _plain_python(cell), f"Cell In[{self.shell.displayhook.prompt_count}]"
        session = self._session(options)
        if options.on and not set(options.on) <= set(range(session.world_size)):
            raise UsageError(f"--on takes ranks from 0 to {session.world_size - 1}.")
        chosen = sorted(set(options.on or range(session.world_size)))
        if given := {each: variables[each] for each in options.given}:
            session._call(Call(namespace.assign, (given,), given), chosen)
        results = session._call(Call(namespace.run_cell, (source, name, len(chosen) > 1)), chosen)
        _show(session, dict(zip(chosen, results, strict=True)))
        for each in options.out:
            variables[each] = session._call(Call(namespace.look_up, (each,)), chosen)

    def _session(self, options: argparse.Namespace) -> Session:
        old = self.session
        if options.size is None:
            if old is None or options.device:
                raise UsageError("Say how many ranks to start, as in %%ranks 2.")
            return old
        if old and old.world_size == options.size and options.device in (None, old._device):
            return old
        try:
            new = Session(options.size, options.device)
        except (ValueError, RuntimeError) as error:
            raise UsageError(str(error)) from None
        if old:
            self.stop()
            print(f"everyrank: the {old.world_size} old ranks have ended.", file=sys.stderr)
        self.session = new
        return new


def _plain_python(cell: str) -> str:
    """Return the cell without ``%matplotlib inline``, which holds anyway. Refuse other magics."""
    lines = ["", *cell.split("\n")]  # The empty line stands for the one with %%ranks.
    while True:
        try:
            ast.parse(source := "\n".join(lines))
        except SyntaxError as error:  # So the line is in no string.
            number = min(error.lineno or 1, len(lines)) - 1
            line = lines[number].strip()
            if line.partition("#")[0].split() == ["%matplotlib", "inline"]:
                lines[number] = lines[number].replace(line, "pass")
                continue
            if re.match(r"(\w+ *= *)?(%+[a-z]|!)", line):
                raise UsageError(needs_a_kernel(f"`{line}`")) from None
        return source


def _show(session: Session, results: dict[int, Shown | None]) -> None:
    """Show each value once, with the ranks that are known to hold it."""
    groups: list[tuple[Shown, list[int]]] = []
    for rank, shown in results.items():
        if shown is None:
            continue
        if shown.digests and (same := [ranks for each, ranks in groups if each == shown]):
            same[0].append(rank)
        else:
            groups.append((shown, [rank]))
    for (data, metadata, _), ranks in groups:
        label = f"{name_ranks(ranks).capitalize()}:"
        if data.keys() == {"text/plain"}:
            gap = "\n" if "\n" in data["text/plain"] else " "
            data = {"text/plain": label + gap + data["text/plain"]}
        else:
            print(label, flush=True)
        display(data, raw=True, metadata=metadata)
    for (one, ranks), (other, others) in itertools.combinations(groups, 2):
        if one[:2] == other[:2] and one.digests and other.digests:
            pair = [ranks[0], others[0]]
            index = agreement.first_difference(one.digests, other.digests)
            parts = session._call(Call(namespace.part_of_shown, (index,)), pair)
            where = agreement.describe(*parts)
            print(f"{name_ranks(pair).capitalize()} look alike, but first differ {where}")
            break
