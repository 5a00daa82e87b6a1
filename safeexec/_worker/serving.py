"""Serving a request: find its blobs, load it, call it, and report."""

import contextlib
import faulthandler
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from safeexec._errors import LoadError, MissingModuleError, SafeExecError
from safeexec._protocol import messages, plain
from safeexec._serialize.loading import blob_cache
from safeexec._state.variables import shared_memory
from safeexec._system import framing, this_process
from safeexec._system.framing import Chunk
from safeexec._telemetry.recording import Activity, activities
from safeexec._worker import running_task
from safeexec._worker.logs import Outbox, collector
from safeexec._worker.replies import Outcomes

#: A function, its arguments and its keyword arguments.
LoadedCall = tuple[Any, Sequence[Any], dict[str, Any]]


class Hooks:
    """What a back end's code on the worker may add. By default, nothing."""

    #: How often the request has been resumed from a checkpoint. Each time it draws other random numbers.
    resumptions = 0

    def send_notice(self, notice: bytes, level: int) -> bool:
        """Get a log record to a driver on another host, ahead of the reply. False if there is no way."""
        return False

    def before_call(self, index: int, call: LoadedCall) -> LoadedCall:
        """The call to make, as number `index` of its request. What this raises is the call's outcome."""
        return call


_NO_HOOKS = Hooks()
# A call's random numbers go by its position in its `map`. No map has positions this far apart.
_POSITIONS_PER_RESUMPTION = 10**12 + 39


def serve(message: Chunk, blobs: Chunk, hooks: Hooks = _NO_HOOKS) -> list[Chunk]:
    """The reply to a request, or to as much of a batch of them as there is time for."""
    requests, seconds = messages.split_batch(message)
    if seconds is None:
        return _serve_one(message, blobs, hooks)
    deadline, replies = time.perf_counter() + seconds, []
    for request in requests:
        replies.append(b"".join(_serve_one(request, blobs, hooks)) if len(request) else b"")
        if time.perf_counter() > deadline:
            break
    return messages.join_batch(replies)


def _serve_one(message: Chunk, blobs: Chunk, hooks: Hooks) -> list[Chunk]:
    started, clock = time.time(), time.perf_counter()
    header, frames = messages.unpack(message)
    if header is None:
        return messages.pack((), [])
    request = messages.Request._make(header)
    spares = running_task.wanted_blobs(request)
    entries = _find([*request.keys, *spares], request.scratch, blobs)
    if entries is None:
        return messages.pack((request.number, this_process.name(), None, spares), [])
    run = _Run(request, frames, entries, hooks)
    run.make_calls()
    blob_cache.shared().use(entries, request.owner, run.activity.retained_bytes)
    reply = (
        request.number,
        this_process.name(),
        run.outcomes.entries,
        (),
        started,
        time.perf_counter() - clock,
        run.load_seconds,
        run.activity.report(),
        *run.outbox.close(),
        run.changes,
    )
    return messages.pack(reply, run.outcomes.frames)


def _find(keys: list[bytes], folder: str | None, blobs: Chunk) -> dict[bytes, blob_cache.Entry] | None:
    """The blobs of `keys`, or None if one is neither here, nor enclosed, nor in the driver's folder."""
    cache = blob_cache.shared()
    enclosed = cache.receive(framing.unpack(blobs)) if len(blobs) else {}
    entries = {}
    for key in keys:
        entry = enclosed.get(key) or cache.find(key, folder)
        if entry is None:
            return None
        entries[key] = entry
    return entries


