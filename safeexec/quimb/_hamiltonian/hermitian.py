"""The one reader of Hamiltonians: any form in, Hermitian terms on numbered qubits out."""

import numbers
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import quimb.tensor as qtn
import scipy.sparse

from safeexec._errors import InputError
from safeexec.quimb._arrays import TOLERANCE
from safeexec.quimb._hamiltonian import paulis
from safeexec.quimb._hamiltonian.forms import ALL_SITES, Chain, Product, Summand, read_summands, site_order
from safeexec.quimb._hamiltonian.paulis import String, Strings
from safeexec.quimb._hamiltonian.terms import MOST_SUMMED_QUBITS, ChainTerm, MatrixTerm, PauliTerm, Term

_MOST_STRINGS_OF_PRODUCT = 64
_MOST_DENSE_QUBITS = 8


class Hamiltonian(NamedTuple):
    """`constant` plus the terms. `mean` is its mean over all states, and `scale` is about its size."""

    terms: list[Term]
    constant: float
    mean: float
    scale: float


def read_hamiltonian(given: Any, sites: Sequence[Hashable]) -> Hamiltonian:
    """Qubit `q` is the circuit's site `sites[q]`."""
    summands = read_summands(given)
    strings: Strings = defaultdict(complex)
    origins: dict[String, Summand] = {}
    wide: list[tuple[Summand, MatrixTerm | ChainTerm]] = []
    known: dict[Hashable, Strings | None] = {}
    for summand, qubits in zip(summands, _place(given, summands, sites), strict=True):
        found = _expand(summand, qubits, known)
        if not isinstance(found, dict):
            wide.append((summand, found))
            continue
        for string, value in found.items():
            strings[string] += value
            if value.imag:
                origins[string] = summand

    hermitian = _hermitian_parts(strings, origins, wide, len(sites))
    constant = strings.pop((), 0).real
    return Hamiltonian(
        [*_gathered({string: value.real for string, value in strings.items()}), *hermitian],
        constant,
        mean=constant + sum(term.mean for term in hermitian),
        scale=abs(constant) + sum(map(abs, strings.values())) + sum(term.bound for term in hermitian),
    )


def _place(given: Any, summands: Sequence[Summand], sites: Sequence[Hashable]) -> list[tuple[int, ...]]:
    """The qubits of each summand."""
    qubit_at = {site: qubit for qubit, site in enumerate(sites)}

    def listed(summand: Summand) -> tuple[Any, ...]:
        where = summand.where
        if isinstance(summand.operator, Product | Chain):
            return tuple(where)
        if where is ALL_SITES:
            return tuple(sites)
        return where if isinstance(where, tuple) and where not in qubit_at else (where,)

    wheres = list(map(listed, summands))
    order = site_order(given)
    named: set[Any] = {site for where in wheres for site in where} if order is None else set(order)
    takes_any_label = order is not None or isinstance(given, qtn.LocalHamGen)
    labelled = all(
        isinstance(s, tuple) or (takes_any_label and not isinstance(s, numbers.Number)) for s in named
    )
    if named and labelled and named.isdisjoint(qubit_at):
        if len(named) != len(sites):
            raise InputError(
                f"The terms name {len(named)} sites by label and the circuit has {len(sites)} qubits, so "
                "some lie outside it or cannot be placed. Key the terms by qubit number."
            )
        qubit_at = {label: qubit for qubit, label in enumerate(order or sorted(named))}
    elif order and named == set(qubit_at):
        qubit_at = {site: qubit for qubit, site in enumerate(order)}

    for summand, where in zip(summands, wheres, strict=True):
        if len(set(where)) < len(where) or not (where or isinstance(summand.operator, Product)):
            raise InputError(f"The {summand.name} must name one or more qubits, each once.")
        if any(site not in qubit_at for site in where):
            raise InputError(
                f"The {summand.name} lies outside the circuit, whose qubits are {sites[0]} to {sites[-1]}."
            )
    return [tuple(qubit_at[site] for site in where) for where in wheres]


