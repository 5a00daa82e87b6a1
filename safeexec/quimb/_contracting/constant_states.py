"""Constant states given as networks, whose open indices are the numbers of their qubits."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import cotengra
import numpy as np
from autoray import do

from safeexec._errors import InputError
from safeexec.quimb._arrays import Array, Operand, as_complex
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._contracting.paths import TreeSearch, path_in_order, shape_of
from safeexec.quimb._contracting.tree import Path
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, needing

_MOST_DENSE_QUBITS = 16
# A factor up to this can be divided out of one tensor, and its square is still far from overflowing 32 bits.
_MODERATE_NORM = 2.0**20


def operand_of(indices: Iterable[Hashable], array: Array, gate: int = -1) -> Operand:
    """A tensor without its indices of size 1."""
    kept = (index for index, size in zip(indices, array.shape, strict=True) if size > 1)
    return Operand((), array.squeeze(), gate).renamed(kept)


def scale_operands(network: Any) -> list[Operand]:
    """The factor that quimb keeps beside a network's tensors, if there is one."""
    return [Operand((), as_complex(10.0**network.exponent))] if network.exponent else []


class DenseState:
    """The contraction of a network into a vector over `qubits`, and what it costs.

    With `most_entries`, it is sliced until no intermediate is larger than that, or than one of the operands.
    """

    def __init__(self, operands: Sequence[Operand], qubits: Sequence[int], most_entries: int = 0) -> None:
        shape, names = shape_of(operands)
        symbols = list(map(cotengra.get_symbol, range(len(names))))
        self._names = dict(zip(symbols, names, strict=True))
        inputs = [tuple(symbols[index] for index in tensor) for tensor in shape.inputs]
        output = tuple(symbols[names.index(qubit)] for qubit in qubits)
        network, count = (inputs, output, dict(zip(symbols, shape.sizes, strict=True))), len(operands)
        trees = [cotengra.ContractionTree.from_path(*network, ssa_path=path_in_order(count))]
        if count > 2 and trees[0].total_flops() > 10_000 * count:
            trees.append(cotengra.ContractionTree.from_path(*network, ssa_path=_by_halves(count)))
            trees.append(cotengra.array_contract_tree(*network, optimize="greedy", canonicalize=False))
        self._tree = tree = min(trees, key=lambda tree: tree.total_flops())
        if most_entries and count > 2:
            size = max(most_entries, *(operand.array.size for operand in operands))
            if tree.max_size() > size:
                tree.slice_(target_size=size, allow_outer=False, seed=0)
        self.multiplications = tree.total_flops()
        self.peak_bytes = BYTES_PER_ENTRY * tree.peak_size()
        self.total_bytes = BYTES_PER_ENTRY * tree.total_write()

    def contract(self, arrays: Sequence[Any]) -> Any:
        """From arrays of any back end."""
        return do("reshape", self._tree.contract(arrays), (-1,))

    def partly_contracted(self, operands: Sequence[Operand], most_entries: int) -> list[Operand]:
        """The same network in fewer tensors. The new ones have at most `most_entries` entries in all.

        They may have more if the network's own tensors do, but none holds the whole state.
        """
        tree = self._tree
        held = dict(zip(tree.gen_leaves(), operands, strict=True))
        largest = max(tree.get_size(tree.root) // 2, 1)
        room, made = max(most_entries, 2 * sum(one.array.size for one in operands)), dict[Any, int]()
        for node, *children in tree.traverse() if len(operands) > 1 else ():
            size, freed = tree.get_size(node), sum(made.get(child, 0) for child in children)
            if all(child in held for child in children) and size <= min(room + freed, largest):
                pair, indices = (
                    list(map(held.pop, children)),
                    [self._names[one] for one in tree.get_legs(node)],
                )
                arrays, inputs = [one.array for one in pair], [one.indices for one in pair]
                array = cotengra.array_contract(
                    arrays, inputs, indices, optimize=[(0, 1)], cache_expression=False
                )
                held[node], made[node] = Operand(tuple(indices), np.asarray(array, order="C")), size
                room += freed - size
        return list(held.values())


def _by_halves(count: int) -> Path:
    """From each end to the middle, which is the best order for an MPS."""
    path: list[tuple[int, int]] = []
    ends = []
    for node, *leaves in (range(count // 2), range(count - 1, count // 2 - 1, -1)):
        for leaf in leaves:
            path.append((node, leaf))
            node = count + len(path) - 1
        ends.append(node)
    return [*path, ends]


def dense_state(operands: Sequence[Operand], qubits: Sequence[int], name: str) -> Array:
    if len(operands) == 1 and len(operands[0].indices) == len(qubits):
        return operands[0].array.transpose([operands[0].indices.index(qubit) for qubit in qubits]).ravel()
    state = DenseState(operands, qubits)
    with needing(state.peak_bytes, f"Contracting {name}"), one_blas_thread():
        return np.asarray(state.contract([operand.array for operand in operands]))


def with_bra(ket: Sequence[Operand]) -> list[Operand]:
    """The closed network of the square of the norm."""
    bra = [one.mirrored(i if isinstance(i, int) else ("bra", i) for i in one.indices) for one in ket]
    return [*ket, *reversed(bra)]


def normalised(
    operands: Sequence[Operand], qubits: Sequence[int], name: str, norm: float | None = None
) -> tuple[list[Operand], float]:
    """The state divided by its norm, and that norm, which may have overflowed. Give `norm` if it is known."""
    norm, exponent = _norm(operands, qubits, name) if norm is None else norm, 0
    if not 1 / _MODERATE_NORM < norm < _MODERATE_NORM and all(np.isfinite(o.array).all() for o in operands):
        operands, exponent = _balanced(operands)
        norm = _norm(operands, qubits, name)
    if not 0 < norm < np.inf:
        subject = name.replace("the ", "The ", 1)
        raise InputError(f"{subject} has the norm {norm}: give a state with finite entries, not all zero.")
    first, *others = operands
    if first.array.size > 2**_MOST_DENSE_QUBITS:  # It is too large to copy.
        others.append(Operand((), as_complex(1 / norm)))
    else:
        first = first._replace(array=first.array / norm)
    with np.errstate(all="ignore"):
        return [first, *others], float(np.ldexp(norm, exponent))


def _norm(operands: Sequence[Operand], qubits: Sequence[int], name: str) -> float:
    if len(operands) == 1 and operands[0].array.size == 2:  # One qubit, for which setting BLAS would be slow.
        return math.hypot(*abs(operands[0].array).flat)
    with np.errstate(all="ignore"), one_blas_thread():
        if len(qubits) <= _MOST_DENSE_QUBITS or len(operands) == 1:
            return float(np.linalg.norm(dense_state(operands, qubits, name)))
        network = with_bra(operands)
        tree = TreeSearch().first(shape_of(network)[0])
        with needing(3 * BYTES_PER_ENTRY * max(tree.entries), f"Contracting {name}"):
            return float(abs(tree.contract([operand.array for operand in network]).item()) ** 0.5)


def _balanced(operands: Sequence[Operand]) -> tuple[list[Operand], int]:
    """The state over `2**exponent`, whose norm is near 1, and that exponent.

    Every tensor takes a share of the factor, so that no part of a contraction overflows either.
    """

    def exponent_of(array: Array) -> int:
        return math.frexp(np.abs(array).max())[1]

    def halved(array: Array, times: int) -> Array:
        return np.asarray(array * 2.0 ** -(times // 2) * 2.0 ** -(times - times // 2))

    exponents = [exponent_of(one.array) for one in operands]
    operands = [one._replace(array=halved(one.array, e)) for one, e in zip(operands, exponents, strict=True)]
    stripped = []

    def strip(array: Array) -> Array:
        stripped.append(exponent_of(array))
        return halved(array, stripped[-1])

    network = with_bra(operands)
    with one_blas_thread():
        TreeSearch().first(shape_of(network)[0]).contract([one.array for one in network], strip)
    shares = np.diff(np.linspace(0, sum(stripped) // 2, len(operands) + 1).round().astype(int)).tolist()
    operands = [one._replace(array=halved(one.array, e)) for one, e in zip(operands, shares, strict=True)]
    return operands, sum(exponents) + sum(shares)
