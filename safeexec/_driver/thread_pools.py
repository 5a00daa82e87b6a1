"""Thread pools, which share their arguments and their compiled code with the caller."""

import functools
import threading
import time
from concurrent.futures import Executor, Future
from typing import Any

from safeexec import _state
from safeexec._compat import jax_presence, stdlib
from safeexec._driver.dispatcher import Dispatcher, Function
from safeexec._driver.futures import Outcome, TaskFuture, serving
from safeexec._driver.options import Options
from safeexec._serialize import handles
from safeexec._serialize.reducers import jits
from safeexec._telemetry.ledger import Receipt
from safeexec._telemetry.recording import Activity, activities


class ThreadDispatcher(Dispatcher):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._executor = executor

    @property
    def workers(self) -> int | None:
        return stdlib.max_workers(self._executor)

    def submit(
        self,
        future: TaskFuture[Any],
        fn: Function,
        args: Any,
        kwargs: dict[str, Any],
        options: Options,
        is_chunk: bool,
    ) -> None:
        job = future, (fn, args, kwargs), is_chunk, options.state or _state.current(), time.time()
        # `_run` asks the future whether it was cancelled, so that need not know the inner one.
        self._executor.submit(self._run, *job).add_done_callback(functools.partial(_never_ran, future))

    def _run(
        self,
        future: TaskFuture[Any],
        call: tuple[Any, ...],
        is_chunk: bool,
        given: _state.DriverState,
        created: float,
    ) -> None:
        if not future.start():
            return
        if jax_presence.imported():
            from safeexec._jax import monitor

            monitor.install()
        activity = activities.thread.activity = Activity()
        started, serving.engine = time.time(), self.engine
        try:
            with given.for_thread(call[0], *call[1], *call[2].values()):
                fn, args, kwargs = handles.resolve(*call)
                value, failure = _call_each(fn, args) if is_chunk else fn(*args, **kwargs), None
        except BaseException as error:
            value, failure = None, error
        activities.thread.activity = serving.engine = None
        names = threading.current_thread().name, jits.label(call[0])
        receipt = Receipt(
            *names, len(call[1]) if is_chunk else 1, 0, created, started, time.time() - started, 0.0
        )
        self.ledger.record(receipt, activity.report(), given.jax_snapshot)
        future.succeed(value) if failure is None else future.fail(failure)

    def close(self, *, stop_inner: bool) -> None:
        if stop_inner:
            self._executor.shutdown()


def _call_each(fn: Function, calls: Any) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for args in calls:
        try:
            outcomes.append((fn(*args), None))
        except BaseException as error:
            outcomes.append((None, error))
    return outcomes


def _never_ran(future: TaskFuture[Any], inner: Future[None]) -> None:
    if inner.cancelled():
        future.withdraw()
    elif (error := inner.exception()) is not None:
        future.fail(error)
