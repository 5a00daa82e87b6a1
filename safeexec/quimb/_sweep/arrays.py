"""The array types and size limits that the package shares."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Single-precision gates and operators are good to about 1e-7.
TOLERANCE = 2e-6


class Leaf(NamedTuple):
    """A tensor of a network: the constant `data`, or else the movable gate numbered `gate`."""

    indices: tuple[object, ...]
    shape: tuple[int, ...]
    data: Array | None = None
    gate: int = -1
    conjugated: bool = False

    def mirrored(self, indices: tuple[object, ...]) -> "Leaf":
        """The complex conjugate, on other indices."""
        data = None if self.data is None else self.data.conj()
        return Leaf(indices, self.shape, data, self.gate, not self.conjugated)


def as_complex(value: Any) -> Array:
    """A dense double-precision copy of a NumPy, JAX or sparse array."""
    return np.array(value.toarray() if hasattr(value, "toarray") else value, dtype=complex)


def is_isometry(matrix: Array) -> bool:
    return bool(np.abs(matrix.conj().T @ matrix - np.eye(matrix.shape[1])).max() <= TOLERANCE)
