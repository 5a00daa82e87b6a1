"""Minimise the energy of an Ising ring with quimb's own TNOptimizer, one loss term per task on dask.

    pip install "safeexec[dask,quimb]"
    python examples/stock_quimb_on_dask.py [QUBITS]

Most of the time goes to compiling each term, once. Wrapping the client is what keeps it to once.
"""

import sys
from functools import partial

import jax
import quimb
import quimb.tensor as qtn
from autoray import do
from distributed import Client, LocalCluster

import safeexec

jax.config.update("jax_enable_x64", True)

QUBITS = int(sys.argv[1]) if len(sys.argv) > 1 else 4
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
    # By default, dask's dashboard would listen on every interface.
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, **loopback)
    with cluster, Client(cluster) as client, safeexec.wrap(client) as ex:
        losses = minimise(ex)
        print(f"energy: {losses[0]:.5f} at first, {min(losses):.5f} after {len(losses)} steps")
        stats = ex.stats()
        print(f"{len(operators)} terms, {stats.tasks} tasks, {stats.compiles} compiles")
