"""What a row of the table holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.ops import Node

#: `(equation of a jaxpr, *inputs)` gives the results, or None to leave this equation to JAX.
Reading = Callable[..., Node | Sequence[Node] | None]
#: `(numpy or jax.numpy, node, *arrays)`. Of the node it may use `params`, `shape`, `dtype` and `results`.
Value = Callable[..., Any]


class Piece(NamedTuple):
    """The cotangent of part of a node: of the slice with these ranges, or of the result with this number."""

    where: Any
    cotangent: Node


#: `(node, its cotangent, positions of inputs)` gives those inputs' cotangents, with None for zero. A node
#: with several results has a dictionary of cotangents, by the numbers of the results that have one.
#: Cotangents follow JAX's convention for complex numbers, and its choices at kinks and ties.
Derivative = Callable[[Node, Any, Sequence[int]], Sequence[Node | Piece | None]]


@dataclass(frozen=True, kw_only=True)
class Operation:
    #: How each of JAX's primitives that becomes this operation is read.
    reads: Mapping[str, Reading] = field(default_factory=dict)
    #: The kinds of dtype, in NumPy's letters, that such a primitive's first operand may have.
    kinds: str = "biufc"
    value: Value | None
    #: None if the result is constant wherever it is differentiable.
    derivative: Derivative | None
    #: Whether it only says where elements lie, and so takes neither time nor memory.
    is_view: bool = False
    #: About how long a node takes, if its size does not say. Such work is never repeated in several parts.
    nanoseconds: Callable[[Node], float] | None = None
    #: For an elementwise operation, the function of C's maths library that computes it on real numbers.
    libm: str | None = None


def result_of(equation: Any) -> Any:
    return equation.outvars[0].aval


def by_input(rule: Callable[[Node, Node, int], Node]) -> Derivative:
    """From `rule(node, cotangent, position)`, whose result may still be broadcast."""
    return lambda node, g, chosen: [_unbroadcast(rule(node, g, at), node.inputs[at]) for at in chosen]


def _unbroadcast(cotangent: Node, x: Node) -> Node:
    if cotangent.shape == x.shape:
        return cotangent
    padded = (1,) * (cotangent.ndim - x.ndim) + x.shape
    return ops.reshape(ops.sum(cotangent, [axis for axis, size in enumerate(padded) if size == 1]), x.shape)
