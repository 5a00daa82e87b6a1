"""The object that quimb's optimiser asks for losses and derivatives."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from quimb.utils import tree_flatten

from safeexec._errors import SafeExecWarning
from safeexec._jax import config
from safeexec._telemetry.progress import Progress
from safeexec.quimb._engine import partition
from safeexec.quimb._engine.nodes import NoShortcut, Value
from safeexec.quimb._engine.running import Result, Vector, Wanted, Window, evaluate_resident, windows_of
from safeexec.quimb._engine.store import Store
from safeexec.quimb._optimizer import programs
from safeexec.quimb._optimizer.overhead import OverheadCheck
from safeexec.quimb._optimizer.problem import Problem
from safeexec.quimb._tasks import run_pure


def _flatten(tree: Any) -> Vector:
    parts = [np.asarray(array).ravel() for array in tree_flatten(tree)]
    reals = [part.view(part.real.dtype) if part.dtype.kind == "c" else part for part in parts]
    return np.concatenate(reals, dtype=np.float64)


class Handler:
    """Builds each kind of program when it is first wanted, and keeps it until `pose` is called again."""

    def __init__(
        self,
        executor: Any,
        store: Store | None,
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
        self._store = store
        self._shows_progress = shows_progress
        self._overhead = OverheadCheck()

    to_constant = staticmethod(jax.numpy.asarray)

    def pose(self, problem: Problem, vectorizer: Any) -> None:
        self._problem, self._vectorizer = problem, vectorizer
        self._forget()

    def _forget(self) -> None:
        self._settings = config.raw_values()
        self._terms: list[Value] | None = None
        self._assignments: dict[Wanted, list[programs.Assignment]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its programs again, which finds them compiled."""
        return vars(self) | {"_settings": None, "_terms": None, "_assignments": {}, "failure": None}

    def value(self, arrays: Any) -> Any:
        return self._evaluate(Wanted.VALUE, _flatten(arrays))[0]

    def value_and_grad(self, arrays: Any) -> tuple[Any, Any]:
        loss, gradient = self._evaluate(Wanted.GRADIENT, _flatten(arrays))
        return loss, self._vectorizer.unpack(gradient)

    def hessp(self, primals: Any, tangents: Any) -> Any:
        return self._vectorizer.unpack(self._evaluate(Wanted.HESSP, _flatten(primals), _flatten(tangents))[1])

    def _evaluate(self, wanted: Wanted, vector: Vector, tangent: Vector | None = None) -> tuple[Any, Vector]:
        self.failure = None
        try:
            with jax.default_device(jax.devices(self.device)[0]) if self.device else contextlib.nullcontext():
                if config.raw_values() != self._settings:
                    self._forget()
                if wanted in self._assignments:
                    started = time.perf_counter()
                    results = self._run(self._assignments[wanted], vector, tangent)
                    if self.executor is not None:
                        self._overhead.note(time.perf_counter() - started, results)
                else:
                    results = self._run_first(wanted, vector, tangent)
        except Exception as error:
            self.failure = error
            raise
        # Shares come back in the order they were dealt, so the sums repeat exactly.
        first, *rest = results
        loss = sum((result.loss for result in rest), first.loss)
        return np.asarray(loss), sum((result.derivative for result in rest), first.derivative)

    def _run(
        self,
        assignments: list[programs.Assignment],
        vector: Vector,
        tangent: Vector | None,
        on_done: Callable[[], object] = lambda: None,
    ) -> list[Result]:
        tasks = [partial(evaluate_resident, *assignment, vector, tangent) for assignment in assignments]
        if self.executor is not None:
            return run_pure(self.executor, tasks, on_done)
        results = [task() for task in tasks]
        on_done()
        return results

    def _progress(self, label: str, total: int) -> Progress:
        return Progress(label, total, enabled=self._shows_progress())

    def _run_first(self, wanted: Wanted, vector: Vector, tangent: Vector | None) -> list[Result]:
        variables = windows_of(self._vectorizer.infos)
        workers = 1 if self.executor is None else max(1, self.executor._max_workers)
        assignments, obstacle = None, None
        if self.jit_fn and not jax.config.values["jax_disable_jit"]:
            try:
                assignments = self._build(wanted, variables, workers)
            except NoShortcut as error:
                obstacle = error
        compiled = assignments is not None and self.executor is None
        assignments = assignments or programs.plain(
            self._problem, variables, wanted, workers, jit=self.jit_fn
        )
        showing = self._shows_progress() and self.jit_fn and not compiled
        with Progress(f"Compiling the {wanted.value}", len(assignments), enabled=showing) as progress:
            results = self._run(assignments, vector, tangent, progress.advance)
        self._assignments[wanted] = assignments
        # Only now: if the loss is itself at fault, the plain path has raised the error that quimb would.
        if obstacle is not None:
            message = f"The {wanted.value} is compiled term by term, which is slower, because {obstacle}."
            warnings.warn(message, SafeExecWarning, stacklevel=2)
        return results

    def _build(self, wanted: Wanted, variables: list[Window], workers: int) -> list[programs.Assignment]:
        if self.executor is None:
            groups = partition.among_programs(self._traced(variables))
            with self._progress(f"Compiling the {wanted.value}", len(groups)) as progress:
                with _optional():
                    lowered = [programs.lower(terms, variables, wanted) for terms in groups]
                return [programs.compile_here(lowered, self._store, progress.advance)]

        probes = [partial(jax.export.default_export_platform)] * workers
        for probe in probes:
            self.executor.submit(probe.func)  # not awaited: the workers start JAX while this process traces
        shares = partition.among_workers(self._traced(variables), workers)
        platforms = sorted(set(run_pure(self.executor, probes)))
        assignments = []
        with _optional():
            for number, share in enumerate(shares):
                lowered = [
                    programs.lower(terms, variables, wanted) for terms in partition.among_programs(share)
                ]
                assignments.append(programs.export(number, lowered, self._store, platforms))
        self._overhead.repetition = partition.repetition(shares)
        return assignments

    def _traced(self, variables: list[Window]) -> list[Value]:
        if self._terms is None:
            with self._progress("Tracing the losses", len(self._problem.losses)) as progress:
                self._terms = self._problem.trace(variables, progress.advance)
        return self._terms


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """Regrouping a graph can ask of an operation what it does not offer, such as a batching rule."""
    try:
        yield
    except NoShortcut:
        raise
    except Exception as error:
        raise NoShortcut(f"regrouping it raised {type(error).__name__}: {error}") from error
