"""Counts and times gathered from the workers' replies."""

import collections
import dataclasses
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from safeexec._telemetry.recompiles import History
from safeexec._telemetry.recording import Build, Snapshot

_MAX_ROWS = 2048
_OTHERS = "(others)"
_ROWS_SHOWN = 20


@dataclasses.dataclass(slots=True)
class Usage:
    """What some tasks cost. `queue_seconds` is all the time that they spent outside a worker."""

    tasks: int = 0
    traces: int = 0
    compiles: int = 0
    bytes_sent: int = 0
    queue_seconds: float = 0.0
    compile_seconds: float = 0.0
    run_seconds: float = 0.0

    def _add(self, other: "Usage") -> None:
        self.tasks += other.tasks
        self.traces += other.traces
        self.compiles += other.compiles
        self.bytes_sent += other.bytes_sent
        self.queue_seconds += other.queue_seconds
        self.compile_seconds += other.compile_seconds
        self.run_seconds += other.run_seconds


@dataclasses.dataclass(frozen=True)
class Compile:
    """One run of XLA, and why it was needed."""

    worker: str
    program: str
    function: str
    seconds: float
    reason: str


@dataclasses.dataclass(repr=False)
class Stats(Usage):
    """Totals for an executor, and the same by worker and by program. Prints as a table."""

    workers: dict[str, Usage] = dataclasses.field(default_factory=dict)
    programs: dict[str, Usage] = dataclasses.field(default_factory=dict)
    compile_log: list[Compile] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The same figures as plain data, ready for JSON."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        columns = ("tasks", "traces", "compiles", "bytes sent", "queue s", "compile s", "run s")
        programs = sorted(self.programs.items(), key=lambda row: -row[1].compile_seconds - row[1].run_seconds)
        rows = [("total", self), *((f"worker {name}", usage) for name, usage in self.workers.items())]
        rows += [(f"program {name}", usage) for name, usage in programs[:_ROWS_SHOWN]]
        lines = _table([("", *columns), *((name, *_cells(usage)) for name, usage in rows)], left={0})
        if len(programs) > _ROWS_SHOWN:
            lines.append(f"... and {len(programs) - _ROWS_SHOWN} more programs, in .programs")
        log = [(c.function, c.worker, f"{c.seconds:.3f}", c.reason) for c in self.compile_log]
        if log:
            lines += [
                "",
                *_table([("compiled", "on worker", "s", "because"), *log[-_ROWS_SHOWN:]], {0, 1, 3}),
            ]
        if len(log) > _ROWS_SHOWN:
            lines.append(f"... and {len(log) - _ROWS_SHOWN} earlier compiles, in .compile_log")
        return "\n".join(lines)


def _cells(usage: Usage) -> Iterable[str]:
    values = (getattr(usage, field.name) for field in dataclasses.fields(Usage))
    return (f"{value:.3f}" if isinstance(value, float) else f"{value:,}" for value in values)


def _table(rows: Sequence[Sequence[str]], left: set[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(c.ljust(widths[i]) if i in left else c.rjust(widths[i]) for i, c in enumerate(row)).rstrip()
        for row in rows
    ]


def _new_row(rows: dict[str, Usage], name: str) -> Usage:
    return rows.setdefault(name if len(rows) < _MAX_ROWS else _OTHERS, Usage())


class Ledger:
    """Adds up replies from any thread, in bounded memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: dict[str, Usage] = {}
        self._programs: dict[str, Usage] = {}
        self._log: collections.deque[Compile] = collections.deque(maxlen=_MAX_ROWS)
        self._history = History()

    def record(
        self, worker: str, program: str, usage: Usage, builds: Iterable[Any], settings: Snapshot | None
    ) -> None:
        with self._lock:
            for build in map(Build._make, builds):
                reason = self._history.explain(worker, program, build, settings)
                if not build.from_cache:
                    usage.compiles += 1
                    self._log.append(Compile(worker, program, build.name, build.seconds, reason))
            (self._workers.get(worker) or _new_row(self._workers, worker))._add(usage)
            (self._programs.get(program) or _new_row(self._programs, program))._add(usage)
        if builds:
            self._history.warn()

    def stats(self) -> Stats:
        with self._lock:
            workers, programs = (
                {name: dataclasses.replace(usage) for name, usage in rows.items()}
                for rows in (self._workers, self._programs)
            )
            stats = Stats(workers=workers, programs=programs, compile_log=list(self._log))
        for usage in workers.values():
            stats._add(usage)
        return stats
