"""What an executor's tasks have cost, as a table and as a plot."""

import dataclasses
import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from safeexec._telemetry import timeline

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
    cache_hits: int = 0

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        """Stored bytes may lack the fields that were added since."""
        for name, value in ({"cache_hits": 0} | (state[0] or {}) | state[1]).items():
            setattr(self, name, value)

    def _add(self, other: "Usage") -> None:
        self.tasks += other.tasks
        self.traces += other.traces
        self.compiles += other.compiles
        self.bytes_sent += other.bytes_sent
        self.queue_seconds += other.queue_seconds
        self.compile_seconds += other.compile_seconds
        self.run_seconds += other.run_seconds
        self.cache_hits += other.cache_hits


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
    """Totals for an executor, and the same by worker and by what was called. Shows as a table."""

    workers: dict[str, Usage] = dataclasses.field(default_factory=dict)
    programs: dict[str, Usage] = dataclasses.field(default_factory=dict)
    compile_log: list[Compile] = dataclasses.field(default_factory=list)
    _timeline = tuple[Any, ...]()  # no field, so that it stays out of `to_dict`

    def to_dict(self) -> dict[str, Any]:
        """The same figures as plain data, ready for JSON."""
        return dataclasses.asdict(self)

    def plot(self, ax: Any = None) -> Any:
        """Draw each worker's time spent waiting, loading, tracing, compiling and running.

        Args:
            ax: The matplotlib axes to draw on. By default those of a new figure.

        Returns:
            The figure and the axes.
        """
        return timeline.plot(self._timeline, ax)

    def _tables(self) -> list["_Table"]:
        columns = ("tasks", "traces", "compiles", "bytes sent", "queue s", "compile s", "run s", "cache hits")
        programs = sorted(self.programs.items(), key=lambda row: -row[1].compile_seconds - row[1].run_seconds)
        rows = [("total", self), *((f"worker {name}", usage) for name, usage in self.workers.items())]
        rows += [(f"program {name}", usage) for name, usage in programs[:_ROWS_SHOWN]]
        more = f"... and {len(programs) - _ROWS_SHOWN} more, in .programs" * (len(programs) > _ROWS_SHOWN)
        tables = [_Table([("", *columns), *((name, *_cells(usage)) for name, usage in rows)], {0}, more)]
        if log := [(c.function, c.worker, f"{c.seconds:.3f}", c.reason) for c in self.compile_log]:
            more = f"... and {len(log) - _ROWS_SHOWN} earlier compiles, in .compile_log" * (
                len(log) > _ROWS_SHOWN
            )
            tables.append(
                _Table([("compiled", "on worker", "s", "because"), *log[-_ROWS_SHOWN:]], {0, 1, 3}, more)
            )
        return tables

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())


def _cells(usage: Usage) -> Iterable[str]:
    values = (getattr(usage, field.name) for field in dataclasses.fields(Usage))
    return (f"{value:.3f}" if isinstance(value, float) else f"{value:,}" for value in values)


class _Table(NamedTuple):
    rows: Sequence[Sequence[str]]  # the headings first
    left_aligned: set[int]
    footnote: str

    def text(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        padders = [str.ljust if index in self.left_aligned else str.rjust for index in range(len(widths))]
        lines = [
            "  ".join(pad(cell, width) for pad, cell, width in zip(padders, row, widths, strict=True))
            for row in self.rows
        ]
        return "\n".join(line.rstrip() for line in [*lines, self.footnote]).rstrip()

    def html(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            sides = ("left" if index in self.left_aligned else "right" for index in range(len(row)))
            cells = (
                f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line(row, "td") for row in self.rows[1:])
        footnote = f"<p>{self.footnote}</p>" if self.footnote else ""
        return f"<table><thead>{line(self.rows[0], 'th')}</thead><tbody>{body}</tbody></table>{footnote}"
