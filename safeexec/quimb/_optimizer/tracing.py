"""Traces the losses, in time linear in their size.

The gates are built and `norm_fn` is applied once, in an outer trace. Each loss is then traced by itself
within that, as in quimb, so it sees the arrays that it captures as they are at its turn.
"""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import quimb.tensor as qtn
from quimb.tensor.circuit import PARAM_GATES
from quimb.utils import tree_flatten

from safeexec._errors import InputError
from safeexec.quimb import _compat
from safeexec.quimb._autodiff import Node
from safeexec.quimb._autodiff.reader import Body, Reader
from safeexec.quimb._optimizer import sharing
from safeexec.quimb._optimizer.branching import Recording
from safeexec.quimb._optimizer.objective import Objective, copied
from safeexec.quimb._optimizer.tracer_errors import TRACER_ERRORS


class _EvaluatedGate:
    """A parametrising function that remembers its result for one set of parameters.

    Conjugating or reshaping a parametrised tensor makes quimb call its function again, in every term.
    """

    def __init__(self, tensor: Any, result: Any) -> None:
        self.__wrapped__, self._params, self._result = tensor.fn, tensor.params, result

    def __call__(self, params: Any) -> Any:
        return self._result if params is self._params else self.__wrapped__(params)


def _tensors(tree: Any) -> list[Any]:
    found: list[Any] = []
    for part in tree_flatten(tree):
        found += [part] if isinstance(part, qtn.Tensor) else _compat.network_inside(part) or ()
    return found


def _evaluate_gates(tree: Any) -> None:
    """quimb's own gates are known to be safe under `vmap`, so each kind is traced once."""
    known = {id(function) for function in PARAM_GATES.values() if function.__module__.startswith("quimb.")}
    gates = [tensor for tensor in _tensors(tree) if isinstance(tensor, qtn.PTensor)]
    kinds: dict[Any, dict[int, Any]] = defaultdict(dict)
    for gate in gates:
        if id(gate.fn) in known and isinstance(gate.params, jax.core.Tracer):
            kinds[gate.fn, gate.params.shape, gate.params.dtype][id(gate.params)] = gate.params
    results: dict[tuple[int, int], Any] = {}
    for (function, *_), params in kinds.items():
        stacked = jax.vmap(function)(jnp.stack(list(params.values())))
        results |= {
            (id(function), key): array for key, array in zip(params, jnp.unstack(stacked), strict=True)
        }
    for gate in gates:
        result = results.get((id(gate.fn), id(gate.params)))
        result = gate.data if result is None else result
        _compat.set_parametrising_function(gate, _EvaluatedGate(gate, result), result.shape)


def _arrays(tree: Any) -> list[Any]:
    """The arrays in `tree`, which for a block-sparse tensor are its blocks."""
    parts = [*(tensor.data for tensor in _tensors(tree)), *tree_flatten(tree)]
    holders = (part for part in parts if hasattr(part, "blocks") and hasattr(part, "get_params"))
    return [*parts, *tree_flatten([holder.get_params() for holder in holders])]


def _targets(prepare: Callable[[], Any]) -> Iterator[Any]:
    """A target for each loss in turn, free of any change that the earlier losses made in place."""
    original = prepare()
    parts = tree_flatten(original)
    if not all(isinstance(part, jax.Array) or _compat.network_inside(part) is not None for part in parts):
        yield original
        while True:
            yield prepare()
    # A copy for each loss would take time quadratic in the size of a circuit, so one is kept until it
    # changes.
    is_watchable = isinstance(original, qtn.TensorNetwork) and all(
        isinstance(tensor.data, jax.Array | np.ndarray) for tensor in original
    )
    while True:
        target = copied(original)
        watch = _compat.NetworkWatch(target) if is_watchable else None
        yield target
        while watch and watch.restore():
            yield target


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Tracing and planning make many objects that stay alive, so collections would only slow them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Outer(NamedTuple):
    """Stands for an output of the outer trace."""

    position: int


