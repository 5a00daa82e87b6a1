"""Finding a network's tree, and slicing it until it fits. Each shape of network is searched once."""

import copy
import heapq
import math
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import cotengra

from safeexec._errors import InputError, InputTypeError, SafeExecError
from safeexec._system.tables import LRU
from safeexec.quimb._arrays import Operand
from safeexec.quimb._contracting.tree import Indices, Path, Tree
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, memory_limit

# A slice is small enough for every worker to hold one. The number of slices bounds how long a gradient takes.
_SLICE_BYTES = 1 << 30
_MOST_SLICES = 1 << 10

# One trial of the search takes this long for each tensor. All trials may take as long as ten gradients.
TRIAL_NANOSECONDS = 100_000
GRADIENTS_FOR_SEARCH = 10
_MOST_TRIALS = 32

#: What each tensor of a network adds to a gradient's time, however small it is.
TENSOR_NANOSECONDS = 250

# The searches are seeded, so a tree from here is the one that a new search would find.
_found: LRU[Hashable, Tree] = LRU(max_entries=1024, max_bytes=64 << 20)


class Shape(NamedTuple):
    """A network without its values, and with its indices numbered as they appear."""

    inputs: tuple[Indices, ...]
    sizes: tuple[int, ...]


def shape_of(operands: Sequence[Operand]) -> tuple[Shape, list[Hashable]]:
    """The shape, and the index that each of its numbers stands for."""
    sizes = {i: size for one in operands for i, size in zip(one.indices, one.array.shape, strict=True)}
    numbers = {index: number for number, index in enumerate(sizes)}
    inputs = tuple(tuple(map(numbers.__getitem__, one.indices)) for one in operands)
    return Shape(inputs, tuple(sizes.values())), list(sizes)


def gradient_bytes(tree: Tree) -> int:
    """Values and their environments are both held while a slice is differentiated."""
    return 2 * BYTES_PER_ENTRY * tree.size


def gradient_nanoseconds(tree: Tree) -> float:
    return float(min(tree.slices * (20_000 + TENSOR_NANOSECONDS * tree.leaves + _work(tree)), 2**1000))


def _work(tree: Tree) -> int:
    return tree.multiplications + 10 * tree.size


def checked_optimize(optimize: Any) -> Any:
    if isinstance(optimize, str):
        try:
            cotengra.array_contract_path([(0,), (0, 1), (1,)], (), {0: 1, 1: 1}, optimize=optimize)
        except KeyError:
            raise InputError(f"optimize={optimize!r} is not a preset of cotengra's. Try 'auto-hq'.") from None
    elif not (
        optimize is None
        or callable(optimize)
        or hasattr(optimize, "search")
        or isinstance(optimize, list | tuple | cotengra.ContractionTree)
    ):
        raise InputTypeError(f"optimize must be a cotengra preset or optimiser, not {optimize!r}.")
    return optimize


class TreeSearch:
    """Searches as the user's `optimize` says, or with None by seeded searches of its own."""

    def __init__(self, optimize: Any = None) -> None:
        self.optimize = optimize
        self._trees: dict[Hashable, Tree] = {}
        #: The nanoseconds that its first trees take to find, by their sizes, whether or not they were cached.
        self.spent = 0

    def first(self, shape: Shape) -> Tree:
        """A tree that is good enough to tell whether contracting is worth a thought."""
        if self.optimize is None or len(shape.inputs) < 3:
            return self._once(("first", shape), lambda: _first_tree(shape))
        return self._once(
            (self.optimize if isinstance(self.optimize, str) else None, shape), lambda: self._users(shape)
        )

    def best(self, shape: Shape) -> Tree:
        """The tree to use. It is sliced if that makes it fit."""
        tree = self.first(shape)
        if self.optimize is None:
            tree = self._once(("best", shape), lambda: _improved(shape, self.first(shape)))
        if gradient_bytes(tree) <= 1 << 24:
            return tree
        key = ("sliced", shape)
        self._trees[key] = self._trees.get(key) or _sliced(shape, tree)
        return self._trees[key]

    def _once(self, key: tuple[Hashable, Shape], find: Callable[[], Tree]) -> Tree:
        if key not in self._trees:
            self.spent += TRIAL_NANOSECONDS * len(key[1].inputs) * (key[0] == "first")
            is_repeatable = key[0] is not None
            self._trees[key] = (_found.get(key) if is_repeatable else None) or find()
            if is_repeatable:
                _found.put(key, self._trees[key], 1000 * len(key[1].inputs))
        return self._trees[key]

    def _users(self, shape: Shape) -> Tree:
        optimize = _unused_copy(self.optimize)
        symbols = [cotengra.get_symbol(index) for index in range(len(shape.sizes))]
        inputs = [tuple(symbols[index] for index in tensor) for tensor in shape.inputs]
        try:
            found = cotengra.array_contract_tree(
                inputs,
                (),
                dict(zip(symbols, shape.sizes, strict=True)),
                optimize=optimize,
                canonicalize=False,
            )
            if list(map(tuple, found.inputs)) != inputs:
                raise ValueError("it gave the tree of another network")
        except (SafeExecError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"optimize= failed on a network of {len(inputs)} tensors: {error!r}. Each light cone is a "
                "network of its own, so give a preset or an optimiser, and not one path or tree."
            ) from error
        return Tree(*shape, found.get_ssa_path(), tuple(map(symbols.index, found.sliced_inds)))


