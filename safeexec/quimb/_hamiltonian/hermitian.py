"""The one reader of Hamiltonians: any form in, Hermitian terms on numbered qubits out."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from autoray import do, get_dtype_name

from safeexec._errors import InputError, InputTypeError
from safeexec.quimb._hamiltonian import conjugates, paulis
from safeexec.quimb._hamiltonian.forms import Chain, Product, Summand, qubits_of, read_terms
from safeexec.quimb._hamiltonian.paulis import DOUBLE, String, Strings
from safeexec.quimb._hamiltonian.terms import (
    MOST_SUMMED_QUBITS,
    ChainTerm,
    MatrixTerm,
    PauliTerm,
    Term,
    constant_like,
)

_MOST_STRINGS_OF_PRODUCT = 64
_MOST_DENSE_QUBITS = 8
_MOST_TRACED_QUBITS = 5


class Hamiltonian(NamedTuple):
    """`constant` plus the terms. `mean` is its mean over all states, and `scale` is about its size.

    If it was given as an MPO, that is `whole`.
    """

    terms: list[Term]
    constant: float
    mean: float
    scale: float
    whole: ChainTerm | None = None

    @property
    def digest(self) -> str:
        """A hash of its exact content, whatever the order in which the terms were given."""
        parts = sorted(part for term in self.terms for part in _contents(term))
        return hashlib.sha256(repr((self.constant + 0.0, parts)).encode()).hexdigest()


class TracedTerms(NamedTuple):
    """The sum over k of `weights[k]` times `observables[k]`. The weights are real, and traced."""

    weights: Any
    observables: list[dict[String, float]]


def read_hamiltonian(given: Any, sites: Sequence[Hashable]) -> Hamiltonian:
    """Qubit `q` is the state's site `sites[q]`."""
    hamiltonian, traced = read_with_traced(given, sites)
    if traced:
        raise InputTypeError(
            "The terms hold a traced coefficient, which only a call of expectation(terms) within the same "
            "trace can take. Give numbers here."
        )
    return hamiltonian


def read_with_traced(given: Any, sites: Sequence[Hashable]) -> tuple[Hamiltonian, list[TracedTerms]]:
    """The terms whose values are known, and the Hermitian parts of those that are traced."""
    given = read_terms(given)
    total, traced = _Sum(), dict[Hashable, TracedTerms]()
    for number, (summand, qubits) in enumerate(zip(given.summands, qubits_of(given, sites), strict=True)):
        operator = summand.operator
        if not summand.is_traced:
            total.add(summand, qubits)
        elif isinstance(operator, Product):
            # Strings with one coefficient, such as a uniform field, are measured as one observable.
            if (key := id(operator.coefficient)) not in traced:
                weights = do("reshape", _real(operator.coefficient), (1,))
                traced[key] = TracedTerms(weights, [defaultdict(float)])
            (string,) = paulis.strings_of_product(_by_qubit(qubits, operator), 1)
            traced[key].observables[0][string] += 1
        else:
            traced["matrix", number] = _traced_matrix(summand, qubits)
    return total.hamiltonian(), list(traced.values())


def _real(array: Any) -> Any:
    return do("real", array) if "complex" in get_dtype_name(array) else array * 1.0


def _by_qubit(qubits: Sequence[int], product: Product) -> list[tuple[int, Any]]:
    return sorted(zip(qubits, product.factors, strict=True), key=lambda factor: factor[0])


def _square(summand: Summand, count: int) -> Any:
    side, shape = 2**count, tuple(summand.operator.shape)
    if shape not in ((side, side), (2,) * 2 * count):
        raise InputError(
            f"The {summand.name} has the shape {shape}, but an operator on {count} "
            f"qubit{'s' * (count > 1)} needs {(side, side)}."
        )
    return summand.operator if len(shape) == 2 else do("reshape", summand.operator, (side, side))


def _traced_matrix(summand: Summand, qubits: Sequence[int]) -> TracedTerms:
    """Any of its strings may have a weight."""
    matrix, count = _square(summand, len(qubits)) * 1.0, len(qubits)
    if count > _MOST_TRACED_QUBITS:
        raise InputError(
            f"The {summand.name} is traced and acts on {count} qubits, more than {_MOST_TRACED_QUBITS}. Keep "
            "it constant and scale its energy, or give it as Pauli strings with traced coefficients."
        )
    basis: Any = np.ones((1, 1, 1))
    for _ in qubits:
        basis = np.kron(basis, paulis.MATRICES.conj() / 2)
    basis, entries = basis.reshape(4**count, -1), do("reshape", matrix, (-1,))
    weights = _real(
        constant_like(basis if "complex" in get_dtype_name(matrix) else basis.real, matrix) @ entries
    )
    words = (zip(qubits, word, strict=True) for word in itertools.product(paulis.LETTERS, repeat=count))
    return TracedTerms(weights, [{tuple(sorted(pair for pair in word if pair[1])): 1.0} for word in words])


