"""Environments of gates in one network, from partial contractions that are kept while they hold."""

from collections.abc import Sequence

import numpy as np

from safeexec.quimb._arrays import Array, Operand
from safeexec.quimb._circuit.gates import MovableGates
from safeexec.quimb._contracting.tree import Tree


class TreeEnvironments:
    """It keeps a reference to `entries`. After changing a gate's entries there, call `forget` for it."""

    def __init__(
        self,
        tree: Tree,
        operands: Sequence[Operand],
        places: dict[int, list[int]],
        entries: Array,
        gates: MovableGates,
    ) -> None:
        self._tree, self._operands, self._places = tree, operands, places
        self._entries, self._gates = entries, gates
        self.size = 2 * tree.size
        self._inside: dict[int, Array] = {}
        # Everything but a node's subtree, kept for one chain of nodes that starts at the root.
        self._outside = {tree.root: np.ones((1, 1, 1, 1), complex)}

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
        environment = environment.reshape([tree.entries[leaf] for leaf in order])
        # A leaf holds only some of its gate's entries if the gate is diagonal or the network is sliced.
        leaves = [self._operands[leaf] for leaf in holes]
        held = [leaf.array.ravel() - self._gates.slots[leaf.gate].start for leaf in leaves]
        whole = np.zeros([self._gates.families[leaf.gate].size for leaf in leaves], complex)
        whole[np.ix_(*held)] = environment.transpose([order.index(leaf) for leaf in holes])
        return whole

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
        inside, tree = self._inside, self._tree
        if target in inside:
            return inside[target]
        missing = [target]  # A loop, as a tree can be deeper than Python's stack.
        for node in missing:
            missing += [child for child in tree.children.get(node, ()) if child not in inside]
        for node in reversed(missing):
            if node < tree.leaves:
                inside[node] = tree.as_factor(node, self._operands[node].values(self._entries))
            else:
                left, right = tree.children[node]
                inside[node] = tree.as_factor(node, inside[left] @ inside[right])
        return inside[target]
