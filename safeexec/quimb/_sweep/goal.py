"""From a circuit and its terms or target to the loss that a sweep lowers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec._errors import InputError
from safeexec.quimb._arrays import TOLERANCE, Array, as_complex, isometry_defect
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._circuit.networks import movable_gates, sequence_of
from safeexec.quimb._circuit.sequence import GateSequence
from safeexec.quimb._energy.evaluation import CircuitLoss
from safeexec.quimb._energy.routes import choose_route
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian, read_hamiltonian
from safeexec.quimb._network.states import norm_of
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._sweep.target import on_entangled_pairs, read_target

_NORM_TOLERANCE = 1e-5


class Goal(NamedTuple):
    """`mean` and `scale` are as in `Hamiltonian`.

    `precision` is how well two routes agree, as a fraction of `scale`. They cancel different gates, so it is
    poor if the gates or the initial state were given in single precision.
    """

    loss: CircuitLoss
    mean: float
    scale: float
    precision: float

    def reported(self, objective: float) -> float:
        """The energy, or a fit's infidelity."""
        return max(0.0, -math.expm1(-objective)) if self.loss.is_fit else objective


def read_goal(
    ansatz: Ansatz, movable: Sequence[int], terms: Any, target: Any, optimize: Any, code: NativeCode
) -> Goal:
    gates = movable_gates([ansatz.tensors[number] for number in movable])
    defect = _require_unitary(ansatz, movable, gates)
    if target is None:
        hamiltonian = read_hamiltonian(terms, ansatz.sites)
    else:
        overlap = read_target(target, list(map(ansatz.network.site_ind, ansatz.sites)))
        hamiltonian = Hamiltonian([overlap], constant=0.0, mean=0.0, scale=1.0)
        if len(overlap.qubits) > len(ansatz.sites):
            ansatz = on_entangled_pairs(ansatz)
    sequence = sequence_of(ansatz.network, [ansatz.tensors[number] for number in movable], gates.families)
    defect = max(defect, _require_normalised(sequence, gates))
    parts = choose_route(sequence, hamiltonian.terms, optimize)
    loss = CircuitLoss(gates, parts, hamiltonian.constant, is_fit=target is not None, code=code)
    return Goal(loss, hamiltonian.mean, hamiltonian.scale, 1e-10 if defect < 1e-12 else 1e-4)


def _require_unitary(ansatz: Ansatz, movable: Sequence[int], gates: MovableGates) -> float:
    """Returns by how much the worst gate misses."""
    family_of, defects = dict(zip(movable, gates.families, strict=True)), {}
    for number, gate in enumerate(ansatz.gates):
        if gate.special:
            continue
        family = family_of.get(number)
        arrays = [family.samples[0]] if family else []
        if not (family and family.is_quimbs):
            arrays.append(as_complex(ansatz.tensors[number].data if gate.parametrize else gate.array))
        side = 2 ** len(gate.qubits)
        for array in arrays:
            if (key := (side, array.tobytes())) not in defects:
                defects[key] = (
                    isometry_defect(array.reshape(side, side)) if array.size == side**2 else math.inf
                )
            if not defects[key] <= TOLERANCE:
                raise InputError(
                    f"{ansatz.describe(number)} is not unitary, so light cones do not hold. "
                    "Replace it, or use safeexec.quimb.TNOptimizer with expectation(terms)."
                )
    return max(defects.values())


def _require_normalised(sequence: GateSequence, gates: MovableGates) -> float:
    """Returns by how much the norm misses."""
    if (norm := sequence.norm) is None:
        entries: Array = np.concatenate([family.samples[0] for family in gates.families])
        qubits, operands = sequence.factors[0]
        norm = norm_of(
            [one._replace(array=one.values(entries), gate=-1) for one in operands],
            qubits,
            "the initial state",
        )
    if not abs(norm - 1) <= _NORM_TOLERANCE:
        raise InputError(
            f"The circuit's state has the norm {norm:.6g}, not 1. "
            "Normalise psi0, and do not truncate gates with max_bond or cutoff."
        )
    return abs(norm - 1)
