"""Light cones that leave out the gates that commute with what they carry."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safeexec.quimb._circuit.sequence import Factor, GateSequence
from safeexec.quimb._hamiltonian.paulis import X, Y, Z
from safeexec.quimb._hamiltonian.terms import Overlap, Term


class Cone(NamedTuple):
    """The gates and wires that a term's value depends on. The union of two cones serves both terms."""

    gates: frozenset[int]
    qubits: frozenset[int]


def light_cones(sequence: GateSequence, terms: Sequence[Term]) -> list[Cone]:
    """Each term is carried back through the circuit as the Pauli letters that it may hold on each wire.

    All go at once: bit `t` of `held[letter][qubit]` belongs to term `t`.
    """
    gates, wires = sequence.gates, range(len(sequence.factors))
    if any(isinstance(term, Overlap) for term in terms):
        return [Cone(frozenset(range(len(gates))), frozenset(wires))] * len(terms)
    held = {letter: [0] * len(wires) for letter in (X, Y, Z)}

    def spread(qubits: Sequence[int], axes: Sequence[int], bits: int) -> None:
        for qubit, own in zip(qubits, axes, strict=True):
            for letter, row in held.items():
                if own & letter:
                    row[qubit] |= bits

    for number, term in enumerate(terms):
        spread(term.qubits, term.axes, 1 << number)
    members: list[list[int]] = [[] for _ in terms]
    for number in reversed(range(len(gates))):
        qubits, _, _, axes = gates[number]
        reached = 0
        for qubit, own in zip(qubits, axes, strict=True):
            for letter, row in held.items():
                if own & ~letter:
                    reached |= row[qubit]
        spread(qubits, axes, reached)
        for term_number in _set_bits(reached):
            members[term_number].append(number)

    cones = []
    for term, own_gates in zip(terms, members, strict=True):
        touched = {qubit for number in own_gates for qubit in gates[number].qubits}.union(term.qubits)
        factors = {id(factor): factor.qubits for factor in map(sequence.factors.__getitem__, touched)}
        cones.append(Cone(frozenset(own_gates), frozenset().union(*factors.values())))
    return cones


def _set_bits(bits: int) -> list[int]:
    if bits.bit_count() > 16:
        packed = np.frombuffer(bits.to_bytes(bits.bit_length() // 8 + 1, "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little")).tolist()
    found = []
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found


def factors_of(sequence: GateSequence, cone: Cone) -> list[Factor]:
    """The factors of the initial state in which the cone starts."""
    return [
        sequence.factors[qubit] for qubit in sorted(cone.qubits) if sequence.factors[qubit].qubits[0] == qubit
    ]
