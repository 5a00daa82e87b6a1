"""`expectation`: a Hamiltonian's energy as a loss."""

import copy
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax.extend
import quimb.tensor as qtn
from autoray import do

from safeexec._errors import InputError
from safeexec.quimb._captures import captured
from safeexec.quimb._circuit.from_network import sites_of
from safeexec.quimb._compat import network_in
from safeexec.quimb._contracting.paths import checked_optimize
from safeexec.quimb._energy.circuit_energies import CircuitEnergies
from safeexec.quimb._energy.mps_energy import mps_energy
from safeexec.quimb._energy.operation import apply
from safeexec.quimb._energy.scope import Scope, current_scope
from safeexec.quimb._energy.traced import traced_values
from safeexec.quimb._energy.traced_state import identity_of, joined, movable_entries, overlap_with, read_state
from safeexec.quimb._hamiltonian.forms import read_terms
from safeexec.quimb._hamiltonian.hermitian import gathered, read_with_traced
from safeexec.quimb._hamiltonian.terms import PauliTerm, Term, constant_like, is_traced

# How many later energies of a state can share the pass of the first.
_ROOM_FOR_LATER_ENERGIES = 63


class Expectation:
    """The loss that `expectation` returns. `terms` is read whenever an optimiser is made or reset."""

    __module__ = "safeexec.quimb"

    def __init__(self, terms: Any, optimize: Any) -> None:
        # OpenFermion's operators are their own iterators.
        is_spent_by_reading = isinstance(terms, Iterator) and not hasattr(terms, "terms")
        self.terms = list(terms) if is_spent_by_reading else terms
        self.optimize = checked_optimize(optimize)
        if not self.is_projector:
            read_terms(self.terms)

    @property
    def is_projector(self) -> bool:
        """Whether `terms` is a state, which stands for the projector on it."""
        return isinstance(network_in(self.terms), qtn.TensorNetworkGenVector)

    def __reduce__(self) -> tuple[Any, ...]:
        return expectation, (self.terms, self.optimize)

    def __call__(self, state: Any) -> Any:
        network, scope = network_in(state), current_scope()
        sites = sites_of(network)
        # Anywhere else, a circuit with no free gate is a constant.
        is_quimbs_target = sys._getframe(1).f_globals.get("__name__") == qtn.TNOptimizer.__module__
        if is_quimbs_target and isinstance(state, qtn.Circuit) and not state.get_params():
            raise InputError(
                "The circuit has no free parameter for quimb's optimiser. Apply some gates with "
                "parametrize=True, or use safeexec.quimb.TNOptimizer, which frees all angles."
            )
        given = scope.terms.get(self, self.terms)
        if self.is_projector:
            # An optimiser has its own copy already.
            overlap = overlap_with(network_in(given), len(sites), copy=given is self.terms)
            return _values(network, [[overlap]], self.optimize, scope)[0]
        hamiltonian, traced = read_with_traced(given, sites)
        if (energy := mps_energy(network, sites, hamiltonian, traced, scope)) is not None:
            return energy
        weighted = [_as_terms(strings) for terms in traced for strings in terms.observables]
        values = _values(network, [hamiltonian.terms, *weighted], self.optimize, scope)
        if not traced:
            return values[0] + hamiltonian.constant
        weights = joined([terms.weights for terms in traced])
        values = values if is_traced(values) else constant_like(values, weights)
        return values[0] + hamiltonian.constant + do("sum", weights * values[1:])


def _as_terms(strings: dict[Any, float]) -> list[Term]:
    identity = [PauliTerm((0,), {(): strings[()]})] if () in strings else []
    return [*identity, *gathered({string: value for string, value in strings.items() if string})]


class _Measured(NamedTuple):
    """A state whose energies a loss has asked for, in the JAX trace `trace`."""

    #: Held so that their ids, which name the state, are not used again.
    arrays: list[Any]
    trace: Any
    energies: CircuitEnergies
    values: Any


#: Outside an optimiser, a network's latest measurement. It holds tracers, so it must go with the network.
_latest: WeakKeyDictionary[Any, dict[Hashable, _Measured]] = WeakKeyDictionary()


def _values(network: Any, observables: Sequence[Sequence[Term]], optimize: Any, scope: Scope) -> Any:
    """The expectation of each observable in the normalised state.

    While a loss is traced nothing has been computed yet, so the operation that an earlier call recorded for
    this state can still take on more observables.
    """
    states = _latest.pop(network, {}) if scope.states is None else scope.states
    key, trace = (identity_of(network), id(optimize)), jax.extend.core.get_opaque_trace_state()
    measured = states.get(key)
    window = measured.energies.add(observables) if measured and measured.trace == trace else None
    if not (measured and window):
        state = read_state(network)
        if not state.is_circuit:
            entries = movable_entries(state.gates, state.angles, state.arrays)
            return traced_values(state.sequence, observables, entries, optimize, progress=scope.progress)
        room = _ROOM_FOR_LATER_ENERGIES if isinstance(state.angles, jax.core.Tracer) else 0
        energies = CircuitEnergies(state, len(observables) + room, optimize, scope)
        window, values = energies.add(observables), apply(energies, state.angles)
        if not room:
            return values
        measured = states[key] = _Measured([one.get_params() for one in network], trace, energies, values)
    if scope.states is None:
        _latest[network] = {key: measured}
    return measured.values[window]


def terms_read(*holders: Any) -> dict[Expectation, Any]:
    """For every `Expectation` within these, a copy of its terms. It has the user's form, to be stored."""
    earlier = current_scope().terms
    found = {one: copy.deepcopy(one.terms) for one in captured(Expectation, holders) if one not in earlier}
    # While an optimiser is loaded, an object that holds both it and its loss is still empty.
    return earlier | found


def expectation(terms: Any, optimize: Any = None) -> Expectation:
    """A loss that gives the energy of a state: `TNOptimizer(circuit, expectation(terms))`.

    It takes a quimb `Circuit`, an MPS or any other network of qubits, and works within a larger loss, under
    JAX's transformations and in quimb's own `TNOptimizer`. The state is normalised.

    Args:
        terms: The Hamiltonian: `{where: operator}`, Pauli strings as `[("XZ", (0, 1), 0.5), ...]`, a quimb
            `LocalHam`, `SparseOperatorBuilder` or MPO, a sparse or dense matrix, or an operator of Qiskit,
            OpenFermion or PennyLane. Coefficients and small matrices may be traced. A `Circuit`, an MPS or
            another network of qubits stands for the projector on it, and so gives the fidelity.
        optimize: How to search for the order of a contraction: a cotengra preset or optimiser.
    """
    return Expectation(terms, optimize)


expectation.__module__ = "safeexec.quimb"  # The name under which it is stored.
