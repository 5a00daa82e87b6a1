"""The energies of a circuit of quimb's gates, as one operation on its angles."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._energy.evaluation import CircuitLoss, Evaluator
from safeexec.quimb._energy.operation import Energies, Linearised
from safeexec.quimb._energy.routes import Part, announce, choose_route
from safeexec.quimb._energy.scope import Scope
from safeexec.quimb._energy.traced import traced_values, values_of
from safeexec.quimb._energy.traced_state import State, movable_entries
from safeexec.quimb._hamiltonian.terms import Term, is_overlap
from safeexec.quimb._memory_limit import using
from safeexec.quimb._network.contraction import Contraction
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._statevector.simulation import Simulation


class CircuitEnergies(Energies):
    """Up to `size` observables of one circuit. They can be added until the route is chosen."""

    def __init__(self, state: State, size: int, optimize: Any, scope: Scope) -> None:
        super().__init__()
        self.size, self._sequence, self._gates, self._optimize = size, state.sequence, state.gates, optimize
        self._movable = MovableGates([one.family for one in state.gates for _ in range(one.gates)])
        self._code, self._progress = NativeCode(scope.cache, scope.progress), scope.progress
        self._observables: list[Sequence[Term]] = []
        self._is_open, self._is_projector = True, np.zeros(size, bool)
        self._parts: list[Part] | None = None
        self._evaluator: Evaluator | None = None

    def add(self, observables: Sequence[Sequence[Term]]) -> slice | None:
        """Returns where their values will be, or None if it is full or its route is chosen."""
        start = len(self._observables)
        if not self._is_open or start + len(observables) > self.size:
            return None
        self._observables += observables
        window = slice(start, len(self._observables))
        self._is_projector[window] = list(map(is_overlap, observables))
        return window

    def prepare(self) -> float:
        return float(sum(part.nanoseconds for part in self._route()))

    def _route(self) -> list[Part]:
        if self._parts is None:
            self._is_open = False
            numbers = range(len(self._observables))
            # An overlap takes every gate, so it shares only a state vector that it would need by itself.
            overlaps = self._chosen([number for number in numbers if self._is_projector[number]])
            if any(isinstance(part, Simulation) for part in overlaps):
                self._parts = self._chosen(numbers)
            else:
                self._parts = overlaps + self._chosen([n for n in numbers if not self._is_projector[n]])
            if self._progress:
                announce(self._parts)
        return self._parts

    def _chosen(self, numbers: Sequence[int]) -> list[Part]:
        terms = [term for number in numbers for term in self._observables[number]]
        owners = [number for number in numbers for _ in self._observables[number]]
        return choose_route(self._sequence, terms, self._optimize, observables=owners) if terms else []

    def __getstate__(self) -> dict[str, Any]:
        self._route()  # So that every worker takes the same route.
        return super().__getstate__() | {"_evaluator": None}

    def evaluate(self, point: Array) -> Array:
        """A network is contracted by NumPy, since planning it for the engine would take longer."""
        entries, _ = self._movable.linearise(point.astype(float))
        values, networks = np.zeros(self.size, complex), defaultdict(list)
        for part in self._route():
            if isinstance(part, Contraction):
                networks[part.observables[0]].append(part)
            else:
                values[list(part.observables)] += self._measured(part, entries)
        with one_blas_thread():
            for number, parts in networks.items():
                values[number] += sum(values_of(parts, entries))
        return self._real(values)

    def _real(self, values: Array) -> Array:
        """A projector's amplitude is squared."""
        return np.where(self._is_projector, values * values.conj(), values).real

    def _measured(self, simulation: Simulation, entries: Array) -> Array:
        with using(simulation.bytes, simulation.name):
            return simulation.measure(entries, self._code)

    def linearise(self, point: Array) -> Linearised:
        """A part with one energy is differentiated now. One with several waits for their weights."""
        if self._evaluator is None:
            self._sort_parts()
        assert self._evaluator is not None
        entries, by_angles = self._movable.linearise(point.astype(float))
        found = self._evaluator.slopes(entries)
        values = np.zeros(self.size, complex)
        np.add.at(values, self._owners, [value for value, _ in found])
        slopes = np.concatenate([entries[:0], *(own for _, own in found)])
        for part in self._shared:
            values[list(part.observables)] += self._measured(part, entries)

        def pull(weights: Array) -> Array:
            if not weights[: len(self._observables)].any():
                return np.zeros(len(point))
            # The parts give derivatives by the ket alone, and the bra adds as much.
            weights = 2 * weights * np.where(self._is_projector, values.conj(), 1)
            environment = np.zeros(len(entries), complex)
            np.add.at(environment, self._slots, slopes * weights[self._slot_owners])
            for part in self._shared:
                with using(part.bytes, part.name):
                    own = part.weighted_slopes(entries, self._code, weights[list(part.observables)].tolist())
                np.add.at(environment, part.slots, own)
            return by_angles(environment)

        return self._real(values), pull

    def _sort_parts(self) -> None:
        """Into the state vectors that wait for weights, and the parts that an `Evaluator` runs."""
        self._shared: list[Simulation] = []
        single = []
        for part in self._route():
            first, *others = part.observables
            if isinstance(part, Simulation) and (others or self._is_projector[first]):
                self._shared.append(part)
            else:
                single.append(part)
        self._owners: Array = np.array([part.observables[0] for part in single], np.intp)
        self._slots = np.concatenate([np.empty(0, int), *(part.slots for part in single)])
        self._slot_owners = np.repeat(self._owners, [len(part.slots) for part in single])
        self._evaluator = Evaluator(
            CircuitLoss(self._movable, single, 0, is_fit=False, code=self._code), None
        )

    def traced(self, point: Any) -> Any:
        self._is_open = False
        observables = [*self._observables, *[()] * (self.size - len(self._observables))]
        return traced_values(self._sequence, observables, movable_entries(self._gates, point), self._optimize)
