"""Readying a worker process, and putting the driver's JAX settings in force there."""

import contextlib
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any, Self

from safeexec._compat import cotengra, jax_presence, loky
from safeexec._errors import VersionError
from safeexec._protocol import messages
from safeexec._serialize.blob_cache import Entry
from safeexec._system import this_process
from safeexec._system.framing import Chunk
from safeexec._telemetry.recording import Snapshot
from safeexec._worker.imports import when_imported

_AS_THEY_ARE = contextlib.nullcontext()


class _Host:
    """JAX's settings are adopted by the whole process while one task runs alone, so that the threads it
    starts see them, and so that JAX need not be imported before the task does so itself. Tasks that overlap
    with it get theirs on their own threads.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._prepared = self._jax_ready = False
        self._tasks = 0
        self._request: messages.Request | None = None
        self._adopted: Snapshot | None = None
        self._original: tuple[list[Any], Snapshot] | None = None
        self._matching: tuple[Snapshot, list[Any]] | None = None

    def _prepare(self) -> None:
        with _preparing:
            if not self._prepared:
                loky.keep_this_worker()
                # Otherwise a task could not start processes on dask, nor spawn them on loky.
                multiprocessing.current_process().daemon = False
                if (multiprocessing.get_start_method(allow_none=True) or "").startswith("loky"):
                    multiprocessing.set_start_method("spawn", force=True)
                when_imported(cotengra.PARALLEL_MODULE, cotengra.mark_as_worker)
                when_imported("jax", self._on_jax)
                self._prepared = True

    def _on_jax(self) -> None:
        from safeexec._jax import config, monitor
        from safeexec._jax.shared_cache import shared_cache

        # It adds to the key of every trace, so a later import by some task would have them all made again.
        importlib.import_module("jax.extend")
        monitor.install()
        with self._lock:
            self._config, self._shared_cache = config, shared_cache
            self._jax_ready = True
            if self._request is not None:
                self._configure(self._request)
                self._adopt()

    def _configure(self, request: messages.Request) -> None:
        self._shared_cache.point_at(request.scratch, request.disk_cache, request.jax_cache)
        if request.state[0]:
            self._config.adopt_device_count(request.state[0][1])

    def _adopt(self) -> None:
        if self._adopted is None:
            return  # A driver without JAX has no settings, so those that a task's modules make must last.
        config = self._config
        values = config.raw_values()
        if self._original is None:
            last = self._matching
            self._original = values, last[0] if last and last[1] == values else config.snapshot()
        if self._matching is None or self._matching[0] is not self._adopted or self._matching[1] != values:
            config.adopt(self._adopted)
            if config.snapshot() == self._adopted:
                self._matching = self._adopted, config.raw_values()

    def enter(self, request: messages.Request) -> None:
        with self._lock:
            self._tasks += 1
            self._request = request
            if self._jax_ready and self._tasks == 1:
                self._configure(request)
        if not self._prepared:
            self._prepare()

    def leave(self) -> None:
        with self._lock:
            self._tasks -= 1
            if self._tasks == 0:
                self._request = self._adopted = None
                self._restore()

    def _restore(self) -> None:
        original, self._original = self._original, None
        if original is not None and self._config.raw_values() != original[0]:
            self._config.adopt(original[1])

    def settings(self, wanted: Snapshot | None) -> contextlib.AbstractContextManager[None]:
        with self._lock:
            alone = self._tasks == 1
            if alone:
                self._adopted = wanted
                if self._jax_ready:
                    self._adopt()
            if wanted is None or (wanted is self._adopted and not self._jax_ready):
                return _AS_THEY_ARE
            from_process = self._jax_ready and self._matching is not None and self._matching[0] is wanted
            if alone and from_process:
                return _AS_THEY_ARE
        from safeexec._jax import config

        return config.applied(wanted, pinned=not alone)


class _Driver:
    """Stands in for the host when an executor runs tasks in the driver's process, which must not change."""

    def enter(self, request: messages.Request) -> None:
        if jax_presence.imported():
            from safeexec._jax import monitor

            monitor.install()

    def leave(self) -> None:
        pass

    def settings(self, wanted: Snapshot | None) -> contextlib.AbstractContextManager[None]:
        if wanted is None:
            return _AS_THEY_ARE
        from safeexec._jax import config

        return config.applied(wanted, pinned=True)


_host, _preparing = _Host(), threading.Lock()


def _renew() -> None:
    global _host, _preparing
    _host, _preparing = _Host(), threading.Lock()


os.register_at_fork(after_in_child=_renew)


class Scope:
    """Puts the driver's state in force for one request."""

    def __init__(self, request: messages.Request, entries: Mapping[bytes, Entry], *, is_worker: bool) -> None:
        self._request, self._entries = request, entries
        self._host = _host if is_worker else _Driver()
        self._jax, reducers = request.state
        self._snapshot: Snapshot | None = None
        #: The driver's registered reducers, for the result.
        self.reducers: Chunk | None = entries[reducers].data if reducers else None

    def __enter__(self) -> Self:
        self._host.enter(self._request)
        return self

    def __exit__(self, *exception: object) -> None:
        self._host.leave()

    def prepare(self) -> None:
        """Called before anything of the task is loaded. What it raises is reported as a failure to load."""
        self.check()
        if self._jax:
            self._snapshot = self._entries[self._jax[2]].value()

    def settings(self) -> contextlib.AbstractContextManager[None]:
        """Entered around loading and calling, and again between the two if the load imported a module."""
        return self._host.settings(self._snapshot)

    def check(self) -> None:
        """Raise if this worker's JAX, which the task may have imported by now, is not the driver's."""
        if self._jax and jax_presence.imported():
            driver, worker = self._jax[0], sys.modules["jax"].__version__
            if driver != worker and driver.split(".")[:2] != worker.split(".")[:2]:
                raise VersionError(
                    f"The driver has JAX {driver} but worker {this_process.name()} has JAX {worker}, and "
                    f"their defaults and formats differ. Install jax=={driver} on the workers."
                )
