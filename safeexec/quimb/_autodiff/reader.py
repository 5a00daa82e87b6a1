"""Reads a jaxpr into a graph. A primitive becomes the engine's own ops only where a rule here says how.

Every other primitive stays as it is, in a foreign node.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from safeexec._system.disk_cache import DiskCache
from safeexec.quimb._autodiff import decompositions, foreign, ops
from safeexec.quimb._autodiff.graph import Graph, Node, ancestors
from safeexec.quimb._autodiff.reverse import is_inexact, passes_derivatives
from safeexec.quimb._autodiff.xla import XlaFunction

_MULTI_DEVICE = frozenset({"shard_map", "sharding_constraint", "xla_pmap"})
_KINDS = {
    np.dtype(name): np.dtype(name).kind
    for name in ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
} | {np.dtype(char): np.dtype(char).kind for char in "fdFD"}

#: `(equation, *inputs)` gives the results, or None to leave this equation to JAX.
Rule = Callable[..., Node | Sequence[Node] | None]


class UnreadableError(Exception):
    """The function must run as it was written. The message completes "because ..."."""


def _result(equation: Any) -> Any:
    return equation.outvars[0].aval


def _elementwise(op: str, equation: Any, *inputs: Node) -> Node | None:
    result = ops.elementwise(op, *inputs)
    is_uniform = all(x.dtype == inputs[0].dtype for x in inputs) and result.dtype == _result(equation).dtype
    return result if is_uniform else None


def _integer_pow(equation: Any, x: Node) -> Node:
    power, result = equation.params["y"], None
    for bit in f"{abs(power):b}".lstrip("0"):
        result = result and result * result
        if bit == "1":
            result = result * x if result else x
    result = result or ops.full_like(x, 1, x.shape)
    return 1 / result if power < 0 else result


def _convert(equation: Any, x: Node) -> Node | None:
    dtype = _result(equation).dtype
    if x.dtype.kind in "fc" and dtype.kind in "iu":  # XLA saturates where NumPy does not
        return None
    return ops.arithmetic("ne", x, 0) if dtype.kind == "b" and x.dtype != dtype else ops.convert(x, dtype)


def _broadcast(equation: Any, x: Node) -> Node | None:
    shape, positions = _result(equation).shape, equation.params["broadcast_dimensions"]
    sizes = dict(zip(positions, x.shape, strict=True))
    if list(positions) != sorted(positions):  # JAX's gradient of this is not that of a transpose
        return None
    return ops.broadcast(ops.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(equation: Any, x: Node) -> Node:
    order = equation.params.get("dimensions") if equation.primitive.name == "reshape" else None
    return ops.reshape(x if order is None else ops.transpose(x, order), _result(equation).shape)


def _slice(equation: Any, x: Node) -> Node:
    params = equation.params
    steps = params["strides"] or [1] * x.ndim
    return ops.sliced(x, tuple(map(range, params["start_indices"], params["limit_indices"], steps)))


def _split(equation: Any, x: Node) -> list[Node]:
    before, stops = (slice(None),) * equation.params["axis"], np.cumsum(equation.params["sizes"]).tolist()
    return [x[(*before, slice(start, stop))] for start, stop in zip([0, *stops], stops, strict=False)]


def _unstack(equation: Any, x: Node) -> list[Node]:
    axis = equation.params["axis"]
    return [x[(*[slice(None)] * axis, at)] for at in range(x.shape[axis])]


def _tile(equation: Any, x: Node) -> Node:
    pairs = zip(equation.params["reps"], x.shape, strict=True)
    spaced = ops.reshape(x, [size for length in x.shape for size in (1, length)])
    return ops.reshape(
        ops.broadcast(spaced, [size for pair in pairs for size in pair]), _result(equation).shape
    )


def _pad(equation: Any, x: Node, fill: Node) -> Node | None:
    config = equation.params["padding_config"]
    if fill.data is None or fill.data != 0 or not x.size or any(min(each) < 0 for each in config):
        return None
    ranges = (
        range(low, low + n * (gap + 1) - gap, gap + 1)
        for n, (low, _, gap) in zip(x.shape, config, strict=True)
    )
    return ops.assemble(_result(equation).shape, [(tuple(ranges), x)])


def _dynamic_slice(equation: Any, x: Node, *starts: Node) -> Node | None:
    if any(start.data is None for start in starts):
        return None
    bounds = zip(starts, _result(equation).shape, x.shape, strict=True)
    clamped = [(min(max(int(start.data), 0), whole - size), size) for start, size, whole in bounds]
    return ops.sliced(x, tuple(range(start, start + size) for start, size in clamped))


def _gather(equation: Any, x: Node, indices: Node) -> Node | None:
    """With constant indices that are all in range, so that the mode does not matter."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    if indices.data is None or numbers.operand_batching_dims or not (x.size and indices.size):
        return None
    starts, indexed = indices.data.astype(np.int64), list(numbers.start_index_map)
    if (starts < 0).any() or (starts > np.subtract(x.shape, sizes)[indexed]).any():
        return None
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)], np.int64)
    table = starts @ strides[indexed]
    for axis in range(x.ndim):
        if axis not in numbers.collapsed_slice_dims:
            table = np.add.outer(table, np.arange(sizes[axis]) * strides[axis])
    return ops.take(x, np.moveaxis(table, range(starts.ndim - 1, np.ndim(table)), numbers.offset_dims))


