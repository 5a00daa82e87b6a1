"""The parts of a loss, each of which gives its own value and derivative."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from safeexec._system.disk_cache import DiskCache
from safeexec.quimb._autodiff import Graph, Node, Plan, gradients, make_plan, ops, partition
from safeexec.quimb._autodiff.cpu.plan import XlaStage
from safeexec.quimb._autodiff.graph import ancestors
from safeexec.quimb._autodiff.reader import Reader, UnreadableError
from safeexec.quimb._autodiff.reverse import hessian_product, is_inexact
from safeexec.quimb._autodiff.xla import XlaFunction
from safeexec.quimb._optimizer.objective import Objective
from safeexec.quimb._optimizer.tracing import TracedLosses
from safeexec.quimb._optimizer.vectorizer import Vector, to_arrays, to_nodes, to_vector

#: A part's loss, and its gradient or Hessian product if one was asked for.
Contribution = tuple[float, NDArray[Any] | None]
#: `(vector, tangent) -> contribution`
Evaluator = Callable[[Vector, Vector | None], Contribution]

_PLAIN_NANOSECONDS = 1e6


class Quantity(enum.Enum):
    LOSS = "loss"
    GRADIENT = "gradient"
    HESSP = "Hessian product"


@dataclass
class GraphPart:
    """`code` takes the vector, the scalar that decompositions take, and for a Hessian product the tangent."""

    code: Plan | XlaFunction
    nanoseconds: float
    has_decompositions: bool

    def export(self, platforms: Sequence[str]) -> None:
        stages = self.code.stages if isinstance(self.code, Plan) else ()
        functions = [stage.function for stage in stages if isinstance(stage, XlaStage)]
        for function in [self.code] if isinstance(self.code, XlaFunction) else functions:
            function.export(platforms)

    def load(self, cache: DiskCache | None, **options: Any) -> Evaluator:
        run = self.code.load(cache, **options) if isinstance(self.code, Plan) else self.code.load(cache)

        def evaluate(vector: Vector, tangent: Vector | None) -> Contribution:
            tangents = () if tangent is None else (tangent,)
            terms, *derivative = run(vector, 0, *tangents)
            if self.has_decompositions and derivative and not np.isfinite(derivative[0]).all():
                _, *derivative = run(vector, 1, *tangents)
            return sum(terms.tolist()), derivative[0] if derivative else None

        return evaluate


@dataclass
class PlainPart:
    """One loss, jitted as it stands or not at all, as in quimb."""

    objective: Objective
    quantity: Quantity
    jit: bool
    nanoseconds: float = _PLAIN_NANOSECONDS

    def _differentiated(self, arrays: list[Any], tangents: list[Any]) -> tuple[Any, list[Any]]:
        if self.quantity is Quantity.LOSS:
            return self.objective(arrays), []
        gradient = jax.value_and_grad(self.objective)
        if self.quantity is Quantity.GRADIENT:
            return gradient(arrays)
        (value, _), (_, product) = jax.jvp(gradient, (arrays,), (tangents,))
        return value, product

    def load(self, cache: DiskCache | None, **options: Any) -> Evaluator:
        function = jax.jit(self._differentiated) if self.jit else self._differentiated
        infos = self.objective.infos

        def arrays(vector: Vector | None) -> list[Any]:
            return [] if vector is None else to_arrays(vector.copy(), infos)

        def evaluate(vector: Vector, tangent: Vector | None) -> Contribution:
            loss, cotangents = function(arrays(vector), arrays(tangent))
            # JAX's cotangent is the conjugate of the derivative by real and imaginary parts.
            return np.asarray(loss).item(), to_vector(map(np.conj, cotangents)) if cotangents else None

        return evaluate


Part = GraphPart | PlainPart


def plain_parts(objective: Objective, quantity: Quantity, *, jit: bool) -> list[Part]:
    return [PlainPart(each, quantity, jit) for each in objective.one_by_one()]


def graph_parts(
    traced: TracedLosses, infos: Sequence[Any], quantity: Quantity, cache: DiskCache | None, *, native: bool
) -> list[GraphPart]:
    graph = Graph()
    dtype = np.result_type(*{ops.real_dtype(np.dtype(info.dtype)) for info in infos})
    vector = graph.input([int(sum(info.real_size for info in infos))], dtype)
    inputs = [vector, graph.input((), np.float32)]
    inputs += [graph.input(vector.shape, dtype)] if quantity is Quantity.HESSP else []
    reader = Reader(graph, [] if quantity is Quantity.LOSS else [vector], inputs[1], cache)
    losses = traced.read(reader, to_nodes(vector, infos))
    if any(loss.shape or loss.dtype.kind == "c" or not is_inexact(loss.dtype) for loss in losses):
        raise UnreadableError("it is not a real scalar")
    parts = []
    for terms, nanoseconds in partition.into_parts(partition.terms_of(losses), vector.size):
        outputs = _outputs(terms, inputs, quantity)
        code = make_plan(inputs, outputs) if native else XlaFunction(inputs, ancestors(outputs), outputs)
        parts.append(GraphPart(code, nanoseconds, reader.has_decompositions))
    return parts


def _outputs(terms: Sequence[Node], inputs: Sequence[Node], quantity: Quantity) -> list[Node]:
    widest = max((term.dtype for term in terms), key=lambda dtype: dtype.itemsize)
    values = ops.stack([ops.convert(term, np.promote_types(widest, np.float32)) for term in terms])
    if quantity is Quantity.LOSS:
        return [values]
    (gradient,) = gradients(terms, inputs[:1])
    return [
        values,
        gradient if quantity is Quantity.GRADIENT else hessian_product(gradient, inputs[0], inputs[2]),
    ]
