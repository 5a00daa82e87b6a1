"""An executor's unfinished futures, and its shutdown: by request, when it is dropped, or at exit.

Ctrl-C may strike between any two lines here, so no step leaves a lock held or a count half changed.
"""

import atexit
import contextlib
import sys
import threading
import weakref
from concurrent.futures import CancelledError
from typing import Any

from safeexec._compat import stdlib
from safeexec._driver.dispatcher import Dispatcher
from safeexec._driver.futures import TaskFuture, serving
from safeexec._errors import ShutdownError
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock

_AFTER_SHUTDOWN = "cannot schedule new futures after shutdown"
_IN_A_FORK = (
    "This executor belongs to the process that this one was forked from. Open a new one here, with "
    "safeexec.pool() or safeexec.wrap()."
)
_open: weakref.WeakSet["Lifetime"] = weakref.WeakSet()


class Lifetime(PerProcess):
    def __init__(self, dispatcher: Dispatcher, *, owns: bool, lender: "Lifetime | None" = None) -> None:
        self._dispatcher, self._owns, self._lender = dispatcher, owns, lender
        self._unfinished: dict[TaskFuture[Any], None] = {}
        self._closing = Lock()
        self._refusal: str | None = None
        self._closed = self._is_set_up = self._is_cancelling = False
        super().__init__()
        self._is_set_up = True
        if lender is None:
            _open.add(self)

    def renew(self) -> None:
        """A forked child cannot use the parent's workers, so its futures fail and it takes no more."""
        if self._is_set_up and (self._unfinished or not self._dispatcher.is_fit_to_fork):
            self._refusal = _IN_A_FORK
            for future in self._unfinished:
                stdlib.initialise_future(future)  # without the parent's callbacks
                future.set_exception(ShutdownError(_IN_A_FORK))
            self._unfinished = {}

    def lend(self) -> "Lifetime":
        """For a view such as `options()`: its shutdown waits for its own futures, and stops no worker."""
        return Lifetime(self._dispatcher, owns=False, lender=self)

    def check_open(self) -> None:
        if self._refusal:
            raise ShutdownError(self._refusal)
        if self._lender:
            self._lender.check_open()

    def admit(self, future: TaskFuture[Any], *, continuing: bool = False) -> None:
        """Have shutdown wait for `future`. After a shutdown, only `continuing` work is let in."""
        if self._refusal and not continuing:
            raise ShutdownError(self._refusal)
        self._unfinished[future] = None  # before the second check, so that a shutdown sees it or is seen
        future.add_done_callback(self.release)
        if self._refusal and not continuing:
            raise ShutdownError(self._refusal)
        if self._is_cancelling:
            future.cancel()
        if self._lender:
            self._lender.admit(future, continuing=continuing)

    def release(self, future: Any) -> None:
        self._unfinished.pop(future, None)

    def holds(self, future: Any) -> bool:
        return future in self._unfinished or bool(self._lender and self._lender.holds(future))

    def shutdown(self, *, wait: bool, cancel_futures: bool) -> None:
        if self._refusal is _IN_A_FORK:
            return
        self._refusal = _AFTER_SHUTDOWN
        if cancel_futures:
            self._cancel_waiting()
        # The thread that runs a callback is the one that would deliver what it waits for.
        if not wait or serving.engine is self._dispatcher.engine:
            with contextlib.suppress(RuntimeError):  # Too late to start a thread; `_at_exit` will close.
                threading.Thread(target=self._close, name="safeexec-shutdown", daemon=True).start()
            return
        try:
            self._close()
        except KeyboardInterrupt:
            self.abort()
            raise

    def end_workers(self, *, kill: bool) -> None:
        """The workers are shared, so a borrower's call shuts down the lender too."""
        if self._lender:
            self._lender.end_workers(kill=kill)
        elif self._refusal is not _IN_A_FORK and not self._closed:
            self._dispatcher.end_workers(self._cancel_waiting, kill=kill)
            self.shutdown(wait=False, cancel_futures=True)

    def abandon(self) -> None:
        """The executor was dropped without a shutdown, so whoever else holds the inner one may go on."""
        if not self._refusal:
            self._owns = False
            self.shutdown(wait=False, cancel_futures=False)

    def _cancel_waiting(self) -> None:
        self._is_cancelling = True
        for future in reversed(self._unfinished.copy()):
            future.cancel()

    def abort(self) -> None:
        """Workers do not get the terminal's Ctrl-C, and whoever pressed it does not want to wait for them."""
        if self._refusal is not _IN_A_FORK:
            self._refusal = _AFTER_SHUTDOWN
            self._cancel_waiting()
            if self._lender is None:
                self._dispatcher.abort()

    def _close(self) -> None:
        while unfinished := [future for future in self._unfinished.copy() if not future.done()]:
            for future in reversed(unfinished):
                with contextlib.suppress(CancelledError):
                    future.exception()
        with self._closing:
            if not self._closed and self._lender is None:
                self._dispatcher.close(stop_inner=self._owns)
                self._closed = True
                _open.discard(self)

    def at_exit(self, *, interrupted: bool) -> None:
        self._owns = False
        if interrupted:
            self.abort()
        self.shutdown(wait=True, cancel_futures=False)


def _at_exit() -> None:
    """Like the standard pools, finish the work that was submitted, unless Ctrl-C ended the program."""
    is_interactive = hasattr(sys, "ps1")  # where the last error may be long past
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not is_interactive
    for lifetime in list(_open):
        lifetime.at_exit(interrupted=interrupted)


atexit.register(_at_exit)
