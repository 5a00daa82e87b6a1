"""Worker processes of safeexec's own: one lane each, refilled when its process dies."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from safeexec._backends.lanes import Listener
from safeexec._backends.pool import channel, environment
from safeexec._errors import SafeExecError
from safeexec._serialize import stored
from safeexec._system.framing import Chunk
from safeexec._system.scratch_folder import Scratch

# A plain `-c` program: the user's script is never imported again, so it needs no `__main__` guard.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from safeexec._backends.pool.worker import main as safeexec_worker; "
    "safeexec_worker(*map(int, sys.argv[2:]))"
)
# With this little in the socket for each waiting task, sending never blocks on a busy worker.
_MAX_INLINE = 1 << 13
_FAILED_STARTS = 3
_SECONDS_TO_EXIT = 3


class BrokenPoolError(SafeExecError, BrokenProcessPool):
    """The pool cannot run anything more."""


class _Process:
    def __init__(self, variables: dict[str, str], path: str, setup: bytes, scratch: Scratch) -> None:
        ours, theirs = socket.socketpair()
        self.channel = channel.Channel(ours, _MAX_INLINE)
        self.channel.check_peer_every(1)
        self.tickets: deque[Any] = deque()
        self.answered = 0
        self.sending = threading.Lock()
        self._progress, self._scratch = channel.Segment([]), scratch
        inherited = (theirs.fileno(), self._progress.descriptor)
        flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
        with theirs:
            # In a group of its own, it is spared the terminal's Ctrl-C and can be killed with its children.
            self.popen = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, path, *map(str, inherited)],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                process_group=0,
            )
        scratch.guard(self.popen.pid)
        self.send([setup])

    def send(self, *parts: Any) -> None:
        # If it has died, its lane is about to find out.
        with self.sending, contextlib.suppress(ConnectionError):
            if self.popen.returncode is None:
                self.channel.send(*parts)

    def lives(self) -> bool:
        return self.popen.poll() is None

    def started(self) -> int | None:
        """How many requests it began, or None if it never became ready."""
        text = os.pread(self._progress.descriptor, 32, 0)
        return int(text) if text else None

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Make sure that it has ended, with its children, and say how."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_SECONDS_TO_EXIT)
        if self.popen.returncode != 0:
            self.kill()
        code = self.popen.wait()
        self._scratch.unguard(self.popen.pid)
        with self.sending:
            self.channel.close()
        if code >= 0:
            return f"process {self.popen.pid} exited with status {code}"
        name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
        hint = ", which the system also sends when memory runs out" if name == "SIGKILL" else ""
        return f"process {self.popen.pid} was killed by {name} (signal {-code}){hint}"


class PoolLanes:
    advice = "If the task is safe to repeat, pass retries= to safeexec.pool()."
    quick_seconds = 0.005
    prefetch = 8

    def __init__(
        self,
        workers: int,
        *,
        retries: int = 0,
        devices: str | None = None,
        gpus: Sequence[str] = (),
        initializer: tuple[Callable[..., object] | None, tuple[Any, ...]] = (None, ()),
        fragile: bool = False,
    ) -> None:
        """A `fragile` pool breaks when a worker dies, as the standard library's does."""
        self.workers, self.retries = workers, retries
        self._devices, self._gpus, self._initializer, self._fragile = devices, gpus, initializer, fragile
        self._lock = threading.Lock()
        self._closed = False
        self._processes: set[_Process] = set()
        self._threads: list[threading.Thread] = []

    def start(self, listener: Listener, scratch: Scratch, owner: bytes) -> None:
        self._listener, self._scratch = listener, scratch
        self._setup = stored.dumps((sys.argv, *self._initializer))
        self._path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        for variables in environment.for_workers(self.workers, self._devices, self._gpus):
            lane = variables, self._spawn(variables)
            self._threads.append(threading.Thread(None, self._serve, "safeexec-lane", lane, daemon=True))
            self._threads[-1].start()

    def _spawn(self, variables: dict[str, str]) -> _Process | None:
        with self._lock:
            if self._closed:
                return None
            process = _Process(variables, self._path, self._setup, self._scratch)
            self._processes.add(process)
        self._listener.joined(process, 1)
        return process

    def _serve(self, variables: dict[str, str], process: _Process | None) -> None:
        failed_starts = 0
        try:
            while process is not None:
                self._relay(process)
                cause, started = process.reap(), process.started()
                with self._lock:
                    self._processes.discard(process)
                failed_starts = failed_starts + 1 if started is None else 0
                if self._fragile or failed_starts == _FAILED_STARTS:
                    when = "while starting; its error is on stderr" if started is None else "abruptly"
                    raise BrokenPoolError(f"A worker ended {when}: {cause}. This pool cannot be used again.")
                self._listener.left(process, cause, (started or 0) - process.answered)
                process = self._spawn(variables)
        except BaseException as error:
            if not self._closed:
                self._listener.broken(error)
                self._stop(kill=True)

    def _relay(self, process: _Process) -> None:
        while True:
            try:
                message, _ = process.channel.receive(process.lives)
            except (EOFError, OSError):
                return
            process.answered += 1
            self._listener.replied(process, process.tickets.popleft(), message)
            del message

    def check_open(self) -> None:
        pass

    def hold(self, chunks: Sequence[Chunk]) -> Any:
        return channel.hold(chunks)

    def send(self, worker: Any, ticket: Any, request: Any, blobs: Sequence[Chunk], together: bool) -> None:
        worker.tickets.append(ticket)
        try:
            worker.send([request] if isinstance(request, bytes) else request, blobs)
        except BaseException:
            worker.tickets.pop()
            raise

    def send_repeat(self, worker: Any, ticket: Any, request: Any) -> None:
        self.send(worker, ticket, request, (), False)

    def starved(self) -> None:
        pass

    def _stop(self, *, kill: bool) -> list[_Process]:
        with self._lock:
            self._closed = True
            processes = list(self._processes)
        for process in processes:
            if kill or process.started() is None:
                process.kill()
            else:
                process.send([])
        return processes

    def close(self, *, kill: bool) -> None:
        processes = self._stop(kill=kill)
        for process in processes:
            try:
                process.popen.wait(_SECONDS_TO_EXIT)
            except subprocess.TimeoutExpired:  # A task has left a thread running.
                process.kill()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
