"""The energy of a matrix product state, open or periodic, by one sweep from each end.

A site is an array (left, qubit, right). An environment is (pair, bra, channel, ket), where the channels are
an `Automaton`'s. The pairs are the values that the bra and the ket give to the bond which closes a ring; an
open chain has one. Pairs never mix, so a ring is swept a few pairs at a time, in little memory.

In the contractions, `p` is the pair. The ket is `asr`, the bra `btq`, and the operator `tvws`, which leads
from the channel `w` on its left to `v` on its right.
"""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from autoray import do, get_dtype_name
from cotengra.contract import einsum

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array
from safeexec.quimb._autodiff import Graph, Plan, make_plan, ops
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.gates import consecutive
from safeexec.quimb._hamiltonian.automaton import DONE, START, Automaton, SiteOperator
from safeexec.quimb._hamiltonian.terms import constant_like
from safeexec.quimb._memory_limit import memory_limit, needing, require_memory

Shape = tuple[int, int, int]

# The pairs of one sweep make arrays of about this many entries, which stay in a core's cache.
_CACHED_ENTRIES = 1 << 15
# Operators with more channels than this, and a smaller share of entries that are not zero, stay sparse.
_MOST_DENSE_CHANNELS, _SPARSE_SHARE = 128, 1 / 32
_MOST_TASKS = 16


def site_arrays(network: Any, sites: Sequence[Hashable]) -> list[Any] | None:
    """The arrays of a network that has one tensor for each site, joined in a row or a ring; else None."""
    physical, count = list(map(network.site_ind, sites)), len(sites)
    holders = [network.ind_map[index] for index in physical]
    place = {key: at for at, keys in enumerate(holders) for key in keys}
    if not len(place) == sum(map(len, holders)) == network.num_tensors == count:
        return None
    # Bond `b` is the indices to the left of site `b`.
    bonds: list[list[Hashable]] = [[] for _ in sites]
    for index, keys in network.ind_map.items():
        ends = sorted(map(place.__getitem__, keys))
        if len(ends) == 2 and ends[1] - ends[0] in (1, count - 1):
            bonds[ends[1] if ends[1] - ends[0] == 1 else 0].append(index)
        elif len(ends) > 1 and network.ind_size(index) > 1:
            return None
    arrays = []
    for key, at in place.items():
        tensor, left, right = network.tensor_map[key], bonds[at], bonds[(at + 1) % count]
        if len(set(tensor.inds)) < tensor.ndim:
            return None
        wanted = list(map(tensor.inds.index, (*left, physical[at], *right)))
        order = (*wanted, *(axis for axis in range(tensor.ndim) if axis not in wanted))
        array = tensor.data if order == tuple(range(tensor.ndim)) else do("transpose", tensor.data, order)
        arrays.append(do("reshape", array, (math.prod(map(tensor.ind_size, left)), 2, -1)))
    return arrays


class _Algebra(NamedTuple):
    """What a sweep is written in: the engine's nodes, or arrays of any back end."""

    contract: Callable[[Any, str, Any, str, str], Any]
    conj: Callable[[Any], Any]
    reshape: Callable[[Any, Any], Any]
    concatenate: Callable[[list[Any]], Any]
    constant_like: Callable[[Array, Any], Any]


def _contract_arrays(x: Any, left: str, y: Any, right: str, result: str) -> Any:
    if not isinstance(x, SiteOperator):
        return einsum(f"{left},{right}->{result}", x, y)
    places, sizes = dict(zip(left, x.places, strict=True)), dict(zip(left, x.shape, strict=True))
    (a, b), (c, d) = (
        [index for index in left if (index in right) == is_summed] for is_summed in (False, True)
    )
    rows, columns = places[a] * sizes[b] + places[b], places[c] * sizes[d] + places[d]
    matrix = scipy.sparse.csr_array((x.values, (rows, columns)), (sizes[a] * sizes[b], sizes[c] * sizes[d]))
    others = right.replace(c, "").replace(d, "")
    turned = np.einsum(f"{right}->{c}{d}{others}", y)
    product = (matrix @ turned.reshape(matrix.shape[1], -1)).reshape(sizes[a], sizes[b], *turned.shape[2:])
    return np.einsum(f"{a}{b}{others}->{result}", product)


_ARRAYS = _Algebra(
    _contract_arrays,
    functools.partial(do, "conj"),
    functools.partial(do, "reshape"),
    functools.partial(do, "concatenate"),
    constant_like,
)
_NODES = _Algebra(
    ops.contract,
    ops.conj,
    ops.reshape,
    ops.concatenate,
    lambda array, like: like.graph.constant(array, like.dtype),
)


def _norm_factors(algebra: _Algebra, arrays: Sequence[Any], bras: Sequence[Any]) -> Iterator[Any]:
    """For each site, a factor that keeps the squared norm near 1 along the chain, against overflow."""
    density = algebra.constant_like(np.eye(arrays[0].shape[0]), arrays[0])
    for array, bra in zip(arrays, bras, strict=True):
        half = algebra.contract(density, "ba", array, "asr", "bsr")
        factor = 1 / algebra.contract(bra, "bsr", half, "bsr", "")
        density = algebra.contract(bra, "bsq", half, "bsr", "qr") * factor
        yield factor


