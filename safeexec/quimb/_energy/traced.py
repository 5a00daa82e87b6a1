"""Energies in autoray's operations, for what has no native route: moving tensors, a GPU, another back end,
and second derivatives."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from autoray import do

from safeexec._errors import InputError
from safeexec.quimb._circuit.sequence import GateSequence, UnitaryGate
from safeexec.quimb._contracting.constant_states import DenseState, dense_state
from safeexec.quimb._energy.routes import Part, choose_route, show_route
from safeexec.quimb._hamiltonian.paulis import MATRIX_OF, String, X, Z
from safeexec.quimb._hamiltonian.terms import (
    ChainTerm,
    Overlap,
    PauliTerm,
    Term,
    constant_like,
    is_overlap,
    is_traced,
    strings_in,
)
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, memory_limit, require_memory
from safeexec.quimb._network.contraction import Contraction
from safeexec.quimb._network.shared_tree import SharedTree

# Strings, and networks of one shape, are stacked until an array has this many entries.
_STACKED_ENTRIES = 1 << 22
# A string acts on this many of the last qubits as a matrix, and on the others by picking rows.
_COLUMN_QUBITS = 4
# What an operation costs however small it is, counted in multiplications.
_OPERATION = 2000
_MOST_DENSE_QUBITS = 32
_IDENTITY = PauliTerm((0,), {(): 1.0})

Observables = Sequence[Sequence[Term]]


def traced_values(
    sequence: GateSequence, observables: Observables, entries: Any, optimize: Any, *, progress: bool = False
) -> Any:
    """The expectation of each in the normalised state. What cannot fit is refused before any is computed."""
    measured = [*observables, [_IDENTITY]] if sequence.norm is None else observables
    route = _cheapest_route(sequence, measured, optimize, entries)
    require_memory(route.bytes, "Tracing the energy")
    if progress:
        show_route(route.name, route.cost, route.bytes)
    zero = 0 * do("sum", entries[:1])
    values = [zero if isinstance(value, int) else value for value in route.values(entries)]
    values = [
        v * do("conj", v) if is_overlap(terms) else v for v, terms in zip(values, measured, strict=True)
    ]
    found = do("real", do("stack", values, like=entries))
    return found[:-1] / found[-1] if sequence.norm is None else found


class _Route(NamedTuple):
    """`cost` is about the multiplications of a gradient, and `bytes` what it holds at once."""

    name: str
    cost: float
    bytes: int
    values: Callable[[Any], list[Any]]


def _cheapest_route(sequence: GateSequence, observables: Observables, optimize: Any, entries: Any) -> _Route:
    """Routes that share work are tried first, since finding an order for each term can take long."""
    routes, limit = [], memory_limit()
    has_overlap = any(map(is_overlap, observables))
    is_shared = sequence.norm is None or sum(map(bool, observables)) > 1 or has_overlap
    if is_shared and len(sequence.factors) <= _MOST_DENSE_QUBITS:
        routes.append(_by_whole_state(sequence, observables))
    shared = _by_shared_tree(sequence, observables, optimize)
    routes += [shared] if shared else []
    best = min((one for one in routes if one.bytes <= limit), key=lambda one: one.cost, default=None)
    if best and shared and shared.bytes <= limit:
        return best

    # Each term would take at least the moving part of the initial state, in the ket and in the bra.
    leaves = 2 * len(sequence.factors[0].operands) if sequence.norm is None else 0
    if best and best.cost <= _OPERATION * leaves * sum(map(len, observables)):
        return best
    found: list[list[Part]] = []
    for terms in observables:
        try:
            found.append(choose_route(sequence, terms, optimize, traced=True) if terms else [])
        except InputError:
            if best is None:
                raise
            return best
        if is_overlap(terms) and not all(isinstance(part, Contraction) for part in found[-1]):
            return best or routes[0]
        if best and best.cost <= _cost(found):
            return best
    parts = [part for own in found for part in own]
    return _Route(
        f"{len(parts)} traced light cone{'s' * (len(parts) != 1)}",
        _cost(found),
        _kept_bytes(parts, entries),
        lambda entries: [sum(values_of(own, entries)) for own in found],
    )


def _by_shared_tree(sequence: GateSequence, observables: Observables, optimize: Any) -> _Route | None:
    """For a network without gates, such as a PEPS, of which every term must contract the whole."""
    if sequence.gates:
        return None
    ket, listed = sequence.initial_operands, [strings_in(terms) for terms in observables]
    strings = [own for own in listed if own is not None]
    holders = sum(isinstance(index, int) for operand in ket for index in operand.indices)
    if len(strings) < len(listed) or holders != len(sequence.factors):
        return None
    shared = SharedTree(ket, strings, optimize)
    cost = shared.multiplications + 4 * _OPERATION * shared.tree.leaves
    return (
        None
        if shared.tree.sliced
        else _Route("1 contraction for all terms", cost, shared.bytes, shared.values)
    )


def _by_whole_state(sequence: GateSequence, observables: Observables) -> _Route:
    """The initial state is contracted into a vector, which the gates act on and all observables measure."""
    gates, width = sequence.gates, len(sequence.factors)
    operands = sequence.initial_operands
    initial = DenseState(operands, range(width))
    strings = [
        strings_in([one for one in terms if isinstance(one, PauliTerm)]) or {} for terms in observables
    ]
    wide = [[(one, one.qubits) for one in terms if not isinstance(one, PauliTerm)] for terms in observables]

    def values(entries: Any) -> list[Any]:
        leaves = [
            constant_like(one.array, entries) if one.gate < 0 else entries[one.array] for one in operands
        ]
        return list(map(_Vector(initial.contract(leaves), width, gates, entries).measure, strings, wide))

    count, others = sum(map(len, strings)), [term for own in wide for term, _ in own]
    return _Route(
        f"1 traced state vector of {width} qubits",
        _vector_cost(width, gates, count, others) + 3 * initial.multiplications + _OPERATION * len(operands),
        _vector_bytes(width, len(gates), count, others) + 2 * initial.total_bytes,
        values,
    )


def _cost(routes: Sequence[Sequence[Part]]) -> float:
    return sum(
        part.multiplications + _OPERATION * part.tree.leaves
        if isinstance(part, Contraction)
        else _vector_cost(part.width, part.gates, len(part.strings), [term for term, _ in part.wide])
        for parts in routes
        for part in parts
    )


def _vector_cost(width: int, gates: Sequence[UnitaryGate], strings: int, wide: Sequence[Term]) -> float:
    passes = sum(4 + len(gate.matrix) for gate in gates) + 24 * strings + sum(one.passes for one in wide)
    return 3 * passes * 2.0**width + 3 * _OPERATION * len(gates)


def _vector_bytes(width: int, gates: int, strings: int, wide: Sequence[Term]) -> int:
    """The reverse pass keeps a vector for each gate, each string and each channel of an MPO."""
    channels = sum(sum(map(len, one.arrays)) if isinstance(one, ChainTerm) else 2 for one in wide)
    return BYTES_PER_ENTRY * (3 + gates + strings + channels) << width


def _kept_bytes(parts: Sequence[Part], entries: Any) -> int:
    """What a gradient holds at once. Without one, or if JAX recomputes them, networks take turns."""
    networks = [part.bytes for part in parts if isinstance(part, Contraction)]
    take_turns = not is_traced(entries) or isinstance(entries, jax.core.Tracer)
    return (max(networks, default=0) if take_turns else sum(networks)) + sum(
        _vector_bytes(part.width, len(part.gates), len(part.strings), [term for term, _ in part.wide])
        for part in parts
        if not isinstance(part, Contraction)
    )


def values_of(parts: Sequence[Part], entries: Any) -> list[Any]:
    values = []
    alike: dict[Hashable, list[Contraction]] = defaultdict(list)
    for part in parts:
        if isinstance(part, Contraction):
            alike[part.tree, *((one.gate < 0, one.conjugated) for one in part.operands)].append(part)
        else:
            initial = np.eye(1, 2**part.width) if part.initial is None else part.initial
            vector = _Vector(constant_like(initial, entries), part.width, part.gates, entries)
            values.append(vector.measure(part.strings, part.wide))
    # Otherwise the reverse pass would keep the values of all networks at once.
    size = sum(part.bytes for networks in alike.values() for part in networks)
    recomputes = isinstance(entries, jax.core.Tracer) and size > min(1 << 30, memory_limit() // 4)
    for networks in alike.values():
        height = max(_STACKED_ENTRIES // networks[0].tree.size, 1)
        for at in range(0, len(networks), height):
            contract = functools.partial(_contracted, networks[at : at + height])
            values.append((jax.checkpoint(contract) if recomputes else contract)(entries))
    return values


def _contracted(networks: Sequence[Contraction], entries: Any) -> Any:
    leaves = []
    for column in zip(*(network.operands for network in networks), strict=True):
        stacked = np.stack([operand.array for operand in column])
        leaf = constant_like(stacked, entries) if column[0].gate < 0 else entries[stacked]
        leaves.append(do("conj", leaf) if column[0].conjugated else leaf)
    return do("sum", networks[0].tree.contract(leaves))


class _Vector:
    """A state vector after its gates."""

    def __init__(self, initial: Any, width: int, gates: Sequence[UnitaryGate], entries: Any) -> None:
        self._state, self._width, self._order = initial, width, list(range(width))
        for gate in gates:
            matrix = constant_like(gate.matrix, entries) if gate.movable < 0 else entries[gate.matrix]
            state, side = self._facing(gate.qubits), len(gate.matrix)
            if gate.controls:  # They are all 1 in the last rows.
                self._state = do("concatenate", [state[:-side], matrix @ state[-side:]], like=state)
            else:
                self._state = matrix @ state

    def _facing(self, qubits: Sequence[int]) -> Any:
        """The state as a matrix whose rows run over `qubits`."""
        wanted = [*qubits, *(qubit for qubit in self._order if qubit not in qubits)]
        if wanted != self._order:
            tensor = do("reshape", self._state, (2,) * self._width)
            self._state, self._order = do("transpose", tensor, tuple(map(self._order.index, wanted))), wanted
        return do("reshape", self._state, (2 ** len(qubits), -1))

    def measure(self, strings: Mapping[String, float], wide: Sequence[tuple[Any, Sequence[int]]]) -> Any:
        value, width = 0, self._width
        for term, where in wide:
            state = self._facing(where)
            if isinstance(term, Overlap):
                target = dense_state(term.state, term.qubits, "the state in terms").conj()
                value += do("sum", constant_like(target[:, None], state) * state)
            else:
                value += do("sum", do("conj", state) * term.apply(state))
        split, listed = max(width - _COLUMN_QUBITS, 0), list(strings.items())
        height = max(_STACKED_ENTRIES >> width, 1)
        for at in range(0, len(listed), height):
            state = do("reshape", self._facing(range(width)), (2**split, -1))
            tables = [_string_tables(string, split, width) for string, _ in listed[at : at + height]]
            sources, signs, columns = map(np.stack, zip(*tables, strict=True))
            signs = signs * np.array([coefficient for _, coefficient in listed[at : at + height]])[:, None]
            picked = state[sources] * constant_like(signs[:, :, None], state)
            applied = do("tensordot", picked, constant_like(columns, state), ((0, 2), (0, 2)))
            value += do("sum", do("conj", state) * applied)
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
