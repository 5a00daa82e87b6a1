"""The kinds of term that a loss is made of. Each is measured at the end of one light cone."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import scipy.sparse
from autoray import do, infer_backend

from safeexec.quimb._arrays import Array, Operand, as_complex
from safeexec.quimb._hamiltonian import chains
from safeexec.quimb._hamiltonian.paulis import (
    ALL_AXES,
    MATRIX_OF,
    String,
    X,
    Y,
    Z,
    axes_of,
    pauli_weights,
    strings_of_matrix,
)

#: The most qubits on which several strings are added up into one matrix.
MOST_SUMMED_QUBITS = 4
_MOST_STRINGS_OF_MATRIX = 4**6

Indices = Sequence[Hashable]


@dataclass(eq=False)
class PauliTerm:
    """Strings with real coefficients: any number on a few qubits, or else a single long one."""

    qubits: tuple[int, ...]
    strings: dict[String, float]

    @property
    def axes(self) -> tuple[int, ...]:
        axes: dict[int, int] = defaultdict(int)
        for string in self.strings:
            for qubit, letter in string:
                axes[qubit] |= letter
        return tuple(axes[qubit] for qubit in self.qubits)

    @property
    def passes(self) -> float:
        """The multiplications that applying it takes for each amplitude."""
        return len(self.strings)

    def operands(self, rows: Indices, columns: Indices) -> list[Operand]:
        if len(self.qubits) > MOST_SUMMED_QUBITS:
            ((string, value),) = self.strings.items()
            factors = [MATRIX_OF[letter] * (1 if at else value) for at, (_, letter) in enumerate(string)]
            return [Operand((), one).renamed(pair) for one, *pair in zip(factors, rows, columns, strict=True)]
        matrix: Any = 0
        for string, value in self.strings.items():
            factors = [MATRIX_OF[dict(string).get(qubit, 0)] for qubit in self.qubits]
            matrix = matrix + value * functools.reduce(np.kron, factors)
        return MatrixTerm(self.qubits, matrix).operands(rows, columns)


@dataclass(eq=False)
class MatrixTerm:
    """A dense or sparse matrix that has too many strings to list."""

    qubits: tuple[int, ...]
    matrix: Any

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.matrix))

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        if not self.is_sparse:
            return axes_of(self.matrix, 0)
        listed = self.matrix.tocoo()
        flips = int(np.bitwise_or.reduce(listed.row ^ listed.col))
        return tuple(ALL_AXES if flips >> bit & 1 else Z for bit in reversed(range(len(self.qubits))))

    @property
    def passes(self) -> float:
        side = self.matrix.shape[0]
        return 8 + float(4 * self.matrix.nnz / side if self.is_sparse else side)

    @property
    def mean(self) -> float:
        return float(self.matrix.diagonal().mean().real)

    @property
    def bound(self) -> float:
        return float(abs(self.matrix).sum(axis=0).max())

    def hermitian_part(self) -> "MatrixTerm":
        return MatrixTerm(self.qubits, (self.matrix + self.matrix.conj().T) / 2)

    def on_rising_qubits(self) -> "MatrixTerm":
        """The same operator with its qubits sorted."""
        order = np.argsort(self.qubits)
        rows = np.arange(self.matrix.shape[0]).reshape((2,) * len(order)).transpose(order).ravel()
        return MatrixTerm(tuple(sorted(self.qubits)), self.matrix[rows][:, rows])

    def operands(self, rows: Indices, columns: Indices) -> list[Operand]:
        tensor = as_complex(self.matrix).reshape((2,) * 2 * len(rows))
        return [Operand((), tensor).renamed((*rows, *columns))]

    def apply(self, columns: Any) -> Any:
        """Its product with a matrix of any back end, whose rows run over its qubits."""
        if isinstance(columns, np.ndarray):
            return self.matrix @ columns
        if not self.is_sparse:
            return constant_like(self.matrix, columns) @ columns
        # Rows padded to one length, so that every back end can gather them.
        matrix = scipy.sparse.csr_array(self.matrix)
        at = matrix.indptr[:-1, None] + np.arange(np.diff(matrix.indptr).max())
        inside = at < matrix.indptr[1:, None]
        weights = constant_like(matrix.data[at * inside] * inside, columns)
        return do("sum", weights[:, :, None] * columns[matrix.indices[at * inside]], 1)


@dataclass(eq=False)
class ChainTerm:
    """A matrix product operator that has too many strings to list: (left, right, row, column) arrays."""

    qubits: tuple[int, ...]
    arrays: list[Array]

    @functools.cached_property
    def axes(self) -> tuple[int, ...]:
        held: Any = (pauli_weights(array).any(axis=(0, 1)) for array in self.arrays)
        return tuple(int(X * x + Y * y + Z * z) for _, x, y, z in held)

    @property
    def bond(self) -> int:
        return max(len(array) for array in self.arrays)

    @property
    def passes(self) -> float:
        return sum(array.size / 2 + 8 * len(array) for array in self.arrays)

    @property
    def mean(self) -> float:
        return chains.mean(self.arrays).real

    @property
    def bound(self) -> float:
        """Its root mean square over all states: a bound from its entries can be too large to be of use."""
        return chains.root_mean_square(self.arrays)

    def hermitian_part(self) -> "ChainTerm":
        return ChainTerm(self.qubits, chains.added(0.5, self.arrays, 0.5, chains.adjoint(self.arrays)))

    def operands(self, rows: Indices, columns: Indices) -> list[Operand]:
        operands = []
        for at, (array, *pair) in enumerate(zip(self.arrays, rows, columns, strict=True)):
            bonds = [("term", at + side) for side in (0, 1) if array.shape[side] > 1]
            operands.append(Operand((), array.squeeze()).renamed((*bonds, *pair)))
        return operands

    def apply(self, columns: Any) -> Any:
        """As `MatrixTerm.apply`. If the first array has a left bond, the rows of `columns` run over that."""
        state = columns
        for at, array in enumerate(self.arrays):
            left, right = array.shape[:2]
            matrix = constant_like(array.transpose(2, 1, 0, 3).reshape(2 * right, 2 * left), columns)
            state = matrix @ do("reshape", state, (2**at, 2 * left, -1))
        return do("reshape", state, (2 ** len(self.arrays), -1))


@dataclass(eq=False)
class Overlap:
    """The overlap with a normalised state, whose tensors have the qubits' numbers as their open indices."""

    qubits: tuple[int, ...]
    state: list[Operand]
    passes = 1.0

    @property
    def axes(self) -> tuple[int, ...]:
        return (ALL_AXES,) * len(self.qubits)


