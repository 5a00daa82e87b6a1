"""Serving one request: find its blobs, load it, call it, and report."""

import collections
import contextlib
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from safeexec._errors import LoadError, MissingModuleError, SafeExecError
from safeexec._protocol import messages
from safeexec._serialize import lost_updates
from safeexec._serialize.loading import blob_cache
from safeexec._system import framing, this_process
from safeexec._system.framing import Chunk
from safeexec._telemetry.recording import Activity, activities
from safeexec._worker import host, keeping
from safeexec._worker.notices import collector
from safeexec._worker.replies import Outcomes
from safeexec._worker.unchanged import ReferenceSnapshot
from safeexec._worker.watchdog import Watchdog

#: A batch that runs longer than this hands the rest back, since its calls are slower than was thought.
BATCH_SECONDS = 0.1

Calls = collections.deque[Sequence[Any]]  # the arguments of each


def serve(message: Chunk, blobs: Chunk) -> list[Chunk]:
    started, clock = time.time(), time.perf_counter()
    header, frames = messages.unpack(message)
    if header is None:
        return messages.pack((), [])
    request = messages.Request._make(header)
    entries = _find(request, blobs)
    if entries is None:
        return messages.pack((request.number, this_process.name(), None, started, 0, 0, None, [], []), [])
    job = _Job(request, frames, entries)
    job.run()
    activity, outcomes = job.activity, job.outcomes
    blob_cache.shared().use(entries, request.owner, activity.retained_bytes)
    notices = [outcomes.notice(*notice) for notice in activity.notices]
    times = started, time.perf_counter() - clock, job.load_seconds
    reply = (
        request.number,
        this_process.name(),
        outcomes.entries,
        *times,
        activity.report(),
        notices,
        job.changes,
    )
    return messages.pack(reply, outcomes.frames)


def _find(request: messages.Request, blobs: Chunk) -> dict[bytes, blob_cache.Entry] | None:
    """The request's blobs, or None if one is neither here, nor enclosed, nor in the driver's folder."""
    cache = blob_cache.shared()
    enclosed = cache.receive(framing.unpack(blobs)) if len(blobs) else {}
    entries = {}
    for key in request.keys:
        entry = enclosed.get(key) or cache.find(key, request.scratch)
        if entry is None:
            return None
        entries[key] = entry
    return entries


