"""Circuits and Hamiltonians for the tests, and their energies by dense linear algebra."""

import functools

import numpy as np
import quimb
import quimb.tensor as qtn

ANGLES = {"U3": 3, "CU3": 3, "FSIMG": 5, "SU4": 15}
ANGLES |= dict.fromkeys(["U2", "CU2", "FSIM", "FS", "GIVENS2", "XXPLUSYY", "XXMINUSYY"], 2)


def dense(terms, qubits):
    """The matrix of a `{where: operator}` dict or a list of Pauli strings."""
    if not isinstance(terms, dict):
        return sum(value * dense_string(letters, where, qubits) for letters, where, value in terms)
    return sum(quimb.pkron(op, [2] * qubits, np.atleast_1d(where)) for where, op in terms.items())


def dense_string(letters, where, qubits):
    at = dict(zip(where, letters.upper(), strict=True))
    return functools.reduce(np.kron, [np.asarray(quimb.pauli(at.get(qubit, "I"))) for qubit in range(qubits)])


def state(circuit):
    psi = circuit.psi
    return np.asarray(psi.to_dense(optimize="greedy")).ravel()


def energy(circuit, terms):
    """`terms` may also be the matrix itself."""
    vector = state(circuit)
    matrix = terms if hasattr(terms, "shape") else np.asarray(dense(terms, circuit.N))
    return (vector.conj() @ (matrix @ vector)).real


def random_terms(*wheres):
    return {where: quimb.rand_herm(2 ** np.size(where), seed=seed) for seed, where in enumerate(wheres)}


def add(circuit, label, *qubits, **options):
    angles = np.random.default_rng(circuit.num_gates).uniform(-3, 3, ANGLES.get(label, 1))
    circuit.apply_gate(label, *angles, *qubits, parametrize=True, **options)


def add_layer(circuit, label="U3", **options):
    for qubit in range(circuit.N):
        add(circuit, label, qubit, **options)


def mixed_circuit(**options):
    circuit = qtn.Circuit(5, **options)
    add_layer(circuit)
    circuit.cz(0, 3)
    circuit.swap(1, 4)
    circuit.apply_gate("IDEN", 2)
    circuit.apply_gate_raw(quimb.rand_uni(4, seed=1), (4, 2))
    add(circuit, "FSIM", 3, 1, contract=False)
    circuit.iswap(0, 1)
    circuit.ccx(4, 0, 2, contract=False)
    circuit.apply_gate("RY", 0.7, 3, controls=(0, 4), contract="auto-split-gate")
    add_layer(circuit, "RX")
    circuit.swap(0, 2)
    return circuit


def grid(side, depth, couple=lambda circuit, *bond: circuit.cz(*bond)):
    """Layers of U3 gates, and between them a gate on every bond of a square grid."""
    circuit = qtn.Circuit(side**2)
    bonds = [(q, q + 1) for odd in (0, 1) for q in range(side**2) if q % side in range(odd, side - 1, 2)]
    bonds += [tuple(q % side * side + q // side for q in bond) for bond in bonds]
    add_layer(circuit)
    for _ in range(depth):
        for bond in bonds:
            couple(circuit, *bond)
        add_layer(circuit)
    return circuit


def qaoa_ring(qubits=6):
    """One round of MaxCut, whose best energy is `-qubits / 2`. The angles have the tags GAMMA and BETA."""
    circuit, ring = qtn.Circuit(qubits), [(q, (q + 1) % qubits) for q in range(qubits)]
    for qubit in range(qubits):
        circuit.h(qubit)
    for edge in ring:
        circuit.rzz(0.3, *edge, parametrize=True, tags="GAMMA")
    for qubit in range(qubits):
        circuit.rx(0.5, qubit, parametrize=True, tags="BETA")
    return circuit, [("ZZ", edge, 1.0) for edge in ring]


def too_wide():
    """A circuit in which the light cone of qubit 0 fits in no memory."""
    circuit = qtn.Circuit(64, gate_contract=False)
    circuit.ry(0.3, 0, parametrize=True)
    for stride in (1, 27, 11, 45, 7, 19, 37, 23, 5, 29):
        for pair in (np.arange(64) * stride % 64).reshape(-1, 2):
            circuit.fsim(0.4, 0.3, *map(int, (pair + stride) % 64))
    return circuit
