"""Importing the user's modules from the driver's text, and running them again when the driver has."""

import contextlib
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safeexec._state.modules import text
from safeexec._state.modules.manifest import Source


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, importer: "Importer", source: Source, path: str) -> None:
        super().__init__(source.name, path)
        self._importer, self._source = importer, source

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> Any:
        """Never from a `.pyc`, which goes by the file."""
        return text.compiled(self._source.text, self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        source = self._source
        lines = importlib.util.decode_source(source.text).splitlines(keepends=True)
        linecache.cache[self.path] = len(source.text), None, lines, self.path
        try:
            super().exec_module(module)
        except Exception:
            if not source.edited:  # Otherwise the driver never ran this text, and its variables fill the gap.
                raise
        self._importer.ran[source.name] = source
        self._importer.on_run(source)


class Importer:
    """A finder for `sys.meta_path`."""

    def __init__(self, on_run: Callable[[Source], None]) -> None:
        self.on_run = on_run
        self.sources: dict[str, Source] = {}
        self.ran: dict[str, Source] = {}  # what each loaded module is taken to have come from
        self.assumed: set[str] = set()  # those of them that may have had other constants

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        source = self.sources.get(name)
        if source is None:
            return None
        origin, folders = source.path, source.search_path and list(source.search_path)
        if not os.path.exists(origin or (folders or [""])[0]):
            # The worker's own copy says where the files beside it are.
            with contextlib.suppress(KeyError):
                local = importlib.machinery.PathFinder.find_spec(name, path)
                if local and (local.submodule_search_locations is None) == (folders is None):
                    origin = origin and (local.origin or origin)
                    folders = folders and list(local.submodule_search_locations or ())
        spec = importlib.machinery.ModuleSpec(
            name, _Loader(self, source, origin or f"<{name}>"), origin=origin
        )
        spec.has_location = origin is not None
        spec.submodule_search_locations = None if folders is None else list(folders)
        return spec

    def outdated(self, sources: Iterable[Source]) -> list[Source]:
        """Take in `sources`, and give those that must run again, each after the ones that it imports."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        stale = {}
        for source in sources:
            self.sources[source.name] = source
            module = sys.modules.get(source.name)
            if module is not None and source.name not in self.ran and self._came_from(source, module):
                self.ran[source.name] = source
            if module is not None and getattr(self.ran.get(source.name), "edition", None) != source.edition:
                stale[source.name] = source
        seen: set[str] = set()
        return [stale[name] for root in stale for name in self._in_order(root, seen) if name in stale]

    def _came_from(self, source: Source, module: types.ModuleType) -> bool:
        """For a module that an initializer or the script imported before the driver's text was here."""
        file = getattr(module, "__file__", None)
        with contextlib.suppress(OSError):
            if text.predates_this_process(file) and Path(str(file)).read_bytes() == source.text:
                return True
        self.assumed.add(source.name)
        return source.edited or file is None or text.explains(source.text, module)

    def _in_order(self, name: str, seen: set[str]) -> Iterator[str]:
        stack = [(name, False)]
        while stack:
            name, is_ready = stack.pop()
            if is_ready:
                yield name
            elif name not in seen and name in self.sources:
                seen.add(name)
                # A package mostly imports its modules, which name it only because they lie inside it.
                needed = (each for each in self.sources[name].imports if not name.startswith(f"{each}."))
                stack += [(name, True), *((each, False) for each in needed)]

    def run_again(self, source: Source) -> None:
        """Like `importlib.reload`, which keeps the globals unless the driver's module is a new one."""
        module, before = sys.modules[source.name], self.ran.get(source.name)
        if before and (before.instance, before.path) != (source.instance, source.path):
            for name, value in list(vars(module).items()):
                is_submodule = value is sys.modules.get(f"{source.name}.{name}", sys)
                if not name.startswith("__") and not is_submodule:
                    del vars(module)[name]
        parent = sys.modules.get(source.name.rpartition(".")[0])
        spec: Any = self.find_spec(source.name, getattr(parent, "__path__", None))
        fresh = vars(importlib.util.module_from_spec(spec))
        vars(module).update(fresh)
        self.assumed.discard(source.name)
        spec.loader.exec_module(module)
