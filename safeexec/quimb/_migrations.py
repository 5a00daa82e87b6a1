"""Converts the optimisers, results and checkpoints that earlier releases stored to today's form.

The table of moved names is in `_serialize/migrations.py`. This half needs quimb, which `loads` must not
import for other data.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import quimb.tensor as qtn
from quimb.tensor.optimize import (
    Vectorizer,
    convert_raw_arrays,
    convert_variables_to_numpy,
    inject_variables,
    variable_finder,
)
from quimb.utils import tree_flatten, tree_map

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.gates import consecutive
from safeexec.quimb._compat import OptimizerBase, network_in
from safeexec.quimb._energy.expectation import terms_read
from safeexec.quimb._hamiltonian.forms import Chain, Product, Summand, read_terms

__all__ = ["Fields", "Vectorizer"]

_PUBLIC = "norm_fn loss_constants loss_kwargs tags shared_tags constant_tags loss_target progbar callback"
_REBUILT = """handler vectorizer loss_fn _autodiff_backend _bounds _expectation _method _multiloss _n _network
_optimizer _pbar _sources _tn_opt _variables"""


class Fields:
    """Stands for a private class of an earlier release, and holds the attributes that were stored for it."""


def _circuit_at(variables: Any, point: Array) -> Any:
    """`_values` had an array for each gate number, tuple of numbers and name, in the order of the point."""
    windows, values = consecutive([old.size for old in variables._values.values()]), {}
    for (key, old), window in zip(variables._values.items(), windows, strict=True):
        for one in key if isinstance(key, tuple) else [key]:
            values[one] = point[window].reshape(old.shape if isinstance(key, str) else -1).copy()
    return Ansatz(variables._ansatz.circuit).rebuilt(values)


def sweep_result(state: dict[str, Any]) -> dict[str, Any]:
    """A stored `SweepResult`'s attributes, as they are today."""
    if "_variables" not in state:
        return state
    run = state["_state"]
    found = {
        "circuit": _circuit_at(state["_variables"], run.point),
        "losses": state["_all_losses"][: run.updates + 1],
    }
    replaced = "_variables", "_state", "_all_losses"
    return found | {name: value for name, value in state.items() if name not in replaced}


def _constants_in_use(given: dict[str, Any], objective: Any) -> dict[str, Any] | None:
    """The user's own constants where they are unchanged, since those in use were rounded for JAX."""

    def arrays(constant: Any) -> list[Array]:
        found: list[Array] = []

        def note(array: Any) -> Any:
            found.append(np.asarray(array))
            return array

        for leaf in tree_flatten(constant):
            convert_raw_arrays(leaf, note)
        return found

    def chosen(name: str, used: Any) -> Any:
        now, then = arrays(given.get(name)), arrays(used)
        pairs = zip(now, then, strict=False)
        if len(now) == len(then) and all(np.array_equal(a.astype(b.dtype), b) for a, b in pairs):
            return given[name]
        return tree_map(lambda leaf: convert_raw_arrays(leaf, np.asarray), used)

    return objective and {name: chosen(name, used) for name, used in objective.constants.items()}


def _is_hermitian(summand: Summand) -> bool:
    operator = summand.operator
    if isinstance(operator, Product):
        return not (operator.coefficient.imag or np.imag(operator.factors).any())
    if isinstance(operator, Chain):
        return all(np.array_equal(array, array.conj().mT) for array in operator.arrays)
    return len(operator.shape) == 2 and not abs(operator - operator.conj().T).max()


