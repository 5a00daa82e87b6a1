"""The user's losses as functions of a flat list of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import quimb.tensor as qtn
from quimb.tensor.optimize import ArrayInfo, inject_variables
from quimb.utils import tree_flatten, tree_map, tree_unflatten

from safeexec.quimb import _compat
from safeexec.quimb._engine.nodes import Value, read_terms
from safeexec.quimb._engine.running import Window


class _Evaluated:
    """A parametrising function that has been traced for one set of parameters, and remembers the result.

    Conjugating or reshaping a parametrised tensor makes quimb call its function again, in every term.
    """

    def __init__(self, tensor: Any) -> None:
        self._function, self._params, self._result = tensor.fn, tensor.params, tensor.data

    def __call__(self, params: Any) -> Any:
        return self._result if params is self._params else self._function(params)


def _evaluate_gates(target: Any) -> None:
    for part in tree_flatten(target):
        for tensor in _compat.network_inside(part) or ():
            if isinstance(tensor, qtn.PTensor):
                _compat.set_parametrising_function(tensor, _Evaluated(tensor))


def _copy(target: Any) -> Any:
    return tree_map(lambda part: part.copy() if hasattr(part, "set_params") else part, target)


def _is_plain_tree(target: Any) -> bool:
    """Whether `_copy` gives a term a target that it may change without the next term seeing it."""
    parts = tree_flatten(target)
    return all(isinstance(part, jax.Array) or _compat.network_inside(part) is not None for part in parts)


@dataclass(frozen=True)
class Problem:
    target: Any
    #: The variables' pytree, with an `ArrayInfo` for each array.
    layout: Any
    norm_fn: Callable[[Any], Any]
    losses: Sequence[Callable[..., Any]]
    constants: dict[str, Any]
    options: dict[str, Any]

    def _inject(self, arrays: Sequence[Any]) -> Any:
        variables = tree_unflatten(arrays, self.layout, lambda leaf: isinstance(leaf, ArrayInfo))
        # quimb copies a tensor network, but writes into the parts of any other target.
        target = self.target if isinstance(self.target, qtn.TensorNetwork) else _copy(self.target)
        return inject_variables(variables, target)

    def _keywords(self) -> dict[str, Any]:
        # A parametrised constant remembers its data, which must not be a tracer of an earlier trace.
        return {**_copy(self.constants), **self.options}

    def terms(self) -> list["Problem"]:
        return [replace(self, losses=[loss]) for loss in self.losses]

    def __call__(self, arrays: Sequence[Any], constants: Sequence[Any]) -> Any:
        """The sum of the losses, computed just as quimb does."""
        arrays = [jax.numpy.asarray(array) for array in arrays]
        return sum(loss(self.norm_fn(self._inject(arrays)), **self._keywords()) for loss in self.losses)

    def trace(self, windows: Sequence[Window], on_term: Callable[[], object]) -> list[Value]:
        """Trace all losses at once, building the gates and applying `norm_fn` only once."""

        def prepare(arrays: Sequence[Any]) -> Any:
            target = self._inject(arrays)
            _evaluate_gates(target)
            return self.norm_fn(target)

        def all_losses(*arrays: Any) -> list[Any]:
            target, keywords = prepare(arrays), self._keywords()
            reusable = _is_plain_tree(target)
            values = []
            for remaining, loss in zip(reversed(range(len(self.losses))), self.losses, strict=True):
                own = _copy(target) if reusable and remaining else target
                values.append(jax.numpy.asarray(loss(own, **keywords)))
                if remaining and not reusable:
                    target = prepare(arrays)
                on_term()
            return values

        types = [jax.ShapeDtypeStruct(window.shape, window.dtype) for window in windows]
        return read_terms(jax.make_jaxpr(all_losses)(*types))
