"""The driver's side of one process in `pool()`."""

import contextlib
import itertools
import json
import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from typing import Any

from safeexec._backends.light_futures import SlimFuture
from safeexec._backends.pool.channel import CHORE, DISMISSAL, Channel, ProgressFile, nameless_file
from safeexec._errors import SafeExecError, WorkerDiedError
from safeexec._system.locks import Lock
from safeexec._system.scratch_folder import scratch
from safeexec._system.this_process import describe_exit

# A plain `-c` program: the user's script is never imported again, so it needs no `__main__` guard.
_BOOT = (
    "import json, sys; descriptors = map(int, sys.argv[2:]); "
    "sys.path[:], sys.argv[:] = json.loads(sys.argv[1]); "
    "from safeexec._backends.pool.worker import main as safeexec_worker; safeexec_worker(*descriptors)"
)
_SECONDS_TO_EXIT = 3


class WorkerProcess:
    def __init__(self, variables: dict[str, str], initializer: tuple[bytes, ...]) -> None:
        self.is_ready = self._is_dismissed = False
        self.start_failure = ""  # the traceback of its initializer
        #: Why safeexec killed it, if it did.
        self.killed_for: SafeExecError | None = None
        self._lock = Lock()
        self._unanswered: dict[int, SlimFuture[Any]] | None = {}  # None once it has ended
        self._numbers = itertools.count(1)
        self._barred_from: float = math.inf  # the first request that was interrupted
        flags = ["-O"] * sys.flags.optimize + [f"-W{option}" for option in sys.warnoptions]
        lists = json.dumps(
            [[entry for entry in sys.path if isinstance(entry, str)], list(map(str, sys.argv))]
        )
        with contextlib.ExitStack() as undo:
            ours, theirs = map(undo.enter_context, socket.socketpair())
            self._progress = ProgressFile(nameless_file())
            undo.callback(os.close, self._progress.descriptor)
            inherited = (theirs.fileno(), self._progress.descriptor)
            # In a group of its own, it is spared the terminal's Ctrl-C and can be killed with its children.
            self.popen = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOT, lists, *map(str, inherited)],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                process_group=0,
            )
            undo.pop_all()
        theirs.close()
        scratch.guard(self.popen.pid)
        self._channel = Channel(ours)
        self._channel.check_peer_every(1)
        self._channel.post(0, bytes(multiprocessing.current_process().authkey))
        self._channel.post(0, *initializer)

    def call(self, *payloads: bytes) -> SlimFuture[Any]:
        future: SlimFuture[Any] = SlimFuture()
        with self._lock:
            if self._unanswered is not None:
                number = next(self._numbers)
                self._unanswered[number] = future
                self._channel.post(number, *payloads)
                return future
        future.cancel()
        return future

    def relay_replies(self) -> None:
        """Returns when the process has ended."""
        while True:
            try:
                number, message, _ = self._channel.receive(self._lives)
            except (EOFError, OSError):
                return
            if number == 0 and not isinstance(message, Exception):
                self.start_failure = bytes(message).decode()
                self.is_ready = not self.start_failure
            elif self._unanswered and (future := self._unanswered.pop(number, None)):
                future.fail(message) if isinstance(message, Exception) else future.succeed(message)
                del future
            del message

    def _lives(self) -> bool:
        return self.popen.poll() is None

    def interrupt(self, future: object) -> None:
        """End the process at `future`'s request. Earlier requests finish, and later ones go elsewhere."""
        with self._lock:
            number = next((n for n, each in (self._unanswered or {}).copy().items() if each is future), None)
            if number is None or self._progress.begun() > number:
                return
            self._barred_from = min(self._barred_from, number)
            self._progress.bar_from(int(self._barred_from))
            if self._progress.begun() == number:
                self.kill()

    def run_chore(self, pickled: bytes) -> None:
        """Have it call a function with arguments, between two tasks and without an answer."""
        self._channel.post(CHORE, pickled)

    def dismiss(self) -> None:
        """Have it exit once it has nothing to do."""
        if self.is_ready and self._barred_from == math.inf:
            self._is_dismissed = True
            self._channel.post(DISMISSAL)
        else:
            self.kill()

    def kill(self, number: int = signal.SIGKILL) -> None:
        if self._unanswered is not None:
            with contextlib.suppress(OSError):
                os.killpg(self.popen.pid, number)

    def reap(self) -> str:
        """Make sure that it has ended, with its children, and say how."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(None if self._is_dismissed else _SECONDS_TO_EXIT)
        if self.popen.returncode != 0:
            self.kill()
        code = self.popen.wait()
        scratch.unguard(self.popen.pid)
        self._channel.close()
        return describe_exit(self.popen.pid, code)

    def end_futures(self, cause: str) -> None:
        """Fail the request that it was running, and cancel the others so that they are sent again."""
        with self._lock:
            unanswered, self._unanswered = self._unanswered or {}, None
        begun = self._progress.begun()
        os.close(self._progress.descriptor)
        for number, future in reversed(unanswered.items()):
            if number <= begun and number < self._barred_from:
                future.fail(self.killed_for or WorkerDiedError(cause))
            else:
                future.cancel()
