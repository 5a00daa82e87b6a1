"""The lock that Ctrl-C cannot leave locked."""

import _thread
import contextlib
import sys


class Lock(_thread.RLock):  # type: ignore[misc]
    """Reentrant, since a finaliser or a signal handler may come back to the code that holds it."""

    __slots__ = ()

    if sys.version_info >= (3, 14):
        # From 3.14, a signal is handled between a built-in `__enter__` and the block that `__exit__` guards.
        def __enter__(self) -> bool:  # type: ignore[override]
            try:
                return self.acquire()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # It was still waiting.
                    self.release()
                raise
