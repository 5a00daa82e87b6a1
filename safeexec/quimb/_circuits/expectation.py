"""`expectation`: a Hamiltonian's energy as a loss."""

from collections.abc import Iterator
from typing import Any

from safeexec.quimb._circuits.compat import network_in
from safeexec.quimb._circuits.forms import read_summands
from safeexec.quimb._circuits.hamiltonian import read_hamiltonian
from safeexec.quimb._circuits.networks import sites_of
from safeexec.quimb._circuits.paths import checked_optimize
from safeexec.quimb._circuits.traced import traced_energy


class Expectation:
    """The loss that `expectation` returns. `terms` is read whenever an optimiser is made or reset."""

    def __init__(self, terms: Any, optimize: Any) -> None:
        self.terms = list(terms) if isinstance(terms, Iterator) else terms
        self.optimize = checked_optimize(optimize)
        read_summands(self.terms)

    def __call__(self, state: Any) -> Any:
        network = network_in(state)
        return traced_energy(network, read_hamiltonian(self.terms, sites_of(network)), self.optimize)


def expectation(terms: Any, optimize: Any = None) -> Expectation:
    """A loss that gives the energy of a circuit: `TNOptimizer(circuit, expectation(terms))`.

    It takes a quimb `Circuit` or its `psi`, and works in quimb's own `TNOptimizer` too. By estimated cost, it
    uses one state vector for all terms, their light cones, or a mix.

    Args:
        terms: The Hamiltonian: `{where: operator}`, Pauli strings as `[("XZ", (0, 1), 0.5), ...]`, a quimb
            `LocalHam`, `SparseOperatorBuilder` or MPO, or a sparse or dense matrix.
        optimize: How to search for the order of a contraction: a cotengra preset or optimiser.
    """
    return Expectation(terms, optimize)
