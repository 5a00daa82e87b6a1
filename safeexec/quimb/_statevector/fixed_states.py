"""An entangled initial state and a fit's target, which are made anew for each gradient rather than kept.

Kept as vectors, each would add half to the memory that a gradient takes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from safeexec.quimb._arrays import Array, Operand
from safeexec.quimb._circuit.sequence import read_sequence
from safeexec.quimb._contracting.constant_states import DenseState, dense_state
from safeexec.quimb._hamiltonian.terms import Overlap
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY
from safeexec.quimb._statevector import wide_operators
from safeexec.quimb._statevector.buffer import Buffer
from safeexec.quimb._statevector.cliffords import Gate, fixed_gate, index_bits, inverse_of
from safeexec.quimb._statevector.schedule import Schedule
from safeexec.quimb._statevector.statevector import StateVector

_MOST_SLABS = 64


class NetworkState:
    """A constant network on the qubits `qubits`, contracted one slab at a time."""

    def __init__(self, operands: Sequence[Operand], qubits: Sequence[int], dtype: np.dtype[Any]) -> None:
        size = 2 ** len(qubits)
        if size <= wide_operators.SPARE_ENTRIES:
            self._dense: Array | None = dense_state(operands, qubits, "a constant state")
            return
        # What is small enough to keep is contracted once. Of an MPS, that is each half.
        kept = size * dtype.itemsize // (4 * BYTES_PER_ENTRY)
        self._operands = DenseState(operands, qubits).partly_contracted(operands, kept)
        slab = max(wide_operators.SPARE_ENTRIES // 4, size // _MOST_SLABS)
        fixed = len(qubits) - (slab.bit_length() - 1)
        self._dense, self._fixed = None, qubits[:fixed]
        self._contraction = DenseState(self._slab_network(0), qubits[fixed:], most_entries=slab)

    def _slab_network(self, number: int) -> list[Operand]:
        values = {qubit: number >> bit & 1 for bit, qubit in enumerate(reversed(self._fixed))}
        return [operand.fixed_at(values) for operand in self._operands]

    def slabs(self) -> Iterator[tuple[slice, Array]]:
        """Consecutive parts of the amplitudes, each with its place."""
        if self._dense is not None:
            yield slice(None), self._dense
            return
        for number in range(2 ** len(self._fixed)):
            slab = self._contraction.contract([operand.array for operand in self._slab_network(number)])
            yield slice(number * len(slab), (number + 1) * len(slab)), slab

    def write(self, buffer: Buffer) -> None:
        amplitudes = buffer.overwritten()
        for place, slab in self.slabs():
            amplitudes[place] = slab


class Target:
    """The state of an overlap, made in the costate's memory by its own gates, if it is a circuit.

    `spared` are the Clifford gates that are not applied to the state. They are taken back from the target.
    """

    def __init__(self, term: Overlap, spared: Sequence[Gate], dtype: np.dtype[Any]) -> None:
        self._width, self._dtype = len(term.qubits), dtype
        sequence = read_sequence(term.state, term.qubits, [], np.complex128)
        self._start = NetworkState(sequence.initial_operands, term.qubits, dtype)
        gates = [fixed_gate(index_bits(gate.qubits, self._width), gate.matrix) for gate in sequence.gates]
        self._gates = [*gates, *inverse_of(spared)]
        self._programs: dict[bool, Schedule] = {}

    def _run_gates(self, vector: StateVector, *, backwards: bool = False) -> None:
        if not self._gates:
            return
        if backwards not in self._programs:
            gates = inverse_of(self._gates) if backwards else self._gates
            self._programs[backwards] = Schedule(
                self._width, gates, [], self._dtype, is_dense=True, applies_cliffords=True
            )
        vector.on_costate(self._programs[backwards]).forward()

    def write(self, vector: StateVector) -> None:
        """Make it the costate."""
        self._start.write(vector.costate)
        self._run_gates(vector)
        if self._gates and 2**self._width <= wide_operators.SPARE_ENTRIES:  # It is small enough to keep.
            qubits = tuple(range(self._width))
            whole = Operand(qubits, vector.costate.amplitudes().reshape((2,) * self._width).copy())
            self._start, self._gates = NetworkState([whole], qubits, self._dtype), []

    def add(self, vector: StateVector, weight: complex) -> None:
        """Add `weight` times it to the costate. What that already holds goes back through the gates first."""
        if not vector.costate.is_zero:
            self._run_gates(vector, backwards=True)
        amplitudes = vector.costate.amplitudes()
        for place, slab in self._start.slabs():
            amplitudes[place] += weight * slab
        self._run_gates(vector)
