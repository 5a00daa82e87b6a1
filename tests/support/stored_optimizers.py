"""Optimisers, losses and results of every route, which the files in golden/quimb-1 hold as first stored."""

import functools

import numpy as np
import quimb.tensor as qtn

from safeexec.quimb import TNOptimizer, expectation, sweep

TERMS = [("ZZ", (0, 1), 1.0), ("ZZ", (1, 2), 0.7), ("X", [0], -0.5), ("X", [2], -0.3)]
STEPS = 3


def chain():
    return qtn.circ_ansatz_1D_brickwork(3, 1, seed=1)


def tied():
    circuit = qtn.Circuit(3)
    for qubit in range(3):
        circuit.ry(0.2 + qubit, qubit, parametrize=True, tags="FIRST")
    circuit.rzz(0.0, 0, 1, parametrize=True)
    circuit.rx(0.0, 1, parametrize=True)
    circuit.rx(0.4, 2, parametrize=True)
    circuit.register_named_params({"a": 0.3, "b": 0.5}, {3: ["2 * a"], 4: ["a * b"]})
    return circuit


def mps(seed):
    return qtn.MPS_rand_state(3, 2, seed=seed)


def make(target, loss, **options):
    return TNOptimizer(target, loss, **{"autodiff_backend": "jax", "progbar": False} | options)


def _distance():
    """Made here, so that it is stored by value."""

    def distance(state, other, power, shift=0.0):
        return ((state.H | other).contract(all, optimize="greedy") - 1 - shift) ** power

    return distance


def _fit(loss, **options):
    return make(mps(1), loss, loss_constants={"other": mps(2)}, loss_kwargs={"power": 2}, **options)


OPTIMIZERS = {
    "state_vector": lambda: make(chain(), expectation(TERMS)),
    "contraction": lambda: make(chain(), expectation(TERMS, optimize="greedy"), constant_tags=["I0"]),
    "named_and_shared": lambda: make(tied(), expectation(TERMS), tags=["RZZ", "RX"], shared_tags=["FIRST"]),
    "network_of_a_circuit": lambda: make(chain().psi, expectation(TERMS), tags=["I0", "I1"]),
    "traced_energy": lambda: make(chain(), expectation(TERMS), norm_fn=lambda circuit: circuit),
    "mps_energy": lambda: make(mps(1), expectation(TERMS), bounds=(-2, 2), cache=False),
    "circuit_with_a_loss": lambda: make(chain(), lambda circuit: abs(circuit.psi.to_dense()[0, 0]) ** 2),
    "adam": lambda: _fit(_distance(), optimizer="adam", tags=["I1"]),
    "list_of_losses": lambda: _fit([_distance(), functools.partial(_distance(), shift=0.5)]),
    "pytree_without_jit": lambda: make(
        {"x": np.arange(3.0)}, lambda tree: ((tree["x"] - 0.5) ** 4).sum(), jit_fn=False
    ),
}


def stepped(name):
    optimizer = OPTIMIZERS[name]()
    optimizer.optimize(STEPS)
    return optimizer


def swept():
    return sweep(tied(), TERMS, shared_tags="FIRST", max_sweeps=1)
