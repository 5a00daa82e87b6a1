"""The forms in which a Hamiltonian can be given, each read into one list of checked summands."""

import cmath
import functools
import numbers
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import quimb.tensor as qtn
import scipy.sparse
from quimb.operator import SparseOperatorBuilder, get_mat

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._arrays import Array, as_complex
from safeexec.quimb._hamiltonian.other_packages import OnSites, translated
from safeexec.quimb._hamiltonian.paulis import DOUBLE, pauli_weights
from safeexec.quimb._hamiltonian.terms import is_traced

#: Stands for all of a state's sites. `...` keeps its identity through pickling, unlike `object()`.
ALL_SITES = ...
_WEIGHTS = dict(zip("IXYZ", np.eye(4), strict=True))


class Product(NamedTuple):
    """One-qubit matrices, each as its weights of I, X, Y and Z, times a number."""

    factors: list[Array]
    coefficient: Any


class Chain(NamedTuple):
    """An open matrix product operator, as (left, right, row, column) arrays."""

    arrays: list[Array]


class Summand(NamedTuple):
    """One term as it was given. `name` follows "The" in an error.

    `where` is a tuple of sites. For a matrix it may be one site, or `ALL_SITES`. `epsilon` is the rounding
    unit of the numbers that were given. A product's coefficient, or a matrix, may be traced.
    """

    name: str
    where: Any
    #: A `Product`, a `Chain` or a matrix.
    operator: Any
    epsilon: float = DOUBLE

    @property
    def is_traced(self) -> bool:
        return is_traced(self.operator.coefficient if isinstance(self.operator, Product) else self.operator)


class GivenTerms(NamedTuple):
    """A copy of a Hamiltonian, checked as far as it can be without a state.

    If the state has none of the sites named, they are labels, which map to its qubits in `order` or else
    sorted. Tuples such as (0, 1) always count as labels, and strings only if the form `has_labels`.
    """

    summands: list[Summand]
    order: list[Hashable] | None = None
    has_labels: bool = False


def read_terms(terms: Any) -> GivenTerms:
    if isinstance(terms, GivenTerms):
        return terms
    if (translation := translated(terms)) is not None:
        summands = [
            _matrix(f"term {number}", *term) if isinstance(term, OnSites) else _string(number, term)
            for number, term in enumerate(translation.terms)
        ]
        given = GivenTerms(summands, translation.order, has_labels=True)
    elif isinstance(terms, SparseOperatorBuilder):
        order = [terms.reg_to_site(register) for register in range(terms.nsites)]
        given = GivenTerms(list(_built(terms)), order, has_labels=True)
    elif isinstance(terms, qtn.LocalHamGen):
        given = GivenTerms(_summands(terms.terms), has_labels=True)
    else:
        given = GivenTerms(_summands(terms))
    if not given.summands:
        raise InputError("terms is empty: give at least one operator.")
    return given


def _summands(terms: Any) -> list[Summand]:
    if isinstance(terms, Mapping):
        for number, term in enumerate(terms.items()):
            if isinstance(term[0], str):
                _refuse_bare_label(f"its term {number} is", term)
        return [_matrix(f"term at {_short(where)}", where, matrix) for where, matrix in terms.items()]
    if isinstance(terms, qtn.MatrixProductOperator):
        return [_chain(terms)]
    if _is_square_matrix(terms):
        return [_matrix("matrix", ALL_SITES, terms)]
    if isinstance(terms, Iterable) and not isinstance(terms, str) and not hasattr(terms, "shape"):
        return [_string(number, term) for number, term in enumerate(terms)]
    _refuse_bare_label("it is", terms)
    raise _unknown_form(f"not {type(terms).__name__}")


def _refuse_bare_label(subject: str, term: Any) -> None:
    """Refuse "XZI", alone or in a pair with a number."""
    parts = term if isinstance(term, tuple | list) and len(term) == 2 else (term, 1)
    for label, other in (parts, parts[::-1]):
        if isinstance(label, str) and label and not label.strip("IXYZixyz") and _is_number(other):
            raise InputTypeError(
                f"terms holds a label without its qubits: {subject} {reprlib.repr(term)}. That leaves their "
                "order open, since Qiskit writes qubit 0 last and most libraries write it first. Give a "
                'list of Pauli strings with their qubits, such as [("XZ", (0, 1), 0.5)], or pass the '
                "library's operator itself."
            )


def _is_number(value: Any) -> bool:
    if getattr(value, "shape", None) == ():
        return is_traced(value) or np.asarray(value).dtype.kind in "iufc"
    return isinstance(value, numbers.Number)


