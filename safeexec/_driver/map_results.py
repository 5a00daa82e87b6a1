"""The iterators that `map` returns."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from safeexec._driver.batching import Batches
from safeexec._driver.task import Outcome
from safeexec._telemetry.progress import Progress


def chunks(calls: Iterator[tuple[Any, ...]], size: int) -> Iterator[list[tuple[Any, ...]]]:
    while chunk := list(itertools.islice(calls, size)):
        yield chunk


def _remaining(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


def _values(outcomes: list[Outcome]) -> Iterator[Any]:
    """Empties the list, so that a result is freed as soon as the caller drops it."""
    outcomes.reverse()
    while outcomes:
        if outcomes[-1].error is not None:
            raise outcomes[-1].error
        yield outcomes.pop().value


def from_futures(
    futures: deque[Future[Any]],
    later: Iterator[Future[Any]],
    chunked: bool,
    deadline: float | None,
    bar: Progress,
) -> Iterator[Any]:
    """One more task is taken from `later`, which submits it, for each that has ended."""
    try:
        while futures:
            futures[0].exception(_remaining(deadline))
            futures.extend(itertools.islice(later, 1))
            if chunked:
                yield from _values(futures.popleft().result()[0])
            else:
                yield futures.popleft().result()
    finally:
        for future in reversed(futures):
            future.cancel()
        bar.close()


def from_batches(batches: Batches, count: int, deadline: float | None, bar: Progress) -> Iterator[Any]:
    try:
        done = 0
        while done < count:
            outcomes = batches.take(done, _remaining(deadline))
            done += len(outcomes)
            yield from _values(outcomes)
    finally:
        batches.cancel()
        bar.close()
