"""Turns a graph into a plan. Views are free, and most nodes become one instruction.

NumPy computes the nodes that have no kernel, and XLA the foreign ones.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._autodiff.cpu import elementwise_kernel, layout
from safeexec.quimb._autodiff.cpu.assembler import Assembler, View
from safeexec.quimb._autodiff.cpu.fortran import Lapack
from safeexec.quimb._autodiff.cpu.kernel_plan import Plan, PythonStage
from safeexec.quimb._autodiff.cpu.loops import Loops
from safeexec.quimb._autodiff.cpu.products import Products
from safeexec.quimb._autodiff.graph import ancestors
from safeexec.quimb._autodiff.ops import ArrayType, Node
from safeexec.quimb._autodiff.table import TABLE
from safeexec.quimb._autodiff.table.axes import concatenated_ranges
from safeexec.quimb._autodiff.table.elementwise import FORMULAS
from safeexec.quimb._autodiff.table.jax_rules import NumpyValue
from safeexec.quimb._autodiff.xla import XlaFunction

#: The formula that each of these is made from.
_MADE_FROM = {"assemble": "add", "put": "add", "reduce_max": "max", "reduce_min": "min"}
#: XLA compiles these quickly and runs them with their neighbours, so it may as well keep them.
_CHEAP_IN_XLA = frozenset(
    {*FORMULAS, *_MADE_FROM, "concatenate", "sum", "take", *(op for op, row in TABLE.items() if row.is_view)}
)


def _has_kernel(node: Node) -> bool:
    """For a node whose operation has a handler."""
    if node.op in FORMULAS or node.op in _MADE_FROM:
        operand = node.inputs[-1].dtype if node.op in FORMULAS else node.dtype
        return elementwise_kernel.has_formula(_MADE_FROM.get(node.op, node.op), node.dtype, operand)
    if node.op in ("eigh", "qr", "svd"):
        return not node.params[0]  # only NumPy moves equal values apart
    if node.op == "squarings":
        return node.ndim == 2
    return node.op not in ("contract", "sum") or node.dtype.char in "fdFD"


def _in_stages(nodes: list[Node]) -> list[tuple[bool, list[Node]]]:
    """Runs of nodes, and whether XLA computes each. Cheap nodes stay with XLA if that may save a trip."""
    if not any(node.op == "foreign" for node in nodes):
        return [(False, nodes)]
    # Stages alternate: the kernels run those with even numbers, and XLA the others.
    stages: dict[Node, int] = {}
    for node in nodes:
        latest = max((stages[x] for x in node.inputs), default=0)
        in_xla = node.op == "foreign" or (latest % 2 == 1 and node.op in _CHEAP_IN_XLA)
        stages[node] = latest + (latest % 2 != in_xla)
    ordered = itertools.groupby(sorted(nodes, key=stages.__getitem__), stages.__getitem__)
    return [(stage % 2 == 1, list(group)) for stage, group in ordered]


class _InNumpy(NamedTuple):
    """Computes a node's value. It has what values read of a node, and can be pickled without the graph."""

    op: str
    params: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    results: Sequence[ArrayType]

    def __call__(self, *arrays: Any) -> Any:
        value: Any = TABLE[self.op].value
        return value(np, self, *arrays)


