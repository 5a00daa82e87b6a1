"""Light cones that leave out the gates that commute with what they carry."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeexec.quimb._circuit.sequence import Factor, GateSequence
from safeexec.quimb._hamiltonian.paulis import X, Y, Z
from safeexec.quimb._hamiltonian.terms import Overlap, Term

# Up to this many set bits, a loop in Python is quicker than a call to NumPy.
_FEW_BITS = 16
_ROWS_AT_ONCE = 4096


class Cone(NamedTuple):
    """The gates and wires that a term's value depends on. The union of two cones serves both terms.

    `gate_bits` has a bit for each gate of the circuit, so a deep circuit's many cones take little memory.
    """

    gate_bits: int
    qubits: frozenset[int]

    @property
    def gates(self) -> list[int]:
        return _set_bits(self.gate_bits)


def light_cones(sequence: GateSequence, terms: Sequence[Term]) -> list[Cone]:
    """Each term is carried back through the circuit as the Pauli letters that it may hold on each wire.

    All go at once: bit `t` of `held[letter][qubit]` belongs to term `t`.
    """
    gates, wires = sequence.gates, range(len(sequence.factors))
    if any(isinstance(term, Overlap) for term in terms):
        return [Cone((1 << len(gates)) - 1, frozenset(wires))] * len(terms)
    held, touched = {letter: [0] * len(wires) for letter in (X, Y, Z)}, [0] * len(wires)
    holding = [[row for letter, row in held.items() if axes & letter] for axes in range(8)]
    disturbed = [[row for letter, row in held.items() if axes & ~letter] for axes in range(8)]

    def spread(qubits: Sequence[int], axes: Sequence[int], bits: int) -> None:
        for qubit, own in zip(qubits, axes, strict=True):
            touched[qubit] |= bits
            for row in holding[own]:
                row[qubit] |= bits

    for number, term in enumerate(terms):
        spread(term.qubits, term.axes, 1 << number)
    terms_of_gates = []
    for gate in reversed(gates):
        reached = 0
        for qubit, own in zip(gate.qubits, gate.axes, strict=True):
            for row in disturbed[own]:
                reached |= row[qubit]
        spread(gate.qubits, gate.axes, reached)
        terms_of_gates.append(reached)

    # A cone holds all of a factor of the initial state, or none of it.
    for qubit, factor in enumerate(sequence.factors):
        touched[factor.qubits[0]] |= touched[qubit]
    qubit_bits = _transposed([touched[factor.qubits[0]] for factor in sequence.factors], len(terms))
    qubits = {bits: frozenset(_set_bits(bits)) for bits in set(qubit_bits)}
    gate_bits = _transposed(terms_of_gates[::-1], len(terms))
    return [Cone(own, qubits[bits]) for own, bits in zip(gate_bits, qubit_bits, strict=True)]


def _transposed(rows: Sequence[int], count: int) -> list[int]:
    """The `count` columns of a matrix of bits."""
    columns, size = [0] * count, count // 8 + 1
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[first : first + _ROWS_AT_ONCE]
        if sum(map(int.bit_count, some)) * 100 < len(some) * count + 10_000:
            for number, row in enumerate(some, first):
                for column in _set_bits(row):
                    columns[column] |= 1 << number
            continue
        packed = np.frombuffer(b"".join(row.to_bytes(size, "little") for row in some), np.uint8)
        bits = np.unpackbits(packed.reshape(-1, size).T.copy(), axis=0, count=count, bitorder="little")
        for column, own in enumerate(np.packbits(bits, axis=1, bitorder="little")):
            columns[column] |= int.from_bytes(own.tobytes(), "little") << first
    return columns


def _set_bits(bits: int) -> list[int]:
    """In rising order."""
    if bits.bit_count() > _FEW_BITS:
        packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little")).tolist()
    found = []
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found[::-1]


def factors_of(sequence: GateSequence, cone: Cone) -> list[Factor]:
    """The factors of the initial state in which the cone starts."""
    return [
        sequence.factors[qubit] for qubit in sorted(cone.qubits) if sequence.factors[qubit].qubits[0] == qubit
    ]
