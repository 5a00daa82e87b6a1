"""On a worker: the user's code that traces have run, although no jit has captured it.

It came as an argument, as a model's `__call__` does in `step(model, x)`. JAX knows such a trace by the class
or the function alone, whatever their variables hold. So a worker notes that code while it is traced, along
with a fingerprint of what it reads, and drops the traces when a task has another.
"""

import inspect
import types
import weakref
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling.classification import ATOMS
from safeexec._state import pickled_values
from safeexec._state.traces import paths, reads
from safeexec._state.variables import places
from safeexec._system.forks import PerProcess

#: A class with the names that traces read from it, or a function with none.
Root = tuple[Any, frozenset[str]]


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
            frame: One that a trace is running.
            followed: The qualified names of the code that the task's jits are known to reach.
        """
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if names.is_library(module):
            return []
        found: list[Any] = []
        words, is_method = {code.co_name, "setup", *bytecode.facts(code).names}, False
        for argument in map(frame.f_locals.get, inspect.getargs(code).args):
            cls = argument if isinstance(argument, type) else type(argument)
            bases = [each for each in cls.__mro__ if not names.is_library(each.__module__)]
            is_method |= any(f"{each.__qualname__}.{code.co_name}" == code.co_qualname for each in bases)
            read = {
                name
                for base in bases
                for name in words & vars(base).keys()
                if f"{base.__qualname__}.{name}" not in followed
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
        return earlier != now


given = _GivenCode()


def fingerprint(root: Root) -> Hashable:
    cells = reads.Cells()
    reads.add(cells, root[0], attributes=root[1])
    values = (
        (step, _value_of(paths.read(holder, step)))
        for (address, step), holder in cells.entries.items()
        if places.name_of(step) not in cells.written.get(address, ())
    )
    whole = (each for address, each in cells.whole.items() if None not in cells.written.get(address, ()))
    return *values, *map(pickled_values.key_of, whole)


def _value_of(obj: Any) -> Hashable:
    if type(obj) in ATOMS or obj is ABSENT:
        return repr(obj)
    if type(obj) is types.FunctionType:
        return obj.__code__
    if isinstance(obj, type | types.ModuleType):
        return id(obj)
    is_read_apart = paths.is_code(obj) or paths.is_changeable(obj)
    return id(type(obj)) if is_read_apart else pickled_values.key_of(obj)
