"""Environments of gates in one network, from partial contractions that are kept while they hold."""

from collections.abc import Sequence

import numpy as np

from safeexec.quimb._sweep.arrays import Array
from safeexec.quimb._sweep.networks import Stack


class Environments:
    """One row of a stack. It reads `entries` lazily: call `forget` for each gate that changes there."""

    def __init__(self, stack: Stack, row: int, entries: Array) -> None:
        self._stack, self._tree, self._entries = stack, stack.tree, entries
        self._row = slice(row, row + 1)
        self._places = stack.places[row]
        self.size = 2 * stack.tree.size
        self._inside = {node: value[self._row] for node, value in stack.constants.items()}
        # Everything but a node's subtree, kept for one chain of nodes that starts at the root.
        self._outside = {stack.tree.root: np.ones((1, 1, 1, 1), complex)}

    def around(self, gates: Sequence[int]) -> Array:
        """The network without `gates`: an axis for each one's ket entries, then for each bra's."""
        tree = self._tree
        holes = [leaf for side in zip(*(self._places[gate] for gate in gates), strict=True) for leaf in side]
        opened = {leaf: (tree.as_factor(leaf, np.eye(tree.entries[leaf])), [leaf]) for leaf in holes}
        for node in tree.span(holes):
            (left, left_holes), (right, right_holes) = (
                opened.pop(child) if child in opened else (self._value(child), [])
                for child in tree.children[node]
            )
            opened[node] = tree.as_factor(node, left[:, None] @ right), left_holes + right_holes
        ((top, (value, order)),) = opened.items()
        environment: Array = value.reshape(len(value), -1) @ self._rest(top).ravel()
        return environment.reshape([tree.entries[leaf] for leaf in order]).transpose(
            [order.index(leaf) for leaf in holes]
        )

    def forget(self, gate: int) -> None:
        """Drop whatever was contracted from `gate`."""
        for leaf in self._places[gate]:
            self._inside.pop(leaf, None)
            for node in self._tree.above(leaf):
                if self._inside.pop(node, None) is None:
                    break
            self._climb_from(leaf)

    def _climb_from(self, node: int) -> list[int]:
        """Cut the chain back to the ancestors of `node`, and return those that it then lacks."""
        missing = []
        while node not in self._outside:
            missing.append(node)
            node = self._tree.parent[node]
        while next(reversed(self._outside)) != node:
            self._outside.popitem()
        return missing

    def _rest(self, target: int) -> Array:
        tree = self._tree
        for node in reversed(self._climb_from(target)):
            parent = tree.parent[node]
            left, right = tree.children[parent]
            around = tree.as_product(parent, self._outside[parent])
            self._outside[node] = (
                around @ self._value(right).mT if node == left else self._value(left).mT @ around
            )
        return self._outside[target]

    def _value(self, target: int) -> Array:
        inside, stack, tree = self._inside, self._stack, self._tree
        if target in inside:
            return inside[target]
        missing = [target]  # A loop, as a tree can be deeper than Python's stack.
        for node in missing:
            missing += [child for child in tree.children.get(node, ()) if child not in inside]
        for node in reversed(missing):
            if node in stack.kets:
                inside[node] = self._entries[stack.kets[node][self._row]]
            elif node in stack.bras:
                inside[node] = self._entries[stack.bras[node][self._row]].conj()
            else:
                left, right = tree.children[node]
                inside[node] = tree.as_factor(node, inside[left] @ inside[right])
        return inside[target]


def peak_entries(stack: Stack, row: int, gates: Sequence[int]) -> int:
    """The size of the largest array that `Environments.around(gates)` makes."""
    tree = stack.tree
    opened = {leaf: tree.entries[leaf] for gate in gates for leaf in stack.places[row][gate]}
    for node in tree.span(list(opened)):
        left, right = tree.children[node]
        opened[node] = opened.get(left, 1) * opened.get(right, 1)
    return max(count * tree.entries[node] for node, count in opened.items())
