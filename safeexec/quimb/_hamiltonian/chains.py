"""Arithmetic on open matrix product operators, as lists of (left, right, row, column) arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from safeexec.quimb._arrays import Array


def adjoint(arrays: Sequence[Array]) -> list[Array]:
    return [array.conj().mT for array in arrays]


def identity(sites: int) -> list[Array]:
    return [np.eye(2).reshape(1, 1, 2, 2)] * sites


def added(a: complex, first: Sequence[Array], b: complex, second: Sequence[Array]) -> list[Array]:
    """`a * first + b * second`."""
    arrays: list[Array] = []
    for one, other in zip(first, second, strict=True):
        left, right = one.shape[:2]
        both = np.zeros((left + len(other), right + other.shape[1], 2, 2), complex)
        both[:left, :right], both[left:, right:] = one, other
        arrays.append(both)
    arrays[0] = a * arrays[0][:1] + b * arrays[0][1:]
    arrays[-1] = arrays[-1].sum(axis=1, keepdims=True)
    return arrays


def mean(arrays: Sequence[Array]) -> complex:
    """Its mean over all states."""
    row = np.ones(1, complex)
    for array in arrays:
        row = row @ np.einsum("lrii->lr", array) / 2
    return complex(row.item())


def root_mean_square(arrays: Sequence[Array]) -> float:
    """By QR decompositions. Squaring a difference of two operators would lose half of its digits."""
    factor: Any = np.ones((1, 1))
    for array in arrays:
        joined = np.tensordot(factor, array / 2**0.5, 1).transpose(0, 2, 3, 1)
        factor = np.linalg.qr(joined.reshape(-1, array.shape[1]), mode="r")
    return float(abs(factor.item()))
