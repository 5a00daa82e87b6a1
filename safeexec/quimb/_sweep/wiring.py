"""A circuit's state as blocks of tensors, and the light cones that run through them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from safeexec.quimb._sweep.arrays import Array, Leaf, is_isometry

_LARGEST_CHECKED = 2**16


class Wiring:
    """Blocks in the order of time, each a gate or a tensor of the initial state.

    A block outside a light cone cancels against its conjugate only if it is an isometry. That is
    tested, not assumed, because quimb may have split a gate or merged it into another tensor.
    `samples[b]` holds block `b`'s arrays, those of a movable gate at arbitrary angles.
    """

    def __init__(
        self, blocks: Sequence[Sequence[Leaf]], samples: Sequence[Sequence[Array]], outputs: Sequence[object]
    ) -> None:
        self._blocks, self.outputs = blocks, outputs
        self._holders: dict[object, list[int]] = defaultdict(list)
        for number, block in enumerate(blocks):
            for leaf in block:
                for index in leaf.indices:
                    self._holders[index].append(number)
        self._open = set(outputs)
        self._lasting = self._past(b for b in range(len(blocks)) if not self._cancels(b, samples[b]))

    def ket(self) -> list[Leaf]:
        return [leaf for block in self._blocks for leaf in block]

    def sandwich(self, qubits: Sequence[int], operator: Array) -> list[Leaf]:
        """The network of an operator's expectation value, cut down to its light cone."""
        measured = [self.outputs[qubit] for qubit in qubits]
        cone = self._past(b for index in measured for b in self._holders[index]) | self._lasting

        def in_bra(index: object) -> object:
            traced = index not in measured if index in self._open else self._holders[index][-1] not in cone
            return index if traced else ("bra", index)

        ket = [leaf for number in sorted(cone) for leaf in self._blocks[number]]
        bra = [leaf.mirrored(tuple(map(in_bra, leaf.indices))) for leaf in reversed(ket)]
        shape = (2,) * 2 * len(qubits)
        return [*ket, Leaf((*map(in_bra, measured), *measured), shape, operator.reshape(shape)), *bra]

    def _past(self, starts: Iterable[int]) -> set[int]:
        pending = list(starts)
        found = set(pending)
        for number in pending:
            for leaf in self._blocks[number]:
                for index in leaf.indices:
                    earlier = {b for b in self._holders[index] if b < number} - found
                    found |= earlier
                    pending += earlier
        return found

    def _cancels(self, number: int, arrays: Sequence[Array]) -> bool:
        block = self._blocks[number]
        sizes = {index: size for leaf in block for index, size in zip(leaf.indices, leaf.shape, strict=True)}
        inputs: list[object] = []
        outputs: list[object] = []
        for index in sizes:
            holders = self._holders[index]
            if holders[0] == holders[-1] and index not in self._open:
                continue
            if len(holders) + (index in self._open) > 2:
                return False
            (inputs if holders[0] < number else outputs).append(index)
        if math.prod(sizes[index] for index in inputs + outputs) > _LARGEST_CHECKED or len(sizes) > 50:
            return False
        labels = {index: label for label, index in enumerate(sizes)}
        operands: list[Any] = [
            operand
            for leaf, array in zip(block, arrays, strict=True)
            for operand in (array.reshape(leaf.shape), [labels[index] for index in leaf.indices])
        ]
        matrix = np.einsum(*operands, [labels[index] for index in outputs + inputs])
        return is_isometry(matrix.reshape(-1, math.prod(sizes[index] for index in inputs)))
