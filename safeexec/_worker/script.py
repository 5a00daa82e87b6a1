"""A stand-in for the driver's script, in which `pickle` and `typing.get_type_hints` find its definitions."""

import sys
import threading
import types
from typing import Any

from safeexec._system.forks import PerProcess


class _Script(PerProcess):
    """It is `__main__` only while tasks run, since other users of this worker may need the real one."""

    def __init__(self) -> None:
        self._tasks = 0
        self._real = sys.modules["__main__"]
        super().__init__()

    def renew(self) -> None:
        self._lock = threading.Lock()

    def enter(self, definitions: dict[str, Any]) -> None:
        with self._lock:
            if not self._tasks:
                self._real, stand_in = sys.modules["__main__"], types.ModuleType("__main__")
                vars(stand_in).update(vars(self._real))
                sys.modules["__main__"] = stand_in
            self._tasks += 1
            vars(sys.modules["__main__"]).update(definitions)

    def leave(self) -> None:
        with self._lock:
            self._tasks -= 1
            if not self._tasks:
                sys.modules["__main__"] = self._real


script = _Script()
