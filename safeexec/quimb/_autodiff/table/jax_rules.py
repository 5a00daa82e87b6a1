"""Operations whose derivative is JAX's own: the engine traces JAX's rule, and reads that like any code.

The params of their nodes are a `Call`, which the reader makes.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table.row import Operation


@dataclass(frozen=True)
class Call:
    """One equation of a jaxpr. Calls with the same `identity` do the same thing."""

    identity: Hashable
    #: The equation as a JAX function of its inputs.
    function: Callable[..., Sequence[Any]] = field(compare=False)
    #: `(inputs, cotangents of results, positions of inputs)` gives those inputs' cotangents.
    pull_back: Callable[..., Sequence[Node | None]] = field(compare=False)
    params: Mapping[str, Any] = field(compare=False)
    #: Whether it is known that the derivative is linear in the cotangent. A `custom_vjp` may clip it.
    is_linear: bool = True
    #: If so, only the first derivative uses the rule. As in JAX, the second differentiates its forward pass.
    is_followed_once: bool = False


@dataclass(frozen=True)
class NumpyValue:
    """The value of an operation that is one of JAX's primitives."""

    function: Callable[..., Any]

    @functools.cached_property
    def _names(self) -> list[str] | None:
        """None if it takes every keyword."""
        parameters = inspect.signature(self.function).parameters.values()
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            return None
        return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]

    def bound(self, call: Call) -> Callable[..., Any]:
        """A function of the arrays alone, which can be pickled without the call."""
        names = call.params if self._names is None else self._names
        return functools.partial(self.function, **{name: call.params[name] for name in names})

    def __call__(self, xp: Any, node: Node, *arrays: Any) -> Any:
        return as_list(self.bound(node.params)(*arrays)) if xp is np else node.params.function(*arrays)


def as_list(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _derivative(node: Node, g: Mapping[int, Node], chosen: Sequence[int]) -> Sequence[Node | None]:
    return node.params.pull_back(node.inputs, g, tuple(chosen))  # type: ignore[no-any-return]


def _rule_derivative(node: Node, g: Mapping[int, Node], chosen: Sequence[int]) -> list[Node | None]:
    arguments = node.inputs[: -len(node.results)]
    own = tuple(at for at in chosen if at < len(arguments))
    return [*(node.params.pull_back(arguments, g, own) if own else ()), *[None] * (len(chosen) - len(own))]


def past_rule(node: Node, g: Mapping[int, Node], chosen: Sequence[int]) -> list[Node | None]:
    """The derivative of a "rule" node when the rule is not followed."""
    return [g.get(at - len(node.inputs) + len(node.results)) for at in chosen]


def numpy_name(primitive: str) -> str:
    return f"jax.{primitive}"


def numpy_rows(kinds: str, **functions: Callable[..., Any]) -> dict[str, Operation]:
    """Rows for primitives that NumPy computes as they stand, by the primitives' names.

    A function takes the arrays, and by keyword those of the primitive's params that it names. It returns a
    list if there are several results.
    """
    return {
        numpy_name(name): Operation(kinds=kinds, value=NumpyValue(function), derivative=_derivative)
        for name, function in functions.items()
    }


ROWS = {
    # XLA runs it.
    "foreign": Operation(value=None, derivative=_derivative),
    # A function with a custom derivative. Its inputs are the function's arguments, and then its results.
    "rule": Operation(
        value=lambda xp, node, *inputs: inputs[-len(node.results) :],
        derivative=_rule_derivative,
        is_view=True,
    ),
}
