"""`expectation`: a Hamiltonian's energy as a loss."""

import contextlib
import copy
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import jax
import quimb.tensor as qtn

from safeexec._errors import InputError
from safeexec.quimb._circuit.networks import sites_of
from safeexec.quimb._compat import network_in
from safeexec.quimb._energy.traced import traced_energy
from safeexec.quimb._hamiltonian.forms import read_terms
from safeexec.quimb._hamiltonian.hermitian import read_hamiltonian
from safeexec.quimb._network.paths import checked_optimize

# Their code and objects hold no loss of the user's, and would be slow to look through.
_LIBRARIES = frozenset({"autoray", "cotengra", "jax", "jaxlib", "numpy", "quimb", "safeexec", "scipy"})

#: While an optimiser calls a loss, the terms that it read for each `Expectation` within.
_read_earlier: ContextVar[dict["Expectation", Any] | None] = ContextVar("terms", default=None)


class Expectation:
    """The loss that `expectation` returns. `terms` is read whenever an optimiser is made or reset."""

    def __init__(self, terms: Any, optimize: Any) -> None:
        # OpenFermion's operators are their own iterators.
        is_spent_by_reading = isinstance(terms, Iterator) and not hasattr(terms, "terms")
        self.terms = list(terms) if is_spent_by_reading else terms
        self.optimize = checked_optimize(optimize)
        read_terms(self.terms)

    def __reduce__(self) -> tuple[Any, ...]:
        return expectation, (self.terms, self.optimize)

    def __call__(self, state: Any) -> Any:
        network = network_in(state)
        if isinstance(state, qtn.Circuit) and _is_optimised_in_vain(network):
            raise InputError(
                "The circuit has no free parameter for quimb's optimiser. Apply some gates with "
                "parametrize=True, or use safeexec.quimb.TNOptimizer, which frees all angles."
            )
        terms = (_read_earlier.get() or {}).get(self, self.terms)
        return traced_energy(network, read_hamiltonian(terms, sites_of(network)), self.optimize)


@dataclass(frozen=True, eq=False)
class _WithTerms:
    """A loss in which each `Expectation` has the terms that it had when this was made."""

    loss: Callable[..., Any]
    terms: dict[Expectation, Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with as_read_earlier(self.terms):
            return self.loss(*arguments, **keywords)


@contextlib.contextmanager
def as_read_earlier(terms: dict[Expectation, Any]) -> Iterator[None]:
    token = _read_earlier.set(terms)
    try:
        yield
    finally:
        _read_earlier.reset(token)


def terms_read(*holders: Any) -> dict[Expectation, Any]:
    """For every `Expectation` within these, a copy of its terms. It has the user's form, to be stored."""
    earlier = _read_earlier.get() or {}
    return {one: copy.deepcopy(earlier.get(one, one.terms)) for one in _expectations_in(list(holders))}


def with_terms(
    losses: Sequence[Callable[..., Any]], terms: dict[Expectation, Any]
) -> Sequence[Callable[..., Any]]:
    return [_WithTerms(loss, terms) for loss in losses] if terms else losses


def _expectations_in(pending: list[Any]) -> Iterator[Expectation]:
    seen: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            if isinstance(value, Expectation):
                yield value
            else:
                pending += _held_by(value)


def _held_by(value: Any) -> Iterable[Any]:
    """What a container holds, or what the user's own function or object can reach by name."""
    if isinstance(value, dict | list | tuple):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial | MethodType | CellType):
        return gc.get_referents(value)
    if isinstance(value, FunctionType):
        codes = [value.__code__] if _is_users(value.__module__) else []
        for code in codes:
            codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        named = [value.__globals__.get(name) for code in codes for name in code.co_names]
        return *named, value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, type):
        return (*vars(value).values(), *value.__bases__) if _is_users(value.__module__) else ()
    return gc.get_referents(value) if _is_users(type(value).__module__) else ()


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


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
            `LocalHam`, `SparseOperatorBuilder` or MPO, a sparse or dense matrix, or an operator of Qiskit,
            OpenFermion or PennyLane.
        optimize: How to search for the order of a contraction: a cotengra preset or optimiser.
    """
    return Expectation(terms, optimize)


expectation.__module__ = "safeexec.quimb"  # The name under which it is stored.
