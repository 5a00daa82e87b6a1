"""The text of each of the user's modules, read once for each time that the driver runs the module."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import types
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state.modules import bytecode, text
from safeexec._state.modules.manifest import Source

SWITCH = "__safeexec_local__"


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
                    if bytecode.usage(reading.code).imports_by_name:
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
    imports = tuple(dict.fromkeys(bytecode.usage(code).modules(package)))
    edition = blobs.digest(b"%d %r" % (runs, path), usable)
    search_path = None if folders is None else tuple(map(str, folders))
    source = Source(name, usable, path, search_path, edition, instance, edited, imports)
    return Reading(source, code, text.defined_names(usable) if module else frozenset(), module, stamp, runs)


@functools.lru_cache(16)
def blob(sources: tuple[Source, ...]) -> Blob:
    data = pickle.dumps(sources, 5)
    return Blob(blobs.digest(data), data)
