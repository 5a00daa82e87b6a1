"""Where each gate of a circuit's list lies in its network.

The list does not say that a gate was applied with `dagger` or `transpose`, so that is read from the network.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import autoray
import numpy as np
import quimb.tensor as qtn
from quimb.tensor.circuit import GATE_SIZE, PARAM_GATES

from safeexec._errors import InputError
from safeexec.quimb import _compat
from safeexec.quimb._arrays import ROUNDING, SINGLE_ROUNDING, Array, are_single, as_complex
from safeexec.quimb._circuit.gates import Controlled

# The most that quimb's default cutoff drops when it splits a gate.
_SPLIT_CUTOFF = 1e-4


class Placement(NamedTuple):
    """`outputs` and `inputs` have an index for each control, and then for each of the gate's qubits."""

    tensors: Sequence[Any]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    is_transposed: bool = False
    is_conjugated: bool = False

    def matrix(self) -> Array:
        """What the network applies."""
        labels = {index: at for at, index in enumerate({i: 0 for one in self.tensors for i in one.inds})}
        operands: list[Any] = [
            x for one in self.tensors for x in (as_complex(one.data), [labels[i] for i in one.inds])
        ]
        joined: Array = np.einsum(*operands, [labels[index] for index in self.outputs + self.inputs])
        return joined.reshape(2 ** len(self.outputs), -1)


class Placements:
    def __init__(self, circuit: Any) -> None:
        self._circuit, self._gates, self._network = circuit, circuit.gates, _compat.network_in(circuit)
        self._position = {key: at for at, key in enumerate(self._network.tensor_map)}
        self._number = {circuit.gate_tag(number): number for number in range(len(self._gates))}

    def find(self, number: int) -> Placement | None:
        """None if the gate has no tensors of its own: it is a swap, or quimb contracted it with others."""
        gate, network = self._gates[number], self._network
        keys = sorted(network.tag_map.get(self._circuit.gate_tag(number), ()), key=self._position.__getitem__)
        # Later gates may have inherited the tag, and psi0 may have it from an earlier circuit.
        keys = [k for k in keys if all(self._number.get(t, 0) <= number for t in network.tensor_map[k].tags)]
        count, controls = len(gate.qubits), len(gate.controls or ())
        if not keys or (gate.special and not controls):
            return None
        last = network.tensor_map[keys[-1]]
        pieces = 1 if last.ndim == 2 * (count + controls) else controls + 1 if controls else 2
        tensors = [network.tensor_map[key] for key in keys[-pieces:]]
        first = self._position[keys[-len(tensors)]]

        def is_input(index: str) -> bool:
            return any(self._position[key] < first for key in network.ind_map[index])

        ways = [
            way
            for way in _ways(tensors, count, controls, is_input)
            if all(map(is_input, way.inputs)) and not any(map(is_input, way.outputs))
        ]
        if not ways or isinstance(last, qtn.PTensor):
            return ways[0] if ways else None
        given = as_complex(gate.array).reshape(2**count, -1)

        def distance(way: Placement) -> float:
            if controls:  # quimb's last piece holds the gate less the identity.
                found = as_complex(last.data[1]).reshape(given.shape) + np.eye(len(given))
            else:
                found = way.matrix().T if way.is_transposed else way.matrix()
            return float(np.abs(found - (given.conj() if way.is_conjugated else given)).max())

        best = min(ways, key=distance)
        rounding = SINGLE_ROUNDING if are_single([last.data]) else ROUNDING
        allowed = _SPLIT_CUTOFF if pieces == 2 and not controls else rounding
        return best if distance(best) <= allowed * np.abs(given).max() else None

    def require(self, number: int, purpose: str) -> Placement:
        if (found := self.find(number)) is None:
            raise InputError(
                f"{describe(number, self._gates[number])} cannot be {purpose}, because quimb contracted or "
                "truncated it. Apply it and its neighbours with contract=False."
            )
        return found


def _ways(tensors: Sequence[Any], count: int, controls: int, is_input: Any) -> list[Placement]:
    """How quimb may have laid a gate out in these tensors."""
    shapes, width = [one.ndim for one in tensors], count + controls
    if shapes == [2 * width]:
        rows, columns = tensors[0].inds[:width], tensors[0].inds[width:]
        is_transposed = is_input(rows[0])
        ends = [(columns, rows) if is_transposed else (rows, columns)]
    elif controls and shapes == [3] * controls + [1 + 2 * count]:
        outputs = [index for one in tensors for index in one.inds[1 : 1 + one.ndim // 2]]
        inputs = [index for one in tensors for index in one.inds[1 + one.ndim // 2 :]]
        return [Placement(tensors, tuple(outputs), tuple(inputs))]
    elif shapes == [3, 3] and width == 2 and tensors[0].inds[2] == tensors[1].inds[0]:
        (out0, near, _), (_, out1, far) = (one.inds for one in tensors)
        if is_transposed := is_input(out1):
            out1, far = far, out1
        ends = [((out0, out1), (near, far)), ((out0, out1), (far, near))]  # The second splits across a swap.
    else:
        return []
    conjugations = (True, False) if is_transposed else (False,)
    return [
        Placement(tensors, *end, is_transposed, conjugated) for end in ends for conjugated in conjugations
    ]


def describe(number: int, gate: Any) -> str:
    return f"Gate {number} ({gate.tag or 'raw'} on qubits {gate.qubits})"


class ControlledGate(qtn.Gate):  # type: ignore[misc]
    """A gate with angles, whose controls are the first of its `qubits`, as in quimb's CRY and CCX.

    quimb cannot apply a parametrised gate that has `controls`, so `Circuit.from_gates` would fail on that.
    """

    __slots__ = ()

    @property
    def label(self) -> str:
        return "C" * self._control_count + str(super().label)

    @property
    def _control_count(self) -> int:
        return len(self.qubits) - int(GATE_SIZE[super().label])

    def build_array(self) -> Any:
        function = Controlled(PARAM_GATES[super().label], self._control_count)
        array = qtn.array_ops.PArray(function, self.params, (2,) * 2 * len(self.qubits))
        return array if self.parametrize else array.data


def _freed(gate: Any) -> Any:
    if not gate.controls:
        return gate.copy_with(parametrize=True)
    qubits = (*gate.controls, *gate.qubits)
    return ControlledGate(gate.label, gate.params, qubits, round=gate.round, parametrize=True)


def with_angles_freed(circuit: Any) -> Any:
    """A copy in which every gate that has angles is parametrised, and all else is as it was."""
    circuit = circuit.copy()
    placements, network = Placements(circuit), _compat.network_in(circuit)
    replaced: dict[int, Any] = {}
    for number, gate in enumerate(circuit.gates):
        if gate.label not in PARAM_GATES and not isinstance(gate, ControlledGate):
            continue
        tensors, outputs, inputs, is_transposed, is_conjugated = placements.require(number, "freed")
        free = _freed(gate)
        array = free.build_array()
        if is_conjugated:
            array.add_function(autoray.conj)
        indices = inputs + outputs if is_transposed else outputs + inputs
        tags = [tag for tensor in tensors for tag in tensor.tags]
        replaced |= dict.fromkeys(map(id, tensors))
        replaced[id(tensors[0])] = qtn.PTensor.from_parray(array, indices, tags, inputs)
        _compat.replace_gate(circuit, number, free)
    # All tensors are taken out and put back, since quimb and safeexec both rely on their order.
    for old in [network.pop_tensor(key) for key in list(network.tensor_map)]:
        if (new := replaced.get(id(old), old)) is not None:
            network.add_tensor(new, virtual=True)
    circuit.clear_storage()
    return circuit
