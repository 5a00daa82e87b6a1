"""On a worker: the user's code that traces have run, although no jit has captured it.

It came as an argument, as a model's `__call__` does in `step(model, x)`. JAX knows such a trace by the class
or the function alone, whatever their variables hold. So a worker notes that code while it is traced, along
with a fingerprint of what it reads, and drops the traces when a task has another.
"""

import enum
import inspect
import os
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import aliases, blobs
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._serialize.pickling.pickler import is_jax_array
from safeexec._state import pickled_values
from safeexec._state.traces import paths, reads
from safeexec._state.traces.object_uses import is_users_function
from safeexec._state.variables.usage import ENVIRONMENT
from safeexec._system.forks import PerProcess
from safeexec._system.tables import IdentityTable

#: A class with the names that traces read from it, or a function with none.
Root = tuple[Any, frozenset[str]]


# A trace may call these with no name in its code, and with no operation of JAX's in them to show it.
_OPERATORS = frozenset(
    f"__{name}__" for name in ("getitem", "getattr", "iter", "len", "bool", "contains", "float")
)
_DEEPEST = 6  # of the wrappers and closures that are looked into


class _GivenCode(PerProcess):
    def renew(self) -> None:
        self.changes = 0  # counts what has been noted
        self._names: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()
        self._bodies: weakref.WeakSet[types.CodeType] = weakref.WeakSet()
        self._fingerprints: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()

    def among(self, definitions: Iterable[Any]) -> list[Root]:
        """Those of these classes and functions that traces have run."""
        found: dict[int, Root] = {}
        for each in definitions:
            if isinstance(each, type) and (read := self._names.get(each)):
                found[id(each)] = each, read
            elif type(each) is types.FunctionType and each.__code__ in self._bodies:
                found[id(each)] = each, frozenset()
        return list(found.values())

    def note(self, frame: types.FrameType, followed: Collection[str]) -> list[Any]:
        """Gives the classes and the code that are new.

        Args:
            frame: One of the user's that a trace is running.
            followed: The qualified names of the code that the task's jits are known to reach.
        """
        code, found = frame.f_code, list[Any]()
        words, is_method = {code.co_name, "setup", *bytecode.facts(code).names}, False
        for argument in map(frame.f_locals.get, inspect.getargs(code).args):
            cls = argument if isinstance(argument, type) else type(argument)
            bases = [each for each in cls.__mro__ if not names.is_library(each.__module__)]
            is_method |= any(f"{each.__qualname__}.{code.co_name}" == code.co_qualname for each in bases)
            read = {
                name
                for base in bases
                for name in vars(base)
                if (name in words or name in _OPERATORS) and f"{base.__qualname__}.{name}" not in followed
            }
            if not read <= (known := self._names.get(cls, frozenset())):
                self._names[cls] = known | read
                found.append(cls)
        if not (is_method or code.co_qualname in followed or code in self._bodies):
            self._bodies.add(code)
            found.append(code)
        self.changes += len(found)
        return found

    def update(self, root: Root, now: Hashable) -> bool:
        """Record what traces are made from from now on. True if there may be some that differ."""
        earlier, self._fingerprints[root[0]] = self._fingerprints.get(root[0]), now
        return earlier != now and (earlier is not None or isinstance(root[0], type))


given = _GivenCode()


# A large array that stays here is replaced if the driver changes it, and watched while a task may.
_digests: IdentityTable[Hashable] = IdentityTable(4096)


def fingerprint(root: Root, sent: Mapping[int, tuple[Any, bytes]] | None) -> Hashable:
    """Equal for as long as what `root` reads is.

    Args:
        sent: As `Load.arrays`. None once the call has begun, since it may have written to any array.
    """
    cells = reads.Cells()

    def contents(obj: Any) -> Hashable:
        if sent and id(obj) in sent:
            return obj.shape, obj.dtype, None, sent[id(obj)][1]
        if not (is_jax_array(obj) or (aliases.is_array(obj) and blobs.is_large(obj))):
            return pickled_values.key_of(obj)
        if sent is None:
            return _digest(obj)
        if (known := _digests.get(obj)) is None:
            _digests.put(obj, known := _digest(obj))
        return known

    def value_of(obj: Any, depth: int = _DEEPEST) -> Hashable:
        if type(obj) in ATOMS or obj is ABSENT or isinstance(obj, enum.Enum):
            return repr(obj)
        if paths.is_shared(obj) and not is_users_function(obj):
            return id(obj)
        if paths.is_fixed(obj):
            return contents(obj)
        if not depth or not (paths.is_code(obj) or isinstance(obj, tuple)):
            return id(type(obj))  # What is read of it is among the cells.
        steps = (each for each in paths.steps(obj, ()) if each[0] != "global")
        return getattr(obj, "__code__", None), *(value_of(paths.read(obj, each), depth - 1) for each in steps)

    def items(obj: Any) -> Hashable:
        if aliases.is_array(obj):
            return contents(obj)
        held = [*obj.keys(), *obj.values()] if isinstance(obj, dict) else list(obj)
        return (
            pickled_values.key_of(held) if ATOMS.issuperset(map(type, held)) else tuple(map(value_of, held))
        )

    try:
        reads.add(cells, root[0], attributes=root[1])
        values = ((step, value_of(paths.read(holder, step))) for holder, step in cells.unwritten_entries())
        whole = (each for each in cells.whole.values() if not cells.is_written_whole(each))
        environment = () if cells.names.isdisjoint(ENVIRONMENT) else os.environ.items()
        return *values, *map(items, whole), *environment
    except Exception:  # An object has raised while it was looked at, so it may have changed.
        return object()


def _digest(array: Any) -> Hashable:
    if type(array).__name__ == "PRNGKeyArray" or array.dtype.hasobject:
        return pickled_values.key_of(array)
    data = blobs.array_bytes(sys.modules["numpy"].asarray(array))
    return array.shape, array.dtype, getattr(array, "weak_type", None), blobs.data_key(data)
