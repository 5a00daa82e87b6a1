"""Nodes, which stand for arrays, and the functions that make one node from others.

Each function works out the shape and dtype of its result, and adds it to the graph of its operands.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

BOOL = np.dtype(bool)
_PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "is_finite"})


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Builder(Protocol):
    """What nodes need of the `Graph` that holds them."""

    separates: bool

    def constant(self, array: Any, dtype: Any = None) -> "Node": ...

    def add(
        self, op: str, params: Hashable, inputs: tuple["Node", ...], shape: tuple[int, ...], dtype: Any
    ) -> "Node": ...

    def add_several(
        self, op: str, params: Hashable, inputs: Sequence["Node"], results: Sequence[ArrayType]
    ) -> list["Node"]: ...

    def is_moving(self, node: "Node") -> bool: ...


class Node:
    """An array: the operation `op`, with its static `params`, applied to `inputs`."""

    __slots__ = ("data", "dtype", "graph", "inputs", "op", "params", "results", "serial", "shape", "size")

    def __init__(
        self,
        graph: Builder,
        serial: int,
        op: str,
        params: Any,
        inputs: tuple["Node", ...],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self.graph, self.op, self.params, self.inputs = graph, op, params, inputs
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        #: Higher than that of each input.
        self.serial = serial
        #: The array, for a constant.
        self.data: Any = None
        #: An operation with several results has no array of its own. A "result" node stands for each.
        self.results: Sequence[ArrayType] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    def __add__(self, other: "Node | complex") -> "Node":
        return arithmetic("add", self, other)

    def __sub__(self, other: "Node | complex") -> "Node":
        return arithmetic("sub", self, other)

    def __mul__(self, other: "Node | complex") -> "Node":
        return arithmetic("mul", self, other)

    def __truediv__(self, other: "Node | complex") -> "Node":
        return arithmetic("div", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: complex) -> "Node":
        return full_like(self, other) - self

    def __rtruediv__(self, other: complex) -> "Node":
        return full_like(self, other) / self

    def __neg__(self) -> "Node":
        return elementwise("neg", self)

    def __matmul__(self, other: "Node") -> "Node":
        return matmul(self, other)

    def __getitem__(self, key: Any) -> "Node":
        return index(self, key)


@functools.cache
def is_inexact(dtype: np.dtype[Any]) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.cache
def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.empty(0, dtype).real.dtype


def full_like(x: Node, value: complex, shape: tuple[int, ...] = ()) -> Node:
    """A constant of the dtype of `x`."""
    return broadcast(x.graph.constant(value, x.dtype), shape)


def transpose(x: Node, order: Iterable[int]) -> Node:
    order = tuple(order)
    if order == tuple(range(len(order))):
        return x
    return x.graph.add("transpose", order, (x,), tuple([x.shape[axis] for axis in order]), x.dtype)


def reshape(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    if math.prod(shape) != x.size:
        raise ValueError(f"An array of shape {x.shape} cannot take the shape {shape}.")
    x = x.inputs[0] if x.op == "reshape" else x
    return x if shape == x.shape else x.graph.add("reshape", shape, (x,), shape, x.dtype)


def broadcast(x: Node, shape: Iterable[int]) -> Node:
    shape = tuple(shape)
    return x if shape == x.shape else x.graph.add("broadcast", shape, (x,), shape, x.dtype)


def sliced(x: Node, ranges: tuple[range, ...]) -> Node:
    """The elements whose position along each axis is in that axis's range."""
    shape = tuple(map(len, ranges))
    if shape == x.shape and all(each.step == 1 for each in ranges):
        return x
    return x.graph.add("slice", ranges, (x,), shape, x.dtype)


def index(x: Node, key: Any) -> Node:
    """`x[key]`, for integers and slices of the leading axes."""
    keys = key if isinstance(key, tuple) else (key,)
    chosen = [range(size)[each] for size, each in zip(x.shape, keys, strict=False)]
    chosen += map(range, x.shape[len(keys) :])
    ranges = tuple([each if isinstance(each, range) else range(each, each + 1) for each in chosen])
    return reshape(sliced(x, ranges), [len(each) for each in chosen if isinstance(each, range)])


def flip(x: Node, axes: Sequence[int]) -> Node:
    return sliced(x, tuple(range(size)[:: -1 if axis in axes else 1] for axis, size in enumerate(x.shape)))


def concatenate(pieces: Sequence[Node], axis: int = 0) -> Node:
    first = pieces[0]
    pieces = tuple(piece for piece in pieces if piece.shape[axis]) or (first,)
    if len(pieces) == 1:
        return pieces[0]
    length = np.sum([piece.shape[axis] for piece in pieces]).item()
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return first.graph.add("concatenate", axis, pieces, shape, first.dtype)


def stack(pieces: Sequence[Node], axis: int = 0) -> Node:
    shape = pieces[0].shape
    return concatenate([reshape(piece, (*shape[:axis], 1, *shape[axis:])) for piece in pieces], axis)


def assemble(shape: tuple[int, ...], pieces: Sequence[tuple[tuple[range, ...], Node]]) -> Node:
    """Zeros, with each piece added at its ranges."""
    ranges, nodes = zip(*pieces, strict=True)
    first = pieces[0][1]
    return first.graph.add("assemble", (shape, ranges), nodes, shape, first.dtype)


def take(x: Node, indices: Any) -> Node:
    """The elements of the flattened `x` at `indices`, an array of integers."""
    table = x.graph.constant(indices, np.int64 if x.size >> 31 else np.int32)
    if table.size and not 0 <= table.data.min() <= table.data.max() < x.size:
        raise IndexError(f"An index is out of range for an array of {x.size} elements.")
    return x.graph.add("take", None, (x, table), table.shape, x.dtype)


