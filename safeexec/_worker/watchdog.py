"""Ending a worker whose task has run out of time."""

import contextlib
import faulthandler
import os
from collections.abc import Iterator


class Watchdog:
    """faulthandler's timer needs no GIL, so it also fires inside XLA or a regular expression.

    It leaves the task's stack in a file, from which the driver tells a timeout from a crash.
    """

    def __init__(self, seconds: float, path: str) -> None:
        self._seconds = seconds
        try:
            self._output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError:  # The driver is on another host.
            self._output = os.dup(2)

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        process = os.getpid()
        faulthandler.dump_traceback_later(self._seconds, file=self._output, exit=True)
        try:
            yield
        finally:
            if os.getpid() == process:  # A fork would wait for the timer's thread, which it lacks.
                faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        os.close(self._output)
