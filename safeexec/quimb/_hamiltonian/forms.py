"""The forms in which a Hamiltonian can be given, each read into one list of checked summands."""

import cmath
import functools
import numbers
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import quimb.tensor as qtn
import scipy.sparse
from quimb.operator import SparseOperatorBuilder, get_mat

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._arrays import Array, as_complex
from safeexec.quimb._hamiltonian.paulis import pauli_weights

ALL_SITES = object()
_WEIGHTS = dict(zip("IXYZ", np.eye(4), strict=True))


class Product(NamedTuple):
    """One-qubit matrices, each as its weights of I, X, Y and Z, times a number."""

    factors: list[Array]
    coefficient: complex


class Chain(NamedTuple):
    """An open matrix product operator, as (left, right, row, column) arrays."""

    arrays: list[Array]


class Summand(NamedTuple):
    """One term as it was given. `name` follows "The" in an error.

    `where` is a tuple of sites. For a matrix it may be one site, or `ALL_SITES`.
    """

    name: str
    where: Any
    operator: Product | Chain | Any


def read_summands(terms: Any) -> list[Summand]:
    """Check all that can be checked without the circuit."""
    if isinstance(terms, qtn.LocalHamGen):
        terms = terms.terms
    if isinstance(terms, Mapping):
        summands = [_matrix(f"term at {_short(where)}", where, matrix) for where, matrix in terms.items()]
    elif isinstance(terms, SparseOperatorBuilder):
        summands = list(_built(terms))
    elif isinstance(terms, qtn.MatrixProductOperator):
        summands = [_chain(terms)]
    elif _is_square_matrix(terms):
        summands = [_matrix("matrix", ALL_SITES, terms)]
    elif isinstance(terms, Iterable) and not isinstance(terms, str) and not hasattr(terms, "shape"):
        summands = [_string(number, term) for number, term in enumerate(terms)]
    else:
        raise _unknown_form(f"not {type(terms).__name__}")
    if not summands:
        raise InputError("terms is empty: give at least one operator.")
    return summands


def site_order(terms: Any) -> list[Hashable] | None:
    """The sites in the order of the rows of the Hamiltonian's own matrix, if its form defines one."""
    if not isinstance(terms, SparseOperatorBuilder):
        return None
    return [terms.reg_to_site(register) for register in range(terms.nsites)]


def _is_square_matrix(terms: Any) -> bool:
    shape: Any = () if isinstance(terms, qtn.TensorNetwork | qtn.Tensor) else getattr(terms, "shape", ())
    return len(shape) == 2 and bool(shape[0] == shape[1])


def _unknown_form(found: str) -> InputTypeError:
    return InputTypeError(
        "terms must be a {where: operator} dict or a quimb LocalHam, a list of Pauli strings such as "
        f'("XZ", (0, 1), 0.5), a SparseOperatorBuilder, an MPO or a square matrix, {found}. '
        "To fit a state, pass it to sweep as target=."
    )


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else reprlib.repr(value)


def _require_finite(name: str, is_finite: Any) -> None:
    if not is_finite:
        raise InputError(f"The {name} holds NaN or infinity: every entry must be finite.")


def _matrix(name: str, where: Any, given: Any) -> Summand:
    try:
        if scipy.sparse.issparse(given):
            matrix = scipy.sparse.csr_array(given, dtype=complex, copy=True)
            matrix.sum_duplicates()
        else:
            matrix = as_complex(given)
    except (TypeError, ValueError):
        raise InputTypeError(f"The {name} must be an array of numbers, not {type(given).__name__}.") from None
    _require_finite(name, np.isfinite(matrix.data if scipy.sparse.issparse(matrix) else matrix).all())
    return Summand(name, where, matrix)


def _string(number: int, term: Any) -> Summand:
    if not (isinstance(term, tuple | list) and len(term) == 3 and isinstance(term[0], str)):
        raise _unknown_form(f"but its term {number} is {reprlib.repr(term)}")
    letters, where, coefficient = term
    name = f"term {number}, {_short(tuple(term))},"
    if isinstance(where, set | frozenset) and len(set(letters.upper())) > 1:
        raise InputTypeError(f"The {name} has its qubits in a set, which has no order. Give a tuple.")
    sites = tuple(where) if isinstance(where, Iterable) and not isinstance(where, str) else (where,)
    if unknown := sorted(set(letters) - set("IXYZixyz")):
        raise InputError(
            f"The {name} holds the letter {unknown[0]!r}. A Pauli string has only I, X, Y and Z."
        )
    if len(sites) != len(letters):
        raise InputError(f"The {name} has {len(letters)} letters for {len(sites)} qubits. Give one for each.")
    if not all(isinstance(site, Hashable) for site in sites):
        raise InputTypeError(f"The {name} must name its qubits by number.")
    is_number = isinstance(coefficient, numbers.Number) or (
        getattr(coefficient, "shape", None) == () and np.dtype(coefficient.dtype).kind in "iufc"
    )
    if not is_number:
        raise InputTypeError(f"The {name} must end with a number, not {type(coefficient).__name__}.")
    _require_finite(name, cmath.isfinite(complex(coefficient)))
    return Summand(
        name, sites, Product([_WEIGHTS[letter] for letter in letters.upper()], complex(coefficient))
    )


@functools.cache
def _weights_of(operator: str) -> Array:
    return pauli_weights(get_mat(operator))


def _built(builder: Any) -> Iterator[Summand]:
    for coefficient, factors in builder.terms:
        name = f"term {_short(factors)}"
        _require_finite(name, cmath.isfinite(coefficient))
        product = Product([_weights_of(operator) for operator, _ in factors], complex(coefficient))
        yield Summand(name, tuple(site for _, site in factors), product)


def _chain(operator: Any) -> Summand:
    sites = tuple(operator.gen_sites_present())
    tensors = [operator.select(operator.site_tag(site)).contract(all, preserve_tensor=True) for site in sites]
    arrays: list[Array] = []
    left: list[str] = []
    # The bonds that cross each cut are fused, so that a ring becomes a chain.
    for site, tensor in zip(sites, tensors, strict=True):
        physical = [operator.upper_ind(site), operator.lower_ind(site)]
        if [tensor.ind_size(index) for index in physical] != [2, 2]:
            raise InputError(f"The MPO does not act on qubits: its indices at site {site} must have size 2.")
        own = [index for index in tensor.inds if index not in physical]
        passing = [index for index in left if index not in own]
        right = passing + [index for index in own if index not in left]
        whole = qtn.Tensor(as_complex(tensor.data), tensor.inds)
        for index in passing:
            whole = qtn.tensor_contract(
                whole, qtn.Tensor(np.eye(operator.ind_size(index)), (index, f"{index}'"))
            )
        leaving = [f"{index}'" if index in passing else index for index in right]
        array = whole.transpose(*left, *leaving, *physical).data
        arrays.append(array.reshape(int(np.prod(array.shape[: len(left)])), -1, 2, 2))
        left = right
    # An MPO whose norms were equalised keeps its scale apart.
    arrays = [array * 10.0 ** (operator.exponent / len(arrays)) for array in arrays]
    if arrays[-1].shape[1] > 1:
        raise InputError(f"The MPO has the open indices {left} besides those of its sites. Remove them.")
    _require_finite("MPO", all(np.isfinite(array).all() for array in arrays))
    return Summand("MPO", sites, Chain(arrays))
