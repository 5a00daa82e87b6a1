"""The back end for a dask `Client`. It is called on its own event loop, so a slow call blocks no other."""

import asyncio
import contextlib
import dataclasses
import os
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any

import dask.config
from dask.base import annotate
from distributed import KilledWorker, Queue

from safeexec._backends.base import Backend, Roster
from safeexec._backends.dask import placement
from safeexec._backends.dask import worker as on_worker
from safeexec._backends.dask.scaling import SECONDS_TO_RETURN, Demand, EmptyCluster, LostWorkers, new_key
from safeexec._backends.light_futures import SlimFuture
from safeexec._compat.dask import client_of, describe_workers, no_workers_timeout
from safeexec._errors import (
    InputError,
    LoadError,
    ShutdownError,
    TaskInterruptedError,
    UnsupportedError,
    WorkerDiedError,
)
from safeexec._protocol import messages

_POLL_SECONDS, _SECONDS_TO_DIE = 0.25, 5
_MAX_NOTICE_PARCELS = 256
_MAX_IN_GRAPH = 1 << 18  # dask warns of large graphs, so larger blobs go ahead of their task
_CLOSED = "The dask client is closed. Wrap an open client, and collect results before closing it."
_NO_NANNY = "{} ends a worker's process, so it needs dask workers that run under a nanny."


@dataclasses.dataclass(eq=False)
class _DaskTask:
    """One task of dask's, which carries a request or a batch of them."""

    worker: str
    key: str
    future: SlimFuture[Any]
    request: Any
    blobs: bytes
    options: Mapping[str, Any]
    inputs: Sequence[Any]
    coroutine: Future[None] | None = None


