"""What dask would do for the size of a cluster if it could see the tasks that wait on the driver."""

import contextlib
import math
import re
import time
import uuid
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed.scheduler import NoWorkerError

from safeexec._errors import SafeExecError, SafeExecWarning
from safeexec._system.locks import Lock

#: How long a worker that has left may take to be replaced.
SECONDS_TO_RETURN = 60
_LOST_WORKER_TIMEOUT = "distributed.deploy.lost-worker-timeout"
_NEVER = 10**9
_SECONDS_BEFORE_WARNING = 5
_MAX_SHOWN = 2000
# No worker has this resource, so a placeholder never runs.
_NOWHERE = {"safeexec-waiting": 1}


class LostWorkers:
    """Stands in for dask's `lost-worker-timeout` until it is closed.

    dask looks for a worker once, that long after each death, and closes its nanny if it is away just then.
    Timeouts and interrupts make deaths routine, so it soon would be. Here it must be away all that time.
    """

    _lock = Lock()
    _users = 0
    _original: Any = None  # the setting before the first of them
    _seconds = 0.0  # the user's latest

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._due: dict[Any, float] = {}  # by the worker's name, which its replacement has too
        with LostWorkers._lock:
            if not LostWorkers._users:
                LostWorkers._original = dask.config.get(_LOST_WORKER_TIMEOUT)
            LostWorkers._users += 1
            self._suspend_dasks_timer()

    def _suspend_dasks_timer(self) -> None:
        if (setting := dask.config.get(_LOST_WORKER_TIMEOUT)) != _NEVER:
            LostWorkers._seconds = parse_timedelta(setting)
            dask.config.set({_LOST_WORKER_TIMEOUT: _NEVER})

    def note_departure(self, name: Any, *, is_expected_back: bool) -> None:
        self._due[name] = time.monotonic() + max(self._seconds, SECONDS_TO_RETURN * is_expected_back)

    def close_overdue(self, present: Collection[Any]) -> None:
        """As dask would, so that an adaptive cluster asks for another."""
        with LostWorkers._lock:
            if LostWorkers._users:
                self._suspend_dasks_timer()  # The user may have set it again.
        for name, due in list(self._due.items()):
            if name in present or due < time.monotonic():
                del self._due[name]
                started = getattr(self._cluster, "workers", {})
                if name not in present and isinstance(started, dict) and name in started:
                    self._cluster.loop.add_callback(started.pop(name).close)

    def close(self) -> None:
        with LostWorkers._lock:
            LostWorkers._users -= 1
            if not LostWorkers._users and dask.config.get(_LOST_WORKER_TIMEOUT) == _NEVER:
                dask.config.set({_LOST_WORKER_TIMEOUT: LostWorkers._original})


class NoWorkersTimeoutError(SafeExecError, NoWorkerError):
    def __str__(self) -> str:
        return (
            f"The dask cluster has had no workers for {self.timeout:g} s, which is its no-workers-timeout. "
            "Start some, or raise distributed.scheduler.no-workers-timeout."
        )


class EmptyCluster:
    """The scheduler cannot time out the tasks that wait on the driver, so this does."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._since: float | None = None
        self._has_warned = False

    def check(self, waiting: Mapping[str, int], *, has_workers: bool) -> BaseException | None:
        """The error for the waiting tasks, once their time is up."""
        if has_workers or not waiting:
            self._since, self._has_warned = None, False
            return None
        self._since = self._since or time.monotonic()
        seconds = time.monotonic() - self._since
        if self.timeout is not None and seconds > self.timeout:
            self._since = None
            return NoWorkersTimeoutError(next(iter(waiting)), self.timeout)
        if seconds > _SECONDS_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            with contextlib.suppress(
                Warning
            ):  # A filter may make it an error, which nobody here could catch.
                warnings.warn(
                    f"The dask cluster has no workers, and {next(iter(waiting))} has waited {seconds:.0f} s "
                    "for one. It will run when one joins. Start or scale the cluster if none is on its way.",
                    SafeExecWarning,
                    stacklevel=1,
                )
        return None


def new_key(name: str) -> str:
    """dask groups tasks, and estimates their duration, by what comes before the first hyphen."""
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '', name) or 'safeexec'}-{uuid.uuid4().hex}"


class Demand:
    """A placeholder for each waiting task, under its function's name. An adaptive cluster grows by them."""

    def __init__(self, client: Any, no_workers_timeout: float | None) -> None:
        self._client = client
        # The scheduler would fail the placeholders after its timeout, so they are made anew before that.
        self._lifetime = math.inf if no_workers_timeout is None else no_workers_timeout / 2
        self._renewed = time.monotonic()
        self._shown: dict[str, list[Any]] = {}
        self._before: Mapping[str, int] = {}

    def show(self, waiting: Mapping[str, int]) -> None:
        """Tasks count from the second call that finds them, so that a short burst costs nothing."""
        before, self._before, room = self._before, waiting, _MAX_SHOWN
        if time.monotonic() - self._renewed > self._lifetime:
            self._renewed = time.monotonic()
            for shown in self._shown.values():
                while shown:
                    shown.pop().release()
        for name in {**waiting, **self._shown}:
            wanted = min(waiting.get(name, 0), before.get(name, 0), room)
            room -= wanted
            shown = self._shown.setdefault(name, [])
            if (missing := wanted - len(shown)) > 0:
                keys = [new_key(name) for _ in range(missing)]
                shown += self._client.map(int, range(missing), key=keys, resources=_NOWHERE)
            while len(shown) > wanted:
                shown.pop().release()
            if not shown:
                del self._shown[name]
