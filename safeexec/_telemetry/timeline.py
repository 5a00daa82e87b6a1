"""Drawing what each worker did, and when."""

import collections
from collections.abc import Sequence
from typing import Any

from safeexec._errors import MissingModuleError

# From the bottom layer to the top. The colours can be told apart with any kind of colour vision.
_COLOURS = {
    "waiting": "#e0e0e0",
    "running": "#009e73",
    "loading": "#56b4e9",
    "tracing": "#e69f00",
    "compiling": "#d55e00",
}


def _bars(tasks: Sequence[tuple[Any, ...]]) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """For each worker and phase, the start and length of each bar, in seconds from the first `submit`."""
    origin = min((task[1] for task in tasks), default=0.0)
    bars: dict[str, Any] = collections.defaultdict(lambda: {phase: [] for phase in _COLOURS})
    busy_until: dict[str, float] = {}
    for worker, _, skew, started, seconds, loading, spans in sorted(
        tasks, key=lambda task: task[2] + task[3]
    ):
        start, idle_from = started + skew - origin, busy_until.get(worker, 0.0)
        if start > idle_from:
            bars[worker]["waiting"].append((idle_from, start - idle_from))
        bars[worker]["running"].append((start, seconds))
        bars[worker]["loading"].append((start, loading))
        for phase, moment, length in spans:
            bars[worker][phase].append((moment + skew - origin, length))
        busy_until[worker] = max(idle_from, start + seconds)
    return bars


def plot(tasks: Sequence[tuple[Any, ...]], ax: Any) -> tuple[Any, Any]:
    try:
        from matplotlib import patches, pyplot
    except ImportError as error:
        raise MissingModuleError(
            'Plotting needs matplotlib. Install "safeexec[plot]".', name="matplotlib"
        ) from error
    bars = _bars(tasks)
    if ax is None:
        ax = pyplot.subplots(figsize=(8, min(12, 1.4 + 0.35 * len(bars))), layout="constrained")[1]
    for row, phases in enumerate(bars.values()):
        for phase, colour in _COLOURS.items():
            ax.broken_barh(phases[phase], (row - 0.4, 0.8), facecolors=colour, linewidth=0, label=phase)
    ax.set_yticks(range(len(bars)), list(bars), parse_math=False)
    ax.set(xlabel="seconds since the first task was submitted", ylim=(max(len(bars), 1) - 0.5, -0.5))
    ax.set_xlim(left=0)
    order = ("waiting", "loading", "tracing", "compiling", "running")
    legend = [patches.Patch(color=_COLOURS[phase], label=phase) for phase in order]
    ax.legend(handles=legend, ncols=len(order), loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax.figure, ax
