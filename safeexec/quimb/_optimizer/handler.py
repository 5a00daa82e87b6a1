"""The object that the optimiser asks for losses and derivatives."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from quimb.tensor.optimize import ArrayInfo
from quimb.utils import tree_flatten, tree_unflatten

from safeexec._errors import InputError, SafeExecWarning
from safeexec._jax import config
from safeexec._system.disk_cache import DiskCache
from safeexec._telemetry.progress import Progress
from safeexec.quimb import _threads
from safeexec.quimb._autodiff.reader import UnreadableError
from safeexec.quimb._memory_limit import memory_limit
from safeexec.quimb._optimizer import parts, tracer_errors, tracing
from safeexec.quimb._optimizer.objective import Objective
from safeexec.quimb._optimizer.parts import Contribution, Part, Quantity
from safeexec.quimb._optimizer.shortcut import Shortcut
from safeexec.quimb._optimizer.vectorizer import Vector, to_arrays, to_vector
from safeexec.quimb._parallel import Runner, map_pure, warn_if_wasted
from safeexec.quimb._precision import in_64_bits

#: A line search may go back and forth between branches, so a few are kept.
_MOST_BRANCHES = 3


class _Machine(NamedTuple):
    platform: str
    memory: int
    cores: int


def _platform() -> str:
    """Where JAX computes by default."""
    chosen = jax.default_device.value
    return str(jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen))


@functools.cache
def _has_plugins() -> bool:
    """Whether JAX may find a platform beside the CPU, in any of the places where it looks for one."""
    return bool(
        any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
        or importlib.metadata.entry_points(group="jax_plugins")
        or os.environ.keys() & {"PJRT_NAMES_AND_LIBRARY_PATHS", "TPU_LIBRARY_PATH"}
    )


def is_on_cpu() -> bool:
    """It starts JAX's back end only to find out, since that takes about 1 GiB of address space."""
    is_known = jax.default_device.value is None and (
        config.chosen_devices()[0] == "cpu" or not _has_plugins()
    )
    return is_known or _platform() == "cpu"


def _machine() -> _Machine:
    """Describe this process. On a worker, the call also imports what the parts will need."""
    return _Machine(_platform(), memory_limit(), _threads.available())


class _Program(NamedTuple):
    """Computes one quantity."""

    run: Runner[Part, Contribution]
    has_decompositions: bool


@dataclass(eq=False)
class _Branch:
    """The losses as traced for one outcome of their `if`s on values. Most losses have only one."""

    #: None if they run eagerly.
    trace: tracing.Trace | None
    #: Keyed by the quantity, and by `Graph.separates`.
    programs: dict[tuple[Quantity, bool], _Program] = field(default_factory=dict)


