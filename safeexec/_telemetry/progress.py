"""Progress on stderr: a bar in terminals and notebooks, plain lines in a log file."""

import sys
import time
from typing import Any, Self

from safeexec._system.locks import Lock

_SECONDS_BETWEEN_LINES = 5.0


def _can_redraw() -> bool:
    # By the stream itself, since a script may import ipykernel without running in it.
    in_notebook = any(cls.__module__.startswith("ipykernel.") for cls in type(sys.stderr).__mro__)
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Counts finished steps, from any thread. Shows nothing unless `enabled`."""

    def __init__(self, label: str, total: int | None, *, enabled: bool = True) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._note = ""
        self._lock = Lock()
        self._bar: Any = None
        self._logging = enabled and not _can_redraw()
        self._started = self._logged_at = time.monotonic()
        self._logged = 0, ""
        if self._logging:
            self._log()
        elif enabled:
            from tqdm import tqdm

            self._bar = tqdm(desc=label, total=total)

    def advance(self, steps: int = 1, note: str = "") -> None:
        with self._lock:
            self._done += steps
            self._note = note
            if self._bar is not None:
                self._bar.set_postfix_str(note, refresh=False)
                self._bar.update(steps)
            elif self._logging and time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
                self._log()

    def close(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
            elif self._logging and (self._done, self._note) != self._logged:
                self._log()
            self._bar, self._logging = None, False

    def _log(self) -> None:
        self._logged_at, self._logged = time.monotonic(), (self._done, self._note)
        count = f"{self._done}" if self._total is None else f"{self._done}/{self._total}"
        line = f"{self._label}: {count} after {self._logged_at - self._started:.1f} s {self._note}"
        print(line.rstrip(), file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
