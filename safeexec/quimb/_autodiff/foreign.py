"""Functions that the engine does not look into. XLA runs them, and JAX differentiates them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.graph import Node

ArrayType = tuple[tuple[int, ...], Any]


@dataclass(frozen=True)
class Foreign:
    """The params of a "foreign" node. Functions with one `identity` do the same thing."""

    identity: Hashable
    function: Callable[..., Sequence[Any]] = field(compare=False)
    results: Sequence[ArrayType] = field(compare=False)
    #: If `function` is the forward pass of a function with custom rules, that function.
    original: Callable[..., Sequence[Any]] | None = field(default=None, compare=False)


def call(foreign: Foreign, inputs: Sequence[Node]) -> list[Node]:
    return ops.several("foreign", foreign, inputs, foreign.results)


def _of_some(
    function: Callable[..., Sequence[Any]], arguments: Sequence[Any], chosen: Sequence[int]
) -> Callable[..., Sequence[Any]]:
    def partially(*values: Any) -> Sequence[Any]:
        replaced = dict(zip(chosen, values, strict=True))
        return function(*(replaced.get(at, argument) for at, argument in enumerate(arguments)))

    return partially


def as_differentiated(foreign: Foreign, moving: tuple[int, ...]) -> Foreign:
    """The forward pass of a function whose arguments `moving` get cotangents. A custom rule has its own."""

    def forward(*arguments: Any) -> Any:
        return jax.vjp(_of_some(foreign.function, arguments, moving), *(arguments[at] for at in moving))[0]

    return Foreign((foreign.identity, moving), forward, foreign.results, foreign.function)


def pull_back(
    node: Node, incoming: Mapping[int, Node], moving: tuple[int, ...], *, is_first: bool
) -> list[Node]:
    """The cotangents of the inputs `moving`. Results with no cotangent are left out, not given zeros.

    As in JAX, the first derivative follows a custom rule, and the second differentiates that rule.
    """
    foreign, count, reached = node.params, len(node.inputs), tuple(sorted(incoming))

    def reached_results(*arguments: Any) -> list[Any]:
        results = ((is_first and foreign.original) or foreign.function)(*arguments)
        return [results[at] for at in reached]

    def backward(*arguments: Any) -> Any:
        function = _of_some(reached_results, arguments[:count], moving)
        return jax.vjp(function, *(arguments[at] for at in moving))[1](list(arguments[count:]))

    results = [(node.inputs[at].shape, node.inputs[at].dtype) for at in moving]
    inputs = [*node.inputs, *(incoming[at] for at in reached)]
    return call(Foreign((foreign.identity, moving, reached, is_first), backward, results), inputs)
