"""What JAX did while one task ran."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# The JAX settings that a task runs under, each with its name.
Snapshot = tuple[tuple[str, Any], ...]


class Build(NamedTuple):
    """One program handed to XLA, or taken from the cache that workers share."""

    name: str
    site: str  # where the function is defined, or empty for JAX's own
    seconds: float
    from_cache: bool
    facts: dict[str, str]  # what it was specialised on, such as "argument x": "float32[3]"


@dataclasses.dataclass(slots=True, eq=False)
class Activity:
    traces: int = 0
    seconds: float = 0.0  # spent tracing, lowering and compiling
    builds: list[Build] = dataclasses.field(default_factory=list)
    before_trace: Callable[[str], None] | None = None


class _Current(threading.local):
    activity: Activity | None = None


current = _Current()
# On a worker, the tasks now running. Threads that a task starts are charged to the newest of them.
running: list[Activity] = []


def active() -> Activity | None:
    return current.activity or next(reversed(running[-1:]), None)
