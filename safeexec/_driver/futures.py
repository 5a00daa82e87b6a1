"""The futures that safeexec hands out."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from safeexec._compat import stdlib

T = TypeVar("T")
#: How one call ended: its value, and its error if it has one.
Outcome = tuple[Any, BaseException | None]


class _Thread(threading.local):
    #: Set while this thread runs a callback or a task of that engine. Waiting for the engine would deadlock.
    engine: object = None


serving = _Thread()


def _cancel_inner(inner: Future[Any]) -> bool:
    """Python 3.11's process pool, on breaking, trips over a cancelled future and leaves the rest hanging."""

    def set_exception(error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            type(inner).set_exception(inner, error)

    getattr(inner, "__dict__", {})["set_exception"] = set_exception
    return inner.cancel()


class TaskFuture(Future[T]):
    """A future whose first outcome counts, and whose cancellation wakes `wait` and `as_completed` at once.

    The standard one wakes them only when a worker reaches the cancelled task.
    """

    def __init__(self, engine: object) -> None:
        stdlib.initialise_future(self)
        self.inner: Future[Any] | None = None  # the engine's own future, if the task waits in its queue
        self._engine = engine

    def cancel(self) -> bool:
        inner = self.inner
        if inner is not None and not _cancel_inner(inner):
            return self.cancelled()
        return self.withdraw()

    def withdraw(self) -> bool:
        """Cancel, whatever an inner executor does with the task."""
        try:
            self._end(super().cancel)
        finally:
            if self.cancelled():
                stdlib.start_future(self)
        return self.cancelled()

    def start(self) -> bool:
        """Mark as running. False if it was cancelled or has ended."""
        return stdlib.start_future(self)

    def running(self) -> bool:
        inner = self.inner
        if super().running() or inner is None:
            return super().running()
        return not self.done() and (inner.running() or (inner.done() and not inner.cancelled()))

    def succeed(self, value: T) -> None:
        self._end(self.set_result, value)

    def fail(self, error: BaseException) -> None:
        self._end(self.set_exception, error)

    def _end(self, setter: Callable[..., object], *outcome: Any) -> None:
        outer, serving.engine = serving.engine, self._engine
        try:
            setter(*outcome)
        except InvalidStateError:
            pass
        except BaseException:  # Such as a callback's `sys.exit`, which would end the thread that others need.
            if threading.current_thread() is threading.main_thread():
                raise
            logging.getLogger("concurrent.futures").exception("exception calling callback for %r", self)
        finally:
            serving.engine, self.inner = outer, None
