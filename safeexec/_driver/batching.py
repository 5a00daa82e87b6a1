"""`map` over many calls that are too short to be worth a round trip each."""

import functools
import threading
from collections import deque
from concurrent.futures import CancelledError, Future
from typing import Any

from safeexec._driver.dispatcher import RemoteDispatcher
from safeexec._driver.futures import TaskFuture
from safeexec._driver.lifetime import Lifetime
from safeexec._driver.task import IMMUTABLE, Call, Ended
from safeexec._protocol import messages
from safeexec._telemetry.progress import Progress

_MIN_CALLS_PER_WORKER = 32
_TARGET_SECONDS = 0.02
_MAX_GROWTH = 8


def applies(calls: list[tuple[Any, ...]], workers: int) -> bool:
    """Arguments are pickled only when their batch is made, which is safe if they cannot change."""
    many = len(calls) >= _MIN_CALLS_PER_WORKER * workers
    return many and IMMUTABLE.issuperset(type(arg) for args in calls for arg in args)


class Batches:
    """Submits the calls in batches that grow until each takes about `_TARGET_SECONDS`."""

    def __init__(
        self, lifetime: Lifetime, dispatcher: RemoteDispatcher, call: Call, calls: list[Any], bar: Progress
    ) -> None:
        self._lifetime, self._dispatcher, self._call, self._calls = lifetime, dispatcher, call, calls
        self._bar = bar
        self._workers = dispatcher.workers or 1
        self._unsent = deque([range(len(calls))])
        self._in_flight: set[Future[Any]] = set()
        self._ended: dict[int, list[Ended]] = {}
        self._size = 1
        self._changed = threading.Condition(threading.RLock())
        # Stands for the calls not yet submitted: shutdown waits for it, or cancels it.
        self._rest = lifetime.admit()
        self._rest.add_done_callback(self._wake)
        try:
            self._submit_more()
        except BaseException:
            self.cancel()
            raise

    def take(self, start: int, timeout: float | None) -> list[Ended]:
        """How the calls from `start` on ended, as far as one batch goes."""
        with self._changed:
            if not self._changed.wait_for(lambda: start in self._ended or self._is_dropped(start), timeout):
                raise TimeoutError
            if start not in self._ended:
                raise CancelledError
            return self._ended.pop(start)

    def cancel(self) -> None:
        self._rest.cancel()
        with self._changed:
            futures = list(self._in_flight)
        for future in futures:
            future.cancel()

    def _is_dropped(self, start: int) -> bool:
        return self._rest.done() and any(start in span for span in self._unsent)

    def _wake(self, _: Future[Any]) -> None:
        with self._changed:
            self._changed.notify_all()

    def _submit_more(self) -> None:
        with self._changed:
            while self._unsent and len(self._in_flight) < 2 * self._workers and not self._rest.done():
                span = self._unsent.popleft()
                size = max(1, min(self._size, len(span) // (2 * self._workers)))
                if span[size:]:
                    self._unsent.appendleft(span[size:])
                self._submit(span[:size])
            if not self._unsent and not self._in_flight:
                self._rest.succeed(None)

    def _submit(self, span: range) -> None:
        future: TaskFuture[Any] = self._lifetime.admit(continuing=True)
        self._in_flight.add(future)
        future.add_done_callback(functools.partial(self._finished, span))
        try:
            self._dispatcher.send(
                future, self._call, messages.Mode.BATCH, self._calls[span.start : span.stop]
            )
        except BaseException as error:
            self._rest.cancel()
            future.fail(error)
            if not isinstance(error, Exception):
                raise

    def _finished(self, span: range, future: Future[Any]) -> None:
        error = CancelledError() if future.cancelled() else future.exception()
        ended, seconds = ([Ended(None, error)] * len(span), None) if error else future.result()
        self._bar.advance(len(ended))
        with self._changed:
            self._in_flight.discard(future)
            self._ended[span.start] = ended
            if span[len(ended) :]:
                self._unsent.appendleft(span[len(ended) :])
            if seconds is not None:
                fitting = int(_TARGET_SECONDS * len(ended) / max(seconds, 1e-6))
                self._size = max(1, min(fitting, _MAX_GROWTH * self._size))
            self._changed.notify_all()
        self._submit_more()
