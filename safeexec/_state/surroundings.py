"""The state around a call: the import path, the directory, the environment, and what becomes of warnings."""

import contextlib
import copy
import functools
import importlib
import os
import pickle
import sys
import warnings
from typing import Any, NamedTuple

from safeexec._errors import SafeExecWarning
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state import environment
from safeexec._state.pickled_values import Value
from safeexec._system import this_process

# As in `warnings.filters`, but with the category's module and name, so that workers need not import it.
Filter = tuple[str, Any, tuple[str, str], Any, int]

_NUMPY_DEFAULTS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_DEFAULT_FILTERS = [
    ("default", None, DeprecationWarning, "__main__", 0),
    *(("ignore", None, each, None, 0) for each in (DeprecationWarning, PendingDeprecationWarning)),
    *(("ignore", None, each, None, 0) for each in (ImportWarning, ResourceWarning)),
]


class Surroundings(NamedTuple):
    driver: str  # the name of its process
    path: tuple[list[str], list[str]]  # the user's entries before the standard library, and after it
    directory: str | None
    has_moved: bool  # whether the driver has changed its directory
    environment: environment.Changes
    filters: list[Filter]
    numpy_errors: dict[str, str] | None  # None for NumPy's defaults
    numpy_handler: bytes | None


# On the driver


def directory_now() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


def stamp() -> list[Any]:
    """Equal to a copy of an earlier one if nothing has changed. NumPy's errors lie in the context."""
    return [sys.path, warnings.filters, environment.table(), directory_now()]


def numpy_errors() -> dict[str, Any] | None:
    """The arguments of `np.errstate` that are in force on this thread, or None for NumPy's defaults."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not hasattr(numpy, "geterr"):
        return None
    errors = numpy.geterr()
    return None if errors == _NUMPY_DEFAULTS else errors | {"call": numpy.geterrcall()}


def errstate(errors: dict[str, Any] | None) -> contextlib.AbstractContextManager[Any]:
    if errors is None:
        return contextlib.nullcontext()
    import numpy

    return numpy.errstate(**errors)


def _path() -> tuple[list[str], list[str]]:
    """Workers have libraries of their own, perhaps for another environment."""
    standard = os.path.dirname(os.__file__)
    entries = [os.fspath(entry) for entry in sys.path if isinstance(entry, str | os.PathLike)]
    split = entries.index(standard) if standard in entries else len(entries)
    installed = (
        standard,
        *(os.path.join(prefix, "lib", "python") for prefix in (sys.prefix, sys.base_prefix)),
    )
    before, after = (
        [entry for entry in part if not entry.startswith(installed) and not entry.endswith("-packages")]
        for part in (entries[:split], entries[split:])
    )
    return before, after


class Recorder:
    """Gives the blob of this thread's surroundings."""

    def __init__(self) -> None:
        self._first_directory, self._has_moved = directory_now(), False
        self._latest: tuple[tuple[Any, ...], Blob] | None = None

    def blob(self) -> Blob:
        directory, changes, errors = directory_now(), environment.recorder.changes(), numpy_errors()
        now = list(sys.path), list(warnings.filters), directory, errors, changes, this_process.token()
        latest = self._latest
        if latest is None or latest[0] != now:
            self._has_moved = self._has_moved or directory != self._first_directory
            data = pickle.dumps(self._describe(now[1], directory, errors, changes), 5)
            latest = self._latest = now, Blob(blobs.digest(data), data)
        return latest[1]

    def _describe(
        self, filters: list[Any], directory: str | None, errors: Any, changes: environment.Changes
    ) -> Surroundings:
        for default in reversed(_DEFAULT_FILTERS):  # They would override what only a worker has set.
            filters = filters[:-1] if filters[-1:] == [default] else filters
        named = [
            (action, message, (each.__module__, each.__qualname__), module, line)
            for action, message, category, module, line in filters
            for each in (category if isinstance(category, tuple) else (category,))
        ]
        modes = errors and {name: mode for name, mode in errors.items() if name != "call"}
        handler = Value(errors["call"]).data if errors and errors["call"] is not None else None
        return Surroundings(
            this_process.name(), _path(), directory, self._has_moved, changes, named, modes, handler
        )


