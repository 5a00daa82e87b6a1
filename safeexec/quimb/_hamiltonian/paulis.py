"""Pauli strings, and finding them in matrices and matrix product operators.

A letter is one bit, so the letters that an operator holds on a qubit make a mask: its *axes* there. Two
operators commute if, on every qubit that they share, their axes together are a single letter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from safeexec.quimb._arrays import Array

X, Y, Z = 1, 2, 4
ALL_AXES = X | Y | Z
LETTERS = (0, X, Y, Z)
MATRICES = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
MATRIX_OF = dict(zip(LETTERS, MATRICES, strict=True))

#: A (qubit, letter) pair for each qubit on which it is not the identity, by rising qubit.
String = tuple[tuple[int, int], ...]
Strings = dict[String, complex]

#: The rounding unit of 64-bit numbers.
DOUBLE = 2.0**-52
_ROUNDING = 4 * DOUBLE


def axes_of(matrices: Array, rounding: float = _ROUNDING) -> tuple[int, ...]:
    """For each qubit, the letters that any of a stack of matrices holds there.

    A part below `rounding` times the largest entry does not count.
    """
    noise = rounding * np.abs(matrices).max()
    side, found = matrices.shape[-1], []
    for qubit in range(side.bit_length() - 1):
        split = (2**qubit, 2, side >> qubit + 1)
        (a, b), (c, d) = np.moveaxis(matrices.reshape(-1, *split, *split), (2, 5), (0, 1))
        parts = {X: b + c, Y: b - c, Z: a - d}
        found.append(sum(letter for letter, part in parts.items() if np.abs(part).max() > noise))
    return tuple(found)


def strings_of_product(factors: Sequence[tuple[int, Array]], coefficient: complex) -> Strings:
    """The expansion of one-qubit matrices on rising qubits, given by their `pauli_weights`."""
    strings: Strings = {(): coefficient}
    for qubit, weights in factors:
        strings = {
            (*string, (qubit, letter)) if letter else string: value * weight
            for letter, weight in zip(LETTERS, weights.tolist(), strict=True)
            if weight
            for string, value in strings.items()
        }
    return strings


def pauli_weights(matrices: Array) -> Array:
    """The last two axes, of one-qubit matrices, turned into one that runs over I, X, Y and Z."""
    weights: Array = np.einsum("...ij,pji->...p", matrices, MATRICES / 2)
    return weights


def strings_of_matrix(matrix: Any, qubits: Sequence[int], most: int) -> Strings | None:
    """The strings of a dense or sparse matrix, or None if there are more than `most`."""
    count, side = len(qubits), matrix.shape[0]
    if scipy.sparse.issparse(matrix):
        listed = matrix.tocoo()
        rows, columns, values = listed.row, listed.col, listed.data
    else:
        rows, columns = matrix.nonzero()
        values = matrix[rows, columns]
    flipped = rows ^ columns
    flips = np.unique(flipped).tolist()
    if len(flips) > most:
        return None
    bits = sorted((qubit, count - 1 - at) for at, qubit in enumerate(qubits))
    strings: Strings = {}
    for flip in flips:
        # The entries that flip these bits are a diagonal times X's, and its Hadamard transform gives the Z's.
        diagonal, chosen = np.zeros(side, complex), flipped == flip
        diagonal[columns[chosen]] = values[chosen] / side
        # A constant is taken out first, so that a large one does not drown the strings beside it.
        mean = diagonal.mean() if flip == 0 else 0
        diagonal -= mean
        for bit in range(count):
            low, high = diagonal.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
            low[:], high[:] = low + high, low - high
        sizes = np.abs(diagonal)
        noise = _ROUNDING * max(sizes.max(), abs(mean) * side / 8)
        diagonal[0] += mean * side
        signs = np.flatnonzero(np.abs(diagonal) > noise)
        if len(strings) + len(signs) > most:
            return None
        for sign, value in zip(signs.tolist(), diagonal[signs].tolist(), strict=True):
            letters = (
                (qubit, (0, X, Z, Y)[(flip >> bit & 1) + 2 * (sign >> bit & 1)]) for qubit, bit in bits
            )
            strings[tuple(pair for pair in letters if pair[1])] = value * (-1j) ** (
                (flip & sign).bit_count() % 4
            )
    return strings


def strings_of_chain(arrays: Sequence[Array], qubits: Sequence[int], most: int) -> Strings | None:
    """The strings of a chain of (left, right, row, column) arrays, or None if there are more than `most`.

    A string is dropped only where it cancels to rounding. A small weight is no reason: a projector on many
    qubits consists of nothing else.
    """
    weights = [pauli_weights(array).transpose(0, 2, 1) for array in arrays]
    leads_on: Any = np.ones(1, bool)
    for at in reversed(range(len(weights))):
        weights[at] = weights[at] * leads_on
        leads_on = weights[at].any(axis=(1, 2))

    prefixes, choices = np.ones((1, 1), complex), []
    for site in weights:
        left, _, right = site.shape
        if len(prefixes) * right > 1 << 22:
            return None
        flat = site.reshape(left, -1)
        longer, bound = prefixes @ flat, np.abs(prefixes) @ np.abs(flat)
        longer = np.where(np.abs(longer) > _ROUNDING * bound, longer, 0).reshape(-1, right)
        choices.append(np.flatnonzero(longer.any(axis=1)))
        if len(choices[-1]) > most:
            return None
        prefixes = longer[choices[-1]]

    letters: list[list[tuple[int, int]]] = [[] for _ in prefixes]
    ancestors = np.arange(len(prefixes))
    for qubit, chosen in zip(reversed(qubits), reversed(choices), strict=True):
        ancestors, kinds = np.divmod(chosen[ancestors], 4)
        for number in np.flatnonzero(kinds).tolist():
            letters[number].append((qubit, LETTERS[kinds[number]]))
    return dict(zip((tuple(sorted(own)) for own in letters), prefixes[:, 0].tolist(), strict=True))
