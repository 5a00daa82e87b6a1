"""Gates and terms that are too wide for the kernels. NumPy applies them in place, to one slab at a time.

A slab is the part of a vector in which some qubits have fixed values. Qubit 0 is the index's highest bit.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array, is_monomial
from safeexec.quimb._hamiltonian.terms import ChainTerm, MatrixTerm

#: Temporary arrays may have this many entries in all, however small the state is. They fit in a cache.
SPARE_ENTRIES = 1 << 16
# The copies of a slab that a product with a matrix holds at once.
_COPIES = 4
_MOST_SHARES, _LEAST_SLABS_OF_A_SHARE = 16, 16
# BLAS is as quick with a smaller matrix as a sparse product is.
_LEAST_SPARSE_SIDE = 32


class _Slabs:
    """Views of a vector, each of which holds all values of `qubits` and has about `size` entries.

    The first `controls` of `qubits` have only the value 1.
    """

    def __init__(self, vector: Array, qubits: Sequence[int], size: int, controls: int = 0) -> None:
        width = len(vector).bit_length() - 1
        others = [qubit for qubit in range(width) if qubit not in qubits]
        self._fixed = min(max(width - controls - (size.bit_length() - 1), 0), len(others))
        order = [*qubits[:controls], *others[: self._fixed], *qubits[controls:], *others[self._fixed :]]
        self._tensor = vector.reshape((2,) * width).transpose(order)[(1,) * controls]
        self._rows = 2 ** (len(qubits) - controls)

    def __len__(self) -> int:
        return 1 << self._fixed

    def view(self, number: int) -> Array:
        view: Array = self._tensor[tuple(number >> bit & 1 for bit in reversed(range(self._fixed)))]
        return view

    def read(self, number: int) -> Array:
        """As a matrix whose rows run over the qubits."""
        return self.view(number).reshape(self._rows, -1)

    def write(self, number: int, matrix: Array) -> None:
        view = self.view(number)
        view[...] = matrix.reshape(view.shape)


def _summed(count: int, work: Callable[[int], Any]) -> Any:
    """The sum of `work` on each slab. Threads take fixed shares, so their number changes no digit."""
    shares = min(max(count // _LEAST_SLABS_OF_A_SHARE, 1), _MOST_SHARES)
    threads = _threads.available() if shares > 1 else 1
    return sum(_threads.in_shares(lambda numbers: sum(map(work, numbers)), count, shares, threads))


def is_applied_sparsely(matrix: Array) -> bool:
    return len(matrix) >= _LEAST_SPARSE_SIDE and is_monomial(matrix)


def prepared(matrix: Array) -> Any:
    """A fixed gate's matrix, in the form in which it is quickest to apply."""
    return scipy.sparse.csr_array(matrix) if is_applied_sparsely(matrix) else matrix


