"""Checking a state or a unitary to fit, and turning it into an overlap."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import quimb.tensor as qtn

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._arrays import Operand, as_complex, is_isometry
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.gate_tensors import Placements
from safeexec.quimb._circuit.problem_identity import array_digest, fixed_gates, network_digest
from safeexec.quimb._circuit.sequence import overlap_with_state
from safeexec.quimb._compat import network_in
from safeexec.quimb._contracting.constant_states import dense_state, operand_of, scale_operands
from safeexec.quimb._hamiltonian.terms import Overlap

_MOST_CHECKED_QUBITS = 8


def read_target(target: Any, outputs: Sequence[str]) -> Overlap:
    """A unitary becomes a state of twice as many qubits: its rows, then its columns."""
    if isinstance(target, qtn.circuit.CircuitBase):
        target = network_in(target) if isinstance(target, qtn.Circuit) else target.psi
    elif isinstance(target, qtn.Tensor):
        target = target.as_network()
    state, width = (
        _network(target, outputs) if isinstance(target, qtn.TensorNetwork) else _array(target, len(outputs))
    )
    overlap = overlap_with_state(state, width, "target")
    if width > len(outputs) and (len(state) == 1 or len(outputs) <= _MOST_CHECKED_QUBITS):
        side = 2 ** len(outputs)
        if not is_isometry(
            dense_state(overlap.state, overlap.qubits, "target").reshape(side, side) * side**0.5
        ):
            raise InputError("target is not unitary, so no circuit can equal it. Give a unitary or a state.")
    return overlap


def target_digest(target: Any) -> str:
    """Of a target that `read_target` has accepted."""
    if isinstance(target, qtn.Circuit):
        return network_digest(network_in(target), {}, described=fixed_gates(target))
    if isinstance(target, qtn.circuit.CircuitBase | qtn.Tensor):
        target = target.as_network() if isinstance(target, qtn.Tensor) else target.psi
    if not isinstance(target, qtn.TensorNetwork):
        return array_digest(as_complex(target, copy=False).ravel())
    # The same tensors are another target if other indices count as its rows.
    ends = (getattr(target, name, ()) for name in ("site_inds", "upper_inds", "lower_inds"))
    return f"{network_digest(target, {})}{list(map(tuple, ends))}"


def on_entangled_pairs(ansatz: Ansatz) -> Ansatz:
    """The circuit's gates on one half of each pair. The overlap of two such states is their unitaries'."""
    count = len(ansatz.sites)
    pairs = [
        qtn.Tensor(np.eye(2) / 2**0.5, (f"k{q}", f"k{count + q}"), (f"I{q}", f"I{count + q}"))
        for q in range(count)
    ]
    start = qtn.TensorNetwork(pairs).view_as(
        qtn.TensorNetworkGenVector, sites=range(2 * count), site_ind_id="k{}", site_tag_id="I{}"
    )
    circuit, qubit_at = qtn.Circuit(psi0=start), {site: qubit for qubit, site in enumerate(ansatz.sites)}
    placements = Placements(ansatz.circuit)
    for number, gate in enumerate(ansatz.gates):
        qubits, controls = (
            [qubit_at[site] for site in sites or ()] for sites in (gate.qubits, gate.controls)
        )
        if not gate.parametrize and (gate.special or controls):  # quimb applies these in one way only.
            circuit.apply_gate(gate.copy_with(qubits=qubits, controls=controls or None))
            continue
        found = placements.require(number, "told from the initial state")
        if gate.parametrize:
            tensor = ansatz.tensors[number]
            array = qtn.array_ops.PArray(tensor.fn, tensor.params, tensor.shape)
            circuit.apply_gate_raw(array, controls + qubits, contract=False, transpose=found.is_transposed)
        else:
            circuit.apply_gate_raw(found.matrix(), qubits, contract=False)
    return Ansatz(circuit)


def _network(network: Any, outputs: Sequence[str]) -> tuple[list[Operand], int]:
    physical: Sequence[Hashable] = getattr(network, "site_inds", outputs)
    if is_operator := isinstance(network, qtn.TensorNetworkGenOperator):
        physical = [*network.upper_inds, *network.lower_inds]
    sizes = [network.ind_size(index) if index in network.ind_map else 0 for index in physical]
    qubit_at = {index: qubit for qubit, index in enumerate(physical)}
    loose = [index for index in network.outer_inds() if index not in qubit_at and network.ind_size(index) > 1]
    if loose or sizes != [2] * len(outputs) * (1 + is_operator):
        raise InputError(
            f"target must be a state or an operator of {len(outputs)} qubits, with the open indices "
            f"{outputs[0]} to {outputs[-1]} of size 2. It has {network.outer_dims_inds()}."
        )
    operands = [
        operand_of([qubit_at.get(i, str(i)) for i in t.inds], as_complex(t.data, copy=False)) for t in network
    ]
    return operands + scale_operands(network), len(physical)


def _array(target: Any, qubits: int) -> tuple[list[Operand], int]:
    try:
        array = as_complex(target, copy=False)
    except (TypeError, ValueError):
        raise InputTypeError(
            f"target must be a vector, a matrix, a tensor network or a Circuit, not {type(target).__name__}."
        ) from None
    length = 2**qubits
    if array.shape not in ((length,), (length, 1), (2,) * qubits, (length, length), (2,) * 2 * qubits):
        raise InputError(
            f"target has the shape {array.shape}, but a state of {qubits} qubits needs ({length},), "
            f"and a unitary {(length, length)}."
        )
    width = array.size.bit_length() - 1
    return [Operand(tuple(range(width)), array.reshape((2,) * width))], width
