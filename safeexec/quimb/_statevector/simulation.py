"""Terms that share a state vector on their light cones, differentiated by the adjoint method."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from safeexec.quimb._arrays import Array
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.cones import Cone, factors_of
from safeexec.quimb._circuit.gates import MovableGates, consecutive
from safeexec.quimb._circuit.sequence import Factor, GateSequence, UnitaryGate
from safeexec.quimb._contracting.constant_states import dense_state
from safeexec.quimb._hamiltonian.paulis import String
from safeexec.quimb._hamiltonian.terms import ChainTerm, MatrixTerm, Overlap, PauliTerm, Term
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY
from safeexec.quimb._statevector.cliffords import Gate, fixed_gate, index_bits
from safeexec.quimb._statevector.costs import Cost, gate_form
from safeexec.quimb._statevector.fixed_states import NetworkState, Target
from safeexec.quimb._statevector.native import NativeCode, Workspace
from safeexec.quimb._statevector.schedule import Schedule
from safeexec.quimb._statevector.statevector import StateVector
from safeexec.quimb._statevector.wide_operators import add_term

_NO_LIMIT = contextlib.nullcontext()


class _Observable(NamedTuple):
    """A Hamiltonian's strings and its other terms, or an overlap, on the qubits of the cone."""

    strings: dict[String, float]
    wide: list[tuple[MatrixTerm | ChainTerm, list[int]]]
    overlaps: list[Overlap]


class _Run(NamedTuple):
    """What one call of a simulation works with. If `is_held`, the memory still has the final state."""

    vector: StateVector
    workspace: Workspace
    initial: NetworkState | None
    targets: dict[Overlap, Target]
    is_held: bool

    def start(self) -> None:
        self.initial.write(self.vector.state) if self.initial else self.vector.start()

    def simulated(self) -> StateVector:
        if not self.is_held:
            self.start()
            self.vector.forward()
        return self.vector


