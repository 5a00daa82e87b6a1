"""The order in which a closed network is contracted."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from autoray import do

from safeexec.quimb._arrays import Array

Indices = tuple[int, ...]
Path = Sequence[Sequence[int]]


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
    The `sliced` indices are left out: the tree is that of one slice, and the network is the sum of all.
    """

    def __init__(
        self, inputs: Sequence[Indices], sizes: Sequence[int], path: Path, sliced: Indices = ()
    ) -> None:
        self.path, self.sliced = path, sliced
        self.slices = math.prod(sizes[index] for index in sliced)
        inputs = [tuple(index for index in tensor if index not in sliced) for tensor in inputs]
        self.leaves = len(inputs)
        self.root = self.leaves + len(path) - 1
        self.children = {self.leaves + step: (left, right) for step, (left, right) in enumerate(path)}
        self.parent = {child: node for node, pair in self.children.items() for child in pair}
        self.multiplications = 0
        self.sizes, self.indices = sizes, list(inputs)
        uses = Counter(index for tensor in inputs for index in tensor)
        self._factors: dict[int, tuple[list[int], list[int], list[int]]] = {self.root: ([], [], [])}
        for left, right in self.children.values():
            shared = set(self.indices[left]).intersection(self.indices[right])
            uses.subtract(shared)
            summed = [index for index in self.indices[left] if index in shared and uses[index] == 1]
            kept = [index for index in sorted(shared) if uses[index] > 1]
            rows = [index for index in self.indices[left] if index not in shared]
            columns = [index for index in self.indices[right] if index not in shared]
            self._factors[left], self._factors[right] = (kept, rows, summed), (kept, summed, columns)
            self.indices.append((*kept, *rows, *columns))
            self.multiplications += self._extent(kept + rows + summed + columns)

        self.entries = [self._extent(tensor) for tensor in self.indices]
        self.size = sum(self.entries)

    def _extent(self, indices: Sequence[int]) -> int:
        return math.prod([self.sizes[index] for index in indices])

    @cached_property
    def _layouts(self) -> list[_Layout]:
        layouts = []
        for node, tensor in enumerate(self.indices):
            wanted = [index for part in self._factors[node] for index in part]
            left, right = (self._factors[child] for child in self.children.get(node, (self.root,) * 2))
            layouts.append(
                _Layout(
                    product=(-1, *map(self._extent, (left[0], left[1], right[2]))),
                    axes=(-1, *(self.sizes[index] for index in tensor)),
                    order=(0, *(1 + tensor.index(index) for index in wanted)),
                    ordered_axes=(-1, *(self.sizes[index] for index in wanted)),
                    inverse=(0, *(1 + wanted.index(index) for index in tensor)),
                    factor=(-1, *map(self._extent, self._factors[node])),
                )
            )
        return layouts

    def contract(self, leaves: Sequence[Any], after_product: Callable[[Any], Any] = lambda x: x) -> Any:
        """The value of each network in a stack, from arrays of any back end."""

        def as_factor(node: int, value: Any) -> Any:
            _, axes, order, _, _, factor = self._layouts[node]
            if order != tuple(range(len(order))):
                value = do("transpose", do("reshape", value, axes), order)
            return do("reshape", value, factor)

        values = {node: as_factor(node, leaf) for node, leaf in enumerate(leaves)}
        for node, (left, right) in self.children.items():
            values[node] = as_factor(node, after_product(values.pop(left) @ values.pop(right)))
        return do("reshape", values[self.root], (-1,))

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
