"""The back end for a dask `Client`. Calls to it are made on its event loop, where none holds up another."""

import asyncio
import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any

import dask.config
from dask.base import annotate
from distributed import KilledWorker

from safeexec._backends.base import Backend, Roster
from safeexec._backends.dask import placement, remote
from safeexec._backends.dask.demand import Demand, new_key
from safeexec._backends.futures import SlimFuture
from safeexec._compat.dask import describe_workers
from safeexec._errors import (
    InputError,
    ShutdownError,
    TaskInterruptedError,
    UnsupportedError,
    WorkerDiedError,
)
from safeexec._system.locks import Lock

_POLL_SECONDS = 0.25
_SECONDS_TO_RETURN = 60  # how long a worker that has left may take to be replaced
_MAX_IN_GRAPH = 1 << 18  # dask warns of large graphs, so larger blobs go ahead of their task
_CLOSED = "The dask client is closed. Wrap an open client, and collect results before closing it."
_NO_NANNY = "{} ends a worker's process, so it needs dask workers that run under a nanny."


@dataclasses.dataclass(eq=False)
class _DaskTask:
    """One task of dask's, which carries one request or a run of quick ones."""

    worker: str
    key: str
    futures: list[SlimFuture[Any]]
    requests: list[bytes]
    blobs: bytes = b""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    inputs: Sequence[Any] = ()
    coroutine: Future[None] | None = None


