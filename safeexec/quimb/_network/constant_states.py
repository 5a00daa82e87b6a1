"""Constant states given as networks, whose open indices are the numbers of their qubits."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import cotengra
import numpy as np
from autoray import do

from safeexec.quimb._arrays import Array, Operand, as_complex
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._memory_limit import BYTES_PER_ENTRY, needing
from safeexec.quimb._network.paths import TreeSearch, shape_of

_MOST_DENSE_QUBITS = 16


def operand_of(indices: Iterable[Hashable], array: Array, gate: int = -1) -> Operand:
    """A tensor without its indices of size 1."""
    kept = (index for index, size in zip(indices, array.shape, strict=True) if size > 1)
    return Operand((), array.squeeze(), gate).renamed(kept)


def scale_operands(network: Any) -> list[Operand]:
    """The factor that quimb keeps beside a network's tensors, if there is one."""
    return [Operand((), as_complex(10.0**network.exponent))] if network.exponent else []


class DenseState:
    """The contraction of a network into a vector over `qubits`, and what it costs."""

    def __init__(self, operands: Sequence[Operand], qubits: Sequence[int]) -> None:
        shape, names = shape_of(operands)
        self._indices = shape.inputs, tuple(map(names.index, qubits))
        network, count = (*self._indices, dict(enumerate(shape.sizes))), len(operands)
        in_order = [(count + leaf - 2 if leaf > 1 else 0, leaf) for leaf in range(1, count)]
        trees = [cotengra.ContractionTree.from_path(*network, ssa_path=in_order)]
        if count > 2 and trees[0].total_flops() > 10_000 * count:
            trees.append(cotengra.array_contract_tree(*network, optimize="greedy"))
        self._tree = min(trees, key=lambda tree: tree.total_flops())
        self.multiplications = self._tree.total_flops()
        self.peak_bytes = BYTES_PER_ENTRY * self._tree.peak_size()
        self.total_bytes = BYTES_PER_ENTRY * self._tree.total_write()

    def contract(self, arrays: Sequence[Any]) -> Any:
        """From arrays of any back end."""
        path = self._tree.get_path()
        return do(
            "reshape",
            cotengra.array_contract(arrays, *self._indices, optimize=path, cache_expression=False),
            (-1,),
        )


def dense_state(operands: Sequence[Operand], qubits: Sequence[int], name: str) -> Array:
    if len(operands) == 1 and len(operands[0].indices) == len(qubits):
        return operands[0].array.transpose([operands[0].indices.index(qubit) for qubit in qubits]).ravel()
    state = DenseState(operands, qubits)
    with needing(state.peak_bytes, f"Contracting {name}"), one_blas_thread():
        return np.asarray(state.contract([operand.array for operand in operands]))


def norm_of(operands: Sequence[Operand], qubits: Sequence[int], name: str) -> float:
    if len(operands) == 1 and operands[0].array.size == 2:  # One qubit, for which setting BLAS would be slow.
        return math.hypot(*abs(operands[0].array).flat)
    with np.errstate(all="ignore"), one_blas_thread():
        if len(qubits) <= _MOST_DENSE_QUBITS or len(operands) == 1:
            return float(np.linalg.norm(dense_state(operands, qubits, name)))
        bra = [one.mirrored(i if isinstance(i, int) else ("bra", i) for i in one.indices) for one in operands]
        network = [*operands, *reversed(bra)]
        tree = TreeSearch().first(shape_of(network)[0])
        size = 3 * BYTES_PER_ENTRY * max(tree.entries)
        with needing(size, f"Contracting {name}"):
            return float(abs(tree.contract([operand.array for operand in network]).item()) ** 0.5)