def with_norm_near_one(arrays: Sequence[Any]) -> list[Any]:
    """The same state but for a factor, in arrays of any back end."""
    factors = _norm_factors(_ARRAYS, arrays, list(map(_ARRAYS.conj, arrays)))
    return [array * do("sqrt", do("real", factor)) for array, factor in zip(arrays, factors, strict=True)]


def _from_the_left(algebra: _Algebra, environment: Any, sites: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """At each site, the environment with its ket and its operator, and then with its bra too."""
    for ket, operator, bra in sites:
        half = algebra.contract(environment, "pbwa", ket, "asr", "pbwsr")
        half = algebra.contract(operator, "tvws", half, "pbwsr", "pbtvr")
        environment = algebra.contract(bra, "btq", half, "pbtvr", "pqvr")
        yield half, environment


def _norm_and_energy(algebra: _Algebra, environment: Any, closing: Any) -> Any:
    """Their values are those of the channels `START` and `DONE` of the result."""
    return algebra.contract(environment, "pqvr", closing[:, :, DONE], "pqr", "v")


def _with_derivatives(
    algebra: _Algebra, sites: Sequence[Any], opening: Any, closing: Any, *, is_whole: bool
) -> list[Any]:
    """The norm and the energy; then the derivatives of the energy, and of the norm, by the bra's entries.

    With all pairs in one sweep, their quotient is known halfway. Its gradient then takes the place of both.
    """
    halves, lefts = zip(*_from_the_left(algebra, opening, sites), strict=True)
    values = _norm_and_energy(algebra, lefts[-1], closing)
    right, of_energy, of_norm = closing, [], []
    if is_whole:
        start, done = (algebra.constant_like(row, closing) for row in np.eye(2)[[START, DONE]])
        weights = (done - start * (values[DONE] / values[START])) * (2 / values[START])
        right = algebra.contract(closing[:, :, DONE], "pqr", weights, "v", "pqvr")
    for half, (ket, operator, bra) in zip(halves[::-1], sites[::-1], strict=True):
        of_energy.append(algebra.contract(half, "pbtvr", right, "pqvr", "btq"))
        if not is_whole:  # From the right, it is the channel `DONE` that has seen only identities.
            of_norm.append(algebra.contract(half[:, :, :, START], "pbtr", right[:, :, DONE], "pqr", "btq"))
        right = algebra.contract(right, "pqvr", ket, "asr", "pqvsa")
        right = algebra.contract(operator, "tvws", right, "pqvsa", "ptqwa")
        right = algebra.contract(bra, "btq", right, "ptqwa", "pbwa")
    rows = (
        [algebra.reshape(x, (math.prod(x.shape),)) for x in own[::-1]] for own in (of_energy, of_norm) if own
    )
    return [values, *map(algebra.concatenate, rows)]


class Sweep:
    """The normalised energy of the states of one shape, as a function of their real and imaginary parts."""

    def __init__(
        self, shapes: Sequence[Shape], is_complex: bool, automaton: Automaton, *, cache: bool
    ) -> None:
        self._shapes, self._is_complex, self._automaton, self._cache = shapes, is_complex, automaton, cache
        self._bonds, self._pairs = automaton.bonds, shapes[0][0] ** 2
        self._operators = automaton.operators()
        self._works_in_complex = is_complex or automaton.is_complex
        self._dense_entries = sum(math.prod(operator.shape) for operator in self._operators)
        filled = sum(len(operator.values) for operator in self._operators)
        self._is_sparse = (
            max(self._bonds) > _MOST_DENSE_CHANNELS and filled < _SPARSE_SHARE * self._dense_entries
        )
        self._plan: Plan | None = None
        self._idle: list[Callable[..., list[Array]]] = []

        cuts = list(zip(shapes, self._bonds, self._bonds[1:], strict=False))
        entries = [math.prod(shape) * max(bonds) for shape, *bonds in cuts]
        self._height = min(max(_CACHED_ENTRIES // max(entries), 1), self._pairs)
        self._pair_bytes = 8 * (1 + self._works_in_complex) * sum(entries)
        self.multiplications = self._pairs * sum(
            5 * own * max(shape)
            + 2 * shape[0] * shape[2] * (len(one.values) if self._is_sparse else math.prod(one.shape))
            for own, shape, one in zip(entries, shapes, self._operators, strict=True)
        )
        self.bytes = 2 * self._height * self._pair_bytes + 16 * (
            filled if self._is_sparse else self._dense_entries
        )
        self.name = f"A sweep along an MPS of {len(shapes)} sites"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    def _entries(self, vector: Any) -> Any:
        if self._is_complex:
            half = vector.shape[0] // 2
            return do("complex", vector[:half], vector[half:])
        return do("complex", vector, 0 * vector) if self._works_in_complex else vector

    def _sites(self, algebra: _Algebra, entries: Any) -> list[Any]:
        """The ket, the operator and the bra of each."""
        windows = consecutive(list(map(math.prod, self._shapes)))
        arrays = list(map(algebra.reshape, (entries[window] for window in windows), self._shapes))
        bras = arrays if not self._works_in_complex else list(map(algebra.conj, arrays))
        if self._is_sparse and isinstance(entries, np.ndarray):
            operators: list[Any] = self._operators
        else:
            operators = [algebra.constant_like(operator.toarray(), entries) for operator in self._operators]
        factors = _norm_factors(algebra, arrays, bras)
        kets = [array * factor for array, factor in zip(arrays, factors, strict=True)]
        return list(zip(kets, operators, bras, strict=True))

    def _boundaries(self, start: int, height: int) -> list[Array]:
        """The environments at both ends, for the pairs from `start` on."""
        side, pairs = self._shapes[0][0], np.arange(start, min(start + height, self._pairs))
        boundaries = np.zeros((2, height, side, 2, side))
        for end, channel in enumerate((START, DONE)):
            boundaries[end, pairs - start, pairs // side, channel, pairs % side] = 1
        return list(boundaries)

    def _swept(self, sites: Sequence[Any], start: int, height: int) -> Any:
        opening, closing = (constant_like(end, sites[0][0]) for end in self._boundaries(start, height))
        ((_, environment),) = deque(_from_the_left(_ARRAYS, opening, sites), 1)
        return do("real", _norm_and_energy(_ARRAYS, environment, closing))

    def traced(self, vector: Any, weights: Any = None) -> Any:
        """The energy in the operations of any back end, with `weights` for the automaton's observables."""
        require_memory(4 * self._pairs * self._pair_bytes + 16 * self._dense_entries, self.name)
        entries = self._entries(vector)
        sites = self._sites(_ARRAYS, entries)
        weights = weights if weights is None else do("astype", weights, get_dtype_name(entries))
        for site, (ket, operator, bra) in enumerate(sites):
            if added := self._automaton.weighted(site):
                stack = constant_like(np.stack([one.toarray() for one in added.values()]), entries)
                sites[site] = ket, operator + do("tensordot", weights[np.array(list(added))], stack, 1), bra
        values = self._swept(sites, 0, self._pairs)
        return values[DONE] / values[START]

    def energy(self, vector: Array) -> float:
        """By NumPy, since planning for the engine would take longer."""
        with needing(self.bytes, self.name), one_blas_thread(), np.errstate(all="ignore"):
            sites = self._sites(_ARRAYS, self._entries(vector))
            values: Any = sum(
                self._swept(sites, start, self._height) for start in range(0, self._pairs, self._height)
            )
            return float(values[DONE] / values[START])

    def differentiate(self, vector: Array) -> tuple[float, Array]:
        """The energy and its gradient. Threads take shares of the pairs, which are added in a fixed order."""
        starts, entries = range(0, self._pairs, self._height), self._entries(vector)
        shares = min(len(starts), _MOST_TASKS)

        def add_up(numbers: range) -> Sequence[Array]:
            run = self._borrow(entries.dtype)
            found = (run(entries, *self._boundaries(starts[number], self._height)) for number in numbers)
            total = functools.reduce(_added, found)
            self._idle.append(run)
            return total

        with needing(self.bytes, self.name), np.errstate(all="ignore"):
            self._idle.append(self._borrow(entries.dtype))  # Planned once, before the threads start.
            threads = min(_threads.available(), max(memory_limit() // self.bytes, 1)) if shares > 1 else 1
            sums = _threads.in_shares(add_up, len(starts), shares, threads)
            values, gradient, *of_norm = functools.reduce(_added, sums)
            norm, energy = values[START].real, values[DONE].real / values[START].real
            if of_norm:
                gradient = (gradient - energy * of_norm[0]) * (2 / norm)
        return float(energy), np.concatenate(
            [gradient.real, gradient.imag]
        ) if self._is_complex else gradient.real

    def _borrow(self, dtype: Any) -> Callable[..., list[Array]]:
        """`_with_derivatives` as a function of the entries and both boundaries, for one thread at a time."""
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        if self._is_sparse:
            return self._by_numpy
        if self._plan is None:
            graph, ends = Graph(), self._boundaries(0, self._height)
            entries = graph.input((sum(map(math.prod, self._shapes)),), dtype)
            inputs = [graph.input(end.shape, dtype) for end in ends]
            self._plan = make_plan([entries, *inputs], self._outputs(_NODES, entries, *inputs))
        return self._plan.load(self._cache, thread_count=1 if self._height < self._pairs else None)

    def _outputs(self, algebra: _Algebra, entries: Any, opening: Any, closing: Any) -> list[Any]:
        sites = self._sites(algebra, entries)
        return _with_derivatives(algebra, sites, opening, closing, is_whole=self._height == self._pairs)

    def _by_numpy(self, entries: Array, *ends: Array) -> list[Array]:
        with one_blas_thread(), np.errstate(all="ignore"):
            return self._outputs(_ARRAYS, entries, *ends)


def _added(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return list(map(np.add, first, second))
