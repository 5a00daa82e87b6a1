"""Digests of what a network or a circuit is, apart from the values of its variables.

The names of inner indices, which quimb draws at random, play no part.
"""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import quimb.tensor as qtn
from autoray import to_numpy

from safeexec._serialize.inspecting.fingerprint import fingerprint
from safeexec.quimb import _compat
from safeexec.quimb._arrays import as_complex
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.gate_tensors import Placements
from safeexec.quimb._circuit.gates import table_row

#: For a tensor's id: what stands for its data, and its indices. None leaves it out.
Descriptions = Mapping[int, tuple[Any, tuple[str, ...]] | None]


def digest(value: object) -> str:
    """Of nested lists and tuples of strings and integers."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def array_digest(array: Any) -> str:
    """Of the exact numbers, whatever their dtype."""
    if not hasattr(array, "__array__") and hasattr(array, "get_params"):  # A block-sparse array.
        return fingerprint(array)
    numbers = np.add(as_complex(array, copy=False), 0j, order="C")  # Adding turns -0 into 0.
    return f"{numbers.shape}{hashlib.sha256(numbers.data).hexdigest()}"


def _function_digest(function: Any, known: dict[int, Any]) -> Any:
    if id(function) not in known:
        known[id(function)] = table_row(function) or fingerprint(function)
    return known[id(function)]


def network_digest(
    network: Any, moving: Mapping[int, Hashable], *, tags: bool = False, described: Descriptions | None = None
) -> str:
    """`moving` gives, by a tensor's id, a label for the variable that it takes."""
    labels: dict[str, Any] = {index: index for index in network.outer_inds()}
    functions: dict[int, Any] = {}
    entries: list[Any] = [array_digest(network.exponent)]
    for tensor in network:
        indices, content = tensor.inds, list[Any]()
        if described and id(tensor) in described:
            if (description := described[id(tensor)]) is None:
                continue
            content, indices = [description[0]], description[1]
        elif id(tensor) in moving:
            params = tensor.get_params()
            content = [
                moving[id(tensor)],
                tensor.shape,
                getattr(params, "shape", None),
                np.iscomplexobj(params),
            ]
        else:
            content = [array_digest(tensor.params if isinstance(tensor, qtn.PTensor) else tensor.data)]
        if isinstance(tensor, qtn.PTensor):
            content.append(_function_digest(tensor.fn, functions))
        content += [labels.setdefault(index, len(labels)) for index in indices]
        entries.append((content, sorted(map(str, tensor.tags))) if tags else content)
    return digest(entries)


def fixed_gates(circuit: Any) -> Descriptions:
    """Fixed gates by their definitions, since their tensors' last digits differ from one CPU to another."""
    placements, described = Placements(circuit), dict[int, Any]()
    for number, gate in enumerate(circuit.gates):
        if not gate.parametrize and (found := placements.find(number)):
            is_raw = isinstance(gate.params, str)
            definition = array_digest(gate.array) if is_raw else (gate.tag, array_digest(gate.params))
            layout = [(tensor.shape, str(to_numpy(tensor.data).dtype)) for tensor in found.tensors]
            described |= dict.fromkeys(map(id, found.tensors))
            described[id(found.tensors[0])] = (
                (definition, layout, found.is_transposed, found.is_conjugated),
                found.outputs + found.inputs,
            )
    return described


def ties_digest(circuit: Any, expressions: Mapping[int, Any], free: Any) -> str:
    """Of the expressions that move gates, and of the values of the names that are not `free`."""
    functions: dict[int, Any] = {}

    def text(one: Any) -> Any:
        # As Python's number, a constant prints exactly. NumPy prints its 32-bit 0.1 as "0.1" too.
        return _function_digest(one, functions) if callable(one) else str(np.asarray(one).tolist())

    texts = [(number, list(map(text, own))) for number, own in sorted(expressions.items())]
    names = circuit.named_params.items() if expressions else ()
    return digest((texts, sorted((n, str(np.shape(v)) if n in free else array_digest(v)) for n, v in names)))


def problem_digest(variables: Variables, *, tags: bool = False, described: Descriptions | None = None) -> str:
    """Of a circuit, and of which of its gates move and how."""
    circuit, (_, tensors) = variables.ansatz.circuit, variables.tensors()
    moving = dict(zip(map(id, tensors), variables.movable, strict=True))
    network = network_digest(_compat.network_in(circuit), moving, tags=tags, described=described)
    return digest((network, variables.shared, ties_digest(circuit, variables.tied, set(variables.names))))
