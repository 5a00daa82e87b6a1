"""Private names of the standard library's futures and executors, which loky's share."""

import _thread
import threading
from collections.abc import Callable
from typing import Any


class _SlimCondition(_thread.RLock):  # type: ignore[misc]
    """A `threading.Condition` in two objects rather than nine, which locks without calling Python code."""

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


def max_workers(executor: object) -> int | None:
    count = getattr(executor, "_max_workers", None) or getattr(executor, "num_workers", None)  # mpi4py's
    return count if isinstance(count, int) else None


def forks(executor: object) -> bool:
    context = getattr(executor, "_mp_context", None) or getattr(executor, "_context", None)
    return hasattr(executor, "_processes") and context is not None and context.get_start_method() == "fork"


def has_processes(executor: Any) -> bool:
    return bool(executor._processes)


def is_shut_down(executor: Any) -> bool:
    flags = getattr(executor, "_flags", None)
    return bool(flags.shutdown if flags else executor._shutdown_thread)


def initializer(executor: Any) -> tuple[Callable[..., object] | None, tuple[Any, ...]]:
    return executor._initializer, tuple(executor._initargs)
