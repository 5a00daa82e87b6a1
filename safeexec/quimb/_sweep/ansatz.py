"""Reading a quimb circuit, and writing angles back into a copy of it."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import quimb.tensor as qtn

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._sweep.arrays import Array, Leaf, as_complex, is_isometry
from safeexec.quimb._sweep.gates import Family, Gates
from safeexec.quimb._sweep.wiring import Wiring


def state_of(circuit: Any) -> Any:
    """The circuit's tensor network, without the cast to `dtype` or `to_backend` that `psi` makes."""
    plain = circuit.copy()
    plain.dtype = plain.to_backend = None
    return plain.psi


def constant_leaf(tensor: Any) -> Leaf:
    return Leaf(tensor.inds, tuple(tensor.shape), as_complex(tensor.data))


def scale_leaves(network: Any) -> list[Leaf]:
    """The factor that quimb keeps beside a network's tensors, if there is one."""
    return [Leaf((), (), as_complex(10.0**network.exponent))] if network.exponent else []


class Ansatz:
    """A checked, private copy of the circuit. `tensors` maps gate numbers to parametrised tensors."""

    def __init__(self, circuit: Any) -> None:
        if not isinstance(circuit, qtn.Circuit):
            raise InputTypeError(
                f"circuit must be a quimb.tensor.Circuit, not {type(circuit).__name__}. "
                "For a bare tensor network, use safeexec.quimb.TNOptimizer."
            )
        if not circuit.tag_gate_numbers:
            raise InputError(
                "quimb cannot set this circuit's parameters: build it with tag_gate_numbers=True."
            )
        self.circuit, self.gates = circuit.copy(), circuit.gates
        self._state = state_of(circuit)
        self.sites = tuple(self._state.sites)
        self.outputs = [self._state.site_ind(site) for site in self.sites]
        if any(self._state.ind_size(index) != 2 for index in self.outputs):
            raise InputError("psi0 has a site that is not a qubit: every physical index must have size 2.")

        numbers = {circuit.gate_tag(number): number for number in range(circuit.num_gates)}
        self._initial: list[Any] = []
        self._by_gate: dict[int, list[Any]] = defaultdict(list)
        for tensor in self._state:
            # A tensor can carry the tags of earlier gates too.
            number = max((numbers[tag] for tag in tensor.tags if tag in numbers), default=None)
            (self._initial if number is None else self._by_gate[number]).append(tensor)

        self.tensors: dict[int, Any] = {}
        for number, gate in enumerate(self.gates):
            if gate.parametrize:
                self.tensors[number] = self._parametrised_tensor(number)
            elif not gate.special:
                self._require_unitary(number, gate.array)

    def wire(self, movable: Sequence[int]) -> tuple[Gates, Wiring]:
        """The network in which the gates with these numbers move, and all others are constant."""
        families: dict[object, Family] = {}
        leaves, samples, own_families = {}, {}, []
        for gate, number in enumerate(movable):
            tensor, angles = self.tensors[number], self.angles(number)
            key = id(tensor.fn), angles.shape
            family = families[key] = families.get(key) or Family(tensor.fn, angles)
            self._require_unitary(number, family.sample)
            own_families.append(family)
            leaves[number] = [Leaf(tensor.inds, tuple(tensor.shape), gate=gate)]
            samples[number] = [family.sample]

        blocks = [[constant_leaf(tensor)] for tensor in self._initial]
        blocks += [[leaf] for leaf in scale_leaves(self._state)]
        arrays = [[leaf.data for leaf in block if leaf.data is not None] for block in blocks]
        for number in sorted(self._by_gate):
            blocks.append(leaves.get(number) or list(map(constant_leaf, self._by_gate[number])))
            arrays.append(samples.get(number) or [leaf.data for leaf in blocks[-1] if leaf.data is not None])
        return Gates(own_families), Wiring(blocks, arrays, self.outputs)

    def angles(self, number: int) -> Array:
        return np.array(self.tensors[number].params, dtype=float)

    def rebuilt(self, values: dict[Any, Array]) -> Any:
        """A new circuit, with the values of these gate numbers and parameter names."""
        raw = {n: values[n] for n in values if isinstance(n, int) and isinstance(self.gates[n].params, str)}
        circuit = copy.deepcopy(self.circuit) if raw else self.circuit.copy()
        circuit.set_params({key: value for key, value in values.items() if key not in raw})
        if raw:  # `set_params` fails on a gate that was given as a bare PArray.
            in_order = iter([raw.get(number) for number in self._numbers_in_order()])
            circuit.apply_to_arrays(lambda old: old if (new := next(in_order, None)) is None else new)
            for number, angles in raw.items():
                circuit.gates[number].array.params = angles
        return circuit

    def _numbers_in_order(self) -> list[int]:
        numbers = {id(tensor): number for number, tensor in self.tensors.items()}
        return [numbers.get(id(tensor), -1) for tensor in self._state]

    def _describe(self, number: int) -> str:
        gate = self.gates[number]
        return f"Gate {number} ({gate.tag or 'raw'} on qubits {gate.qubits})"

    def _parametrised_tensor(self, number: int) -> Any:
        tag = self.circuit.gate_tag(number)
        if len(self._state.tag_map.get(tag, ())) > 1:
            raise InputError(
                f"{self._describe(number)} shares the tag {tag!r} with other tensors, so quimb cannot set "
                "its parameters. Drop that tag from psi0, and do not use gate_propagate_tags=True."
            )
        tensors = self._by_gate[number]
        if not tensors or not isinstance(tensors[0], qtn.PTensor):
            raise InputError(
                f"{self._describe(number)} lost its parameters when quimb contracted it with another gate. "
                "Apply it and its neighbours with contract=False."
            )
        angles = np.asarray(tensors[0].params)
        if angles.dtype.kind not in "iuf" or not np.isfinite(angles).all():
            raise InputError(
                f"{self._describe(number)} has the parameters {angles}. "
                "Give it finite real values with circuit.set_params."
            )
        self._require_unitary(number, tensors[0].data)
        return tensors[0]

    def _require_unitary(self, number: int, array: Any) -> None:
        side = 2 ** len(self.gates[number].qubits)
        matrix = as_complex(array)
        if matrix.size != side**2 or not is_isometry(matrix.reshape(side, side)):
            raise InputError(
                f"{self._describe(number)} is not unitary, so light cones do not hold. "
                "Replace it, or use safeexec.quimb.TNOptimizer with a norm_fn."
            )
