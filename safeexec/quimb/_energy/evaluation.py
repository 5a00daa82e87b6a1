"""A circuit's loss and gradient on the engine, here or on an executor's workers, with the same result."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from safeexec._errors import SafeExecWarning
from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._circuit.sequence import GateSequence, with_start_as_gates
from safeexec.quimb._energy.routes import Part, choose_route
from safeexec.quimb._hamiltonian.terms import Overlap, PauliTerm, Term
from safeexec.quimb._memory_limit import fits, out_of_memory
from safeexec.quimb._parallel import Runner
from safeexec.quimb._statevector.native import NativeCode

#: A part's value, and its derivative by the ket's entry in each of its slots.
Slopes = tuple[complex, Array]

# Larger parts run one after another, since the limit on memory holds for each alone.
_MOST_BYTES_ON_THREADS = 64 << 20
# Up to here a circuit is quick without light cones too.
_FEW_QUBITS = 10


class CircuitLoss:
    """What is minimised, as plain arrays that a worker can hold.

    It is `constant` plus the parts or, in a fit, -log of the fidelity, whose amplitude is their sum. The
    logarithm keeps the slope of a large fit, whose first fidelity is lost in `1 - fidelity`. Where the
    state's norm can change, `norm` has the parts of its square, which then come last in `parts`.
    """

    def __init__(
        self,
        gates: MovableGates,
        parts: Sequence[Part],
        constant: float,
        *,
        is_fit: bool,
        code: NativeCode,
        norm: Sequence[Part] = (),
    ) -> None:
        self.gates, self.constant, self.is_fit, self.code = gates, constant, is_fit, code
        self.parts, self._terms = [*parts, *norm], len(parts)
        self.is_normalised = not norm
        self.nanoseconds = sum(part.nanoseconds for part in self.parts)

    @classmethod
    def planned(
        cls,
        gates: MovableGates,
        sequence: GateSequence,
        terms: Sequence[Term],
        constant: float,
        optimize: Any,
        code: NativeCode,
    ) -> "CircuitLoss":
        """By the quickest route. A single `Overlap` makes it a fit."""
        if sequence.near_miss and len(sequence.factors) > _FEW_QUBITS:
            warnings.warn(
                f"A gate on the qubits {sequence.near_miss} is nearly unitary, but not to rounding, as "
                "with complex64 or with printed digits. The result is exact, but the gates before it get no "
                "light cones, which can be far slower. Replace its matrix by scipy.linalg.polar(matrix)[0], "
                "computed in complex128.",
                SafeExecWarning,
                stacklevel=2,
            )
        route = partial(choose_route, sequence, as_gates=with_start_as_gates(sequence, gates.families))
        parts = route(terms, optimize)
        norm = route([PauliTerm((0,), {(): 1.0})], optimize) if sequence.norm is None else ()
        is_fit = any(isinstance(term, Overlap) for term in terms)
        return cls(gates, parts, constant, is_fit=is_fit, code=code, norm=norm)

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

    @cached_property
    def _slots(self) -> list[Array]:
        halves = self.parts[: self._terms], self.parts[self._terms :]
        return [np.concatenate([np.empty(0, int), *(part.slots for part in half)]) for half in halves]

    def _sum(self, found: Sequence[Slopes], slots: Array) -> Slopes:
        environment = np.zeros(self.gates.size, complex)
        np.add.at(environment, slots, np.concatenate([environment[:0], *(own for _, own in found)]))
        return complex(sum(own for own, _ in found)), environment

    def total(self, found: Sequence[Slopes]) -> tuple[float, Array]:
        """From every part's result, the objective and an `e` with d objective = Re(e . d entries)."""
        value, environment = self._sum(found[: self._terms], self._slots[0])
        if not math.isfinite(math.hypot(value.real, value.imag)):  # A user's gate need not exist everywhere.
            return math.nan, environment * math.nan
        if self.is_fit:
            environment *= -2 / value if abs(value) > 1e-300 else 0
        if self.is_normalised:
            if self.is_fit:
                return fit_objective(abs(value)), environment
            return value.real + self.constant, 2 * environment
        square, growth = self._sum(found[self._terms :], self._slots[1])
        if not 1e-280 < square.real < math.inf:
            return math.nan, growth * math.nan
        if self.is_fit:
            return fit_objective(abs(value) / square.real**0.5), environment + 2 * growth / square.real
        energy = value.real / square.real
        return energy + self.constant, 2 * (environment - energy * growth) / square.real


def fit_objective(overlap: float) -> float:
    return -2 * math.log(max(overlap, 1e-300))


class Evaluator:
    """It raises `NotUnitaryError` where the loss was planned on an assumption that fails."""

    def __init__(self, loss: CircuitLoss, executor: Any) -> None:
        self.loss = loss
        sizes = sorted((part.bytes for part in loss.parts), reverse=True)
        is_small = max(sizes, default=0) <= _MOST_BYTES_ON_THREADS and fits(
            sum(sizes[: _threads.available()])
        )
        self._run = Runner(loss.parts, partial(_load, loss.code), executor, threads=is_small)

    def __call__(self, angles: Array) -> tuple[float, Array]:
        """The objective, and its gradient by the angles."""
        entries, pull_back = self.loss.gates.linearise(angles)
        value, environment = self.loss.total(self.slopes(entries))
        return value, pull_back(environment)

    def slopes(self, entries: Array) -> Sequence[Slopes]:
        """Each part's result."""
        return self._run(entries)


def _load(code: NativeCode, parts: Sequence[Part], threads: int) -> Callable[[Array], list[Slopes]]:
    # Parts of one shape share working memory, so threads that run side by side need a copy each.
    own = code if threads == _threads.available() else copy.copy(code)

    def differentiate(entries: Array) -> list[Slopes]:
        found = []
        for part in parts:
            try:
                found.append(part.differentiate(entries, own))
            except MemoryError:
                raise out_of_memory(part.bytes, part.name) from None
        return found

    return differentiate
