"""Private attributes of the standard library's executors, which loky's share."""

from collections.abc import Callable
from typing import Any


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
