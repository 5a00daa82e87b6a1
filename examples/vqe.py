"""Minimise the energy of an Ising ring with quimb's own TNOptimizer, one loss term per task."""

from functools import partial

import quimb
import quimb.tensor as qtn
from autoray import do

import safeexec

QUBITS = 4
circuit = qtn.circ_ansatz_1D_brickwork(QUBITS, 2, seed=1)
x, z = quimb.pauli("X"), quimb.pauli("Z")
operators = {(q, (q + 1) % QUBITS): z & z for q in range(QUBITS)} | dict.fromkeys(range(QUBITS), -0.5 * x)
light_cones = {where: circuit.get_reverse_lightcone_tags(where) for where in operators}


def energy(state, where, operators):
    inside = state.select(light_cones[where], "any")
    return do("real", (inside.gate(operators[where], where) | inside.H).contract(all, optimize="auto-hq"))


def minimise(executor):
    optimizer = qtn.TNOptimizer(
        circuit.psi,
        [partial(energy, where=where) for where in operators],
        tags=["U3"],
        loss_constants={"operators": operators},
        autodiff_backend="jax",
        executor=executor,
        progbar=False,
    )
    optimizer.optimize(100)
    return optimizer.losses


if __name__ == "__main__":
    with safeexec.pool() as ex:
        losses = minimise(ex)
        print(f"energy: {losses[0]:.5f} at first, {min(losses):.5f} after {len(losses)} steps")
        print(ex.stats())
