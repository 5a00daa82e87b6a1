"""What happened while one task ran."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from safeexec._system.forks import PerProcess

# The JAX settings that a task runs under, each with its name.
Snapshot = tuple[tuple[str, Any], ...]
# "tracing" or "compiling", its start by the wall clock, and its length in seconds.
Span = tuple[str, float, float]


class Build(NamedTuple):
    """One computation handed to XLA, or taken from a cache of executables."""

    name: str
    site: str  # where the function is defined, or empty for JAX's own
    in_library: bool
    seconds: float
    from_cache: bool
    facts: dict[str, str]  # what it was specialised on, such as "argument x": "float32[3]"
    digest: str | None  # equal for equal computations, where JAX has worked one out


@dataclasses.dataclass(slots=True, eq=False)
class Activity:
    traces: int = 0
    seconds: float = 0.0  # spent tracing, lowering and compiling
    retained_bytes: int = 0  # held by the new traces and executables
    builds: list[Build] = dataclasses.field(default_factory=list)
    spans: list[Span] = dataclasses.field(default_factory=list)
    notify: Callable[[bool, dict[str, Any], Any], bool] | None = None  # takes log records and warnings
    before_trace: Callable[[str], None] | None = None
    note_static: Callable[[Iterable[Any]], None] | None = None  # takes the static arguments of each compile
    # Takes the frames that a trace is running, and says whether any is the user's.
    note_traced: Callable[[list[Any]], bool] | None = None

    def report(self) -> tuple[Any, ...] | None:
        """JAX's work as plain data, or None if there was none."""
        return (self.traces, self.seconds, list(map(tuple, self.builds)), self.spans) if self.spans else None


class _Thread(threading.local):
    activity: Activity | None = None


class _Activities(PerProcess):
    def renew(self) -> None:
        self.thread = _Thread()
        # On a worker, the tasks now running. Work on a thread that a task started counts for the newest.
        self.running: list[Activity] = []


activities = _Activities()


def active() -> Activity | None:
    return activities.thread.activity or next(reversed(activities.running[-1:]), None)
