"""Operations that arrange an array's elements, and those that sum or search along its axes."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table.jax_rules import numpy_rows
from safeexec.quimb._autodiff.table.row import Operation, Piece, by_input, result_of
from safeexec.quimb._blas import one_blas_thread

#: Up to this many multiplications, a product takes less time than holding BLAS to one thread does.
_SMALL_PRODUCT = 4096


def _read_broadcast(equation: Any, x: Node) -> Node | None:
    shape, positions = result_of(equation).shape, equation.params["broadcast_dimensions"]
    sizes = dict(zip(positions, x.shape, strict=True))
    if list(positions) != sorted(positions):  # JAX's gradient of this is not that of a transpose
        return None
    return ops.broadcast(ops.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _read_tile(equation: Any, x: Node) -> Node:
    pairs = zip(equation.params["reps"], x.shape, strict=True)
    spaced = ops.reshape(x, [size for length in x.shape for size in (1, length)])
    repeated = ops.broadcast(spaced, [size for pair in pairs for size in pair])
    return ops.reshape(repeated, result_of(equation).shape)


def _read_reshape(equation: Any, x: Node) -> Node:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return ops.reshape(x if order is None else ops.transpose(x, order), result_of(equation).shape)


def _transpose_rule(node: Node, g: Node, at: int) -> Node:
    return ops.transpose(g, sorted(range(g.ndim), key=node.params.__getitem__))


def _read_slice(equation: Any, x: Node) -> Node:
    params = equation.params
    steps = params["strides"] or [1] * x.ndim
    return ops.sliced(x, tuple(map(range, params["start_indices"], params["limit_indices"], steps)))


def _read_split(equation: Any, x: Node) -> list[Node]:
    before, stops = (slice(None),) * equation.params["axis"], np.cumsum(equation.params["sizes"]).tolist()
    return [x[(*before, slice(start, stop))] for start, stop in zip([0, *stops], stops, strict=False)]


def _read_unstack(equation: Any, x: Node) -> list[Node]:
    axis = equation.params["axis"]
    return [x[(*[slice(None)] * axis, at)] for at in range(x.shape[axis])]


def _slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop if each.stop >= 0 else None, each.step) for each in ranges)


def concatenated_ranges(node: Node) -> list[tuple[range, ...]]:
    """Where each input of a "concatenate" node lies in it."""
    axis, whole = node.params, tuple(map(range, node.shape))
    bounds = itertools.accumulate((piece.shape[axis] for piece in node.inputs), initial=0)
    return [(*whole[:axis], range(*pair), *whole[axis + 1 :]) for pair in itertools.pairwise(bounds)]


def _concatenate_derivative(node: Node, g: Node, chosen: Sequence[int]) -> list[Node]:
    ranges = concatenated_ranges(node)
    return [ops.sliced(g, ranges[at]) for at in chosen]


def _read_pad(equation: Any, x: Node, fill: Node) -> Node:
    shape, kept, places = result_of(equation).shape, [], []
    for size, whole, (low, _, gap) in zip(x.shape, shape, equation.params["padding_config"], strict=True):
        everywhere = range(low, low + size * (gap + 1), gap + 1)  # negative padding cuts some of these off
        first, last = (min(size, len(range(low, edge, gap + 1))) for edge in (0, whole))
        kept.append(range(first, last))
        places.append(everywhere[first:last])
    x = ops.sliced(x, tuple(kept))
    if not x.size:
        return ops.broadcast(fill, shape)
    padded = ops.assemble(shape, [(tuple(places), x)])
    if fill.data is not None and not any(fill.data.tobytes()):
        return padded
    is_inside = np.zeros(shape, bool)
    is_inside[_slices(places)] = True
    return ops.where(x.graph.constant(is_inside), padded, fill)


def _assemble(xp: Any, node: Node, *pieces: Any) -> Any:
    """The first piece is copied, since adding it to zero would change the sign of a zero."""
    total = xp.zeros(node.shape, node.dtype)
    for number, (where, piece) in enumerate(zip(map(_slices, node.params[1]), pieces, strict=True)):
        piece = total[where] + piece if number else piece
        if xp is np:
            total[where] = piece
        else:
            total = total.at[where].set(piece)
    return total


@lru_cache(4096)
def _labels(dimension_numbers: Any, left_ndim: int, right_ndim: int) -> tuple[tuple[int, ...], ...]:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    partners = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    right = tuple(partners.get(axis, left_ndim + axis) for axis in range(right_ndim))
    rows = [axis for axis in range(left_ndim) if axis not in right]
    columns = [label for label in right if label >= left_ndim]
    return tuple(range(left_ndim)), right, (*left_batch, *rows, *columns)


def _read_dot_general(equation: Any, x: Node, y: Node) -> Node | None:
    result, precision = result_of(equation), equation.params["precision"]
    if not (precision is None or isinstance(precision, tuple)) or result.dtype.kind not in "fc":
        return None
    if not x.dtype == y.dtype == result.dtype:
        if not all(each.dtype.kind in "fc" and np.can_cast(each.dtype, result.dtype) for each in (x, y)):
            return None
        x, y = ops.convert(x, result.dtype), ops.convert(y, result.dtype)
    labels = _labels(equation.params["dimension_numbers"], len(x.shape), len(y.shape))
    return ops.product(x, y, (*labels, precision), result.shape)


def _contract(xp: Any, node: Node, left: Any, right: Any) -> Any:
    left_labels, right_labels, out_labels, precision = node.params
    sizes = dict(zip((*left_labels, *right_labels), (*left.shape, *right.shape), strict=True))
    shared = [label for label in left_labels if label in right_labels]
    batch, summed = ([label for label in shared if (label in out_labels) == kept] for kept in (True, False))
    rows, columns = ([label for label in side if label not in shared] for side in (left_labels, right_labels))

    def matrices(array: Any, labels: Sequence[int], *groups: list[int]) -> Any:
        moved = array.transpose([labels.index(label) for group in groups for label in group])
        return moved.reshape([math.prod(sizes[label] for label in group) for group in groups])

    left = matrices(left, left_labels, batch, rows, summed)
    right = matrices(right, right_labels, batch, summed, columns)
    if xp is not np:
        product = xp.matmul(left, right, precision=precision)
    elif left.size * right.shape[2] <= _SMALL_PRODUCT:
        product = np.einsum("bik,bkj->bij", left, right)
    else:
        with one_blas_thread():
            product = left @ right
    made = [*batch, *rows, *columns]
    return product.reshape([sizes[label] for label in made]).transpose([made.index(x) for x in out_labels])


def _contract_rule(node: Node, g: Node, at: int) -> Node:
    labels = node.params
    params = labels[2], labels[1 - at], labels[at], labels[3]
    return ops.product(g, node.inputs[1 - at], params, node.inputs[at].shape)


def _read_reduction(op: str, equation: Any, x: Node) -> Node | None:
    return ops.reduce(op, x, equation.params["axes"]) if x.size or op == "sum" else None


def _unreduced(x: Node, node: Node) -> Node:
    """`x`, shaped as the reduction `node`, with the reduced axes back at length 1."""
    sizes = enumerate(node.inputs[0].shape)
    return ops.reshape(x, [1 if axis in node.params else size for axis, size in sizes])


def _extreme_rule(node: Node, g: Node, at: int) -> Node:
    chosen = ops.convert(ops.elementwise("eq", node.inputs[0], _unreduced(node, node)), g.dtype)
    return chosen * _unreduced(g / ops.sum(chosen, node.params), node)


def _extreme(name: str) -> Operation:
    return Operation(
        reads={f"reduce_{name}": partial(_read_reduction, f"reduce_{name}")},
        kinds="iuf",
        value=lambda xp, node, x: getattr(x, name)(node.params),
        derivative=by_input(_extreme_rule),
    )


def _running(combine: np.ufunc) -> Callable[..., Any]:
    def accumulate(x: Any, *, axis: int, reverse: bool) -> Any:
        flipped = (axis,) if reverse else ()
        return np.flip(combine.accumulate(np.flip(x, flipped), axis, x.dtype), flipped)

    return accumulate


def _sort(*operands: Any, dimension: int, num_keys: int) -> list[Any]:
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(operand, order, dimension) for operand in operands]


ROWS = {
    "input": Operation(value=None, derivative=None, is_view=True),
    "constant": Operation(value=None, derivative=None, is_view=True),
    "result": Operation(
        value=lambda xp, node, results: results[node.params],
        derivative=lambda node, g, chosen: [Piece(node.params, g)],
        is_view=True,
    ),
    "stop_gradient": Operation(
        reads={"stop_gradient": lambda _, x: ops.stop_gradient(x)},
        value=lambda xp, node, x: x,
        derivative=None,
        is_view=True,
    ),
    "broadcast": Operation(
        reads={"broadcast_in_dim": _read_broadcast, "tile": _read_tile},
        value=lambda xp, node, x: xp.broadcast_to(x, node.shape),
        derivative=by_input(lambda node, g, at: g),
        is_view=True,
    ),
    "reshape": Operation(
        reads=dict.fromkeys(["reshape", "squeeze", "copy", "stage"], _read_reshape),
        value=lambda xp, node, x: x.reshape(node.shape),
        derivative=lambda node, g, chosen: [ops.reshape(g, node.inputs[0].shape)],
        is_view=True,
    ),
    "transpose": Operation(
        reads={"transpose": lambda equation, x: ops.transpose(x, equation.params["permutation"])},
        value=lambda xp, node, x: x.transpose(node.params),
        derivative=by_input(_transpose_rule),
        is_view=True,
    ),
    "slice": Operation(
        reads={
            "slice": _read_slice,
            "split": _read_split,
            "unstack": _read_unstack,
            "rev": lambda equation, x: ops.flip(x, equation.params["dimensions"]),
        },
        value=lambda xp, node, x: x[_slices(node.params)],
        derivative=lambda node, g, chosen: [Piece(node.params, g)],
        is_view=True,
    ),
    "concatenate": Operation(
        reads={
            "concatenate": lambda equation, *xs: ops.concatenate(xs, equation.params["dimension"]),
            "stack": lambda equation, *xs: ops.stack(xs, equation.params["axis"]),
        },
        value=lambda xp, node, *pieces: xp.concatenate(pieces, node.params),
        derivative=_concatenate_derivative,
    ),
    "assemble": Operation(
        reads={"pad": _read_pad},
        kinds="iufc",
        value=_assemble,
        derivative=by_input(lambda node, g, at: ops.sliced(g, node.params[1][at])),
    ),
    "contract": Operation(
        reads=dict.fromkeys(["dot_general", "safeexec_tensordot"], _read_dot_general),
        kinds="fc",
        value=_contract,
        derivative=by_input(_contract_rule),
    ),
    "sum": Operation(
        reads={"reduce_sum": partial(_read_reduction, "sum")},
        kinds="iufc",
        value=lambda xp, node, x: x.sum(node.params, node.dtype),
        derivative=by_input(lambda node, g, at: ops.broadcast(_unreduced(g, node), node.inputs[0].shape)),
    ),
    "reduce_max": _extreme("max"),
    "reduce_min": _extreme("min"),
    **numpy_rows(
        "iufc",
        cumsum=_running(np.add),
        cumprod=_running(np.multiply),
        reduce_prod=lambda x, *, axes: x.prod(axes, x.dtype),
    ),
    **numpy_rows(
        "biuf",
        sort=_sort,
        argmax=lambda x, *, axes: x.argmax(*axes),
        argmin=lambda x, *, axes: x.argmin(*axes),
    ),
    **numpy_rows("b", reduce_and=lambda x, *, axes: x.all(axes), reduce_or=lambda x, *, axes: x.any(axes)),
}
