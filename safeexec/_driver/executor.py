"""`wrap`, `pool` and the executor that both return.

A task's way there and back:

    driver                                                    worker
    ------                                                    ------
    SafeExecutor.submit
      | Lifetime admits the future
      v
    RemoteDispatcher
      | Call pickles fn and args, with the driver's state
      | Spool writes jits and large arrays to files - - - - > BlobCache reads or maps them, and keeps the jits
      | The task waits in the Router, which picks a worker,     ^
      |   or else in the engine's own queue                     |
      | Short tasks share a Batch                               |
      v                                                         |
    Backend ---------- request: bytes, naming blobs --------> serve: load, call, pickle the outcome
      |                                                         |
      |  show_notice <-------- log records and warnings --------+
      v                                                         |
    Received.settle <------ reply: outcome and counts ----------+
      | Ledger adds up the counts
      v
    TaskFuture

A worker that cannot see the files replies with a miss, and the task is sent again with its blobs enclosed.
Thread pools skip the pickling: `ThreadDispatcher` calls the function itself.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from typing import Any, Literal, ParamSpec, TypeVar

from safeexec import _state
from safeexec._backends import choice
from safeexec._driver.dispatcher import Dispatcher
from safeexec._driver.futures import TaskFuture
from safeexec._driver.lifetime import Lifetime
from safeexec._driver.map_results import MapResults, chunks
from safeexec._driver.options import Options
from safeexec._driver.sending.sender import RemoteDispatcher
from safeexec._driver.thread_pools import ThreadDispatcher
from safeexec._errors import InputError, InputTypeError, SendError
from safeexec._errors.arguments import whole_number
from safeexec._protocol import plain
from safeexec._serialize.handles import Handle
from safeexec._state.traces import twins
from safeexec._telemetry.progress import Progress
from safeexec._telemetry.stats import Stats

P = ParamSpec("P")
T = TypeVar("T")


class SafeExecutor(Executor):
    """An executor on which JAX code gives the local answer and compiles once. Made by `wrap` or `pool`."""

    def __init__(self, dispatcher: Dispatcher, *, owns: bool, cache: bool = True) -> None:
        self._dispatcher, self._options = dispatcher, Options(cache=cache)
        self._lifetime = Lifetime(dispatcher, owns=owns)
        weakref.finalize(self, self._lifetime.abandon).atexit = False

    @property
    def size(self) -> int:
        """How many tasks can run at once, or 1 if the inner executor does not say."""
        return self._dispatcher.workers or 1

    @property
    def _max_workers(self) -> int:
        """What cotengra and dask read."""
        return self.size

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `fn(*args, **kwargs)`. If it cannot be sent, its future fails with the reason."""
        return self._submit(fn, args, kwargs, self._options, False)

    def _submit(
        self, fn: Any, args: Any, kwargs: dict[str, Any], options: Options, is_chunk: bool
    ) -> Future[Any]:
        future: TaskFuture[Any] = TaskFuture(self._dispatcher.engine)
        try:
            self._lifetime.admit(future)
            self._dispatcher.submit(future, fn, args, kwargs, options, is_chunk)
        except BaseException:  # Ctrl-C too, wherever it struck.
            future.cancel()
            future.withdraw()
            raise
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progbar: bool = False,
    ) -> Iterator[T]:
        """Like the built-in `map`, but the calls are scheduled now.

        Args:
            fn: The function to call.
            *iterables: One for each of its arguments.
            timeout: Seconds from now after which waiting for a result raises `TimeoutError`.
            chunksize: How many calls make one task.
            buffersize: How many tasks may be ahead of the result last taken. By default all of them.
            progbar: Whether to show how many calls have ended.
        """
        chunksize = whole_number("chunksize", chunksize, least=1)
        if buffersize is not None:
            buffersize = _buffersize(buffersize)
        self._lifetime.check_open()
        sizes = [operator.length_hint(each, -1) for each in iterables] if progbar else []
        bar = Progress("map", min(sizes) if sizes and min(sizes) >= 0 else None) if progbar else None
        results, options = MapResults(self._lifetime, self._dispatcher.engine, timeout, bar), self._options
        try:
            if buffersize is None and all(map(plain.is_sequence, iterables)):
                if chunksize == 1 and self._dispatcher.submit_map(results.new_future, fn, iterables, options):
                    return results.values(iter(()))
                # Nothing of the user's runs between these submits, so the driver's state is read once.
                options = options._replace(state=options.state or _state.current())
            runs = enumerate(chunks(zip(*iterables, strict=False), chunksize))
            with self._dispatcher.together(options) as first_options:
                for number, run in itertools.islice(runs, buffersize):
                    self._submit_run(results, fn, number * chunksize, run, first_options)
        except BaseException:
            results.close()
            raise
        return results.values(_submitting(weakref.ref(self), results, fn, runs, chunksize))

    def _submit_run(
        self, results: MapResults, fn: Any, position: int, run: list[Any], options: Options
    ) -> None:
        is_chunk = len(run) > 1
        future = self._submit(fn, run if is_chunk else run[0], {}, options, is_chunk)
        results.add(position, future, gives_list=is_chunk)

    def put(self, obj: object) -> Any:
        """Send `obj` once, as it is now. A task that is given the returned handle, at any depth, gets `obj`.

        Workers on this host share the memory of its arrays. It is freed when the handle is dropped.
        """
        self._lifetime.check_open()
        handle = Handle(obj, twins.note)
        weakref.finalize(handle, self._dispatcher.forget, [blob.key for blob in handle.blobs]).atexit = False
        return handle

    def options(
        self,
        *,
        timeout: float | None = None,
        retries: int | None = None,
        resources: Mapping[str, Any] | None = None,
    ) -> "SafeExecutor":
        """An executor on the same workers, whose tasks have these options. None keeps this one's.

        Args:
            timeout: Seconds from a task's start after which it is ended, with a `TimeoutError`.
            retries: How often to run a task again after its worker died. A rerun repeats its side effects.
            resources: What a task needs: dask's worker resources, or the parameters of a submitit job.
        """
        options = self._options.updated(timeout, retries, resources)
        self._dispatcher.check_options(options)
        return _View(self, options)

    def interrupt(self, future: Future[Any]) -> bool:
        """End a task now: cancel it if it waits, or else end its worker. False if it had ended already.

        The future of a running task fails with a `CancelledError`, and its worker is replaced.
        """
        if not isinstance(future, TaskFuture) or not (self._lifetime.holds(future) or future.done()):
            raise InputError(f"interrupt() takes a future that this executor returned, not {future!r}.")
        if future.done():
            return False
        if not future.cancel():
            self._dispatcher.interrupt(future)
        return True

    def restart(self) -> None:
        """Replace every worker by a fresh one. Running tasks fail with a `CancelledError`. Others go on."""
        self._lifetime.check_open()
        self._dispatcher.restart()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and stop the inner executor if this one owns it. May be repeated.

        From a callback or a task of this executor, it does not wait.
        """
        self._lifetime.shutdown(wait=wait, cancel_futures=cancel_futures)

    def terminate_workers(self) -> None:
        """Shut down now: cancel the waiting tasks, and send the workers SIGTERM. Running tasks fail."""
        self._lifetime.end_workers(kill=False)

    def kill_workers(self) -> None:
        """Like `terminate_workers`, with SIGKILL."""
        self._lifetime.end_workers(kill=True)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._lifetime.abort()
        self.shutdown()

    def stats(self) -> Stats:
        """What the tasks that have ended cost, and why each compile happened."""
        return self._dispatcher.ledger.stats()

    def __reduce__(self) -> Any:
        raise SendError("an executor works only in the process that made it. Open one inside the task")


class _View(SafeExecutor):
    """Shares the workers and counts of another executor, which outlives its shutdown unless it is owned."""

    def __init__(self, of: SafeExecutor, options: Options, *, owns: bool = False) -> None:
        self._of, self._dispatcher, self._options = of, of._dispatcher, options
        self._lifetime = of._lifetime if owns else of._lifetime.lend()


def with_current_state(executor: SafeExecutor) -> SafeExecutor:
    """An executor whose tasks get this thread's state as it is now, whichever thread submits them."""
    return _View(executor, executor._options._replace(state=_state.current()))


