"""The one place that decides, from an object's type, how it travels.

The pickler, the digests, fingerprints and `explain` all ask here, so they cannot disagree.
"""

import copyreg
import enum
import sys
import types
import weakref
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.pickling.prepickled import Prepickled
from safeexec._serialize.reducers import annotations, classes, connections, jits, live, objects

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, type(...)})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset})


class Kind(enum.Enum):
    ATOM = enum.auto()
    CONTAINER = enum.auto()
    ARRAY = enum.auto()  # exactly `numpy.ndarray`
    HANDLE = enum.auto()
    WRAPPER = enum.auto()  # a jit, or anything else that is sent once and stays loaded
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    MODULE = enum.auto()  # one that can be imported
    OBJECT = enum.auto()  # taken apart by one of `reducers`, or else by pickle's own protocol


_OBJECT = Kind.OBJECT, None
_are_connected: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


def classify(obj: Any) -> tuple[Kind, names.Name | None]:
    """The kind of `obj`, and its name if it is a definition that travels by reference."""
    cls = type(obj)
    if cls in ATOMS:
        return Kind.ATOM, None
    if cls in CONTAINERS:
        return Kind.CONTAINER, None
    if cls in objects.registered:
        return _OBJECT
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return Kind.ARRAY, None
    if issubclass(cls, type):
        name = names.library_name_of(obj)
        if name is None and cls in copyreg.dispatch_table:  # as for jaxtyping's `Float[Array, "n"]`
            return _OBJECT
        built_in = name is None and not classes.is_written_in_python(obj)
        return Kind.CLASS, (obj.__module__, obj.__qualname__) if built_in else name
    if jits.kind_of(obj):
        return Kind.WRAPPER, names.library_name_of(obj)
    if cls is types.FunctionType:
        return _OBJECT if annotations.is_annotate(obj) else (Kind.FUNCTION, names.library_name_of(obj))
    if cls is types.ModuleType and names.is_importable(obj.__name__):
        return Kind.MODULE, (obj.__name__, "")
    return (Kind.HANDLE, None) if issubclass(cls, Prepickled) else _OBJECT


def is_connected(cls: type) -> bool:
    """Whether a copy of an instance may have to stay connected to the original, or be compared with it."""
    if (known := _are_connected.get(cls)) is None:
        others = live.loaded_types(*live.VIEWS, ("flax.nnx", "Variable"))
        known = _are_connected[cls] = issubclass(cls, (*connections.types(), *live.types(), *others))
    return known