class _Planner:
    def __init__(self, inputs: Sequence[Node]) -> None:
        self._assembler = Assembler()
        self._loops = Loops(self._assembler)
        self._products = Products(self._assembler, self._loops)
        #: For an op with several results, a list of views.
        self._views: dict[Node, Any] = {
            x: View(self._assembler.input(x.shape, x.dtype), 0, layout.dense(x.shape, x.dtype.itemsize))
            for x in inputs
        }
        self._handlers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(FORMULAS, self._elementwise),
            "assemble": self._assemble,
            "broadcast": lambda node, x: View(x.buffer, x.offset, layout.broadcast(x.layout, node.shape)),
            "concatenate": self._concatenate,
            "constant": lambda node: self._constant(node.data),
            "contract": self._contract,
            "eigh": lambda node, x: self._lapack(node, x).eigh(node.params[1]),
            "expm": lambda node, x, value: value,
            "imag": lambda node, x: View(x.buffer, x.offset + node.dtype.itemsize, x.layout),
            "input": self._input,
            "put": self._put,
            "qr": lambda node, x: self._lapack(node, x).qr(),
            "real": lambda node, x: x,
            "reduce_max": self._reduce_extreme,
            "reduce_min": self._reduce_extreme,
            "reshape": self._reshape,
            "result": lambda node, results: results[node.params],
            "rule": lambda node, *inputs: inputs[-len(node.results) :],
            "slice": self._slice,
            "squarings": lambda node, x, count: self._lapack(node, x).squared(count),
            "stop_gradient": lambda node, x: x,
            "sum": self._sum,
            "svd": lambda node, x: self._lapack(node, x).svd(),
            "take": self._take,
            "triangular_solve": lambda node, a, b: self._lapack(node, b).solved(a, *node.params),
            "transpose": lambda node, x: View(
                x.buffer, x.offset, tuple([x.layout[at] for at in node.params])
            ),
        }

    def plan(self, outputs: Sequence[Node]) -> Plan:
        views, handlers = self._views, self._handlers
        stages = _in_stages(ancestors(outputs))
        escaping = set(outputs)
        for _, nodes in stages if len(stages) > 1 else ():
            escaping |= {x for node in nodes for x in node.inputs}.difference(nodes)
        for in_xla, nodes in stages:
            if in_xla:
                self._through_xla(nodes, [node for node in nodes if node in escaping])
                continue
            for node in nodes:
                if node.op in handlers and _has_kernel(node):
                    views[node] = handlers[node.op](node, *[views[x] for x in node.inputs])
                else:
                    self._through_numpy(node)
        return self._assembler.finish(self._assembler.expose(self._in_c_order(outputs)))

    def _in_c_order(self, nodes: Sequence[Node]) -> list[Any]:
        return [(self._loops.in_c_order(self._views[x], x.dtype)[:2], x.shape, x.dtype) for x in nodes]

    def _through_xla(self, nodes: list[Node], outputs: list[Node]) -> None:
        outside = dict.fromkeys(
            x for node in nodes for x in node.inputs if x in self._views and x.data is None
        )
        function = XlaFunction(list(outside), nodes, outputs)
        results = self._in_python(function, list(outside), [node.type for node in outputs])
        self._views.update(zip(outputs, results, strict=True))

    def _through_numpy(self, node: Node) -> None:
        value = TABLE[node.op].value
        function = (
            value.bound(node.params)
            if isinstance(value, NumpyValue)
            else _InNumpy(node.op, node.params, node.shape, node.dtype, node.results)
        )
        results = self._in_python(function, node.inputs, node.results or [node.type])
        self._views[node] = results if node.results else results[0]

    def _in_python(self, function: Any, inputs: Sequence[Node], types: Sequence[ArrayType]) -> list[View]:
        results = [self._loops.empty(*each) for each in types]
        outputs = [(view[:2], *each) for view, each in zip(results, types, strict=True)]
        exposed = self._assembler.expose([*self._in_c_order(inputs), *outputs])
        self._assembler.add_stage(PythonStage(function, exposed[: len(inputs)], exposed[len(inputs) :]))
        return results

    def _lapack(self, node: Node, x: View) -> Lapack:
        return Lapack(self._assembler, self._loops, x, node.inputs[0].dtype)

    def _input(self, node: Node) -> Any:
        if node not in self._views:
            raise ValueError("The outputs depend on an input that is not among the plan's inputs.")
        return self._views[node]

    def _constant(self, data: Any) -> View:
        """Broadcast axes are stored once, and a transposed array as it lies."""
        if data.flags.c_contiguous:
            return View(*self._assembler.constant(data), layout.dense(data.shape, data.itemsize))
        stored = data[tuple(slice(None if stride else 1) for stride in data.strides)]
        order = sorted(range(data.ndim), key=lambda axis: -data.strides[axis])
        stored = stored.transpose(order)
        axes = dict(zip(order, layout.dense(stored.shape, data.itemsize), strict=True))
        in_order = tuple(axes[axis] for axis in range(data.ndim))
        return View(*self._assembler.constant(stored), layout.broadcast(in_order, data.shape))

    def _scalar(self, value: int, dtype: np.dtype[Any]) -> View:
        return self._constant(np.array(value, dtype))

    def _elementwise(self, node: Node, *operands: View) -> View:
        return self._loops.apply(node.op, node.shape, (node.dtype, *[x.dtype for x in node.inputs]), operands)

    def _contract(self, node: Node, *operands: View) -> View:
        left, right, labels = node.params[:3]
        if len(left) + len(right) > len(labels) and {*left, *right} == set(labels):  # a batch, with no sum
            axes = [
                dict(zip(own, x.layout, strict=True)) for own, x in zip((left, right), operands, strict=True)
            ]
            spread = [
                x._replace(layout=tuple(own.get(label, ()) for label in labels))
                for own, x in zip(axes, operands, strict=True)
            ]
            return self._loops.apply("mul", node.shape, (node.dtype,) * 3, spread)
        return self._products.contract(node.params[:3], node.size, node.dtype, *operands)

    def _reshape(self, node: Node, x: View) -> View:
        if (axes := layout.reshaped(x.layout, node.shape)) is None:
            return self._reshape(node, self._loops.copy(x, node.dtype))
        return View(x.buffer, x.offset, axes)

    def _slice(self, node: Node, x: View) -> View:
        if layout.sliced(x.layout, node.params) is None:  # Later slices of the same array use this copy too.
            x = self._views[node.inputs[0]] = self._loops.copy(x, node.dtype)
        return _part(x, node.params)

    def _concatenate(self, node: Node, *pieces: View) -> View:
        result = self._loops.empty(node.shape, node.dtype)
        for piece, ranges in zip(pieces, concatenated_ranges(node), strict=True):
            self._loops.copy(piece, node.dtype, _part(result, ranges))
        return result

    def _zeros(self, node: Node) -> View:
        return self._loops.copy(
            self._scalar(0, node.dtype), node.dtype, self._loops.empty(node.shape, node.dtype)
        )

    def _assemble(self, node: Node, *pieces: View) -> View:
        result = self._zeros(node)
        self._loops.copy(pieces[0], node.dtype, _part(result, node.params[1][0]))
        for piece, ranges, x in zip(pieces[1:], node.params[1][1:], node.inputs[1:], strict=True):
            part = _part(result, ranges)
            self._loops.apply("add", x.shape, (node.dtype,) * 3, [part, piece], part)
        return result

    def _take(self, node: Node, x: View, _: View) -> View:
        x, result = self._loops.in_c_order(x, node.dtype), self._loops.empty(node.shape, node.dtype)
        self._loops.indexed("copy", node.dtype, [(result, np.arange(node.size)), (x, node.inputs[1].data)])
        return result

    def _put(self, node: Node, values: View, _: View) -> View:
        values, indices = self._loops.in_c_order(values, node.dtype), node.inputs[1].data
        result = self._zeros(node), indices
        self._loops.indexed("add", node.dtype, [result, result, (values, np.arange(indices.size))])
        return result[0]

    def _sum(self, node: Node, x: View) -> View:
        """A contraction with ones."""
        axes, shape = tuple(range(len(x.layout))), node.inputs[0].shape
        ones = self._scalar(1, node.dtype)._replace(
            layout=layout.broadcast((), [shape[at] for at in node.params])
        )
        labels = axes, node.params, tuple(axis for axis in axes if axis not in node.params)
        return self._products.contract(labels, node.size, node.dtype, x, ones)

    def _reduce_extreme(self, node: Node, x: View) -> View:
        shape = node.inputs[0].shape
        first = _part(x, [range(1 if axis in node.params else size) for axis, size in enumerate(shape)])
        result = self._loops.copy(first, node.dtype)
        self._loops.apply(_MADE_FROM[node.op], shape, (node.dtype,) * 3, [result, x], result)
        return result._replace(layout=layout.dense(node.shape, node.dtype.itemsize))


def _part(view: View, ranges: Sequence[range]) -> View:
    found = layout.sliced(view.layout, ranges)
    assert found is not None
    return View(view.buffer, view.offset + found[0], found[1])


def make_plan(inputs: Sequence[Node], outputs: Sequence[Node]) -> Plan:
    """The plan that computes `outputs`, running nodes in the order in which they were made."""
    return _Planner(inputs).plan(outputs)
