"""Reverse-mode differentiation, which adds the backward pass to the graph as more nodes.

Cotangents follow JAX's convention and its choices at kinks and ties. The backward pass is made of ops that
have rules themselves, so it can be differentiated again.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from safeexec.quimb._autodiff import decompositions, foreign, ops
from safeexec.quimb._autodiff.graph import Node, ancestors


@functools.cache
def is_inexact(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def _unbroadcast(cotangent: Node, x: Node) -> Node:
    if cotangent.shape == x.shape:
        return cotangent
    padded = (1,) * (cotangent.ndim - x.ndim) + x.shape
    return ops.reshape(ops.sum(cotangent, [axis for axis, size in enumerate(padded) if size == 1]), x.shape)


def _unreduced(x: Node, node: Node) -> Node:
    """`x`, shaped as the reduction `node`, with the reduced axes back at length 1."""
    return ops.reshape(
        x, [1 if axis in node.params else size for axis, size in enumerate(node.inputs[0].shape)]
    )


def _nonzero(x: Node) -> Node:
    return ops.where(ops.arithmetic("ne", x, 0), x, 1)


def _abs(node: Node, g: Node, at: int) -> Node:
    (x,) = node.inputs
    if x.dtype.kind == "c":
        return g * (ops.conj(x) / _nonzero(node))
    return ops.where(ops.arithmetic("ge", x, 0), g, -g)


def _pow(node: Node, g: Node, at: int) -> Node:
    x, y = node.inputs
    return g * (ops.elementwise("log", _nonzero(x)) * node if at else y * ops.elementwise("pow", x, y - 1))


def _atan2(node: Node, g: Node, at: int) -> Node:
    x, y = node.inputs
    return g * ((-x if at else y) / (x * x + y * y))


def _extreme(node: Node, g: Node, at: int) -> Node:
    own, other = (ops.convert(ops.elementwise("eq", node.inputs[i], node), g.dtype) for i in (at, 1 - at))
    return g * (own / (other + 1))


def _reduce_extreme(node: Node, g: Node, at: int) -> Node:
    chosen = ops.convert(ops.elementwise("eq", node.inputs[0], _unreduced(node, node)), g.dtype)
    return chosen * _unreduced(g / ops.sum(chosen, node.params), node)


def _select(node: Node, g: Node, at: int) -> Node:
    zero = ops.full_like(g, 0)
    return ops.where(node.inputs[0], *((g, zero) if at == 1 else (zero, g)))


def _contract(node: Node, g: Node, at: int) -> Node:
    labels = node.params
    params = labels[2], labels[1 - at], labels[at], labels[3]
    return ops.product(g, node.inputs[1 - at], params, node.inputs[at].shape)


def _take(node: Node, g: Node, at: int) -> Node:
    x, indices = node.inputs
    return g.graph.add("put", x.shape, (g, indices), x.shape, g.dtype)


#: `(node, its cotangent, which input) -> that input's cotangent`, which may still be broadcast.
_RULES: dict[str, Callable[[Node, Node, int], Node]] = {
    "abs": _abs,
    "add": lambda node, g, at: g,
    "assemble": lambda node, g, at: ops.sliced(g, node.params[1][at]),
    "atan2": _atan2,
    "broadcast": lambda node, g, at: g,
    "complex": lambda node, g, at: -ops.imag(g) if at else ops.real(g),
    "conj": lambda node, g, at: ops.conj(g),
    "contract": _contract,
    "convert": lambda node, g, at: ops.convert(g, node.inputs[0].dtype),
    "cos": lambda node, g, at: -(g * ops.elementwise("sin", *node.inputs)),
    "div": lambda node, g, at: -(g / node.inputs[1] * node) if at else g / node.inputs[1],
    "exp": lambda node, g, at: g * node,
    "expm1": lambda node, g, at: g * (node + 1),
    "imag": lambda node, g, at: ops.make_complex(ops.full_like(g, 0), -g),
    "log": lambda node, g, at: g / node.inputs[0],
    "log1p": lambda node, g, at: g / (node.inputs[0] + 1),
    "max": _extreme,
    "min": _extreme,
    "mul": lambda node, g, at: g * node.inputs[1 - at],
    "neg": lambda node, g, at: -g,
    "pow": _pow,
    "put": lambda node, g, at: ops.take(g, node.inputs[1].data),
    "real": lambda node, g, at: ops.convert(g, node.inputs[0].dtype),
    "reduce_max": _reduce_extreme,
    "reduce_min": _reduce_extreme,
    "reshape": lambda node, g, at: ops.reshape(g, node.inputs[0].shape),
    "select": _select,
    "sin": lambda node, g, at: g * ops.elementwise("cos", *node.inputs),
    "sqrt": lambda node, g, at: g * (0.5 / node),
    "sub": lambda node, g, at: -g if at else g,
    "sum": lambda node, g, at: ops.broadcast(_unreduced(g, node), node.inputs[0].shape),
    "take": _take,
    "tanh": lambda node, g, at: (g + g * node) * (1 - node),
    "transpose": lambda node, g, at: ops.transpose(g, sorted(range(g.ndim), key=node.params.__getitem__)),
}
_WITHOUT_DERIVATIVE = frozenset({"sign", "stop_gradient"})
_SEVERAL_RESULTS = frozenset({"foreign", *decompositions.GRADIENTS})


def passes_derivatives(node: Node) -> bool:
    return node.op in _SEVERAL_RESULTS or (node.op not in _WITHOUT_DERIVATIVE and is_inexact(node.dtype))


def concatenated_ranges(node: Node) -> list[tuple[range, ...]]:
    """Where each input of a "concatenate" node lies in it."""
    axis, whole = node.params, tuple(map(range, node.shape))
    bounds = itertools.accumulate((piece.shape[axis] for piece in node.inputs), initial=0)
    return [(*whole[:axis], range(*pair), *whole[axis + 1 :]) for pair in itertools.pairwise(bounds)]


class _Cotangents:
    """The contributions that have reached each node so far."""

    def __init__(self) -> None:
        self._whole: dict[Node, Node] = {}
        # Those of slices wait for each other, so that n slices of one array do not cost n arrays of zeros.
        self.pieces: dict[Node, list[tuple[tuple[range, ...], Node]]] = defaultdict(list)
        self.of_results: dict[Node, dict[int, Node]] = defaultdict(dict)

    def add(self, node: Node, cotangent: Node) -> None:
        earlier = self._whole.get(node)
        self._whole[node] = cotangent if earlier is None else ops.elementwise("add", earlier, cotangent)

    def total(self, node: Node) -> Node | None:
        if node in self.pieces:
            self.add(node, ops.assemble(node.shape, self.pieces.pop(node)))
        return self._whole.get(node)


def gradients(
    outputs: Sequence[Node],
    inputs: Iterable[Node],
    cotangents: Sequence[Node] | None = None,
    *,
    is_first: bool = True,
) -> list[Node]:
    """The cotangents of `inputs`, given those of `outputs`, which default to ones.

    `inputs` may be any nodes but constants. `is_first` says that `outputs` are not derivatives already.
    """
    inputs = list(inputs)
    moving, nodes = set(inputs), []
    for node in ancestors(outputs):
        if not moving.isdisjoint(node.inputs) and passes_derivatives(node):
            moving.add(node)
            nodes.append(node)
    found = _Cotangents()
    for at, output in enumerate(outputs):
        if output in moving:
            found.add(
                output, ops.full_like(output, 1, output.shape) if cotangents is None else cotangents[at]
            )
    for node in reversed(nodes):
        if node.op in _SEVERAL_RESULTS:
            _pull_back_results(node, found, moving, is_first)
        elif (g := found.total(node)) is None:
            continue
        elif node.op == "slice":
            found.pieces[node.inputs[0]].append((node.params, g))
        elif node.op == "result":
            found.of_results[node.inputs[0]][node.params] = g
        elif node.op == "concatenate":
            for x, ranges in zip(node.inputs, concatenated_ranges(node), strict=True):
                if x in moving:
                    found.add(x, ops.sliced(g, ranges))
        else:
            for at, x in enumerate(node.inputs):
                if x in moving:
                    found.add(x, _unbroadcast(_RULES[node.op](node, g, at), x))
    return [found.total(node) or ops.full_like(node, 0, node.shape) for node in inputs]


def _pull_back_results(node: Node, found: _Cotangents, moving: set[Node], is_first: bool) -> None:
    incoming = found.of_results.pop(node, None)
    if incoming and node.op == "foreign":
        chosen = tuple(at for at, x in enumerate(node.inputs) if x in moving)
        for at, cotangent in zip(
            chosen, foreign.pull_back(node, incoming, chosen, is_first=is_first), strict=True
        ):
            found.add(node.inputs[at], cotangent)
    elif incoming:
        found.add(node.inputs[0], decompositions.pull_back(node, incoming))


def hessian_product(gradient: Node, x: Node, direction: Node) -> Node:
    """The derivative of `gradient` as `x` moves in `direction`.

    With `stop_gradient` the Hessian need not be symmetric, so this is forward mode: the transpose of the
    pullback. The pullback is linear, so it can be built for any cotangent.
    """
    placeholder = ops.stop_gradient(direction)
    pulled = gradients([gradient], [x], [placeholder], is_first=False)
    return gradients(pulled, [placeholder], [direction], is_first=False)[0]
