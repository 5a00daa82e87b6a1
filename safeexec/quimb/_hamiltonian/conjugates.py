"""Checking that a sum of terms is Hermitian: each term that is not must be cancelled by its conjugate.

The tolerance comes from those terms alone, so a huge Hermitian term cannot hide a small faulty one.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from safeexec._errors import InputError
from safeexec.quimb._arrays import Array
from safeexec.quimb._hamiltonian import chains, paulis
from safeexec.quimb._hamiltonian.forms import Summand
from safeexec.quimb._hamiltonian.paulis import DOUBLE, String, Strings
from safeexec.quimb._hamiltonian.terms import MatrixTerm

# A wide term's uncancelled part is expanded into at most this many strings, which other terms may cancel.
_MOST_LEFTOVER_STRINGS = 1 << 12


def rounding(epsilon: float, size: float, constant: float = 0.0) -> float:
    """The error to expect in a computed operator of this size, to which a constant was added."""
    return max(512 * DOUBLE, 16 * epsilon) * size + 4 * epsilon * constant


def matrix_rounding(matrix: Any, epsilon: float) -> float:
    mean = matrix.diagonal().mean()
    eye = scipy.sparse.eye_array if scipy.sparse.issparse(matrix) else np.eye
    size = float(abs(matrix - mean * eye(matrix.shape[0])).max())
    # However large the constant, the rest must be Hermitian to at least a third of its digits.
    return min(rounding(epsilon, size, float(abs(mean))), epsilon ** (1 / 3) * size)


def chain_rounding(arrays: Sequence[Array], epsilon: float) -> float:
    mean = chains.mean(arrays)
    size = chains.root_mean_square(chains.added(1, arrays, -mean, chains.identity(len(arrays))))
    return rounding(epsilon, size, abs(mean)) * math.sqrt(len(arrays))


def matrix_defect(matrix: Any) -> float:
    """The size of its anti-Hermitian part."""
    return float(abs(matrix - matrix.conj().T).max()) / 2


def chain_defect(arrays: Sequence[Array]) -> float:
    return chains.root_mean_square(chains.added(0.5, arrays, -0.5, chains.adjoint(arrays)))


def not_hermitian(summand: Summand) -> InputError:
    return InputError(
        f"The {summand.name} is not Hermitian, and no other term makes the sum Hermitian, so the energy is "
        "not real. Add its conjugate transpose, or remove its imaginary part if that is only rounding."
    )


class _Share(NamedTuple):
    """What one summand adds to a string, a matrix or a product, and its rounding error."""

    summand: Summand
    value: Any
    noise: float


class Conjugates:
    """Collects the terms that need a conjugate."""

    def __init__(self) -> None:
        self._strings: dict[String, list[_Share]] = defaultdict(list)
        self._matrices: dict[tuple[int, ...], list[_Share]] = defaultdict(list)
        self._products: dict[tuple[tuple[int, tuple[complex, ...]], ...], list[_Share]] = defaultdict(list)

    def add_strings(self, summand: Summand, strings: Strings, noise: float | None = None) -> None:
        """Without `noise`, each coefficient is good to its own rounding."""
        for string, value in strings.items():
            if value.imag:
                own = rounding(summand.epsilon, abs(value)) if noise is None else noise
                self._strings[string].append(_Share(summand, value, own))

    def add_matrix(self, summand: Summand, term: MatrixTerm, noise: float) -> None:
        term = term.on_rising_qubits()
        self._matrices[term.qubits].append(_Share(summand, term.matrix, noise))

    def add_product(self, summand: Summand, factors: Sequence[tuple[int, Array]], value: complex) -> None:
        """The factors' phases move into the coefficient, so that a conjugate has the conjugate weights."""
        key = []
        for qubit, weights in factors:
            phase = np.sign(weights[np.flatnonzero(weights)[0]])
            key.append((qubit, tuple((weights / phase).tolist())))
            value *= phase
        self._products[tuple(key)].append(_Share(summand, value, rounding(summand.epsilon, abs(value))))

    def require_all(self) -> None:
        self._cancel_matrices()
        self._cancel_products()
        sizes = {string: sum(abs(one.value) for one in shares) for string, shares in self._strings.items()}
        # Coefficients that were computed together, such as a molecule's integrals, all have about the error
        # of the largest. That excuses a small pair that nearly cancels, but never a term with no partner.
        shared_noise = 16 * DOUBLE * max((size for string, size in sizes.items() if string), default=0.0)
        for string, shares in self._strings.items():
            left = abs(math.fsum(one.value.imag for one in shares))
            if left > max(sum(one.noise for one in shares), min(shared_noise, sizes[string] / 1000)):
                raise not_hermitian(max(shares, key=lambda one: abs(one.value.imag)).summand)

    def _cancel_matrices(self) -> None:
        for qubits, shares in self._matrices.items():
            total: Any = sum(one.value for one in shares)
            if matrix_defect(total) > (noise := sum(one.noise for one in shares)):
                left = paulis.strings_of_matrix((total - total.conj().T) / 2, qubits, _MOST_LEFTOVER_STRINGS)
                if left is None:
                    raise not_hermitian(shares[0].summand)
                self.add_strings(shares[0].summand, left, noise / total.shape[0])

    def _cancel_products(self) -> None:
        for key, shares in self._products.items():
            conjugate = tuple((qubit, tuple(np.conj(weights).tolist())) for qubit, weights in key)
            partners = self._products.get(conjugate, [])
            left = sum(one.value for one in shares) - sum(one.value.conjugate() for one in partners)
            if abs(left) > sum(one.noise for one in shares + partners):
                factors = [(qubit, np.array(weights)) for qubit, weights in key]
                if math.prod(int(np.count_nonzero(one)) for _, one in factors) > _MOST_LEFTOVER_STRINGS:
                    raise not_hermitian(shares[0].summand)
                # Its partners, if it has any, add the other half.
                left /= 2 if partners else 1
                self.add_strings(shares[0].summand, paulis.strings_of_product(factors, left))
