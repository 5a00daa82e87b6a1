"""The protocol of every back end, and the search for a third party's."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, Protocol

from safeexec._compat import stdlib
from safeexec._errors import SafeExecWarning, UnsupportedError

ENTRY_POINTS = "safeexec.backends"


class Roster(Protocol):
    """Where a back end reports its workers, from any thread."""

    def joined(self, worker: Hashable, slots: int = 1) -> None:
        """`worker` can run `slots` tasks at once. Call it again when that changes: 0 pauses the worker."""

    def left(self, worker: Hashable, cause: str = "it left") -> None:
        """`worker` has gone. A task whose future is still open counts as having died with it."""

    def abandon(self, error: BaseException) -> None:
        """Fail every unfinished task with `error`."""

    def waiting(self) -> Mapping[str, int]:
        """How many calls of each function wait for a worker."""


class Backend:
    """Adapts an engine for `wrap`. Pass an instance, or name the class in the `safeexec.backends` group.

    The defaults suit a `concurrent.futures.Executor`, which chooses the worker itself. Override what differs.

    An engine that can address its workers overrides `connect` and `submit_to` instead of `submit`. Tasks then
    wait on the driver, go to the worker that has their jits, and outlive a worker's death. The other methods
    after those two are optional, and are used only together with them.
    """

    #: How often a task is run again after its worker died, unless the user says otherwise.
    retries = 0
    #: A task shorter than this is dwarfed by the round trip, so up to `prefetch` of them queue at a worker.
    quick_seconds, prefetch = 0.0, 0
    #: Whether a worker keeps what it was sent. If not, every task carries all that it needs.
    workers_persist = True
    #: Whether the tasks in a worker's slots share a process, so that ending one would end the others.
    slots_are_threads = True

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

    def connect(self, roster: Roster) -> None:
        """Start to report workers to `roster`. Called once, with the first task."""

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        """Like `submit`, on `worker` and without waiting for it.

        The future fails with `WorkerDiedError` if the worker dies while running `fn`. Cancel it to have the
        task sent again at no cost to its retries. `hints` may be ignored. They hold the task's `name`,
        whether it `repeats` a quick one, and what `hints` returned for it.
        """
        raise NotImplementedError

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        """What `submit_to` and `can_run` should know of a task. Called on the thread that submits it.

        Raises an error if the engine cannot honour an option. A `timeout` makes the worker end its own
        process, so allow it only if such a death is reported and the worker is replaced.
        """
        if timeout is not None:
            raise unsupported("timeout=", self.executor)
        if resources:
            raise unsupported("resources=", self.executor, "dask and submitit")
        return {}

    def can_run(self, worker: Any, hints: Mapping[str, Any]) -> bool:
        """Whether `worker` suits a task that has `hints`. An error raised here fails the task."""
        return True

    def check_open(self) -> None:
        """Raise if the engine takes no more work."""

    def interrupt(self, future: Future[Any]) -> None:
        """End the call behind `future`, which `submit_to` returned, without waiting for that."""
        raise unsupported("interrupt()", self.executor)

    def restart(self) -> None:
        """Replace every worker by a fresh one."""
        raise unsupported("restart()", self.executor, "safeexec.pool() and dask")

    def broadcast(self, fn: Callable[..., None], /, *payloads: bytes) -> None:
        """Have workers on other hosts call `fn(*payloads)` soon. It only frees memory."""

    def disconnect(self, *, kill: bool) -> None:
        """Undo `connect`. With `kill`, after Ctrl-C, tasks may still be running. May be repeated."""


def addresses_workers(backend: object) -> bool:
    return isinstance(backend, Backend) and type(backend).submit_to is not Backend.submit_to


def unsupported(
    feature: str, engine: object, where: str = "safeexec.pool(), dask, multiprocessing.Pool and submitit"
) -> UnsupportedError:
    name = "safeexec.pool()" if engine is None else f"a {type(engine).__name__}"
    return UnsupportedError(f"{feature} is not supported on {name}. It works on {where}.")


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