def put(values: Node, indices: Node, shape: tuple[int, ...]) -> Node:
    """Zeros, with each value added at its index into the flattened array. `indices` is a constant."""
    return values.graph.add("put", shape, (values, indices), shape, values.dtype)


def elementwise(op: str, *operands: Node) -> Node:
    """The operands are broadcast. They have one dtype, apart from a condition."""
    last = operands[-1]
    shape, dtype = last.shape, last.dtype
    if any(operand.shape != shape for operand in operands):
        shape = _common_shape(tuple([operand.shape for operand in operands]))
    if op in _PREDICATES:
        dtype = BOOL
    elif op == "abs":
        dtype = real_dtype(dtype)
    elif op == "complex":
        dtype = np.promote_types(dtype, np.complex64)
    return last.graph.add(op, None, operands, shape, dtype)


@functools.lru_cache(1024)
def _common_shape(shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    """As `np.broadcast_shapes`, which stops at 32 axes."""
    ndim = max(map(len, shapes))
    padded = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    return tuple(np.broadcast_shapes(*sizes)[0] for sizes in zip(*padded, strict=True))


def promoted(x: Node, y: Node) -> tuple[Node, Node]:
    if x.dtype == y.dtype:
        return x, y
    dtype = np.promote_types(x.dtype, y.dtype)
    return convert(x, dtype), convert(y, dtype)


def arithmetic(op: str, x: Node, y: Node | complex) -> Node:
    """A binary op whose operands are promoted. A Python number takes the dtype of `x`."""
    return elementwise(op, *promoted(x, full_like(x, y) if isinstance(y, int | float | complex) else y))


def where(condition: Node, x: Node, y: Node | complex) -> Node:
    return elementwise("select", condition, x, full_like(x, y) if isinstance(y, int | float | complex) else y)


def convert(x: Node, dtype: Any) -> Node:
    """From complex to real, the imaginary part is dropped."""
    dtype = np.dtype(dtype)
    if x.dtype.kind == "c" and dtype.kind == "f":
        x = real(x)
    return x if x.dtype == dtype else x.graph.add("convert", dtype, (x,), x.shape, dtype)


def conj(x: Node) -> Node:
    if x.op == "conj":
        return x.inputs[0]
    return elementwise("conj", x) if x.dtype.kind == "c" else x


def real(x: Node) -> Node:
    return x.graph.add("real", None, (x,), x.shape, real_dtype(x.dtype)) if x.dtype.kind == "c" else x


def imag(x: Node) -> Node:
    if x.dtype.kind != "c":
        return full_like(x, 0, x.shape)
    return x.graph.add("imag", None, (x,), x.shape, real_dtype(x.dtype))


def make_complex(real: Node, imag: Node) -> Node:
    return elementwise("complex", real, imag)


def stop_gradient(x: Node) -> Node:
    return x.graph.add("stop_gradient", None, (x,), x.shape, x.dtype)


def reduce(op: str, x: Node, axes: Iterable[int]) -> Node:
    """`op` is "sum", "reduce_max" or "reduce_min"."""
    axes = tuple(sorted(axes))
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return reshape(x, shape) if math.prod(shape) == x.size else x.graph.add(op, axes, (x,), shape, x.dtype)


def sum(x: Node, axes: Iterable[int] | None = None) -> Node:
    return reduce("sum", x, range(x.ndim) if axes is None else axes)


def contract(
    x: Node, x_labels: Sequence[Hashable], y: Node, y_labels: Sequence[Hashable], labels: Sequence[Hashable]
) -> Node:
    """As `einsum` for two operands, with no label twice in one of them."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys([*x_labels, *y_labels]))}
    sizes: dict[Hashable, int] = {}
    operands = []
    for node, own, other in zip(promoted(x, y), (x_labels, y_labels), (y_labels, x_labels), strict=True):
        lengths = tuple(map(sizes.setdefault, own, node.shape))
        if lengths != node.shape or len(set(own)) != node.ndim:
            raise ValueError(
                f"The labels {x_labels} and {y_labels} do not fit the shapes {x.shape} and {y.shape}."
            )
        lonely = [axis for axis, label in enumerate(own) if label not in other and label not in labels]
        kept = tuple([numbers[label] for axis, label in enumerate(own) if axis not in lonely])
        operands.append((sum(node, lonely) if lonely else node, kept))
    (x, left), (y, right) = operands
    shape = tuple([sizes[label] for label in labels])
    return product(x, y, (left, right, tuple([numbers[label] for label in labels]), None), shape)


def product(x: Node, y: Node, params: Any, shape: tuple[int, ...]) -> Node:
    """A contraction in normal form: each label is in at least two of the operands and the result.

    `params` has the labels of those three, as tuples of integers, and JAX's `precision`.
    """
    if not (x.size and y.size):
        return full_like(x, 0, shape)
    return x.graph.add("contract", params, (x, y), shape, x.dtype)


def matmul(x: Node, y: Node) -> Node:
    """For matrices, or equally shaped stacks of them."""
    batch = tuple(range(3, x.ndim + 1))
    params = (*batch, 0, 1), (*batch, 1, 2), (*batch, 0, 2), "highest"
    return product(*promoted(x, y), params, (*x.shape[:-1], y.shape[-1]))


def swapped(x: Node) -> Node:
    """The transpose of each matrix."""
    return transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def adjoint(x: Node) -> Node:
    return swapped(conj(x))
