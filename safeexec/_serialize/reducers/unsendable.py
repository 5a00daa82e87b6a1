"""Stand-ins for what a class needs in some of its methods and cannot send, such as a lock or a file.

A class travels with all its methods, though a task may call only one of them.
"""

import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

from safeexec._errors import SendError
from safeexec._system import this_process
from safeexec._system.tables import LRU

#: How to make each kind of lock, by the name of its class.
LOCKS = {type(make()).__qualname__: make for make in (threading.Lock, threading.RLock)}

_own_locks: LRU[bytes, Any] = LRU(4096)


def is_method(function: types.FunctionType) -> bool:
    owner = function.__code__.co_qualname.rpartition(".")[0]
    return bool(owner) and not owner.endswith(">")


def replaced(values: dict[str, Any], can_send: Callable[[object], bool], user: str) -> dict[str, Any]:
    return {name: obj if can_send(obj) else _StandIn(obj, name, user) for name, obj in values.items()}


class _StandIn:
    def __init__(self, obj: object, name: str, user: str) -> None:
        self._kind, self._key = type(obj).__qualname__, b"%b%x" % (this_process.token(), id(obj))
        self._message = (
            f"Cannot send {name}, a {self._kind} that {user} uses. Create it inside the task, or say how to "
            "rebuild it with safeexec.register_reducer()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return (own_lock, (self._kind, self._key)) if self._kind in LOCKS else (Unsent, (self._message,))


def own_lock(kind: str, key: bytes) -> Any:
    """As in a module, each process has a lock of its own."""
    lock = _own_locks.get(key) or LOCKS[kind]()
    _own_locks.put(key, lock)
    return lock


class Unsent:
    """Fails at any use, and says what is missing."""

    __slots__ = ("_message",)

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise SendError(self._message)

    __call__ = __enter__ = __exit__ = __iter__ = __next__ = __len__ = __bool__ = _refuse
    __getitem__ = __setitem__ = __contains__ = __str__ = __format__ = _refuse