class _Run:
    """One request while it runs."""

    def __init__(
        self,
        request: messages.Request,
        frames: list[Any],
        entries: dict[bytes, blob_cache.Entry],
        hooks: Hooks,
    ) -> None:
        self.activity, self.outcomes, self.load_seconds = Activity(), Outcomes(), 0.0
        self.outbox = Outbox(request.scratch, hooks.send_notice, self.outcomes)
        self.changes: list[Any] = []
        self._request, self._entries, self._hooks = request, entries, hooks
        head, tail, self._calls = frames
        self._stream = b"".join((head, entries[request.bulk].data, tail)) if request.bulk else head
        self._position = request.position + hooks.resumptions * _POSITIONS_PER_RESUMPTION
        self._process = this_process.token()
        self._watchdog: _Watchdog | None = None

    def make_calls(self) -> None:
        request, activity, thread = self._request, self.activity, activities.thread
        is_worker = request.driver != self._process
        outer, thread.activity, activity.notify = thread.activity, activity, self.outbox.add
        try:
            if is_worker:
                activities.running.append(activity)
                collector.install(self._entries[request.log_levels].value())
                if request.timeout is not None:
                    self._watchdog = _Watchdog(*request.timeout)
            task = running_task.RunningTask(
                request, self._entries, self._stream, activity, is_worker=is_worker
            )
            task.fail_last_call = self.outcomes.fail_last
            with task:
                self._call_map(task) if len(self._calls) else self._call_own(task)
            self.changes = task.changes
        except BaseException as error:
            self.outcomes.add_error(error)
        if this_process.token() is not self._process:
            _end_fork(None)
        thread.activity = outer
        if is_worker:
            activities.running.remove(activity)
        if self._watchdog is not None:
            self._watchdog.close()

    def _call_own(self, task: running_task.RunningTask) -> None:
        """Call with the arguments that were pickled with the function."""
        function, args, kwargs = self._load(task, task.begin, self._position or None)
        self._prepare_outcomes(task)
        call = self._call if self._watchdog is None else self._call_in_time
        for index, arguments in enumerate(args if self._request.is_chunk else [args]):
            call(task, index, (function, arguments, kwargs), is_only=not self._request.is_chunk)

    def _call_map(self, task: running_task.RunningTask) -> None:
        """Make a run of the calls of a `map`. Each starts from the driver's state."""
        request = self._request
        function, _, sources = self._load(task, task.begin, self._position, request.calls - 1)
        self._prepare_outcomes(task)
        calls = self._load(task, plain.unpack_calls, self._calls)
        deadline = time.perf_counter() + messages.HAND_BACK_SECONDS if request.may_hand_back else math.inf
        call = self._call if self._watchdog is None else self._call_in_time
        for index, arguments in enumerate(calls):
            if index:
                if time.perf_counter() > deadline:
                    break
                if not task.repeats(position := self._position + index):
                    function, _, sources = self._load(task, task.begin, position, len(calls) - 1 - index)
                    self.outcomes.task = task.loaded
            given = shared_memory.arguments(sources, arguments) if sources else arguments
            call(task, index, (function, given, {}), is_only=len(calls) == 1)

    def _prepare_outcomes(self, task: running_task.RunningTask) -> None:
        self.outcomes.task, self.outcomes.reducers = task.loaded, task.result_reducers()

    def _call(self, task: running_task.RunningTask, index: int, call: LoadedCall, *, is_only: bool) -> None:
        try:
            function, args, kwargs = self._hooks.before_call(index, call)
            value = function(*args, **kwargs)
            if index == 0 or self._request.state[-1]:  # It has mapped files, which may have been rewritten.
                task.check()
        except BaseException as error:
            if this_process.token() is not self._process:
                _end_fork(error)
            self.outcomes.add_error(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        else:
            if this_process.token() is not self._process:
                _end_fork(None)
            self.outcomes.add_value(None if self._request.initializer else value, copy=not is_only)

    def _call_in_time(
        self, task: running_task.RunningTask, index: int, call: LoadedCall, *, is_only: bool
    ) -> None:
        """The timeout covers pickling the result too, since that waits for what JAX is still computing."""
        assert self._watchdog is not None
        with self._watchdog.armed():
            self._call(task, index, call, is_only=is_only)

    def _load(self, task: running_task.RunningTask, load: Callable[..., Any], *args: Any) -> Any:
        clock = time.perf_counter()
        try:
            return load(*args)
        except BaseException as error:
            task.check()
            if isinstance(error, SafeExecError | KeyboardInterrupt):
                raise
            raise _load_error(error) from error
        finally:
            self.load_seconds += time.perf_counter() - clock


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


class _Watchdog:
    """Ends this process when a call has run out of time.

    faulthandler's timer needs no GIL, so it also fires inside XLA or a regular expression. It leaves the
    task's stack in a file, from which the driver tells a timeout from a crash.
    """

    def __init__(self, seconds: float, path: str) -> None:
        self._seconds = seconds
        try:
            self._output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        except OSError:  # The driver is on another host.
            self._output = os.dup(2)

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        process = os.getpid()
        faulthandler.dump_traceback_later(self._seconds, file=self._output, exit=True)
        try:
            yield
        finally:
            if os.getpid() == process:  # A fork would wait for the timer's thread, which it lacks.
                faulthandler.cancel_dump_traceback_later()

    def close(self) -> None:
        os.close(self._output)
