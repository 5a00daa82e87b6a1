"""What dask's workers and nannies run."""

import os
import signal
import time
from typing import Any

from safeexec._protocol import inputs
from safeexec._serialize.loading import blob_cache
from safeexec._system import framing
from safeexec._system.tables import LRU
from safeexec._worker import run
from safeexec._worker.serving import BATCH_SECONDS

# By the key of a dask task: True once it has started, and False if it must not.
_started: dict[str, bool] = {}
_finished: LRU[str, bool] = LRU(1024)
# Blobs that came ahead of their task, held until it runs.
_early: LRU[str, Any] = LRU(64)


def run_requests(key: str, requests: list[bytes], blobs: bytes, *values: Any) -> list[bytes]:
    """The replies to the first of `requests`, up to all of them. `values` stand for their dask futures."""
    if not _started.setdefault(key, True):
        return []
    deadline, replies = time.perf_counter() + BATCH_SECONDS, []
    try:
        with inputs.given(values):
            for request in requests:
                replies.append(run(request, blobs))
                if time.perf_counter() > deadline:
                    break
    finally:
        _early.discard(key)
        _finished.put(key, True)
        del _started[key]
    return replies


def withdraw(keys: list[str]) -> list[str]:
    """Those of `keys` that have not started here, and now never will."""
    return [key for key in keys if not _finished.get(key) and not _started.setdefault(key, False)]


def preload(key: str, blobs: bytes) -> None:
    if blobs:
        _early.put(key, blob_cache.shared().receive(framing.unpack(blobs)))


def kill_worker(dask_worker: Any) -> None:
    """Given the nanny, which then starts another. Asking the worker to close would wait for its task."""
    os.kill(dask_worker.pid, signal.SIGKILL)
