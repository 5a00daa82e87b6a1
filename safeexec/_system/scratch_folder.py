"""A private temporary folder, shared by this process's executors, which is removed even if it is killed."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock


class _Scratch(PerProcess):
    """The folder, and the janitor process that cleans up if this one is killed. Both exist while in use."""

    def renew(self) -> None:
        self._lock = Lock()
        self._users = 0
        self._folder = ""
        self._janitor: subprocess.Popen[bytes] | None = None

    def acquire(self) -> str:
        """The folder's path. On a full disk there is nothing at it."""
        with self._lock:
            if not self._users:
                # Raises the right error if no descriptors are left, where `tempfile` would blame the folders.
                os.close(os.open(os.devnull, os.O_RDONLY))
                self._folder = os.path.join(tempfile.gettempdir(), f"safeexec-{os.urandom(6).hex()}")
                script = Path(__file__).with_name("janitor.py")
                self._janitor = subprocess.Popen(
                    [sys.executable, "-I", "-S", str(script), str(os.getpid()), self._folder],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
                with contextlib.suppress(OSError):
                    os.mkdir(self._folder, 0o700)
            self._users += 1
            return self._folder

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users or self._janitor is None:
                return
            folder, janitor, self._janitor = self._folder, self._janitor, None
        shutil.rmtree(folder, ignore_errors=True)
        janitor.kill()
        janitor.communicate()

    def guard(self, group: int) -> None:
        """Have the process group killed if this process dies."""
        self._tell(group)

    def unguard(self, group: int) -> None:
        self._tell(-group)

    def _tell(self, number: int) -> None:
        janitor = self._janitor
        with contextlib.suppress(OSError, ValueError):
            if janitor and janitor.stdin:
                janitor.stdin.write(b"%d\n" % number)


scratch = _Scratch()
