"""The protocol of every back end."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor, Future
from typing import Any, Protocol

from safeexec._compat import stdlib
from safeexec._errors import UnsupportedError

_WITH_CONTROL = "safeexec.pool(), dask, multiprocessing.Pool and submitit"
_WITH_OWN_PROCESSES = "safeexec.pool(), and on a ProcessPoolExecutor from Python 3.14"
_WHERE_IT_WORKS = {
    "resources=": "dask and submitit",
    "restart()": "safeexec.pool() and dask",
    "kill_workers()": _WITH_OWN_PROCESSES,
    "terminate_workers()": _WITH_OWN_PROCESSES,
}


class Roster(Protocol):
    """Where a back end reports its workers, from any thread."""

    def joined(self, worker: Hashable, slots: int = 1) -> None:
        """`worker` can run `slots` tasks at once. Call it again when that changes: 0 pauses the worker."""

    def joined_together(self, slots: Mapping[Any, int]) -> None:
        """Like `joined` for each of these workers, but the first does not take all the waiting tasks."""

    def left(self, worker: Hashable, cause: str = "it left") -> None:
        """`worker` has gone. A task whose future is still open counts as having died with it."""

    def abandon(self, error: BaseException) -> None:
        """Fail every unfinished task with `error`."""

    def waiting(self) -> Mapping[str, int]:
        """How many calls of each function wait for a worker."""

    def noticed(self, notice: bytes) -> None:
        """Show a log record or warning that a worker has sent ahead of its reply."""

    def initializer_payloads(self) -> tuple[bytes, ...]:
        """The payloads of the task that calls the back end's `worker_initializer`, if it has one."""


class Backend:
    """Adapts an engine for `wrap`. Pass an instance, or name the class in the `safeexec.backends` group.

    The defaults suit a `concurrent.futures.Executor`, which chooses the worker itself. Override what differs.

    An engine that can address its workers overrides `connect` and `submit_to` instead of `submit`. Tasks then
    wait on the driver, go to the worker that has their jits, and outlive a worker's death. The other methods
    after those two are optional, and are used only together with them.
    """

    #: The engine.
    executor: Any = None
    #: How often a task is run again after its worker died, unless the user says otherwise.
    retries = 0
    #: A task shorter than this is dwarfed by the round trip, so up to `prefetch` of them queue at a worker.
    quick_seconds, prefetch = 0.0, 0
    #: Whether a worker keeps what it was sent. If not, every task carries all that it needs.
    workers_persist = True
    #: Whether the tasks in a worker's slots share a process, so that ending one would end the others.
    slots_are_threads = True
    #: Whether the first payload may be an object that is pickled, or given to `bytes`, as late as possible.
    #: Until then, more short tasks can join it.
    reads_late = False
    #: A folder that the driver and all workers see, if there is one besides the driver's temporary folder.
    shared_folder: str | None = None
    #: Whether `submit_to` resolves the dask futures in the hint `inputs`.
    resolves_dask_futures = False
    #: Whether the workers last only from `connect` to `disconnect`.
    owns_workers = False
    #: A function and its arguments, for each worker to call first.
    worker_initializer: tuple[Callable[..., object], tuple[Any, ...]] | None = None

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

    @property
    def holds_queue(self) -> bool:
        """Whether the engine takes each task at once through `submit`, and chooses the worker itself."""
        return type(self).submit_to is Backend.submit_to

    @property
    def outlives_workers(self) -> bool:
        """Whether other tasks go on after a worker has died, which every kind of control needs."""
        return not self.holds_queue

    @property
    def starts_lazily(self) -> bool:
        """Whether it holds nothing before `connect`, so that a fork of the driver may use it until then."""
        return self.owns_workers and self.executor is None

    def stand_in(self) -> "Backend | None":
        """Another back end to use in place of this one. Asked just before the first task."""
        return None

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

    def flush_tasks(self) -> None:
        """Called after each run of calls to `submit_to`, for an engine that takes them best together."""

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        """What `submit_to` and `can_run` should know of a task. Called on the thread that submits it.

        Raises an error if the engine cannot honour an option. A `timeout` makes the worker end its own
        process, so allow it only if such a death is reported and the worker is replaced.
        """
        if timeout is not None:
            raise unsupported("timeout=", self.executor)
        if resources:
            raise unsupported("resources=", self.executor)
        return {}

    def can_run(self, worker: Any, hints: Mapping[str, Any]) -> bool:
        """Whether `worker` suits a task that has `hints`. An error raised here fails the task."""
        return True

    def check_open(self) -> None:
        """Raise if the engine takes no more work. The tasks that wait then fail too."""

    def check_takes_new_work(self) -> None:
        """Raise if `submit` should. By default that is `check_open`."""
        self.check_open()

    def interrupt(self, future: Future[Any]) -> None:
        """End the call behind `future`, which `submit_to` returned, without waiting for that."""
        raise unsupported("interrupt()", self.executor)

    def restart(self) -> None:
        """Replace every worker by a fresh one."""
        raise unsupported("restart()", self.executor)

    def ender(self, *, kill: bool) -> Callable[[], object]:
        """What sends every worker SIGKILL, or else SIGTERM. Raises if the engine has no such thing."""
        name = "kill_workers" if kill else "terminate_workers"
        if not hasattr(self.executor, name):
            raise unsupported(f"{name}()", self.executor or self)
        return getattr(self.executor, name)  # type: ignore[no-any-return]

    def broadcast(self, fn: Callable[..., None], /, *payloads: bytes) -> None:
        """Have the workers that were sent blobs call `fn(*payloads)` soon. It only frees memory."""

    def disconnect(self, *, kill: bool) -> None:
        """Undo `connect`. With `kill`, after Ctrl-C, tasks may still be running. May be repeated."""


def unsupported(feature: str, engine: object) -> UnsupportedError:
    name = "safeexec.pool()" if engine is None else f"a {type(engine).__name__}"
    where = _WHERE_IT_WORKS.get(feature, _WITH_CONTROL)
    return UnsupportedError(f"{feature} is not supported on {name}. It works on {where}.")
