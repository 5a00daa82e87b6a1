"""Terms that share a state vector on their light cones, differentiated by the adjoint method."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.cones import Cone, factors_of
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._circuit.sequence import GateSequence, UnitaryGate
from safeexec.quimb._hamiltonian.paulis import String, Z
from safeexec.quimb._hamiltonian.terms import ChainTerm, MatrixTerm, Overlap, PauliTerm, Term
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY
from safeexec.quimb._network.states import dense_state
from safeexec.quimb._statevector.kernels import FEWEST_BITS
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._statevector.statevector import StateVector, Tables, applied

# Beyond this many qubits, the two states no longer fit in a core's own cache.
_CACHED_QUBITS = 14


def gate_passes(gate: UnitaryGate) -> float:
    """About how many multiplications a gate adds to a gradient, for each amplitude."""
    if len(gate.qubits) > 2:
        return 4 * 2.0 ** len(gate.qubits) + 200
    # A gate on one qubit is fused with its neighbour, which then costs 16 if it cost 6 before.
    return 5.0 if len(gate.qubits) == 1 else 14.0 if any(axes & ~Z for axes in gate.axes) else 6.0


def vectors_for(term: Term) -> float:
    """How many arrays of a state's size measuring it takes, with room for an initial state."""
    if isinstance(term, ChainTerm):
        return 7 + 2 * term.bond
    return 8 if isinstance(term, MatrixTerm) else 4 if isinstance(term, Overlap) else 3


def nanoseconds(width: int, gates: int, passes: float) -> float:
    """As measured on the processor that `paths` was, so that the two compare."""
    each_pass = 0.3 if width <= _CACHED_QUBITS else 0.4
    return 20_000 + 300 * gates + passes * 2.0 ** max(width, FEWEST_BITS) * each_pass


class Simulation:
    """`gates`, `strings` and the qubits of `wide` are numbered within the cone."""

    def __init__(self, sequence: GateSequence, cone: Cone, terms: Sequence[Term], nanoseconds: float) -> None:
        local = {qubit: at for at, qubit in enumerate(sorted(cone.qubits))}
        self.width, self.nanoseconds = len(local), nanoseconds
        self.name = f"A state vector of {self.width} qubits"
        self._factors = factors_of(sequence, cone)
        self.gates = [
            UnitaryGate(tuple(map(local.__getitem__, qubits)), matrix, movable, axes)
            for qubits, matrix, movable, axes in map(sequence.gates.__getitem__, sorted(cone.gates))
        ]
        self.strings: dict[String, float] = {
            tuple((local[qubit], letter) for qubit, letter in string): value
            for term in terms
            if isinstance(term, PauliTerm)
            for string, value in term.strings.items()
        }
        self.wide = [
            (term, [local[qubit] for qubit in term.qubits])
            for term in terms
            if isinstance(term, MatrixTerm | ChainTerm)
        ]
        self._overlap = terms[0] if isinstance(terms[0], Overlap) else None
        self.bytes = int(BYTES_PER_ENTRY * 2**self.width * max(map(vectors_for, terms)))
        self.multiplications = 2**self.width * (
            sum(map(gate_passes, self.gates)) + sum(term.passes for term in terms)
        )

    @cached_property
    def initial(self) -> Array | None:
        """The amplitudes that the gates start from, or None for the first basis state."""
        vectors = [
            dense_state(factor.operands, factor.qubits, "the initial state") for factor in self._factors
        ]
        if all(vector[0] == 1 and not vector[1:].any() for vector in vectors):
            return None
        amplitudes = np.ones(1, complex)
        for vector in vectors:
            amplitudes = np.outer(amplitudes, vector).ravel()
        order = np.argsort([qubit for factor in self._factors for qubit in factor.qubits])
        return amplitudes.reshape((2,) * self.width).transpose(order).ravel()

    @cached_property
    def _target(self) -> Array:
        assert self._overlap is not None
        return dense_state(self._overlap.state, self._overlap.qubits, "target")

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self.width, self.gates, self.strings)

    @property
    def places(self) -> dict[int, tuple[slice, int]]:
        return self._tables.places

    @property
    def slots(self) -> Array:
        return self._tables.slots

    def differentiate(self, entries: Array, code: NativeCode) -> tuple[complex, Array]:
        """The value, and its derivative by the ket's entry in each of `slots`."""
        vector = self._start(entries, code)
        with one_blas_thread() if self.wide or self._tables.wide else contextlib.nullcontext():
            vector.advance()
            self._measure(vector)
            return vector.overlap(), vector.retreat()

    def _start(self, entries: Array, code: NativeCode) -> StateVector:
        vector = StateVector.ready(self._tables, entries, code)
        if self.initial is None:
            vector.state.fill(0)
            vector.state[0, 0, 0] = 1
        else:
            vector.write(vector.state, self.initial)
        return vector

    def _measure(self, vector: StateVector) -> None:
        if self._overlap:
            return vector.write(vector.costate, self._target)
        vector.apply_strings()
        if self.wide:
            state, costate = vector.read(vector.state), vector.read(vector.costate)
            for term, qubits in self.wide:
                costate += applied(term.apply, state, qubits)
            vector.write(vector.costate, costate)

    def environments(self, entries: Array, gates: MovableGates, code: NativeCode) -> "StateEnvironments":
        return StateEnvironments(lambda held: self._environment(self._start(entries, code), held, gates))

    def environment_entries(self, held: Sequence[int], gates: MovableGates) -> int:
        """The size of the arrays that the environment of these gates takes to make."""
        size = math.prod(gates.families[gate].size for gate in held)
        states = math.prod(len(gates.families[gate].support) for gate in held) << self.width
        # A fit keeps none of those states, but takes as long to make them.
        return max(size, states >> 2) if self._overlap else size**2 + 2 * states

    def _environment(self, vector: StateVector, held: Sequence[int], gates: MovableGates) -> Array:
        """The value is linear in each gate of the ket, so the circuit is run once for each of its entries."""
        supports = [gates.families[gate].support for gate in held]
        shape = [gates.families[gate].size for gate in held]
        ends = self._ends(
            vector, held, [gates.slots[g].start + own for g, own in zip(held, supports, strict=True)]
        )
        if self._overlap:
            values = np.array([vector.overlap() for vector in ends])
        else:
            kets, bras = np.empty((2, math.prod(map(len, supports)), 1 << self.width), complex)
            for ket, bra, vector in zip(kets, bras, ends, strict=True):
                ket[:], bra[:] = vector.read(vector.state), vector.read(vector.costate).conj()
            values, supports, shape = kets @ bras.T, supports * 2, shape * 2
        whole = np.zeros(shape, complex)
        whole[np.ix_(*supports)] = values.reshape(list(map(len, supports)))
        return whole

    def _ends(
        self, vector: StateVector, held: Sequence[int], choices: Sequence[Array]
    ) -> Iterator[StateVector]:
        first = min(self.places[gate][1] for gate in held)
        vector.advance(0, first)
        before = vector.state.copy()
        windows = [self.places[gate][0] for gate in held]
        for chosen in itertools.product(*choices):
            for window, slot in zip(windows, chosen, strict=True):
                vector.entries[window] = self.slots[window] == slot
            vector.state[:] = before
            vector.advance(first)
            self._measure(vector)
            yield vector


class StateEnvironments:
    """The same interface as `TreeEnvironments`, with nothing kept from one gate to the next."""

    size = 0

    def __init__(self, around: Callable[[Sequence[int]], Array]) -> None:
        self.around = around

    def forget(self, gate: int) -> None:
        pass
