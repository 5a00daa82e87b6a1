"""The one path from `submit` to a back end, and from its reply to the future.

A task waits in the `Router` if the back end can address a worker, and otherwise in the engine's own queue.
"""

import contextlib
import copy
import functools
import os
import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from safeexec import _state, _worker
from safeexec._backends.base import Backend
from safeexec._compat import loky
from safeexec._driver.call import Call
from safeexec._driver.dispatcher import Dispatcher, Function, FutureFactory
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.sending.assignment import Worker
from safeexec._driver.sending.batching import Batch, BatchSizes
from safeexec._driver.sending.results import Received, show_notice
from safeexec._driver.sending.router import Router
from safeexec._driver.sending.spool import Spool
from safeexec._driver.sending.task import Job, Site, Task
from safeexec._errors import SendError, ShutdownError, TaskInterruptedError, WorkerDiedError, explained
from safeexec._protocol import messages, plain
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._state.variables import shared_memory
from safeexec._system.disk_cache import DiskCache
from safeexec._system.locks import Lock
from safeexec._system.named_pipe import PipeReader
from safeexec._system.scratch_folder import scratch

_CLOSED_TOO_SOON = (
    "The inner executor closed before this task's data reached its worker, so the task did not run. Shut "
    "down the wrapper instead: it waits."
)


