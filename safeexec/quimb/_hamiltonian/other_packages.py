"""The operators of Qiskit, OpenFermion and PennyLane, rewritten in this package's own forms.

They are known by the module of their class, so none of those packages is imported.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._errors import InputTypeError


class OnSites(NamedTuple):
    """A matrix whose leftmost factor acts on the first of `where`."""

    where: tuple[Hashable, ...]
    matrix: Any


class Translation(NamedTuple):
    """`terms` are `(letters, where, coefficient)` or `OnSites`. `order` is that of sites with labels."""

    terms: list[Any]
    order: list[Hashable] | None = None


def translated(operator: Any) -> Translation | None:
    """None if the operator is not one of those libraries'."""
    packages = {kind.__module__.partition(".")[0] for kind in type(operator).__mro__}
    if "qiskit" in packages:
        return Translation(_from_qiskit(operator))
    if "pennylane" in packages and hasattr(operator, "wires"):
        return Translation(list(_from_pennylane(operator)), list(operator.wires))
    terms = getattr(operator, "terms", None) if "openfermion" in packages else operator
    if isinstance(terms, Mapping) and terms and all(map(_is_openfermion_term, terms.items())):
        return Translation([_from_openfermion(*term) for term in terms.items()])
    if "openfermion" in packages:
        return Translation([]) if terms == {} else _not_on_qubits()
    return None


def _from_qiskit(operator: Any) -> list[Any]:
    """Qiskit writes qubit 0 last, in a label and in a matrix."""
    kinds = {kind.__name__ for kind in type(operator).__mro__}
    if "Operator" in kinds and operator.num_qubits:
        return [OnSites(tuple(reversed(range(operator.num_qubits))), operator.data)]
    if "SparseObservable" in kinds:
        return list(operator.as_paulis().to_sparse_list())
    if "SparsePauliOp" in kinds:
        labelled = operator.to_list()
    elif "Pauli" in kinds:
        labelled = [(operator.to_label().lstrip("-i"), (-1j) ** int(operator.phase))]
    else:
        raise InputTypeError(f"Qiskit's {type(operator).__name__} is no Hamiltonian. Give a SparsePauliOp.")
    return [
        _string({qubit: letter for qubit, letter in enumerate(label[::-1]) if letter != "I"}, coefficient)
        for label, coefficient in labelled
    ]


def _from_pennylane(operator: Any, factor: Any = 1) -> Iterator[Any]:
    sentence = getattr(operator, "pauli_rep", None)
    if sentence is not None:
        yield from (_string(word, factor * coefficient) for word, coefficient in sentence.items())
    elif any(kind.__name__ == "Sum" for kind in type(operator).__mro__):
        for summand in operator.operands:
            yield from _from_pennylane(summand, factor)
    elif hasattr(operator, "scalar"):
        yield from _from_pennylane(operator.base, factor * operator.scalar)
    elif getattr(operator, "has_matrix", False):
        yield OnSites(tuple(operator.wires), factor * operator.matrix())
    elif getattr(operator, "has_sparse_matrix", False):
        yield OnSites(tuple(operator.wires), factor * operator.sparse_matrix())
    else:
        raise InputTypeError(
            f"PennyLane's {type(operator).__name__} is no operator on qubits. Give the observable itself, "
            "and map fermions to qubits first, as with qml.jordan_wigner."
        )


def _is_openfermion_term(term: tuple[Any, Any]) -> bool:
    """Such as `((0, "X"), (1, "Z")): 0.5`. On sites with coordinates, the value would be a matrix."""
    factors, coefficient = term
    return (
        isinstance(factors, tuple)
        and all(isinstance(factor, tuple) and len(factor) == 2 for factor in factors)
        and not isinstance(coefficient, list | tuple)
        and not getattr(coefficient, "shape", ())
    )


def _from_openfermion(factors: Any, coefficient: Any) -> Any:
    if not all(letter in ("I", "X", "Y", "Z") for _, letter in factors):
        _not_on_qubits()
    return "".join(letter for _, letter in factors), tuple(qubit for qubit, _ in factors), coefficient


def _not_on_qubits() -> Any:
    raise InputTypeError(
        "Of OpenFermion's operators, terms must be a QubitOperator. Map fermions to qubits first, as with "
        "openfermion.jordan_wigner."
    )


def _string(letters: Mapping[Any, str], coefficient: Any) -> Any:
    return "".join(letters.values()), tuple(letters), coefficient
