"""The text of the user's modules.

The driver reads it once for each time that it runs a module. A worker imports that text, whatever its own
files say, and runs it again when the driver has.
"""

import contextlib
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state.module_text import source_text as text

SWITCH = "__safeexec_local__"


class Source(NamedTuple):
    name: str
    text: bytes
    path: str | None
    search_path: tuple[str, ...] | None  # a package's `__path__`
    edition: bytes  # changes when the driver runs the module again
    instance: int  # changes when the driver makes a new module of this name
    edited: bool  # whether the text is not what the driver ran, so that the variables must make up for it
    imports: tuple[str, ...]


# On the driver


class Reading(NamedTuple):
    source: Source
    code: types.CodeType
    names: frozenset[str]  # the globals that its text defines
    module: Any  # None if the driver has not imported it
    stamp: Any  # changes when it must be read again
    runs: int  # how often the driver has been seen to run it again


def is_followed(name: str) -> bool:
    """Whether `name` is a loaded module of the user's, and neither it nor its package has opted out."""
    if not names.is_users(name) or not isinstance(sys.modules[name], types.ModuleType):
        return False
    return not _opted_out(name) and _has_text(vars(sys.modules[name]))


def on_disk() -> list[str]:
    """The followed modules that have a file or folder. Extensions make others, as Cython does."""
    followed = filter(is_followed, sys.modules.copy())
    return [name for name in followed if vars(sys.modules[name]).keys() & {"__file__", "__path__"}]


def _opted_out(name: str) -> bool:
    return any(getattr(sys.modules.get(each), "__dict__", {}).get(SWITCH) is True for each in lineage(name))


def stays_local(attributes: dict[str, Any], name: str) -> bool:
    listed = attributes.get(SWITCH) or ()
    return name in ([listed] if isinstance(listed, str) else listed)


def lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _has_text(attributes: dict[str, Any]) -> bool:
    if file := attributes.get("__file__"):
        return str(file).endswith(".py") and not _is_installed(str(file))
    if "__path__" in attributes:
        return not all(map(_is_installed, attributes["__path__"]))
    return getattr(attributes.get("__spec__"), "origin", None) is None


def _is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(path).parts)


def _unimported(name: str) -> importlib.machinery.ModuleSpec | None:
    """Where an import of `name` would find a module of the user's. Nothing is imported."""
    parent, _, _ = name.rpartition(".")
    if name in sys.modules or name.partition(".")[0] in sys.stdlib_module_names or _opted_out(name):
        return None
    try:
        if not parent:
            spec = importlib.util.find_spec(name)
        else:
            above = sys.modules[parent].__spec__ if is_followed(parent) else _unimported(parent)
            folders = list(above.submodule_search_locations or ()) if above else []
            finders = (importlib.machinery.FileFinder(folder, _SOURCE_FILES) for folder in folders)
            spec = next(filter(None, (finder.find_spec(name) for finder in finders)), None)
    except (ImportError, ValueError):
        return None
    if spec is None or spec.name.partition(".")[0] in ("safeexec", "jax", "jaxlib"):
        return None
    paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return spec if str(spec.origin or ".py").endswith(".py") and not all(map(_is_installed, paths)) else None


_SOURCE_FILES = importlib.machinery.SourceFileLoader, importlib.machinery.SOURCE_SUFFIXES


def file_stamp(path: str | None) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path or "")
        return status.st_mtime_ns, status.st_size
    return None


def _read(path: str | None, loader: Any) -> bytes | None:
    with contextlib.suppress(OSError):
        if path:
            return bytes(loader.get_data(path) if hasattr(loader, "get_data") else Path(path).read_bytes())
    return None


