"""All Pauli strings of a network's Hamiltonian, measured in one contraction of its norm.

Each node of the tree holds a stack of channels. One is the plain network below it. One for each observable
sums the strings that lie wholly below it. The others are the parts of strings that go on elsewhere, and are
shared by all that have that part. So the work grows with the terms that cross a cut, not with all terms.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import cotengra
import numpy as np
from autoray import do

from safeexec.quimb._arrays import Array, Operand
from safeexec.quimb._contracting.constant_states import with_bra
from safeexec.quimb._contracting.paths import TreeSearch, shape_of
from safeexec.quimb._hamiltonian.paulis import MATRIX_OF, String, X, Y
from safeexec.quimb._hamiltonian.terms import constant_like
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY

#: The part of a string below a node, which for the plain network is empty; or an observable's number.
Channel = String | int


class SharedTree:
    """Each of the `ket`'s open indices is the number of a qubit, and belongs to one tensor."""

    def __init__(
        self, ket: Sequence[Operand], observables: Sequence[Mapping[String, float]], optimize: Any
    ) -> None:
        self._operands = with_bra(ket)
        self.tree = tree = TreeSearch(optimize).best(shape_of(self._operands)[0])
        strings = [(string, number, c) for number, own in enumerate(observables) for string, c in own.items()]
        self._constants = [own.get((), 0.0) for own in observables]

        # For each node, the part below it of each string that it has begun and not finished.
        begun: list[dict[int, String]] = [{} for _ in self._operands]
        holder = {index: leaf for leaf, one in enumerate(ket) for index in one.indices}
        for at, (string, _, _) in enumerate(strings):
            for pair in string:
                begun[holder[pair[0]]][at] = (*begun[holder[pair[0]]].get(at, ()), pair)
        self._channels = [_numbered([(), *own.values()]) for own in begun]

        #: For each inner node, a matrix on each child's channels, and one on the channels of their product.
        self._matrices: dict[int, tuple[Array, Array, Array]] = {}
        self.multiplications, entries = (
            0,
            sum(map(math.prod, zip(map(len, self._channels), tree.entries, strict=False))),
        )
        for node, (left, right) in tree.children.items():
            # By the left channel and the channel that the product goes to, the weights of the right channels.
            products: dict[tuple[Channel, Channel], dict[Channel, float]] = defaultdict(dict)
            products[(), ()][()] = 1
            for done in (one for one in self._channels[left] if isinstance(one, int)):
                products[done, done][()] = 1
            for done in (one for one in self._channels[right] if isinstance(one, int)):
                products[(), done][done] = 1
            begun.append({})
            for at in sorted(begun[left].keys() | begun[right].keys()):
                (string, number, value), halves = (
                    strings[at],
                    [begun[side].get(at, ()) for side in (left, right)],
                )
                part = tuple(sorted(halves[0] + halves[1]))
                if part == string:
                    products[halves[0], number][halves[1]] = value
                else:
                    products[halves[0], part][halves[1]], begun[node][at] = 1, part
            self._channels.append(_numbered([channel for _, channel in products]))
            self._matrices[node] = self._as_matrices(
                products, *(self._channels[one] for one in (left, right, node))
            )
            sizes = [tree.entries[one] for one in (left, right, node)]
            mixing = sum(size * matrix.size for size, matrix in zip(sizes, self._matrices[node], strict=True))
            self.multiplications += 3 * (len(products) * math.isqrt(math.prod(sizes)) + mixing)
            entries += len(products) * sum(sizes) + len(self._channels[node]) * sizes[2]
        self.bytes = 2 * BYTES_PER_ENTRY * entries

    @staticmethod
    def _as_matrices(
        products: Mapping[tuple[Channel, Channel], Mapping[Channel, float]], *channels: Mapping[Channel, int]
    ) -> tuple[Array, Array, Array]:
        lefts, rights, results = (np.zeros((len(products), len(own))) for own in channels)
        for row, ((left, result), weights) in enumerate(products.items()):
            lefts[row, channels[0][left]] = results[row, channels[2][result]] = 1
            rights[row, [channels[1][right] for right in weights]] = list(weights.values())
        return lefts, rights, results.T

    def values(self, entries: Any) -> list[Any]:
        """Each observable's value in the state as it is, not normalised."""
        tree = self.tree
        stacks = {leaf: self._leaf(leaf, entries) for leaf in range(tree.leaves)}
        for node, (left, right) in tree.children.items():
            lefts, rights, results = self._matrices[node]
            indices = [("channel", *tree.indices[one]) for one in (left, right, node)]
            letters = {
                index: cotengra.get_symbol(at) for index, at in _numbered(indices[0] + indices[1]).items()
            }
            equation = "{},{}->{}".format(*("".join(map(letters.__getitem__, own)) for own in indices))
            product = do(
                "einsum", equation, _mixed(lefts, stacks.pop(left)), _mixed(rights, stacks.pop(right))
            )
            stacks[node] = _mixed(results, product)
        root, place = stacks[tree.root], self._channels[tree.root]
        return [
            constant * root[0] + (root[place[number]] if number in place else 0)
            for number, constant in enumerate(self._constants)
        ]

    def _leaf(self, leaf: int, entries: Any) -> Any:
        """The tensor with each of its channels' letters applied: a letter swaps and scales two slices."""
        operand, arrays, factors = self._operands[leaf], [], []
        for part in self._channels[leaf]:
            array, factor = operand.array, np.ones(operand.array.shape, complex)
            for qubit, letter in part:
                axis = operand.indices.index(qubit)
                array = np.flip(array, axis) if letter in (X, Y) else array
                factor *= MATRIX_OF[letter].sum(axis=1).reshape(2, *[1] * (array.ndim - axis - 1))
            arrays.append(array)
            factors.append(factor)
        if operand.gate < 0:
            return constant_like(np.stack(arrays) * factors, entries)
        stack = entries[np.stack(arrays)]
        return do("conj", stack) if operand.conjugated else stack * constant_like(np.stack(factors), entries)


def _numbered(keys: Sequence[Any]) -> dict[Any, int]:
    return {key: number for number, key in enumerate(dict.fromkeys(keys))}


def _mixed(matrix: Array, stack: Any) -> Any:
    is_identity = np.array_equal(matrix, np.eye(len(matrix)))
    return stack if is_identity else do("tensordot", constant_like(matrix, stack), stack, 1)
