"""Networks of one shape, stacked so that each step of the tree serves all of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import psutil

from safeexec._errors import InputError
from safeexec.quimb._sweep.arrays import Array, Leaf
from safeexec.quimb._sweep.tree import Indices, Tree, plan

# A stack stays near the size of a processor cache, and small enough to be a unit of work.
_STACK_ENTRIES = 2**18
_MOST_ROWS = 16


class Stack:
    """One network a row. A movable gate is read from a flat vector of every gate's entries."""

    def __init__(self, tree: Tree, rows: Sequence[Sequence[Leaf]], offsets: Sequence[int]) -> None:
        self.tree = tree
        self.rows = len(rows)
        self.constants: dict[int, Array] = {}
        self.kets: dict[int, Array] = {}
        self.bras: dict[int, Array] = {}
        # For each row and gate, the leaves that hold it: the ket's, then the bra's if there is one.
        self.places: list[dict[int, list[int]]] = [{} for _ in rows]
        for node, column in enumerate(zip(*rows, strict=True)):
            if column[0].data is not None:
                self.constants[node] = tree.as_factor(node, np.array([leaf.data for leaf in column]))
                continue
            slots = np.add.outer([offsets[leaf.gate] for leaf in column], np.arange(tree.entries[node]))
            (self.bras if column[0].conjugated else self.kets)[node] = tree.as_factor(node, slots)
            for places, leaf in zip(self.places, column, strict=True):
                places.setdefault(leaf.gate, []).append(node)

        self.steps: list[tuple[int, int, int]] = []
        self._holds_ket = set(self.kets)
        for node, (left, right) in tree.children.items():
            if left in self.constants and right in self.constants:
                self.constants[node] = tree.as_factor(
                    node, self.constants.pop(left) @ self.constants.pop(right)
                )
            else:
                self.steps.append((node, left, right))
                if left in self._holds_ket or right in self._holds_ket:
                    self._holds_ket.add(node)
        self.ket_slots = np.concatenate([np.empty(0, int), *self.kets.values()], axis=None)

    def differentiate(self, entries: Array) -> tuple[Array, Array]:
        """Each network's value, and the derivative by the entry in each of `ket_slots`."""
        return self.there_and_back(entries, entries.conj(), lambda constant: constant, np.matmul)

    def there_and_back(
        self,
        entries: Array,
        conjugates: Array,
        load: Callable[[Array], Array],
        multiply: Callable[[Array, Array], Array],
    ) -> tuple[Array, Array]:
        """`differentiate` in any arithmetic, so that a `Tape` can record it."""
        tree = self.tree
        values = {node: load(constant) for node, constant in self.constants.items()}
        values |= {leaf: entries[slots] for leaf, slots in self.kets.items()}
        values |= {leaf: conjugates[slots] for leaf, slots in self.bras.items()}
        for node, left, right in self.steps:
            values[node] = tree.as_factor(node, multiply(values[left], values[right]))

        outside = {tree.root: load(np.ones((self.rows, 1, 1, 1), complex))}
        for node, left, right in reversed(self.steps):
            if node in self._holds_ket:
                around = tree.as_product(node, outside.pop(node))
                if left in self._holds_ket:
                    outside[left] = multiply(around, values[right].mT)
                if right in self._holds_ket:
                    outside[right] = multiply(values[left].mT, around)
        slopes = np.concatenate([entries[:0], *(outside[leaf] for leaf in self.kets)], axis=None)
        return values[tree.root].ravel(), slopes


def stack_up(networks: dict[str, list[Leaf]], offsets: Sequence[int]) -> list[Stack]:
    """Sort networks, each named for its error message, into stacks that share a tree."""
    alike: dict[tuple[tuple[Indices, Indices, bool, bool], ...], list[str]] = defaultdict(list)
    for name, leaves in networks.items():
        numbers: dict[object, int] = {}
        signature = tuple(
            (
                tuple(numbers.setdefault(index, len(numbers)) for index in leaf.indices),
                leaf.shape,
                leaf.data is None,
                leaf.conjugated,
            )
            for leaf in leaves
        )
        alike[signature].append(name)

    planned = []
    for signature, names in alike.items():
        sizes = {
            i: size for indices, shape, _, _ in signature for i, size in zip(indices, shape, strict=True)
        }
        tree = plan([indices for indices, *_ in signature], list(sizes.values()))
        # Values and their environments are both held while a network is differentiated.
        require_memory(2 * tree.size, f"Contracting {names[0]}")
        planned.append((tree, [networks[name] for name in names]))

    stacks = []
    for tree, rows in planned:
        height = min(max(_STACK_ENTRIES // tree.size, 1), _MOST_ROWS)
        stacks += [Stack(tree, rows[at : at + height], offsets) for at in range(0, len(rows), height)]
    return stacks


def contract(network: list[Leaf], name: str) -> complex:
    """The value of a network of constants."""
    (stack,) = stack_up({name: network}, ())
    return complex(stack.constants[stack.tree.root].item())


def require_memory(entries: int, action: str) -> None:
    """Refuse work that holds more complex numbers than half of this machine's memory does."""
    needed, allowed = 16 * entries, psutil.virtual_memory().total // 2
    if needed > allowed:
        size = f"{needed / 2**30:.3g} GiB" if needed < 2**1000 else f"2^{needed.bit_length()} bytes"
        raise InputError(
            f"{action} needs {size} of memory, and the limit here is {allowed / 2**30:.3g} GiB. "
            "Use a shallower circuit, or one with fewer long-range gates."
        )