class Sources:
    def __init__(self) -> None:
        self._readings: dict[str, Reading] = {}
        self.generation = 0  # counts the times that a source has changed

    def get(self, name: str) -> Reading | None:
        """None unless `name` is a module of the user's, imported or not."""
        known = self._readings.get(name)
        if is_followed(name):
            module = sys.modules[name]
            attributes = vars(module)
            stamp = attributes.get("__spec__")  # `reload` replaces it.
            if known and known.module is module and known.stamp is stamp:
                return known
            where = attributes.get("__file__"), attributes.get("__path__"), attributes.get("__loader__")
        elif spec := _unimported(name):
            module, stamp = None, (spec.origin, file_stamp(spec.origin))
            if known and known.module is None and known.stamp == stamp:
                return known
            where = spec.origin, spec.submodule_search_locations, spec.loader
        else:
            return None
        reading = self._readings[name] = _make(name, module, stamp, known, *where)
        self.generation += known is not None
        return reading

    def closure(self, roots: Iterable[str]) -> tuple[Source, ...]:
        """The sources that importing `roots` may need, in the order of their names."""
        found: dict[str, Source | None] = {}
        pending = list(roots)
        for name in pending:
            if name not in found:
                reading = self.get(name)
                found[name] = reading.source if reading else None
                if reading:
                    pending += (*lineage(name), *reading.source.imports)
                    if bytecode.facts(reading.code).computes_imports:
                        package = name.partition(".")[0] + "."
                        pending += (each for each in sys.modules.copy() if each.startswith(package))
        return tuple(sorted(filter(None, found.values())))


def _make(
    name: str, module: Any, stamp: Any, known: Reading | None, path: str | None, folders: Any, loader: Any
) -> Reading:
    whole = _read(path, loader)
    usable = text.compilable_start(whole or b"")
    if module is None:
        edited, usable = False, whole or b""  # A syntax error is for the task to meet.
    elif whole is None:
        edited = path is not None or folders is None
    else:
        # Another loader may have changed the code on purpose.
        is_plain = type(loader) is importlib.machinery.SourceFileLoader
        suspect = is_plain and not text.predates_this_process(path)
        edited = usable != whole or (suspect and not text.explains(usable, module))
    ran_before = known is not None and known.module is not None
    runs = known.runs + ran_before if known else 0
    instance = known.source.instance + (ran_before and known.module is not module) if known else 0
    code = text.compiled(usable if module else text.compilable_start(usable), path)
    package = name if folders is not None else name.rpartition(".")[0]
    imports = tuple(dict.fromkeys(bytecode.facts(code).modules(package)))
    edition = blobs.digest(b"%d %r" % (runs, path), usable)
    search_path = None if folders is None else tuple(map(str, folders))
    source = Source(name, usable, path, search_path, edition, instance, edited, imports)
    return Reading(source, code, text.defined_names(usable) if module else frozenset(), module, stamp, runs)


@functools.lru_cache(16)
def blob(sources: tuple[Source, ...]) -> Blob:
    data = pickle.dumps(sources, 5)
    return Blob(blobs.digest(data), data)


# On a worker

#: Each gives a context for the top level of a module, from its name and its code.
around_import: list[Callable[[str, types.CodeType], contextlib.AbstractContextManager[None]]] = []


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
        with self._importer.around_run(source), contextlib.ExitStack() as stack:
            try:
                for around in around_import:
                    stack.enter_context(around(source.name, self.get_code(source.name)))
                super().exec_module(module)
            except Exception:
                # A file that was edited after the driver imported it may not run. Its error is ignored, since
                # the driver then sends all the module's functions and values.
                if not source.edited:
                    raise
            self._importer.ran[source.name] = source
            self._importer.found_loaded.discard(source.name)


class Importer:
    """A finder for `sys.meta_path`."""

    def __init__(self, around_run: Callable[[Source], contextlib.AbstractContextManager[None]]) -> None:
        self.around_run = around_run
        self.sources: dict[str, Source] = {}
        self.ran: dict[str, Source] = {}  # what each loaded module is taken to have come from
        self.found_loaded: set[str] = set()  # those of them that something else had imported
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
                self.found_loaded.add(source.name)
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
