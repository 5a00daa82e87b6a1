"""A submitit executor, which runs each task as a job of its own, usually on SLURM."""

import contextlib
import copy
import dataclasses
import functools
import os
import queue
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from submitit import JobEnvironment
from submitit.core.utils import JobPaths, UncompletedJobError
from submitit.helpers import DelayedSubmission

from safeexec._backends.base import Backend, Roster
from safeexec._backends.light_futures import SlimFuture
from safeexec._errors import UnsupportedError, WorkerDiedError
from safeexec._protocol import messages
from safeexec._serialize import stored
from safeexec._state import mapped_files
from safeexec._worker import Hooks, LoadedCall, serve

# Clusters limit the jobs that one user may have queued. Further tasks wait on the driver.
_MAX_JOBS = 256
# SLURM's default `MaxArraySize` allows no more.
_MAX_ARRAY = 1000
_POLL_SECONDS = 0.2
# A job that SLURM calls completed has a result, which a network file system may be slow to show.
_SECONDS_TO_APPEAR = 30
_LENGTH = struct.Struct("<Q")


class _Runner(Hooks):
    """What a job calls. It has a `checkpoint` for submitit whenever the task's function has one."""

    def __init__(self, request: bytes, blobs: bytes, log: str) -> None:
        self._request, self._blobs, self._log = request, blobs, log
        self._resumed: dict[int, bytes] = {}  # the calls that checkpoints asked for, in place of its own
        self._running: tuple[int, LoadedCall] | None = None
        self._exit: BaseException | None = None

    def __call__(self) -> bytes:
        with self._noting_preemption():
            reply = b"".join(serve(self._request, self._blobs, self))
        # A task may catch the error of a time limit and return what it has. A requeued job must end.
        if self._exit is not None and (isinstance(self._exit, SystemExit) or messages.failures_in(reply)):
            raise self._exit
        return reply

    @contextlib.contextmanager
    def _noting_preemption(self) -> Iterator[None]:
        """submitit's handler leaves the job by raising an error, which must not pass for the task's own."""
        number = getattr(signal, f"SIG{JobEnvironment.USR_SIG}")
        theirs = signal.getsignal(number)
        if not callable(theirs) or threading.current_thread() is not threading.main_thread():
            yield
            return

        def handle(*args: Any) -> None:
            try:
                theirs(*args)
            except BaseException as error:
                self._exit = error
                raise

        signal.signal(number, handle)
        try:
            yield
        finally:
            signal.signal(number, theirs)

    def before_call(self, index: int, call: LoadedCall) -> LoadedCall:
        if self._exit is not None:
            raise self._exit
        if index in self._resumed:
            call = stored.loads(self._resumed[index])
        self._running = index, call
        return call

    @property
    def checkpoint(self) -> Callable[[], Any]:
        function = self._running and self._running[1][0]
        method = getattr(function, "__submitit_checkpoint__", None) or function.checkpoint  # type: ignore[union-attr]
        return functools.partial(self._checkpoint, method)

    def _checkpoint(self, method: Callable[..., Any]) -> Any:
        assert self._running is not None
        index, (_, args, kwargs) = self._running
        if (later := method(*args, **kwargs)) is None:
            return None
        call = stored.dumps_with((later.function, later.args, later.kwargs), mapped_files.BY_NAME)
        successor = _Runner(self._request, self._blobs, self._log)
        successor._resumed, successor.resumptions = {**self._resumed, index: call}, self.resumptions + 1
        return DelayedSubmission(successor)

    def send_notice(self, notice: bytes, level: int) -> bool:
        """Opened each time, since a network file system shows other hosts a write when the file is closed."""
        try:
            with open(os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as file:
                file.write(_LENGTH.pack(len(notice)) + notice)
        except OSError:
            return False
        return True


@dataclasses.dataclass(eq=False)
class _Submission:
    future: SlimFuture[Any]
    runner: _Runner | None  # until it is submitted
    log: Path
    job: Any = None
    log_offset: int = 0
    ended_at: float | None = None


class SubmititBackend(Backend):
    """One thread submits and polls, since both may wait for the cluster's scheduler."""

    workers_persist = slots_are_threads = False

    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        self.shared_folder = str(JobPaths.get_first_id_independent_folder(executor.folder))
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[Future[Any], _Submission] = {}
        # What `flush_tasks` will submit, by the `map` that it belongs to, with the parameters of its jobs.
        self._unsent: dict[object, tuple[Mapping[str, Any], list[_Submission]]] = {}

    @property
    def workers(self) -> None:
        return None

    def connect(self, roster: Roster) -> None:
        self._roster = roster
        self._thread = threading.Thread(target=self._serve, name="safeexec-submitit", daemon=True)
        self._thread.start()
        roster.joined("cluster", _MAX_JOBS + _MAX_ARRAY)

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        """`resources` are parameters of the job, such as `gpus_per_node`."""
        parameters = self._executor_with(resources or {}).parameters
        for name in ("nodes", "tasks_per_node", "ntasks_per_node"):
            if (parameters.get(name) or 1) > 1:
                raise _several_tasks(f"{name}={parameters[name]}")
        return {"parameters": dict(resources or {})}

    def _executor_with(self, parameters: Mapping[str, Any]) -> Any:
        if not parameters:
            return self.executor
        executor = copy.deepcopy(self.executor)
        executor.update_parameters(**parameters)
        return executor

    def can_run(self, worker: Any, hints: Mapping[str, Any]) -> bool:
        """A job array that has been begun is filled, whatever the limit on jobs."""
        if (array := self._unsent.get(hints.get("map"))) is not None:
            return len(array[1]) < _MAX_ARRAY
        return len(self._open) < _MAX_JOBS

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        request, blobs = payloads
        log = Path(self.shared_folder or "", f".safeexec-{os.urandom(8).hex()}.notices")
        submission = _Submission(SlimFuture(), _Runner(request, blobs, str(log)), log)
        self._open[submission.future] = submission
        self._unsent.setdefault(hints.get("map", submission), (hints["parameters"], []))[1].append(submission)
        return submission.future

    def flush_tasks(self) -> None:
        unsent, self._unsent = self._unsent, {}
        for parameters, submissions in unsent.values():
            self._orders.put(functools.partial(self._submit, parameters, submissions))

    def interrupt(self, future: Future[Any]) -> None:
        self._orders.put(lambda: self._cancel(future))

    def disconnect(self, *, kill: bool) -> None:
        self._orders.put(None)
        self._thread.join()

    def shutdown(self, wait: bool = True) -> None:
        """A submitit executor holds nothing open."""

    # On the back end's thread

    def _serve(self) -> None:
        next_poll = 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                if (order := self._orders.get(timeout=max(0.0, next_poll - time.monotonic()))) is None:
                    break
                order()
            if time.monotonic() >= next_poll:
                for submission in [each for each in self._open.copy().values() if each.job is not None]:
                    self._poll(submission)
                next_poll = time.monotonic() + _POLL_SECONDS * (1 + len(self._open) / 100)
        for future in self._open.copy():
            self._cancel(future)

    def _submit(self, parameters: Mapping[str, Any], submissions: list[_Submission]) -> None:
        try:
            jobs = self._executor_with(parameters).submit_array([each.runner for each in submissions])
            for submission, job in zip(submissions, jobs, strict=True):
                submission.runner, submission.job = None, job
        except Exception as error:
            for submission in submissions:
                self._close(submission).fail(error)

    def _cancel(self, future: Future[Any]) -> None:
        if (submission := self._open.get(future)) is not None:
            with contextlib.suppress(Exception):
                submission.job.cancel(check=False)
            self._close(submission).cancel()

    def _poll(self, submission: _Submission) -> None:
        job = submission.job
        try:
            if job.num_tasks > 1:
                job.cancel(check=False)
                raise _several_tasks(f"{job.num_tasks} tasks for each job")
            self._read_log(submission)
            if not job.done():
                return
            submission.ended_at = submission.ended_at or time.monotonic()
            if job.paths.result_pickle.exists() or job.state == "DONE":  # the latter in submitit's debug mode
                reply = job.result()
                self._close(submission).succeed(reply)
            elif job.state != "COMPLETED" or time.monotonic() - submission.ended_at > _SECONDS_TO_APPEAR:
                errors = (job.stderr() or "").strip()[-2000:]
                raise UncompletedJobError(f"job {job.job_id} ended as {job.state}, with no result\n{errors}")
        except UncompletedJobError as error:
            self._close(submission).fail(WorkerDiedError(str(error).strip()))
        except Exception as error:
            self._close(submission).fail(error)

    def _read_log(self, submission: _Submission) -> None:
        with contextlib.suppress(OSError), submission.log.open("rb") as file:
            end = os.fstat(file.fileno()).st_size
            file.seek(submission.log_offset)
            while file.tell() + _LENGTH.size <= end:
                (size,) = _LENGTH.unpack(file.read(_LENGTH.size))
                if file.tell() + size > end:
                    break
                self._roster.noticed(file.read(size))
                submission.log_offset = file.tell()

    def _close(self, submission: _Submission) -> SlimFuture[Any]:
        """Its future, which is left to end."""
        self._read_log(submission)
        with contextlib.suppress(OSError):
            submission.log.unlink()
        self._open.pop(submission.future, None)
        return submission.future


def _several_tasks(setting: str) -> UnsupportedError:
    return UnsupportedError(
        f"submitit with {setting} would run each call several times, and a future has one result. Leave "
        "tasks_per_node and nodes at 1, and ask for more with cpus_per_task or gpus_per_node."
    )
