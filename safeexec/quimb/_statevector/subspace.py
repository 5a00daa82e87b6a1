"""Linear algebra on integers as vectors of bits, with xor as the sum."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from safeexec.quimb._arrays import Array


@functools.lru_cache(1 << 14)
def set_bits(vector: int) -> tuple[int, ...]:
    return tuple(bit for bit in range(vector.bit_length()) if vector >> bit & 1)


class Subspace:
    """All sums of some vectors. `basis` holds those that were new when they were added."""

    __slots__ = ("_rows", "basis")

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        # By its length in bits: a vector of the space, and its coordinates.
        self._rows: dict[int, tuple[int, int]] = {}
        for vector in vectors:
            self.add(vector)

    def _reduce(self, vector: int) -> tuple[int, int]:
        coordinates = 0
        while row := self._rows.get(vector.bit_length()):
            vector ^= row[0]
            coordinates ^= row[1]
        return vector, coordinates

    def __contains__(self, vector: int) -> bool:
        return not self._reduce(vector)[0]

    def add(self, vector: int) -> bool:
        """Returns whether the space grew."""
        rest, coordinates = self._reduce(vector)
        if rest:
            self._rows[rest.bit_length()] = rest, coordinates | 1 << len(self.basis)
            self.basis.append(vector)
        return rest != 0

    def fill(self, vectors: Iterable[int], dimension: int) -> None:
        """Add vectors for as long as the space is smaller than `dimension`."""
        for vector in vectors:
            if len(self.basis) < dimension:
                self.add(vector)

    def growth(self, vectors: Iterable[int]) -> int:
        """How many dimensions adding these would add."""
        size = len(self.basis)
        for vector in vectors:
            self.add(vector)
        grown = len(self.basis) - size
        for _ in range(grown):
            self._rows.popitem()
            self.basis.pop()
        return grown

    def coordinates(self, vector: int) -> int:
        """A bit for each vector of `basis` in the sum that gives this one."""
        return self._reduce(vector)[1]

    def reduced_basis(self) -> list[int]:
        """A rising basis in which no vector has the highest bit of another."""
        reduced: list[int] = []
        for _, (vector, _) in sorted(self._rows.items()):
            for lower in reduced:
                if vector >> lower.bit_length() - 1 & 1:
                    vector ^= lower
            reduced.append(vector)
        return reduced


def parities(vectors: Array, masks: Array) -> Array:
    """The parity of each vector under each mask. Any leading axes are shared."""
    parities: Array = np.bitwise_count(vectors[..., :, None] & masks[..., None, :]) & 1
    return parities


def as_number(bits: Array) -> Array:
    """The last axis holds the bits, from the lowest."""
    number: Array = bits @ (1 << np.arange(bits.shape[-1]))
    return number


def padded(rows: Sequence[list[int]], length: int) -> Array:
    return np.array([row + [0] * (length - len(row)) for row in rows], np.int64)
