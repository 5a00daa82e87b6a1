"""Adding up the workers' replies."""

import collections
import dataclasses
import time
from typing import Any, NamedTuple

from safeexec._system.locks import Lock
from safeexec._telemetry.recompiles import History
from safeexec._telemetry.recording import Build, Snapshot
from safeexec._telemetry.stats import Compile, Stats, Usage

_MAX_ROWS, _MAX_TIMELINE, _MAX_UNREAD = 2048, 20_000, 64
_OTHERS = "(others)"


class Receipt(NamedTuple):
    """One task's figures. Moments are by the wall clock."""

    worker: str
    label: str
    calls: int
    bytes_sent: int
    submitted: float
    started: float  # by the worker's clock
    seconds: float
    load_seconds: float


def _new_row(rows: dict[str, Usage], name: str) -> Usage:
    return rows.setdefault(name if len(rows) < _MAX_ROWS else _OTHERS, Usage())


class Ledger:
    """Takes receipts from any thread, in bounded memory."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._workers: dict[str, Usage] = {}
        self._programs: dict[str, Usage] = {}
        self._log: collections.deque[Compile] = collections.deque(maxlen=_MAX_ROWS)
        self._timeline: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_MAX_TIMELINE)
        self._history = History()
        self._unread: collections.deque[tuple[Any, ...]] = collections.deque()

    def record(self, receipt: Receipt, jax_work: tuple[Any, ...] | None, settings: Snapshot | None) -> None:
        """Receipts are added up in runs, which costs a task less. A compile is explained at once."""
        self._unread.append((receipt, time.time(), jax_work, settings))
        if jax_work or len(self._unread) >= _MAX_UNREAD:
            with self._lock:
                self._catch_up()
            if jax_work and jax_work[2]:
                self._history.warn()

    def _catch_up(self) -> None:
        while self._unread:
            self._add(*self._unread.popleft())

    def _add(
        self, receipt: Receipt, arrived: float, jax_work: tuple[Any, ...] | None, settings: Snapshot | None
    ) -> None:
        worker, label, calls, sent, submitted, started, seconds, loading = receipt
        traces, build_seconds, builds, spans = jax_work or (0, 0.0, (), ())
        latest_start = max(submitted, arrived - seconds)
        ran = max(0.0, seconds - build_seconds)
        usage = Usage(calls, traces, 0, sent, latest_start - submitted, build_seconds, ran)
        if builds:
            builds = list(map(Build._make, builds))
            reasons = self._history.explain(worker, label, builds, settings)
            for build, reason in zip(builds, reasons, strict=True):
                usage.cache_hits += build.from_cache
                if not build.from_cache:
                    usage.compiles += 1
                    self._log.append(Compile(worker, label, build.name, build.seconds, reason))
        (self._workers.get(worker) or _new_row(self._workers, worker))._add(usage)
        (self._programs.get(label) or _new_row(self._programs, label))._add(usage)
        skew = min(max(started, submitted), latest_start) - started  # Another host's clock may be off.
        self._timeline.append((worker, submitted, skew, started, seconds, loading, spans))

    def stats(self) -> Stats:
        with self._lock:
            self._catch_up()
            workers, programs = (
                {name: dataclasses.replace(usage) for name, usage in rows.items()}
                for rows in (self._workers, self._programs)
            )
            stats = Stats(workers=workers, programs=programs, compile_log=list(self._log))
            stats._timeline = tuple(self._timeline)
        for usage in workers.values():
            stats._add(usage)
        return stats
