"""Putting the driver's JAX settings and its choice of devices in force on a worker."""

import contextlib
import functools
import importlib
import os
import sys
import threading
import warnings
from typing import Any

from safeexec._compat import jax_presence
from safeexec._errors import SafeExecWarning
from safeexec._protocol import messages
from safeexec._state import values
from safeexec._state.jax_settings import PLATFORMS_VARIABLE, Devices
from safeexec._telemetry.recording import Snapshot

AS_THEY_ARE = contextlib.nullcontext()


@functools.lru_cache(64)
def snapshot(data: bytes) -> Snapshot:
    """The same object each time."""
    return values.load(data)  # type: ignore[no-any-return]


class JaxSettings:
    """They are adopted by the whole process while one task runs alone, so that the threads it starts see
    them, and so that JAX need not be imported before the task does so itself. Tasks that overlap with it get
    theirs on their own threads.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_ready = False
        self._tasks = 0
        self._request: messages.Request | None = None
        self._devices: tuple[Devices, bool] | None = None
        self._checked: set[Devices] = set()
        self._adopted: Snapshot | None = None
        self._original: tuple[list[Any], Snapshot] | None = None
        self._matching: tuple[Snapshot, list[Any]] | None = None

    def on_import(self) -> None:
        from safeexec._jax import config, monitor
        from safeexec._jax.shared_cache import shared_cache

        # It adds to the key of every trace, so a later import by some task would have them all made again.
        importlib.import_module("jax.extend")
        monitor.install()
        with self._lock:
            self._config, self._shared_cache = config, shared_cache
            self._is_ready = True
            if self._request is not None:
                self._configure(self._request)
                self._adopt()

    def enter(self, request: messages.Request, devices: Devices | None, *, is_child: bool) -> None:
        """`is_child` says that the driver started this worker."""
        with self._lock:
            self._tasks += 1
            self._request, self._devices = request, devices and (devices, is_child)
            if self._is_ready and self._tasks == 1:
                self._configure(request)

    def leave(self) -> None:
        with self._lock:
            self._tasks -= 1
            if self._tasks == 0:
                self._request = self._adopted = None
                original, self._original = self._original, None
                if original is not None and self._config.raw_values() != original[0]:
                    self._config.adopt(original[1])

    def _configure(self, request: messages.Request) -> None:
        self._shared_cache.point_at(request.scratch, request.disk_cache, request.jax_cache)
        if self._devices and self._devices[0] not in self._checked and not jax_presence.started():
            devices, is_child = self._devices
            # A cluster's workers are often meant to have the accelerators that its driver lacks.
            platforms = devices.platforms if is_child and not _has_own_platforms(devices) else None
            self._config.choose_devices(platforms, devices.cpu_count)

    def check_devices(self, devices: Devices) -> None:
        """Warn, once, if JAX has started here with other devices than the driver chose."""
        if devices in self._checked or not jax_presence.started():
            return
        self._checked.add(devices)
        jax, problems = sys.modules["jax"], []
        if devices.platforms and not _has_own_platforms(devices):
            wanted, found = devices.platforms.split(",")[0], jax.default_backend()
            if _GPU.get(wanted, wanted) != _GPU.get(found, found):
                problems.append((f"the platform {wanted!r}", repr(found), PLATFORMS_VARIABLE))
        with contextlib.suppress(RuntimeError):  # It has no CPU platform.
            if devices.cpu_count and devices.cpu_count != (count := jax.local_device_count("cpu")):
                problems.append((f"{devices.cpu_count} CPU devices", str(count), "JAX_NUM_CPU_DEVICES"))
        for wanted, found, variable in problems:
            warnings.warn(
                f"The driver chose {wanted} for JAX, but a worker has {found}, which cannot change once "
                f"JAX has started. Choose before the first task, or set {variable} for the workers.",
                SafeExecWarning,
                stacklevel=1,
            )

    def _adopt(self) -> None:
        if self._adopted is None:
            return  # A driver without JAX has no settings, so those that a task's modules make must last.
        config = self._config
        raw = config.raw_values()
        if self._original is None:
            last = self._matching
            self._original = raw, last[0] if last and last[1] == raw else config.snapshot()
        if self._matching is None or self._matching[0] is not self._adopted or self._matching[1] != raw:
            config.adopt(self._adopted)
            if config.snapshot() == self._adopted:
                self._matching = self._adopted, config.raw_values()

    def applied(self, wanted: Snapshot | None) -> contextlib.AbstractContextManager[None]:
        with self._lock:
            alone = self._tasks == 1
            if alone:
                self._adopted = wanted
                if self._is_ready:
                    self._adopt()
            if wanted is None or (wanted is self._adopted and not self._is_ready):
                return AS_THEY_ARE
            if alone and self._is_ready and self._matching is not None and self._matching[0] is wanted:
                return AS_THEY_ARE
        return on_this_thread(wanted, pinned=not alone)


_GPU = {"cuda": "gpu", "rocm": "gpu"}


def _has_own_platforms(devices: Devices) -> bool:
    return os.environ.get(PLATFORMS_VARIABLE) not in (None, devices.platforms_variable, devices.platforms)


def on_this_thread(wanted: Snapshot | None, *, pinned: bool) -> contextlib.AbstractContextManager[None]:
    if wanted is None:
        return AS_THEY_ARE
    from safeexec._jax import config

    return config.applied(wanted, pinned=pinned)