def _unused_copy(optimizer: Any) -> Any:
    """A copy that has forgotten earlier searches. These two would return an earlier network's best tree."""
    if isinstance(optimizer, cotengra.HyperOptimizer):
        optimizer = copy.copy(optimizer)
        optimizer.best, optimizer.trials_since_best = dict.fromkeys(["score", "size", "flops"], math.inf), 0
    elif isinstance(optimizer, cotengra.RandomGreedyOptimizer):
        optimizer = copy.copy(optimizer)
        optimizer.best_flops = math.inf
    return optimizer


def path_in_order(count: int) -> Path:
    """Each tensor in turn joins all those before it."""
    return [(count + leaf - 2 if leaf > 1 else 0, leaf) for leaf in range(1, count)]


def _first_tree(shape: Shape) -> Tree:
    # Taking the tensors as listed is a state-vector simulation, which wins on deep, narrow circuits.
    paths = path_in_order(len(shape.inputs)), _by_elimination(shape)
    return min((Tree(*shape, path) for path in paths), key=_work)


def _by_elimination(shape: Shape, seed: int = 0) -> Path:
    """Sum next the index that leaves the smallest tensor. A seed other than 0 weighs that by chance.

    A diagonal gate shares its indices with its neighbours, and greedy searches over pairs of tensors, such as
    cotengra's, then find trees that take 10 to 100 times as long.
    """
    tensors = dict(enumerate(map(frozenset, shape.inputs)))
    holders: list[set[int]] = [set() for _ in shape.sizes]
    for node, indices in tensors.items():
        for index in indices:
            holders[index].add(node)
    path: list[tuple[int, int]] = []

    def neighbours(index: int) -> frozenset[int]:
        return frozenset().union(*(tensors[node] for node in holders[index]))

    bits, chance = list(map(math.log2, shape.sizes)), random.Random(seed)
    bias = [chance.random() * bool(seed) for _ in bits]
    # Counting only what a sum adds to the largest tensor that it joins makes one front sweep the network.
    discount = (0, 0.3, 0.5, 0.7)[seed % 4]

    def weight(index: int) -> float:
        largest = max(len(tensors[node]) for node in holders[index])
        return sum(map(bits.__getitem__, neighbours(index))) + bias[index] - discount * largest

    def join(nodes: list[int]) -> None:
        while len(nodes) > 1:
            nodes.sort(key=lambda node: (-len(tensors[node]), node))
            right = nodes.pop()
            left = min(nodes, key=lambda node: (len(tensors[node] | tensors[right]), node))
            nodes.remove(left)
            node, indices = len(shape.inputs) + len(path), tensors.pop(left) | tensors.pop(right)
            path.append((left, right))
            for index in indices:
                holders[index] -= {left, right}
                if holders[index]:
                    holders[index].add(node)
            tensors[node] = frozenset(index for index in indices if holders[index])
            nodes.append(node)

    weights = list(map(weight, range(len(holders))))
    queue = sorted((own, index) for index, own in enumerate(weights))
    while queue:
        own, index = heapq.heappop(queue)
        if own == weights[index] and holders[index]:
            touched = neighbours(index)
            join(sorted(holders[index]))
            for other in touched:
                if holders[other] and weights[other] != (new := weight(other)):
                    weights[other] = new
                    heapq.heappush(queue, (new, other))
    join(sorted(tensors))
    return path


def _improved(shape: Shape, tree: Tree) -> Tree:
    for trial in range(1, 1 + _MOST_TRIALS) if tree.size < 2**60 else ():
        if trial * TRIAL_NANOSECONDS * tree.leaves > GRADIENTS_FOR_SEARCH * _work(tree):
            break
        tree = min(tree, Tree(*shape, _by_elimination(shape, trial)), key=_work)
    return tree


def _sliced(shape: Shape, whole: Tree) -> Tree:
    """`whole` with more indices sliced, or as it is if no number of slices that is allowed makes it fit."""
    limit = memory_limit()
    # A power of two, so that the slices, and with them the last digits, seldom change with the free memory.
    wanted = min(_SLICE_BYTES, 1 << max(limit.bit_length() - 3, 0))
    if not wanted < gradient_bytes(whole) <= limit * _MOST_SLICES:
        return whole
    slicer = cotengra.ContractionTree.from_path(
        shape.inputs, (), dict(enumerate(shape.sizes)), ssa_path=whole.path
    )
    for index in whole.sliced:
        slicer.remove_ind_(index)
    tree = whole
    while gradient_bytes(tree) > wanted and tree.slices < _MOST_SLICES and slicer.max_size() > 2:
        slicer.slice_(target_slices=2, max_repeats=4, seed=0)
        tree = Tree(*shape, whole.path, tuple(slicer.sliced_inds))
    return tree if gradient_bytes(tree) <= limit else whole
