"""Running contractions in this process, or on an executor's workers, with the same results."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from safeexec._serialize.resident import Resident
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._sweep.arrays import Array
from safeexec.quimb._sweep.problem import Problem
from safeexec.quimb._sweep.segments import Segment, Update, update_segment
from safeexec.quimb._sweep.tape import Tape
from safeexec.quimb._tasks import run_pure


class Dispatcher:
    def __init__(self, problem: Problem, executor: Any) -> None:
        self._problem, self._executor = problem, executor
        self._resident = Resident(problem, "sweep problem")

    def updates(self, segments: Sequence[Segment], angles: Array) -> Iterator[Update]:
        """The updates of segments that share no network."""
        entries, _ = self._problem.gates.linearise(angles)
        if self._executor is None:
            runs = [update_segment(self._problem, segment, angles, entries) for segment in segments]
            return itertools.chain.from_iterable(runs)
        tasks = [partial(_update, self._resident, segment, angles, entries) for segment in segments]
        return itertools.chain.from_iterable(run_pure(self._executor, tasks))

    def objective(self, angles: Array) -> tuple[float, Array]:
        """The objective, and its gradient by the angles."""
        problem, count = self._problem, len(self._problem.jobs)
        entries, pull_back = problem.gates.linearise(angles)
        # A lone tape runs in about the time that it takes to send a task.
        if self._executor is None or (count == 1 and isinstance(problem.jobs[0], Tape)):
            parts = problem.differentiate(range(count), entries)
        else:
            lanes = min(count, max(self._executor._max_workers, 1))
            tasks = [
                partial(_differentiate, self._resident, range(n, count, lanes), entries) for n in range(lanes)
            ]
            dealt = run_pure(self._executor, tasks)
            parts = [dealt[job % lanes][job // lanes] for job in range(count)]
        value, environment = problem.total(parts)
        return value, pull_back(environment)


@one_blas_thread()
def _update(problem: Resident[Problem], segment: Segment, angles: Array, entries: Array) -> list[Update]:
    return list(update_segment(problem.value, segment, angles, entries))


@one_blas_thread()
def _differentiate(problem: Resident[Problem], jobs: range, entries: Array) -> list[tuple[Array, Array]]:
    return problem.value.differentiate(jobs, entries)
