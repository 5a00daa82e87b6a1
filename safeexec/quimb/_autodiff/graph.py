"""A computation as a graph of arrays. Equal nodes are merged, and work on constants alone is done at once."""

import math
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from safeexec.quimb._autodiff import ops, semantics

#: Constants up to this size are merged by value, so that terms with equal gates share their work.
_LARGEST_MERGED = 256


class Node:
    """An array: `op`, with its static `params`, applied to `inputs`. `semantics` says what each op does.

    An op with several results has no array of its own, and a "result" node stands for each of them.
    """

    __slots__ = ("data", "dtype", "graph", "inputs", "op", "params", "serial", "shape", "size")

    def __init__(
        self,
        graph: "Graph",
        op: str,
        params: Any,
        inputs: tuple["Node", ...],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        data: Any = None,
    ) -> None:
        self.graph, self.op, self.params, self.inputs = graph, op, params, inputs
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        #: The array, for a constant; else None.
        self.data = data
        #: Later than that of each input.
        self.serial = graph.count = graph.count + 1

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __add__(self, other: "Node | complex") -> "Node":
        return ops.arithmetic("add", self, other)

    def __sub__(self, other: "Node | complex") -> "Node":
        return ops.arithmetic("sub", self, other)

    def __mul__(self, other: "Node | complex") -> "Node":
        return ops.arithmetic("mul", self, other)

    def __truediv__(self, other: "Node | complex") -> "Node":
        return ops.arithmetic("div", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: complex) -> "Node":
        return ops.full_like(self, other) - self

    def __rtruediv__(self, other: complex) -> "Node":
        return ops.full_like(self, other) / self

    def __neg__(self) -> "Node":
        return ops.elementwise("neg", self)

    def __matmul__(self, other: "Node") -> "Node":
        return ops.matmul(self, other)

    def __getitem__(self, key: Any) -> "Node":
        return ops.index(self, key)


class Graph:
    """Makes nodes. `ops` has the operations on them."""

    def __init__(self) -> None:
        self.count = 0
        self._known: dict[Hashable, Node] = {}

    def input(self, shape: Iterable[int], dtype: Any) -> Node:
        return Node(self, "input", None, (), tuple(shape), np.dtype(dtype))

    def constant(self, array: Any, dtype: Any = None) -> Node:
        """A copy of `array`."""
        return self.adopt(np.array(array, dtype))

    def adopt(self, data: Any) -> Node:
        """A constant that takes over `data`, which nothing else may change."""
        if data.size > _LARGEST_MERGED:
            return Node(self, "constant", None, (), data.shape, data.dtype, data)
        key = data.dtype, data.shape, data.tobytes()
        if (node := self._known.get(key)) is None:
            node = self._known[key] = Node(self, "constant", None, (), data.shape, data.dtype, data)
        return node

    def add(
        self,
        op: str,
        params: Hashable,
        inputs: tuple[Node, ...],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> Node:
        key = op, params, inputs
        node = self._known.get(key)
        if node is None:
            if 0 in shape:
                node = self.adopt(np.zeros(shape, dtype))
            elif op in semantics.FOLDED and all(each.data is not None for each in inputs):
                node = self.adopt(semantics.fold(op, params, [each.data for each in inputs], shape, dtype))
            else:
                node = Node(self, op, params, inputs, shape, dtype)
            self._known[key] = node
        return node


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """`nodes` and all that they need, in the order in which they were made."""
    pending = list(nodes)
    seen = set(pending)
    while pending:
        for node in pending.pop().inputs:
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return sorted(seen, key=attrgetter("serial"))
