"""The order of work: passes over the groups, global steps after each, and a few restarts."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np

from safeexec._errors import WorkerDiedError
from safeexec._serialize.reducers.jits import Resident
from safeexec.quimb._arrays import Array
from safeexec.quimb._blas import one_blas_thread
from safeexec.quimb._circuit.free_parameters import Variables
from safeexec.quimb._energy.evaluation import Evaluator
from safeexec.quimb._parallel import pays
from safeexec.quimb._sweep.descent import descend, search_without_slopes, units_of
from safeexec.quimb._sweep.goal import Goal
from safeexec.quimb._sweep.groups import Group, Segment, into_rounds, into_segments, update_round
from safeexec.quimb._sweep.run_state import State

Step = tuple[Array, float]

# Global steps after the first pass and after later ones, and the steps that L-BFGS remembers.
_FIRST_STEPS, _LATER_STEPS, _MEMORY = 100, 300, 60
# Global steps end early once this many in a row gain a tenth of the tolerance.
_PATIENCE = 25

_EARLY_RESTARTS = 2
# How far from zero the angles of each late restart lie. Large circuits get no late restarts, since a random
# start would have to land in a good basin everywhere along the circuit at once.
_LATE_SPREADS = (0.1, 0.3, 0.1, 1.0)
_MOST_VARIABLES_TO_RESTART = 300
# Without groups, a restart has no pass to bring it near a minimum, and takes hundreds of gradients. It is
# made only where those are quick.
_MOST_NANOSECONDS_TO_RESTART = 2e6


class Search:
    """Finds each next state of a run."""

    def __init__(
        self,
        goal: Goal,
        variables: Variables,
        groups: Sequence[Group],
        executor: Any,
        tol: float,
    ) -> None:
        self.goal, self._loss, self._variables, self._tol = goal, goal.loss, variables, tol
        self._executor = executor if executor and pays(goal.loss.parts, max(executor.size, 2)) else None
        self._evaluator, self._resident = Evaluator(goal.loss, self._executor), Resident(goal.loss, "sweep")
        # Workers that cannot share a gradient can still run the restarts, which need nothing from the run.
        self._restart_executor = None if self._executor else executor
        self._ahead: dict[int, Future[Step]] = {}
        self._groups = groups
        self._segments = into_segments(groups)
        self._rounds = into_rounds(goal.loss, self._segments)
        # A gate outside every light cone keeps its angles, in restarts too.
        self._live = np.ones(len(variables.start), bool)
        for gate in range(len(variables.own)):
            self._live[goal.loss.gates.angles[gate]] = bool(goal.loss.holding([gate]))
        is_small = self._live.sum() <= _MOST_VARIABLES_TO_RESTART
        is_quick = groups or goal.loss.nanoseconds <= _MOST_NANOSECONDS_TO_RESTART
        self._restarts = _EARLY_RESTARTS + len(_LATE_SPREADS) * bool(is_small and is_quick)
        # Variables without slopes are left out of L-BFGS. Passes move them, or else Powell's method.
        families = zip(variables.movable, goal.loss.gates.families, strict=True)
        self._lacks_slopes = variables.without_slopes([n for n, family in families if not family.has_slopes])
        self._searched = self._lacks_slopes & self._live
        for gate in itertools.chain(*groups):
            self._searched[goal.loss.gates.angles[gate]] = False

    def objective(self, point: Array) -> tuple[float, Array]:
        angles, pull_back = self._variables.linearise(point)
        value, by_angles = self._evaluator(angles)
        return value, np.where(self._lacks_slopes, 0, pull_back(by_angles))

    def _units(self, point: Array) -> Array:
        speeds = self._loss.gates.speeds(self._variables.angles(point))
        return units_of(point, self._variables.speeds(point, speeds))

    def has_converged(self, state: State) -> bool:
        is_perfect = self._loss.is_fit and state.objective <= self._tol**2 + 1e-14
        return is_perfect or (self._has_stalled(state) and state.restarts >= self._restarts)

    def run(self, state: State, max_sweeps: int) -> Iterator[State]:
        """Yield the state after each update, restart and sweep."""
        try:
            yield from self._states(state, max_sweeps)
        finally:
            for future in self._ahead.values():
                future.cancel()

    def _states(self, state: State, max_sweeps: int) -> Iterator[State]:
        while state.sweeps < max_sweeps and not self.has_converged(state):
            self._start_restarts(state, max_sweeps)
            if self._is_restart_due(state):
                point, value = self._restart_result(state.restarts)
                state = state._replace(restarts=state.restarts + 1)
                if value < state.objective - self._negligible(state.objective):
                    state = state._replace(
                        point=point, objective=value, updates=state.updates + 1, fall=math.inf
                    )
                yield state
                continue
            before = state.objective
            steps = _LATER_STEPS if state.sweeps else _FIRST_STEPS
            for point, value in self._sweep(state.point, before, steps):
                state = state._replace(point=point, objective=value, updates=state.updates + 1)
                yield state
            state = state._replace(sweeps=state.sweeps + 1, fall=before - state.objective)
            yield state

    def _negligible(self, objective: float) -> float:
        goal = self.goal
        size = min(abs(objective), abs(objective - goal.mean))
        return self._tol * size + (self._tol**2 / 100 + 1e-14) * goal.scale

    def _has_stalled(self, state: State) -> bool:
        return state.fall <= self._negligible(state.objective)

    def _is_restart_due(self, state: State) -> bool:
        return (state.sweeps > 0 and state.restarts < _EARLY_RESTARTS) or self._has_stalled(state)

    def _sweep(self, point: Array, value: float, steps: int) -> Iterator[Step]:
        step = point, value
        for step in self._pass(self._rounds, point, value):
            yield step
        yield from self._global_steps(step[0], steps)

    def _pass(self, rounds: Sequence[Sequence[Segment]], point: Array, value: float) -> Iterator[Step]:
        for segments in rounds:
            for update in update_round(
                self._resident, self._executor, segments, self._variables.angles(point)
            ):
                point = point.copy()
                for gate, angles in zip(update.group, update.angles, strict=True):
                    point[self._loss.gates.angles[gate]] = angles
                value = update.after if self._loss.is_fit else value + (update.after - update.before)
                yield point, value

    def _global_steps(self, start: Array, steps: int) -> Iterator[Step]:
        units, recent = self._units(start), deque[float](maxlen=_PATIENCE)
        if self._searched.any():
            found = search_without_slopes(lambda x: self.objective(x)[0], start, units * self._searched)
            if found[0] is not start:
                start = found[0]
                yield found
        for point, value in itertools.islice(descend(self.objective, start, units, _MEMORY), steps):
            yield point, value
            if len(recent) == _PATIENCE and recent[0] - value <= self._negligible(value) / 10:
                return
            recent.append(value)

    def _start_restarts(self, state: State, max_sweeps: int) -> None:
        """Send the restarts that the run is likely to reach."""
        if self._restart_executor is None or max_sweeps < 2:
            return
        likely = self._restarts if state.sweeps and max_sweeps > state.sweeps + 2 else _EARLY_RESTARTS
        for number in range(state.restarts, likely):
            if number not in self._ahead:
                self._ahead[number] = self._restart_executor.submit(_restart_on_worker, self._alone, number)

    @cached_property
    def _alone(self) -> Resident["Search"]:
        return Resident(Search(self.goal, self._variables, self._groups, None, self._tol), "sweep restarts")

    def _restart_result(self, number: int) -> Step:
        with contextlib.suppress(WorkerDiedError):
            if number in self._ahead:
                return self._ahead[number].result()
        return self.restart(number)

    def restart(self, number: int) -> Step:
        """Descend from another start. Its steps are not reported, and its end counts only if it is lower."""
        point = self._variables.start
        if number == 1 and not self._groups:  # It would only repeat the first sweep.
            return point, math.inf
        noise = np.random.default_rng(number).normal(size=len(point)) * self._live * self._units(point)
        zero = np.where(self._live, 0.0, point)
        if number == 0:
            # Random angles leave domain walls in a chain, which no local move removes. From zero angles,
            # one pass lays down a single domain. The noise moves the result off its saddle point.
            point = self._pass_in_turn(zero) + 0.05 * noise
        elif number >= _EARLY_RESTARTS:
            point = self._pass_in_turn(zero + _LATE_SPREADS[number - _EARLY_RESTARTS] * noise)
        # Restart 1 keeps the given angles, and goes where global L-BFGS alone would.
        steps = _FIRST_STEPS if number < _EARLY_RESTARTS else _LATER_STEPS
        point = _last(self._global_steps(point, steps), point)
        return point, self.objective(point)[0]

    def _pass_in_turn(self, point: Array) -> Array:
        entries, _ = self._loss.gates.linearise(self._variables.angles(point))
        if not np.isfinite(entries).all():  # A user's gate or expression need not exist at these angles.
            return self._variables.start
        return _last(self._pass([[segment] for segment in self._segments], point, 0.0), point)


@one_blas_thread()
def _restart_on_worker(search: Resident[Search], number: int) -> Step:
    return search.value.restart(number)


def _last(steps: Iterator[Step], point: Array) -> Array:
    for reached, _ in steps:
        point = reached
    return point
