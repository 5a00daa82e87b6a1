"""`sweep`: checks its arguments and puts the parts together."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import safeexec
from safeexec._errors import InputError, InputTypeError
from safeexec._errors.arguments import whole_number
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.ansatz import Ansatz, Tags
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.gates import AssumingUnitary
from safeexec.quimb._contracting.paths import checked_optimize
from safeexec.quimb._energy.routes import announce
from safeexec.quimb._hamiltonian.hermitian import Hamiltonian, read_hamiltonian
from safeexec.quimb._statevector.native import NativeCode
from safeexec.quimb._sweep.checkpoint import Checkpoint, checked_path
from safeexec.quimb._sweep.fit_target import read_target, target_digest
from safeexec.quimb._sweep.following import follow
from safeexec.quimb._sweep.goal import plan_goal
from safeexec.quimb._sweep.groups import choose_gates, cut, require_room
from safeexec.quimb._sweep.result import SweepResult
from safeexec.quimb._sweep.search import Search


@one_blas_thread()
def sweep(
    circuit: Any,
    terms: Any = None,
    *,
    target: Any = None,
    tags: Tags | None = None,
    shared_tags: Tags | None = None,
    groups: Iterable[Tags] | None = None,
    group_size: int | None = None,
    max_sweeps: int = 100,
    tol: float = 1e-5,
    optimize: Any = None,
    executor: Any = None,
    callback: Callable[[SweepResult], object] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progbar: bool = False,
) -> SweepResult:
    """Optimise a circuit group by group, against contracted environments.

    Args:
        circuit: A quimb `Circuit` that is left unchanged. If no gate is parametrised, all angles are freed.
        terms: The energy to minimise: a Hamiltonian in any form that `expectation` takes.
        target: Instead of `terms`, a state to fit (a vector, a tensor network or a `Circuit`) or a unitary
            (a matrix, an MPO or `circuit.uni`). The loss is then the infidelity.
        tags: Only gates with one of these tags or numbers move. By default, all do.
        shared_tags: The gates with each of these tags move too, and all take the same angles.
        groups: The gates to optimise together, in order: for each group, one or more tags or gate
            numbers. Gates in no group stay fixed. By default, neighbouring gates are grouped.
        group_size: The most gates in a group. By default 1, or with `groups` as many as fit.
        max_sweeps: The most sweeps, counting those of a resumed run. A sweep is one pass over the
            groups, then global L-BFGS steps.
        tol: Stop when a sweep lowers the loss by less than this fraction, and restarts do no better.
        optimize: How to search for the order of a contraction: a cotengra preset or optimiser.
        executor: Where to contract environments: anything that `safeexec.wrap` takes. It stays open.
        callback: Called with the result so far after each update. Returning True ends the run.
        checkpoint: A file to save the run in, and to resume it from if it exists.
        progbar: Whether to show the route, its cost and progress on stderr.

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
    shared = [] if shared_tags is None else ansatz.tagged(shared_tags, "shared_tags")
    variables = Variables(ansatz, set().union(*chosen), shared)
    code = NativeCode(cache=True, progress=progbar)
    optimize = checked_optimize(optimize)
    if target is None:
        hamiltonian = read_hamiltonian(terms, ansatz.sites)
    else:
        overlap = read_target(target, list(map(ansatz.network.site_ind, ansatz.sites)))
        hamiltonian = Hamiltonian([overlap], constant=0.0, mean=0.0, scale=1.0)
    gate_of = {number: gate for gate, number in enumerate(variables.own)}
    most = group_size or (1 if groups is None else None)
    runs = [[gate_of[number] for number in run if number in gate_of] for run in chosen]
    saved = None
    if path is not None:
        saved = Checkpoint(path, variables, hamiltonian.digest if target is None else target_digest(target))

    def plan(assume_unitary: bool) -> Search:
        goal = plan_goal(variables, hamiltonian, optimize, code, assume_unitary=assume_unitary)
        if progbar:
            announce(goal.loss.parts)
        # An environment gives the loss only while the state's norm stays the same.
        passed = (
            [group for run in runs for group in cut(goal.loss, run, most)] if goal.loss.is_normalised else []
        )
        require_room(goal.loss, passed)
        return Search(goal, variables, passed, wrapped, float(tol))

    with _borrowed(executor) as wrapped:
        search = AssumingUnitary(plan)
        return follow(
            search, variables, max_sweeps=max_sweeps, callback=callback, checkpoint=saved, progbar=progbar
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