class Handler:
    """Plans each quantity when it is first asked for, and keeps the plans until the objective changes."""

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
        self._lock = threading.RLock()
        self._has_judged_executor = False

    def set_objective(
        self, objective: Objective, shortcut: Callable[[], Shortcut | None], holders: Sequence[Any]
    ) -> None:
        """`holders` are the user's functions and objects, through which the losses reach their constants."""
        self._given, self._shortcut, self._holders = objective, shortcut, holders
        self._is_wide = any(np.dtype(info.dtype).char in "dD" for info in objective.infos)
        self._forget()

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, JAX computes in 64 bits on this thread if any parameter has 64 bits."""
        return jax.enable_x64(True) if self._is_wide else contextlib.nullcontext()

    def _precision_for_tracing(self) -> contextlib.AbstractContextManager[Any]:
        """As `precision`, but slower, for wherever JAX may trace the user's code."""
        return in_64_bits(self._holders) if self._is_wide else contextlib.nullcontext()

    @functools.cached_property
    def _objective(self) -> Objective:
        return self._given.with_jax_constants()

    def _forget(self) -> None:
        self._settings = config.raw_values()
        vars(self).pop("_objective", None)
        #: The most recently used comes first.
        self._branches: list[_Branch] = []
        self._machines: list[_Machine] = []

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
        device = jax.default_device(jax.devices(self.device)[0]) if self.device else contextlib.nullcontext()
        with self._lock, device:
            self.failure = None
            try:
                with self.precision():
                    if config.raw_values() != self._settings:
                        self._forget()
                is_first_order = quantity is not Quantity.HESSP
                if is_first_order and (shortcut := self._shortcut()) and self._may_take_shortcut():
                    return shortcut(vector)
                return self._evaluate(quantity, vector, tangent)
            except Exception as error:
                self.failure = error
                raise

    def _may_trace(self) -> bool:
        settings: Any = jax.config
        return self.jit_fn and not settings.jax_disable_jit

    def _may_take_shortcut(self) -> bool:
        return self._may_trace() and not _is_checking_numbers() and is_on_cpu()

    def _evaluate(self, quantity: Quantity, vector: Vector, tangent: Vector | None) -> tuple[float, Vector]:
        for at, branch in enumerate(self._branches):
            if at == 0 or (quantity, False) in branch.programs:
                loss, derivative, holds = self._run(branch, quantity, vector, tangent)
                if holds:
                    self._branches.insert(0, self._branches.pop(at))
                    break
        else:
            with self._precision_for_tracing():
                branch = self._trace(vector)
            self._branches = [branch, *self._branches[: _MOST_BRANCHES - 1]]
            # A guard can fail here only where rounding decides the branch, and then either is right.
            loss, derivative, _ = self._run(branch, quantity, vector, tangent)
        may_be_degenerate = branch.programs[quantity, False].has_decompositions and math.isfinite(loss)
        if may_be_degenerate and not np.isfinite(derivative).all():
            _, derivative, _ = self._run(branch, quantity, vector, tangent, separates=True)
        if _is_checking_numbers() and not (math.isfinite(loss) and np.isfinite(derivative).all()):
            # Run the losses under plain JAX, which then raises at the operation that gave the NaN.
            with self._precision_for_tracing():
                parts.load(None, self._plain_parts(branch, quantity), 1)(vector, tangent)
        return loss, derivative

    def _trace(self, vector: Vector) -> _Branch:
        if not self._may_trace():
            return _Branch(None)
        earlier = self._branches[0].trace if self._branches else None
        probes = [()] * (1 if self.executor is None else max(1, self.executor.size))
        for _ in () if self.executor is None or earlier else probes:
            self.executor.submit(_machine)  # not awaited: the workers start while this process traces
        objective, arrays = self._objective, to_arrays(vector, self._given.infos)
        with (
            tracing.without_garbage_collection(),
            tracer_errors.explained(),
            self._progress("Tracing the losses", len(objective.losses), enabled=not earlier) as progress,
        ):
            trace = tracing.trace(objective, arrays, progress.advance, earlier)
        self._machines = self._machines or map_pure(self.executor, _machine, probes)
        return _Branch(trace)

    def _run(
        self,
        branch: _Branch,
        quantity: Quantity,
        vector: Vector,
        tangent: Vector | None,
        *,
        separates: bool = False,
    ) -> tuple[float, Vector, bool]:
        """The loss, the derivative, and whether the losses take this branch here."""
        if program := branch.programs.get((quantity, separates)):
            with self.precision():
                return _total(program.run(vector, tangent), vector.size)
        with self._precision_for_tracing():  # JAX traces a custom derivative only when it is needed.
            return _total(self._plan_and_run(branch, quantity, vector, tangent, separates), vector.size)

    def _plan_and_run(
        self, branch: _Branch, quantity: Quantity, vector: Vector, tangent: Vector | None, separates: bool
    ) -> Sequence[Contribution]:
        planned = self._planned(branch, quantity, separates) if self._may_trace() else None
        is_planned = isinstance(planned, list)
        own = planned if isinstance(planned, list) else self._plain_parts(branch, quantity)
        is_ready = is_planned and self.executor is None
        if is_ready:
            parts.compile_kernels(own, self.cache, progress=self._shows_progress())
        load, threads = partial(parts.load, self.cache), _fit_threads(own, self._machines)
        run = Runner(own, load, self.executor, threads=threads)
        label = f"{'Loading' if is_planned else 'Compiling'} the {quantity.value}"
        is_shown = self.jit_fn and not is_ready and len(self._branches) == 1
        with self._progress(label, len(run.shares), enabled=is_shown) as progress:
            contributions = run(vector, tangent, on_share=progress.advance)
        branch.programs[quantity, separates] = _Program(run, own[0].has_decompositions)
        # Warn only after a run that worked: a loss with a bug should just raise, as it does in quimb.
        if isinstance(planned, str):
            how = "compiled" if isinstance(branch.trace, tracing.Jaxprs) else "run"
            message = f"The {quantity.value} is {how} term by term, which is slower, because {planned}."
            warnings.warn(message, SafeExecWarning, stacklevel=2)
        if parts.plans_of(own) and not self._has_judged_executor:
            self._has_judged_executor = True
            warn_if_wasted(own, self.executor)
        return contributions

    def _progress(self, label: str, total: int, *, enabled: bool = True) -> Progress:
        return Progress(label, total, enabled=enabled and self._shows_progress())

    def _plain_parts(self, branch: _Branch, quantity: Quantity) -> list[Part]:
        return parts.plain_parts(self._objective, quantity, jit=isinstance(branch.trace, tracing.Jaxprs))

    def _planned(self, branch: _Branch, quantity: Quantity, separates: bool) -> list[Part] | str:
        """The parts, or why the losses must run as they were written."""
        if branch.trace is None:
            return "it branches on its values in a way that cannot be traced"
        platforms = sorted({machine.platform for machine in self._machines})
        memory = min(machine.memory for machine in self._machines) if platforms == ["cpu"] else None
        try:
            with tracing.without_garbage_collection():
                planned = parts.graph_parts(
                    branch.trace, self._given.infos, quantity, self.cache, separates=separates, memory=memory
                )
            for part in () if self.executor is None else planned:
                part.export(platforms)
        except UnreadableError as error:
            return str(error)
        except InputError:
            raise
        except Exception as error:  # such as a custom rule that holds on to the trace that it came from
            return f"planning it raised {type(error).__name__}: {error}"
        return list(planned)


def _fit_threads(own: Sequence[Part], machines: Sequence[_Machine]) -> bool:
    """Whether the parts are plans, and there is room for each thread's own block of memory."""
    sizes = sorted((plan.arena_bytes for plan in parts.plans_of(own)), reverse=True)
    return bool(sizes) and all(sum(sizes[: each.cores]) <= each.memory for each in machines)


def _is_checking_numbers() -> bool:
    settings: Any = jax.config
    return bool(settings.jax_debug_nans or settings.jax_debug_infs)


def _total(contributions: Sequence[Contribution], size: int) -> tuple[float, Vector, bool]:
    """Parts are added in their order, wherever they ran."""
    loss, derivative = 0.0, np.zeros(size)
    for term, addend, _ in contributions:
        loss += term
        if addend is not None:
            derivative += addend
    return loss, derivative, all(each.holds for each in contributions)
