"""The same routes in autoray's operations, for JAX on any device, or another back end, to differentiate."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
import quimb.tensor as qtn
from autoray import do, get_dtype_name, infer_backend

from safeexec.quimb._circuit.gates import Family, FourierFamily, known_family
from safeexec.quimb._circuit.networks import sequence_of
from safeexec.quimb._energy.routes import Part, choose_route
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian
from safeexec.quimb._hamiltonian.paulis import MATRIX_OF, String, X, Z
from safeexec.quimb._hamiltonian.terms import PauliTerm, constant_like
from safeexec.quimb._network.contraction import Contraction
from safeexec.quimb._statevector.simulation import Simulation

# Strings, and networks of one shape, are stacked until an array has this many entries.
_STACKED_ENTRIES = 1 << 22
# A string acts on this many of the last qubits as a matrix, and on the others by picking rows.
_COLUMN_QUBITS = 4


def traced_energy(network: Any, hamiltonian: Hamiltonian, optimize: Any) -> Any:
    movable, families, entries = _movable(network)
    sequence = sequence_of(network, movable, families)

    def total(terms: Sequence[Any]) -> Any:
        return do(
            "real",
            sum(values_of(choose_route(sequence, terms, optimize, traced=True), entries), 0 * entries[0]),
        )

    energy = total(hamiltonian.terms)
    if sequence.norm is None:
        energy = energy / total([PauliTerm((0,), {(): 1.0})])
    return energy + hamiltonian.constant


def _is_traced(array: Any) -> bool:
    is_followed = getattr(array, "requires_grad", False) or infer_backend(array) in ("autograd", "tensorflow")
    return isinstance(array, jax.core.Tracer) or bool(is_followed)


def _movable(network: Any) -> tuple[list[Any], list[Family | None], Any]:
    """The tensors that may vary, their families, and the vector of all their entries."""
    by_family: dict[Family | None, list[Any]] = defaultdict(list)
    for tensor in network:
        if isinstance(tensor, qtn.PTensor):
            # TNOptimizer wraps each function, to call it only once. A user's wrapper may do anything.
            is_ours = type(tensor.fn).__module__.startswith("safeexec.")
            function = getattr(tensor.fn, "__wrapped__", tensor.fn) if is_ours else tensor.fn
            by_family[known_family(function, tensor.params)].append(tensor)
        elif _is_traced(tensor.data):
            by_family[None].append(tensor)

    rows = []
    for family, tensors in by_family.items():
        if isinstance(family, FourierFamily):
            like = next((t.params for t in tensors if _is_traced(t.params)), tensors[0].params)
            points = [t.params if _is_traced(t.params) else constant_like(t.params, like) for t in tensors]
            rows.append(family.traced_entries(do("stack", points, like=like) * 1.0))
        else:
            rows += [tensor.data for tensor in tensors]
    like = next(filter(_is_traced, rows), rows[0] if rows else np.zeros(1))
    rows = [row if _is_traced(row) else do("asarray", row, like=like) for row in rows or [like]]
    entries = do("concatenate", [do("reshape", row, (-1,)) for row in rows], like=like)
    if "complex" not in get_dtype_name(entries):
        entries = do("complex", entries, 0 * entries)
    movable = [tensor for tensors in by_family.values() for tensor in tensors]
    return movable, [family for family, tensors in by_family.items() for _ in tensors], entries


def values_of(parts: Sequence[Part], entries: Any) -> list[Any]:
    values = [_simulated(part, entries) for part in parts if isinstance(part, Simulation)]
    alike: dict[Hashable, list[Contraction]] = defaultdict(list)
    for part in parts:
        if isinstance(part, Contraction):
            alike[part.tree, *((one.gate < 0, one.conjugated) for one in part.operands)].append(part)
    for networks in alike.values():
        height = max(_STACKED_ENTRIES // networks[0].tree.size, 1)
        for at in range(0, len(networks), height):
            contract = functools.partial(_contracted, networks[at : at + height])
            # Otherwise the reverse pass would keep the values of all slices at once.
            is_large = len(networks) > height and isinstance(entries, jax.core.Tracer)
            values.append((jax.checkpoint(contract) if is_large else contract)(entries))
    return values


def _contracted(networks: Sequence[Contraction], entries: Any) -> Any:
    leaves = []
    for column in zip(*(network.operands for network in networks), strict=True):
        stacked = np.stack([operand.array for operand in column])
        leaf = constant_like(stacked, entries) if column[0].gate < 0 else entries[stacked]
        leaves.append(do("conj", leaf) if column[0].conjugated else leaf)
    return do("sum", networks[0].tree.contract(leaves))


def _simulated(simulation: Simulation, entries: Any) -> Any:
    width, initial = simulation.width, simulation.initial
    state = constant_like(np.eye(1, 2**width) if initial is None else initial, entries)
    order = list(range(width))

    def facing(qubits: Sequence[int]) -> Any:
        """The state as a matrix whose rows run over `qubits`, which `order` then starts with."""
        wanted = [*qubits, *(qubit for qubit in order if qubit not in qubits)]
        tensor = do("transpose", do("reshape", state, (2,) * width), tuple(map(order.index, wanted)))
        order[:] = wanted
        return do("reshape", tensor, (2 ** len(qubits), -1))

    for gate in simulation.gates:
        matrix = constant_like(gate.matrix, entries) if gate.movable < 0 else entries[gate.matrix]
        state = matrix @ facing(gate.qubits)
    value = 0
    for term, where in simulation.wide:
        state = facing(where)
        value += do("sum", do("conj", state) * term.apply(state))
    split = max(width - _COLUMN_QUBITS, 0)
    state = do("reshape", facing(range(width)), (2**split, -1))
    strings, height = list(simulation.strings.items()), max(_STACKED_ENTRIES >> width, 1)
    for at in range(0, len(strings), height):
        tables = [_string_tables(string, split, width) for string, _ in strings[at : at + height]]
        sources, signs, columns = map(np.stack, zip(*tables, strict=True))
        signs = signs * np.array([coefficient for _, coefficient in strings[at : at + height]])[:, None]
        picked = state[sources] * constant_like(signs[:, :, None], entries)
        value += do(
            "sum",
            do("conj", state) * do("tensordot", picked, constant_like(columns, entries), ((0, 2), (0, 2))),
        )
    return value


def _string_tables(string: String, split: int, width: int) -> tuple[Any, Any, Any]:
    """The row that each row of the result comes from, its factor, and the matrix on the columns."""
    high = [(1 << split - 1 - qubit, letter) for qubit, letter in string if qubit < split]
    flips, signs = (sum(bit for bit, letter in high if letter != other) for other in (Z, X))
    sources = np.arange(1 << split) ^ flips
    factors = 1j ** ((flips & signs).bit_count() % 4) * (-1.0) ** np.bitwise_count(sources & signs)
    letters = dict(string)
    return (
        sources,
        factors,
        functools.reduce(np.kron, (MATRIX_OF[letters.get(q, 0)] for q in range(split, width))),
    )
