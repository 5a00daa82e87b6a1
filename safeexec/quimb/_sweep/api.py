"""`sweep`: checks its arguments and puts the parts together."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import safeexec
from safeexec._errors import InputError, InputTypeError
from safeexec._errors.arguments import whole_number
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._sweep.ansatz import Ansatz
from safeexec.quimb._sweep.checkpoint import Checkpoint, checked_path
from safeexec.quimb._sweep.dispatch import Dispatcher
from safeexec.quimb._sweep.groups import choose_gates, cut
from safeexec.quimb._sweep.monitor import follow
from safeexec.quimb._sweep.problem import Problem
from safeexec.quimb._sweep.result import SweepResult
from safeexec.quimb._sweep.search import Search
from safeexec.quimb._sweep.target import read_target
from safeexec.quimb._sweep.terms import read_terms
from safeexec.quimb._sweep.variables import Variables

Tags = str | int | Iterable[str | int]


@one_blas_thread()
def sweep(
    circuit: Any,
    terms: Any = None,
    *,
    target: Any = None,
    tags: Tags | None = None,
    groups: Iterable[Tags] | None = None,
    group_size: int | None = None,
    max_sweeps: int = 100,
    tol: float = 1e-5,
    executor: Any = None,
    callback: Callable[[SweepResult], object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progbar: bool = False,
) -> SweepResult:
    """Optimise a circuit group by group, against contracted environments. Nothing is compiled.

    Args:
        circuit: A quimb `Circuit` with parametrised gates. It is left unchanged.
        terms: The energy to minimise: `{where: operator}` or a quimb `LocalHam`.
        target: Instead of `terms`, a state to fit: a vector, a tensor network or a `Circuit`.
            The loss is then the infidelity.
        tags: Only gates with one of these tags or numbers move. By default, all do.
        groups: The gates to optimise together, in order: for each group, one or more tags or gate
            numbers. Gates in no group stay fixed. By default, neighbouring gates are grouped.
        group_size: The most gates in a group. By default 1, or with `groups` as many as fit.
        max_sweeps: The most sweeps, counting those of a resumed run. A sweep is one pass over the
            groups, then global L-BFGS steps.
        tol: Stop when a sweep lowers the loss by less than this fraction, and restarts do no better.
        executor: Where to contract environments: anything that `safeexec.wrap` takes. It stays open.
        callback: Called with the result so far after each update. Returning True ends the run.
        checkpoint: A file to save the run in, and to resume it from if it exists.
        progbar: Whether to show progress on stderr.

    Returns:
        The best circuit found and its losses, after Ctrl-C too.
    """
    if (terms is None) == (target is None):
        raise InputError(
            "Give either terms, to minimise an energy, or target=, to fit a state, and not both."
        )
    whole_number("max_sweeps", max_sweeps, least=0)
    if group_size is not None:
        whole_number("group_size", group_size, least=1)
    if not isinstance(tol, numbers.Real):
        raise InputTypeError(f"tol must be a number, not {tol!r}.")
    if not 0 <= tol < math.inf:
        raise InputError(f"tol must be finite and at least 0, not {tol!r}.")
    if callback is not None and not callable(callback):
        raise InputTypeError(f"callback must be a function of the result so far, not {callback!r}.")
    path = None if checkpoint is None else checked_path(checkpoint)

    ansatz = Ansatz(circuit)
    chosen = choose_gates(ansatz, tags, groups)
    variables = Variables(ansatz, set().union(*chosen))
    if not variables.movable:
        raise InputError(
            "The circuit has no free parameter to optimise: the chosen gates share their named parameters "
            "with gates that stay fixed. Widen tags or groups."
        )
    if target is None:
        local_terms = read_terms(terms, ansatz.sites)
        problem = Problem.energy(*ansatz.wire(variables.movable), local_terms)
    else:
        bra = read_target(target, ansatz.outputs)
        problem = Problem.fit(*ansatz.wire(variables.movable), bra)

    gate_of = {number: gate for gate, number in enumerate(variables.own)}
    most = group_size or (1 if groups is None else None)
    runs = [[gate_of[number] for number in run if number in gate_of] for run in chosen]
    final_groups = [group for run in runs for group in cut(problem, run, most)]

    with _borrowed(executor) as wrapped:
        search = Search(problem, variables, final_groups, Dispatcher(problem, wrapped), float(tol))
        store = None
        if path is not None:
            layout = [len(ansatz.sites), problem.is_fit, variables.movable, variables.names]
            probe, _ = search.objective(0.5 + 0.4 * np.sin(np.arange(len(variables.start)) ** 2.0))
            store = Checkpoint(path, layout, probe, problem.scale)
        return follow(
            search,
            problem,
            variables,
            max_sweeps=max_sweeps,
            callback=callback,
            checkpoint=store,
            progbar=progbar,
        )


@contextlib.contextmanager
def _borrowed(executor: Any) -> Iterator[Any]:
    if executor is None:
        yield None
        return
    wrapped = safeexec.wrap(executor, owns=False)
    try:
        yield wrapped
    finally:
        wrapped.shutdown(wait=False)  # Ctrl-C should not wait for tasks whose results nobody wants.
