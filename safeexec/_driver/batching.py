"""`map` over calls that are too short to be worth a round trip each."""

import functools
import math
import queue
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from safeexec._driver.call import Call
from safeexec._driver.futures import TaskFuture
from safeexec._driver.lifetime import Lifetime
from safeexec._driver.options import Options
from safeexec._driver.routed import RoutedDispatcher
from safeexec._driver.task import Outcome
from safeexec._protocol import plain
from safeexec._system.locks import Lock
from safeexec._telemetry.progress import Progress

_TARGET_SECONDS = 0.02
_MAX_GROWTH = 8
_MAX_BYTES = 1 << 17


def plain_calls(iterables: Sequence[Iterable[Any]]) -> list[tuple[Any, ...]] | None:
    """The argument tuples as they are now, if they are plain data that may be pickled batch by batch."""
    # A generator may change anything between its items, so each is sent as it comes.
    if not all(type(each) in (list, tuple, range) or plain.is_array(each) for each in iterables):
        return None
    calls = list(zip(*iterables, strict=False))
    kinds = {type(arg) for args in calls for arg in args}
    if kinds <= plain.ATOMS - {str, bytes}:
        return calls
    if not all(plain.is_plain(arg) for args in calls for arg in args):
        return None
    return [tuple(map(plain.snapshot, args)) for args in calls]


class Batches:
    """Submits the calls in batches that grow until each takes about `_TARGET_SECONDS`."""

    def __init__(
        self,
        lifetime: Lifetime,
        dispatcher: RoutedDispatcher,
        options: Options,
        call: Call,
        calls: list[tuple[Any, ...]],
        bar: Progress,
    ) -> None:
        self._lifetime, self._dispatcher, self._options = lifetime, dispatcher, options
        self._call, self._calls, self._bar = call, calls, bar
        self._unsent = deque([range(len(calls))])
        self._in_flight: set[Future[Any]] = set()
        self._arrivals: queue.SimpleQueue[tuple[int, list[Outcome]] | None] = queue.SimpleQueue()
        self._arrived: dict[int, list[Outcome]] = {}
        self._lock = Lock()
        # A sampler maps one function again and again, so its size is remembered.
        self._kind: Hashable = call.route, len(call.stream)
        self._size = dispatcher.batch_sizes.get(self._kind) or 1
        call_bytes = sum(getattr(arg, "nbytes", 0) or getattr(arg, "__len__", int)() for arg in calls[0])
        self._max_size = max(1, _MAX_BYTES // (8 + call_bytes))
        # Stands for the calls not yet submitted: shutdown waits for it, or cancels it.
        self._rest: TaskFuture[None] = TaskFuture(dispatcher.engine)
        try:
            self._rest.add_done_callback(lambda _: self._arrivals.put(None))
            lifetime.admit(self._rest)
            self._submit_more()
        except BaseException:
            self.cancel()
            raise

    def take(self, start: int, timeout: float | None) -> list[Outcome]:
        """The outcomes of the calls from `start` on, as far as one batch goes. Waits once at most."""
        if start not in self._arrived:
            with self._lock:
                is_dropped = self._rest.done() and any(start in span for span in self._unsent)
            if is_dropped and self._arrivals.empty():
                raise CancelledError
            try:
                arrival = self._arrivals.get(timeout=timeout and max(0.0, timeout))
            except queue.Empty:
                raise TimeoutError from None
            self._arrived.update([arrival] if arrival else [])
        return self._arrived.pop(start, [])

    def cancel(self) -> None:
        self._rest.cancel()
        for future in self._in_flight.copy():
            future.cancel()

    def _submit_more(self) -> None:
        workers = self._dispatcher.workers or 1
        with self._lock:
            # Calls so quick that each worker can take its whole share at once are split no further.
            share = math.ceil(len(self._calls) / workers)
            while self._unsent and len(self._in_flight) < 2 * workers and not self._rest.done():
                span = self._unsent.popleft()
                size = share if share <= self._size else min(self._size, len(span) // (2 * workers))
                size = max(1, min(size, self._max_size))
                if span[size:]:
                    self._unsent.appendleft(span[size:])
                self._submit(span[:size])
            if not self._unsent and not self._in_flight:
                self._rest.succeed(None)

    def _submit(self, span: range) -> None:
        future: TaskFuture[Any] = TaskFuture(self._dispatcher.engine)
        try:
            self._in_flight.add(future)
            future.add_done_callback(functools.partial(self._finished, span))
            self._lifetime.admit(future, continuing=True)
            calls = self._calls[span.start : span.stop]
            task = self._dispatcher.make_task(future, self._call, self._options, True, calls)
            task.calls_behind = sum(map(len, self._unsent)) // self._size
            self._dispatcher.dispatch(task, self._call)
        except BaseException as error:
            self._rest.cancel()
            future.fail(error)
            if not isinstance(error, Exception):
                raise

    def _finished(self, span: range, future: Future[Any]) -> None:
        error = CancelledError() if future.cancelled() else future.exception()
        outcomes, seconds = ([Outcome(None, error)] * len(span), None) if error else future.result()
        self._bar.advance(len(outcomes))
        with self._lock:
            self._in_flight.discard(future)
            if span[len(outcomes) :]:
                self._unsent.appendleft(span[len(outcomes) :])
            if seconds is not None:
                fitting = int(_TARGET_SECONDS * len(outcomes) / max(seconds, 1e-6))
                self._size = max(1, min(fitting, _MAX_GROWTH * max(len(outcomes), self._size // _MAX_GROWTH)))
                self._dispatcher.batch_sizes.put(self._kind, self._size)
            self._arrivals.put((span.start, outcomes))
        self._submit_more()
