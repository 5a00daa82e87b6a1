"""Reverse-mode differentiation, which adds the backward pass to the graph as more nodes.

The backward pass is made of operations that have derivatives themselves, so it can be differentiated again.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.graph import ancestors, passes_derivatives
from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table import TABLE, jax_rules
from safeexec.quimb._autodiff.table.row import Piece


class _Cotangents:
    """The contributions that have reached each node so far."""

    def __init__(self) -> None:
        self._whole: dict[Node, Node] = {}
        # Pieces wait for each other, so that n slices of one array do not cost n arrays of zeros.
        self._pieces: dict[Node, list[Piece]] = defaultdict(list)

    def add(self, node: Node, cotangent: Node | Piece | None) -> None:
        if isinstance(cotangent, Piece):
            self._pieces[node].append(cotangent)
        elif cotangent is not None:
            earlier = self._whole.get(node)
            self._whole[node] = cotangent if earlier is None else ops.elementwise("add", earlier, cotangent)

    def total(self, node: Node) -> Any:
        """None if nothing has reached the node, and a dictionary if it has several results."""
        if pieces := self._pieces.pop(node, None):
            if node.results:
                return dict(pieces)
            self.add(node, ops.assemble(node.shape, pieces))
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
            found.add(output, cotangents[at] if cotangents else ops.full_like(output, 1, output.shape))
    for node in reversed(nodes):
        if (g := found.total(node)) is None:
            continue
        derivative: Any = TABLE[node.op].derivative
        if not is_first and node.op == "rule" and node.params.is_followed_once:
            derivative = jax_rules.past_rule
        chosen = [at for at, x in enumerate(node.inputs) if x in moving]
        for at, cotangent in zip(chosen, derivative(node, g, chosen), strict=True):
            found.add(node.inputs[at], cotangent)
    return [found.total(node) or ops.full_like(node, 0, node.shape) for node in inputs]


def hessian_product(gradient: Node, x: Node, direction: Node) -> Node:
    """The derivative of `gradient` as `x` moves in `direction`.

    With `stop_gradient` the Hessian need not be symmetric, so this is forward mode: the transpose of the
    pullback. The pullback is linear, so it can be built for any cotangent.
    """
    placeholder = ops.stop_gradient(direction)
    pulled = gradients([gradient], [x], [placeholder], is_first=False)
    return gradients(pulled, [placeholder], [direction], is_first=False)[0]
