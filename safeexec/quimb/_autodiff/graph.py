"""A computation as a graph of arrays. Equal nodes are merged, and work on constants alone is done at once."""

from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from safeexec.quimb._autodiff.ops import BOOL, ArrayType, Node, is_inexact
from safeexec.quimb._autodiff.table import TABLE

#: Constants up to this size are merged by value, so that terms with equal gates share their work.
_LARGEST_MERGED = 256
#: A larger result is left to the plan, which checks first that it fits in memory.
_LARGEST_FOLDED = 1 << 24


def passes_derivatives(node: Node) -> bool:
    return TABLE[node.op].derivative is not None and (bool(node.results) or is_inexact(node.dtype))


class Graph:
    """Makes nodes. With `separates`, decompositions move equal values apart: see `table.decompositions`."""

    def __init__(self, *, separates: bool = False) -> None:
        self.separates = separates
        self._count = 0
        self._known: dict[Hashable, Node] = {}
        self._moves: dict[Node, bool] = {}

    def _new(
        self, op: str, params: Any, inputs: tuple[Node, ...], shape: tuple[int, ...], dtype: Any
    ) -> Node:
        self._count += 1
        return Node(self, self._count, op, params, inputs, shape, dtype)

    def input(self, shape: Iterable[int], dtype: Any, *, moves: bool = True) -> Node:
        """`moves` says whether results will be differentiated by it."""
        node = self._new("input", None, (), tuple(shape), np.dtype(dtype))
        self._moves[node] = moves
        return node

    def constant(self, array: Any, dtype: Any = None) -> Node:
        """A copy of `array`."""
        return self.adopt(np.array(array, dtype))

    def adopt(self, data: Any) -> Node:
        """A constant that takes over `data`, which nothing else may change."""
        key = (data.dtype, data.shape, data.tobytes()) if data.size <= _LARGEST_MERGED else None
        if (node := self._known.get(key)) is None:
            node = self._new("constant", None, (), data.shape, data.dtype)
            node.data = data
            if key:
                self._known[key] = node
        return node

    def add(
        self, op: str, params: Hashable, inputs: tuple[Node, ...], shape: tuple[int, ...], dtype: Any
    ) -> Node:
        key = op, params, inputs
        node = self._known.get(key)
        if node is None:
            node = self._new(op, params, inputs, shape, dtype)
            if not node.size:
                node = self.adopt(np.zeros(shape, dtype))
            elif all(each.data is not None for each in inputs) and (
                node.size <= _LARGEST_FOLDED or TABLE[op].is_view
            ):
                node = self.adopt(np.asarray(_value(node), dtype))
            self._known[key] = node
        return node

    def add_several(
        self, op: str, params: Hashable, inputs: Sequence[Node], results: Sequence[ArrayType]
    ) -> list[Node]:
        """A node for each result of the operation."""
        key = op, params, tuple(inputs)
        node = self._known.get(key)
        if node is None:
            node = self._known[key] = self._new(*key, (), BOOL)
            node.results = results
            if TABLE[op].value is not None and all(each.data is not None for each in inputs):
                node.data = _value(node)
        return [self.add("result", at, (node,), *each) for at, each in enumerate(results)]

    def is_moving(self, node: Node) -> bool:
        """Whether a derivative by the inputs can reach `node`."""
        pending = [node]
        while pending:
            last = pending[-1]
            if unknown := [x for x in last.inputs if x not in self._moves]:
                pending += unknown
            else:
                moves = passes_derivatives(last) and any(self._moves[x] for x in last.inputs)
                self._moves.setdefault(pending.pop(), moves)
        return self._moves[node] and is_inexact(node.dtype)


def _value(node: Node) -> Any:
    compute: Any = TABLE[node.op].value
    with np.errstate(all="ignore"):
        return compute(np, node, *(each.data for each in node.inputs))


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
