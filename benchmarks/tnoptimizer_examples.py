"""Take one gradient of each kind of TNOptimizer problem in quimb's manual, and count what XLA compiles.

    python benchmarks/tnoptimizer_examples.py [EXAMPLE ...]

They run in one process, in which only the first to need a kernel compiles or loads it.
"""

import sys
import time
import warnings
from functools import partial

import jax
import numpy as np
import quimb
import quimb.tensor as qtn
import tnoptimizer_problems as problems

from safeexec.quimb import TNOptimizer

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def periodic_mps(cls):
    def normalised(state):
        return state.multiply(1 / (state.H @ state) ** 0.5, spread_over="all")

    def energy(state, hamiltonian):
        bra, operator, ket = qtn.tensor_network_align(state.H, hamiltonian, state)
        return (bra | operator | ket).contract(all, optimize="greedy")

    state = qtn.MPS_rand_state(64, 16, cyclic=True, seed=1)
    return cls(state, energy, normalised, {"hamiltonian": qtn.MPO_ham_heis(64, cyclic=True)})


def peps_energy(cls, **options):
    def energy(state, terms):
        return state.compute_local_expectation(terms, max_bond=16, normalized=True, **options)

    return cls(qtn.PEPS.rand(4, 4, 2, seed=1), energy, loss_constants={"terms": qtn.ham_2d_heis(4, 4).terms})


def circuit_to_unitary(cls):
    def distance(unitary, target):
        return 1 - abs((unitary.H & target).contract(all, optimize="greedy")) / 2**6

    matrix = quimb.expm(-2j * quimb.ham_ising(6, jz=1.0, bx=0.7, cyclic=False))
    target = qtn.Tensor(
        np.asarray(matrix).reshape([2] * 12), [f"{side}{at}" for side in "kb" for at in range(6)]
    )
    unitary = qtn.circ_ansatz_1D_brickwork(6, 9, seed=1).get_uni()
    return cls(unitary, distance, loss_constants={"target": target}, tags=["U3"])


def circuit_energy(cls):
    def energy(circuit):
        zz = np.diag([1.0, -1, -1, 1])
        options = {"simplify_sequence": "", "optimize": "greedy"}
        return sum(circuit.local_expectation(zz, (at, at + 1), **options).real for at in range(5))

    return cls(qtn.circ_ansatz_1D_brickwork(6, 2, seed=1), energy)


def fit(cls):
    def distance(network, target):
        return network.distance(target, method="overlap", optimize="greedy")

    network, target = (qtn.PEPS.rand(3, 3, bond, seed=bond) for bond in (2, 3))
    return cls(network, distance, loss_constants={"target": target})


def compressed_mps(cls):
    def infidelity(state, target):
        state = state.copy()
        state.compress(max_bond=6)
        return 1 - abs(state.H @ target) ** 2 / (state.H @ state)

    state, target = (qtn.MPS_rand_state(16, 8, seed=seed) for seed in (1, 2))
    return cls(state, infidelity, lambda state: state.equalize_norms(1.0), {"target": target})


EXAMPLES = {
    "periodic MPS": periodic_mps,
    "PEPS, cutoff=0": partial(peps_energy, cutoff=0.0),
    "PEPS, default cutoff": peps_energy,
    "circuit fitted to a unitary": circuit_to_unitary,
    "energy of a Circuit": circuit_energy,
    "fit of two networks": fit,
    "compressed MPS with equalised norms": compressed_mps,
    **{
        f"MERA by {method}": partial(problems.mera, sites=16, method=method)
        for method in ("qr", "svd", "mgs", "exp", "cayley", "householder")
    },
}


def main():
    warnings.simplefilter("ignore", UserWarning)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    print("| Example | First gradient, s | Step, ms | XLA compiles |\n|---|--:|--:|--:|")
    for name in sys.argv[1:] or EXAMPLES:
        optimizer = EXAMPLES[name](partial(TNOptimizer, **problems.DEFAULTS))
        events.clear()
        times = [time.perf_counter()]
        for _ in range(6):
            _, gradient = optimizer.vectorized_value_and_grad(optimizer.vectorizer.vector.copy())
            times.append(time.perf_counter())
        assert np.isfinite(gradient).all()
        first, *steps = np.diff(times)
        print(
            f"| {name} | {first:.2g} | {min(steps) * 1e3:.3g} | {events.count(COMPILE_EVENT)} |", flush=True
        )


if __name__ == "__main__":
    main()
