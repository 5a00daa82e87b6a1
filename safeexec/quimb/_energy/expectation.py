"""`expectation`: a Hamiltonian's energy as a loss."""

from collections.abc import Iterator
from typing import Any

import jax
import quimb.tensor as qtn

from safeexec.quimb._circuit.ansatz import no_free_parameter
from safeexec.quimb._circuit.compat import network_in
from safeexec.quimb._circuit.networks import sites_of
from safeexec.quimb._energy.traced import traced_energy
from safeexec.quimb._hamiltonian.forms import read_summands
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._network.paths import checked_optimize


class Expectation:
    """The loss that `expectation` returns. `terms` is read whenever an optimiser is made or reset."""

    def __init__(self, terms: Any, optimize: Any) -> None:
        self.terms = list(terms) if isinstance(terms, Iterator) else terms
        self.optimize = checked_optimize(optimize)
        read_summands(self.terms)

    def __call__(self, state: Any) -> Any:
        network = network_in(state)
        if isinstance(state, qtn.Circuit) and _is_optimised_in_vain(network):
            raise no_free_parameter()
        return traced_energy(network, read_hamiltonian(self.terms, sites_of(network)), self.optimize)


def _is_optimised_in_vain(network: Any) -> bool:
    """Whether this is a circuit without parameters inside quimb's optimiser, which would not say so."""
    arrays = (None if isinstance(tensor, qtn.PTensor) else tensor.data for tensor in network)
    is_constant = all(isinstance(one, jax.Array) and not isinstance(one, jax.core.Tracer) for one in arrays)
    return is_constant and isinstance(jax.numpy.add(0, 0), jax.core.Tracer)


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