class DaskBackend(Backend):
    quick_seconds, prefetch = 0.02, 64

    def __init__(self, client: Any, options: Mapping[str, Any]) -> None:
        super().__init__(client)
        self.retries = int(dask.config.get("distributed.scheduler.allowed-failures"))
        self._options = options
        self._members: dict[str, dict[str, Any]] = {}
        self._departed: dict[str, tuple[float, dict[str, Any]]] = {}
        self._killed: set[str] = set()
        self._gates: dict[str, asyncio.Lock] = {}
        self._greeted: set[str] = set()
        self._tasks: dict[_DaskTask, None] = {}
        self._unsent: dict[tuple[str, str], _DaskTask] = {}
        self._piling = Lock()
        self._chores: list[Future[Any]] = []
        self._deliveries: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    @property
    def workers(self) -> int:
        return max(1, sum(worker["nthreads"] for worker in self._known_workers().values()))

    def _known_workers(self) -> dict[str, dict[str, Any]]:
        members = self._members
        if not members and not self.executor.asynchronous:  # which is so on the event loop's own thread
            with contextlib.suppress(Exception):
                members = self._on_loop(describe_workers(self.executor)).result(_SECONDS_TO_RETURN)
        return members

    def check_open(self) -> None:
        if self.executor.status in ("closing", "closed"):
            raise ShutdownError(_CLOSED)

    def _on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        try:
            self.check_open()
            return asyncio.run_coroutine_threadsafe(coroutine, self.executor.loop.asyncio_loop)
        except RuntimeError:
            coroutine.close()
            raise ShutdownError(_CLOSED) from None

    def connect(self, roster: Roster) -> None:
        self._roster, self._demand = roster, Demand(self.executor)
        for target in (self._watch, self._deliver):
            self._threads.append(threading.Thread(target=target, name="safeexec-dask", daemon=True))
            self._threads[-1].start()

    def _deliver(self) -> None:
        """Results are loaded, and callbacks run, off the event loop."""
        while delivery := self._deliveries.get():
            delivery[0](*delivery[1:])
            del delivery

    # Following the workers. dask itself would wait for ever for the one that a task is pinned to.

    def _watch(self) -> None:
        polling: Future[Any] | None = None
        try:
            while not self._stopped.is_set():
                self.check_open()
                polling = polling or self._on_loop(self._poll())
                if wait([polling], _POLL_SECONDS).done:
                    polling.result()
                    polling = None
                    self._stopped.wait(_POLL_SECONDS * (1 + len(self._members) // 100))
        except (ShutdownError, CancelledError):
            self._roster.abandon(ShutdownError(_CLOSED))

    async def _poll(self) -> None:
        # After an error the client reconnects, or closes and is then seen to have.
        with contextlib.suppress(Exception):
            members = await describe_workers(self.executor)
            for address in self._members.keys() - members.keys():
                await self._see_off(address)
            before, self._members = self._members, members
            for address, worker in sorted(members.items()):
                is_running = worker.get("status", "running") == "running" and address not in self._killed
                worker["slots"] = worker["nthreads"] if is_running else 0
                if worker["slots"] != before.get(address, {}).get("slots"):
                    self._roster.joined(address, worker["slots"])
            for task in [
                task for task in self._tasks.copy() if task.worker in before.keys() - members.keys()
            ]:
                self._drop(task, None)  # It was sent while its worker was being seen off.
            self._demand.show(self._roster.waiting())
            idle = [address for address, worker in members.items() if not worker["slots"]]
            await asyncio.gather(*map(self._withdraw_from, idle), return_exceptions=True)

    async def _see_off(self, address: str) -> None:
        cause, tasks = f"dask worker {address} left the cluster", self._tasks_on(address)
        events = await self.executor.get_events(address) if tasks else ()
        was_retired = any(event.get("expected") for _, event in events if isinstance(event, dict))
        self._roster.joined(address, 0)
        for task in self._tasks_on(address):
            self._drop(task, None if was_retired or address in self._killed else WorkerDiedError(cause))
        self._deliveries.put((self._roster.left, address, cause))
        now = time.monotonic()
        self._departed = {name: each for name, each in self._departed.items() if each[0] > now}
        self._departed[address] = now + _SECONDS_TO_RETURN, self._members[address]
        self._gates.pop(address, None)
        self._greeted.discard(address)
        self._killed.discard(address)

    async def _withdraw_from(self, address: str) -> None:
        """Take back what a paused or retiring worker has not started."""
        tasks = {task.key: task for task in self._tasks_on(address)}
        if tasks and address not in self._killed:
            asking = self.executor.run(remote.withdraw, list(tasks), workers=[address])
            for key in (await asyncio.wait_for(asking, 8 * _POLL_SECONDS))[address]:
                self._drop(tasks[key], None)

    def _tasks_on(self, address: str) -> list[_DaskTask]:
        return [task for task in reversed(self._tasks.copy()) if task.worker == address]

    def _drop(self, task: _DaskTask, error: BaseException | None) -> None:
        """Give up on `task`. Without an error, its requests are sent again."""
        with self._piling:
            self._unsent = {name: each for name, each in self._unsent.items() if each is not task}
        self._tasks.pop(task, None)
        if task.coroutine is not None:
            task.coroutine.cancel()
        for future in reversed(task.futures):
            self._deliveries.put((future.fail, error) if error else (future.cancel,))

    # Running tasks

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        if timeout is not None:
            self._check_nannies("timeout=")
        options = placement.read_options(self._options, resources)
        of_the_router: dict[str, Any] = {
            name: options.pop(name) for name in ("retries", "priority") if name in options
        }
        return of_the_router | {"dask": options} if options else of_the_router

    def _check_nannies(self, feature: str) -> None:
        if not all(worker["nanny"] for worker in self._known_workers().values()):
            raise UnsupportedError(_NO_NANNY.format(feature))

    def can_run(self, worker: Any, hints: Mapping[str, Any]) -> bool:
        options, members, now = hints.get("dask", {}), self._members, time.monotonic()
        if worker not in members or placement.allows(options, worker, members[worker]):
            return worker in members
        if options.get("allow_other_workers"):
            running = (each for each in members.items() if each[1].get("slots"))
            return not any(placement.allows(options, *each) for each in running)
        replaceable = {address: each for address, (until, each) in self._departed.items() if until > now}
        if not any(placement.allows(options, *each) for each in (members | replaceable).items()):
            raise InputError(
                f"No dask worker fits this task's options, {options}. Start one that does, and call "
                "client.wait_for_workers() before you submit."
            )
        return False

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        """Repeats that pile up before the event loop gets to them share the cost of one dask task."""
        future: SlimFuture[Any] = SlimFuture()
        (request, *blobs), name = payloads, hints["name"]
        options, inputs = hints.get("dask", {}), hints.get("inputs", ())
        piles = hints["repeats"] and not (blobs or options or inputs) and len(request) < _MAX_IN_GRAPH // 32
        with self._piling:
            if piles and (task := self._unsent.get((worker, name))):
                task.futures.append(future)
                task.requests.append(request)
                return future
            task = _DaskTask(worker, new_key(name), [future], [request], b"".join(blobs), options, inputs)
            self._tasks[task] = None
            if piles:
                self._unsent[worker, name] = task
        task.coroutine = self._on_loop(self._run(task, name))
        return future

    async def _run(self, task: _DaskTask, name: str) -> None:
        with self._piling:
            if self._unsent.get((task.worker, name)) is task:
                del self._unsent[task.worker, name]
        try:
            replies = await self._call(task) if task.worker in self._members else []
        except (Exception, asyncio.CancelledError) as error:
            if (this := asyncio.current_task()) and this.cancelling():
                raise
            failure = await self._explain(task, error)
            task.coroutine = None
            self._drop(task, failure)
        else:
            self._tasks.pop(task, None)
            for future, reply in zip(task.futures, replies, strict=False):
                self._deliveries.put((future.succeed, reply))
            for future in reversed(task.futures[len(replies) :]):
                self._deliveries.put((future.cancel,))

    async def _call(self, task: _DaskTask) -> list[bytes]:
        client, worker, blobs = self.executor, task.worker, task.blobs
        ahead, blobs = (blobs, b"") if len(blobs) > _MAX_IN_GRAPH else (b"", blobs)
        # A later task must not overtake the blobs that it counts on.
        async with self._gates.setdefault(worker, asyncio.Lock()):
            # A direct call also fails cleanly where a task would take the worker down.
            if ahead or worker not in self._greeted:
                await client.run(remote.preload, task.key, ahead, workers=[worker])
                self._greeted.add(worker)
        pinned = {"workers": [worker], "allow_other_workers": False}
        args = task.key, task.requests, blobs, *task.inputs
        with annotate(**{name: value for name, value in task.options.items() if name not in pinned}):
            future = client.submit(remote.run_requests, *args, key=task.key, workers=[worker], retries=0)
        try:
            return list(await future)
        finally:
            future.release()

    async def _explain(self, task: _DaskTask, error: BaseException) -> BaseException:
        if any(each.status in ("error", "cancelled") for each in task.inputs):
            return error if isinstance(error, Exception) else CancelledError(*error.args)
        if isinstance(error, OSError | KilledWorker | CancelledError | asyncio.CancelledError | KeyError):
            # Most likely the worker has left, and `_poll` will drop the task once it has seen that.
            await asyncio.sleep(8 * _POLL_SECONDS)
            return WorkerDiedError(f"dask reported {error!r}")
        error.add_note(f"Dask worker {task.worker} could not call safeexec. Is it installed there?")
        return error

    # Control

    def interrupt(self, future: Future[Any]) -> None:
        self._check_nannies("interrupt()")
        for task in self._tasks.copy():
            if future in task.futures:
                self._chore(self._interrupt(task))

    async def _interrupt(self, task: _DaskTask) -> None:
        with contextlib.suppress(Exception):  # A task that holds the GIL keeps the worker from answering.
            asking = self.executor.run(remote.withdraw, [task.key], workers=[task.worker])
            if (await asyncio.wait_for(asking, 2 * _POLL_SECONDS))[task.worker]:
                self._drop(task, None)
        if task in self._tasks:
            await self._kill([task.worker])

    async def _kill(self, addresses: list[str]) -> None:
        self._killed.update(addresses)
        for address in addresses:
            self._roster.joined(address, 0)
        await self.executor.run(remote.kill_worker, workers=addresses, nanny=True, on_error="ignore")

    def restart(self) -> None:
        self._check_nannies("restart()")
        self._on_loop(self._restart()).result(2 * _SECONDS_TO_RETURN)

    async def _restart(self) -> None:
        old = await describe_workers(self.executor)
        for address in old:
            self._roster.joined(address, 0)
        for task in self._tasks.copy():
            self._drop(task, TaskInterruptedError("This task was running when restart() ended its worker."))
        await self._kill(list(old))
        deadline = time.monotonic() + _SECONDS_TO_RETURN
        while len(self._members.keys() - old.keys()) < len(old) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS / 4)

    def broadcast(self, fn: Callable[..., None], /, *payloads: bytes) -> None:
        async def call() -> None:
            await self.executor.run(fn, *payloads, workers=list(self._greeted), on_error="ignore")

        if self._greeted:
            self._chore(call())

    def _chore(self, coroutine: Coroutine[Any, Any, None]) -> None:
        with contextlib.suppress(ShutdownError):
            self._chores = [*(chore for chore in self._chores if not chore.done()), self._on_loop(coroutine)]

    def disconnect(self, *, kill: bool) -> None:
        async def hide_demand() -> None:
            self._demand.show({})

        self._stopped.set()
        self._chore(hide_demand())
        wait(self._chores, timeout=2)
        for task in self._tasks.copy():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._drop(task, None)
        self._deliveries.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def shutdown(self, wait: bool = True) -> None:
        """The client stays open."""
