"""Private names of the standard library's futures, executors and logging. loky's executors share them."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from safeexec._system.locks import Lock

_UNUSED_LEVEL = -1


class _SlimCondition(Lock):  # type: ignore[misc]
    """A `threading.Condition` in two objects rather than nine, which Ctrl-C cannot leave locked."""

    __slots__ = ("_waiters",)
    _waiters: list[Any]

    wait = threading.Condition.wait
    notify = threading.Condition.notify
    notify_all = threading.Condition.notify_all


def initialise_future(future: Any) -> None:
    """What `Future.__init__` does. Its condition is a large part of what an empty task costs."""
    condition = future._condition = _SlimCondition()
    condition._waiters = []
    future._state = "PENDING"
    future._result = future._exception = None
    future._waiters, future._done_callbacks = [], []


def start_future(future: Any) -> bool:
    """Mark a pending future as running, or tell those who wait that it was cancelled. May be repeated."""
    with future._condition:
        if future._state in ("PENDING", "CANCELLED"):
            future.set_running_or_notify_cancel()
        return bool(future._state == "RUNNING")


def max_workers(executor: object) -> int | None:
    count = getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None)  # mpi4py's
    return count if isinstance(count, int) else None


def process_context(executor: object) -> Any:
    """The `multiprocessing` context of a process pool, else None."""
    context = getattr(executor, "_mp_context", None) or getattr(executor, "_context", None)
    return context if hasattr(executor, "_processes") else None


def counts_tasks(executor: object) -> bool:
    """Whether it replaces a worker after so many tasks."""
    return getattr(executor, "_max_tasks_per_child", None) is not None


def has_processes(executor: Any) -> bool:
    return bool(executor._processes)


def is_shut_down(executor: Any) -> bool:
    flags = getattr(executor, "_flags", None)
    return bool(flags.shutdown if flags else executor._shutdown_thread)


def serves_an_executor(thread: threading.Thread) -> bool:
    """Such a thread is no daemon, but idles until its executor is shut down."""
    homes = type(thread).__module__, str(getattr(getattr(thread, "_target", None), "__module__", ""))
    return any(home.startswith(("concurrent.futures", "loky", "joblib.externals.loky")) for home in homes)


def initializer(executor: Any) -> tuple[Callable[..., object] | None, tuple[Any, ...]]:
    return executor._initializer, tuple(executor._initargs)


# multiprocessing.Pool


def pool_size(pool: Any) -> int:
    return int(pool._processes)


def pool_context(pool: Any) -> Any:
    return pool._ctx


def pool_renews_workers(pool: Any) -> bool:
    return pool._maxtasksperchild is not None


def pool_processes(pool: Any) -> list[Any]:
    return list(pool._pool)


def pool_takes_work(pool: Any) -> bool:
    return bool(pool._state == "RUN")


def pool_is_terminated(pool: Any) -> bool:
    return not pool._result_handler.is_alive()


def fail_pool_result(result: Any, error: BaseException) -> None:
    """A pool never ends the result of a worker that died, and cannot be joined while it has one."""
    result._set(0, (False, error))


# logging


def log_level_names() -> dict[int, str]:
    return logging._levelToName.copy()


def log_levels_changed() -> bool:
    """Whether a level may have been set since the last call. That empties the loggers' caches."""
    if _UNUSED_LEVEL in getattr(logging.root, "_cache", ()):
        return False
    logging.root.isEnabledFor(_UNUSED_LEVEL)
    return True
