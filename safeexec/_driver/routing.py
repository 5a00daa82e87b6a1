"""Which worker gets which task.

A jit stays with the workers that have it. Another worker takes it too when it is wanted twice at once,
or when that worker has stood idle for as long as compiling it took.
"""

import bisect
import dataclasses
import math
import time
from collections import deque
from collections.abc import Hashable, Iterator

from safeexec._backends.base import Backend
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
    has_left: bool = False
    is_reserved: bool = False  # for one task, whose timeout would end the others too
    jits: LRU[bytes, bool] = dataclasses.field(default_factory=lambda: LRU(8192))
    idle_since: float = dataclasses.field(default_factory=time.time)
    # When it turned out not to see the driver's files, and the blobs that it has been sent since.
    found_to_lack_files: float = math.inf
    blobs: LRU[bytes, bool] = dataclasses.field(default_factory=lambda: LRU(8192))

    @property
    def lacks_files(self) -> bool:
        return self.found_to_lack_files < math.inf

    def lacks_files_since(self, moment: float) -> bool:
        return self.found_to_lack_files <= moment


@dataclasses.dataclass(eq=False)
class Route:
    """What is known about the tasks that need the same jits, or call the same plain function."""

    holders: set[Hashable] = dataclasses.field(default_factory=set)
    quick_on: set[Hashable] = dataclasses.field(default_factory=set)
    build_seconds: float = 0.0
    in_flight: int = 0
    streak: int = 0  # quick tasks in a row during this burst


class Routing:
    """Not thread safe."""

    def __init__(self, backend: Backend) -> None:
        self.workers: dict[Hashable, Worker] = {}
        self.waiting: deque[Task] = deque()
        self.wake_at = math.inf
        self._backend = backend
        self._routes: LRU[Hashable, Route] = LRU(8192)

    def enqueue(self, task: Task) -> None:
        if self.waiting and (task.hints or self.waiting[-1].hints) and _rank(task) < _rank(self.waiting[-1]):
            bisect.insort(self.waiting, task, key=_rank)
        else:
            self.waiting.append(task)

    def set_slots(self, name: Hashable, slots: int) -> None:
        if name in self.workers:
            self.workers[name].slots, self.workers[name].has_left = slots, False
        else:
            self.workers[name] = Worker(name, slots)

    def remove(self, name: Hashable) -> None:
        """Forget a worker, once the outcomes of its tasks are known."""
        if worker := self.workers.get(name):
            worker.slots, worker.has_left = 0, True
            if not worker.tasks:
                del self.workers[name]
        for _, route in self._routes.items():
            route.holders.discard(name)
            route.quick_on.discard(name)

    def finish(self, name: Hashable, task: Task, seconds: float = math.inf, build_seconds: float = 0) -> bool:
        """False if the task had already been taken from that worker."""
        worker = self.workers.get(name)
        if worker is None or task not in worker.tasks:
            return False
        route, quick = worker.tasks.pop(task)
        worker.slow_tasks -= not quick
        worker.idle_since, worker.is_reserved = time.time(), False
        route.in_flight -= 1
        route.build_seconds = max(route.build_seconds, build_seconds)
        if seconds < self._backend.quick_seconds:
            route.quick_on.add(name)
            route.streak = route.streak + 1 if route.in_flight or self.waiting else 0
        else:
            route.quick_on.discard(name)
            route.streak = 0
        if worker.has_left:
            self.remove(name)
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
                route, is_exclusive = self._route(task), self._is_exclusive(task)
                try:
                    suited = self._suited(task, open_workers, is_exclusive)
                except Exception as error:
                    task.fail(error)
                    continue
                worker, quick = self._choose(task, route, suited, route in passed_routes)
                if worker is None:
                    passed.append(task)
                    passed_routes.add(route)
                    if is_exclusive:
                        break  # Later tasks would keep every worker from emptying.
                    if suited is open_workers and (not _is_attached(task, route) or route.in_flight):
                        break  # It would have taken any idle worker, so there is none.
                elif task.future.start():
                    worker.tasks[task] = route, quick
                    worker.slow_tasks += not quick
                    worker.is_reserved = is_exclusive
                    if worker.name not in route.holders:
                        route.holders.add(worker.name)
                        for key in task.jits:
                            worker.jits.put(key, True)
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
        ahead = 0 if worker.slow_tasks or not worker.slots else self._backend.prefetch
        return len(worker.tasks) < worker.slots + ahead and not worker.is_reserved

    def _is_exclusive(self, task: Task) -> bool:
        return task.options.timeout is not None and self._backend.slots_are_threads

    def _suited(self, task: Task, workers: list[Worker], is_exclusive: bool) -> list[Worker]:
        """`workers` itself, if the task can run on any."""
        if is_exclusive:
            workers = [worker for worker in workers if not worker.tasks]
        if not task.hints:
            return workers
        suited = [worker for worker in workers if self._backend.can_run(worker.name, task.hints)]
        if len(suited) == len(workers):
            return workers
        self.wake_at = min(self.wake_at, time.time() + 1)  # The back end's answer may change.
        return suited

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
            return min(idle, key=lambda worker: (-_jits_held(worker, task), _load(worker))), False
        if queueable := [worker for worker in open_workers if self._expect_quick(task, route, worker)]:
            return min(queueable, key=_load), True
        if idle:
            thief = min(idle, key=lambda worker: worker.idle_since)
            due = max(thief.idle_since, task.created) + max(_MIN_PATIENCE_SECONDS, route.build_seconds)
            if due <= time.time():
                return thief, False
            self.wake_at = min(self.wake_at, due)
        return None, False

    def _expect_quick(self, task: Task, route: Route, worker: Worker) -> bool:
        if worker.name not in route.quick_on or task.deaths:
            return False
        if task.jits and not route.in_flight:
            return True
        slots = worker.slots * len(self.workers)
        return route.in_flight < route.streak + slots and len(self.waiting) > _BACKLOG_PER_SLOT * slots


def _is_attached(task: Task, route: Route) -> bool:
    """Whether moving the task away from its holders would cost a trace."""
    return bool(route.holders) and bool(task.jits or route.build_seconds > 0)


def _jits_held(worker: Worker, task: Task) -> int:
    """A route is new when any of its jits is, though a worker may have compiled the others."""
    return sum(bool(worker.jits.get(key)) for key in task.jits)


def _rank(task: Task) -> float:
    return -float(task.hints.get("priority", 0))


def _load(worker: Worker) -> tuple[float, int]:
    return len(worker.tasks) / worker.slots, len(worker.jits)
