"""Running the parts of a loss side by side, on threads or on an executor's workers.

A loss is a sum of parts. Each is computed alone, and the results come back in the parts' order, so no digit
depends on how many threads or workers there are.
"""

import heapq
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from safeexec._errors import SafeExecWarning, WorkerDiedError
from safeexec._serialize.reducers.jits import Resident
from safeexec.quimb import _threads

# What sharing out a step costs: a round trip to a worker, or waking a thread and, for each part, waiting for
# the interpreter's lock.
_ROUND_TRIP_NANOSECONDS = 300_000
_WAKE_NANOSECONDS, _LOCK_NANOSECONDS = 50_000, 30_000
_RERUNS = 3


class Part(Protocol):
    @property
    def nanoseconds(self) -> float:
        """About how long a step takes. Infinite if that is unknown."""


P = TypeVar("P", bound=Part)
R = TypeVar("R")

#: Given some parts and the number of threads that they may use, makes the function that one thread calls at
#: each step for their results. It is sent to the workers, and called where the parts will run.
Loader = Callable[[Sequence[P], int], Callable[..., Sequence[R]]]


def deal(parts: Sequence[Part], hands: int) -> list[list[int]]:
    """Divide the parts' numbers among `hands` threads or workers, so that their loads are about equal."""
    dealt: list[tuple[float, int, int, list[int]]] = [(0.0, 0, at, []) for at in range(hands)]
    for number in sorted(range(len(parts)), key=lambda number: -parts[number].nanoseconds):
        time, count, at, own = dealt[0]
        own.append(number)
        heapq.heapreplace(dealt, (time + parts[number].nanoseconds, count + 1, at, own))
    return sorted(sorted(own) for *_, own in dealt if own)


def pays(parts: Sequence[Part], hands: int, overhead: float = _ROUND_TRIP_NANOSECONDS) -> bool:
    """Whether dealing the parts saves more than `overhead`, which by default is that of an executor."""
    if len(parts) < 2 or hands < 2:
        return False
    times = [part.nanoseconds for part in parts]
    total = sum(times)
    return math.isinf(total) or total - max(*times, total / hands) > overhead


class _Share(Generic[P, R]):
    """The parts that one process computes at each step."""

    def __init__(self, parts: Sequence[P], load: Loader[P, R], threads: bool) -> None:
        self._parts, self._load, self._threads = parts, load, threads
        self._hands: list[tuple[list[int], Callable[..., Sequence[R]]]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Share, (self._parts, self._load, self._threads)

    def __call__(self, *arguments: Any) -> Sequence[R]:
        parts = self._parts
        if self._hands is None:
            cores = _threads.available()
            overhead = _WAKE_NANOSECONDS + _LOCK_NANOSECONDS * len(parts)
            hands = deal(parts, cores if self._threads and pays(parts, cores, overhead) else 1)
            self._hands = [(own, self._load([parts[at] for at in own], cores // len(hands))) for own in hands]
        if len(self._hands) == 1:
            return self._hands[0][1](*arguments)
        results: dict[int, R] = {}

        def run(numbers: list[int], compute: Callable[..., Sequence[R]]) -> None:
            results.update(zip(numbers, compute(*arguments), strict=True))

        _threads.run_all([partial(run, *hand) for hand in self._hands], len(self._hands))
        return [results[number] for number in range(len(parts))]


def _compute(share: Resident[_Share[P, R]], *arguments: Any) -> Sequence[R]:
    return share.value(*arguments)


class Runner(Generic[P, R]):
    """Gives each worker, or else this process, a share of the parts, which stays loaded there.

    With `threads`, a share is dealt to the threads of its process where that pays.
    """

    def __init__(
        self, parts: Sequence[P], load: Loader[P, R], executor: Any, *, threads: bool = True
    ) -> None:
        self._parts, self._load, self._executor, self._threads = parts, load, executor, threads
        self._shares: list[tuple[list[int], Resident[_Share[P, R]]]] = []
        self._workers = 0

    @property
    def shares(self) -> list[tuple[list[int], Resident[_Share[P, R]]]]:
        """They are dealt again when the number of workers changes."""
        workers = 1 if self._executor is None else max(1, min(self._executor.size, len(self._parts)))
        if workers != self._workers:
            self._shares = [
                (
                    own,
                    Resident(
                        _Share([self._parts[at] for at in own], self._load, self._threads), "loss parts"
                    ),
                )
                for own in deal(self._parts, workers)
            ]
            self._workers = workers
        return self._shares

    def __call__(self, *arguments: Any, on_share: Callable[[], object] = lambda: None) -> Sequence[R]:
        """Each part's result. `on_share` is called as each share ends."""
        shares = self.shares
        tasks = [(share, *arguments) for _, share in shares]
        found: list[Sequence[R]] = map_pure(self._executor, _compute, tasks, on_share)
        if len(found) == 1:
            return found[0]
        results: dict[int, R] = {}
        for (numbers, _), own in zip(shares, found, strict=True):
            results.update(zip(numbers, own, strict=True))
        return [results[number] for number in range(len(self._parts))]


def warn_if_wasted(parts: Sequence[Part], executor: Any) -> None:
    """Tell the user of an executor that the parts are too few or too quick for it."""
    total = sum(part.nanoseconds for part in parts)
    if executor is not None and math.isfinite(total) and not pays(parts, max(executor.size, 2)):
        warnings.warn(
            f"A step takes about {total / 1e6:.2g} ms in-process, and sharing it out would save less than "
            "sending it costs. Leave out executor= to make this optimisation faster.",
            SafeExecWarning,
            stacklevel=2,
        )


def map_pure(
    executor: Any,
    function: Callable[..., R],
    tasks: Sequence[tuple[Any, ...]],
    on_done: Callable[[], object] = lambda: None,
) -> list[R]:
    """Call `function` with each tuple of arguments, here if `executor` is None.

    The calls must have no side effects, since one is repeated if its worker dies. `on_done` is called, on
    this thread, as each ends.
    """
    results: dict[int, R] = {}
    if executor is None:
        for index, task in enumerate(tasks):
            results[index] = function(*task)
            on_done()
        return list(results.values())
    running = {executor.submit(function, *task): index for index, task in enumerate(tasks)}
    deaths = [0] * len(tasks)
    try:
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index = running.pop(future)
                try:
                    results[index] = future.result()
                except WorkerDiedError:
                    deaths[index] += 1
                    if deaths[index] > _RERUNS:
                        raise
                    running[executor.submit(function, *tasks[index])] = index
                else:
                    on_done()
    finally:
        for future in running:
            future.cancel()
    return [results[index] for index in range(len(tasks))]
