"""The protocol for adding a back end, and the search for one."""

import warnings
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from safeexec._compat import stdlib
from safeexec._errors import SafeExecWarning

ENTRY_POINTS = "safeexec.backends"


class Backend:
    """Adapts an engine for `wrap`. Name a subclass in the `safeexec.backends` entry point group.

    The defaults suit a `concurrent.futures.Executor`. Override what differs.
    """

    def __init__(self, executor: Any) -> None:
        self.executor = executor

    @classmethod
    def accepts(cls, executor: object) -> bool:
        """Whether this back end can drive `executor`."""
        return isinstance(executor, Executor)

    @property
    def workers(self) -> int | None:
        """How many tasks can run at once, if known."""
        return stdlib.max_workers(self.executor)

    def submit(self, fn: Callable[..., bytes], /, *payloads: bytes) -> Future[bytes]:
        """Run `fn(*payloads)` on a worker. `fn` is importable and reports a task's errors in its result."""
        future: Future[bytes] = self.executor.submit(fn, *payloads)
        return future

    def shutdown(self, wait: bool = True) -> None:
        """Stop the engine. Called once, after every task has ended, and never with `owns=False`."""
        self.executor.shutdown(wait=wait)


def from_entry_points(executor: object) -> Backend | None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            candidate = entry.load()
            accepted = candidate.accepts(executor)
        except Exception as error:
            message = (
                f"The back end {entry.name!r} is skipped, because it fails with {error!r}. Reinstall it."
            )
            warnings.warn(message, SafeExecWarning, stacklevel=4)
            continue
        if accepted:
            backend: Backend = candidate(executor)
            return backend
    return None
