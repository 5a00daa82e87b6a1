"""Checking local terms, and adding up those that one network can serve."""

import numbers
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import quimb.tensor as qtn

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._sweep.arrays import TOLERANCE, Array, as_complex

Terms = dict[tuple[int, ...], Array]


def read_terms(terms: Any, sites: Sequence[Hashable]) -> Terms:
    """Hermitian matrices by qubit numbers. A term on some of another's qubits is added to that one."""
    is_local_ham = isinstance(terms, qtn.LocalHamGen)
    given = terms.terms if is_local_ham else terms
    if not isinstance(given, Mapping):
        raise InputTypeError(
            f"terms must be a {{where: operator}} dict or a quimb LocalHam, not {type(terms).__name__}. "
            "To fit a state, pass it as target=."
        )
    if not given:
        raise InputError("terms is empty: give at least one operator.")

    qubit_at = {site: qubit for qubit, site in enumerate(sites)}
    wheres = [key if isinstance(key, tuple) and key not in qubit_at else (key,) for key in given]
    named = {site for where in wheres for site in where}
    labelled = all(
        isinstance(s, tuple) or (is_local_ham and not isinstance(s, numbers.Number)) for s in named
    )
    if labelled and named.isdisjoint(qubit_at):
        qubit_at = _number_labels(named, len(sites))

    checked = []
    for (key, operator), where in zip(given.items(), wheres, strict=True):
        if not where or len(set(where)) < len(where):
            raise InputError(f"The term at {key!r} must name one or more qubits, each once.")
        if any(site not in qubit_at for site in where):
            raise InputError(
                f"The term at {key!r} lies outside the circuit, whose qubits are {sites[0]} to {sites[-1]}."
            )
        checked.append((tuple(qubit_at[site] for site in where), _hermitian(key, operator, len(where))))
    return _merge(checked)


def _number_labels(labels: set[Any], qubits: int) -> dict[Hashable, int]:
    if len(labels) != qubits:
        raise InputError(
            f"The terms name {len(labels)} sites by label and the circuit has {qubits} qubits, so some lie "
            "outside it or cannot be placed. Key the terms by qubit number."
        )
    return {label: qubit for qubit, label in enumerate(sorted(labels))}


def _hermitian(key: object, operator: Any, qubits: int) -> Array:
    try:
        matrix = as_complex(operator)
    except (TypeError, ValueError):
        raise InputTypeError(
            f"The term at {key!r} must be an array of numbers, not {type(operator).__name__}."
        ) from None
    side = 2**qubits
    if matrix.shape not in ((side, side), (2,) * 2 * qubits):
        raise InputError(
            f"The term at {key!r} has the shape {matrix.shape}, but an operator on {qubits} "
            f"qubit{'s' * (qubits > 1)} needs {(side, side)}."
        )
    if not np.isfinite(matrix).all():
        raise InputError(f"The term at {key!r} holds NaN or infinity: every entry must be finite.")
    matrix = matrix.reshape(side, side)
    if np.abs(matrix - matrix.conj().T).max() > TOLERANCE * np.abs(matrix).max():
        raise InputError(
            f"The term at {key!r} is not Hermitian, so its expectation value is not real. "
            "Add its conjugate transpose to it."
        )
    hermitian: Array = (matrix + matrix.conj().T) / 2
    return hermitian


def _merge(terms: list[tuple[tuple[int, ...], Array]]) -> Terms:
    merged: Terms = {}
    hosts: dict[int, list[tuple[int, ...]]] = defaultdict(list)
    for qubits, matrix in sorted(terms, key=lambda term: -len(term[0])):
        host = next((host for host in hosts[qubits[0]] if set(qubits) <= set(host)), None)
        if host is None:
            host = tuple(sorted(qubits))
            for qubit in host:
                hosts[qubit].append(host)
        order = [*qubits, *(qubit for qubit in host if qubit not in qubits)]
        axes = [order.index(qubit) for qubit in host]
        padded = np.kron(matrix, np.eye(2 ** (len(host) - len(qubits))))
        tensor = padded.reshape((2,) * 2 * len(host)).transpose(axes + [len(host) + axis for axis in axes])
        merged[host] = merged.get(host, 0) + tensor.reshape(padded.shape)
    return dict(sorted(merged.items()))
