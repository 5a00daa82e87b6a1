"""The reference problem: a brickwork circuit on an Ising ring, with one loss term per operator."""

import functools

import quimb
import quimb.tensor as qtn
from autoray import do


def ansatz(qubits, depth, seed=1):
    return qtn.circ_ansatz_1D_brickwork(qubits, depth, seed=seed)


def hamiltonian(qubits, field=0.5):
    x, z = quimb.pauli("X"), quimb.pauli("Z")
    couplings = {(site, (site + 1) % qubits): z & z for site in range(qubits)}
    return couplings | dict.fromkeys(range(qubits), -field * x)


def term_energy(state, ops, *, where, cone, optimize):
    inside = state.select(cone, "any")
    sandwich = inside.gate(ops[where], where) | inside.H
    return do("real", sandwich.contract(all, optimize=optimize))


def optimizer(cls=qtn.TNOptimizer, qubits=4, depth=2, *, field=0.5, seed=1, optimize="greedy", **options):
    circuit, ops = ansatz(qubits, depth, seed), hamiltonian(qubits, field)
    cones = {where: circuit.get_reverse_lightcone_tags(where) for where in ops}
    terms = [functools.partial(term_energy, where=w, cone=cones[w], optimize=optimize) for w in ops]
    defaults = {"tags": ["U3"], "loss_constants": {"ops": ops}, "autodiff_backend": "jax", "progbar": False}
    return cls(circuit.psi, terms, **(defaults | options))


def step(optimizer):
    """The loss and gradient at the current parameters."""
    return optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy())
