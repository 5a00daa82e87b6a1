"""Tells the user when an executor costs more than it gains."""

import warnings
from collections.abc import Sequence

from safeexec._errors import SafeExecWarning
from safeexec.quimb._optimizer.share import Evaluation

_STEPS_TIMED = 3
_MARGIN = 1.15


class OverheadCheck:
    """Compares the first warm steps with the time that their shares ran. The best of each sheds noise."""

    def __init__(self) -> None:
        self._timings: list[tuple[float, float]] = []

    def note(self, step_seconds: float, results: Sequence[Evaluation]) -> None:
        computing = [result.seconds for result in results if result.seconds is not None]
        if len(self._timings) == _STEPS_TIMED or len(computing) < len(results):
            return
        self._timings.append((step_seconds, sum(computing)))
        remote, local = map(min, zip(*self._timings, strict=True))
        if len(self._timings) == _STEPS_TIMED and remote > _MARGIN * local:
            warnings.warn(
                f"A step takes {remote * 1e3:.2f} ms on this executor and would take about "
                f"{local * 1e3:.2f} ms in-process. Leave out executor= to make this optimisation faster.",
                SafeExecWarning,
                stacklevel=2,
            )
