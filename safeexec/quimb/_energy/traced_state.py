"""A state as a sequence of gates, and the numbers in it that may be traced."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import quimb.tensor as qtn
from autoray import do, get_dtype_name, to_numpy

from safeexec._errors import InputError
from safeexec.quimb._arrays import are_single, as_complex
from safeexec.quimb._circuit.from_network import sequence_of, sites_of
from safeexec.quimb._circuit.gates import Family, FourierFamily, consecutive, known_family
from safeexec.quimb._circuit.sequence import GateSequence, overlap_with_state
from safeexec.quimb._contracting.constant_states import operand_of
from safeexec.quimb._hamiltonian.terms import Overlap, constant_like, is_traced
from safeexec.quimb._network.mps import site_arrays, with_norm_near_one
from safeexec.quimb._precision import in_64_bits

_MOST_SIMULATED_SITES = 20


class Gates(NamedTuple):
    """A number of quimb's gates that one function builds."""

    family: Family
    function: Callable[[Any], Any]
    gates: int


class State(NamedTuple):
    """The movable tensors of `sequence` are the `gates`, at `angles`, and then the traced `arrays`."""

    sequence: GateSequence
    gates: list[Gates]
    angles: Any
    arrays: list[Any]

    @property
    def is_circuit(self) -> bool:
        """Whether the native routes serve it. A large network without gates has a better one of its own."""
        factors = () if self.sequence.gates else self.sequence.factors
        large = (one for one in factors if len(one.qubits) > _MOST_SIMULATED_SITES)
        is_network = any(sum(bool(operand.indices) for operand in one.operands) > 1 for one in large)
        return not (self.arrays or self.sequence.norm is None or is_network)


def read_state(network: Any) -> State:
    network = _rescaled(_with_gates_built(network, lambda tensor: not _family(tensor)))
    by_family: dict[Family, list[Any]] = defaultdict(list)
    others = []
    for tensor in network:
        if family := _family(tensor):
            by_family[family].append(tensor)
        elif is_traced(tensor.data):
            others.append(tensor)
    known = [tensor for tensors in by_family.values() for tensor in tensors]
    families = [family for family, tensors in by_family.items() for _ in tensors]
    numbers = [tensor.get_params() for tensor in known + others or network]
    moving = list(filter(is_traced, numbers))
    dtype = np.complex64 if are_single(moving or numbers) else np.complex128
    return State(
        sequence_of(network, known + others, [*families, *[None] * len(others)], dtype, copy=True),
        [Gates(family, _function(tensors[0]), len(tensors)) for family, tensors in by_family.items()],
        joined([tensor.params for tensor in known]),
        [tensor.data for tensor in others],
    )


def _rescaled(network: Any) -> Any:
    """A traced MPS with a norm near 1, since that of a long one overflows. Any other network as it is."""
    sites = tuple(network.sites)
    if network.num_tensors != len(sites) or len(sites) < 3 or any(map(_family, network)):
        return network
    arrays = any(is_traced(tensor.data) for tensor in network) and site_arrays(network, sites)
    if not arrays:
        return network
    vector, windows = joined(arrays), consecutive([math.prod(array.shape) for array in arrays])
    arrays = [do("reshape", vector[window], one.shape) for window, one in zip(windows, arrays, strict=True)]
    bonds = [qtn.rand_uuid() for _ in sites]
    tensors = [
        qtn.Tensor(array, (bonds[at - 1], network.site_ind(sites[at]), bonds[at]))
        for at, array in enumerate(with_norm_near_one(arrays))
    ]
    return qtn.TensorNetwork(tensors).view_as(qtn.TensorNetworkGenVector, like=network)


def _function(tensor: Any) -> Any:
    """TNOptimizer wraps each gate's function, to call it only once. A user's wrapper may do anything."""
    is_ours = type(tensor.fn).__module__.startswith("safeexec.")
    return getattr(tensor.fn, "__wrapped__", tensor.fn) if is_ours else tensor.fn


