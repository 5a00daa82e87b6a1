"""Differentiating many small networks at once.

A shallow light cone is hundreds of products of tiny matrices, and NumPy takes longer to start one than
to finish it. A tape spells them out as products of numbers in one buffer, and does all those that are
equally far from the inputs in one call.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from safeexec.quimb._sweep.arrays import Array
from safeexec.quimb._sweep.networks import Stack

# Counted in a tape's multiplications: what a `matmul` costs to call, what it adds for each row of a
# stack, and the length of a tape.
_CALL_COST, _ROW_COST = 300, 40
_TAPE_LENGTH = 2**17


class _Recording(NamedTuple):
    reads: Array
    constants: Array
    # Each stage appends `(buffer[left] * buffer[right]).sum(axis=0)` to the buffer.
    stages: list[tuple[Array, Array]]
    size: int
    values: Array
    slopes: Array


class Tape:
    """Stands for its stacks. It is recorded where it is first used, since it is larger than they are."""

    def __init__(self, stacks: Sequence[Stack], entries: int) -> None:
        self._stacks, self._entries = stacks, entries
        self.ket_slots = np.concatenate([stack.ket_slots for stack in stacks])

    def differentiate(self, entries: Array) -> tuple[Array, Array]:
        tape = self._recording
        own = entries[tape.reads]
        buffer = np.empty(tape.size, complex)
        end = 2 * len(own) + len(tape.constants)
        np.concatenate([own, own.conj(), tape.constants], out=buffer[:end])
        for left, right in tape.stages:
            products = buffer.take(left, mode="clip")
            products *= buffer.take(right, mode="clip")
            start, end = end, end + left.shape[1]
            np.add.reduce(products, out=buffer[start:end])
        return buffer[tape.values], buffer[tape.slopes]

    @cached_property
    def _recording(self) -> _Recording:
        # Each number gets a name as it appears, and its place in the buffer once the stages are known.
        reads, names = np.unique(self.ket_slots), np.zeros(self._entries, int)
        names[reads] = np.arange(len(reads))
        depths = [0] * (2 * len(reads))
        constants, constant_names = [], []
        products: dict[tuple[int, int], list[tuple[Array, Array, Array]]] = defaultdict(list)

        def fresh(shape: tuple[int, ...], depth: int) -> Array:
            new = np.arange(len(depths), len(depths) + np.prod(shape))
            depths.extend([depth] * len(new))
            return new.reshape(shape)

        def load(constant: Array) -> Array:
            constants.append(constant)
            constant_names.append(fresh(constant.shape, 0))
            return constant_names[-1]

        def multiply(left: Array, right: Array) -> Array:
            depth, summed = 1 + max(depths[left.item(0)], depths[right.item(0)]), left.shape[-1]
            left, right = np.broadcast_arrays(left[..., None, :], right.mT[..., None, :, :])
            result = fresh(left.shape[:-1], depth)
            products[depth, summed].append((result, left.reshape(-1, summed), right.reshape(-1, summed)))
            return result

        outputs = [stack.there_and_back(names, names + len(reads), load, multiply) for stack in self._stacks]
        stages = [list(zip(*products[key], strict=True)) for key in sorted(products)]
        results = [result for stage in stages for result in stage[0]]
        place = np.argsort(np.concatenate([np.arange(2 * len(reads)), *constant_names, *results], axis=None))
        values, slopes = (place[np.concatenate(part)] for part in zip(*outputs, strict=True))
        return _Recording(
            reads,
            np.concatenate(constants, axis=None),
            [
                (place[np.vstack(left)].T.copy(), place[np.vstack(right)].T.copy())
                for _, left, right in stages
            ],
            len(place),
            values,
            slopes,
        )


def bundle(stacks: Sequence[Stack], entries: int) -> list[Stack | Tape]:
    """Put the stacks of small networks on tapes, and leave the others as they are."""
    large: list[Stack] = []
    tapes: list[list[Stack]] = []
    room = 0
    for stack in stacks:
        if stack.tree.multiplications * stack.rows > len(stack.steps) * (_CALL_COST + _ROW_COST * stack.rows):
            large.append(stack)
            continue
        if room <= 0:
            tapes.append([])
            room = _TAPE_LENGTH
        tapes[-1].append(stack)
        room -= stack.tree.multiplications * stack.rows
    return [*large, *(Tape(tape, entries) for tape in tapes)]
