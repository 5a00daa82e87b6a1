"""Converts the optimisers, results and checkpoints that earlier releases stored to today's form.

The table of moved names is in `_serialize/migrations.py`. This half needs quimb, which `loads` must not
import for other data.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import quimb.tensor as qtn
from quimb.tensor.optimize import Vectorizer, convert_variables_to_numpy, inject_variables, variable_finder
from quimb.utils import tree_map

from safeexec.quimb._arrays import Array
from safeexec.quimb._circuit.ansatz import Ansatz
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.gates import consecutive
from safeexec.quimb._compat import OptimizerBase
from safeexec.quimb._sweep.search import Search

__all__ = ["Fields", "Vectorizer"]

_PUBLIC = "norm_fn loss_constants loss_kwargs tags shared_tags constant_tags loss_target progbar callback"
_REBUILT = "handler vectorizer loss_fn"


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
    return found | {name: value for name, value in state.items() if not name.startswith("_")}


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
    added = {name: value for name, value in state.items() if name not in known and not name.startswith("_")}
    return {
        "arguments": arguments,
        "vector": vector,
        "progress": progress,
        "sources": state.get("_sources", ()),
        "terms": {},
        "attributes": added,
    }


def objective_of_checkpoint_1(
    run: Any, variables: Variables, search: Search, digest: Callable[[object], str]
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
    return objective
