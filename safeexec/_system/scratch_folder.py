"""A private temporary folder, shared by this process's executors, that does not outlive them or it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path


class Scratch:
    def __init__(self) -> None:
        self.users = 0
        self.folder = os.path.join(tempfile.gettempdir(), f"safeexec-{os.urandom(6).hex()}")
        script = Path(__file__).with_name("janitor.py")
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", str(script), str(os.getpid()), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        with contextlib.suppress(OSError):
            os.mkdir(self.folder, 0o700)

    def guard(self, group: int) -> None:
        """Have the process group killed if this process dies."""
        self._tell(group)

    def unguard(self, group: int) -> None:
        self._tell(-group)

    def _tell(self, number: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._janitor.stdin:
                self._janitor.stdin.write(b"%d\n" % number)

    def release(self) -> None:
        global _shared
        with _lock:
            self.users -= 1
            if self.users:
                return
            _shared = None
        shutil.rmtree(self.folder, ignore_errors=True)
        self._janitor.kill()
        self._janitor.communicate()


_lock = threading.RLock()
_shared: Scratch | None = None


def acquire() -> Scratch:
    global _shared
    with _lock:
        _shared = _shared or Scratch()
        _shared.users += 1
        return _shared


def _renew() -> None:
    global _lock, _shared
    _lock, _shared = threading.RLock(), None


os.register_at_fork(after_in_child=_renew)