def _buffersize(given: Any) -> int:
    """Refused in the standard library's words."""
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise InputTypeError("buffersize must be an integer or None")
    if given < 1:
        raise InputError("buffersize must be None or > 0")
    return operator.index(given)


def _submitting(
    executor: Callable[[], SafeExecutor | None],
    results: MapResults,
    fn: Any,
    runs: Iterator[tuple[int, list[Any]]],
    chunksize: int,
) -> Iterator[None]:
    """Each step submits one more task of a `map`. As in the standard pools, it ends with the executor."""
    for number, run in runs:
        if (living := executor()) is None:
            return
        living._submit_run(results, fn, number * chunksize, run, living._options)
        del living, run
        yield None


def _checked_cache(cache: object) -> bool:
    if not isinstance(cache, bool):
        raise InputTypeError(
            f"cache must be True or False, not {cache!r}. SAFEEXEC_CACHE_DIR names the folder."
        )
    return cache


def wrap(executor: Any, *, owns: bool = True, cache: bool = True) -> SafeExecutor:
    """Make `executor` safe for JAX code. Wrapping the result again is harmless.

    Args:
        executor: A `concurrent.futures.Executor`, a dask `Client`, a `multiprocessing.Pool`, a submitit
            executor, a `Backend`, or an engine that has one.
        owns: Whether shutting down the wrapper shuts down `executor`. A dask `Client` always stays open.
        cache: Whether workers keep compiled code on disk for later runs, under `SAFEEXEC_CACHE_DIR`.
    """
    cache = _checked_cache(cache)
    if not isinstance(executor, SafeExecutor):
        backend = choice.backend_for(executor)
        if backend is None:
            return SafeExecutor(ThreadDispatcher(choice.thread_pool(executor)), owns=owns, cache=cache)
        return SafeExecutor(RemoteDispatcher(backend, cache=cache), owns=owns, cache=cache)
    options = executor._options._replace(cache=cache and executor._options.cache)
    return executor if owns and options == executor._options else _View(executor, options, owns=owns)


