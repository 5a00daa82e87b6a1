"""The energy of a matrix product state, as an operation on its entries."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from autoray import do, get_dtype_name

from safeexec._errors import InputError
from safeexec.quimb._arrays import Array
from safeexec.quimb._energy.operation import Energies, Linearised, apply
from safeexec.quimb._energy.routes import show_route
from safeexec.quimb._energy.scope import Scope
from safeexec.quimb._energy.traced_state import joined
from safeexec.quimb._hamiltonian.automaton import automaton_of
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian, TracedTerms
from safeexec.quimb._hamiltonian.terms import constant_like, is_traced
from safeexec.quimb._memory_limit import require_memory
from safeexec.quimb._network.mps import Sweep, site_arrays


def mps_energy(
    network: Any,
    sites: Sequence[Hashable],
    hamiltonian: Hamiltonian,
    traced: Sequence[TracedTerms],
    scope: Scope,
) -> Any:
    """None if the network is no MPS, or the Hamiltonian holds a large matrix without structure."""
    arrays = site_arrays(network, sites)
    automaton = arrays and automaton_of(hamiltonian.terms, len(sites))
    if not (arrays and automaton):
        return None
    constant = hamiltonian.constant
    # An MPO of decaying couplings has far fewer channels than its strings would take.
    whole = hamiltonian.whole and automaton_of([hamiltonian.whole], len(sites))
    if whole and sum(whole.bonds) < sum(automaton.bonds):
        automaton, constant = whole, 0.0
    for number, strings in enumerate(strings for terms in traced for strings in terms.observables):
        automaton.add_strings(strings, number)

    vector = joined(arrays)
    if is_complex := "complex" in get_dtype_name(vector):
        vector = do("concatenate", [do("real", vector), do("imag", vector)], like=vector)
    sweep = Sweep([tuple(array.shape) for array in arrays], is_complex, automaton, cache=scope.cache)
    if traced:
        weights = joined([terms.weights for terms in traced])
        return (
            sweep.traced(vector if is_traced(vector) else constant_like(vector, weights), weights) + constant
        )
    if scope.progress and is_traced(vector):
        show_route(f"1 sweep along an MPS of {len(sites)} sites", sweep.multiplications, sweep.bytes)
    energy = apply(_Energy(sweep), vector)[0]
    if not is_traced(vector) and np.isnan(energy):
        raise InputError("The state has no norm: give finite entries, not all zero.")
    return energy + constant


class _Energy(Energies):
    size = 1

    def __init__(self, sweep: Sweep) -> None:
        super().__init__()
        self._sweep = sweep

    def prepare(self) -> float:
        require_memory(self._sweep.bytes, self._sweep.name)
        return self._sweep.multiplications / 10

    def evaluate(self, point: Array) -> Array:
        return np.array([self._sweep.energy(point)])

    def linearise(self, point: Array) -> Linearised:
        energy, gradient = self._sweep.differentiate(point)
        return np.array([energy]), lambda weights: weights[0] * gradient

    def traced(self, point: Any) -> Any:
        return do("reshape", self._sweep.traced(point), (1,))
