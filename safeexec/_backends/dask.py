"""A dask cluster, with each task pinned to the worker that the router chose."""

import asyncio
import contextlib
import functools
import queue
import threading
import uuid
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

import dask.config
from distributed import KilledWorker

from safeexec._backends.lanes import Listener
from safeexec._errors import ShutdownError
from safeexec._system.framing import Chunk
from safeexec._system.scratch_folder import Scratch
from safeexec._worker import run, run_while_quick
from safeexec._worker.serving import preload, release

_POLL_SECONDS = 0.25
_MAX_IN_GRAPH = 1 << 20  # dask warns of large graphs, so larger requests are scattered
_CLOSED = "The dask client is closed. Wrap an open client, and collect results before closing it."


class DaskLanes:
    """All calls to the client are made on its event loop, where none of them holds up another."""

    advice = "Look in that worker's log. The limit is dask's distributed.scheduler.allowed-failures."
    quick_seconds = 0.02
    prefetch = 64

    def __init__(self, client: Any, *, owns: bool) -> None:
        self.retries = int(dask.config.get("distributed.scheduler.allowed-failures"))
        self._client, self._owns = client, owns
        self._slots: dict[str, int] = {}
        self._gates: dict[str, asyncio.Lock] = {}
        self._greeted: set[str] = set()
        self._calls: dict[Future[Any], str] = {}
        self._deliveries: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._demand: Any = None
        self._piles: dict[str, list[tuple[Any, bytes]]] = {}
        self._piling = threading.Lock()

    @property
    def workers(self) -> int:
        slots = self._slots or ({} if self._client.asynchronous else self._client.nthreads())
        return max(1, sum(slots.values()))

    def start(self, listener: Listener, scratch: Scratch, owner: bytes) -> None:
        self._listener, self._owner = listener, owner
        self._loop = self._client.loop.asyncio_loop
        for target in (self._watch, self._deliver):
            self._threads.append(threading.Thread(target=target, name="safeexec-dask", daemon=True))
            self._threads[-1].start()

    def check_open(self) -> None:
        if self._client.status in ("closing", "closed"):
            raise ShutdownError(_CLOSED)

    def _on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise ShutdownError(_CLOSED) from None

    def _watch(self) -> None:
        """Follow the workers. dask itself would wait for ever for the one that a task is pinned to."""
        asking: Future[Any] | None = None
        try:
            while not self._stopped.is_set():
                self.check_open()
                asking = asking or self._on_loop(self._members())
                with contextlib.suppress(TimeoutError):
                    slots, asking = asking.result(_POLL_SECONDS), None
                    self._update(self._slots if slots is None else slots)
                    self._stopped.wait(_POLL_SECONDS)
        except (ShutdownError, CancelledError):
            self._listener.broken(ShutdownError(_CLOSED))
        except Exception as error:
            self._listener.broken(error)

    async def _members(self) -> dict[str, int] | None:
        try:
            return dict(await self._client.nthreads(asynchronous=True))
        except Exception:  # The client reconnects, or closes and is then seen to have.
            return None

    def _update(self, slots: dict[str, int]) -> None:
        before, self._slots = self._slots, slots
        for worker in before.keys() - slots.keys():
            for call, address in self._calls.copy().items():
                if address == worker:
                    call.cancel()
            self._gates.pop(worker, None)
            self._piles.pop(worker, None)
            self._greeted.discard(worker)
            self._listener.left(worker, f"dask worker {worker} left the cluster", None)
        for worker in sorted(slots.keys() - before.keys()):
            self._demand = None
            self._listener.joined(worker, slots[worker])

    def _deliver(self) -> None:
        """Results are loaded, and callbacks run, off the event loop."""
        while delivery := self._deliveries.get():
            delivery()
            del delivery

    def hold(self, chunks: Sequence[Chunk]) -> Any:
        return b"".join(chunks)

    def send(self, worker: Any, ticket: Any, request: Any, blobs: Sequence[Chunk], together: bool) -> None:
        self._begin(worker, self._call(worker, [(ticket, request)], b"".join(blobs), together))

    def send_repeat(self, worker: Any, ticket: Any, request: Any) -> None:
        """Those that pile up before the event loop gets to them share the cost of one dask task."""
        if len(request) > _MAX_IN_GRAPH // self.prefetch:
            self.send(worker, ticket, request, (), False)
            return
        with self._piling:
            pile = self._piles.setdefault(worker, [])
            pile.append((ticket, request))
            if len(pile) == 1:
                self._begin(worker, self._call_pile(worker))

    def _begin(self, worker: str, coroutine: Coroutine[Any, Any, None]) -> None:
        call = self._on_loop(coroutine)
        self._calls[call] = worker
        call.add_done_callback(self._calls.pop)

    async def _call_pile(self, worker: str) -> None:
        with self._piling:
            pile = self._piles.pop(worker, [])
        await self._call(worker, pile, b"", False)

    async def _call(self, worker: str, jobs: list[tuple[Any, bytes]], blobs: bytes, together: bool) -> None:
        listener, deliver = self._listener, self._deliveries.put
        try:
            messages = await self._run(worker, [request for _, request in jobs], blobs, together)
        except (OSError, KilledWorker, CancelledError, asyncio.CancelledError, KeyError) as error:
            if (this := asyncio.current_task()) and this.cancelling():
                raise
            # Most likely the worker has left, and the watcher will cancel this once it has seen that.
            await asyncio.sleep(8 * _POLL_SECONDS)
            for ticket, _ in jobs:
                deliver(functools.partial(listener.lost, worker, ticket, f"dask reported {error!r}"))
        except Exception as error:
            error.add_note(f"Dask worker {worker} could not call safeexec. Is it installed there?")
            for ticket, _ in jobs:
                deliver(functools.partial(listener.failed, worker, ticket, error))
        else:
            for (ticket, _), message in zip(jobs, messages, strict=False):
                deliver(functools.partial(listener.replied, worker, ticket, message))
            for ticket, _ in reversed(jobs[len(messages) :]):
                listener.handed_back(worker, ticket)

    async def _run(self, worker: str, requests: list[bytes], blobs: bytes, together: bool) -> list[bytes]:
        client = self._client
        # A later task must not overtake the blobs that it counts on.
        async with self._gates.setdefault(worker, asyncio.Lock()):
            ahead = b"" if together else blobs
            # A direct call also fails cleanly where a task would take the worker down.
            if ahead or worker not in self._greeted:
                await client.run(preload, ahead, self._owner, workers=[worker])
                self._greeted.add(worker)
        several = len(requests) > 1
        args = [await self._argument(data, worker) for data in requests + [blobs] * together]
        key = f"safeexec-{uuid.uuid4().hex}"
        future = client.submit(run_while_quick if several else run, *args, key=key, workers=[worker])
        try:
            result = await client.gather(future, asynchronous=True)
        finally:
            future.release()
        return list(result) if several else [result]

    async def _argument(self, data: bytes, worker: str) -> Any:
        if len(data) <= _MAX_IN_GRAPH:
            return data
        (scattered,) = await self._client.scatter([data], workers=[worker], hash=False, asynchronous=True)
        return scattered

    def starved(self) -> None:
        """An adaptive cluster starts workers only for tasks that its scheduler can see."""
        if self._demand is None and self._client.status == "running":
            self._demand = self._client.submit(int, key=f"safeexec-{uuid.uuid4().hex}", pure=False)

    async def _release(self) -> None:
        await self._client.run(release, self._owner, workers=list(self._greeted), on_error="ignore")

    def close(self, *, kill: bool) -> None:
        self._stopped.set()
        self._deliveries.put(None)
        self._demand = None
        with contextlib.suppress(Exception):
            for call in self._calls.copy():
                call.cancel()
            if self._owns and self._greeted and not self._client.asynchronous:
                self.check_open()
                self._on_loop(self._release()).result(timeout=2)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
