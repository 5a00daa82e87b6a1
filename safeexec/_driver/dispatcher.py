"""What an executor asks of whatever gets its tasks to workers: `sending/`, or `thread_pools.py`."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from safeexec._backends.base import unsupported
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._telemetry.ledger import Ledger

Function = Callable[..., Any]
#: Makes the future for the calls of a `map` from a given position on.
FutureFactory = Callable[[int], TaskFuture[Any]]


class Dispatcher(abc.ABC):
    """The defaults are those of an engine that offers no control over its workers."""

    def __init__(self, engine: object) -> None:
        self.engine = engine
        self.ledger = Ledger()

    @property
    @abc.abstractmethod
    def workers(self) -> int | None: ...

    @property
    def is_fit_to_fork(self) -> bool:
        """Whether it has started nothing that it would share with a fork of this process."""
        return False

    @abc.abstractmethod
    def submit(
        self,
        future: TaskFuture[Any],
        fn: Function,
        args: Any,
        kwargs: dict[str, Any],
        options: Options,
        is_chunk: bool,
    ) -> None:
        """See to it that `future` ends, or else raise.

        In a chunk, each of `args` is the tuple of one call, and the future's result is a list of `Outcome`.
        """

    def submit_map(
        self, new_future: FutureFactory, fn: Function, iterables: Sequence[Iterable[Any]], options: Options
    ) -> bool:
        """Schedule a whole `map` at once. False if each call needs a `submit`."""
        return False

    def together(self, options: Options) -> contextlib.AbstractContextManager[Options]:
        """Gives the options for a run of submits that belong to one `map`."""
        return contextlib.nullcontext(options)

    @abc.abstractmethod
    def close(self, *, stop_inner: bool) -> None:
        """Free everything and wait for that. Every future has ended."""

    def check_options(self, options: Options) -> None:
        if options.timeout is not None:
            raise unsupported("timeout=", self.engine)
        if options.retries:
            raise unsupported("retries=", self.engine)
        if options.resources:
            raise unsupported("resources=", self.engine)

    def interrupt(self, future: TaskFuture[Any]) -> None:
        """End a running task and its future."""
        raise unsupported("interrupt()", self.engine)

    def restart(self) -> None:
        raise unsupported("restart()", self.engine)

    def end_workers(self, cancel_waiting: Callable[[], None], *, kill: bool) -> None:
        """Send every worker SIGTERM or SIGKILL, for good, after calling `cancel_waiting`."""
        raise unsupported("kill_workers()" if kill else "terminate_workers()", self.engine)

    def forget(self, keys: list[bytes]) -> None:  # noqa: B027
        """Free these blobs. Called from a finaliser, so on any thread and at any point."""

    def abort(self) -> None:  # noqa: B027
        """After Ctrl-C: end the running tasks, if they are safeexec's to end."""
