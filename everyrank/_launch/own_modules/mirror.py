"""Import the reader's modules in a rank, and have the caller bring them up to date."""

import contextlib
import importlib
import linecache
import pickle
import sys
import threading
import time
import uuid
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from everyrank._launch.own_modules.changes import Marks, Question
from everyrank._launch.own_modules.imported import Text
from everyrank._launch.own_modules.outline import Outliner
from everyrank._launch.shipping import load_call


class _Imports(threading.local):
    def __init__(self) -> None:
        self.under_way: list[Text] = []
        self.finished: list[str] = []
        self.is_asking = False


class Mirror:
    """A finder of modules, for ``sys.meta_path``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.texts: dict[str, Text] = {}
        self.versions: dict[str, int] = {}
        """Of the modules that this rank has imported, in that order."""
        self.callers: dict[str, Marks] = {}
        self.imports, self.rounds = _Imports(), 0

    def find_spec(self, name: str, _: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        text = self.texts.get(name)
        # A reload that the rank asks for itself is for what the file holds now.
        if text is None or (target and self.versions.get(name) == text.version):
            return None
        return spec_from_file_location(name, text.file, loader=Loader(name, text.file))

    @contextlib.contextmanager
    def preparing(self, texts: dict[str, Text]) -> Iterator[None]:
        """Catch up with the caller, before and after a block that loads a call."""
        self.texts = texts
        for name in self._loaded():
            if self.versions[name] != texts[name].version:  # The caller has reloaded it.
                importlib.reload(sys.modules[name])
        before = self._loaded()
        self._settle(before, since_last=True)
        self.rounds = 0
        yield
        if self.rounds > 1:  # A later import may have added to a registry that was complete.
            self._settle([name for name in self._loaded() if name not in before])

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        imports, text = self.imports, self.texts[name]
        imports.under_way.append(text)
        try:
            yield
        finally:
            imports.under_way.pop()
        self.versions[name] = text.version
        imports.finished.append(name)
        if not (imports.under_way or imports.is_asking):
            self._settle([])
        elif any(importer.depends_on_rank for importer in imports.under_way):
            # What the importer derives from this module's settings is not going to be replaced.
            self._ask([name], scalars_only=True)

    def _loaded(self) -> list[str]:
        return [name for name in list(self.versions) if name in self.texts and name in sys.modules]

    def _settle(self, names: Collection[str], since_last: bool = False) -> None:
        """Mirror those modules and the ones just imported. An answer may import yet more."""
        imports = self.imports
        imports.is_asking = True
        try:
            while wanted := {*names, *imports.finished}.intersection(self._loaded()):
                old = set(names).difference(imports.finished) if since_last else ()
                names, imports.finished = (), []
                marks = self._ask(wanted, old)
                for name in wanted:
                    self.callers[name] = {at: mark for at, mark in marks.items() if at[0] == name}
                self.rounds += 1
        finally:
            imports.is_asking = False

    def _ask(
        self, wanted: Collection[str], old: Collection[str] = (), scalars_only: bool = False
    ) -> Marks:
        loaded = tuple(self._loaded())
        entries = Outliner(self.texts).of_modules(loaded, wanted)
        marks = {address: entry.mark for address, entry in entries.items()}
        earlier = {at: mark for name in old for at, mark in self.callers.get(name, {}).items()}
        file = self.folder / uuid.uuid4().hex
        question = Question(loaded, frozenset(wanted), marks, earlier, scalars_only)
        file.write_bytes(pickle.dumps(question))
        file.replace(file.with_suffix(".asked"))
        while not (answer := file.with_suffix(".told")).exists():
            time.sleep(0.001)
        call = load_call(answer, f"what the caller has set in {', '.join(sorted(wanted))}")
        answer.unlink()
        callers: Marks = call.fn(*call.args)
        return callers


class Loader(SourceFileLoader):
    """It reads the text that the caller imported, whatever the file holds by now."""

    def _mirror(self) -> Mirror | None:
        mirrors = (finder for finder in sys.meta_path if isinstance(finder, Mirror))
        return next((mirror for mirror in mirrors if self.name in mirror.texts), None)

    def get_data(self, path: str) -> bytes:
        if path == self.path and (mirror := self._mirror()):
            return mirror.texts[self.name].source
        return super().get_data(path)

    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        with contextlib.suppress(OSError):
            if source == super().get_data(self.path):
                return super().get_code(fullname)
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = (len(source), None, lines, self.path)
        return self.source_to_code(source, self.path)

    def exec_module(self, module: ModuleType) -> None:
        mirror = self._mirror()
        with mirror.importing(self.name) if mirror else contextlib.nullcontext():
            super().exec_module(module)