@lru_cache(4096)
def _labels(dimension_numbers: Any, left_ndim: int, right_ndim: int) -> tuple[tuple[int, ...], ...]:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    partners = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
    right = tuple(partners.get(axis, left_ndim + axis) for axis in range(right_ndim))
    rows = [axis for axis in range(left_ndim) if axis not in right]
    return (
        tuple(range(left_ndim)),
        right,
        (*left_batch, *rows, *(label for label in right if label >= left_ndim)),
    )


def _dot_general(equation: Any, x: Node, y: Node) -> Node | None:
    result, precision = _result(equation), equation.params["precision"]
    if not (precision is None or isinstance(precision, tuple)) or result.dtype.kind not in "fc":
        return None
    if not x.dtype == y.dtype == result.dtype:
        if not all(each.dtype.kind in "fc" and np.can_cast(each.dtype, result.dtype) for each in (x, y)):
            return None
        x, y = ops.convert(x, result.dtype), ops.convert(y, result.dtype)
    labels = _labels(equation.params["dimension_numbers"], len(x.shape), len(y.shape))
    return ops.product(x, y, (*labels, precision), result.shape)


_tensordot_p = core.Primitive("safeexec_tensordot")
_tensordot_p.def_abstract_eval(lambda x, y, *, shape, **_: jax.core.ShapedArray(shape, x.dtype))


def plain_tensordot(x: Any, y: Any, axes: Any = None) -> Any:
    """A cheaper `jnp.tensordot`, for a trace that only a reader will see. None for unusual arguments."""
    if not (isinstance(x, jax.core.Tracer) and isinstance(axes, tuple | list) and isinstance(y, jax.Array)):
        return None
    left, right = jax.typeof(x), jax.typeof(y)
    if (
        left.dtype != right.dtype
        or _KINDS.get(left.dtype) not in ("f", "c")
        or left.weak_type
        or right.weak_type
    ):
        return None
    summed = tuple(tuple(side) for side in axes if isinstance(side, tuple | list))
    if len(summed) != 2 or len(axes) != 2:
        return None
    sizes = [dict(enumerate(each.shape)) for each in (left, right)]
    lengths = [[own.pop(axis, None) for axis in side] for own, side in zip(sizes, summed, strict=True)]
    if lengths[0] != lengths[1] or None in lengths[0] or jax.config.jax_default_matmul_precision:  # type: ignore[attr-defined, unused-ignore]
        return None
    shape = (*sizes[0].values(), *sizes[1].values())
    return _tensordot_p.bind(x, y, shape=shape, dimension_numbers=(summed, ((), ())), precision=None)


def _reduce(op: str, equation: Any, x: Node) -> Node:
    return ops.reduce(op, x, equation.params["axes"])


def _select(equation: Any, which: Node, *cases: Node) -> Node | None:
    return ops.where(which, cases[1], cases[0]) if which.dtype.kind == "b" and len(cases) == 2 else None


