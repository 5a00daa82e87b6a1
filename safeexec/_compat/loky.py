"""Private names of loky."""

import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

_MODULES = ("loky.process_executor", "joblib.externals.loky.process_executor")

# As the pickler takes them: by the name of each class, a function that gives its reducer.
Reducers = dict[tuple[str, str], Callable[[], Callable[[Any], Any]]]


def keep_this_worker() -> None:
    """loky replaces a worker that has grown by 300 MB, and compiling easily takes that much."""
    for name in _MODULES:
        if name in sys.modules:
            vars(sys.modules[name])["_MAX_MEMORY_LEAK_SIZE"] = sys.maxsize


def job_reducers(pool: object) -> Reducers:
    """On the driver: the user's reducers that `pool` would apply to a task, if it is loky's."""
    return _reducers_of(getattr(pool, "_call_queue", None))


def result_reducers() -> Reducers:
    """On a worker, whose process has the queue of results as its second argument if it is loky's."""
    args: tuple[object, ...] = getattr(multiprocessing.current_process(), "_args", ())
    return _reducers_of(args[1] if len(args) > 1 else None)


def _reducers_of(queue: Any) -> Reducers:
    if not hasattr(queue, "_reducers"):
        return {}
    reduction = sys.modules.get("loky.backend.reduction")
    return {
        (cls.__module__, cls.__qualname__): _giving(reducer)
        for cls, reducer in (getattr(reduction, "_dispatch_table", {}) | (queue._reducers or {})).items()
        # Their own would make a socket serve one task only, and an array read-only.
        if not str(getattr(reducer, "__module__", "")).startswith(("loky.", "joblib."))
    }


def _giving(reducer: Callable[[Any], Any]) -> Callable[[], Callable[[Any], Any]]:
    return lambda: reducer
