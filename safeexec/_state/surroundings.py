"""The state around a call: the import path, the directory, and what becomes of warnings."""

import contextlib
import os
import pickle
import sys
import warnings
from typing import Any, NamedTuple

from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state.values import Value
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
    filters: list[Filter]
    numpy_errors: dict[str, str] | None  # None for NumPy's defaults
    numpy_handler: bytes | None


def directory_now() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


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
    """Gives the blob of this thread's surroundings, made anew only when they have changed."""

    def __init__(self) -> None:
        self._first_directory, self._has_moved = directory_now(), False
        self._latest: tuple[tuple[Any, ...], Blob] | None = None

    def blob(self, errors: dict[str, Any] | None) -> Blob:
        directory, latest = directory_now(), self._latest
        if latest is None or latest[0] != (
            sys.path,
            warnings.filters,
            directory,
            errors,
            this_process.token(),
        ):
            seen = list(sys.path), list(warnings.filters), directory, errors, this_process.token()
            self._has_moved = self._has_moved or directory != self._first_directory
            data = pickle.dumps(self._describe(seen[1], directory, errors), 5)
            latest = self._latest = seen, Blob(blobs.digest(data), data)
        return latest[1]

    def _describe(self, filters: list[Any], directory: str | None, errors: Any) -> Surroundings:
        for default in reversed(_DEFAULT_FILTERS):  # They would override what only a worker has set.
            filters = filters[:-1] if filters[-1:] == [default] else filters
        named = [
            (action, message, (each.__module__, each.__qualname__), module, line)
            for action, message, category, module, line in filters
            for each in (category if isinstance(category, tuple) else (category,))
        ]
        modes = errors and {name: mode for name, mode in errors.items() if name != "call"}
        handler = Value(errors["call"]).data if errors and errors["call"] is not None else None
        return Surroundings(this_process.name(), _path(), directory, self._has_moved, named, modes, handler)


recorder = Recorder()