def _expand(
    summand: Summand, qubits: tuple[int, ...], known: dict[Hashable, Strings | None]
) -> Strings | MatrixTerm | ChainTerm:
    """The summand's strings, if they are few enough to be the cheaper form."""
    operator, count = summand.operator, len(qubits)
    if isinstance(operator, Product):
        factors = sorted(zip(qubits, operator.factors, strict=True), key=lambda factor: factor[0])
        weights = np.array([one for _, one in factors]).reshape(-1, 4)
        if np.log2(np.count_nonzero(weights, axis=1)).sum() <= np.log2(_MOST_STRINGS_OF_PRODUCT):
            return paulis.strings_of_product(factors, operator.coefficient)
        first, *others = np.tensordot(weights, paulis.MATRICES, 1)[:, None, None]
        return ChainTerm(tuple(sorted(qubits)), [operator.coefficient * first, *others])
    if isinstance(operator, Chain):
        found = paulis.strings_of_chain(operator.arrays, qubits, 16 * count + 256)
        return ChainTerm(qubits, operator.arrays) if found is None else found

    side = 2**count
    if operator.shape not in ((side, side), (2,) * 2 * count):
        raise InputError(
            f"The {summand.name} has the shape {operator.shape}, but an operator on {count} "
            f"qubit{'s' * (count > 1)} needs {(side, side)}."
        )
    if count > _MOST_DENSE_QUBITS:
        matrix = operator.reshape(side, side)
        found = paulis.strings_of_matrix(matrix, qubits, min(side, 32 * count**2))
        return MatrixTerm(qubits, matrix) if found is None else found
    matrix = operator.toarray() if scipy.sparse.issparse(operator) else operator.reshape(side, side)
    # A lattice repeats a few matrices many times.
    if (key := matrix.tobytes()) not in known:
        known[key] = paulis.strings_of_matrix(matrix, range(count), max(16, 4 * count))
    if (found := known[key]) is None:
        return MatrixTerm(qubits, matrix)
    return {tuple(sorted((qubits[at], letter) for at, letter in own)): value for own, value in found.items()}


def _hermitian_parts(
    strings: Strings,
    origins: dict[String, Summand],
    wide: Sequence[tuple[Summand, MatrixTerm | ChainTerm]],
    qubits: int,
) -> list[MatrixTerm | ChainTerm]:
    """Require the sum to be Hermitian, and return the Hermitian part of each wide term.

    The sum's trace with a product of random Hermitian matrices must be real. Their weights are near 1, so a
    long string counts as much as a short one, which it would not in a random state.
    """
    largest = max(map(abs, strings.values()), default=0.0)
    odd = [string for string in origins if abs(strings[string].imag) > TOLERANCE * largest]
    if not odd and not wide:
        return []
    random, spread = np.random.default_rng(0), 0.5 / qubits**0.5
    weights = random.choice([-1, 1], (3, qubits, 4)) * np.exp(random.uniform(-spread, spread, (3, qubits, 4)))
    weights[..., 0] = 1
    probes = np.tensordot(weights, paulis.MATRICES / 2, 1)

    def trace(string: String) -> Any:
        chosen = weights[:, [qubit for qubit, _ in string], [letter.bit_length() for _, letter in string]]
        return 1j * strings[string].imag * chosen.prod(axis=1)

    suspects, parts = [(origins[string], trace(string)) for string in odd], []
    for summand, term in wide:
        traces = np.array([term.trace_with(probe) for probe in probes])
        if np.abs(traces.imag).max() > TOLERANCE * np.abs(traces).max():
            suspects.append((summand, traces))
        is_real = np.abs(traces.imag).max() <= 1e-14 * np.abs(traces).max()
        parts.append(term if is_real and isinstance(term, ChainTerm) else term.hermitian_part())
    if suspects:
        traces = np.array([own for _, own in suspects])
        noise = TOLERANCE * np.abs(traces).max()
        if np.abs(traces.imag.sum(axis=0)).max() > noise:
            lone = (one for one, own in suspects if np.abs((traces + own).imag).max(axis=1).min() > noise)
            raise InputError(
                f"The {next(lone, suspects[0][0]).name} is not Hermitian, and no other term makes the sum "
                "Hermitian, so the energy is not real. Add its conjugate transpose."
            )
    return parts


def _gathered(strings: dict[String, float]) -> list[PauliTerm]:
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