class RemoteDispatcher(Dispatcher):
    """Sends tasks as bytes. Starts nothing before the first one. Is the `Roster` of its back end."""

    def __init__(self, backend: Backend, *, cache: bool) -> None:
        super().__init__(backend.executor or backend)
        self.folder = ""  # this executor's part of the scratch folder
        self._owner = os.urandom(6)
        self._disk_cache = DiskCache.from_environment()
        self._options = Options(cache=cache)
        self._initialized = _state.PoolInitializer(self.engine, backend.worker_initializer)
        self._adopt(backend)
        self._sizes = BatchSizes()
        self._site: Site | None = None  # once it has started
        self._router: Router | None = None  # from then on, unless the engine holds the queue
        self._in_engine: set[Task] = set()  # if it does
        self._open_batches: dict[Hashable, Batch] = {}  # the latest for each worker
        self._last_packed: tuple[list[bytes], bytes] = [], b""
        self._notices: PipeReader | None = None
        self._starting = Lock()
        self._is_closed = False
        self._aborted: BaseException | None = None

    def _adopt(self, backend: Backend) -> None:
        setup = backend.worker_initializer
        self._initializer = setup and Call(setup[0], setup[1], {}, None, is_initializer=True)
        self._backend = backend

    @property
    def workers(self) -> int | None:
        return self._backend.workers

    @property
    def is_fit_to_fork(self) -> bool:
        return self._backend.starts_lazily and self._site is None

    def check_options(self, options: Options) -> None:
        if self._backend.outlives_workers:
            self._backend.hints(timeout=options.timeout, resources=options.resources)
        else:
            super().check_options(options)

    def _check_open(self, *, is_new: bool = False) -> None:
        if self._aborted is not None:
            raise copy.copy(self._aborted)
        self._backend.check_takes_new_work() if is_new else self._backend.check_open()

    # On the way out

    def submit(
        self,
        future: TaskFuture[Any],
        fn: Function,
        args: Any,
        kwargs: dict[str, Any],
        options: Options,
        is_chunk: bool,
    ) -> None:
        self._check_open(is_new=True)
        try:
            call = Call(fn, args, kwargs, options.state, self._initialized, self.engine)
        except SendError as error:
            future.fail(error)
            return
        job = Job(call, options, self._site or self._start(), is_chunk=is_chunk)
        self._enqueue_new(Task(job, future))

    def submit_map(
        self, new_future: FutureFactory, fn: Function, iterables: Sequence[Iterable[Any]], options: Options
    ) -> bool:
        """If the arguments are plain data, the function and the driver's state are pickled once for all."""
        calls = None if loky.job_reducers(self.engine) else plain.capture_calls(iterables)
        if calls is None:
            return False
        self._check_open(is_new=True)
        count = len(calls.offsets) - 1

        def pickled(keywords: dict[str, Any]) -> Call:
            state, initialized = options.state, self._initialized
            return Call(fn, (), keywords, state, initialized, self.engine, count=count, mapped=iterables)

        try:
            try:
                call = pickled({})
            except shared_memory.ViewsError as views:
                if calls.has_views:
                    return False
                call, calls = (
                    pickled({shared_memory.SOURCES: views.sources}),
                    plain.capture_calls(views.iterables),
                )
        except shared_memory.SharedMemoryError:
            return False
        except SendError as error:
            new_future(0).fail(error)
            return True
        future = new_future(0)
        job = Job(call, options, self._site or self._start(), calls=calls, new_future=new_future)
        if self._backend.workers_persist:
            self._enqueue_new(Task(job, future))
        else:
            with self.together(options) as job.options:
                self._enqueue_new(Task(job, future))
        return True

    @contextlib.contextmanager
    def together(self, options: Options) -> Iterator[Options]:
        """Where each task is a job, those of one `map` reach the back end at once, to make one job array."""
        if self._backend.workers_persist:
            yield options
            return
        held: list[Task] = []
        try:
            yield options._replace(held=held)
        finally:
            token = os.urandom(8)
            for task in held:
                task.job.hints["map"] = token
            if held:
                self._enqueue(*held)

    def _enqueue_new(self, task: Task) -> None:
        job, backend = task.job, self._backend
        if job.inputs and not backend.resolves_dask_futures:
            task.fail(
                SendError("Cannot send a dask future to workers outside its cluster. Pass its result().")
            )
            return
        if self._router is not None:
            job.hints = dict(backend.hints(timeout=job.options.timeout, resources=job.options.resources))
        if job.options.held is None:
            self._enqueue(task)
        else:
            job.options.held.append(task)

    def _enqueue(self, *tasks: Task) -> None:
        if self._router is not None:
            self._router.enqueue(tasks)
            return
        for task in tasks:
            rest: Task | None = task
            while rest is not None and not rest.future.done():
                rest = self._enqueue_in_engine(rest)

    def _enqueue_in_engine(self, task: Task) -> Task | None:
        """Returns the rest of a `map`."""
        backlog = len(task) if task.job.calls else len(self._in_engine)
        size = self._sizes.without_hand_back(task.job, backlog, self.workers or 1)
        rest = task.split(size)
        try:
            self._in_engine.add(task)
            self._send(None, task, 1 if task.job.calls else size)
        except BaseException:
            self._in_engine.discard(task)
            raise
        return rest

    def _send(self, worker: Worker | None, task: Task, batch_size: int) -> None:
        """Hand `task` to the back end, in a batch of up to `batch_size` tasks. It may join an earlier one."""
        backend, job, name = self._backend, task.job, worker and worker.name
        enclosed = self._blobs_to_enclose(worker, task)
        task.sent_at, task.request = time.monotonic(), task.pack()
        job.bytes_sent += len(task.request) + sum(map(len, enclosed))
        may_join = batch_size > 1 and not (enclosed or job.inputs)
        if may_join and (latest := self._open_batches.get(name)) and latest.admit(task, batch_size):
            return
        batch = Batch(task, is_open=may_join)
        payload: Any = batch if may_join else task.request
        if worker is None:
            inner = backend.submit(_worker.run, payload, *enclosed)
            if not (may_join or task.future.running()):
                task.future.inner = inner
        else:
            hints = {**job.hints, "name": job.name, "repeats": batch_size > 1}
            if job.inputs:
                hints["inputs"] = job.inputs
            inner = backend.submit_to(name, _worker.run, payload, *enclosed, **hints)
        batch.inner = inner
        inner.add_done_callback(functools.partial(self._finished, batch))
        batch.is_sent = True
        if may_join:
            self._open_batches[name] = batch

    def _blobs_to_enclose(self, worker: Worker | None, task: Task) -> tuple[bytes, ...]:
        """Nothing, as long as the worker reads the driver's files."""
        if not self._backend.workers_persist:
            return (self._packed_for_jobs(task.job.all_blobs()),)
        if task.misses > 1:
            wanted = task.job.all_blobs()
        elif worker is not None and worker.lacks_files:
            wanted = [blob for blob in task.job.all_blobs() if not worker.blobs.get(blob.key)]
        else:
            return ()
        if worker is not None:
            for blob in wanted:
                worker.blobs.put(blob.key, True)
        return (b"".join(blobs.pack(wanted)),) if wanted else ()

    def _packed_for_jobs(self, wanted: list[Blob]) -> bytes:
        """The tasks of a job array carry the same data, of which the driver should hold one copy."""
        keys, (last_keys, packed) = [blob.key for blob in wanted], self._last_packed
        if keys != last_keys:
            packed = b"".join(blobs.pack(wanted))
            self._last_packed = keys, packed
        return packed

    # On the way back, on the back end's threads

    def _finished(self, batch: Batch, inner: Future[Any]) -> None:
        tasks = batch.take()
        try:
            replies = messages.split_batch(inner.result())[0]
        except BaseException as error:
            if inner.cancelled() or batch.is_interrupted:
                for task in reversed(tasks):
                    self._send_again(task) if self._router else self._cancelled_by_engine(task)
            else:
                self._lost(tasks, error)
            return
        for task in reversed(tasks[len(replies) :]):  # The worker's time for the batch ran out.
            self._send_again(task)
        for task, reply in zip(tasks, replies, strict=False):
            try:
                # There is no reply for a task that was cancelled while its batch was open.
                is_wanted = len(reply) and not task.is_interrupted
                self._take_reply(task, Received(reply, task)) if is_wanted else self._release(task)
            except BaseException as error:
                self._release(task)
                task.fail(error)

    def _take_reply(self, task: Task, received: Received) -> None:
        reply, job = received.reply, task.job
        if reply.outcomes is None:
            job.spare_keys = {*job.spare_keys, *reply.missing}
            task.misses += 1 if task.worker and task.worker.note_miss(task.sent_at) else 2
            self._send_again(task)
            return
        if reply.has_sent_notices:
            self._show_notices()
        if job.options.timeout is not None:
            task.take_stack()
        received.record(self.ledger)
        # dask's `retries`, unlike safeexec's, also cover a task that raises.
        if task.failures < job.hints.get("retries", 0) and received.has_failure():
            task.failures += 1
            self._send_again(task)
            return
        self._sizes.learn(job, len(reply.outcomes), reply.seconds)
        rest = task.split(len(reply.outcomes))
        # First, so that whoever the result wakes finds the worker free.
        self._release(task, reply.seconds, reply.jax_work[1] if reply.jax_work else 0)
        if rest is not None:
            self._send_again(rest)
        received.settle()

    def _release(self, task: Task, *seconds: float) -> None:
        if self._router is None:
            self._in_engine.discard(task)
        else:
            self._router.release(task, *seconds)

    def _send_again(self, task: Task) -> None:
        if self._router is not None:
            self._router.release(task) if task.is_interrupted else self._router.put_back(task)
            return
        try:
            if task.future.start():
                self._send(None, task, 1)
            else:
                self._release(task)
        except Exception as error:
            self._release(task)
            is_closed = isinstance(error, RuntimeError) and not isinstance(error, BrokenExecutor)
            task.fail(ShutdownError(_CLOSED_TOO_SOON) if is_closed else error)

    def _cancelled_by_engine(self, task: Task) -> None:
        self._release(task)
        if not task.future.withdraw():
            task.fail(ShutdownError("The executor cancelled this task before its data had arrived."))

    def _lost(self, tasks: list[Task], error: BaseException) -> None:
        """The back end has no reply for these tasks, usually because their worker died."""
        self._show_notices()
        for task in reversed(tasks):
            failure = task.timeout_error(str(error)) or error
            if self._router is not None and isinstance(failure, WorkerDiedError):
                retries = task.job.options.retries
                verdict = task.after_death(str(error), self._backend.retries if retries is None else retries)
                if verdict is None:
                    self._send_again(task)
                    continue
                failure = verdict
            self._release(task)
            task.fail(failure)

    def _show_notices(self) -> None:
        """What a task logged is shown before its future ends."""
        if self._notices is not None:
            self._notices.drain()

    # The `Roster`

    def joined(self, worker: Hashable, slots: int = 1) -> None:
        self.joined_together({worker: slots})

    def joined_together(self, slots: Mapping[Hashable, int]) -> None:
        assert self._router is not None
        self._router.set_slots(slots)

    def left(self, worker: Hashable, cause: str = "it left") -> None:
        def give_up(batch: Batch) -> None:
            if (inner := batch.inner) is not None and not inner.done():
                self._lost(batch.take(), WorkerDiedError(cause))

        assert self._router is not None
        self._open_batches.pop(worker, None)
        self._router.remove(worker, give_up)

    def abandon(self, error: BaseException) -> None:
        assert self._router is not None
        self._show_notices()
        self._router.abandon(error)

    def waiting(self) -> Mapping[str, int]:
        return self._router.count_waiting() if self._router else {}

    def noticed(self, notice: bytes) -> None:
        show_notice(notice)

    def initializer_payloads(self) -> tuple[bytes, ...]:
        if not self._initializer:
            return ()
        job = self._initializer_job
        request = Task(job, TaskFuture(self.engine)).pack()
        return request, b"" if job.is_spooled() else b"".join(blobs.pack(job.all_blobs()))

    # Control

    def interrupt(self, future: TaskFuture[Any]) -> None:
        if self._router is None or not self._backend.outlives_workers:
            super().interrupt(future)
            return
        self._interrupt_batch(future)
        self._show_notices()
        future.fail(TaskInterruptedError("This task was ended by interrupt()."))
        self._router.call_soon(self._interrupt_late, future)

    def _interrupt_batch(self, future: TaskFuture[Any]) -> None:
        for task in self._router.placed_tasks_of(future) if self._router else ():
            if (batch := task.batch) and (inner := batch.inner) is not None and not task.is_interrupted:
                task.is_interrupted = batch.is_interrupted = True
                try:
                    self._backend.interrupt(inner)
                except BaseException:
                    task.is_interrupted = batch.is_interrupted = False
                    raise

    def _interrupt_late(self, future: TaskFuture[Any]) -> None:
        """In case the task was being sent while `interrupt` looked for it."""
        with contextlib.suppress(NotImplementedError):
            self._interrupt_batch(future)

    def restart(self) -> None:
        if not self._backend.outlives_workers:
            super().restart()
        self._start()
        try:
            self._backend.restart()
        except OSError as error:
            raise explained(error) from error.__cause__

    def end_workers(self, cancel_waiting: Callable[[], None], *, kill: bool) -> None:
        end = self._backend.ender(kill=kill)
        cancel_waiting()
        end()
        if self._router is not None:
            name = "kill_workers" if kill else "terminate_workers"
            self._aborted = WorkerDiedError(f"The workers were ended by {name}().")
            self._router.abandon(self._aborted)

    def forget(self, keys: list[bytes]) -> None:
        if self._site is not None:
            self._site.spool.forget(keys)
        if self._router is not None:
            self._router.forget(keys)

    def abort(self) -> None:
        self._aborted = ShutdownError("The executor was stopped by Ctrl-C while this task ran.")
        if self._bar_start() and self._router is not None:
            self._router.abandon(self._aborted)
            self._backend.disconnect(kill=True)

    # Starting and stopping

    def _start(self) -> Site:
        """Start on another thread, where Ctrl-C cannot leave the start half done."""
        failures: list[BaseException] = []

        def start() -> None:
            try:
                with self._starting:
                    if self._is_closed:
                        raise ShutdownError("cannot schedule new futures after shutdown")
                    self._site = self._site or self._open()
            except BaseException as error:
                failures.append(explained(error))

        with self._starting:
            # On this thread, since a pool may fork here.
            if not (self._site or self._is_closed) and (other := self._backend.stand_in()) is not None:
                self._adopt(other)
        thread = threading.Thread(target=start, name="safeexec-start", daemon=True)
        thread.start()
        thread.join()
        if self._site is None:
            raise failures[0]
        return self._site

    def _open(self) -> Site:
        backend = self._backend
        if not self.folder:
            self.folder = os.path.join(scratch.acquire(), self._owner.hex())
            with contextlib.suppress(OSError):  # Without it, workers only share less.
                os.mkdir(self.folder)
            with contextlib.suppress(OSError):  # Without it, log records come with the reply.
                self._notices = PipeReader(messages.notice_pipe(self.folder), show_notice)
        stacks = backend.shared_folder or self.folder
        cache = str(self._disk_cache.directory), self._disk_cache.limit
        site = Site(Spool(self.folder), self.folder, stacks, self._owner, cache, backend)
        if self._initializer:
            # Kept, since it holds the files that every later worker needs too.
            self._initializer_job = Job(self._initializer, self._options, site, is_initializer=True)
        if not backend.holds_queue:
            self._router = Router(backend, self._sizes, self._send, self._check_open)
            backend.connect(self)
            self._router.start()
        return site

    def _bar_start(self) -> bool:
        """Rule out a start from now on. True if there has been one."""
        with self._starting:
            self._is_closed = True
            return self._site is not None

    def close(self, *, stop_inner: bool) -> None:
        try:
            if self._bar_start() and self._router is not None:
                self._router.stop()
                if stop_inner and not self._backend.owns_workers:
                    self._backend.broadcast(_worker.release, self._owner)
                self._backend.disconnect(kill=False)
            if stop_inner:
                self._backend.shutdown(wait=True)
        finally:
            self._remove_folder()

    def _remove_folder(self) -> None:
        folder, self.folder = self.folder, ""
        self._open_batches, self._last_packed = {}, ([], b"")
        if self._notices is not None:
            self._notices.close()
        if self._site is not None:
            self._site.spool.clear()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            scratch.release()
