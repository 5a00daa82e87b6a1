"""The array types and tolerances that the package shares."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Single-precision gates and operators are good to about 1e-7.
TOLERANCE = 2e-6
#: What rounding leaves in a matrix with entries of about 1 that quimb has split, and that is joined again.
ROUNDING, SINGLE_ROUNDING = 32 * 2.0**-52, 8 * 2.0**-23


class Operand(NamedTuple):
    """A tensor of a network.

    `array` holds a constant's values. For the movable gate numbered `gate`, it holds instead the position of
    each value in the vector of all movable gates' entries, so that both kinds are cut and turned alike.
    """

    indices: tuple[Hashable, ...]
    array: Array
    gate: int = -1
    conjugated: bool = False

    def renamed(self, indices: Iterable[Hashable]) -> "Operand":
        """The tensor on other indices. Where one repeats, it is cut down to that diagonal."""
        indices = tuple(indices)
        distinct = tuple(dict.fromkeys(indices))
        if len(distinct) == len(indices):
            return self._replace(indices=indices)
        diagonal = np.einsum(self.array, list(map(distinct.index, indices)), list(range(len(distinct))))
        return self._replace(indices=distinct, array=diagonal)

    def mirrored(self, indices: Iterable[Hashable]) -> "Operand":
        """The complex conjugate, on other indices."""
        if self.gate < 0:
            return self._replace(array=self.array.conj()).renamed(indices)
        return self._replace(conjugated=not self.conjugated).renamed(indices)

    def fixed_at(self, values: Mapping[Any, int]) -> "Operand":
        """The slice in which these indices have these values."""
        array = self.array[(*(values.get(index, slice(None)) for index in self.indices), ...)]
        return self._replace(
            indices=tuple(index for index in self.indices if index not in values), array=array
        )

    def values(self, entries: Any) -> Any:
        if self.gate < 0:
            return self.array
        return entries[self.array].conj() if self.conjugated else entries[self.array]


def as_complex(value: Any, *, copy: bool = True) -> Array:
    """A NumPy, JAX or sparse array as a dense one of complex128. Without `copy` it may share its memory."""
    return np.array(value.toarray() if hasattr(value, "toarray") else value, complex, copy=copy or None)


def as_reals(params: Any) -> Array:
    """Parameters as a new vector of doubles, in which a complex number takes two entries."""
    return np.array(params, complex if np.iscomplexobj(params) else float).ravel().view(float)


def from_reals(reals: Any, like: Any) -> Any:
    """The inverse of `as_reals`, for a vector of any back end."""
    return (reals[::2] + 1j * reals[1::2] if np.iscomplexobj(like) else reals).reshape(np.shape(like))


def own_copy(array: Any) -> Any:
    """A copy of what the user could still change in place."""
    return array.copy() if isinstance(array, np.ndarray) else array


def are_single(arrays: Iterable[Any]) -> bool:
    """Whether parameters ask for 32 bits. Integers go with the others, and by themselves have 64."""
    names = {str(getattr(array, "dtype", "float64")).rpartition(".")[2] for array in arrays}
    return not names.isdisjoint(("float32", "complex64")) and names.isdisjoint(("float64", "complex128"))


def is_monomial(matrix: Array) -> bool:
    """Whether each row and column has one entry that is not zero, as in a diagonal or a permutation."""
    return bool(np.count_nonzero(matrix) == len(matrix) and matrix.any(0).all() and matrix.any(1).all())


def isometry_defect(matrix: Array) -> float:
    """How far a matrix, or the worst in a stack of them, is from an isometry."""
    return float(np.abs(matrix.conj().mT @ matrix - np.eye(matrix.shape[-1])).max())


def is_isometry(matrix: Array) -> bool:
    return isometry_defect(matrix) <= TOLERANCE
