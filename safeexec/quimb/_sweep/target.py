"""Checking a state to fit, and turning it into a normalised bra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import quimb.tensor as qtn

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._sweep.ansatz import constant_leaf, scale_leaves, state_of
from safeexec.quimb._sweep.arrays import Leaf, as_complex
from safeexec.quimb._sweep.networks import contract


def read_target(target: Any, outputs: Sequence[str]) -> list[Leaf]:
    """The tensors of <target|, joined to the circuit's `outputs` and to nothing else of it."""
    if isinstance(target, qtn.circuit.CircuitBase):
        target = state_of(target)
    elif isinstance(target, qtn.Tensor):
        target = target.as_network()
    if isinstance(target, qtn.TensorNetwork):
        ket, physical = _network(target, outputs)
    else:
        ket, physical = [_vector(target, outputs)], outputs

    joined = dict(zip(physical, outputs, strict=True))

    def renamed(leaf: Leaf, side: str) -> tuple[object, ...]:
        return tuple(joined.get(str(index), (side, index)) for index in leaf.indices)

    bra = [leaf.mirrored(renamed(leaf, "target")) for leaf in reversed(ket)]
    with np.errstate(all="ignore"):
        norm = abs(contract([leaf._replace(indices=renamed(leaf, "ket")) for leaf in ket] + bra, "target"))
    if not 0 < norm < np.inf:
        raise InputError(f"target has the norm {norm**0.5}: give a state with finite entries, not all zero.")
    return [*bra, Leaf((), (), as_complex(norm**-0.5))]


def _network(network: Any, outputs: Sequence[str]) -> tuple[list[Leaf], Sequence[str]]:
    physical = getattr(network, "site_inds", outputs)
    sizes = [network.ind_size(index) if index in network.ind_map else 0 for index in physical]
    loose = [index for index in network.outer_inds() if index not in physical and network.ind_size(index) > 1]
    if loose or sizes != [2] * len(outputs):
        raise InputError(
            f"target must be a state of {len(outputs)} qubits, with the open indices {outputs[0]} to "
            f"{outputs[-1]} of size 2. It has {network.outer_dims_inds()}."
        )
    return [*map(constant_leaf, network.squeeze()), *scale_leaves(network)], physical


def _vector(target: Any, outputs: Sequence[str]) -> Leaf:
    try:
        vector = as_complex(target)
    except (TypeError, ValueError):
        raise InputTypeError(
            f"target must be a vector, a tensor network or a Circuit, not {type(target).__name__}."
        ) from None
    shape, length = (2,) * len(outputs), 2 ** len(outputs)
    if vector.shape not in ((length,), (length, 1), shape):
        raise InputError(
            f"target has the shape {vector.shape}, but a state of {len(outputs)} qubits needs ({length},)."
        )
    return Leaf(tuple(outputs), shape, vector.reshape(shape))
