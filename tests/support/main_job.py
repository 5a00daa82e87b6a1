"""The source of a user's script: quimb's own TNOptimizer, with terms that read the script's globals."""

import numpy as np

DEFINITIONS = """
import functools, warnings, autoray, quimb, quimb.tensor as qtn, safeexec
warnings.filterwarnings("ignore", "dtype mismatch|Couldn't import")
circuit = qtn.circ_ansatz_1D_brickwork({qubits}, {depth}, seed=1)
x, z = quimb.pauli("X"), quimb.pauli("Z")
ops = {{(q, q + 1): z & z for q in range({qubits} - 1)}} | {{q: -0.5 * x for q in range({qubits})}}
cones = {{where: circuit.get_reverse_lightcone_tags(where) for where in ops}}

def energy(state, where, ops):
    cone = state.select(cones[where], "any")
    return autoray.do("real", (cone.gate(ops[where], where) | cone.H).contract(all, optimize="auto-hq"))

def minimise(executor, callback=None):
    terms = [functools.partial(energy, where=where) for where in ops]
    optimizer = qtn.TNOptimizer(
        circuit.psi, terms, tags=["U3"], loss_constants={{"ops": ops}}, autodiff_backend="jax",
        executor=executor, progbar=False, callback=callback,
    )
    optimizer.optimize(20)
    print("losses", optimizer.losses[0], min(optimizer.losses))
"""
SMALL = DEFINITIONS.format(qubits=2, depth=1)


def assert_runs_agree(output, runs):
    """`output` has the losses of `runs` runs, of which the first is the serial one."""
    losses = np.array([line.split()[1:] for line in output.splitlines() if line.startswith("losses")], float)
    assert len(losses) == runs
    assert losses[0, 1] < losses[0, 0] - 0.5
    np.testing.assert_allclose(losses, [losses[0]] * runs, atol=1e-4)
