"""The problems that `circuits.py` times, as plain data that any simulator can read.

A gate is `(name, qubits, variables)`, where the last are positions in the vector of angles.
A term is `(letters, qubits, coefficient)`.
"""

import functools
import itertools

import numpy as np


def problem(qubits, gates, terms):
    count = 1 + max(variable for *_, variables in gates for variable in variables)
    start = np.random.default_rng(1).uniform(0, 2 * np.pi, count)
    return {"qubits": qubits, "gates": gates, "terms": terms, "start": start.tolist()}


def with_rotations(qubits, layers):
    """A U3 on every qubit, then each layer of CZ gates followed by a U3 on each qubit that it touched."""
    counter, gates = itertools.count(step=3), []
    for bonds, touched in [([], range(qubits)), *((bonds, sorted(set().union(*bonds))) for bonds in layers)]:
        gates += [("CZ", bond, ()) for bond in bonds]
        gates += [("U3", (q,), (at, at + 1, at + 2)) for q, at in zip(touched, counter, strict=False)]
    return gates


def brickwork(qubits, depth):
    """The gates of quimb's `circ_ansatz_1D_brickwork`."""
    return with_rotations(qubits, [[(q, q + 1) for q in range(odd, qubits - 1, 2)] for odd in (0, 1)] * depth)


def ising(qubits, depth):
    terms = [("ZZ", (q, (q + 1) % qubits), 1.0) for q in range(qubits)]
    return problem(qubits, brickwork(qubits, depth), terms + [("X", (q,), -0.5) for q in range(qubits)])


def heisenberg_grid(side=4, layers=3):
    bonds = [(q, q + 1) for odd in (0, 1) for q in range(side**2) if q % side in range(odd, side - 1, 2)]
    bonds += [tuple(q % side * side + q // side for q in bond) for bond in bonds]
    terms = [(2 * letter, bond, 0.25) for bond in bonds for letter in "XYZ"]
    return problem(side**2, with_rotations(side**2, [bonds] * layers), terms)


def pauli_strings(qubits=12, count=600, depth=3):
    random, terms = np.random.default_rng(2), []
    for _ in range(count):
        where = sorted(random.choice(qubits, random.integers(1, qubits + 1), replace=False).tolist())
        terms.append(("".join(random.choice(list("XYZ"), len(where))), where, random.normal() / count**0.5))
    return problem(qubits, brickwork(qubits, depth), terms)


def qaoa(qubits=8, rounds=2):
    """MaxCut on a Moebius ladder, with two shared angles for each round."""
    edges = [(q, (q + 1) % qubits) for q in range(qubits)] + [
        (q, q + qubits // 2) for q in range(qubits // 2)
    ]
    gates = [("H", (q,), ()) for q in range(qubits)]
    for layer in range(rounds):
        gates += [("RZZ", edge, (2 * layer,)) for edge in edges]
        gates += [("RX", (q,), (2 * layer + 1,)) for q in range(qubits)]
    return problem(qubits, gates, [("ZZ", edge, 1.0) for edge in edges])


PROBLEMS = {
    f"ising-{qubits}x{depth}": functools.partial(ising, qubits, depth)
    for qubits, depth in [(16, 2), (64, 2), (1000, 2), (12, 6), (10, 3)]
} | {"grid-4x4": heisenberg_grid, "strings-600": pauli_strings, "qaoa": qaoa}


def as_quimb(problem):
    """The circuit, and the tags of the gates that share their angles."""
    import quimb.tensor as qtn

    circuit, start = qtn.Circuit(problem["qubits"], gate_contract=False), np.array(problem["start"])
    uses = np.bincount([variable for *_, variables in problem["gates"] for variable in variables])
    for name, qubits, variables in problem["gates"]:
        tags = [f"ANGLE{variable}" for variable in variables if uses[variable] > 1]
        circuit.apply_gate(name, *start[list(variables)], *qubits, parametrize=bool(variables), tags=tags)
    return circuit, [f"ANGLE{variable}" for variable in np.flatnonzero(uses > 1)]


def light_cones(problem):
    """One smaller problem for each term, with the terms that lie within its qubits."""
    hosts = {}
    for term in sorted(problem["terms"], key=lambda term: -len(term[1])):
        own = frozenset(term[1])
        hosts.setdefault(next((host for host in hosts if own <= host), own), []).append(term)
    for host, terms in hosts.items():
        reached, gates = set(host), []
        for gate in reversed(problem["gates"]):
            if not reached.isdisjoint(gate[1]):
                reached.update(gate[1])
                gates.append(gate)
        local = {qubit: at for at, qubit in enumerate(sorted(reached))}
        gates, terms = (
            [(a, [local[q] for q in qubits], b) for a, qubits, b in own] for own in (gates[::-1], terms)
        )
        yield {"qubits": len(local), "gates": gates, "terms": terms}