def _family(tensor: Any) -> Family | None:
    return known_family(_function(tensor), tensor.params) if isinstance(tensor, qtn.PTensor) else None


def _with_gates_built(network: Any, is_chosen: Callable[[Any], bool]) -> Any:
    """Chosen gates whose parameters are numbers become numbers, in 64 bits, even by a function using JAX."""

    def is_fixed(tensor: Any) -> bool:
        return isinstance(tensor, qtn.PTensor) and not is_traced(tensor.params) and is_chosen(tensor)

    if any(map(is_fixed, network)):
        network = network.copy()
        functions = [_function(tensor) for tensor in filter(is_fixed, network)]
        with in_64_bits(functions), jax.ensure_compile_time_eval():
            for tensor in filter(is_fixed, network):
                tensor.fn = _function(tensor)  # The tensor forgets the data that it built before,
                _ = tensor.data  # and keeps what it builds now.
    return network


def overlap_with(network: Any, qubits: int, *, copy: bool = True) -> Overlap:
    """The term whose value is the overlap with this state, normalised."""
    network = _with_gates_built(network, lambda _: True)
    qubit_at = {network.site_ind(site): qubit for qubit, site in enumerate(sites_of(network))}
    if len(qubit_at) != qubits:
        raise InputError(f"The state in terms has {len(qubit_at)} qubits, and the one measured has {qubits}.")
    if any(is_traced(tensor.data) for tensor in network):
        raise InputError("The state in terms is traced. Give a fixed one, or contract the two with quimb.")
    state = [
        operand_of([qubit_at.get(i, str(i)) for i in t.inds], as_complex(to_numpy(t.data), copy=copy))
        for t in network
    ]
    return overlap_with_state(state, qubits, "the state in terms")


def identity_of(network: Any) -> Hashable:
    """Equal for two networks of one trace only if they are the same state. Keep them alive beside it."""

    def of(array: Any) -> Hashable:
        return (array.dtype, array.shape, array.tobytes()) if isinstance(array, np.ndarray) else id(array)

    tensors = (
        (
            tensor.inds,
            id(_function(tensor)) if isinstance(tensor, qtn.PTensor) else None,
            of(tensor.get_params()),
        )
        for tensor in network
    )
    return tuple(map(network.site_ind, network.sites)), *tensors


def joined(arrays: Sequence[Any]) -> Any:
    """Their entries in one vector of floating-point numbers. It is NumPy's, in 64 bits, if none is traced."""
    traced = [array for array in arrays if is_traced(array)]
    if not traced:
        return np.concatenate([np.empty(0), *map(to_numpy, arrays)], axis=None)
    like = traced[0]
    rows = [array if is_traced(array) else _as_constant(to_numpy(array), like) for array in arrays]
    vector = do("concatenate", [do("reshape", row, (-1,)) for row in rows], like=like)
    return vector if any(kind in get_dtype_name(vector) for kind in ("float", "complex")) else vector * 1.0


def _as_constant(array: Any, like: Any) -> Any:
    return constant_like(array, as_complex_array(like * 1.0) if np.iscomplexobj(array) else like * 1.0)


def as_complex_array(array: Any) -> Any:
    return array if "complex" in get_dtype_name(array) else do("complex", array, 0 * array)


def movable_entries(gates: Sequence[Gates], angles: Any, arrays: Sequence[Any] = ()) -> Any:
    """The vector of all movable tensors' entries, in the back end of those that are traced."""
    rows, start = [], 0
    for family, function, count in gates:
        points = do("reshape", angles[start : (start := start + count * family.angles)], (count, -1))
        if not is_traced(points):
            rows.append(family.entries(np.asarray(points, float)))
        elif isinstance(family, FourierFamily):
            rows.append(family.traced_entries(points))
        else:
            rows += [function(points[gate]) for gate in range(count)]
    return as_complex_array(joined([*rows, *arrays]))
