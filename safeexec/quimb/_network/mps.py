"""The energy of a matrix product state, open or periodic, by one sweep from each end.

A site is an array (left, qubit, right). An environment is (pair, bra, channel, ket), where the channels are
an `Automaton`'s. The pairs are the values that the bra and the ket give to the bond which closes a ring; an
open chain has one. Pairs never mix, so a ring is swept a few pairs at a time, in little memory.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from autoray import do, get_dtype_name, get_namespace

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._hamiltonian.automaton import DONE, START, Automaton
from safeexec.quimb._hamiltonian.terms import constant_like
from safeexec.quimb._memory_limit import needing, require_memory

Shape = tuple[int, int, int]

# The pairs of one sweep make arrays of about this many entries, which stay in a core's cache.
_CACHED_ENTRIES = 1 << 15
# A site's operator is multiplied as a sparse matrix if it is larger than this and mostly zero.
_MOST_DENSE_ENTRIES = 1 << 12
# Threads pay when one product takes this many multiplications, since each must take the GIL in between.
_THREADED_PRODUCT = 1 << 18
_MOST_TASKS = 16
_NUMPY = get_namespace(np.empty(0))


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


def _scales(arrays: Sequence[Any]) -> list[Any]:
    """A factor for each site that keeps the norm near 1 all along the chain, so that nothing overflows."""
    xp = get_namespace(arrays[0])
    density, weight, scales = constant_like(np.eye(arrays[0].shape[0]), arrays[0]), 1.0, []
    for array in arrays:
        left, _, right = array.shape
        ket = xp.reshape(density / weight @ xp.reshape(array, (left, -1)), (-1, right))
        density = _adjoint(xp.reshape(array, (-1, right)), xp) @ ket
        weight = xp.trace(density)
        scales.append(xp.real(weight) ** -0.5)
    return scales


def _adjoint(matrix: Any, xp: Any) -> Any:
    return matrix.conj().T if xp is _NUMPY else xp.transpose(xp.conj(matrix), (1, 0))


class Sweep:
    """The normalised energy of the states of one shape, as a function of their real and imaginary parts."""

    def __init__(self, shapes: Sequence[Shape], is_complex: bool, automaton: Automaton) -> None:
        self._shapes, self._is_complex, self._automaton = shapes, is_complex, automaton
        self._bonds, self._pairs = automaton.bonds, shapes[0][0] ** 2
        self._matrices = automaton.matrices()
        self._works_in_complex = is_complex or any(matrix.dtype.kind == "c" for matrix in self._matrices)
        self._operators: dict[Any, tuple[list[Any], list[Any]]] = {}

        cuts = list(zip(shapes, self._bonds, self._bonds[1:], strict=False))
        entries = [2 * left * right * max(bonds) for (left, _, right), *bonds in cuts]
        self._height = min(max(_CACHED_ENTRIES // max(entries), 1), self._pairs)
        self._pair_bytes = 8 * (1 + self._works_in_complex) * sum(entries)
        products = [own * max(shape) for own, shape in zip(entries, shapes, strict=True)]
        self._is_threaded = self._height < self._pairs or max(products) >= _THREADED_PRODUCT
        self.multiplications = 5 * self._pairs * sum(products)
        self.bytes = 2 * self._height * self._pair_bytes
        self.name = f"A sweep along an MPS of {len(shapes)} sites"

    def _arrays(self, vector: Any) -> list[Any]:
        if self._is_complex:
            half = vector.shape[0] // 2
            vector = do("complex", vector[:half], vector[half:])
        elif self._works_in_complex:
            vector = do("complex", vector, 0 * vector)
        ends = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        return [
            do("reshape", vector[end - math.prod(shape) : end], shape)
            for shape, end in zip(self._shapes, ends, strict=True)
        ]

    def traced(self, vector: Any, weights: Any = None) -> Any:
        """The energy in the operations of any back end, with `weights` for the automaton's observables."""
        dense = sum(16 * math.prod(matrix.shape) for matrix in self._matrices)
        require_memory(4 * self._pairs * self._pair_bytes + dense, self.name)
        arrays = self._arrays(vector)
        added = [self._automaton.weighted(site) for site in range(len(arrays))]
        if any(one.dtype.kind == "c" for own in added for one in own.values()) and not self._works_in_complex:
            arrays = [do("complex", array, 0 * array) for array in arrays]
        if weights is not None:
            weights = do("astype", weights, get_dtype_name(arrays[0]))
        environment = constant_like(self._boundary(range(self._pairs), START, 0), arrays[0])
        for array, scale, matrix, own in zip(arrays, _scales(arrays), self._matrices, added, strict=True):
            operator = constant_like(matrix.toarray(), array)
            if own:
                stack = constant_like(np.stack([one.toarray() for one in own.values()]), array)
                operator = operator + do("tensordot", weights[np.array(list(own))], stack, 1)
            environment = _absorbed(environment, array * scale, operator, get_namespace(array))[1]
        closing = constant_like(self._boundary(range(self._pairs), DONE, -1)[:, :, DONE], environment)
        energy, norm = (do("real", do("sum", environment[:, :, at] * closing)) for at in (DONE, START))
        return energy / norm

    def _boundary(self, pairs: range, channel: int, cut: int) -> Array:
        side = self._shapes[0][0]
        boundary = np.zeros((len(pairs), side, self._bonds[cut], side))
        bra, ket = np.divmod(pairs, side)
        boundary[range(len(pairs)), bra, channel, ket] = 1
        return boundary

    def differentiate(self, vector: Array, *, with_gradient: bool = True) -> tuple[float, Array | None]:
        """The energy and its gradient, in the precision of `vector`."""
        with needing(self.bytes, self.name), one_blas_thread(), np.errstate(all="ignore"):
            arrays = self._arrays(vector)
            scales = _scales(arrays)
            arrays = [array * scale for array, scale in zip(arrays, scales, strict=True)]
            starts = range(0, self._pairs, self._height)
            shares = [starts[at::_MOST_TASKS] for at in range(min(len(starts), _MOST_TASKS))]
            sums: list[Any] = [0] * len(shares)

            def add_up(number: int) -> None:
                for start in shares[number]:
                    pairs = range(start, min(start + self._height, self._pairs))
                    found = self._swept(arrays, pairs, with_gradient)
                    sums[number] = found if start == shares[number][0] else sums[number] + found

            self._run([functools.partial(add_up, number) for number in range(len(shares))])
            total = functools.reduce(np.add, sums)
            norm = total[START, 0].real
            energy = total[DONE, 0].real / norm
            if not with_gradient:
                return float(energy), None
            gradient = total[DONE, 1:] - energy * total[START, 1:]
            gradient *= np.repeat(np.multiply(scales, 2 / norm), [array.size for array in arrays])
        parts = [gradient.real, gradient.imag] if self._is_complex else [gradient.real]
        return float(energy), np.concatenate(parts)

    def _run(self, tasks: Sequence[Any]) -> None:
        def quietly(task: Any) -> None:
            with np.errstate(all="ignore"):
                task()

        threads = _threads.available() if self._is_threaded and len(tasks) > 1 else 1
        threads = min(threads, max((1 << 30) // self.bytes, 1)) if self._height < self._pairs else threads
        _threads.run_all([functools.partial(quietly, task) for task in tasks], threads)

    def _swept(self, arrays: Sequence[Array], pairs: range, with_gradient: bool) -> Array:
        """What these pairs add to the norm and to the energy: a row each, of the value and then its
        derivatives by the bra's entries."""
        dtype = arrays[0].dtype
        forwards, backwards = self._operators_in(dtype)
        result = np.empty((2, 1 + with_gradient * sum(array.size for array in arrays)), dtype)
        closing = self._boundary(pairs, DONE, -1).astype(dtype)
        halves, rights = [], [closing]

        def from_the_left() -> None:
            environment = self._boundary(pairs, START, 0).astype(dtype)
            for array, operator in zip(arrays, forwards, strict=True):
                half, environment = _absorbed(environment, array, operator)
                halves.extend([half] * with_gradient)
            for channel in (START, DONE):
                result[channel, 0] = (environment[:, :, channel] * closing[:, :, DONE]).sum()

        def from_the_right() -> None:
            for array, operator in zip(arrays[:0:-1], backwards[:0:-1], strict=True):
                rights.append(_absorbed(rights[-1], np.ascontiguousarray(array.T), operator)[1])

        def join(sites: range) -> None:
            ends = np.cumsum([1, *(array.size for array in arrays)]).tolist()
            for site in sites:
                half, right = halves[site], rights[-1 - site]
                height, side = right.shape[:2]
                window = result[:, ends[site] : ends[site + 1]]
                # From the right, the channel `DONE` has seen only identities.
                plain = half.reshape(height, -1, right.shape[2], side)[:, :, START] @ right[:, :, DONE].mT
                whole = half @ right.reshape(height, side, -1).mT
                for channel, stack in ((START, plain), (DONE, whole)):
                    window[channel] = (stack.sum(axis=0) if height > 1 else stack).ravel()

        stages: list[list[Any]] = [[from_the_left]]
        if with_gradient:
            stages[0].append(from_the_right)
            stages.append([functools.partial(join, range(at, len(arrays), 2)) for at in (0, 1)])
        for tasks in stages:
            if self._height == self._pairs:
                self._run(tasks)
            else:  # The threads are busy with other pairs.
                _threads.run_all(tasks, 1)
        return result

    def _operators_in(self, dtype: Any) -> tuple[list[Any], list[Any]]:
        """Each site's matrix, and the one for a sweep from the right."""

        def stored(matrix: Any) -> Any:
            size = math.prod(matrix.shape)
            is_sparse = size > _MOST_DENSE_ENTRIES and 16 * matrix.nnz < size
            return (matrix if is_sparse else matrix.toarray()).astype(dtype)

        def mirrored(matrix: Any) -> Any:
            rows, columns = matrix.shape
            if isinstance(matrix, np.ndarray):
                return matrix.reshape(2, rows // 2, -1, 2).swapaxes(1, 2).reshape(columns, rows)
            listed = matrix.tocoo()
            (row, right), (left, column) = np.divmod(listed.row, rows // 2), np.divmod(listed.col, 2)
            places = row * (columns // 2) + left, 2 * right + column
            return type(listed)((listed.data, places), shape=(columns, rows)).tocsr()

        if dtype not in self._operators:
            forwards = list(map(stored, self._matrices))
            self._operators[dtype] = forwards, list(map(mirrored, forwards))
        return self._operators[dtype]


def _absorbed(environment: Any, array: Any, operator: Any, xp: Any = _NUMPY) -> tuple[Any, Any]:
    """The environment with one more site of the ket and the operator, and then with that of the bra too."""
    (height, left, _, _), right = environment.shape, array.shape[2]
    reshape = np.ndarray.reshape if xp is _NUMPY else xp.reshape
    half = reshape(reshape(environment, (-1, left)) @ reshape(array, (left, -1)), (height * left, -1, right))
    if hasattr(operator, "nnz"):
        flat = operator @ half.swapaxes(0, 1).reshape(half.shape[1], -1)
        half = flat.reshape(len(flat), -1, right).swapaxes(0, 1)
    else:
        half = operator @ half
    half = reshape(half, (height, 2 * left, -1))
    return half, reshape(_adjoint(reshape(array, (-1, right)), xp) @ half, (height, right, -1, right))
