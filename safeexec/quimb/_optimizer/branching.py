"""Traces a function that branches on its values, as a truncation by `cutoff` does.

`jax.make_jaxpr` refuses `if x > 0` and `int(count)`. This trace answers them, from the values at one point,
and keeps each answer as a guard. The trace is right wherever its guards hold.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import autoray
import jax
import numpy as np
from jax.extend import core

from safeexec.quimb._autodiff import Graph, Node, ops
from safeexec.quimb._autodiff.reader import Body, Reader
from safeexec.quimb._compat import largest_bond_of
from safeexec.quimb._memory_limit import memory_limit
from safeexec.quimb._optimizer.footprint import plan_within


class _Guard(NamedTuple):
    var: Any
    expected: Any
    #: Larger values count as this one.
    ceiling: int | None


class _Value(jax.core.Tracer):  # type: ignore[type-arg, unused-ignore]
    """A tracer that `if` and `int()` can read, unless it `moves`: its derivative would then be lost."""

    __slots__ = ("moves", "recording", "variable")

    def __init__(self, recording: "Recording", var: Any, moves: bool) -> None:
        super().__init__(recording, var.aval)
        self.recording, self.variable, self.moves = recording, var, moves

    def _decided(self, ceiling: int | None = None) -> Any:
        if self.moves:
            raise jax.errors.TracerArrayConversionError(self)
        return self.recording.decide(self.variable, ceiling)

    def _as(self, dtype: type, ceiling: int | None = None) -> Any:
        """Its value as a bool or an int. The guard is on that, and not on the exact number behind it."""
        with core.set_current_trace(self.recording):
            converted: Any = jax.lax.convert_element_type(self, jax.dtypes.canonicalize_dtype(dtype))
        return converted._decided(ceiling)

    def __bool__(self) -> bool:
        return bool(self._as(bool))

    def __int__(self) -> int:
        frame: Any = inspect.currentframe()
        return int(self._as(int, largest_bond_of(frame.f_back)).item())

    def __index__(self) -> int:
        return operator.index(self._decided())

    def __float__(self) -> float:
        return float(self._decided())

    def __array__(self, dtype: Any = None, **_: Any) -> Any:  # type: ignore[override, unused-ignore]
        return np.array(self._decided(), dtype)

    def item(self, *position: int) -> Any:
        """A number with a derivative stays traced, so that it can be both compared and computed with."""
        if not self.moves:
            return self._decided().item(*position)
        array: Any = self
        return array.ravel()[position] if len(position) == 1 else array[position].reshape(())

    def tolist(self) -> Any:
        return self._decided().tolist()

    def to_concrete_value(self) -> Any:
        return self._decided() if self.recording.answers_jax and self.dtype.kind in "biu" else None


autoray.register_backend(_Value, "jax")


class Recording(jax.core.Trace):
    """A trace of `function` at `arrays`.

    With `answers_jax`, JAX's own code is told values too, which `x[mask]` and `x[:count]` need. It also asks
    where it could do without, so such a trace has more guards.
    """

    def __init__(
        self, function: Callable[..., list[Any]], arrays: Sequence[Any], *, answers_jax: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.answers_jax = answers_jax
        self._equations: list[Any] = []
        self._constants: dict[Any, Any] = {}
        self._guards: list[_Guard] = []
        # A graph of constants computes each node as it is added.
        self._evaluator = Reader(Graph(), derivatives=0)
        self._evaluated = 0
        self._variables = [core.Var(jax.typeof(array)) for array in arrays]
        self._values = dict(zip(self._variables, map(self._evaluator.graph.constant, arrays), strict=True))
        try:
            with core.set_current_trace(self):
                self._outputs = list(
                    map(self._var, function(*(_Value(self, v, True) for v in self._variables)))
                )
        finally:
            self.invalidate()  # type: ignore[no-untyped-call, unused-ignore]
            del self._evaluator, self._values

    def _var(self, x: Any) -> Any:
        if isinstance(x, _Value) and x.recording is self:
            return x.variable
        var = core.Var(jax.typeof(x))
        self._constants[var] = x if isinstance(x, jax.Array) else np.array(x, var.aval.dtype)  # type: ignore[attr-defined, unused-ignore]
        return var

    def stage_value(self, val: Any) -> Any:
        return val if isinstance(val, _Value) else _Value(self, self._var(val), False)

    def process_primitive(self, primitive: Any, tracers: Sequence[Any], params: Any, /) -> Any:
        inputs = list(map(self._var, tracers))
        avals, effects = primitive.abstract_eval(*(var.aval for var in inputs), **params)
        outputs = list(map(core.Var, avals if primitive.multiple_results else [avals]))
        self._equations.append(core.new_jaxpr_eqn(inputs, outputs, primitive, params, effects))
        moves = primitive.name != "stop_gradient" and any(isinstance(x, _Value) and x.moves for x in tracers)
        results = [_Value(self, var, moves and ops.is_inexact(var.aval.dtype)) for var in outputs]  # type: ignore[attr-defined, unused-ignore]
        return results if primitive.multiple_results else results[0]

    def _under_jit(self, method: str, *arguments: Any, **params: Any) -> Any:
        """Have a jit turn a custom derivative into one equation. The last argument has the operands."""

        def staged(*operands: Any) -> Any:
            with core.take_current_trace() as trace:
                return getattr(trace, method)(*arguments[:-1], operands, **params)

        with core.set_current_trace(self):
            return jax.jit(staged)(*arguments[-1])

    def process_custom_jvp_call(self, *arguments: Any, **params: Any) -> Any:
        return self._under_jit("process_custom_jvp_call", *arguments, **params)

    def process_custom_vjp_call(self, *arguments: Any, **params: Any) -> Any:
        return self._under_jit("process_custom_vjp_call", *arguments, **params)

    def _node(self, var: Any) -> Node:
        return self._values.get(var) or self._evaluator.constant(self._constants[var], var.aval)

    def decide(self, var: Any, ceiling: int | None) -> Any:
        """The value of `var` at this point, which the trace assumes from now on."""
        with jax.core.eval_context():
            for equation in self._equations[self._evaluated :]:
                results = self._evaluator.read_equation(equation, list(map(self._node, equation.invars)))
                self._values.update(zip(equation.outvars, results, strict=True))
            self._evaluated = len(self._equations)
            node = _capped(self._node(var), ceiling)
            if (value := node.data) is None:  # it needs arrays that are too large to compute unchecked
                (value,) = plan_within(memory_limit(), [], [node]).load(cache=False)()
        self._guards.append(_Guard(var, value, ceiling))
        return value

    def read(self, reader: Reader, variables: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """The function's results, and for each guard a number that is zero where it holds."""
        outputs = [*self._outputs, *(guard.var for guard in self._guards)]
        effects = {effect for equation in self._equations for effect in equation.effects}
        body = Body(list(self._constants), self._variables, outputs, self._equations, effects)
        nodes = reader.read(body, list(self._constants.values()), variables)
        failures = [
            ops.elementwise("ne", _capped(node, guard.ceiling), reader.graph.constant(guard.expected))
            for node, guard in zip(nodes[len(self._outputs) :], self._guards, strict=True)
        ]
        return nodes[: len(self._outputs)], [ops.sum(ops.convert(each, np.float32)) for each in failures]


def _capped(node: Node, ceiling: int | None) -> Node:
    return node if ceiling is None else ops.arithmetic("min", node, ceiling)
