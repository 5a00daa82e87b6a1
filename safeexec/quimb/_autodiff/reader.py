"""Reads a jaxpr into a graph. The table says how each primitive is read; calls of other jaxprs are read here.

A primitive that the table lacks stays as it is, in a "foreign" node.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from safeexec._system.disk_cache import DiskCache
from safeexec.quimb._autodiff import ops
from safeexec.quimb._autodiff.graph import Graph, ancestors
from safeexec.quimb._autodiff.ops import ArrayType, Node
from safeexec.quimb._autodiff.table import READINGS, TABLE, jax_rules
from safeexec.quimb._autodiff.table.row import result_of
from safeexec.quimb._autodiff.xla import XlaFunction

_MULTI_DEVICE = frozenset({"shard_map", "sharding_constraint", "xla_pmap"})
#: The dtypes that the engine computes in. XLA has the others, such as those of 16 bits.
_DTYPES = frozenset(map(np.dtype, "?bhilBHILfdFD"))
#: The primitives of other modules, whose JVP rules may compute their results in another way.
_registered: set[str] = set()


class UnreadableError(Exception):
    """The function must run as it was written. The message completes "because ..."."""


class Body(NamedTuple):
    """What the reader needs of a jaxpr."""

    constvars: Any
    invars: Any
    outvars: Any
    eqns: Any
    effects: Any


def run_with_numpy(
    primitive: Any, function: Callable[..., Any], nanoseconds: Callable[..., float] = lambda **params: 1e5
) -> None:
    """Have the engine compute `primitive` by `function(*arrays, **params)`, with no help from XLA.

    Its derivatives are read from JAX's rules for it. Where one is wanted, the primitive's result is that
    of its JVP rule, so that a rule which finds value and gradient together runs once. `nanoseconds(**params)`
    says about how long a call takes.
    """
    for name, row in jax_rules.numpy_rows("biufc", **{primitive.name: function}).items():
        TABLE[name] = replace(row, nanoseconds=lambda node: nanoseconds(**node.params.params))
    _registered.add(primitive.name)


def _is_key(aval: Any) -> bool:
    return bool(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _array_type(aval: Any) -> ArrayType:
    """In the graph, a random key is its data."""
    if _is_key(aval):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return ArrayType(aval.shape, np.dtype(aval.dtype))


def _bind(equation: Any, *inputs: Any) -> list[Any]:
    arguments = [
        jax.random.wrap_key_data(x, dtype=atom.aval.dtype) if _is_key(atom.aval) else x
        for atom, x in zip(equation.invars, inputs, strict=False)
    ]
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    results = result if primitive.multiple_results else [result]
    return [
        jax.random.key_data(x) if _is_key(var.aval) else x
        for var, x in zip(equation.outvars, results, strict=True)
    ]


def _primitives_within(equation: Any) -> set[str]:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return {equation.primitive.name}.union(*map(_primitives_within, inner))


def _vjp(equation: Any, arguments: Sequence[Any], chosen: Sequence[int], reached: Sequence[int]) -> Any:
    """`jax.vjp` of the results `reached` by the arguments `chosen`."""

    def function(*values: Any) -> list[Any]:
        replaced = dict(zip(chosen, values, strict=True))
        results = _bind(equation, *(replaced.get(at, x) for at, x in enumerate(arguments)))
        return [results[at] for at in reached]

    return jax.vjp(function, *(arguments[at] for at in chosen))


def _trace_of_rule(equation: Any, chosen: Sequence[int], reached: Sequence[int] | None) -> Any:
    """The forward pass of JAX's rule, or with `reached` the backward pass from those results.

    The backward pass takes the equation's arguments and then the cotangents. Other results are left out
    rather than given zeros, which an infinite slope would turn into NaN.
    """
    count = len(equation.invars)

    def function(*arguments: Any) -> Any:
        if reached is None:
            return _vjp(equation, arguments, chosen, range(len(equation.outvars)))[0]
        return _vjp(equation, arguments[:count], chosen, reached)[1](list(arguments[count:]))

    avals = [atom.aval for atom in (*equation.invars, *(equation.outvars[at] for at in reached or ()))]
    types = [jax.ShapeDtypeStruct(*_array_type(aval), weak_type=aval.weak_type) for aval in avals]
    return jax.make_jaxpr(function)(*types)


class Reader:
    """`derivatives` says how often the result will be differentiated, which a custom rule may depend on."""

    def __init__(self, graph: Graph, derivatives: int = 1, cache: DiskCache | None = None) -> None:
        self.graph, self._derivatives, self._cache = graph, derivatives, cache
        self._constants: dict[int, tuple[Any, Node]] = {}
        self._traces: dict[Hashable, Any] = {}
        self._is_wide = jax.enable_x64.value
        self._readings: dict[str, Callable[..., Any]] = {
            "jit": lambda equation, *inputs: self._inline(equation.params["jaxpr"], inputs),
            "cond": self._cond,
            "iota": self._iota,
            "platform_index": self._platform_index,
        }

    @functools.cached_property
    def _of_rules(self) -> "Reader":
        """The reader of derivatives' rules, which are themselves differentiated once less."""
        return Reader(self.graph, self._derivatives - 1, self._cache) if self._derivatives else self

    def constant(self, data: Any, aval: Any) -> Node:
        if id(data) not in self._constants:
            array = jax.random.key_data(data) if _is_key(aval) else data
            self._constants[id(data)] = data, self.graph.constant(array, _array_type(aval).dtype)
        return self._constants[id(data)][1]

    def read(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Node]) -> list[Node]:
        """`constants` may hold nodes, as well as arrays."""
        if jaxpr.effects:
            raise UnreadableError("it has side effects")
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, data in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = data if isinstance(data, Node) else self.constant(data, var.aval)

        def look_up(atom: Any) -> Node:
            node = nodes.get(atom) if type(atom) is not core.Literal else None
            return node or self.graph.constant(atom.val, atom.aval.dtype)

        for equation in jaxpr.eqns:
            results = self.read_equation(equation, [look_up(atom) for atom in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        return [look_up(atom) for atom in jaxpr.outvars]

    def _inline(self, closed: Any, arguments: Sequence[Node]) -> list[Node]:
        return self.read(closed.jaxpr, closed.consts, arguments)

    def read_equation(self, equation: Any, inputs: list[Node]) -> Sequence[Node]:
        name, results = equation.primitive.name, None
        kinds, reading = READINGS.get(name, ("", None))
        if reading and inputs and inputs[0].dtype.kind in kinds and _has_own_dtypes(equation):
            results = reading(equation, *inputs)
        if results is None and name in self._readings:
            results = self._readings[name](equation, *inputs)
        if results is None:
            return self._call(equation, inputs)
        return [results] if isinstance(results, Node) else results

    def _call(self, equation: Any, inputs: list[Node]) -> list[Node]:
        """An equation that JAX differentiates."""
        names = _primitives_within(equation)
        if names & _MULTI_DEVICE:
            raise UnreadableError("it spans several devices")
        if any(name.endswith("callback") for name in names):
            raise UnreadableError("it calls back into Python")
        # Merging two uses would add their cotangents, which only a linear derivative allows.
        is_linear = not any(name.startswith("custom_vjp") for name in names)
        identity = _identity(equation) if is_linear else object()
        pull_back = partial(self._pull_back, equation, identity)
        call = partial(
            jax_rules.Call, identity, partial(_bind, equation), pull_back, equation.params, is_linear
        )
        types = [_array_type(var.aval) for var in equation.outvars]
        has_rule = any(name.startswith("custom_") or name in _registered for name in names)
        candidates = inputs if has_rule and self._derivatives else ()
        if moving := tuple(at for at, x in enumerate(candidates) if self.graph.is_moving(x)):
            results = self._of_rules._inline(self._trace(equation, identity, moving, None), inputs)
        elif inner := _primal(equation, inputs):
            results = self._of_rules._inline(*inner)
        else:
            return self._opaque(equation, call(), inputs, types)
        is_followed_once = bool(moving) and self._derivatives > 1
        return self.graph.add_several("rule", call(is_followed_once), [*inputs, *results], types)

    def _opaque(
        self, equation: Any, call: jax_rules.Call, inputs: list[Node], types: Sequence[ArrayType]
    ) -> list[Node]:
        name = jax_rules.numpy_name(equation.primitive.name)
        is_plain = inputs and _has_own_dtypes(equation) and all(x.size for x in inputs)
        if name in TABLE and is_plain and inputs[0].dtype.kind in TABLE[name].kinds:
            return self.graph.add_several(name, call, inputs, types)
        if not _registered.isdisjoint(_primitives_within(equation)):
            raise UnreadableError("it calls back into Python")  # which is how XLA would run those
        outputs = self.graph.add_several("foreign", call, inputs or [self.graph.constant(False)], types)
        if any(x.data is None for x in inputs):
            return outputs
        run = XlaFunction([], ancestors(outputs), outputs).load(self._cache)
        return [self.graph.adopt(array) for array in run()]

    def _trace(self, equation: Any, identity: Hashable, chosen: Any, reached: Any) -> Any:
        key = identity, chosen, reached
        if key not in self._traces:
            with jax.enable_x64(self._is_wide):
                self._traces[key] = _trace_of_rule(equation, chosen, reached)
        return self._traces[key]

    def _pull_back(
        self, equation: Any, identity: Hashable, inputs: Sequence[Node], g: Mapping[int, Node], chosen: Any
    ) -> list[Node | None]:
        """The rule repeats its forward pass, which merges with the one in the graph."""
        reached = tuple(sorted(g))
        arguments = [*inputs, *(g[at] for at in reached)]
        cotangents = self._of_rules._inline(self._trace(equation, identity, chosen, reached), arguments)
        # Where JAX knows that a cotangent is zero, it follows it no further.
        return [None if each.data is not None and not each.data.any() else each for each in cotangents]

    def _cond(self, equation: Any, which: Node, *operands: Node) -> list[Node] | None:
        if which.data is None:
            return None
        return self._inline(equation.params["branches"][int(which.data)], operands)

    def _platform_index(self, equation: Any) -> Node:
        """The branches all compute the same thing, so take the one for every platform, if there is one."""
        platforms = equation.params["platforms"]
        if None not in platforms:
            raise UnreadableError("it depends on the platform")
        here = (at for at, names in enumerate(platforms) if names is None or jax.default_backend() in names)
        return self.graph.constant(next(here), result_of(equation).dtype)

    def _iota(self, equation: Any) -> Node:
        result, axis = result_of(equation), equation.params["dimension"]
        line = np.arange(result.shape[axis]).reshape(-1, *[1] * (result.ndim - axis - 1))
        return ops.broadcast(self.graph.constant(line, result.dtype), result.shape)


def _has_own_dtypes(equation: Any) -> bool:
    return all(atom.aval.dtype in _DTYPES for atom in (*equation.invars, *equation.outvars))


def _identity(equation: Any) -> Hashable:
    """Equal for equations that do the same thing."""
    identity = equation.primitive, *equation.params.items(), *(atom.aval for atom in equation.invars)
    try:
        hash(identity)
    except TypeError:
        return object()
    return identity


def _primal(equation: Any, inputs: Sequence[Node]) -> tuple[Any, Sequence[Node]] | None:
    """The jaxpr that gives the value of a function with a custom derivative, and its arguments."""
    name, params = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return params["call_jaxpr"], inputs
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        return params["jaxprs"].solve, [*inputs[start : start + lengths.solve], *inputs[sum(lengths) :]]
    return None
