"""The order in which a closed network is contracted, planned once for each shape of network."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import cotengra

from safeexec.quimb._sweep.arrays import Array

Indices = tuple[int, ...]
Path = Sequence[Sequence[int]]

# What a step costs besides its arithmetic, in multiplications: copying an entry, and one trial of
# the path search for each tensor.
_ENTRY_COST = 2
_SEARCH_COST = 3_000
_HOPELESS_COST = 2**70
_FEWEST_TRIALS, _MOST_TRIALS = 4, 32


class _Layout(NamedTuple):
    """How a node turns from the product of its children into the factor that its parent needs."""

    product: tuple[int, ...]
    axes: tuple[int, ...]
    order: tuple[int, ...]
    ordered_axes: tuple[int, ...]
    inverse: tuple[int, ...]
    factor: tuple[int, ...]


class Tree:
    """A binary tree over the tensors: leaves first, children before parents, the root last.

    Each node's value is a stack of matrices, laid out so that its parent is one `matmul` away.
    The first axis is free: it runs over networks of this shape, or over the entries of open gates.
    """

    def __init__(self, inputs: Sequence[Indices], sizes: Sequence[int], path: Path) -> None:
        self.leaves = len(inputs)
        self.root = self.leaves + len(path) - 1
        self.children = {self.leaves + step: (left, right) for step, (left, right) in enumerate(path)}
        self.parent = {child: node for node, pair in self.children.items() for child in pair}
        self.multiplications = 0
        self._sizes, self._indices = sizes, list(inputs)
        uses = Counter(index for tensor in inputs for index in tensor)
        self._factors: dict[int, tuple[list[int], list[int], list[int]]] = {self.root: ([], [], [])}
        for left, right in self.children.values():
            shared = set(self._indices[left]).intersection(self._indices[right])
            uses.subtract(shared)
            summed = [index for index in self._indices[left] if index in shared and uses[index] == 1]
            kept = [index for index in sorted(shared) if uses[index] > 1]
            rows = [index for index in self._indices[left] if index not in shared]
            columns = [index for index in self._indices[right] if index not in shared]
            self._factors[left], self._factors[right] = (kept, rows, summed), (kept, summed, columns)
            self._indices.append((*kept, *rows, *columns))
            self.multiplications += self._extent(kept + rows + summed + columns)

        self.entries = [self._extent(tensor) for tensor in self._indices]
        self.size = sum(self.entries)
        self.cost = self.multiplications + _ENTRY_COST * self.size

    def _extent(self, indices: Sequence[int]) -> int:
        return math.prod([self._sizes[index] for index in indices])

    @cached_property
    def _layouts(self) -> list[_Layout]:
        layouts = []
        for node, tensor in enumerate(self._indices):
            wanted = [index for part in self._factors[node] for index in part]
            left, right = (self._factors[child] for child in self.children.get(node, (self.root,) * 2))
            layouts.append(
                _Layout(
                    product=(-1, *map(self._extent, (left[0], left[1], right[2]))),
                    axes=(-1, *(self._sizes[index] for index in tensor)),
                    order=(0, *(1 + tensor.index(index) for index in wanted)),
                    ordered_axes=(-1, *(self._sizes[index] for index in wanted)),
                    inverse=(0, *(1 + wanted.index(index) for index in tensor)),
                    factor=(-1, *map(self._extent, self._factors[node])),
                )
            )
        return layouts

    def as_factor(self, node: int, value: Array) -> Array:
        _, axes, order, _, _, factor = self._layouts[node]
        return value.reshape(axes).transpose(order).reshape(factor)

    def as_product(self, node: int, factor: Array) -> Array:
        product, _, _, ordered_axes, inverse, _ = self._layouts[node]
        return factor.reshape(ordered_axes).transpose(inverse).reshape(product)

    def above(self, node: int) -> Iterator[int]:
        """The ancestors of `node`, nearest first."""
        while node != self.root:
            node = self.parent[node]
            yield node

    def span(self, leaves: Sequence[int]) -> list[int]:
        """The inner nodes that join `leaves`, in order, up to their lowest common ancestor."""
        joined: list[int] = []
        tips = set(leaves)
        while len(tips) > 1:
            lowest = min(tips)
            tips.remove(lowest)
            if self.parent[lowest] not in tips:
                tips.add(self.parent[lowest])
                joined.append(self.parent[lowest])
        return sorted(joined)


def plan(inputs: Sequence[Indices], sizes: Sequence[int]) -> Tree:
    """The cheapest tree of a few. The search is seeded, so that every run makes the same choice."""
    # Taking the tensors as listed is a state-vector simulation, which wins on deep, narrow circuits.
    count = len(inputs)
    in_order = [(count + leaf - 2 if leaf > 1 else 0, leaf) for leaf in range(1, count)]
    if count < 3:
        return Tree(inputs, sizes, in_order)

    def search(trials: int) -> Tree:
        finder = cotengra.RandomGreedyOptimizer(
            max_repeats=trials, seed=trials, simplify=False, accel=False, parallel=False
        )
        return Tree(inputs, sizes, finder.ssa_path(inputs, (), dict(enumerate(sizes))))

    best = min(Tree(inputs, sizes, in_order), search(_FEWEST_TRIALS), key=lambda tree: tree.cost)
    if best.cost > _HOPELESS_COST:
        return best
    trials = min(best.cost // (_SEARCH_COST * count) * _FEWEST_TRIALS, _MOST_TRIALS)
    return min(best, search(trials), key=lambda tree: tree.cost) if trials > _FEWEST_TRIALS else best
