"""A sum of terms as one matrix product operator, built exactly, as a finite automaton.

Each value of a bond is a channel. `START` has seen only identities so far, and `DONE` has seen a whole term.
Both run along the whole chain, so one sweep gives the norm as well as the energy.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._hamiltonian.paulis import String, X, Y, Z
from safeexec.quimb._hamiltonian.terms import ChainTerm, Term, strings_in

START, DONE = 0, 1

# Each letter as (row, column, value). Y is written as iY, so that a real Hamiltonian has real arrays.
_ENTRIES = {
    0: ((0, 0, 1), (1, 1, 1)),
    X: ((0, 1, 1), (1, 0, 1)),
    Y: ((0, 1, 1), (1, 0, -1)),
    Z: ((0, 0, 1), (1, 1, -1)),
}


class SiteOperator(NamedTuple):
    """A sparse array (row, right, left, column). Values at one place add up."""

    places: tuple[Array, ...]
    values: Array
    shape: tuple[int, int, int, int]

    def toarray(self) -> Array:
        array = np.zeros(self.shape, self.values.dtype)
        np.add.at(array, self.places, self.values)
        return array


class Automaton:
    """The operator `fixed + sum(weights[k] * observable k)` on a row of qubits."""

    def __init__(self, qubits: int) -> None:
        self._channels: list[dict[Hashable, int]] = [{START: START, DONE: DONE} for _ in range(qubits + 1)]
        #: For each site, the letter that leads from one channel to another.
        self._links: list[dict[tuple[int, int], int]] = [
            {(START, START): 0, (DONE, DONE): 0} for _ in range(qubits)
        ]
        #: For each site, other entries as (observable or -1, left, right, row, column, value).
        self._entries: list[list[tuple[int, int, int, int, int, complex]]] = [[] for _ in range(qubits)]

    @property
    def bonds(self) -> list[int]:
        return list(map(len, self._channels))

    def _channel(self, cut: int, key: Hashable) -> int:
        return self._channels[cut].setdefault(key, len(self._channels[cut]))

    def add_strings(self, strings: Mapping[String, float], observable: int = -1) -> None:
        """Strings share a channel while they begin alike, and again once they end alike.

        The coefficient sits on the site of the string that is nearest the middle, which keeps both few.
        """
        for string, value in strings.items():
            letters = dict(string)
            first, last = min(letters, default=0), max(letters, default=0)
            pivot = min(max(len(self._links) // 2, first), last)
            left, right = START, DONE
            for site in range(first, pivot):
                letter = letters.get(site, 0)
                left, before = self._channel(site + 1, ("begins", left, letter)), left
                self._links[site][before, left] = letter
            for site in range(last, pivot, -1):
                letter = letters.get(site, 0)
                right, after = self._channel(site, ("ends", letter, right)), right
                self._links[site][right, after] = letter
            factor = value * (1, -1j, -1, 1j)[list(letters.values()).count(Y) % 4]
            for row, column, sign in _ENTRIES[letters.get(pivot, 0)]:
                self._entries[pivot].append((observable, left, right, row, column, sign * factor))

    def add_chain(self, term: ChainTerm) -> None:
        arrays, first, last = (
            dict(zip(term.qubits, term.arrays, strict=True)),
            term.qubits[0],
            term.qubits[-1],
        )
        key, lefts = object(), [START]
        for site in range(first, last + 1):
            array = arrays[site] if site in arrays else np.multiply.outer(np.eye(len(lefts)), np.eye(2))
            ends = range(array.shape[1])
            rights = [DONE] if site == last else [self._channel(site + 1, (key, end)) for end in ends]
            for left, right, row, column in np.argwhere(array).tolist():
                value = array[left, right, row, column]
                self._entries[site].append((-1, lefts[left], rights[right], row, column, value))
            lefts = rights

    @property
    def is_complex(self) -> bool:
        return any(entry[-1].imag for entries in self._entries for entry in entries)

    def operators(self) -> list[SiteOperator]:
        """Each site's fixed part."""
        operators = []
        for site, links in enumerate(self._links):
            entries = [(*pair, *entry) for pair, letter in links.items() for entry in _ENTRIES[letter]]
            fixed = [entry[1:] for entry in self._entries[site] if entry[0] < 0]
            operators.append(self._operator(site, [*entries, *fixed]))
        return operators

    def weighted(self, site: int) -> dict[int, SiteOperator]:
        """The arrays that the observables' weights multiply at this site."""
        entries: dict[int, list[Any]] = {}
        for observable, *entry in self._entries[site]:
            if observable >= 0:
                entries.setdefault(observable, []).append(entry)
        return {observable: self._operator(site, own) for observable, own in entries.items()}

    def _operator(self, site: int, entries: Sequence[Any]) -> SiteOperator:
        left, right, row, column, values = map(np.array, zip(*entries, strict=True))
        lefts, rights = len(self._channels[site]), len(self._channels[site + 1])
        values = values + 0.0 if values.imag.any() else values.real + 0.0
        return SiteOperator((row, right, left, column), values, (2, rights, lefts, 2))


def automaton_of(terms: Iterable[Term], qubits: int) -> Automaton | None:
    """None if a term is a large matrix with no structure to use."""
    automaton = Automaton(qubits)
    for term in terms:
        if isinstance(term, ChainTerm) and list(term.qubits) == sorted(term.qubits):
            automaton.add_chain(term)
        elif (strings := strings_in([term])) is not None:
            automaton.add_strings(strings)
        else:
            return None
    return automaton
