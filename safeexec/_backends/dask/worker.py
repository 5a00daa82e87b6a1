"""What dask's workers and nannies run."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from dask.sizeof import sizeof
from distributed import get_worker

from safeexec._compat import dask, stdlib
from safeexec._protocol import inputs
from safeexec._serialize.loading import blob_cache
from safeexec._system import framing
from safeexec._system.tables import LRU
from safeexec._worker import Hooks, serve

# A task waits for each of its log records to reach the scheduler, so that its death loses none. In a flood
# it spends only this much time and this share of its own on that, and the records go in parcels.
_FREE_SECONDS, _SHARE_OF_TIME = 0.5, 0.1
_PARCEL_BYTES = 1 << 17
_SECONDS_FOR_ROOM = 60  # The driver has gone if it takes nothing from its queue for so long.

# By the key of a dask task: True once it has started, and False if it must not.
_started: LRU[str, bool] = LRU(1 << 14)
_starting = threading.Lock()
# Blobs that came ahead of their task, held until it runs.
_early: LRU[str, Any] = LRU(64)
# The threads that tasks have left running, by the name of their executor's queue.
_left_running: dict[str, weakref.WeakSet[threading.Thread]] = collections.defaultdict(weakref.WeakSet)


class Answer(NamedTuple):
    reply: bytes | None  # None if the task was withdrawn
    has_queued_notices: bool = False
    has_left_threads: bool = False


class _NoticeQueue(Hooks):
    """Puts notices into a bounded queue on the scheduler, from which the driver takes them."""

    def __init__(self, name: str) -> None:
        self.last_parcel: Future[None] | None = None
        self._name = name
        self._worker: Any = get_worker()
        self._unsent, self._unsent_bytes = list[bytes](), 0
        self._lock, self._in_order = threading.RLock(), asyncio.Lock()
        self._started, self._waited = time.monotonic(), 0.0
        self._is_broken = False

    def send_notice(self, notice: bytes, level: int) -> bool:
        if self._is_broken:
            return False
        with self._lock:
            self._unsent.append(notice)
            self._unsent_bytes += len(notice)
            if len(self._unsent) == 1:
                self.last_parcel = asyncio.run_coroutine_threadsafe(
                    self._put(), self._worker.loop.asyncio_loop
                )
        now = time.monotonic()
        has_time = self._waited < _FREE_SECONDS + _SHARE_OF_TIME * (now - self._started)
        if has_time or level >= logging.ERROR or self._unsent_bytes > _PARCEL_BYTES:
            self.wait()
            self._waited += time.monotonic() - now
        return True

    def wait(self) -> None:
        if self.last_parcel is not None:
            try:
                self.last_parcel.result(2 * _SECONDS_FOR_ROOM)
            except Exception:
                self._is_broken = True

    async def _put(self) -> None:
        async with self._in_order:
            with self._lock:
                parcel, self._unsent, self._unsent_bytes = self._unsent, [], 0
            await dask.put_in_queue(self._worker, self._name, parcel, _SECONDS_FOR_ROOM)


@functools.cache
def _measure_without_drawing() -> None:
    """dask sizes a long list by a `random.sample`, at any moment, and so takes a seeded task's numbers."""

    def size(items: Sequence[Any]) -> int:
        some = items[:: 1 + len(items) // 11]
        return sys.getsizeof(items) + sum(map(sizeof, some)) * len(items) // max(1, len(some))

    sizeof.register((list, tuple), size)


def run(key: str, queue: str, request: bytes, blobs: bytes, *values: Any) -> tuple[Any, ...]:
    """The tuple of an `Answer`. `values` stand for the dask futures among the task's arguments."""
    with _starting:
        if _started.get(key) is False:
            return tuple(Answer(None))
        _started.put(key, True)
    _measure_without_drawing()
    notices, before = _NoticeQueue(queue), set(threading.enumerate())
    try:
        with inputs.given(values):
            reply = b"".join(serve(request, blobs, notices))
    finally:
        _early.discard(key)
    notices.wait()
    new = (thread for thread in threading.enumerate() if thread not in before)
    if left := [thread for thread in new if not (thread.daemon or stdlib.serves_an_executor(thread))]:
        _left_running[queue].update(left)
    return tuple(Answer(reply, notices.last_parcel is not None, bool(left)))


def withdraw(keys: list[str]) -> list[str]:
    """Those of `keys` that have not started here, and now never will."""
    with _starting:
        unstarted = [key for key in keys if not _started.get(key)]
        for key in unstarted:
            _started.put(key, False)
    return unstarted


def preload(key: str, blobs: bytes) -> None:
    if blobs:
        _early.put(key, blob_cache.shared().receive(framing.unpack(blobs)))


async def wait_for_threads(queue: str) -> None:
    """Closing the cluster, which usually comes next, would kill them."""
    threads = list(_left_running.pop(queue, ()))
    while any(thread.is_alive() for thread in threads):
        await asyncio.sleep(0.05)


async def kill_worker(address: str, dask_worker: Any) -> None:
    """Given the nanny, which then starts another. Asking the worker to close would wait for its task."""
    while dask.is_starting_worker(dask_worker):  # A death now would make the nanny give up.
        await asyncio.sleep(0.05)
    if dask_worker.worker_address == address and dask_worker.pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(dask_worker.pid, signal.SIGKILL)
