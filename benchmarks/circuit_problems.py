"""The problems that `circuits.py` times, as plain data that any simulator can read.

A gate is `(name, qubits, variables)`, where the last are positions in the vector of angles.
The name `PXZY` is a rotation about that string, which each simulator is given in the form that suits it.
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


def numbered(gates):
    """`(name, qubits)` pairs, with a variable of its own for each rotation."""
    counter = itertools.count()
    return [(name, qubits, (next(counter),) if name[0] in "RP" else ()) for name, qubits in gates]


def layered(qubits, depth=6):
    """RY and RZ on each qubit and then CNOTs that reach further in each layer, for a Heisenberg ring."""
    gates = []
    for reach in range(1, depth + 1):
        gates += [(name, (q,)) for q in range(qubits) for name in ("RY", "RZ")]
        gates += [("CNOT", (q, (q + reach) % qubits)) for q in range(qubits)]
    terms = [(2 * letter, (q, (q + 1) % qubits), 0.25) for q in range(qubits) for letter in "XYZ"]
    return problem(qubits, numbered(gates), terms)


def free_qaoa(qubits, rounds=4):
    """MaxCut on a ring with a random chord at each vertex, and with an angle for each gate."""
    chords = np.random.default_rng(3).permutation(qubits).reshape(-1, 2).tolist()
    edges = sorted(
        {tuple(sorted(edge)) for edge in [*((q, (q + 1) % qubits) for q in range(qubits)), *chords]}
    )
    layer = [("RZZ", edge) for edge in edges] + [("RX", (q,)) for q in range(qubits)]
    gates = [("H", (q,)) for q in range(qubits)] + layer * rounds
    return problem(qubits, numbered(gates), [("ZZ", edge, 0.5) for edge in edges])


def excitations(qubits, count=60):
    """Double excitations under the Jordan-Wigner mapping, for a Hamiltonian like a molecule's."""
    random = np.random.default_rng(4)

    def strings(parity):
        a, b, c, d = sorted(random.choice(qubits, 4, replace=False).tolist())
        for w, x, y, z in itertools.product("XY", repeat=4):
            if (w + x + y + z).count("Y") % 2 == parity:
                letters = w + "Z" * (b - a - 1) + x + y + "Z" * (d - c - 1) + z
                yield letters, (*range(a, b + 1), *range(c, d + 1))

    gates = [("X", (q,)) for q in range(qubits // 2)]
    gates += [("P" + letters, where) for _ in range(count) for letters, where in strings(1)]
    terms = [("ZZ", pair, random.normal()) for pair in itertools.combinations(range(qubits), 2)]
    terms += [(*string, 0.1 * random.normal()) for _ in range(2 * count) for string in strings(0)]
    return problem(qubits, numbered(gates), terms)


PROBLEMS = {
    f"ising-{qubits}x{depth}": functools.partial(ising, qubits, depth)
    for qubits, depth in [(16, 2), (64, 2), (1000, 2), (12, 6), (10, 3)]
} | {"grid-4x4": heisenberg_grid, "strings-600": pauli_strings, "qaoa": qaoa}
PROBLEMS |= {
    "layered-20": functools.partial(layered, 20),
    "qaoa-22": functools.partial(free_qaoa, 22),
    "excitations-14": functools.partial(excitations, 14),
}
#: Run only when it is named.
LARGEST = {"layered-26": functools.partial(layered, 26)}


def decomposed(gates, *, ladders=True):
    """Each rotation about a string as changes of basis around a ladder of CNOTs, or a `MULTIRZ`."""
    for name, qubits, variables in gates:
        if name[0] != "P":
            yield name, qubits, variables
            continue
        changes = {"X": ["H"], "Y": ["SDG", "H"], "Z": []}
        into = [
            (gate, (q,), ()) for letter, q in zip(name[1:], qubits, strict=True) for gate in changes[letter]
        ]
        into += [("CNOT", pair, ()) for pair in itertools.pairwise(qubits) if ladders]
        yield from into
        yield ("RZ", qubits[-1:], variables) if ladders else ("MULTIRZ", qubits, variables)
        yield from (("S" if gate == "SDG" else gate, *rest) for gate, *rest in reversed(into))


def as_quimb(problem):
    """The circuit, and the tags of the gates that share their angles."""
    import quimb.tensor as qtn

    circuit, start = qtn.Circuit(problem["qubits"], gate_contract=False), np.array(problem["start"])
    uses = np.bincount([variable for *_, variables in problem["gates"] for variable in variables])
    for name, qubits, variables in decomposed(problem["gates"]):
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