Term = PauliTerm | MatrixTerm | ChainTerm | Overlap


def strings_in(terms: Sequence[Term]) -> dict[String, float] | None:
    """Their sum as Pauli strings, unless one of them has too many to list."""
    total: dict[String, float] = defaultdict(float)
    for term in terms:
        strings: Any = term.strings if isinstance(term, PauliTerm) else None
        if isinstance(term, MatrixTerm):
            strings = strings_of_matrix(term.matrix, term.qubits, _MOST_STRINGS_OF_MATRIX)
        if strings is None:
            return None
        for string, value in strings.items():
            total[string] += value.real
    return total


def is_overlap(terms: Sequence[Term]) -> bool:
    """Whether an observable is a projector. Its one term gives the amplitude, which is then squared."""
    return any(isinstance(term, Overlap) for term in terms)


def constant_like(array: Array, like: Any) -> Any:
    """`array` in the back end and dtype of `like`, and on its device."""
    return do("asarray", np.ascontiguousarray(array), dtype=like.dtype, like=like)


def is_traced(array: Any) -> bool:
    """Whether JAX or another back end follows this array, so that its values cannot be read."""
    if isinstance(array, np.ndarray | np.generic | float | complex | int):
        return False
    is_followed = getattr(array, "requires_grad", False) or infer_backend(array) in ("autograd", "tensorflow")
    return isinstance(array, jax.core.Tracer) or bool(is_followed)