def _run(
    objective: Objective, arrays: Sequence[Any], on_loss: Callable[[], object]
) -> Iterator[Callable[[], Any]]:
    """For each loss in turn, a function that traces it. Call this within the trace around them all."""
    work = sharing.SharedWork()

    def prepare() -> Any:
        target = objective.inject(arrays)
        _evaluate_gates(target)
        target = objective.norm_fn(target)
        work.add(_arrays(target))
        return target

    def value(loss: Callable[..., Any], target: Any) -> Any:
        with work.in_use():
            return jnp.asarray(loss(target, **keywords))

    keywords = objective.keywords()
    _evaluate_gates([keywords[name] for name in objective.constants.keys() - objective.options.keys()])
    for loss, target in zip(objective.losses, _targets(prepare), strict=False):
        yield partial(value, loss, target)
        on_loss()


def _in_one_trace(objective: Objective, *arrays: Any) -> list[Any]:
    return [value() for value in _run(objective, arrays, lambda: None)]


class Jaxprs:
    """The traces of losses that do the same at every point."""

    def __init__(self, objective: Objective, on_loss: Callable[[], object]) -> None:
        types = [jax.ShapeDtypeStruct(info.shape, info.dtype) for info in objective.infos]
        #: Each loss's jaxpr and constants.
        self._inner: list[tuple[Body, list[Any]]] = []

        def nested(*arrays: Any) -> list[Any]:
            outputs: list[Any] = []
            for value in _run(objective, arrays, on_loss):
                closed = jax.make_jaxpr(value)()
                self._inner.append(_kept(closed, outputs))
            return outputs

        outer = None
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            outer = jax.make_jaxpr(nested)(*types)
        if outer is None or any(isinstance(each, jax.core.Tracer) for each in outer.consts):
            # One loss has left an array behind for another, so they need one trace between them.
            self._inner = []
            outer = jax.make_jaxpr(partial(_in_one_trace, objective))(*types)
        self._outer = _kept(outer, [])

    def read(self, reader: Reader, variables: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """The value of each loss, and no guards."""
        outputs = reader.read(*self._outer, variables)
        values = []
        for jaxpr, kept in self._inner:
            values += reader.read(
                jaxpr, [outputs[x.position] if isinstance(x, _Outer) else x for x in kept], []
            )
        return values or outputs, []


Trace = Jaxprs | Recording


def _needs_values(error: Exception) -> bool:
    """For a traced shape or slice JAX raises a plain error, which names the tracer."""
    return isinstance(error, TRACER_ERRORS) or (
        isinstance(error, TypeError | IndexError) and "Tracer" in str(error)
    )


def trace(
    objective: Objective, arrays: Sequence[Any], on_loss: Callable[[], object], earlier: Trace | None
) -> Trace | None:
    """A trace that is right at `arrays`, or None if only an eager run can follow the losses.

    It tries JAX's own trace, then a `Recording`, then one that `answers_jax`. Each of these holds at fewer
    points than the one before. Those that failed for the `earlier` trace are skipped.
    """
    sharing.register()
    record = partial(Recording, partial(_in_one_trace, objective), arrays)
    if not isinstance(earlier, Recording):
        try:
            return Jaxprs(objective, on_loss)
        except Exception as error:
            if not _needs_values(error):
                raise
    if not (isinstance(earlier, Recording) and earlier.answers_jax):
        with contextlib.suppress(Exception):
            return record(answers_jax=False)
    try:
        return record(answers_jax=True)
    except (*TRACER_ERRORS, InputError):
        raise
    except Exception:  # If the loss is at fault, the eager run raises this again.
        return None


def _kept(closed: Any, outputs: list[Any]) -> tuple[Body, list[Any]]:
    """A jaxpr and its constants as they are now. Tracers, which cannot be kept, join `outputs`."""
    constants: list[Any] = []
    for constant in closed.consts:
        if isinstance(constant, jax.core.Tracer):
            constants.append(_Outer(len(outputs)))
            outputs.append(constant)
        else:
            constants.append(constant if isinstance(constant, jax.Array) else np.array(constant))
    return Body(*(getattr(closed.jaxpr, field) for field in Body._fields)), constants
