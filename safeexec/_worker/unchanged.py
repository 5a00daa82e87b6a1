"""A check that a call has changed nothing in a small function, which is far quicker than loading it again."""

import builtins
import functools
import gc
import operator
import types
from typing import Any, Self

from safeexec._serialize.inspecting import digests
from safeexec._serialize.pickling import blobs, kinds
from safeexec._serialize.pickling.kinds import Kind
from safeexec._serialize.reducers import classes, functions

_MOST_OBJECTS = 400
# All the state of these is in their references to other objects.
_REFERENCES_ONLY = frozenset(
    {object, *kinds.CONTAINERS, functools.partial, staticmethod, classmethod, property}
    | {types.CellType, types.MethodType, types.SimpleNamespace}
)
_SCALARS = kinds.ATOMS - {bytearray}
_FIXED = (types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType)


class ReferenceSnapshot:
    """What each object in the reach of a root refers to, as the garbage collector sees it."""

    def __init__(self, holders: list[Any], arrays: list[Any]) -> None:
        self._holders, self._arrays = holders, arrays
        self._dicts = [holder for holder in holders if isinstance(holder, dict)]
        self._references, self._contents = self._read()

    @classmethod
    def of(cls, root: object) -> Self | None:
        """None if the reach is large, or holds anything with state that only it can see."""
        pending: list[Any] = [root]
        seen = {id(vars(builtins))}
        holders, arrays = [], []
        for obj in pending:
            if id(obj) in seen:
                continue
            seen.add(id(obj))
            kind, name = kinds.classify(obj)
            if name or kind is Kind.WRAPPER or type(obj) in _FIXED or digests.is_immutable(obj):
                continue
            if kind is Kind.ARRAY and not obj.dtype.hasobject:
                if obj.flags.writeable and blobs.is_large(obj):
                    return None
                arrays.append(obj)
            elif kind in (Kind.FUNCTION, Kind.CLASS) or _has_only_references(type(obj)):
                parts = gc.get_referents(obj)
                if len(pending) + len(parts) > _MOST_OBJECTS:
                    return None
                if kind is Kind.FUNCTION and functions.library_of(obj):
                    seen.add(id(obj.__globals__))
                holders.append(obj)
                pending += (part for part in parts if type(part) not in _SCALARS)
            else:
                return None
        return cls(holders, arrays)

    def _read(self) -> tuple[list[Any], list[Any]]:
        keys = [list(each) for each in self._dicts]  # The collector skips those that are strings.
        arrays = [(each.shape, each.dtype, each.flags.writeable and each.tobytes()) for each in self._arrays]
        sizes = [len(each) for each in self._holders if type(each) is list]
        return gc.get_referents(*self._holders), [keys, arrays, sizes]

    def still_holds(self) -> bool:
        references, contents = self._read()
        same = len(references) == len(self._references) and all(
            map(operator.is_, references, self._references)
        )
        return same and contents == self._contents


def _has_only_references(cls: type) -> bool:
    return all(base in _REFERENCES_ONLY or _is_python_class(base) for base in cls.__mro__)


def _is_python_class(cls: type) -> bool:
    """Not an extension type, though those of pybind11 and the like have the same flags."""
    return (
        classes.is_written_in_python(cls) and type(vars(cls).get("__new__")) is not types.BuiltinFunctionType
    )
