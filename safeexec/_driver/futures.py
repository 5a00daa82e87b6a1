"""The futures that safeexec hands out."""

import contextlib
import threading
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from safeexec._compat import stdlib

T = TypeVar("T")


def _cancel_inner(inner: Future[Any]) -> bool:
    """Python 3.11's process pool, on breaking, trips over a cancelled future and leaves the rest hanging."""

    def set_exception(error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            type(inner).set_exception(inner, error)

    getattr(inner, "__dict__", {})["set_exception"] = set_exception
    return inner.cancel()


class TaskFuture(Future[T]):
    """A future whose cancellation wakes `wait` and `as_completed` at once.

    The standard one wakes them only when a worker reaches the cancelled task.
    """

    def __init__(self) -> None:
        stdlib.initialise_future(self)
        self.inner: Future[Any] | None = None
        self._claim = threading.Lock()  # taken for good by whichever comes first, a start or a cancellation

    def cancel(self) -> bool:
        inner = self.inner
        if inner is not None and not _cancel_inner(inner):
            return self.cancelled()
        return self.withdraw()

    def withdraw(self) -> bool:
        """Cancel, given that no inner executor will run the task."""
        if self._claim.acquire(blocking=False):
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def start(self) -> bool:
        """Mark as running. False if it was cancelled or has ended."""
        if self._claim.acquire(blocking=False):
            return self.set_running_or_notify_cancel()
        return super().running()

    def running(self) -> bool:
        inner = self.inner
        if super().running() or inner is None:
            return super().running()
        return not self.done() and (inner.running() or (inner.done() and not inner.cancelled()))

    def succeed(self, value: T) -> None:
        self._end(self.set_result, value)

    def fail(self, error: BaseException) -> None:
        self._end(self.set_exception, error)

    def _end(self, setter: Any, outcome: Any) -> None:
        if self._claim.acquire(blocking=False) or super().running():
            self.inner = None
            try:  # noqa: SIM105  (`suppress` is slow, and this runs for every task)
                setter(outcome)
            except InvalidStateError:
                pass