# For each kind of dtype that an operand may have, the primitives that are the engine's op of the same name.
_SAME_NAME = {
    "biufc": "eq ne",
    "iufc": "add sub mul neg",
    "iuf": "lt le gt ge max min",
    "biu": "and or not",
    "fc": "abs cos div exp log pow sin sqrt",
    "f": "atan2 complex expm1 is_finite log1p sign tanh",
}
_ANY = "biufc"
#: Each primitive's rule, and the kinds of dtype that its first operand may have.
_RULES: dict[str, tuple[str, Rule]] = {
    **{op: (kinds, partial(_elementwise, op)) for kinds, names in _SAME_NAME.items() for op in names.split()},
    "add_any": ("fc", partial(_elementwise, "add")),
    "broadcast_in_dim": (_ANY, _broadcast),
    "concatenate": (_ANY, lambda equation, *xs: ops.concatenate(xs, equation.params["dimension"])),
    "conj": ("c", lambda equation, x: ops.conj(x)),
    "convert_element_type": (_ANY, _convert),
    "copy": (_ANY, lambda equation, x: x),
    "dot_general": ("fc", _dot_general),
    "dynamic_slice": (_ANY, _dynamic_slice),
    "gather": (_ANY, _gather),
    "imag": ("c", lambda equation, x: ops.imag(x)),
    "integer_pow": ("fc", _integer_pow),
    "pad": ("iufc", _pad),
    "real": ("c", lambda equation, x: ops.real(x)),
    "reduce_max": ("iuf", partial(_reduce, "reduce_max")),
    "reduce_min": ("iuf", partial(_reduce, "reduce_min")),
    "reduce_sum": ("iufc", partial(_reduce, "sum")),
    "reshape": (_ANY, _reshape),
    "rev": (_ANY, lambda equation, x: ops.flip(x, equation.params["dimensions"])),
    "rsqrt": ("fc", lambda equation, x: 1 / ops.elementwise("sqrt", x)),
    "safeexec_tensordot": ("fc", _dot_general),
    "select_n": ("b", _select),
    "slice": (_ANY, _slice),
    "split": (_ANY, _split),
    "square": ("iufc", lambda equation, x: x * x),
    "squeeze": (_ANY, _reshape),
    "stack": (_ANY, lambda equation, *xs: ops.stack(xs, equation.params["axis"])),
    "stop_gradient": (_ANY, lambda equation, x: ops.stop_gradient(x)),
    "tile": (_ANY, _tile),
    "transpose": (_ANY, lambda equation, x: ops.transpose(x, equation.params["permutation"])),
    "unstack": (_ANY, _unstack),
}


def _is_key(aval: Any) -> bool:
    return bool(jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key))


def _array_type(aval: Any) -> foreign.ArrayType:
    """In the graph, a random key is its data."""
    aval = (
        jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
        if _is_key(aval)
        else aval
    )
    return aval.shape, np.dtype(aval.dtype)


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


def _equations_within(equation: Any) -> list[Any]:
    inner = [each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns]
    return [equation, *(nested for each in inner for nested in _equations_within(each))]


