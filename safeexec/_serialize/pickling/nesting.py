"""Room for deeply nested objects, which pickle walks by recursion."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from safeexec._errors import SendError
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock

T = TypeVar("T")

MAX_DEPTH = 1000
# The first releases of Python 3.12 stop recursion in C early, at a limit that nothing can raise.
SURE_DEPTH = 100 if (3, 12) <= sys.version_info < (3, 12, 4) else MAX_DEPTH
_FRAMES_PER_LEVEL = 12


class TooDeepError(RecursionError):
    """More room would not help."""


def too_deep() -> SendError:
    return SendError(
        f"it is nested more than {SURE_DEPTH} levels deep. Keep its parts in a list rather than in a chain"
    )


class _Headroom(PerProcess):
    """Raises Python's recursion limit for as long as any thread needs it."""

    def __init__(self) -> None:
        self._users = 0
        self._usual = self._raised = 0
        super().__init__()

    def renew(self) -> None:
        self._lock = Lock()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._usual = sys.getrecursionlimit()
                self._raised = max(self._usual, (_FRAMES_PER_LEVEL + 1) * MAX_DEPTH)
                sys.setrecursionlimit(self._raised)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and sys.getrecursionlimit() == self._raised:
                    sys.setrecursionlimit(self._usual)


headroom = _Headroom()


def with_room(walk: Callable[[], T]) -> T:
    """Call `walk`, and again with more room if it runs out."""
    for room in (contextlib.nullcontext, headroom):
        try:
            with room():
                return walk()
        except TooDeepError:
            break
        except RecursionError:
            continue
    raise too_deep()
