"""Readying a worker process, and putting the driver's state in force there for each task."""

import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Mapping
from typing import Any, Self

from safeexec._compat import cotengra, jax_presence, loky, registries
from safeexec._errors import VersionError
from safeexec._protocol import messages
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.reducers import shipped_reducers
from safeexec._state import Header, values
from safeexec._state.modules.manifest import Manifest
from safeexec._state.surroundings import Surroundings, errstate
from safeexec._system import this_process
from safeexec._system.forks import PerProcess
from safeexec._telemetry.recording import Snapshot
from safeexec._worker import jax_settings
from safeexec._worker.imports import when_imported
from safeexec._worker.module_variables import OwnModules
from safeexec._worker.registrations import Registrar
from safeexec._worker.surroundings import Environment, is_child_of


class _Host(PerProcess):
    """The state of this worker's process, which the tasks on its threads share."""

    def __init__(self) -> None:
        self._forked = False
        super().__init__()
        self._forked = True  # for the next `renew`

    def renew(self) -> None:
        self.jax = jax_settings.JaxSettings()
        self.environment = Environment(forked=self._forked)
        self.modules = OwnModules(forked=self._forked)
        self.registrar = Registrar()
        self.changed = threading.Condition()
        self.running: list[Scope] = []
        self.pool_reducers: loky.Reducers = {}
        self._is_prepared = False
        self._preparing = threading.Lock()

    def prepare(self) -> None:
        if self._is_prepared:
            return
        with self._preparing:
            if not self._is_prepared:
                loky.keep_this_worker()
                self.pool_reducers = loky.result_reducers()
                # Otherwise a task could not start processes on dask, nor spawn them on loky.
                multiprocessing.current_process().daemon = False
                if (multiprocessing.get_start_method(allow_none=True) or "").startswith("loky"):
                    multiprocessing.set_start_method("spawn", force=True)
                when_imported(cotengra.PARALLEL_MODULE, cotengra.mark_as_worker)
                when_imported("jax", self.jax.on_import)
                for package in registries.PACKAGES:
                    when_imported(package, self.registrar.register)
                self._is_prepared = True


_host = _Host()


class Scope:
    """Puts the driver's state in force for one request. In the driver's own process most of it already is."""

    def __init__(self, request: messages.Request, entries: Mapping[bytes, Entry], *, is_worker: bool) -> None:
        self._request, self._entries, self._is_worker = request, entries, is_worker
        self._keys = keys = Header._make(request.state)
        self._surroundings: Surroundings = entries[keys.surroundings].value()
        self._manifest: Manifest | None = entries[keys.modules].value() if keys.modules else None
        jax: Any = entries[keys.jax].value() if keys.jax else (None, None, None)
        self._jax_version, self._devices, self._pickled_snapshot = jax
        self._snapshot: Snapshot | None = None
        self._errstate: contextlib.AbstractContextManager[None] | None = None
        self._process = this_process.token()

    def result_reducers(self) -> loky.Reducers:
        """Those that the driver registered, and those of the pool that this worker belongs to."""
        key = self._keys.reducers
        return (shipped_reducers.unpack(self._entries[key].data) if key else {}) | _host.pool_reducers

    def __enter__(self) -> Self:
        if self._is_worker:
            _host.prepare()
            with _host.changed:
                while any(map(self._conflicts_with, _host.running)):
                    _host.changed.wait()
                _host.running.append(self)
            _host.jax.enter(self._request, self._devices, is_child=is_child_of(self._surroundings.driver))
        elif jax_presence.imported():
            from safeexec._jax import monitor

            monitor.install()
        return self

    def _conflicts_with(self, other: "Scope") -> bool:
        """Whether the two need different values of something that the whole process shares."""
        mine, theirs = self._surroundings, other._surroundings
        if mine.directory != theirs.directory or self._keys.registrations != other._keys.registrations:
            return True
        if self._manifest is None or other._manifest is None or self._keys.modules == other._keys.modules:
            return False
        keys = other._manifest.keys
        return any(keys.get(place, key) != key for place, key in self._manifest.keys.items())

    def __exit__(self, *exception: object) -> None:
        if self._errstate is not None:
            self._errstate.__exit__(None, None, None)
        if self._is_worker and self._process is this_process.token():
            with _host.changed:
                try:
                    if self._request.initializer:
                        _host.modules.keep_changes()
                        _host.environment.keep_directory()
                finally:
                    _host.running.remove(self)
                    _host.changed.notify_all()
            _host.jax.leave()

    def prepare(self) -> None:
        """Called before anything of the task is loaded. What it raises is reported as a failure to load."""
        self.check()
        if self._pickled_snapshot:
            self._snapshot = jax_settings.snapshot(self._pickled_snapshot)
        if self._is_worker:
            with _host.changed:
                self._adopt()
        if self._surroundings.numpy_errors:
            handler = self._surroundings.numpy_handler
            block = errstate(self._surroundings.numpy_errors | {"call": handler and values.load(handler)})
            block.__enter__()
            self._errstate = block

    def _adopt(self) -> None:
        keys, entries = self._keys, self._entries
        _host.environment.adopt(self._surroundings)
        if keys.modules and not _host.modules.is_in_force(keys.modules):
            with self.settings():  # A module's top level may use JAX.
                if _host.modules.adopt(keys.modules, entries[keys.modules]):
                    _host.registrar.adopt(None, [])  # Its entries may name the old functions.
        _host.registrar.adopt(
            keys.registrations, entries[keys.registrations].value() if keys.registrations else []
        )

    def settings(self) -> contextlib.AbstractContextManager[None]:
        """Entered around loading and calling, and again between the two if the load imported a module."""
        if self._is_worker:
            return _host.jax.applied(self._snapshot)
        return jax_settings.on_this_thread(self._snapshot, pinned=True)

    def check(self) -> None:
        """Raise or warn if this worker's JAX, which the task may have imported, is not the driver's."""
        if self._jax_version and jax_presence.imported():
            driver, worker = self._jax_version, sys.modules["jax"].__version__
            if driver != worker and driver.split(".")[:2] != worker.split(".")[:2]:
                raise VersionError(
                    f"The driver has JAX {driver} but worker {this_process.name()} has JAX {worker}, and "
                    f"their defaults and formats differ. Install jax=={driver} on the workers."
                )
            if self._is_worker:
                _host.jax.check_devices(self._devices)
