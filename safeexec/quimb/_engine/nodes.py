"""A trace as a graph: inner jits inlined, repeated work merged, and constants set apart from the code."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from safeexec.quimb._engine.contraction import contract

FLOATING = frozenset(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128"))
_MULTI_DEVICE = frozenset({"shard_map", "sharding_constraint", "xla_pmap"})


class NoShortcut(Exception):
    """The loss must run as it was written. The message completes "because ..."."""


@dataclass(eq=False, slots=True)
class Value:
    """An array: output `position` of `node`, or else a leaf (variable number `position`, or a constant)."""

    shape: tuple[int, ...]
    dtype: Any
    varies: bool
    node: "Node | None" = None
    position: int = 0
    data: Any = None
    #: A constant that is written into the program instead of being passed to it.
    inlined: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Node:
    """One operation. Nodes with equal `signature` do the same thing to their inputs."""

    name: str
    params: dict[str, Any]
    signature: Hashable
    apply: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: list[Value] = field(default_factory=list)

    @property
    def largest_array(self) -> int:
        return max(value.size for value in (*self.inputs, *self.outputs))

    @property
    def work(self) -> int:
        """Multiplications for a contraction; for anything else, the elements it touches."""
        if self.name != "dot_general":
            return self.largest_array
        (summed, _), _ = self.params["dimension_numbers"]
        return self.outputs[0].size * math.prod(self.inputs[0].shape[axis] for axis in summed)


def read_terms(traced: Any) -> list[Value]:
    """Return values whose sum is the sum of the outputs of `traced`, a closed jaxpr."""
    if traced.effects:
        raise NoShortcut("it has side effects")
    variables = [
        Value(aval.shape, aval.dtype, True, position=index) for index, aval in enumerate(traced.in_avals)
    ]
    pending = _Reader().read(traced, variables)[::-1]
    terms, opened = [], set()
    while pending:
        value = pending.pop()
        if value.node and value.node.name == "add" and not value.shape and value not in opened:
            opened.add(value)
            pending.extend(reversed(value.node.inputs))
        else:
            terms.append(value)
    return terms


def ancestors(values: Iterable[Value]) -> list[Node]:
    """The nodes that `values` need, inputs first. The order follows the graph's shape, not the trace's."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Any]] = [(None, iter(values))]
    while stack:
        for value in stack[-1][1]:
            if value.node is not None and value.node not in seen:
                seen.add(value.node)
                stack.append((value.node, iter(value.node.inputs)))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                ordered.append(finished)
    return ordered


def _bind(equation: Any, *inputs: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def _cast(dtype: Any, array: Any) -> Sequence[Any]:
    return [jax.lax.convert_element_type(array, dtype)]


def _constant(data: Any, aval: Any, *, inlined: bool = False) -> Value:
    if inlined or not isinstance(aval.dtype, np.dtype):  # PRNG keys have no NumPy form
        return Value(aval.shape, aval.dtype, False, data=data, inlined=True)
    return Value(aval.shape, aval.dtype, False, data=np.array(data, aval.dtype))


class _Reader:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._constants: dict[int, Value] = {}

    def read(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, data in zip(jaxpr.constvars, closed.consts, strict=True):
            if id(data) not in self._constants:
                self._constants[id(data)] = _constant(data, var.aval)
            values[var] = self._constants[id(data)]

        def look_up(atom: Any) -> Value:
            return _constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._read_equation(equation, [look_up(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [look_up(atom) for atom in jaxpr.outvars]

    def _read_equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if equation.primitive is core.primitives.jit_p:
            return self.read(params["jaxpr"], inputs)
        if name in _MULTI_DEVICE:
            raise NoShortcut("it spans several devices")
        results = [(var.aval.shape, var.aval.dtype) for var in equation.outvars]
        apply: Callable[..., Sequence[Any]] = partial(_bind, equation)
        if name == "dot_general":
            ((shape, dtype),) = results
            inputs = [self._widen(value, dtype) for value in inputs]
            if inputs[0].dtype == inputs[1].dtype == dtype and dtype in FLOATING:
                apply = partial(contract, params["dimension_numbers"], params["precision"], shape)

        # Merging literals by value would make the graph's shape depend on a scanned number. Beside one and
        # the same varying operand that takes a rare coincidence, and it lets terms share their common work.
        varies = any(value.varies for value in inputs)
        operands: list[Hashable] = [
            (value.dtype, value.shape, value.data.tobytes())
            if varies and isinstance(atom, core.Literal) and value.node is None and not value.inlined
            else value
            for atom, value in zip(equation.invars, inputs, strict=True)
        ]
        if name == "pow" and isinstance(exponent := equation.invars[1], core.Literal):
            # XLA turns known exponents into cheaper and more exact operations.
            inputs[1] = _constant(exponent.val, exponent.aval, inlined=True)

        signature: Hashable = (equation.primitive, tuple(params.items()))
        try:
            hash(signature)
        except TypeError:
            signature = object()
        node = Node(name, params, signature, apply, inputs)
        return self._add(node, operands, results)

    def _widen(self, value: Value, dtype: Any) -> Value:
        """Give a contraction's operand the type of its result, so that a tape can hold both."""
        if value.dtype == dtype or not ({value.dtype, dtype} <= FLOATING and np.can_cast(value.dtype, dtype)):
            return value
        node = Node("convert_element_type", {}, ("widen", dtype), partial(_cast, dtype), [value])
        return self._add(node, [value], [(value.shape, dtype)])[0]

    def _add(self, node: Node, operands: Sequence[Hashable], results: Sequence[Any]) -> list[Value]:
        known = self._nodes.setdefault((node.signature, *operands), node)
        if known is node:
            varies = any(value.varies for value in node.inputs)
            node.outputs = [
                Value(shape, dtype, varies, node, at) for at, (shape, dtype) in enumerate(results)
            ]
        return known.outputs
