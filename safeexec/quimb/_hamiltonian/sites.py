"""Which qubits each term acts on."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

from safeexec._errors import InputError
from safeexec.quimb._hamiltonian.forms import ALL_SITES, Chain, GivenTerms, Product, Summand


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
