"""Lets the workers of one host share executables, through JAX's persistent cache in a scratch folder."""

import contextlib
import fcntl
import itertools
import os
import threading
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from safeexec._jax import compat
from safeexec._system.this_process import cpu_signature

_FOLDER_OPTION = "jax_compilation_cache_dir"
_THRESHOLD_OPTION = "jax_persistent_cache_min_compile_time_secs"
_MAX_BYTES, _MAX_FILES = 2**30, 8192
_LOOKUPS_BETWEEN_TRIMS = 64


class _Thread(threading.local):
    claim: int | None = None


_thread = _Thread()
_lock = threading.Lock()
_lookups = itertools.count(1)
_scratch: str | None = None
_folder: str | None = None
_threshold = 0.0


def point_at(scratch: str | None) -> None:
    """Use `scratch` if this host has it, unless the user has chosen a cache folder."""
    global _scratch, _folder, _threshold
    if scratch == _scratch:
        return
    with _lock:
        _scratch = scratch
        if getattr(jax.config, _FOLDER_OPTION) != _folder:
            _folder = None
            return
        # JAX's keys cover the jaxlib version and the device kind, but not the CPU's features.
        folder = scratch and os.path.join(scratch, cpu_signature())
        try:
            if folder:
                Path(folder).mkdir(exist_ok=True)
        except OSError:
            folder = None
        if folder != _folder:
            if _folder is None:
                _threshold = getattr(jax.config, _THRESHOLD_OPTION)
            _folder = folder
            jax.config.update(_THRESHOLD_OPTION, 0.0 if folder else _threshold)
            jax.config.update(_FOLDER_OPTION, folder)
            compilation_cache.reset_cache()


def claim() -> None:
    """Wait while another worker compiles the program about to be looked up, and hold it off in turn."""
    folder = _folder
    key = compat.cache_key_in_progress() if folder else None
    if folder is None or key is None or _thread.claim is not None:
        return
    try:
        _thread.claim = os.open(os.path.join(folder, f"{key[-64:]}.lock"), os.O_CREAT | os.O_RDWR, 0o600)
    except OSError:
        point_at(None)  # The driver has gone and taken its folder along.
        return
    with contextlib.suppress(OSError):
        fcntl.flock(_thread.claim, fcntl.LOCK_EX)
        # A worker that was killed while it held the claim may have left half an entry. And an executable
        # from the cache cannot be serialised, which whoever compiles ahead of time may want to do.
        if os.pread(_thread.claim, 1, 0) == b"1" or compat.compiling_ahead_of_time():
            Path(folder, f"{key}-cache").unlink(missing_ok=True)
        os.pwrite(_thread.claim, b"1", 0)
        if next(_lookups) % _LOOKUPS_BETWEEN_TRIMS == 0:
            _trim(folder)


def release() -> None:
    descriptor, _thread.claim = _thread.claim, None
    if descriptor is not None:
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, b"0", 0)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _trim(folder: str) -> None:
    with os.scandir(folder) as entries:
        newest_first = sorted(entries, key=lambda entry: -entry.stat().st_mtime)
    size = 0
    for count, entry in enumerate(newest_first):
        size += entry.stat().st_size
        if count >= _MAX_FILES or size > _MAX_BYTES:
            os.unlink(entry.path)