def _terms_as_read(arguments: dict[str, Any]) -> dict[Any, Any]:
    """For each `Expectation` whose terms would be refused or placed differently today, what they meant.

    The release took the Hermitian part of nearly Hermitian terms, and placed a builder's sites in its order.
    """
    found = {}
    for loss, terms in terms_read(arguments).items():
        given = read_terms(terms)
        order = given.order or []
        sites = list(getattr(network_in(arguments["tn"]), "sites", range(len(order))))
        moved = dict(zip(order, sites, strict=True)) if order != sites and set(order) == set(sites) else {}
        if moved or not all(map(_is_hermitian, given.summands)):
            summands = [
                one._replace(where=tuple(map(moved.get, one.where)) if moved else one.where, epsilon=1.0)
                for one in given.summands
            ]
            found[loss] = given._replace(summands=summands)
    return found


def optimizer(state: dict[str, Any]) -> dict[str, Any]:
    """A stored `TNOptimizer`'s state, as it is today."""
    if "vectorizer" not in state:
        return state
    old: Any = object.__new__(OptimizerBase)
    vars(old).update(state)
    vector, handler = old.vectorizer.vector, vars(old.handler)
    if variables := state.get("_variables"):
        target, vector = _circuit_at(variables, np.roll(vector, -variables.named)), None
    else:
        target = inject_variables(old.vectorizer.unpack(), old._tagged_target)
        if state.get("_network") is not None:  # Its constants were not rounded for JAX.
            moved, target = target, old._network.copy()
            for tensor, new in zip(target, moved, strict=True):
                if any(map(variable_finder.match, new.tags)):
                    tensor.set_params(new.get_params())
        if isinstance(target, qtn.TensorNetwork):
            target.drop_tags([tag for tag in target.tags if variable_finder.match(tag)])
        target = tree_map(convert_variables_to_numpy, target)

    def as_given(loss: Any) -> Any:
        """The loss without the constants that quimb had bound to it."""
        bound = old.loss_constants.keys() | old.loss_kwargs.keys()
        keywords = {name: value for name, value in loss.keywords.items() if name not in bound}
        return functools.partial(loss.func, *loss.args, **keywords) if loss.args or keywords else loss.func

    arguments = {name: state[name] for name in _PUBLIC.split()}
    arguments |= {name: handler[name] for name in ("executor", "jit_fn", "device") if name in handler}
    arguments |= {
        "tn": target,
        "loss_fn": tree_map(as_given, old.loss_fn),
        "optimizer": old.optimizer,
        "autodiff_backend": old._backend_name,
        "cache": handler.get("cache", handler.get("_store", True)) is not None,
    }
    progress = old._progress()
    known = {*arguments, *progress, *_REBUILT.split()}
    added = {name: value for name, value in state.items() if name not in known}
    return {
        "arguments": arguments,
        "vector": vector,
        "progress": progress,
        "sources": state.get("_sources", ()),
        "constants": _constants_in_use(state["loss_constants"], handler.get("_objective")),
        "terms": _terms_as_read(arguments),
        "attributes": added,
    }


def objective_of_checkpoint_1(
    run: Any, variables: Variables, search: Any, digest: Callable[[object], str]
) -> float | None:
    """The objective at a checkpoint's point, or None if it is of another problem.

    Format 1 holds no digest of the problem, only its objective at that point and at a fixed one.
    """
    loss = search.goal.loss
    layout = [len(variables.ansatz.sites), loss.is_fit, variables.movable, variables.names, *variables.shared]
    if run["layout"] != digest(layout):
        return None
    probe = search.objective(0.5 + 0.4 * np.sin(np.arange(len(variables.start)) ** 2.0))[0]
    objective, goal = search.objective(np.array(run["point"]))[0], search.goal
    # Its writer took what was unitary or normalised in single precision to be exactly so, and ran a user's
    # function in the precision that JAX was set to.
    is_exact = abs((goal.norm or 0) - 1) < 1e-11 and all(one.span is not None for one in loss.gates.families)
    for found, stored in ((probe, run["probe"]), (objective, run["objective"])):
        size = max(goal.scale, abs(found - loss.constant))
        allowed = (1e-10 if is_exact else 1e-5) * size + 1e-13 * abs(found)
        if abs(found - stored) > allowed:
            return None
    return float(objective)
