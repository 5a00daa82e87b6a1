"""Thread pools, which share their arguments and their compiled code with the caller."""

import contextlib
import functools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from safeexec._compat import jax_presence, stdlib
from safeexec._driver.dispatcher import Dispatcher, Function
from safeexec._driver.futures import TaskFuture
from safeexec._driver.task import Ended
from safeexec._protocol import jax_settings, messages
from safeexec._serialize import wrappers
from safeexec._telemetry import recording
from safeexec._telemetry.stats import Usage


class ThreadDispatcher(Dispatcher):
    def __init__(self, executor: ThreadPoolExecutor) -> None:
        super().__init__()
        self._executor = executor

    @property
    def workers(self) -> int | None:
        return stdlib.max_workers(self._executor)

    def submit(
        self, future: TaskFuture[Any], fn: Function, args: Any, kwargs: dict[str, Any], mode: messages.Mode
    ) -> None:
        if mode == messages.Mode.CHUNK:
            call = functools.partial(_call_each, fn, args)
        else:
            call = functools.partial(fn, *args, **kwargs)
        count = len(args) if mode == messages.Mode.CHUNK else 1
        job = future, fn, call, count, jax_settings.current(), time.perf_counter()
        # The future's own claim settles a race with `cancel`, so it need not know the inner one.
        self._executor.submit(self._run, *job).add_done_callback(functools.partial(_never_ran, future))

    def _run(
        self,
        future: TaskFuture[Any],
        fn: Function,
        call: Function,
        count: int,
        settings: jax_settings.Settings | None,
        created: float,
    ) -> None:
        if not future.start():
            return
        if jax_presence.imported():
            from safeexec._jax import monitor

            monitor.install()
        activity = recording.current.activity = recording.Activity()
        started = time.perf_counter()
        try:
            with settings.applied(pinned=not _configures_jax(fn)) if settings else contextlib.nullcontext():
                ended = Ended(call(), None)
        except BaseException as error:
            ended = Ended(None, error)
        recording.current.activity = None
        ran = max(0.0, time.perf_counter() - started - activity.seconds)
        usage = Usage(count, activity.traces, 0, 0, started - created, activity.seconds, ran)
        worker, snapshot = threading.current_thread().name, settings.snapshot if settings else None
        self.ledger.record(worker, wrappers.label(fn), usage, activity.builds, snapshot)
        if ended.error is None:
            future.succeed(ended.value)
        else:
            future.fail(ended.error)

    def close(self, *, stop_inner: bool) -> None:
        if stop_inner:
            self._executor.shutdown()


def _configures_jax(fn: Function) -> bool:
    """Pinned settings would silently override a `jax.config.update` that the task makes itself."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    return code is not None and "update" in code.co_names and "config" in code.co_names


def _call_each(fn: Function, calls: Any) -> tuple[list[Ended], float]:
    ended = []
    for args in calls:
        try:
            ended.append(Ended(fn(*args), None))
        except BaseException as error:
            ended.append(Ended(None, error))
    return ended, 0.0


def _never_ran(future: TaskFuture[Any], inner: Future[None]) -> None:
    if inner.cancelled():
        future.withdraw()
    elif (error := inner.exception()) is not None:
        future.fail(error)