def _gate_slabs(matrix: Any, qubits: Sequence[int], vector: Array) -> _Slabs:
    """The qubits before those of the matrix are controls."""
    controls = len(qubits) - (matrix.shape[0].bit_length() - 1)
    return _Slabs(vector, qubits, SPARE_ENTRIES // _COPIES, controls)


def apply_gate(matrix: Any, qubits: Sequence[int], state: Array) -> None:
    slabs, matrix = _gate_slabs(matrix, qubits, state), matrix.astype(state.dtype, copy=False)

    def apply(number: int) -> int:
        slabs.write(number, matrix @ slabs.read(number))
        return 0

    _summed(len(slabs), apply)


def undo_gate(matrix: Any, qubits: Sequence[int], state: Array, costate: Array, *, is_fixed: bool) -> Array:
    """Apply its inverse to both vectors. Returns their overlap's derivative by a movable gate's entries."""
    kets, bras = (_gate_slabs(matrix, qubits, vector) for vector in (state, costate))
    inverse = matrix.conj().T.astype(state.dtype, copy=False)

    def undo(number: int) -> Any:
        ket, bra = inverse @ kets.read(number), bras.read(number)
        slopes = 0 if is_fixed else (bra.conj() @ ket.T).astype(complex, copy=False)
        kets.write(number, ket)
        bras.write(number, inverse @ bra)
        return slopes

    return np.asarray(_summed(len(kets), undo))


def undo_any_matrix(matrix: Any, qubits: Sequence[int], before: Array, costate: Array) -> Array:
    """As `undo_gate`, for the costate alone. `before` is the state that the matrix was applied to."""
    kets, bras = (_gate_slabs(matrix, qubits, vector) for vector in (before, costate))
    adjoint = matrix.conj().T

    def undo(number: int) -> Any:
        slopes = (bra := bras.read(number)).conj() @ kets.read(number).T
        bras.write(number, adjoint @ bra)
        return slopes

    return np.asarray(_summed(len(kets), undo))


def add_term(
    term: MatrixTerm | ChainTerm, qubits: Sequence[int], weight: float, state: Array, costate: Array
) -> float:
    """Add `weight` times the term times the state to the costate. Returns the term's expectation value."""
    spare, value = max(SPARE_ENTRIES, len(state) // 4), 0.0
    copies = _COPIES + (2 * term.bond if isinstance(term, ChainTerm) else 0)

    def add(product: Array, ket: Array, bra: Array) -> float:
        bra += weight * product.reshape(bra.shape)
        return float(np.vdot(ket, product).real)

    if copies << len(qubits) <= spare:
        kets, bras = (_Slabs(vector, qubits, SPARE_ENTRIES // copies) for vector in (state, costate))
        for number in range(len(kets)):
            ket = kets.read(number)
            value += add(term.apply(ket), ket, bras.view(number))
        return value
    # No slab can hold all of the term's qubits, so its rows are taken a few at a time.
    with _moved_last(qubits, [state, costate]):
        for ket, bra in zip(
            *(vector.reshape(-1, 2 ** len(qubits)) for vector in (state, costate)), strict=True
        ):
            products = (_chain_rows if isinstance(term, ChainTerm) else _matrix_rows)(
                term, ket, spare // copies
            )
            stop = 0
            for product in products:
                rows = slice(stop, stop := stop + len(product))
                value += add(product, ket[rows], bra[rows])
    return value


@contextlib.contextmanager
def _moved_last(qubits: Sequence[int], vectors: Sequence[Array]) -> Iterator[None]:
    """Within it, these qubits are the last ones of each vector, in this order."""
    width = len(vectors[0]).bit_length() - 1
    order, swaps = list(range(width)), []
    for place, qubit in enumerate(qubits, width - len(qubits)):
        if (found := order.index(qubit)) != place:
            order[place], order[found] = qubit, order[place]
            swaps.append((place, found))
    for pair, vector in itertools.product(swaps, vectors):
        _swap(pair, vector)
    yield
    for pair, vector in itertools.product(reversed(swaps), vectors):
        _swap(pair, vector)


def _swap(qubits: Sequence[int], vector: Array) -> None:
    slabs = _Slabs(vector, qubits, SPARE_ENTRIES // _COPIES)
    for number in range(len(slabs)):
        slabs.write(number, slabs.read(number)[[0, 2, 1, 3]])


def _matrix_rows(term: Any, ket: Array, size: int) -> Iterator[Array]:
    """The product with `ket`, in consecutive parts of at most `size` entries."""
    size = max(size, 1)
    if not term.is_sparse:
        height = max(size // len(ket), 1)
        for start in range(0, len(ket), height):
            yield term.matrix[start : start + height].astype(ket.dtype, copy=False) @ ket
        return
    matrix, start = term.matrix.tocsr(), 0
    while start < len(ket):
        # The rows' own entries are copied, so they count too.
        ends = matrix.indptr[start : start + size + 1]
        ends = ends[: max(np.searchsorted(ends - ends[0], size, "right"), 2)]
        held = slice(ends[0], ends[-1])
        parts = matrix.data[held].astype(ket.dtype, copy=False), matrix.indices[held], ends - ends[0]
        yield scipy.sparse.csr_array(parts, shape=(len(ends) - 1, len(ket))) @ ket
        start += len(ends) - 1


def _chain_rows(term: Any, ket: Array, size: int) -> Iterator[Array]:
    """As `_matrix_rows`. In each part the rows of the first sites are fixed, and the others are applied."""
    fixed = min(len(term.arrays) - (max(size, 1).bit_length() - 1), len(term.arrays) - 1)
    rest = ChainTerm(term.qubits[fixed:], term.arrays[fixed:])
    for rows in itertools.product(range(2), repeat=fixed):
        # By the columns of the first sites, and the bond after them.
        head = np.ones((1, 1))
        for array, row in zip(term.arrays, rows, strict=False):
            head = np.tensordot(head, array[:, :, row].mT, 1).reshape(-1, array.shape[1])
        yield rest.apply(head.T.astype(ket.dtype) @ ket.reshape(len(head), -1)).ravel()
