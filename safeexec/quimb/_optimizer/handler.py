"""The object that the optimiser asks for losses and derivatives."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from quimb.tensor.optimize import ArrayInfo
from quimb.utils import tree_flatten, tree_unflatten

from safeexec._errors import SafeExecWarning
from safeexec._jax import config
from safeexec._serialize.resident import Resident
from safeexec._system.disk_cache import DiskCache
from safeexec._telemetry.progress import Progress
from safeexec.quimb._autodiff import partition
from safeexec.quimb._autodiff.reader import UnreadableError
from safeexec.quimb._optimizer.objective import Objective
from safeexec.quimb._optimizer.overhead import OverheadCheck
from safeexec.quimb._optimizer.parts import Part, Quantity, graph_parts, plain_parts
from safeexec.quimb._optimizer.share import Evaluation, Share, evaluate_resident, worker_platform
from safeexec.quimb._optimizer.tracing import TracedLosses, without_garbage_collection
from safeexec.quimb._optimizer.vectorizer import Vector, to_arrays, to_vector
from safeexec.quimb._tasks import map_pure

#: The attributes that the first release stored under other names.
_RENAMED = {"_store": "cache", "_problem": "_objective"}


class Handler:
    """Plans each quantity when it is first asked for, and keeps the plans until the objective changes."""

    #: A quicker way to the loss and gradient, for use where the native engine would run.
    shortcut: Callable[[Vector], tuple[float, Vector]] | None = None
    to_constant = staticmethod(jax.numpy.asarray)

    def __init__(
        self,
        executor: Any,
        cache: DiskCache | None,
        shows_progress: Callable[[], bool],
        *,
        jit_fn: bool,
        device: Any,
    ) -> None:
        self.executor = executor
        self.jit_fn = jit_fn
        self.device = device
        #: The exception that ended the latest evaluation, if one did.
        self.failure: Exception | None = None
        self.cache = cache
        self._shows_progress = shows_progress
        self._overhead = OverheadCheck()

    def set_objective(self, objective: Objective) -> None:
        self._given = objective
        self._is_wide = any(np.dtype(info.dtype).char in "dD" for info in objective.infos)
        self._forget()

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, JAX computes in 64 bits on this thread if any parameter has 64 bits."""
        return jax.enable_x64(True) if self._is_wide else contextlib.nullcontext()

    @functools.cached_property
    def _objective(self) -> Objective:
        return self._given.with_jax_constants()

    def _forget(self) -> None:
        self._settings = config.raw_values()
        vars(self).pop("_objective", None)
        self._traced: TracedLosses | None = None
        self._shares: dict[Quantity, list[Resident[Share]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces and plans again."""
        return vars(self) | {"_settings": None, "_traced": None, "_shares": {}, "failure": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})
        self.set_objective(vars(self).get("_given") or self._objective)

    # quimb's interface for handlers, which takes and gives the variables' pytree.

    def value(self, arrays: Any) -> Any:
        return np.asarray(self.evaluate(Quantity.LOSS, to_vector(tree_flatten(arrays)))[0])

    def value_and_grad(self, arrays: Any) -> tuple[Any, Any]:
        loss, gradient = self.evaluate(Quantity.GRADIENT, to_vector(tree_flatten(arrays)))
        return np.asarray(loss), self._tree(gradient)

    def hessp(self, primals: Any, tangents: Any) -> Any:
        vectors = (to_vector(tree_flatten(tree)) for tree in (primals, tangents))
        return self._tree(self.evaluate(Quantity.HESSP, *vectors)[1])

    def _tree(self, vector: Vector) -> Any:
        arrays = to_arrays(vector, self._given.infos)
        return tree_unflatten(arrays, self._given.layout, lambda leaf: isinstance(leaf, ArrayInfo))

    def evaluate(
        self, quantity: Quantity, vector: Vector, tangent: Vector | None = None
    ) -> tuple[float, Vector]:
        """The loss, and the derivative that `quantity` names."""
        self.failure = None
        try:
            device = jax.default_device(jax.devices(self.device)[0]) if self.device else None
            with device or contextlib.nullcontext(), self.precision():
                if config.raw_values() != self._settings:
                    self._forget()
                if self.shortcut and quantity is not Quantity.HESSP and self._may_take_shortcut():
                    return self.shortcut(vector)
                loss, derivative = _total(self._evaluations(quantity, vector, tangent), vector.size)
                if _is_checking_numbers() and not (np.isfinite(loss) and np.isfinite(derivative).all()):
                    # JAX finds the operation at fault, and raises what it would in quimb.
                    parts = plain_parts(self._objective, quantity, jit=self.jit_fn)
                    Share(dict(enumerate(parts)), None).evaluate(vector, tangent)
                return loss, derivative
        except Exception as error:
            self.failure = error
            raise

    def _may_trace(self) -> bool:
        settings: Any = jax.config
        return self.jit_fn and not settings.jax_disable_jit

    def _may_take_shortcut(self) -> bool:
        return self._may_trace() and not _is_checking_numbers() and worker_platform() == "cpu"

    def _evaluations(self, quantity: Quantity, vector: Vector, tangent: Vector | None) -> list[Evaluation]:
        if quantity not in self._shares:
            return self._first_evaluations(quantity, vector, tangent)
        started = time.perf_counter()
        evaluations = self._run(self._shares[quantity], vector, tangent)
        if self.executor is not None:
            self._overhead.note(time.perf_counter() - started, evaluations)
        return evaluations

    def _run(
        self,
        shares: list[Resident[Share]],
        vector: Vector,
        tangent: Vector | None,
        on_done: Callable[[], object] = lambda: None,
    ) -> list[Evaluation]:
        if self.executor is not None:
            return map_pure(
                self.executor, evaluate_resident, [(share, vector, tangent) for share in shares], on_done
            )
        evaluation = shares[0].value.evaluate(vector, tangent)
        on_done()
        return [evaluation]

    def _progress(self, label: str, total: int, *, enabled: bool = True) -> Progress:
        return Progress(label, total, enabled=enabled and self._shows_progress())

    def _first_evaluations(
        self, quantity: Quantity, vector: Vector, tangent: Vector | None
    ) -> list[Evaluation]:
        with without_garbage_collection():
            planned = self._planned(quantity) if self._may_trace() else None
        is_planned = isinstance(planned, list)
        parts = (
            planned if isinstance(planned, list) else plain_parts(self._objective, quantity, jit=self.jit_fn)
        )
        hands = partition.deal([part.nanoseconds for part in parts], self._workers())
        shares = [
            Resident(Share({at: parts[at] for at in hand}, self.cache), "TNOptimizer parts") for hand in hands
        ]
        is_ready = is_planned and self.executor is None
        if is_ready:
            shares[0].value.load(progress=self._shows_progress())
        label = f"{'Loading' if is_planned else 'Compiling'} the {quantity.value}"
        with self._progress(label, len(shares), enabled=self.jit_fn and not is_ready) as progress:
            evaluations = self._run(shares, vector, tangent, progress.advance)
        self._shares[quantity] = shares
        # Only now: if the loss is itself at fault, its plain parts have raised the error that quimb would.
        if isinstance(planned, str):
            message = f"The {quantity.value} is compiled term by term, which is slower, because {planned}."
            warnings.warn(message, SafeExecWarning, stacklevel=2)
        return evaluations

    def _workers(self) -> int:
        return 1 if self.executor is None else max(1, self.executor.size)

    def _planned(self, quantity: Quantity) -> list[Part] | str:
        """The parts, or why the losses must run as they were written."""
        probes = [] if self.executor is None else [()] * self._workers()
        for _ in probes:
            self.executor.submit(worker_platform)  # not awaited: the workers start while this process traces
        if self._traced is None:
            with self._progress("Tracing the losses", len(self._objective.losses)) as progress:
                self._traced = TracedLosses(self._objective, progress.advance)
        platforms = sorted(set(map_pure(self.executor, worker_platform, probes))) or [worker_platform()]
        try:
            parts = graph_parts(
                self._traced, self._objective.infos, quantity, self.cache, native=platforms == ["cpu"]
            )
            for part in parts if probes else ():
                part.export(platforms)
        except UnreadableError as error:
            return str(error)
        except Exception as error:  # such as a custom rule that holds on to the trace that it came from
            return f"planning it raised {type(error).__name__}: {error}"
        return list(parts)


def _is_checking_numbers() -> bool:
    settings: Any = jax.config
    return bool(settings.jax_debug_nans or settings.jax_debug_infs)


def _total(evaluations: list[Evaluation], size: int) -> tuple[float, Vector]:
    """Parts are added in their order, wherever they ran."""
    loss, derivative = 0.0, np.zeros(size)
    for _, (term, addend) in sorted(item for each in evaluations for item in each.contributions.items()):
        loss += term
        if addend is not None:
            derivative += addend
    return loss, derivative
