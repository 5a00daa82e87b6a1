"""Reading a quimb network, of which some tensors move, into a sequence of gates."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
import quimb.tensor as qtn
from autoray import to_numpy

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._arrays import Array, are_single, as_complex
from safeexec.quimb._circuit.gates import Family, consecutive
from safeexec.quimb._circuit.sequence import GateSequence, read_sequence
from safeexec.quimb._contracting.constant_states import operand_of, scale_operands
from safeexec.quimb._precision import in_64_bits


def sites_of(network: Any) -> tuple[Hashable, ...]:
    """Qubit `q` is the `q`th of these."""
    if not hasattr(network, "site_ind"):
        raise InputTypeError(
            f"The state must be a quimb Circuit, or a network with sites such as circuit.psi, "
            f"not {type(network).__name__}."
        )
    sites = tuple(network.sites)
    indices = set(map(network.site_ind, sites))
    if any(index not in network.ind_map or network.ind_size(index) != 2 for index in indices):
        raise InputError("psi0 has a site that is not a qubit: every physical index must have size 2.")
    if loose := [
        index for index in network.outer_inds() if index not in indices and network.ind_size(index) > 1
    ]:
        raise InputError(f"The state has the open index {loose[0]!r}, which belongs to no qubit. Remove it.")
    return sites


def entries_of(tensor: Any, *, copy: bool = True) -> Array:
    """A constant tensor's data. quimb remembers a gate's, which JAX may have computed in 32 bits."""
    if (
        isinstance(tensor, qtn.PTensor)
        and isinstance(tensor.data, jax.Array)
        and not are_single([tensor.params])
    ):
        with in_64_bits([tensor.fn]), jax.ensure_compile_time_eval():
            return as_complex(tensor.fn(tensor.params))
    return as_complex(to_numpy(tensor.data), copy=copy)


def sequence_of(
    network: Any,
    movable: Sequence[Any],
    families: Sequence[Family | None],
    dtype: Any = None,
    *,
    copy: bool = False,
) -> GateSequence:
    """The entries of the `movable` tensors follow each other in one vector. All others are constant.

    Without a `dtype`, the precision is that of the movable tensors' parameters. Ask for a `copy` if the user
    could still change the network's arrays: a dense state is otherwise shared, since it may be large.
    """
    dtype = dtype or (np.complex64 if are_single(t.get_params() for t in movable) else np.complex128)
    slots = consecutive([math.prod(tensor.shape) for tensor in movable])
    positions, gate_of = np.arange(slots[-1].stop if slots else 0), {id(t): g for g, t in enumerate(movable)}
    operands = []
    for tensor in network:
        gate = gate_of.get(id(tensor), -1)
        array = entries_of(tensor, copy=copy) if gate < 0 else positions[slots[gate]].reshape(tensor.shape)
        operands.append(operand_of(tensor.inds, array, gate))
    outputs = list(map(network.site_ind, network.sites))
    return read_sequence(operands + scale_operands(network), outputs, families, dtype)
