"""Which worker gets which task.

A jit stays with the workers that have it. Another worker takes it too when it is wanted twice at once,
or when that worker has stood idle for as long as compiling it took.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
import math
import operator
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping

from safeexec._backends.base import Backend
from safeexec._driver.sending.batching import BatchSizes
from safeexec._driver.sending.task import Job, Task
from safeexec._system.tables import LRU

# How many tasks that wait for the worker with their jits may be passed over.
_LOOKAHEAD = 512
_MIN_PATIENCE_SECONDS = 0.5
# Queueing repeats of one function at a worker risks an uneven finish, so it takes a backlog this deep.
_BACKLOG_PER_SLOT = 4
_slots = operator.attrgetter("slots")


@dataclasses.dataclass(eq=False)
class Route:
    """What is known about the tasks that need the same jits, or call the same plain function."""

    holders: set[Hashable] = dataclasses.field(default_factory=set)  # the workers that have run one
    quick_on: set[Hashable] = dataclasses.field(default_factory=set)  # those whose latest was quick
    build_seconds: float = 0.0
    placed: set[Task] = dataclasses.field(default_factory=set)
    streak: int = 0  # quick tasks in a row during this burst


@dataclasses.dataclass(eq=False)
class Worker:
    name: Hashable
    slots: int
    tasks: dict[Task, Route] = dataclasses.field(default_factory=dict)
    slow_tasks: set[Task] = dataclasses.field(default_factory=set)  # those not expected to end at once
    reserved_for: Task | None = None  # one whose timeout would end the others too
    has_left: bool = False
    jits: LRU[bytes, bool] = dataclasses.field(default_factory=lambda: LRU(8192))
    idle_since: float = dataclasses.field(default_factory=time.time)
    # When it turned out not to see the driver's files, and the blobs that it has been sent since.
    first_miss: float = math.inf
    blobs: LRU[bytes, bool] = dataclasses.field(default_factory=lambda: LRU(8192))

    @property
    def lacks_files(self) -> bool:
        return self.first_miss < math.inf

    def note_miss(self, sent_at: float) -> bool:
        """It lacked blobs for a task. True if that is news, and False if it has evicted what it was sent."""
        self.first_miss = min(self.first_miss, time.monotonic())
        return sent_at < self.first_miss


#: A worker, its next task, and how many such tasks may share a round trip.
Assignment = tuple[Worker, Task, int]


class Routing:
    """Not thread safe, except for `placed` and `count_waiting`."""

    def __init__(self, backend: Backend, sizes: BatchSizes) -> None:
        #: The waiting tasks, in one queue for each set of needs, so none holds up one that could run.
        self.queues: dict[Hashable, deque[Task]] = {}
        #: When to call `assign` again, even if nothing has happened.
        self.wake_at = math.inf
        self._backend, self._sizes = backend, sizes
        self._workers: dict[Hashable, Worker] = {}
        self._routes: LRU[Hashable, Route] = LRU(8192)

    # Workers

    def set_slots(self, slots: Mapping[Hashable, int]) -> None:
        for name, count in slots.items():
            if name in self._workers:
                self._workers[name].slots, self._workers[name].has_left = count, False
            else:
                self._workers[name] = Worker(name, count)

    def remove(self, name: Hashable) -> list[Task]:
        """Forget a worker, as soon as it has no tasks. Returns those that it still has."""
        for _, route in self._routes.items():
            route.holders.discard(name)
            route.quick_on.discard(name)
        if (worker := self._workers.get(name)) is None:
            return []
        worker.slots, worker.has_left = 0, True
        if not worker.tasks:
            del self._workers[name]
        return list(worker.tasks)

    def forget(self, keys: list[bytes]) -> bool:
        """Whether any worker had been sent one of these blobs."""
        holders = [worker for worker in self._workers.values() if any(map(worker.blobs.get, keys))]
        for worker, key in itertools.product(holders, keys):
            worker.blobs.discard(key)
        return bool(holders)

    # Tasks

    def enqueue(self, task: Task) -> None:
        needs = self._needs(task.job)
        if not (queue := self.queues.get(needs)):
            self.queues[needs] = deque([task])
        elif (task.job.hints or queue[-1].job.hints) and _rank(task) < _rank(queue[-1]):
            bisect.insort(queue, task, key=_rank)
        else:
            queue.append(task)

    def put_back(self, task: Task) -> None:
        """Take `task` from its worker, if it has one, and put it first in line."""
        self.release(task)
        if not task.future.done():
            self.queues.setdefault(self._needs(task.job), deque()).appendleft(task)

    def _needs(self, job: Job) -> Hashable:
        hints = job.hints and repr([each for each in job.hints.items() if each[0] != "priority"])
        return hints or "[]", self._is_exclusive(job)

    def take_waiting(self) -> list[Task]:
        queues, self.queues = self.queues, {}
        return [task for queue in queues.values() for task in queue]

    def count_waiting(self) -> dict[str, int]:
        """How many round trips each function still needs."""
        counts: collections.Counter[str] = collections.Counter()
        for queue in self.queues.copy().values():
            for task in queue.copy():
                if not task.future.done():
                    counts[task.job.name] += math.ceil(len(task) / self._sizes.most(task.job))
        return counts

    def placed(self) -> list[Task]:
        return [task for worker in self._workers.copy().values() for task in worker.tasks.copy()]

    def release(self, task: Task, seconds: float = math.inf, build_seconds: float = 0) -> None:
        worker, task.worker, task.batch = task.worker, None, None
        if worker is None or (route := worker.tasks.pop(task, None)) is None:
            return
        worker.slow_tasks.discard(task)
        worker.idle_since, worker.reserved_for = time.time(), None
        route.placed.discard(task)
        route.build_seconds = max(route.build_seconds, build_seconds)
        if seconds < self._backend.quick_seconds:
            route.quick_on.add(worker.name)
            route.streak = route.streak + 1 if route.placed or self.queues else 0
        else:
            route.quick_on.discard(worker.name)
            route.streak = 0
        if worker.has_left:
            self.remove(worker.name)

    # Matching the two

    def assign(self) -> Assignment | None:
        """For the oldest task that can start now."""
        workers = (
            [worker for worker in self._workers.values() if self._has_room(worker)] if self.queues else []
        )
        for needs, queue in self._in_order() if workers else ():
            while queue and workers:
                job = queue[0].job
                if queue[0].future.done():
                    queue.popleft()
                    continue
                try:
                    suited = self._suited(job, workers)
                except Exception as error:
                    queue.popleft().fail(error)
                    continue
                if self._is_exclusive(job):
                    # Later tasks would keep these workers from emptying.
                    others = [worker for worker in workers if worker not in suited]
                    suited = [worker for worker in suited if not worker.tasks]
                else:
                    others = workers
                if (choice := self._first_to_start(queue, suited)) is None:
                    workers = others
                    break
                position, worker, is_quick = choice
                task, keep = queue[position], functools.partial(queue.insert, position)
                del queue[position]
                if assignment := self._place(task, self._route(task.job), worker, is_quick, keep):
                    if not queue:
                        del self.queues[needs]
                    return assignment
            if not queue:
                del self.queues[needs]
        return None

    def _in_order(self) -> list[tuple[Hashable, deque[Task]]]:
        queues = list(self.queues.items())
        if len(queues) > 1:
            queues.sort(key=lambda each: (_rank(each[1][0]), each[1][0].job.created) if each[1] else (0, 0))
        return queues

    def _first_to_start(self, queue: deque[Task], workers: list[Worker]) -> tuple[int, Worker, bool] | None:
        """A position in `queue`, the worker for that task, and whether the task should be quick there."""
        passed: set[Route] = set()
        for position, task in enumerate(itertools.islice(queue, _LOOKAHEAD) if workers else ()):
            if position and task.future.done():
                continue
            route = self._route(task.job)
            worker, is_quick = self._choose(task, route, workers, len(queue), route in passed)
            if worker is not None:
                return position, worker, is_quick
            if not _is_attached(task.job, route) or route.placed:
                break  # It would have taken any idle worker, so there is none.
            passed.add(route)
        return None

    def assign_at_once(self, task: Task) -> Assignment | None:
        """The usual case, with nothing waiting: a worker that has run such a task has nothing to do."""
        job = task.job
        if job.hints or job.options.timeout is not None or (route := self._routes.get(job.route)) is None:
            return None
        best = None
        for worker in self._workers.values():
            is_free = worker.slots and not worker.tasks and worker.name in route.holders
            if is_free and (best is None or (job.jits and len(worker.jits) < len(best.jits))):
                best = worker
        if best is None:
            return None
        is_quick = bool(job.jits) and self._expect_quick(task, route, best, 1)
        return self._place(task, route, best, is_quick, self.enqueue)

    def _place(
        self, task: Task, route: Route, worker: Worker, is_quick: bool, keep: Callable[[Task], None]
    ) -> Assignment | None:
        """None if the task has just been cancelled. `keep` takes the calls of a `map` that must wait.

        After Ctrl-C at any point, `release` undoes all this.
        """
        job = task.job
        task.worker = worker
        worker.tasks[task] = route
        if not task.future.start():
            del worker.tasks[task]
            return None
        route.placed.add(task)
        if not is_quick:
            worker.slow_tasks.add(task)
        if self._is_exclusive(job):
            worker.reserved_for = task
        if worker.name not in route.holders:
            route.holders.add(worker.name)
            for key in job.jits:
                worker.jits.put(key, True)
        if not job.calls:
            return worker, task, self._sizes.most(job) if is_quick and len(route.placed) > 1 else 1
        slots = sum(map(_slots, self._workers.values()))
        if (rest := task.split(1 if task.deaths else self._sizes.of_map(job, len(task), slots))) is not None:
            keep(rest)
        return worker, task, 1

    def _route(self, job: Job) -> Route:
        route = self._routes.get(job.route)
        if route is None:
            route = Route()
            self._routes.put(job.route, route)
        return route

    def _has_room(self, worker: Worker) -> bool:
        ahead = 0 if worker.slow_tasks or not worker.slots else self._backend.prefetch
        return len(worker.tasks) < worker.slots + ahead and worker.reserved_for is None

    def _is_exclusive(self, job: Job) -> bool:
        return job.options.timeout is not None and self._backend.slots_are_threads

    def _suited(self, job: Job, workers: list[Worker]) -> list[Worker]:
        if not job.hints:
            return workers
        suited = [worker for worker in workers if self._backend.can_run(worker.name, job.hints)]
        if len(suited) < len(workers):
            self.wake_at = min(self.wake_at, time.time() + 1)  # The back end's answer may change.
        return suited

    def _choose(
        self, task: Task, route: Route, workers: list[Worker], backlog: int, is_wanted_twice: bool
    ) -> tuple[Worker | None, bool]:
        job = task.job
        if not job.jits:
            for worker in workers:  # The usual case, without the comparisons below.
                if not worker.tasks and worker.name in route.holders:
                    return worker, self._expect_quick(task, route, worker, backlog)
        idle = [worker for worker in workers if len(worker.tasks) < worker.slots]
        is_attached = _is_attached(job, route)
        if at_home := [worker for worker in idle if worker.name in route.holders]:
            home, emptiest = min(at_home, key=_load), min(idle, key=_load)
            # Only to save a trace does a task share a worker's threads while another worker is emptier.
            if (is_attached and not job.hints) or _load(home)[0] == _load(emptiest)[0]:
                return home, self._expect_quick(task, route, home, backlog)
            return emptiest, False
        if idle and (is_wanted_twice or route.placed or len(task) > 1 or not is_attached):
            return min(idle, key=lambda worker: (-_jits_held(worker, job), _load(worker))), False
        if queueable := [worker for worker in workers if self._expect_quick(task, route, worker, backlog)]:
            return min(queueable, key=_load), True
        if idle:
            thief = min(idle, key=lambda worker: worker.idle_since)
            due = max(thief.idle_since, job.created) + max(_MIN_PATIENCE_SECONDS, route.build_seconds)
            if due <= time.time():
                return thief, False
            self.wake_at = min(self.wake_at, due)
        return None, False

    def _expect_quick(self, task: Task, route: Route, worker: Worker, backlog: int) -> bool:
        """Whether `task` may queue at `worker`, ahead of time, and others behind it."""
        if worker.name not in route.quick_on or task.deaths or task.job.calls:
            return False
        if task.job.jits and not route.placed:
            return True
        slots = worker.slots * len(self._workers)
        return len(route.placed) < route.streak + slots and backlog > _BACKLOG_PER_SLOT * slots


def _is_attached(job: Job, route: Route) -> bool:
    """Whether moving its tasks away from their holders would cost a trace."""
    return bool(route.holders) and bool(job.jits or route.build_seconds > 0)


def _jits_held(worker: Worker, job: Job) -> int:
    """A route is new when any of its jits is, though a worker may have compiled the others."""
    return sum(bool(worker.jits.get(key)) for key in job.jits)


def _rank(task: Task) -> float:
    return -float(task.job.hints.get("priority", 0))


def _load(worker: Worker) -> tuple[float, int]:
    return len(worker.tasks) / worker.slots, len(worker.jits)
