"""A circuit's loss and gradient on the engine, here or on an executor's workers, with the same result."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from safeexec._serialize.resident import Resident
from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._energy.routes import Part
from safeexec.quimb._memory_limit import out_of_memory
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._tasks import run_pure

#: A part's value, and its derivative by the ket's entry in each of its slots.
Slopes = tuple[complex, Array]


class CircuitLoss:
    """What is minimised, as plain arrays that a worker can hold.

    It is `constant` plus the parts or, in a fit, -log of the fidelity, whose amplitude is their sum. The
    logarithm keeps the slope of a large fit, whose first fidelity is lost in `1 - fidelity`.
    """

    def __init__(
        self, gates: MovableGates, parts: Sequence[Part], constant: float, *, is_fit: bool, code: NativeCode
    ) -> None:
        self.gates, self.parts, self.constant, self.is_fit, self.code = gates, parts, constant, is_fit, code
        self.nanoseconds = sum(part.nanoseconds for part in parts)

    @cached_property
    def _holders(self) -> list[list[int]]:
        holders: list[list[int]] = [[] for _ in self.gates.slots]
        for number, part in enumerate(self.parts):
            for gate in part.places:
                holders[gate].append(number)
        return holders

    def holding(self, gates: Iterable[int]) -> dict[int, list[int]]:
        """The numbers of the parts that hold any of `gates`, each with those that it holds."""
        held: dict[int, list[int]] = {}
        for gate in gates:
            for number in self._holders[gate]:
                held.setdefault(number, []).append(gate)
        return held

    def differentiate(self, numbers: Iterable[int], entries: Array) -> list[Slopes]:
        found = []
        for part in map(self.parts.__getitem__, numbers):
            try:
                found.append(part.differentiate(entries, self.code))
            except MemoryError:
                raise out_of_memory(part.bytes, part.name) from None
        return found

    @cached_property
    def _slots(self) -> Array:
        return np.concatenate([np.empty(0, int), *(part.slots for part in self.parts)])

    def total(self, found: Sequence[Slopes]) -> tuple[float, Array]:
        """From every part's result, the objective and an `e` with d objective = Re(e . d entries)."""
        environment = np.zeros(self.gates.size, complex)
        np.add.at(environment, self._slots, np.concatenate([environment[:0], *(own for _, own in found)]))
        value = complex(sum(own for own, _ in found))
        if not self.is_fit:
            return value.real + self.constant, 2 * environment
        return fit_objective(abs(value)), environment * (-2 / value if abs(value) > 1e-300 else 0)


def fit_objective(overlap: float) -> float:
    return -2 * math.log(max(overlap, 1e-300))


class Evaluator:
    """Each part is computed alone and the sums are taken in one order, so the executor changes no digit."""

    def __init__(self, loss: CircuitLoss, executor: Any) -> None:
        self.loss, self.executor = loss, executor
        self.resident = Resident(loss, "circuit loss")
        self._shares: dict[int, list[tuple[int, ...]]] = {}

    def __call__(self, angles: Array) -> tuple[float, Array]:
        """The objective, and its gradient by the angles."""
        loss = self.loss
        entries, pull_back = loss.gates.linearise(angles)
        if self.executor is None:
            found = loss.differentiate(range(len(loss.parts)), entries)
        else:
            shares = self._dealt(max(self.executor.size, 1))
            tasks = [partial(_differentiate, self.resident, share, entries) for share in shares]
            results = (
                zip(*pair, strict=True) for pair in zip(shares, run_pure(self.executor, tasks), strict=True)
            )
            found = [
                result
                for _, result in sorted(itertools.chain.from_iterable(results), key=lambda pair: pair[0])
            ]
        value, environment = loss.total(found)
        return value, pull_back(environment)

    def _dealt(self, workers: int) -> list[tuple[int, ...]]:
        """The costliest part first, each to the share that has least."""
        if workers not in self._shares:
            parts = self.loss.parts
            shares: list[tuple[float, int, list[int]]] = [(0.0, at, []) for at in range(workers)]
            for number in sorted(range(len(parts)), key=lambda number: -parts[number].nanoseconds):
                time, at, own = shares[0]
                own.append(number)
                heapq.heapreplace(shares, (time + parts[number].nanoseconds, at, own))
            self._shares[workers] = [tuple(sorted(own)) for _, _, own in shares if own]
        return self._shares[workers]


def _differentiate(loss: Resident[CircuitLoss], numbers: Sequence[int], entries: Array) -> list[Slopes]:
    return loss.value.differentiate(numbers, entries)
