"""The futures behind one `map`, and the iterator over their results."""

import functools
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from safeexec._driver.futures import Outcome, TaskFuture
from safeexec._driver.lifetime import Lifetime
from safeexec._telemetry.progress import Progress


class MapResults:
    """Each future stands for a run of calls, and is filed under the position of the first.

    A run that is split keeps its future for the front part, and files one for the rest before that ends.
    """

    def __init__(
        self, lifetime: Lifetime, engine: object, timeout: float | None, bar: Progress | None
    ) -> None:
        self._lifetime, self._engine, self._bar = lifetime, engine, bar
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._futures: dict[int, tuple[Future[Any], bool]] = {}  # with whether it gives a list of outcomes
        self._is_closed = False

    def new_future(self, position: int) -> TaskFuture[Any]:
        future: TaskFuture[Any] = TaskFuture(self._engine)
        self.add(position, future, gives_list=True)
        self._lifetime.admit(future, continuing=position > 0)
        if self._is_closed:
            future.cancel()
        return future

    def add(self, position: int, future: Future[Any], *, gives_list: bool) -> None:
        self._futures[position] = future, gives_list
        if self._bar is not None:
            future.add_done_callback(functools.partial(_advance, self._bar, gives_list))

    def close(self) -> None:
        """Cancel the calls that have not started."""
        self._is_closed = True
        futures, self._futures = self._futures, {}
        for future, _ in reversed(futures.copy().values()):
            future.cancel()
        if self._bar is not None:
            self._bar.close()

    def values(self, later: Iterator[None]) -> Iterator[Any]:
        """In order. For each task that has ended, one step of `later` submits another."""
        try:
            position = 0
            while position in self._futures:
                remaining = None if self._deadline is None else self._deadline - time.monotonic()
                self._futures[position][0].exception(remaining)
                next(later, None)
                outcomes = _outcomes(*self._futures.pop(position))
                position += len(outcomes)
                # The list is emptied, so that a result is freed as soon as the caller drops it.
                outcomes.reverse()
                while outcomes:
                    if (error := outcomes[-1][1]) is not None:
                        raise error
                    yield outcomes.pop()[0]
        finally:
            self.close()


def _outcomes(future: Future[Any], gives_list: bool) -> list[Outcome]:
    return future.result() if gives_list else [(future.result(), None)]


def _advance(bar: Progress, gives_list: bool, future: Future[Any]) -> None:
    has_list = gives_list and not future.cancelled() and future.exception() is None
    bar.advance(len(future.result()) if has_list else 1)


def chunks(calls: Iterator[tuple[Any, ...]], size: int) -> Iterator[list[tuple[Any, ...]]]:
    while chunk := list(itertools.islice(calls, size)):
        yield chunk