class Simulation:
    """`gates`, `strings` and the qubits of `wide` are numbered within the cone.

    Term `t` belongs to the observable numbered `observables[t]`, and by default all belong to one.
    """

    def __init__(
        self,
        sequence: GateSequence,
        cone: Cone,
        terms: Sequence[Term],
        cost: Cost,
        observables: Sequence[int] | None = None,
    ) -> None:
        self._local = local = {qubit: at for at, qubit in enumerate(sorted(cone.qubits))}
        self.width, self._dtype = len(local), np.dtype(sequence.dtype)
        self.nanoseconds, self.multiplications, self.bytes = cost
        self.name = f"A state vector of {self.width} qubits"
        self._factors = factors_of(sequence, cone)
        self.gates = [sequence.gates[number] for number in cone.gates]
        if self.width < len(sequence.factors):
            self.gates = [
                UnitaryGate(
                    tuple([local[q] for q in one.qubits]), one.matrix, one.movable, one.axes, one.span
                )
                for one in self.gates
            ]
        numbers = observables or [0] * len(terms)
        by_number = {number: _Observable({}, [], []) for number in sorted(set(numbers))}
        for number, term in zip(numbers, terms, strict=True):
            strings, wide, overlaps = by_number[number]
            if isinstance(term, PauliTerm):
                for string, value in term.strings.items():
                    own = tuple((local[qubit], letter) for qubit, letter in string)
                    strings[own] = strings.get(own, 0.0) + value
            elif isinstance(term, Overlap):
                overlaps.append(term)
            else:
                wide.append((term, [local[qubit] for qubit in term.qubits]))
        self.observables, self._observables = tuple(by_number), list(by_number.values())
        self.wide = [pair for one in self._observables for pair in one.wide]
        self._overlaps = [term for one in self._observables for term in one.overlaps]
        self._is_entangled = any(len(factor.qubits) > 1 for factor in self._factors)

    @cached_property
    def strings(self) -> dict[String, float]:
        total: dict[String, float] = {}
        for observable in self._observables:
            for string, value in observable.strings.items():
                total[string] = total.get(string, 0.0) + value
        return total

    @cached_property
    def initial(self) -> Array | None:
        """For tracing: the amplitudes that the gates start from, or None for the first basis state."""
        vectors = list(map(_amplitudes_of, self._factors))
        if all(vector[0] == 1 and not vector[1:].any() for vector in vectors):
            return None
        order = np.argsort([qubit for factor in self._factors for qubit in factor.qubits])
        amplitudes = functools.reduce(np.multiply.outer, vectors)
        return amplitudes.reshape((2,) * self.width).transpose(order).ravel()

    @cached_property
    def places(self) -> dict[int, slice]:
        """For each movable gate, where its entries are in `slots`."""
        movable = [gate for gate in self.gates if gate.movable >= 0]
        windows = consecutive([gate.matrix.size for gate in movable])
        return {gate.movable: window for gate, window in zip(movable, windows, strict=True)}

    @cached_property
    def slots(self) -> Array:
        matrices = (gate.matrix for gate in self.gates if gate.movable >= 0)
        return np.concatenate([np.empty(0, int), *matrices], axis=None)

    def _program(self, code: NativeCode) -> Schedule:
        """Planned at first use. Light cones of one shape share theirs."""
        gates, top = [], self.width - 1
        for factor in () if self._is_entangled else self._factors:
            # A product state is made by gates, and so takes no memory.
            a, b = _amplitudes_of(factor).tolist()
            if (a, b) != (1, 0):
                matrix = np.array([[a, -b.conjugate()], [b, a.conjugate()]], complex)
                gates.append(fixed_gate((top - self._local[factor.qubits[0]],), matrix))
        for gate in self.gates:
            bits, form = index_bits(gate.qubits, self.width), gate_form(gate)
            if gate.movable < 0:
                gates.append(Gate(bits, form, gate.matrix.astype(complex, copy=False)))
            else:
                gates.append(Gate(bits, form, None, self.places[gate.movable].start))
        strings = [observable.strings for observable in self._observables]
        is_dense = bool(self._is_entangled or self.wide or self._overlaps)
        key = (
            (self.width, self._dtype, is_dense, bool(self.wide)),
            tuple((bits, form if matrix is None else matrix.tobytes()) for bits, form, matrix, _ in gates),
            tuple(tuple(own.items()) for own in strings),
        )
        if key not in code.programs:
            code.programs[key] = Schedule(
                self.width, gates, strings, self._dtype, is_dense=is_dense, applies_cliffords=bool(self.wide)
            )
        code.programs[self] = code.programs[key]
        return code.programs[key]

    @contextlib.contextmanager
    def _running(self, entries: Array, code: NativeCode) -> Iterator["_Run"]:
        """Borrows the working memory, and gives it the gates' entries."""
        program, workspace = code.programs.get(self) or self._program(code), code.borrow()
        try:
            held, workspace.holds = workspace.holds, None
            with one_blas_thread() if program.is_dense else _NO_LIMIT:
                initial, targets = code.fixed_states.get(self) or self._fixed_states(program, code)
                vector = code.vector(program, workspace)
                vector.entries[:] = entries[self.slots]
                is_held = held is not None and held == (self, vector.entries.tobytes())
                yield _Run(vector, workspace, initial, targets, is_held)
        finally:
            code.give_back(workspace)

    def _fixed_states(
        self, program: Schedule, code: NativeCode
    ) -> tuple[NetworkState | None, dict[Overlap, Target]]:
        operands = [operand for factor in self._factors for operand in factor.operands]
        initial = NetworkState(operands, list(self._local), self._dtype) if self._is_entangled else None
        targets = {term: Target(term, program.frame.owed(), self._dtype) for term in self._overlaps}
        code.fixed_states[self] = initial, targets
        return initial, targets

    def _add_energy(self, vector: StateVector, number: int, weight: float) -> float:
        """Add `weight` times a Hamiltonian times the state to the costate. Returns its energy."""
        value = vector.add_strings(number, weight)
        for term, qubits in self._observables[number].wide:
            value += add_term(term, qubits, weight, vector.state.amplitudes(), vector.costate.amplitudes())
        return value

    def measure(self, entries: Array, code: NativeCode) -> Array:
        """The value of each of `observables`."""
        with self._running(entries, code) as run:
            vector, values = run.simulated(), np.zeros(len(self.observables), complex)
            for number in range(len(values)):
                vector.costate.clear()
                values[number] = self._add_energy(vector, number, 0.0)
            for number, observable in enumerate(self._observables):
                for term in observable.overlaps:
                    run.targets[term].write(vector)
                    values[number] += vector.overlap()
            run.workspace.holds = self, vector.entries.tobytes()
            return values

    def differentiate(self, entries: Array, code: NativeCode) -> tuple[complex, Array]:
        """The one observable's value, and a derivative `e` by the ket's entry in each of `slots`.

        `Re(e . d entries)` is right for each change that the gates' angles can make. For an overlap,
        `Re(e . d entries / value)` is right instead, which is what its modulus needs.
        """
        with self._running(entries, code) as run:
            if run.vector.is_scripted:
                return run.vector.run_script()
            vector = run.simulated()
            if not run.targets:
                vector.costate.clear()
                return self._add_energy(vector, 0, 1.0), vector.adjoint()
            (target,) = run.targets.values()
            target.write(vector)
            value = vector.overlap()
            phase = value / abs(value) if value else 1
            vector.costate.amplitudes()[:] *= phase
            return value, vector.adjoint() * phase

    def weighted_slopes(self, entries: Array, code: NativeCode, weights: Sequence[complex]) -> Array:
        """The derivative `e`, as in `differentiate`, of the real part of the observables' weighted sum."""
        with self._running(entries, code) as run:
            vector = run.simulated()
            overlaps = [
                (term, weights[n]) for n, one in enumerate(self._observables) for term in one.overlaps
            ]
            if run.is_held and overlaps:  # `measure` has left the last target in the costate.
                vector.costate.amplitudes()[:] *= overlaps.pop()[1].conjugate()
            else:
                vector.costate.clear()
            for term, weight in overlaps:
                if weight:
                    run.targets[term].add(vector, weight.conjugate())
            for number, weight in enumerate(weights):
                if weight:
                    self._add_energy(vector, number, weight.real)
            return vector.adjoint()

    def environments(self, entries: Array, gates: MovableGates, code: NativeCode) -> "StateEnvironments":
        return StateEnvironments(functools.partial(self._environment, entries, gates, code))

    @cached_property
    def _bases(self) -> dict[int, tuple[Array, Array]]:
        """For each movable gate, `_basis_of` its span."""
        return {
            gate.movable: _basis_of(
                None if gate.span is None else gate.span.astype(complex).tobytes(), gate.matrix.size
            )
            for gate in self.gates
            if gate.movable >= 0
        }

    def environment_entries(self, held: Sequence[int], gates: MovableGates) -> int:
        """The size of the arrays that the environment of these gates takes to make."""
        size = math.prod(gates.families[gate].size for gate in held)
        states = math.prod(len(self._bases[gate][0]) for gate in held) << self.width
        # A fit keeps none of those states, but takes as long to make them.
        return max(size, states >> 2) if self._overlaps else size**2 + 2 * states

    def update_bytes(self, held: Sequence[int], gates: MovableGates) -> int:
        """What `_environment` holds at once: the working memory, the state before the gates, and its own."""
        size = math.prod(gates.families[gate].size for gate in held)
        own = size if self._overlaps else self.environment_entries(held, gates)
        return self.bytes + BYTES_PER_ENTRY * ((1 << self.width) + own)

    def _environment(
        self, entries: Array, gates: MovableGates, code: NativeCode, held: Sequence[int]
    ) -> Array:
        """The state is linear in each gate, so the circuit is run once for each matrix of its basis."""
        windows = [self.places[gate] for gate in held]
        choices = list(itertools.product(*(self._bases[gate][0] for gate in held)))
        with self._running(entries, code) as run:
            vector = run.vector
            first = min(vector.program.positions[window.start] for window in windows)
            run.start()
            vector.forward(0, first)
            before = vector.state.packets().copy()
            for target in run.targets.values():
                target.write(vector)
            # A fit needs only each state's overlap with the target.
            length = 1 if run.targets else vector.state.size
            kets, bras = np.empty((2, len(choices), length), complex)
            for ket, bra, matrices in zip(kets, bras, choices, strict=True):
                for window, matrix in zip(windows, matrices, strict=True):
                    vector.entries[window] = matrix
                vector.state.clear()
                vector.state.packets()[:] = before
                vector.forward(first)
                if run.targets:
                    ket[:] = vector.overlap()
                    continue
                vector.costate.clear()
                self._add_energy(vector, 0, 1.0)
                ket[:] = vector.state.amplitudes()
                np.conjugate(vector.costate.amplitudes(), out=bra)
        # From the bases back to the gates' entries, in the order in which their families list them.
        maps = [
            self._bases[gate][1][np.argsort(self.slots[window])]
            for gate, window in zip(held, windows, strict=True)
        ]
        if not self._overlaps:
            maps += [one.conj() for one in maps]
        tensor = kets if self._overlaps else kets @ bras.T
        for one in maps:
            tensor = tensor.reshape(one.shape[1], -1).T @ one.T
        return tensor.reshape([len(one) for one in maps])


def _amplitudes_of(factor: Factor) -> Array:
    return dense_state(factor.operands, factor.qubits, "the initial state")


@functools.lru_cache(256)
def _basis_of(span: bytes | None, size: int) -> tuple[Array, Array]:
    """A complex basis picked from the span's matrices, and the map from entries to weights in it."""
    if span is None:
        return np.eye(size), np.eye(size)
    matrices = np.frombuffer(span, complex).reshape(-1, size)
    _, order = scipy.linalg.qr(matrices.T, mode="r", pivoting=True)
    basis = matrices[order[: np.linalg.matrix_rank(matrices)]]
    return basis, np.linalg.pinv(basis)


class StateEnvironments:
    """The same interface as `TreeEnvironments`, with nothing kept from one gate to the next."""

    size = 0

    def __init__(self, around: Callable[[Sequence[int]], Array]) -> None:
        self.around = around

    def forget(self, gate: int) -> None:
        pass
