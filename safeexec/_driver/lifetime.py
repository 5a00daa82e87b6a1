"""An executor's unfinished futures, and its shutdown: by request, when it is dropped, or at exit."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any

from safeexec._driver.dispatcher import Dispatcher
from safeexec._driver.futures import TaskFuture
from safeexec._errors import ShutdownError

_open: set["Lifetime"] = set()


class Lifetime:
    def __init__(self, dispatcher: Dispatcher, *, owns: bool, lender: "Lifetime | None" = None) -> None:
        self._dispatcher, self._owns, self._lender = dispatcher, owns, lender
        self._unfinished: dict[TaskFuture[Any], None] = {}
        # Reentrant, since the garbage collector may call `abandon` at any point.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._closing = threading.RLock()
        self._refusing = self._closed = False
        self._process = os.getpid()
        self._on_finished = self._finished
        if lender is None:
            _open.add(self)

    def lend(self) -> "Lifetime":
        """One that counts its own futures as well, and whose shutdown leaves the dispatcher running."""
        return Lifetime(self._dispatcher, owns=False, lender=self)

    def admit(self, *, continuing: bool = False) -> TaskFuture[Any]:
        """A new future that shutdown will wait for. `continuing` work belongs to one admitted earlier."""
        with self._lock:
            if self._refusing and not continuing:
                raise ShutdownError("cannot schedule new futures after shutdown")
            future = self._lender.admit(continuing=continuing) if self._lender else TaskFuture()
            self._unfinished[future] = None
        future.add_done_callback(self._on_finished)
        return future

    def _finished(self, future: Any) -> None:
        with self._lock:
            self._unfinished.pop(future, None)
            if self._refusing and not self._unfinished:
                self._changed.notify_all()

    def shutdown(self, *, wait: bool, cancel_futures: bool) -> None:
        if self._process != os.getpid():
            return
        with self._lock:
            self._refusing = True
        # Workers do not get the terminal's Ctrl-C, and whoever pressed it does not want to wait for them.
        if isinstance(sys.exception(), KeyboardInterrupt):
            self._abort()
        elif cancel_futures:
            self._cancel_waiting()
        if not wait:
            with contextlib.suppress(RuntimeError):  # Too late to start a thread; `_at_exit` will close.
                threading.Thread(target=self._close, name="safeexec-shutdown", daemon=True).start()
            return
        try:
            self._close()
        except KeyboardInterrupt:
            self._abort()
            raise

    def abandon(self) -> None:
        """The executor was dropped without a shutdown, so whoever else holds the inner one may go on."""
        if not self._refusing:
            self._owns = False
            self.shutdown(wait=False, cancel_futures=False)

    def _cancel_waiting(self) -> None:
        with self._lock:
            futures = list(self._unfinished)
        for future in reversed(futures):
            future.cancel()

    def _abort(self) -> None:
        self._cancel_waiting()
        if self._lender is None:
            self._dispatcher.abort()

    def _close(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: not self._unfinished)
        with self._closing:
            if not self._closed and self._lender is None:
                self._dispatcher.close(stop_inner=self._owns)
                self._closed = True
                _open.discard(self)

    def at_exit(self, *, interrupted: bool) -> None:
        self._owns = False
        if interrupted:
            self._abort()
        self.shutdown(wait=True, cancel_futures=False)


def _at_exit() -> None:
    """Like the standard pools, finish the work that was submitted, unless Ctrl-C ended the program."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for lifetime in list(_open):
        lifetime.at_exit(interrupted=interrupted)


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_open.clear)
