"""The parts of a loss, each of which gives its own value and derivative."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from safeexec._system.disk_cache import DiskCache
from safeexec.quimb._autodiff import Graph, Node, Plan, gradients, ops, partition
from safeexec.quimb._autodiff.cpu.kernel_plan import Arena
from safeexec.quimb._autodiff.graph import ancestors
from safeexec.quimb._autodiff.reader import Reader, UnreadableError
from safeexec.quimb._autodiff.reverse import hessian_product
from safeexec.quimb._autodiff.table import decompositions
from safeexec.quimb._autodiff.table.jax_rules import Call
from safeexec.quimb._autodiff.xla import XlaFunction
from safeexec.quimb._llvm import linker
from safeexec.quimb._optimizer import tracer_errors
from safeexec.quimb._optimizer.footprint import plan_within, too_large
from safeexec.quimb._optimizer.objective import Objective
from safeexec.quimb._optimizer.tracing import Trace
from safeexec.quimb._optimizer.vectorizer import Vector, to_arrays, to_nodes, to_vector


class Contribution(NamedTuple):
    loss: float
    #: The gradient or the Hessian product, if one was asked for.
    derivative: NDArray[Any] | None
    #: False if the loss takes another branch here than the one that was traced.
    holds: bool = True


#: `(vector, tangent) -> contribution`
Evaluator = Callable[[Vector, Vector | None], Contribution]


class Quantity(enum.Enum):
    LOSS = "loss"
    GRADIENT = "gradient"
    HESSP = "Hessian product"


#: How often each quantity differentiates the loss.
_DERIVATIVES = {Quantity.LOSS: 0, Quantity.GRADIENT: 1, Quantity.HESSP: 2}


@dataclass
class GraphPart:
    """`code` takes the vector, and for a Hessian product the tangent.

    Its first result has the value of each term, and then how many guards failed (see `branching`).
    """

    code: Plan | XlaFunction
    nanoseconds: float
    has_decompositions: bool

    def export(self, platforms: Sequence[str]) -> None:
        for function in self.code.python_functions if isinstance(self.code, Plan) else [self.code]:
            if isinstance(function, XlaFunction):
                function.export(platforms)

    def load(self, cache: DiskCache | None, **options: Any) -> Evaluator:
        run = self.code.load(cache, **options) if isinstance(self.code, Plan) else self.code.load(cache)

        def evaluate(vector: Vector, tangent: Vector | None) -> Contribution:
            values, *derivative = run(vector) if tangent is None else run(vector, tangent)
            *terms, failures = values.tolist()
            return Contribution(sum(terms), derivative[0] if derivative else None, not failures)

        return evaluate


@dataclass
class PlainPart:
    """One loss, jitted as it stands or not at all, as in quimb."""

    objective: Objective
    quantity: Quantity
    jit: bool
    nanoseconds: float = math.inf
    has_decompositions: bool = False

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
            with tracer_errors.explained():
                loss, cotangents = function(arrays(vector), arrays(tangent))
            # JAX's cotangent is the conjugate of the derivative by real and imaginary parts.
            derivative = to_vector(map(np.conj, cotangents)) if cotangents else None
            return Contribution(np.asarray(loss).item(), derivative)

        return evaluate


Part = GraphPart | PlainPart


def plain_parts(objective: Objective, quantity: Quantity, *, jit: bool) -> list[Part]:
    return [PlainPart(each, quantity, jit) for each in objective.one_by_one()]


def graph_parts(
    traced: Trace,
    infos: Sequence[Any],
    quantity: Quantity,
    cache: DiskCache | None,
    *,
    separates: bool,
    memory: int | None,
) -> list[GraphPart]:
    """`memory` is that of the machines whose CPUs will run the parts, or None for other devices."""
    graph, derivatives = Graph(separates=separates), _DERIVATIVES[quantity]
    dtype = np.result_type(*{ops.real_dtype(np.dtype(info.dtype)) for info in infos})
    vector = graph.input([int(sum(info.real_size for info in infos))], dtype, moves=derivatives > 0)
    inputs = [vector, graph.input(vector.shape, dtype)] if quantity is Quantity.HESSP else [vector]
    losses, guards = traced.read(Reader(graph, derivatives, cache), to_nodes(vector, infos))
    if any(loss.shape or loss.dtype.kind == "c" or not ops.is_inexact(loss.dtype) for loss in losses):
        raise UnreadableError("it is not a real scalar")
    with_results = [node for node in ancestors(losses) if node.results]
    has_decompositions = any(node.op in decompositions.ROWS for node in with_results)
    # A derivative that is not linear must get one loss's whole cotangent, as in quimb, and no other's.
    is_linear = all(node.params.is_linear for node in with_results if isinstance(node.params, Call))
    groups = partition.into_parts(partition.terms_of(losses) if is_linear else losses, vector.size)
    runs = [terms for terms, _ in groups]
    outputs = [
        _outputs(terms, own, inputs, quantity, is_linear=is_linear)
        for terms, own in zip(runs, partition.beside(runs, guards), strict=True)
    ]
    codes: list[Plan | XlaFunction] = [
        XlaFunction(inputs, ancestors(own), own) if memory is None else plan_within(memory, inputs, own)
        for own in outputs
    ]
    return [
        GraphPart(code, forward * 3**derivatives, has_decompositions)
        for code, (_, forward) in zip(codes, groups, strict=True)
    ]


def _outputs(
    terms: Sequence[Node],
    guards: Sequence[Node],
    inputs: Sequence[Node],
    quantity: Quantity,
    *,
    is_linear: bool,
) -> list[Node]:
    widest = max((term.dtype for term in terms), key=lambda dtype: dtype.itemsize)
    failures = sum(guards, terms[0].graph.constant(0, np.float32))
    values = ops.stack([ops.convert(x, np.promote_types(widest, np.float32)) for x in (*terms, failures)])
    if quantity is Quantity.LOSS:
        return [values]
    first, *others = (gradients(own, inputs[:1])[0] for own in ([terms] if is_linear else zip(terms)))
    gradient = sum(others, first)
    return [values, gradient if quantity is Quantity.GRADIENT else hessian_product(gradient, *inputs)]


def plans_of(parts: Sequence[Part]) -> list[Plan]:
    return [part.code for part in parts if isinstance(part, GraphPart) and isinstance(part.code, Plan)]


def compile_kernels(parts: Sequence[Part], cache: DiskCache | None, *, progress: bool) -> None:
    names = [name for plan in plans_of(parts) for name in plan.kernels]
    linker.kernel_addresses(names, cache, progress=progress)


def load(
    cache: DiskCache | None, parts: Sequence[Part], thread_count: int
) -> Callable[[Vector, Vector | None], list[Contribution]]:
    """What one thread calls at each step. Its parts run in turn, and share one block of memory."""
    size = max((plan.arena_bytes for plan in plans_of(parts)), default=0)
    try:
        arena = Arena(size)
    except MemoryError:
        raise too_large(size, "which this process could not get") from None
    evaluators = [part.load(cache, arena=arena, thread_count=thread_count) for part in parts]
    return lambda vector, tangent: [evaluate(vector, tangent) for evaluate in evaluators]
