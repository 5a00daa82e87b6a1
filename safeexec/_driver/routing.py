"""Which worker gets which task.

A program stays with the workers that have it. Another worker takes it too when it is wanted twice at once,
or when that worker has stood idle for as long as compiling it took.
"""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Hashable, Iterator

from safeexec._driver.task import Task
from safeexec._system.tables import LRU

_LOOKAHEAD = 512
_MIN_PATIENCE_SECONDS = 0.5
# Queueing repeats of one function at a worker risks an uneven finish, so it takes a backlog this deep.
_BACKLOG_PER_SLOT = 4


@dataclasses.dataclass(eq=False)
class Worker:
    name: Hashable
    slots: int
    # Each task in flight, with its route and whether it is expected to end at once.
    tasks: dict[Task, tuple["Route", bool]] = dataclasses.field(default_factory=dict)
    slow_tasks: int = 0
    blobs: LRU[bytes, bool] = dataclasses.field(default_factory=lambda: LRU(8192))
    idle_since: float = dataclasses.field(default_factory=time.perf_counter)


@dataclasses.dataclass(eq=False)
class Route:
    """What is known about the tasks that need the same programs, or call the same plain function."""

    holders: set[Hashable] = dataclasses.field(default_factory=set)
    quick_on: set[Hashable] = dataclasses.field(default_factory=set)
    build_seconds: float = 0.0
    in_flight: int = 0
    streak: int = 0  # quick tasks in a row during this burst


class Routing:
    """Not thread safe."""

    def __init__(self, quick_seconds: float, prefetch: int) -> None:
        self.workers: dict[Hashable, Worker] = {}
        self.waiting: deque[Task] = deque()
        self.wake_at = math.inf
        self._quick_seconds, self._prefetch = quick_seconds, prefetch
        self._routes: LRU[Hashable, Route] = LRU(8192)

    def remove(self, name: Hashable) -> list[Task]:
        """Forget a worker. Returns its tasks, oldest first."""
        tasks = list(self.workers[name].tasks) if name in self.workers else []
        for task in tasks:
            self.finish(name, task)
        self.workers.pop(name, None)
        for _, route in self._routes.items():
            route.holders.discard(name)
            route.quick_on.discard(name)
        return tasks

    def finish(self, name: Hashable, task: Task, seconds: float = math.inf, build_seconds: float = 0) -> bool:
        """False if the task had already been taken from that worker."""
        worker = self.workers.get(name)
        if worker is None or task not in worker.tasks:
            return False
        route, quick = worker.tasks.pop(task)
        worker.slow_tasks -= not quick
        worker.idle_since = time.perf_counter()
        route.in_flight -= 1
        route.build_seconds = max(route.build_seconds, build_seconds)
        if seconds < self._quick_seconds:
            route.quick_on.add(name)
            route.streak = route.streak + 1 if route.in_flight or self.waiting else 0
        else:
            route.quick_on.discard(name)
            route.streak = 0
        return True

    def assignments(self) -> Iterator[tuple[Worker, Task, bool]]:
        """Start what can start now, oldest first, and set `wake_at` to when more might.

        The flag marks one of a long run of quick tasks.
        """
        self.wake_at = math.inf
        passed: list[Task] = []
        passed_routes: set[Route] = set()
        try:
            while self.waiting and len(passed) < _LOOKAHEAD:
                open_workers = [worker for worker in self.workers.values() if self._has_room(worker)]
                if not open_workers:
                    break
                task = self.waiting.popleft()
                if task.future.done():
                    continue
                route = self._route(task)
                worker, quick = self._choose(task, route, open_workers, route in passed_routes)
                if worker is None:
                    passed.append(task)
                    passed_routes.add(route)
                    if not _is_attached(task, route) or route.in_flight:
                        break  # It would have taken any idle worker, so there is none.
                elif task.future.start():
                    worker.tasks[task] = route, quick
                    worker.slow_tasks += not quick
                    route.holders.add(worker.name)
                    route.in_flight += 1
                    yield worker, task, quick and route.in_flight > 1
        finally:
            self.waiting.extendleft(reversed(passed))

    def _route(self, task: Task) -> Route:
        route = self._routes.get(task.route)
        if route is None:
            route = Route()
            self._routes.put(task.route, route)
        return route

    def _has_room(self, worker: Worker) -> bool:
        return len(worker.tasks) < worker.slots + (0 if worker.slow_tasks else self._prefetch)

    def _choose(
        self, task: Task, route: Route, open_workers: list[Worker], repeated: bool
    ) -> tuple[Worker | None, bool]:
        idle = [worker for worker in open_workers if len(worker.tasks) < worker.slots]
        repeated = repeated or route.in_flight > 0
        at_home = [worker for worker in idle if worker.name in route.holders]
        if at_home:
            worker = min(at_home, key=_load)
            return worker, self._expect_quick(task, route, worker)
        if idle and (repeated or not _is_attached(task, route)):
            return min(idle, key=lambda worker: (-_programs_held(worker, task), _load(worker))), False
        if queueable := [worker for worker in open_workers if self._expect_quick(task, route, worker)]:
            return min(queueable, key=_load), True
        if idle:
            thief = min(idle, key=lambda worker: worker.idle_since)
            due = max(thief.idle_since, task.created) + max(_MIN_PATIENCE_SECONDS, route.build_seconds)
            if due <= time.perf_counter():
                return thief, False
            self.wake_at = min(self.wake_at, due)
        return None, False

    def _expect_quick(self, task: Task, route: Route, worker: Worker) -> bool:
        if worker.name not in route.quick_on or task.deaths:
            return False
        if task.has_programs and not route.in_flight:
            return True
        slots = worker.slots * len(self.workers)
        return route.in_flight < route.streak + slots and len(self.waiting) > _BACKLOG_PER_SLOT * slots


def _is_attached(task: Task, route: Route) -> bool:
    """Whether moving the task away from its holders would cost a trace."""
    return bool(route.holders) and (task.has_programs or route.build_seconds > 0)


def _programs_held(worker: Worker, task: Task) -> int:
    """A route is new when any of its programs is, though a worker may have compiled the others."""
    keys = task.route if isinstance(task.route, tuple) else ()
    return sum(bool(worker.blobs.get(key)) for key in keys)


def _load(worker: Worker) -> tuple[float, int]:
    return len(worker.tasks) / worker.slots, len(worker.blobs)
