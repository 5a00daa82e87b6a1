"""Find the ground state of an Ising ring with a variational circuit, on a pool of worker processes.

It needs the `quimb` extra. Run it as `python examples/vqe.py`.
"""

import time

import numpy as np
import quimb.tensor as qtn

import safeexec
from safeexec.quimb import TNOptimizer, expectation

QUBITS, DEPTH, FIELD = 40, 3, 0.5


def main():
    circuit = qtn.circ_ansatz_1D_brickwork(QUBITS, DEPTH, cyclic=True, seed=1)
    terms = [("ZZ", (qubit, (qubit + 1) % QUBITS), 1.0) for qubit in range(QUBITS)]
    terms += [("X", (qubit,), -FIELD) for qubit in range(QUBITS)]

    started = time.perf_counter()
    with safeexec.pool() as ex:
        optimizer = TNOptimizer(circuit, expectation(terms), executor=ex)
        optimizer.optimize(100)
        workers = len(ex.stats().workers)

    # The ring maps to free fermions, which gives its ground energy exactly.
    momenta = np.pi * np.arange(1, 2 * QUBITS, 2) / QUBITS
    exact = -np.sqrt(1 + FIELD**2 - 2 * FIELD * np.cos(momenta)).sum()
    print(f"Ising ring of {QUBITS} qubits, circuit of depth {DEPTH} with {optimizer.d} angles")
    print(f"  first energy  {optimizer.losses[0]:10.5f}")
    print(f"  final energy  {optimizer.loss_best:10.5f}")
    print(f"  exact energy  {exact:10.5f}  (the circuit is {1 - optimizer.loss_best / exact:.2%} above it)")
    print(f"{optimizer.nevals} gradients on {workers} workers in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
