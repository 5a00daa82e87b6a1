"""The user's losses as a function of the variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import quimb.tensor as qtn
from quimb.tensor.optimize import ArrayInfo, convert_raw_arrays, inject_variables, variable_finder
from quimb.utils import tree_flatten, tree_map, tree_unflatten

from safeexec.quimb._arrays import own_copy


def copied(target: Any) -> Any:
    """A copy that shares only the arrays."""
    return tree_map(lambda part: part.copy() if hasattr(part, "set_params") else part, target)


def snapshot(constant: Any) -> Any:
    """A copy that the user's later changes in place do not reach."""
    return convert_raw_arrays(constant, own_copy)


def _on_device(array: Any) -> Any:
    """`jax.numpy.asarray` would compile a copy for each shape."""
    return jax.device_put(np.array(array)) if isinstance(array, np.ndarray) else jax.numpy.asarray(array)


def _in_jax(value: Any) -> Any:
    if value is None or isinstance(value, jax.Array):
        return value
    return convert_raw_arrays(value, _on_device)


@dataclass(frozen=True)
class Objective:
    target: Any
    #: The variables' pytree, with an `ArrayInfo` for each array.
    layout: Any
    norm_fn: Callable[[Any], Any]
    losses: Sequence[Callable[..., Any]]
    constants: dict[str, Any]
    options: dict[str, Any]

    @property
    def infos(self) -> list[Any]:
        return list(tree_flatten(self.layout))

    def with_jax_constants(self) -> "Objective":
        """The constants as JAX's arrays. That rounds them to the precision in force, so it is done late."""
        if isinstance(self.target, qtn.TensorNetwork):
            target = self.target.copy()
            for tensor in target:
                if not any(map(variable_finder.match, tensor.tags)):
                    tensor.modify(apply=_on_device)
        else:
            target = tree_map(lambda x: _in_jax(x) if hasattr(x, "apply_to_arrays") else x, self.target)
        return replace(self, target=target, constants=tree_map(_in_jax, self.constants))

    def inject(self, arrays: Sequence[Any]) -> Any:
        variables = tree_unflatten(arrays, self.layout, lambda leaf: isinstance(leaf, ArrayInfo))
        # quimb copies a tensor network, but writes into the parts of any other target.
        target = self.target if isinstance(self.target, qtn.TensorNetwork) else copied(self.target)
        return inject_variables(variables, target)

    def keywords(self) -> dict[str, Any]:
        # A parametrised constant remembers its data, which must not be a tracer of an earlier trace.
        return {**copied(self.constants), **self.options}

    def one_by_one(self) -> list["Objective"]:
        return [replace(self, losses=[loss]) for loss in self.losses]

    def __call__(self, arrays: Sequence[Any]) -> Any:
        """The sum of the losses, computed just as quimb does."""
        arrays = [jax.numpy.asarray(array) for array in arrays]
        return sum(loss(self.norm_fn(self.inject(arrays)), **self.keywords()) for loss in self.losses)