def _epsilon(*given: Any) -> float:
    dtypes = (np.asarray(one.data if scipy.sparse.issparse(one) else one).dtype for one in given)
    return max(DOUBLE, *(float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0 for dtype in dtypes))


def _is_square_matrix(terms: Any) -> bool:
    shape: Any = () if isinstance(terms, qtn.TensorNetwork | qtn.Tensor) else getattr(terms, "shape", ())
    return len(shape) == 2 and bool(shape[0] == shape[1])


def _unknown_form(found: str) -> InputTypeError:
    return InputTypeError(
        "terms must be a {where: operator} dict or a quimb LocalHam, a list of Pauli strings such as "
        f'("XZ", (0, 1), 0.5), a SparseOperatorBuilder, an MPO, a square matrix, or an operator of '
        f"Qiskit, OpenFermion or PennyLane, {found}. To fit a state, pass it to sweep as target=."
    )


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else reprlib.repr(value)


def _require_finite(name: str, is_finite: Any) -> None:
    if not is_finite:
        raise InputError(f"The {name} holds NaN or infinity: every entry must be finite.")


def _matrix(name: str, where: Any, given: Any) -> Summand:
    if is_traced(given):
        return Summand(name, where, given)
    try:
        if scipy.sparse.issparse(given):
            given = given.tocsr()
            matrix = scipy.sparse.csr_array(given, dtype=complex, copy=True)
            matrix.sum_duplicates()
        else:
            matrix = as_complex(given)
    except (TypeError, ValueError):
        raise InputTypeError(f"The {name} must be an array of numbers, not {type(given).__name__}.") from None
    _require_finite(name, np.isfinite(matrix.data if scipy.sparse.issparse(matrix) else matrix).all())
    return Summand(name, where, matrix, _epsilon(given))


def _string(number: int, term: Any) -> Summand:
    if not (isinstance(term, tuple | list) and len(term) == 3 and isinstance(term[0], str)):
        _refuse_bare_label(f"its term {number} is", term)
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
    if not _is_number(coefficient):
        raise InputTypeError(f"The {name} must end with a number, not {type(coefficient).__name__}.")
    factors = [_WEIGHTS[letter] for letter in letters.upper()]
    if is_traced(coefficient):
        return Summand(name, sites, Product(factors, coefficient))
    _require_finite(name, cmath.isfinite(complex(coefficient)))
    return Summand(name, sites, Product(factors, complex(coefficient)), _epsilon(coefficient))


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
    if any(map(is_traced, operator.arrays)):
        raise InputTypeError(
            "The MPO's arrays are traced. Keep the MPO constant and scale its energy, as in "
            "j * expectation(mpo)(state), or give Pauli strings or matrices, which may be traced."
        )
    operator = operator.copy()
    epsilon = _epsilon(*operator.arrays)
    operator.apply_to_arrays(as_complex)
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
        whole = tensor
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
    return Summand("MPO", sites, Chain(arrays), epsilon)


def qubits_of(given: GivenTerms, sites: Sequence[Hashable]) -> list[tuple[int, ...]]:
    """A term's site is the state's site of that name. Labels that the state lacks are numbered in order."""
    qubit_at = {site: qubit for qubit, site in enumerate(sites)}

    def listed(summand: Summand) -> tuple[Any, ...]:
        where = summand.where
        if isinstance(summand.operator, Product | Chain):
            return tuple(where)
        if where is ALL_SITES:
            return tuple(sites)
        return where if isinstance(where, tuple) and where not in qubit_at else (where,)

    wheres = list(map(listed, given.summands))
    named: set[Any] = set(given.order or (site for where in wheres for site in where))
    are_labels = all(
        isinstance(site, tuple) or (given.has_labels and not isinstance(site, numbers.Number))
        for site in named
    )
    if named and are_labels and named.isdisjoint(qubit_at):
        if len(named) != len(sites):
            raise InputError(
                f"The terms name {len(named)} sites by label and the circuit has {len(sites)} qubits, so "
                "some lie outside it or cannot be placed. Key the terms by qubit number."
            )
        qubit_at = {label: qubit for qubit, label in enumerate(given.order or sorted(named))}

    for summand, where in zip(given.summands, wheres, strict=True):
        if len(set(where)) < len(where) or not (where or isinstance(summand.operator, Product)):
            raise InputError(f"The {summand.name} must name one or more qubits, each once.")
        if any(site not in qubit_at for site in where):
            raise InputError(
                f"The {summand.name} lies outside the circuit, whose qubits are {sites[0]} to {sites[-1]}."
            )
    return [tuple(qubit_at[site] for site in where) for where in wheres]