def pool(
    workers: int | None = None,
    *,
    retries: int = 0,
    devices: Literal["cpu", "gpu"] | None = None,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    cache: bool = True,
) -> SafeExecutor:
    """Worker processes on this machine, which start with the first task and need no `__main__` guard.

    Args:
        workers: How many. By default one for each core, or for each GPU with `devices="gpu"`.
        retries: How often to run a task again after its worker died. A rerun repeats its side effects.
        devices: `"gpu"` gives each worker one GPU, and `"cpu"` keeps them off all GPUs.
        initializer: Called on each worker before its first task, replacements included.
        initargs: The arguments of `initializer`.
        cache: Whether workers keep compiled code on disk for later runs, under `SAFEEXEC_CACHE_DIR`.
    """
    from safeexec._backends.pool import cores_and_devices
    from safeexec._backends.pool.backend import PoolBackend

    workers = None if workers is None else whole_number("workers", workers, least=1)
    retries, cache = whole_number("retries", retries, least=0), _checked_cache(cache)
    if devices not in (None, "cpu", "gpu"):
        raise InputError(f'devices must be "gpu", "cpu" or None, not {devices!r}.')
    if not (initializer is None or callable(initializer)):
        raise InputTypeError(f"initializer must be a function, not {initializer!r}.")
    if isinstance(initargs, str) or not isinstance(initargs, Iterable):
        raise InputTypeError(f"initargs must be a tuple, such as ({initargs!r},).")
    gpus = cores_and_devices.find_gpus() if devices == "gpu" else []
    size = workers or len(gpus) or cores_and_devices.cores()
    backend = PoolBackend(size, (initializer, tuple(initargs)), retries=retries, devices=devices, gpus=gpus)
    return SafeExecutor(RemoteDispatcher(backend, cache=cache), owns=True, cache=cache)
