"""The back end of `pool()`. A thread for each worker relays its replies, and replaces it when it dies."""

import copy
import pickle
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from safeexec._backends.base import Backend, Roster
from safeexec._backends.pool import cores_and_devices
from safeexec._backends.pool.process import WorkerProcess
from safeexec._errors import SafeExecError, TaskInterruptedError, explained
from safeexec._system.locks import Lock

# The pool gives up after this many starts in a row fail with an exit status, as in an initializer's error,
# or after this many fail in any way, as when the system kills them.
_FAULTY_STARTS, _FAILED_STARTS = 3, 10
_PAUSE_SECONDS = 0.05


class BrokenPoolError(SafeExecError, BrokenProcessPool):
    """The pool has no workers, and cannot start any."""


class PoolBackend(Backend):
    quick_seconds, prefetch = 0.005, 8
    owns_workers = True

    def __init__(
        self,
        workers: int,
        initializer: tuple[Callable[..., object] | None, tuple[Any, ...]],
        *,
        retries: int = 0,
        devices: str | None = None,
        gpus: Sequence[str] = (),
    ) -> None:
        super().__init__(None)
        function, args = initializer
        self.retries, self.worker_initializer = retries, None if function is None else (function, args)
        self._size, self._devices, self._gpus = workers, devices, gpus
        self._lock = Lock()
        self._closed = threading.Event()
        self._breakage: BaseException | None = None
        self._restarts = 0
        self._processes: dict[WorkerProcess, bool] = {}  # with whether it follows a start that failed
        self._threads: list[threading.Thread] = []

    @property
    def workers(self) -> int:
        return self._size

    def connect(self, roster: Roster) -> None:
        self._roster, self._first_task = roster, roster.initializer_payloads()
        self._variables = cores_and_devices.for_workers(self._size, self._devices, self._gpus)
        for place in range(self._size):
            # The first worker starts here, so that it has the directory and `sys.path` of this moment.
            try:
                first = self._spawn(place, is_retry=False)
            except OSError:
                first = None
            thread = threading.Thread(None, self._keep_filled, "safeexec-pool", (place, first), daemon=True)
            thread.start()
            self._threads.append(thread)

    def _spawn(self, place: int, *, is_retry: bool) -> WorkerProcess | None:
        with self._lock:
            if self._closed.is_set():
                return None
            process = WorkerProcess(self._variables[place], self._first_task)
            self._processes[process] = is_retry
        self._roster.joined(process)
        return process

    def _keep_filled(self, place: int, process: WorkerProcess | None) -> None:
        """Keep a worker running as number `place`, until the pool closes."""
        failures = faults = restarts = 0
        while True:
            if restarts != self._restarts:  # The user may have mended what made the starts fail.
                failures, faults, restarts = 0, 0, self._restarts
            try:
                process = process or self._spawn(place, is_retry=failures > 0)
                error = self._watch(process) if process else None
            except Exception as failure:
                error = explained(failure)
            if self._closed.is_set():
                return
            is_fault = process is not None and process.popen.returncode >= 0
            failures, faults = (failures + 1, faults + is_fault) if error else (0, 0)
            process = None
            if error and (faults >= _FAULTY_STARTS or failures >= _FAILED_STARTS):
                self._give_up(error, restarts, for_good=faults >= _FAULTY_STARTS)
                failures = faults = 0
            elif error:
                self._closed.wait(_PAUSE_SECONDS)
            while self._breakage is not None and not self._closed.wait(_PAUSE_SECONDS):
                pass

    def _watch(self, process: WorkerProcess) -> BaseException | None:
        """Relay its replies until it ends. Returns an error if it never became ready."""
        process.relay_replies()
        cause = process.reap()
        with self._lock:
            del self._processes[process]
        if not self._closed.is_set():
            self._worker_ended(process, cause)
        process.end_futures(cause)
        self._roster.left(process, cause)
        if process.is_ready or process.killed_for:
            return None
        if process.start_failure:
            return BrokenPoolError(
                f"A worker ended while starting, in its initializer:\n{process.start_failure}"
            )
        return BrokenPoolError(f"A worker ended while starting: {cause}. Any error of its own is on stderr.")

    def _worker_ended(self, process: WorkerProcess, cause: str) -> None:
        """Called before its tasks are ended."""

    def _give_up(self, error: BaseException, restarts: int, *, for_good: bool) -> None:
        """Leave the place empty until tasks are waiting. If no worker is left, fail those that wait now."""
        with self._lock:  # Held throughout, so that no task from after a `restart` gets this error.
            if restarts != self._restarts:
                return
            is_empty = not any(process.is_ready or not retry for process, retry in self._processes.items())
            if is_empty and for_good:
                self._break(error)
            elif is_empty:
                self._roster.abandon(error)
        while not self._closed.wait(4 * _PAUSE_SECONDS) and not self._roster.waiting():
            pass

    def _break(self, error: BaseException) -> None:
        self._breakage = self._breakage or error
        self._roster.abandon(self._breakage)
        for process in self._processes.copy():
            process.kill()

    def check_open(self) -> None:
        if self._breakage is not None:
            raise copy.copy(self._breakage)

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        return super().hints(timeout=None, resources=resources)

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        """`fn` is always the worker's `run`, which these workers call without being told."""
        future: Future[Any] = worker.call(*payloads)
        return future

    def interrupt(self, future: Future[Any]) -> None:
        for process in self._processes.copy():
            process.interrupt(future)

    def restart(self) -> None:
        with self._lock:
            self._variables = cores_and_devices.for_workers(self._size, self._devices, self._gpus)
            processes, self._breakage = list(self._processes), None
            self._restarts += 1
        for process in processes:
            process.killed_for = TaskInterruptedError(
                "This task was running when restart() ended its worker."
            )
            process.kill()
        for process in processes:
            process.popen.wait()

    def broadcast(self, fn: Callable[..., None], /, *payloads: bytes) -> None:
        for process in self._processes.copy():
            process.run_chore(pickle.dumps((fn, payloads)))

    def ender(self, *, kill: bool) -> Callable[[], object]:
        def end() -> None:
            for process in self._close():
                process.kill(signal.SIGKILL if kill else signal.SIGTERM)

        return end

    def _close(self) -> list[WorkerProcess]:
        """Start no more workers. Returns those that there are."""
        with self._lock:
            self._closed.set()
            return list(self._processes)

    def disconnect(self, *, kill: bool) -> None:
        """Without `kill`, this waits for the threads that tasks have left running, as Python does at exit."""
        for process in self._close():
            process.kill() if kill else process.dismiss()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def shutdown(self, wait: bool = True) -> None:
        """`disconnect` has ended the workers."""