class _Job:
    """One request while it runs."""

    def __init__(self, request: messages.Request, frames: list[Any], entries: dict[bytes, blob_cache.Entry]):
        self.activity, self.outcomes, self.load_seconds = Activity(), Outcomes(), 0.0
        self.changes: list[lost_updates.Change] = []
        self._request, self._entries = request, entries
        head, tail, self._calls = frames
        self._stream = b"".join((head, entries[request.bulk].data, tail)) if request.bulk else head
        self._process = this_process.token()
        self._deadline = math.inf
        self._may_reuse = True  # until a load has turned out not to serve several calls
        self._watchdog: Watchdog | None = None

    def run(self) -> None:
        request, activity, thread = self._request, self.activity, activities.thread
        is_worker = request.driver != self._process
        outer, thread.activity = thread.activity, activity
        try:
            if is_worker:
                activities.running.append(activity)
                collector.install(self._entries[request.log_levels].value())
                if request.timeout is not None:
                    self._watchdog = Watchdog(request.timeout, request.scratch, request.number)
            with host.Scope(request, self._entries, is_worker=is_worker) as self._scope:
                self._run_in_scope()
        except BaseException as error:
            self.outcomes.add_error(error)
        if this_process.token() is not self._process:
            _end_fork(None)
        thread.activity, activity.before_trace = outer, None
        if is_worker:
            activities.running.remove(activity)
        if self._watchdog is not None:
            self._watchdog.close()

    def _run_in_scope(self) -> None:
        self._guard(self._scope.prepare)
        self.outcomes.reducers = self._scope.result_reducers()
        if not len(self._calls):
            self._load_and_call(None)
            return
        calls = collections.deque(pickle.loads(self._calls))
        self._deadline = time.perf_counter() + BATCH_SECONDS
        self._load_and_call(calls)
        while calls and time.perf_counter() <= self._deadline:
            self._load_and_call(calls)

    def _load_and_call(self, calls: Calls | None) -> None:
        if self._request.plain:  # It has no state to restore or keep.
            self._call(lambda: pickle.loads(self._stream), calls)
            return
        entries, request, outcomes = self._entries, self._request, self.outcomes
        retained_before = self.activity.retained_bytes
        task = outcomes.task = keeping.LoadedTask(entries, request.driver)

        def load() -> Any:
            buffers = [
                entries[key].private_copy() if writable else entries[key].data
                for key, writable in request.buffers
            ]
            loaded = task.load(self._stream, buffers, is_initializer=request.initializer)
            self.activity.before_trace = task.before_trace
            return loaded

        try:
            self._call(load, calls)
            self.changes += task.finish(self.activity.retained_bytes - retained_before)
        finally:
            self.activity.before_trace = None
            task.close()

    def _call(self, load: Callable[[], Any], calls: Calls | None) -> None:
        """Make `calls`, leaving those that would see what an earlier one has changed."""
        clock, modules = time.perf_counter(), len(sys.modules)
        with self._scope.settings():
            function, args, kwargs = self._guard(load)
            self.load_seconds += time.perf_counter() - clock
            is_fresh = _always
            if calls is None:
                calls = collections.deque(args if self._request.several else [args])
            elif self._request.mutable:
                snapshot = ReferenceSnapshot.of(function) if self._may_reuse and len(calls) > 2 else None
                is_fresh, self._may_reuse = snapshot.still_holds if snapshot else _never, False
            if len(sys.modules) == modules:
                self._call_each(function, calls, kwargs, is_fresh)
                return
        # A module imported by the load may be JAX, or may have changed its settings.
        self._scope.check()
        with self._scope.settings():
            self._call_each(function, calls, kwargs, is_fresh)

    def _call_each(
        self, function: Any, calls: Calls, kwargs: dict[str, Any], is_fresh: Callable[[], bool]
    ) -> None:
        while calls:
            if self._watchdog is None:
                self._call_one(function, calls.popleft(), kwargs)
            else:
                with self._watchdog.armed():
                    self._call_one(function, calls.popleft(), kwargs)
            if time.perf_counter() > self._deadline or not is_fresh():
                break

    def _call_one(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        try:
            value = function(*args, **kwargs)
            if not self._request.several:
                self._scope.check()
        except BaseException as error:
            if this_process.token() is not self._process:
                _end_fork(error)
            self.outcomes.add_error(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        else:
            if this_process.token() is not self._process:
                _end_fork(None)
            self.outcomes.add_value(None if self._request.initializer else value, copy=self._request.several)

    def _guard(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except BaseException as error:
            self._scope.check()
            if isinstance(error, SafeExecError | KeyboardInterrupt):
                raise
            raise _load_error(error) from error


def _always() -> bool:
    return True


def _never() -> bool:
    return False


def _end_fork(error: BaseException | None) -> NoReturn:
    """A child that a task forked ends where the task does, as a script would. Only the worker replies."""
    code = error.code if isinstance(error, SystemExit) else error
    with contextlib.suppress(Exception):
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else code is not None)


def _load_error(error: BaseException) -> BaseException:
    cause = f"Worker {this_process.name()} cannot load this task: {type(error).__name__}: {error}."
    if isinstance(error, ModuleNotFoundError):
        return MissingModuleError(
            f"{cause} Install the module on the workers, or send it along with "
            "cloudpickle.register_pickle_by_value(module).",
            name=error.name,
        )
    return LoadError(f"{cause} Check that safeexec.loads(safeexec.dumps(...)) of it works in a new process.")
