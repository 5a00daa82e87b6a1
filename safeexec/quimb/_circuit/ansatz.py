"""A quimb circuit's parametrised gates, and writing angles back into a copy of it."""

import contextlib
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import quimb.tensor as qtn

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._arrays import Array, as_reals, from_reals, own_copy
from safeexec.quimb._circuit.from_network import sites_of
from safeexec.quimb._circuit.gate_tensors import describe, with_angles_freed
from safeexec.quimb._compat import network_in, replace_gate

Tags = str | int | Iterable[str | int]


def no_free_parameter() -> InputError:
    return InputError(
        "The circuit has no free parameter to optimise, and no gate with an angle to free. "
        "Apply some gates such as RY or RZZ."
    )


class Ansatz:
    """A checked, private copy of the circuit. `tensors` maps gate numbers to parametrised tensors.

    If no gate of the circuit is free, all that have angles are freed.
    """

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
        is_free = any(gate.parametrize for gate in circuit.gates)
        self.circuit = circuit.copy() if is_free else with_angles_freed(circuit)
        self.circuit.apply_to_arrays(own_copy)
        self.gates = self.circuit.gates
        self._state = network_in(self.circuit)
        self.sites = sites_of(self._state)

        # The gates' tensors come last, after any that psi0 has from an earlier circuit.
        parametrised = [tensor for tensor in self._state if isinstance(tensor, qtn.PTensor)]
        free = [number for number, gate in enumerate(self.gates) if gate.parametrize]
        self.tensors = dict(
            reversed([(number, self._claim(number, parametrised)) for number in reversed(free)])
        )
        if not free:
            raise no_free_parameter()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """quimb pickles a network with copies of its tensors."""
        vars(self).update(state)
        self.tensors = {number: self._state[self.circuit.gate_tag(number)] for number in self.tensors}

    @property
    def network(self) -> Any:
        return self._state

    @property
    def _number_of(self) -> dict[int, int]:
        return {id(tensor): number for number, tensor in self.tensors.items()}

    def tagged(self, tags: Any, option: str, *, may_miss: bool = False) -> list[set[int]]:
        """For each tag or gate number given in `option`, the numbers of the free gates that have it."""
        number_of, found = self._number_of, []
        for tag in listed(tags, option):
            name = self.circuit.gate_tag(tag) if isinstance(tag, numbers.Integral) else tag
            if not isinstance(name, str):
                raise InputTypeError(f"{option} takes tags and gate numbers, not {tag!r}.")
            holders = (id(self._state.tensor_map[key]) for key in self._state.tag_map.get(name, ()))
            found.append({number_of[holder] for holder in holders if holder in number_of})
            if not found[-1] and not may_miss:
                raise InputError(
                    f"No free parameter has the tag {name!r}, named in {option}. "
                    "Check its spelling, and that its gates were applied with parametrize=True."
                )
        return found

    def angles(self, number: int) -> Array:
        return as_reals(self.tensors[number].params)

    def rebuilt(self, values: dict[Any, Any]) -> Any:
        """A new circuit, with the `angles` of these gate numbers and the values of these names."""
        circuit, others = self.circuit.copy(), {}
        for key, value in values.items():
            params = value if isinstance(key, str) else from_reals(value, self.tensors[key].params)
            if isinstance(key, str) or not isinstance(self.gates[key].params, str):
                others[key] = params
                continue
            # `set_params` fails on a gate that was given as a bare PArray.
            gate = self.gates[key]
            array = gate.array.copy()
            array.params = network_in(circuit)[circuit.gate_tag(key)].params = params
            replace_gate(circuit, key, qtn.Gate.from_raw(array, gate.qubits, gate.controls, gate.round))
        is_double = any(
            isinstance(one, np.ndarray | np.generic) and one.dtype == float for one in others.values()
        )
        with jax.enable_x64(True) if is_double else contextlib.nullcontext():  # An expression may use JAX.
            circuit.set_params(others)
        return circuit

    def describe(self, number: int) -> str:
        return describe(number, self.gates[number])

    def _claim(self, number: int, parametrised: list[Any]) -> Any:
        """Pop this gate's tensor off the list. Other tensors lose its tag, which `set_params` looks up."""
        tag = self.circuit.gate_tag(number)
        if not parametrised or tag not in parametrised[-1].tags:
            raise InputError(
                f"{self.describe(number)} lost its parameters when quimb contracted it with another gate. "
                "Apply it and its neighbours with contract=False."
            )
        tensor = parametrised.pop()
        for other in [self._state.tensor_map[key] for key in self._state.tag_map[tag]]:
            if other is not tensor:
                other.drop_tags(tag)
        angles = np.asarray(tensor.params)
        if angles.dtype.kind not in "iufc" or not np.isfinite(angles).all():
            raise InputError(
                f"{self.describe(number)} has the parameters {angles}. "
                "Give it finite values with circuit.set_params."
            )
        return tensor


def listed(value: Any, option: str) -> Iterable[Any]:
    if isinstance(value, str | numbers.Integral):
        return [value]
    if not isinstance(value, Iterable):
        raise InputTypeError(f"{option} must be a tag or a list of tags, not {value!r}.")
    return value
