"""quimb's parametrised gates, each as a product of rotations and fixed unitaries.

That form shows a gate to be unitary at all real angles, and gives its exact slopes and what it commutes with.
A gate without a row here still works, as a function of the user's does.
"""

from typing import NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._hamiltonian.paulis import MATRICES


class Rotation(NamedTuple):
    """exp(-i * rate * angles[angle] * generator), for a generator whose eigenvalues are among -1, 0 and 1."""

    angle: int
    generator: Array
    rate: float = 0.5

    def waves(self) -> list[tuple[float, Array]]:
        """Frequencies and matrices, whose sum of exp(i * frequency * angle) * matrix is the rotation."""
        once, twice = self.generator, self.generator @ self.generator
        rest = np.eye(len(once)) - twice
        return [(0, rest), (-self.rate, (twice + once) / 2), (self.rate, (twice - once) / 2)]


#: The factors as they are written, so that the last acts first.
Product = list[Rotation | Array]

_I, _X, _Y, _Z = MATRICES
_ONE, _BOTH_ONE = np.diag([0, 1]), np.diag([0, 0, 0, 1])
_CNOT, _NOTC = np.eye(4)[[0, 1, 3, 2]], np.eye(4)[[0, 3, 2, 1]]


def _between(first: int, second: int, block: Array) -> Array:
    """A generator on two qubits that mixes two of their four basis states."""
    matrix = np.zeros((4, 4), complex)
    matrix[np.ix_((first, second), (first, second))] = block
    return matrix


_HOP_I, _HOP_X, _HOP_Y, _HOP_Z = (_between(0b01, 0b10, pauli) for pauli in MATRICES)
_PAIR_X, _PAIR_Z = _between(0b00, 0b11, _X), _between(0b00, 0b11, _Z)


def controlled_product(product: Product, controls: int = 1) -> Product:
    """The gate after as many control qubits."""
    on = np.diag(np.arange(2**controls) == 2**controls - 1).astype(float)
    return [
        one._replace(generator=np.kron(on, one.generator))
        if isinstance(one, Rotation)
        else np.kron(on, one) + np.kron(np.eye(len(on)) - on, np.eye(len(one)))
        for one in product
    ]


def _phase(angle: int) -> Rotation:
    return Rotation(angle, _ONE, -1)


def _u3(first: int = 0) -> list[Rotation]:
    return [_phase(first + 1), Rotation(first, _Y), _phase(first + 2)]


def _side_by_side(upper: list[Rotation], lower: list[Rotation]) -> Product:
    return [
        *(one._replace(generator=np.kron(one.generator, _I)) for one in upper),
        *(one._replace(generator=np.kron(_I, one.generator)) for one in lower),
    ]


_ONE_QUBIT: dict[str, Product] = {
    "RX": [Rotation(0, _X)],
    "RY": [Rotation(0, _Y)],
    "RZ": [Rotation(0, _Z)],
    "U1": [_phase(0)],
    "U2": [_phase(0), (_I - 1j * _Y) / 2**0.5, _phase(1)],
    "U3": [*_u3()],
}

GATES: dict[str, Product] = {
    **_ONE_QUBIT,
    **{f"C{label}": controlled_product(product) for label, product in _ONE_QUBIT.items()},
    "RXX": [Rotation(0, np.kron(_X, _X))],
    "RYY": [Rotation(0, np.kron(_Y, _Y))],
    "RZZ": [Rotation(0, np.kron(_Z, _Z))],
    "GIVENS": [Rotation(0, _HOP_Y, 1)],
    "GIVENS2": [Rotation(1, -_HOP_Z), Rotation(0, _HOP_Y, 1), Rotation(1, _HOP_Z)],
    "XXPLUSYY": [Rotation(1, -_HOP_Z), Rotation(0, _HOP_X), Rotation(1, _HOP_Z)],
    "XXMINUSYY": [Rotation(1, _PAIR_Z), Rotation(0, _PAIR_X), Rotation(1, -_PAIR_Z)],
    "FSIM": [Rotation(0, _HOP_X, 1), Rotation(1, _BOTH_ONE, 1)],
    "FSIMG": [
        *(Rotation(1, _HOP_Z), Rotation(2, -_HOP_Z)),
        Rotation(0, _HOP_X, 1),
        *(Rotation(1, _HOP_Z), Rotation(2, _HOP_Z)),
        *(Rotation(3, _HOP_I, 1), Rotation(3, _BOTH_ONE, 2), Rotation(4, _BOTH_ONE, 1)),
    ],
    "SU4": [
        *_side_by_side(_u3(6), _u3(9)),
        _NOTC,
        *_side_by_side([], [Rotation(14, _Y)]),
        _CNOT,
        *_side_by_side([Rotation(12, _Z)], [Rotation(13, _Y)]),
        _NOTC,
        *_side_by_side(_u3(0), _u3(3)),
    ],
}
