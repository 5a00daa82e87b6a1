"""`wrap`, `pool` and the executor that both return."""

import contextlib
import functools
import operator
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, Literal, ParamSpec, TypeVar

from safeexec._driver import batching, choosing
from safeexec._driver.dispatcher import Dispatcher, RemoteDispatcher
from safeexec._driver.lifetime import Lifetime
from safeexec._driver.pinned import PinnedDispatcher
from safeexec._driver.task import Call, Ended
from safeexec._errors import InputError, SendError
from safeexec._errors.arguments import whole_number
from safeexec._protocol import messages
from safeexec._telemetry.progress import Progress
from safeexec._telemetry.stats import Stats

P = ParamSpec("P")
T = TypeVar("T")


class SafeExecutor(Executor):
    """An executor on which JAX code gives the local answer and compiles once. Made by `wrap` or `pool`."""

    def __init__(self, dispatcher: Dispatcher, *, owns: bool) -> None:
        self._dispatcher = dispatcher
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
        return self._submit(fn, args, kwargs, messages.Mode.CALL)

    def _submit(self, fn: Any, args: Any, kwargs: dict[str, Any], mode: messages.Mode) -> Future[Any]:
        future = self._lifetime.admit()
        try:
            self._dispatcher.submit(future, fn, args, kwargs, mode)
        except BaseException:
            future.cancel()
            raise
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        progbar: bool = False,
    ) -> Iterator[T]:
        """Like the built-in `map`, but every call is scheduled now.

        Args:
            fn: The function to call.
            *iterables: One for each of its arguments.
            timeout: Seconds from now after which waiting for a result raises `TimeoutError`.
            chunksize: How many calls make one task.
            progbar: Whether to show how many calls have ended.
        """
        chunksize = whole_number("chunksize", chunksize, least=1)
        deadline = None if timeout is None else time.monotonic() + timeout
        calls: Iterable[tuple[Any, ...]] = zip(*iterables, strict=False)
        sizes = [operator.length_hint(each, -1) for each in iterables]
        bar = Progress("map", min(sizes) if sizes and min(sizes) >= 0 else None, enabled=progbar)
        dispatcher = self._dispatcher
        # A generator may hand out one buffer again and again, so each of its items is sent as it comes.
        stable = all(type(each) in (list, tuple, range) for each in iterables)
        if (
            chunksize == 1
            and stable
            and isinstance(dispatcher, RemoteDispatcher)
            and dispatcher.queues_locally
        ):
            calls = list(calls)
            if batching.applies(calls, self.size):
                dispatcher.check_open()
                with contextlib.suppress(SendError):
                    batches = batching.Batches(self._lifetime, dispatcher, Call(fn, (), {}), calls, bar)
                    return _from_batches(batches, len(calls), deadline, bar)
        futures: deque[Future[Any]] = deque()
        for chunk in _chunks(calls, chunksize):
            if chunksize == 1:
                futures.append(self._submit(fn, chunk[0], {}, messages.Mode.CALL))
            else:
                futures.append(self._submit(fn, chunk, {}, messages.Mode.CHUNK))
            if progbar:
                futures[-1].add_done_callback(functools.partial(_advance, bar, len(chunk)))
        return _from_futures(futures, chunksize > 1, deadline, bar)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and stop the inner executor if this one owns it. May be repeated."""
        self._lifetime.shutdown(wait=wait, cancel_futures=cancel_futures)

    def stats(self) -> Stats:
        """What the tasks that have ended cost, and why each compile happened."""
        return self._dispatcher.ledger.stats()

    def __reduce__(self) -> Any:
        raise SendError("an executor works only in the process that made it. Open one inside the task")


def _chunks(calls: Iterable[tuple[Any, ...]], size: int) -> Iterator[list[tuple[Any, ...]]]:
    chunk = []
    for args in calls:
        chunk.append(args)
        if len(chunk) == size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _advance(bar: Progress, steps: int, _: Future[Any]) -> None:
    bar.advance(steps)


def _remaining(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


def _values(ended: list[Ended]) -> Iterator[Any]:
    for value, error in ended:
        if error is not None:
            raise error
        yield value


def _from_futures(
    futures: deque[Future[Any]], chunked: bool, deadline: float | None, bar: Progress
) -> Iterator[Any]:
    try:
        while futures:
            futures[0].exception(_remaining(deadline))
            if chunked:
                yield from _values(futures.popleft().result()[0])
            else:
                yield futures.popleft().result()
    finally:
        for future in reversed(futures):
            future.cancel()
        bar.close()


def _from_batches(
    batches: batching.Batches, count: int, deadline: float | None, bar: Progress
) -> Iterator[Any]:
    try:
        done = 0
        while done < count:
            ended = batches.take(done, _remaining(deadline))
            done += len(ended)
            yield from _values(ended)
    finally:
        batches.cancel()
        bar.close()


def wrap(executor: Any, *, owns: bool = True) -> SafeExecutor:
    """Make `executor` safe for JAX code. Wrapping the result again is harmless.

    Args:
        executor: A `concurrent.futures.Executor`, a dask `Client`, or an engine that has a `Backend`.
        owns: Whether shutting down the wrapper shuts down `executor`. A dask `Client` always stays open.
    """
    if isinstance(executor, SafeExecutor):
        return executor if owns else _Borrowed(executor)
    return SafeExecutor(choosing.dispatcher_for(executor, owns=owns), owns=owns)


class _Borrowed(SafeExecutor):
    """Shares the workers, programs and counts of another safe executor, which outlives its shutdown."""

    def __init__(self, lender: SafeExecutor) -> None:
        self._lender, self._dispatcher = lender, lender._dispatcher
        self._lifetime = lender._lifetime.lend()


def pool(
    workers: int | None = None, *, retries: int = 0, devices: Literal["cpu", "gpu"] | None = None
) -> SafeExecutor:
    """Worker processes on this machine, which start with the first task and need no `__main__` guard.

    Args:
        workers: How many. By default one for each core, or for each GPU with `devices="gpu"`.
        retries: How often to run a task again after its worker died. A rerun repeats its side effects.
        devices: `"gpu"` gives each worker one GPU, and `"cpu"` keeps them off all GPUs.
    """
    from safeexec._backends.pool import environment
    from safeexec._backends.pool.backend import PoolLanes

    workers = None if workers is None else whole_number("workers", workers, least=1)
    retries = whole_number("retries", retries, least=0)
    if devices not in (None, "cpu", "gpu"):
        raise InputError(f'devices must be "gpu", "cpu" or None, not {devices!r}.')
    gpus = environment.find_gpus() if devices == "gpu" else []
    lanes = PoolLanes(
        workers or len(gpus) or environment.cores(), retries=retries, devices=devices, gpus=gpus
    )
    return SafeExecutor(PinnedDispatcher(lanes), owns=True)
