"""Giving a worker the driver's import path, directory and warning filters, beside what it set itself."""

import functools
import importlib
import multiprocessing
import os
import sys
import warnings
from typing import Any

from safeexec._errors import SafeExecWarning
from safeexec._state.surroundings import Surroundings, directory_now
from safeexec._system import this_process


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


@functools.lru_cache(16)
def is_child_of(driver: str) -> bool:
    """Whether that process started this one, which then began with its directory and environment."""
    parent = multiprocessing.parent_process()
    host = this_process.name().rpartition(":")[0]
    return driver in (f"{host}:{os.getppid()}", f"{host}:{parent and parent.pid}")


class Environment:
    def __init__(self, *, forked: bool) -> None:
        """`forked` says that the present filters are a driver's, and not this worker's own."""
        self._adopted: Surroundings | None = None
        self._added_path: list[str] = []
        self._added_filters: list[Any] = []
        self._inherited_filters = [each for each in warnings.filters if each[0] != "ignore"] if forked else []
        self._filters: list[Any] = []
        self._own_directory: str | None = None
        self._directory: str | None = None
        self._missing: set[str] = set()

    def adopt(self, wanted: Surroundings) -> None:
        previous, self._adopted = self._adopted, wanted
        if wanted is not previous or warnings.filters != self._filters:
            self._adopt_filters(wanted)
        if wanted is not previous:
            if previous is None or wanted.path != previous.path:
                self._adopt_path(*wanted.path)
            if previous is None:
                self.keep_directory()
            self._choose_directory(wanted)
        if self._directory is not None and self._directory != directory_now():
            self._enter(self._directory)

    def keep_directory(self) -> None:
        """Take the present directory as the worker's own."""
        self._own_directory = directory_now()
        if self._adopted is not None:
            self._choose_directory(self._adopted)

    def _choose_directory(self, wanted: Surroundings) -> None:
        stays = wanted.directory is None or (not wanted.has_moved and is_child_of(wanted.driver))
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
