"""Following a search: its losses, progress bar, callback and checkpoint, and Ctrl-C."""

import time
from collections.abc import Callable

import numpy as np

from safeexec._errors import InputError
from safeexec._telemetry.progress import Progress
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._circuit.gates import AssumingUnitary
from safeexec.quimb._sweep.checkpoint import Checkpoint
from safeexec.quimb._sweep.result import SweepResult
from safeexec.quimb._sweep.run_state import State
from safeexec.quimb._sweep.search import Search

_SECONDS_BETWEEN_SAVES = 2.0


def follow(
    search: AssumingUnitary[Search],
    variables: Variables,
    *,
    max_sweeps: int,
    callback: Callable[[SweepResult], object] | None,
    checkpoint: Checkpoint | None,
    progbar: bool,
) -> SweepResult:
    """Run `search` from the checkpoint, or else from the start, until something ends it."""
    goal = search.plan.goal
    if checkpoint and (stored := search.run(checkpoint.load)):
        state, losses = stored
    else:
        state = State(variables.start, search.run(lambda plan: plan.objective(variables.start)[0]))
        if not np.isfinite(state.objective):
            raise InputError(
                "The loss is not finite at the circuit's parameters. Check that every gate has finite "
                "entries there, and that the state is not zero."
            )
        losses = [goal.reported(state.objective)]
    saved_at = -np.inf

    def save() -> None:
        nonlocal saved_at
        if checkpoint:
            checkpoint.save(state, losses)
            saved_at = time.monotonic()

    def advance(plan: Search) -> bool:
        """Go on from `state`. Returns whether the callback ended the run."""
        nonlocal state
        for new in plan.run(state, max_sweeps):
            is_update, swept = new.updates > state.updates, new.sweeps - state.sweeps
            if is_update:
                losses.append(goal.reported(new.objective))
            state = new
            if swept or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                save()
            progress.advance(swept, f"loss {losses[-1]:.9g}")
            answer = callback(SweepResult(variables, state, losses)) if is_update and callback else None
            if answer is True or answer is np.True_:
                return True
        return False

    save()  # A path that cannot be written fails now, not after the work.
    saved_at = -np.inf
    try:
        with Progress("sweep", max_sweeps, enabled=progbar) as progress:
            if state.sweeps:
                progress.advance(state.sweeps)
            interrupted = search.run(advance)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        save()
    return SweepResult(
        variables, state, losses, converged=search.plan.has_converged(state), interrupted=interrupted
    )