recorder = Recorder()


# On a worker


class _ByName(type):
    """The metaclass of a stand-in for a category of warning, which the worker may not have imported."""

    named: tuple[str, str]

    def __subclasscheck__(cls, category: type) -> bool:
        found = (
            (each.__module__.replace("__mp_main__", "__main__"), each.__qualname__)
            for each in category.__mro__
        )
        return cls.named in found


@functools.lru_cache(1024)
def _category(module: str, name: str) -> Any:
    built_in = vars(sys.modules["builtins"]).get(name) if module == "builtins" else None
    return built_in or _ByName(name, (Warning,), {"named": (module, name), "__module__": module})


class WorkerSurroundings:
    """The driver's, beside what the worker set for itself."""

    def __init__(self, *, forked: bool) -> None:
        """`forked` says that the present filters are a driver's, and not this worker's own."""
        self._adopted: Surroundings | None = None
        self._environment = environment.WorkerEnvironment()
        self._added_path: list[str] = []
        self._added_filters: list[Any] = []
        self._inherited_filters = [each for each in warnings.filters if each[0] != "ignore"] if forked else []
        self._filters: list[Any] = []
        self._own_directory: str | None = None
        self._directory: str | None = None
        self._missing: set[str] = set()
        self._stamp: list[Any] = []  # as it was after the last change here

    def adopt(self, wanted: Surroundings) -> None:
        if wanted is self._adopted and stamp() == self._stamp:
            return
        previous, self._adopted = self._adopted, wanted
        if wanted.environment or (previous and previous.environment):
            self._environment.adopt(wanted.environment, wanted.driver)
        if wanted is not previous or warnings.filters != self._filters:
            self._adopt_filters(wanted)
        if wanted is not previous:
            if previous is None or wanted.path != previous.path:
                self._adopt_path(*wanted.path)
            if previous is None:
                self._keep_directory()
            self._choose_directory(wanted)
        if self._directory is not None and self._directory != directory_now():
            self._enter(self._directory)
        self._stamp = list(map(copy.copy, stamp()))

    def keep_as_initialized(self) -> None:
        self._stamp = []
        self._environment.keep_as_initialized()
        self._keep_directory()

    def _keep_directory(self) -> None:
        """Take the present directory as the worker's own."""
        self._own_directory = directory_now()
        if self._adopted is not None:
            self._choose_directory(self._adopted)

    def _choose_directory(self, wanted: Surroundings) -> None:
        stays = wanted.directory is None or (not wanted.has_moved and environment.is_child_of(wanted.driver))
        self._directory = self._own_directory if stays else wanted.directory

    def _enter(self, directory: str) -> None:
        try:
            os.chdir(directory)
        except OSError as error:
            if directory != self._own_directory and self._own_directory is not None:
                self._directory = self._own_directory
                self._enter(self._own_directory)
                if directory not in self._missing:
                    self._missing.add(directory)
                    warnings.warn(
                        f"A worker cannot enter the driver's directory {directory} ({error.strerror}), so "
                        "tasks there run in the worker's own. Give them paths that exist on its host.",
                        SafeExecWarning,
                        stacklevel=1,
                    )

    def _adopt_path(self, before: list[str], after: list[str]) -> None:
        own = [entry for entry in sys.path if entry not in (*self._added_path, *before, *after)]
        self._added_path = [*before, *after]
        sys.path[:] = [*before, *own, *after]
        importlib.invalidate_caches()

    def _adopt_filters(self, wanted: Surroundings) -> None:
        foreign = set(map(id, (*self._added_filters, *self._inherited_filters)))
        own = [each for each in warnings.filters if id(each) not in foreign]
        self._added_filters = [
            (act, text, _category(*name), *rest) for act, text, name, *rest in wanted.filters
        ]
        self._filters = [*self._added_filters, *own]
        warnings.resetwarnings()  # This also makes it forget which warnings it has shown.
        warnings.filters[:] = self._filters  # type: ignore[index]
