"""From a circuit and its terms or target to the loss that a sweep lowers."""

import math
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.from_network import sequence_of
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._energy.evaluation import CircuitLoss
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._sweep.fit_target import on_entangled_pairs


class Goal(NamedTuple):
    """`mean` and `scale` are as in `Hamiltonian`. `norm` is as in `GateSequence`."""

    loss: CircuitLoss
    mean: float
    scale: float
    norm: float | None

    def reported(self, objective: float) -> float:
        """The energy, or a fit's infidelity."""
        return max(0.0, -math.expm1(-objective)) if self.loss.is_fit else objective


def plan_goal(
    variables: Variables, hamiltonian: Hamiltonian, optimize: Any, code: NativeCode, *, assume_unitary: bool
) -> Goal:
    """For a fit, the Hamiltonian's one term is the overlap."""
    ansatz = variables.ansatz
    gates = MovableGates.of(variables.tensors()[1], assume_unitary=assume_unitary)
    if any(len(term.qubits) > len(ansatz.sites) for term in hamiltonian.terms):
        ansatz = on_entangled_pairs(ansatz)
    movable = [ansatz.tensors[number] for number in variables.movable]
    sequence = sequence_of(ansatz.network, movable, gates.families, np.complex128)
    loss = CircuitLoss.planned(gates, sequence, hamiltonian.terms, hamiltonian.constant, optimize, code)
    return Goal(loss, hamiltonian.mean, hamiltonian.scale, sequence.norm)
