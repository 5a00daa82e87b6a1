"""Futures that are cheap to make, and that may be ended twice."""

from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

from safeexec._compat import stdlib

T = TypeVar("T")


class SlimFuture(Future[T]):
    """The first outcome counts, and later ones are ignored."""

    def __init__(self) -> None:
        stdlib.initialise_future(self)

    def succeed(self, value: T) -> None:
        try:  # noqa: SIM105  (`suppress` is slow, and this runs for every task)
            self.set_result(value)
        except InvalidStateError:
            pass

    def fail(self, error: BaseException) -> None:
        try:  # noqa: SIM105
            self.set_exception(error)
        except InvalidStateError:
            pass