class Reader:
    """`variables` are the inputs by which the result will be differentiated, if it will be.

    `separate` is the scalar that decompositions take.
    """

    def __init__(
        self,
        graph: Graph,
        variables: Sequence[Node] = (),
        separate: Node | None = None,
        cache: DiskCache | None = None,
    ) -> None:
        self._graph, self._cache = graph, cache
        self._separate = separate or graph.constant(0, np.float32)
        self.has_decompositions = False
        self._moves = dict.fromkeys(variables, True)
        self._constants: dict[int, tuple[Any, Node]] = {}
        self._rules: dict[str, tuple[str, Rule]] = _RULES | {
            "cond": ("i", self._cond),
            "eigh": ("fc", self._eigh),
            "iota": ("", self._iota),
            "platform_index": ("", self._platform_index),
            "qr": ("fc", self._qr),
            "svd": ("fc", self._svd),
        }

    def _constant(self, data: Any, aval: Any) -> Node:
        if id(data) not in self._constants:
            array = jax.random.key_data(data) if _is_key(aval) else data
            self._constants[id(data)] = data, self._graph.constant(array, _array_type(aval)[1])
        return self._constants[id(data)][1]

    def read(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Node]) -> list[Node]:
        """`constants` may hold nodes, as well as arrays."""
        if jaxpr.effects:
            raise UnreadableError("it has side effects")
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, data in zip(jaxpr.constvars, constants, strict=True):
            nodes[var] = data if isinstance(data, Node) else self._constant(data, var.aval)

        def look_up(atom: Any) -> Node:
            node = nodes.get(atom) if type(atom) is not core.Literal else None
            return node or self._graph.constant(atom.val, atom.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._read_equation(equation, [look_up(atom) for atom in equation.invars])
            nodes.update(zip(equation.outvars, results, strict=True))
        return [look_up(atom) for atom in jaxpr.outvars]

    def _inline(self, closed: Any, arguments: Sequence[Node]) -> list[Node]:
        return self.read(closed.jaxpr, closed.consts, arguments)

    def _read_equation(self, equation: Any, inputs: list[Node]) -> Sequence[Node]:
        if equation.primitive is core.primitives.jit_p:
            return self._inline(equation.params["jaxpr"], inputs)
        kinds, rule = self._rules.get(equation.primitive.name, ("", None))
        if (
            rule is not None
            and all(atom.aval.dtype in _KINDS for atom in (*equation.invars, *equation.outvars))
            and (not inputs or inputs[0].dtype.kind in kinds)
            and (results := rule(equation, *inputs)) is not None
        ):
            return [results] if isinstance(results, Node) else results
        return self._foreign(equation, inputs)

    def _foreign(self, equation: Any, inputs: list[Node]) -> list[Node]:
        names = {each.primitive.name for each in _equations_within(equation)}
        if names & _MULTI_DEVICE:
            raise UnreadableError("it spans several devices")
        if any(name.endswith("callback") for name in names):
            raise UnreadableError("it calls back into Python")
        dtypes = tuple(atom.aval.dtype for atom in equation.invars)
        identity: Hashable = equation.primitive, tuple(equation.params.items()), dtypes
        try:
            hash(identity)
        except TypeError:
            identity = object()
        results = [_array_type(var.aval) for var in equation.outvars]
        function = foreign.Foreign(identity, partial(_bind, equation), results)
        if any(x.data is None for x in inputs):
            is_custom = any(name.startswith("custom_") for name in names)
            moving = tuple(at for at, x in enumerate(inputs) if is_custom and self._is_moving(x))
            return foreign.call(foreign.as_differentiated(function, moving) if moving else function, inputs)
        outputs = foreign.call(function, inputs or [self._graph.constant(False)])
        run = XlaFunction([], ancestors(outputs), outputs).load(self._cache)
        return [self._graph.adopt(array) for array in run()]

    def _is_moving(self, node: Node) -> bool:
        """Whether a derivative by the variables can reach `node`."""
        pending = [node]
        while pending:
            last = pending[-1]
            if unknown := [x for x in last.inputs if x not in self._moves]:
                pending += unknown
            else:
                moves = passes_derivatives(last) and any(self._moves[x] for x in last.inputs)
                self._moves.setdefault(pending.pop(), moves)
        return self._moves[node] and is_inexact(node.dtype)

    def _cond(self, equation: Any, which: Node, *operands: Node) -> list[Node] | None:
        return (
            None
            if which.data is None
            else self._inline(equation.params["branches"][int(which.data)], operands)
        )

    def _platform_index(self, equation: Any) -> Node:
        """The branches all compute the same thing, so take the one for every platform, if there is one."""
        platforms = equation.params["platforms"]
        if None not in platforms:
            raise UnreadableError("it depends on the platform")
        here = (at for at, names in enumerate(platforms) if names is None or jax.default_backend() in names)
        return self._graph.constant(next(here), _result(equation).dtype)

    def _iota(self, equation: Any) -> Node:
        result, axis = _result(equation), equation.params["dimension"]
        line = np.arange(result.shape[axis]).reshape(-1, *[1] * (result.ndim - axis - 1))
        return ops.broadcast(self._graph.constant(line, result.dtype), result.shape)

    def _svd(self, equation: Any, x: Node) -> list[Node] | None:
        params = equation.params
        is_full = params["compute_uv"] and params["full_matrices"] and x.shape[-1] != x.shape[-2]
        is_special = params["subset_by_index"] not in (None, (0, min(x.shape[-2:]))) or params.get(
            "algorithm"
        )
        if is_full or is_special or not x.size:
            return None
        self.has_decompositions = True
        u, s, vh = decompositions.svd(x, self._separate)
        return [s, u, vh] if params["compute_uv"] else [s]

    def _qr(self, equation: Any, x: Node) -> list[Node] | None:
        m, n = x.shape[-2:]
        if equation.params["pivoting"] or m < n or (equation.params["full_matrices"] and m > n) or not x.size:
            return None
        self.has_decompositions = True
        return decompositions.qr(x, self._separate)

    def _eigh(self, equation: Any, x: Node) -> list[Node] | None:
        params = equation.params
        if params["subset_by_index"] is not None or params.get("algorithm") or not x.size:
            return None
        x = decompositions.hermitian_part(x) if self._is_moving(x) else x
        self.has_decompositions = True
        return decompositions.eigh(x, self._separate, lower=params["lower"])


def read_function(function: Callable[..., Any], *arguments: Node) -> list[Node]:
    """Trace a JAX function of arrays into the graph of `arguments`. Returns its results, flattened."""
    closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments))
    return Reader(arguments[0].graph, arguments).read(closed.jaxpr, closed.consts, arguments)