class _Sum:
    """Each summand becomes its Pauli strings if they are few enough to be the cheaper form."""

    def __init__(self) -> None:
        self._strings: dict[String, list[float]] = defaultdict(list)
        self._wide: list[MatrixTerm | ChainTerm] = []
        self._whole: ChainTerm | None = None
        self._conjugates = conjugates.Conjugates()
        # A lattice repeats a few matrices many times.
        self._known: dict[Hashable, tuple[Strings | None, float | None]] = {}

    def add(self, summand: Summand, qubits: tuple[int, ...]) -> None:
        if isinstance(summand.operator, Product):
            self._add_product(summand, qubits)
        elif isinstance(summand.operator, Chain):
            self._add_chain(summand, qubits)
        else:
            self._add_matrix(summand, qubits)

    def hamiltonian(self) -> Hamiltonian:
        self._conjugates.require_all()
        # Exact sums, which do not depend on the order of the terms.
        strings = {string: math.fsum(values) for string, values in self._strings.items()}
        constant = strings.pop((), 0.0)
        mean = math.fsum([constant, *(term.mean for term in self._wide)])
        scale = math.fsum([abs(constant), *map(abs, strings.values()), *(term.bound for term in self._wide)])
        return Hamiltonian([*gathered(strings), *self._wide], constant, mean, scale, self._whole)

    def _add_real_parts(self, strings: Strings) -> None:
        for string, value in strings.items():
            self._strings[string].append(value.real)

    def _add_product(self, summand: Summand, qubits: tuple[int, ...]) -> None:
        factors, coefficient = _by_qubit(qubits, summand.operator), summand.operator.coefficient
        weights = np.array([one for _, one in factors]).reshape(-1, 4)
        if np.log2(np.count_nonzero(weights, axis=1)).sum() <= np.log2(_MOST_STRINGS_OF_PRODUCT):
            strings = paulis.strings_of_product(factors, coefficient)
            self._conjugates.add_strings(summand, strings)
            return self._add_real_parts(strings)
        self._conjugates.add_product(summand, factors, coefficient)
        first, *others = np.tensordot(weights, paulis.MATRICES, 1)[:, None, None]
        term = ChainTerm(tuple(sorted(qubits)), [coefficient * first, *others])
        self._wide.append(term.hermitian_part() if coefficient.imag or weights.imag.any() else term)

    def _add_chain(self, summand: Summand, qubits: tuple[int, ...]) -> None:
        """An MPO is always the only summand."""
        term = ChainTerm(qubits, summand.operator.arrays)
        if not all(np.array_equal(array, array.conj().mT) for array in term.arrays):
            defect = conjugates.chain_defect(term.arrays)
            if defect > conjugates.chain_rounding(term.arrays, DOUBLE):
                if defect > conjugates.chain_rounding(term.arrays, summand.epsilon):
                    raise conjugates.not_hermitian(summand)
                term = term.hermitian_part()
        self._whole = term
        strings = paulis.strings_of_chain(summand.operator.arrays, qubits, 16 * len(qubits) + 256)
        if strings is None:
            self._wide.append(term)
        else:
            self._add_real_parts(strings)

    def _add_matrix(self, summand: Summand, qubits: tuple[int, ...]) -> None:
        count = len(qubits)
        matrix = _square(summand, count)
        if count > _MOST_DENSE_QUBITS:
            found, noise = _expanded(matrix, summand.epsilon, min(2**count, 32 * count**2))
        else:
            matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
            if (key := (matrix.tobytes(), summand.epsilon)) not in self._known:
                self._known[key] = _expanded(matrix, summand.epsilon, max(16, 4 * count))
            found, noise = self._known[key]
        if found is None:
            term = MatrixTerm(qubits, matrix)
            if noise is not None:
                self._conjugates.add_matrix(summand, term, noise)
            return self._wide.append(term.hermitian_part())
        strings = {tuple(sorted((qubits[at], letter) for at, letter in own)): c for own, c in found.items()}
        if noise is not None:
            self._conjugates.add_strings(summand, strings, noise)
        return self._add_real_parts(strings)


def _expanded(matrix: Any, epsilon: float, most: int) -> tuple[Strings | None, float | None]:
    """Its strings, if it has at most `most`; and its rounding error, if it needs a conjugate."""
    strings = paulis.strings_of_matrix(matrix, range(matrix.shape[0].bit_length() - 1), most)
    defect = conjugates.matrix_defect(matrix)
    noise = conjugates.matrix_rounding(matrix, epsilon) if defect else 0.0
    return strings, noise if defect > noise else None


def gathered(strings: dict[String, float]) -> list[PauliTerm]:
    """Short strings join a term that already covers their qubits, and so share its light cone."""
    terms: list[PauliTerm] = []
    hosts: dict[int, list[PauliTerm]] = defaultdict(list)
    for string in sorted(strings, key=lambda string: (-len(string), string)):
        if not strings[string]:
            continue
        qubits = tuple(qubit for qubit, _ in string)
        covering = (term for term in hosts[qubits[0]] if all(qubit in term.qubits for qubit in qubits))
        if (host := next(covering, None)) is None:
            terms.append(host := PauliTerm(qubits, {}))
            for qubit in qubits if len(qubits) <= MOST_SUMMED_QUBITS else ():
                hosts[qubit].append(host)
        host.strings[string] = strings[string]
    return sorted(terms, key=lambda term: term.qubits)


def _contents(term: Term) -> list[str]:
    """Texts that are equal only for equal terms."""
    if isinstance(term, PauliTerm):
        return list(map(repr, term.strings.items()))
    if isinstance(term, MatrixTerm):
        term = term.on_rising_qubits()
        matrix = scipy.sparse.csr_array(term.matrix)
        matrix.eliminate_zeros()
        matrix.sort_indices()
        arrays = [matrix.indptr, matrix.indices, matrix.data]
    else:
        assert isinstance(term, ChainTerm)
        arrays = term.arrays
    # Adding zero turns -0.0 into 0.0.
    hashes = [hashlib.sha256((array + 0j).astype("<c16").tobytes()).hexdigest() for array in arrays]
    return [repr((term.qubits, [array.shape for array in arrays], hashes))]
