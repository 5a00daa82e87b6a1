"""The environment variables that the driver has set or deleted. What it inherited never leaves it."""

import contextlib
import enum
import functools
import multiprocessing
import os
import re
from pathlib import Path
from typing import Any

from safeexec._system import this_process

# A worker's own devices, threads and place in its cluster.
_OF_THE_WORKER = re.compile(
    r".*_VISIBLE_(DEVICES|CHIPS)|(OMP|KMP|GOMP|XLA|PJRT|TPU|LIBTPU|DASK|MALLOC)_.*|CUDA_DEVICE_ORDER"
    r"|(OPENBLAS|GOTO|MKL|BLIS|VECLIB|NUMBA|NUMEXPR|RAYON|POLARS|TBB|TF|QUIMB|QULACS|JULIA)_.*THREADS"
    r"|JAX_(PLATFORMS|PLATFORM_NAME|NUM_CPU_DEVICES)|NPROC|PYTHONHASHSEED"
)


class Gone(enum.Enum):
    DELETED = enum.auto()
    RESTORED = enum.auto()  # The driver had changed it, and has put back what it inherited.


Changes = dict[str, str | Gone]


def _inherited(pid: int | str) -> dict[str, str] | None:
    """What a process was started with, unless the system does not say or a title has replaced that."""
    with contextlib.suppress(OSError, ValueError):
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")[:-1]
        return dict(entry.split("=", 1) for entry in entries)
    return None


_AT_START = found if (found := _inherited("self")) is not None else dict(os.environ)


def table() -> Any:
    """The dict behind `os.environ`, which is thirty times quicker to compare."""
    return getattr(os.environ, "_data", None) or dict(os.environ)


@functools.lru_cache(16)
def is_child_of(driver: str) -> bool:
    """Whether that process started this one, which then began with its directory and environment."""
    parent = multiprocessing.parent_process()
    host = this_process.name().rpartition(":")[0]
    return driver in (f"{host}:{os.getppid()}", f"{host}:{parent and parent.pid}")


# On the driver


class Recorder:
    def __init__(self) -> None:
        self._latest: tuple[object, Changes] = None, {}

    def changes(self) -> Changes:
        """A variable that has once differed is always listed, since a worker may have started meanwhile."""
        seen, changes = self._latest
        if table() != seen:
            seen, now = dict(table()), dict(os.environ)
            differing = (name for name in now | _AT_START if now.get(name) != _AT_START.get(name))
            names = (name for name in sorted({*changes, *differing}) if not _OF_THE_WORKER.fullmatch(name))
            changes = {
                name: Gone.RESTORED if now.get(name) == _AT_START.get(name) else now.get(name, Gone.DELETED)
                for name in names
            }
            self._latest = seen, changes
        return changes


recorder = Recorder()


# On a worker


class WorkerEnvironment:
    def __init__(self) -> None:
        self._own: dict[str, str | None] = {}  # what each variable was before a driver changed it
        self._wanted: Changes = {}
        self._values: dict[str, str | None] = {}
        # For each variable that an initializer set: the driver's value at that time, and the worker's.
        self._initialized: dict[str, tuple[str | Gone, str | None]] = {}

    def adopt(self, wanted: Changes, driver: str) -> None:
        if wanted != self._wanted:
            is_first, is_child = not self._own, is_child_of(driver)
            for name in wanted.keys() - self._own.keys():
                mine = self._own[name] = os.environ.get(name)
                # It started with the driver's value, so a wrapped pool's initializer has changed it.
                if is_first and is_child and wanted[name] == _AT_START.get(name) != mine:
                    self._initialized[name] = wanted[name], mine
            drivers = _inherited(driver.rpartition(":")[2]) if is_child else None
            self._wanted = wanted
            self._values = {name: self._value(name, drivers) for name in self._own}
        for name, value in self._values.items():  # An earlier task may have changed them.
            if os.environ.get(name) != value:
                os.environ.pop(name) if value is None else os.environ.update({name: value})

    def _value(self, name: str, inherited_by_driver: dict[str, str] | None) -> str | None:
        wanted = self._wanted.get(name)
        if name in self._initialized:
            if self._initialized[name][0] == wanted:
                return self._initialized[name][1]
            del self._initialized[name]
        if wanted is Gone.RESTORED and inherited_by_driver is not None:
            return inherited_by_driver.get(name)
        return wanted if isinstance(wanted, str) else None if wanted is Gone.DELETED else self._own[name]

    def keep_as_initialized(self) -> None:
        for name, wanted in self._wanted.items():
            if (mine := os.environ.get(name)) != self._values[name]:
                self._initialized[name], self._values[name] = (wanted, mine), mine