class DaskBackend(Backend):
    quick_seconds, prefetch = 0.02, 64
    reads_late = resolves_dask_futures = True

    def __init__(self, executor: Any) -> None:
        client, self._options = client_of(executor)
        if client.asynchronous:
            raise InputError(
                "wrap() cannot use an asynchronous dask Client: waiting for a result would block the event "
                "loop that delivers it. Wrap Client(address), and await its futures with "
                "asyncio.wrap_future()."
            )
        super().__init__(client)
        self.retries = int(dask.config.get("distributed.scheduler.allowed-failures"))
        self._members: dict[str, dict[str, Any]] = {}
        self._departed: dict[str, tuple[float, dict[str, Any]]] = {}  # with until when each may come back
        self._killed: dict[str, float] = {}  # with when
        self._gates: dict[str, asyncio.Lock] = {}  # held while blobs go ahead to that worker
        self._greeted: set[str] = set()  # the workers that are known to import safeexec
        self._with_threads: set[str] = set()  # the workers on which tasks have left some running
        self._tasks: dict[_DaskTask, None] = {}
        self._awaited: dict[str, list[Mapping[str, Any]]] = {}  # see `_claim_resources`
        self._chores: list[Future[Any]] = []
        self._deliveries: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._queue_name = f"safeexec-{os.urandom(8).hex()}"
        self._notices: Any = None  # the queue of that name, for workers on other hosts
        self._reading_notices = asyncio.Lock()
        self._has_timeouts = False
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []

    @property
    def workers(self) -> int:
        return max(1, sum(worker["nthreads"] for worker in self._known_workers().values()))

    def _known_workers(self) -> dict[str, dict[str, Any]]:
        members = self._members
        if not members and not self.executor.asynchronous:  # which is so on the event loop's own thread
            with contextlib.suppress(Exception):
                members = self._on_loop(describe_workers(self.executor)).result(SECONDS_TO_RETURN)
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
        self._roster, self._lost = roster, LostWorkers(self.executor.cluster)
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
        finally:
            self._lost.close()

    async def _poll(self) -> None:
        # After an error the client reconnects, or closes and is then seen to have.
        with contextlib.suppress(Exception):
            if self._notices is None:
                await self._set_up()
            members = await describe_workers(self.executor)
            for address in self._members.keys() - members.keys():
                await self._see_off(address)
            before, self._members = self._members, members
            changed = {}
            for address, worker in sorted(members.items()):
                is_running = worker.get("status", "running") == "running" and address not in self._killed
                worker["slots"] = worker["nthreads"] if is_running else 0
                if worker["slots"] != before.get(address, {}).get("slots"):
                    changed[address] = worker["slots"]
            if changed:
                self._roster.joined_together(changed)
            for task in [
                task for task in self._tasks.copy() if task.worker in before.keys() - members.keys()
            ]:
                self._drop(task, None)  # It was sent while `_see_off` waited.
            self._lost.close_overdue({worker["name"] for worker in members.values()})
            waiting = self._roster.waiting()
            if error := self._empty.check(waiting, has_workers=bool(members)):
                self._roster.abandon(error)
            self._demand.show(waiting)
            if self._tasks and not self._reading_notices.locked():
                self._chore(self._read_notices())
            idle = [address for address, worker in members.items() if not worker["slots"]]
            await asyncio.gather(*map(self._withdraw_from, idle), return_exceptions=True)

    async def _set_up(self) -> None:
        timeout = None
        with contextlib.suppress(Exception):  # A scheduler may refuse to run functions.
            timeout = await no_workers_timeout(self.executor)
        self._empty, self._demand = EmptyCluster(timeout), Demand(self.executor, timeout)
        self._notices = await Queue(self._queue_name, self.executor, _MAX_NOTICE_PARCELS)

    async def _read_notices(self) -> None:
        """No more are fetched until these have been shown, so a flood makes the workers wait."""
        with contextlib.suppress(Exception):
            async with self._reading_notices:
                if parcels := await self._notices.get(batch=True):
                    shown: Future[None] = Future()
                    for parcel in parcels:
                        for notice in parcel:
                            self._deliveries.put((self._roster.noticed, notice))
                    self._deliveries.put((shown.set_result, None))
                    await asyncio.shield(asyncio.wrap_future(shown))

    async def _see_off(self, address: str) -> None:
        """A worker has left. Its tasks count as having died only if nobody asked it to go."""
        cause, tasks = f"dask worker {address} left the cluster", self._tasks_on(address)
        events = await self.executor.get_events(address) if tasks else ()
        was_retired = any(event.get("expected") for _, event in events if isinstance(event, dict))
        self._roster.joined(address, 0)
        if tasks:
            await self._read_notices()
        for task in self._tasks_on(address):
            self._drop(task, None if was_retired or address in self._killed else WorkerDiedError(cause))
        self._deliveries.put((self._roster.left, address, cause))
        now = time.monotonic()
        self._departed = {name: each for name, each in self._departed.items() if each[0] > now}
        self._departed[address] = now + SECONDS_TO_RETURN, self._members[address]
        self._gates.pop(address, None)
        self._greeted.discard(address)
        self._with_threads.discard(address)
        is_ours = self._killed.pop(address, None) is not None or self._has_timeouts
        self._killed = {name: at for name, at in self._killed.items() if at > now - SECONDS_TO_RETURN}
        self._lost.note_departure(self._members[address]["name"], is_expected_back=is_ours)

    async def _withdraw_from(self, address: str) -> None:
        """Take back what a paused or retiring worker has not started."""
        tasks = {task.key: task for task in self._tasks_on(address)}
        if tasks and address not in self._killed:
            asking = self.executor.run(on_worker.withdraw, list(tasks), workers=[address])
            for key in (await asyncio.wait_for(asking, 8 * _POLL_SECONDS))[address]:
                self._drop(tasks[key], None)

    def _tasks_on(self, address: str) -> list[_DaskTask]:
        return [task for task in reversed(self._tasks.copy()) if task.worker == address]

    def _drop(self, task: _DaskTask, error: BaseException | None) -> None:
        """Give up on `task`. Without an error, its requests are sent again."""
        self._tasks.pop(task, None)
        if task.coroutine is not None:
            task.coroutine.cancel()
        self._deliveries.put((task.future.fail, error) if error else (task.future.cancel,))

    # Running tasks

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        if timeout is not None:
            self._check_nannies("timeout=")
            self._has_timeouts = True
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
        if worker not in members:
            return False
        if placement.allows(options, worker, members[worker]):
            return "resources" not in options or self._claim_resources(worker, members[worker], options)
        if options.get("allow_other_workers"):
            running = (each for each in members.items() if each[1].get("slots"))
            return not any(placement.allows(options, *each) for each in running)
        replaceable = {address: each for address, (until, each) in self._departed.items() if until > now}
        if not any(placement.allows(options, *each) for each in (members | replaceable).items()):
            raise InputError(
                f"No dask worker fits this task's options, {options}. Start one that does, and call "
                "client.wait_for_workers() before you submit. A worker that has restarted keeps its name, "
                "but not its address."
            )
        return False

    def _claim_resources(
        self, worker: str, description: Mapping[str, Any], options: Mapping[str, Any]
    ) -> bool:
        """The oldest task is asked about first. What it waits for counts as taken, or it would starve."""
        awaited = self._awaited.setdefault(worker, [])
        others = [*(task.options for task in self._tasks_on(worker)), *awaited]
        if placement.has_resources_left(options, description, others):
            return True
        awaited.append(options)
        return False

    def flush_tasks(self) -> None:
        self._awaited.clear()

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        request, *blobs = payloads
        options, inputs = hints.get("dask", {}), hints.get("inputs", ())
        task = _DaskTask(
            worker, new_key(hints["name"]), SlimFuture(), request, b"".join(blobs), options, inputs
        )
        self._tasks[task] = None
        self._awaited.clear()
        task.coroutine = self._on_loop(self._run(task))
        return task.future

    async def _run(self, task: _DaskTask) -> None:
        try:
            answer = on_worker.Answer(*await self._call(task) if task.worker in self._members else [None])
            if answer.has_queued_notices:
                await self._read_notices()
        except (Exception, asyncio.CancelledError) as error:
            if (this := asyncio.current_task()) and this.cancelling():
                raise
            failure = await self._explain(task, error)
            task.coroutine = None
            self._drop(task, failure)
        else:
            self._tasks.pop(task, None)
            task.coroutine = None
            if answer.has_left_threads:
                self._with_threads.add(task.worker)
            future = task.future
            self._deliveries.put((future.cancel,) if answer.reply is None else (future.succeed, answer.reply))

    async def _call(self, task: _DaskTask) -> list[Any]:
        client, worker, blobs = self.executor, task.worker, task.blobs
        ahead, blobs = (blobs, b"") if len(blobs) > _MAX_IN_GRAPH else (b"", blobs)
        # A later task must not overtake the blobs that it counts on.
        async with self._gates.setdefault(worker, asyncio.Lock()):
            # If safeexec cannot be imported there, this call raises, whereas a task would kill the worker.
            if ahead or worker not in self._greeted:
                await client.run(on_worker.preload, task.key, ahead, workers=[worker])
                self._greeted.add(worker)
        pinned = {"workers": [worker], "allow_other_workers": False}
        args = task.key, self._queue_name, bytes(task.request), blobs, *task.inputs
        with annotate(**{name: value for name, value in task.options.items() if name not in pinned}):
            future = client.submit(on_worker.run, *args, key=task.key, workers=[worker], retries=0)
        # A client fetches several results in one request. Cancelling this coroutine must not cancel that, or
        # every later fetch of the client's would fail too. Releasing the future is what ends the wait.
        fetching = asyncio.ensure_future(future)
        fetching.add_done_callback(lambda done: done.cancelled() or done.exception())  # so none is logged
        try:
            await asyncio.wait([fetching])
            return list(fetching.result())
        finally:
            future.release()

    async def _explain(self, task: _DaskTask, error: BaseException) -> BaseException:
        """The error for a task that dask itself has failed."""
        if any(each.status in ("error", "cancelled") for each in task.inputs):
            return error if isinstance(error, Exception) else CancelledError(*error.args)
        if isinstance(error, OSError | KilledWorker | CancelledError | asyncio.CancelledError | KeyError):
            # Most likely the worker has left, and `_poll` will drop the task once it has seen that.
            await asyncio.sleep(8 * _POLL_SECONDS)
            return WorkerDiedError(f"dask reported {error!r}")
        failure = LoadError(
            f"Dask worker {task.worker} could not call safeexec: {error}. Install {messages.versions()} "
            "there, as on the driver."
        )
        failure.__cause__ = error
        return failure

    # Control

    def interrupt(self, future: Future[Any]) -> None:
        self._check_nannies("interrupt()")
        for task in self._tasks.copy():
            if future is task.future:
                self._chore(self._interrupt(task))

    async def _interrupt(self, task: _DaskTask) -> None:
        with contextlib.suppress(Exception):  # A task that holds the GIL keeps the worker from answering.
            asking = self.executor.run(on_worker.withdraw, [task.key], workers=[task.worker])
            if (await asyncio.wait_for(asking, 2 * _POLL_SECONDS))[task.worker]:
                self._drop(task, None)
        if task in self._tasks:
            self._pause([task.worker])
            await self._kill(task.worker)

    def _pause(self, addresses: Iterable[str]) -> None:
        """These workers are about to be killed, so they get no more tasks."""
        for address in addresses:
            self._killed[address] = time.monotonic()
            if address in self._members:
                self._roster.joined(address, 0)

    async def _kill(self, address: str) -> None:
        """One at a time, since dask gives up on a whole broadcast if one of its workers has just died."""
        try:
            await self.executor.run(on_worker.kill_worker, address, workers=[address], nanny=True)
        except Exception as error:
            if address in await describe_workers(self.executor):
                self._killed.pop(address, None)
                self._members.get(address, {}).pop("slots", None)  # The next poll lets it take tasks again.
                raise WorkerDiedError(
                    f"The nanny of dask worker {address} could not end it: {error!r}"
                ) from error

    def restart(self) -> None:
        self._check_nannies("restart()")
        self._on_loop(self._restart()).result(2 * SECONDS_TO_RETURN)

    async def _restart(self) -> None:
        old = await describe_workers(self.executor)
        self._pause(old)
        await self._read_notices()
        for task in [task for task in self._tasks.copy() if task.worker in old]:
            self._drop(task, TaskInterruptedError("This task was running when restart() ended its worker."))
        await asyncio.gather(*map(self._kill, old))
        deadline = time.monotonic() + SECONDS_TO_RETURN
        while len(self._members.keys() - old.keys()) < len(old) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS / 4)

    def broadcast(self, fn: Callable[..., None], /, *payloads: bytes) -> None:
        async def call() -> None:
            await self.executor.run(fn, *payloads, workers=list(self._greeted), on_error="ignore")

        if self._greeted:
            self._chore(call())

    def _chore(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run it in the background. `disconnect` gives it a moment to finish."""
        with contextlib.suppress(ShutdownError):
            self._chores = [*(chore for chore in self._chores if not chore.done()), self._on_loop(coroutine)]

    def _wait_for_threads(self) -> None:
        async def ask(address: str) -> None:
            await self.executor.run(on_worker.wait_for_threads, self._queue_name, workers=[address])

        with contextlib.suppress(ShutdownError):
            for address, asking in [(each, self._on_loop(ask(each))) for each in self._with_threads.copy()]:
                while address in self._with_threads and not wait([asking], _POLL_SECONDS).done:
                    self.check_open()

    def _wait_for_deaths(self) -> None:
        """The cluster must learn of each while `LostWorkers` is open, or dask's own timer would start."""
        deadline = time.monotonic() + _SECONDS_TO_DIE
        wait(self._chores, _SECONDS_TO_DIE)
        while self._killed.keys() & self._members.keys() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def disconnect(self, *, kill: bool) -> None:
        async def tidy() -> None:
            if self._notices is not None:
                self._demand.show({})
                self._notices.close()

        if not kill:
            self._wait_for_threads()
            self._wait_for_deaths()
        self._stopped.set()
        self._chore(tidy())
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
