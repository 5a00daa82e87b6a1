"""Instances of subclasses of `ndarray`, as a plain array and attributes. NumPy's own pickle drops those."""

import copyreg
import operator
import types
from typing import Any

from safeexec._serialize.reducers import live

_pickling_hooks = operator.attrgetter("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
# What an `np.memmap`, or a masked array over one, knows of its file. A copy has none.
_OF_A_FILE = frozenset({"_mmap", "filename", "offset", "mode", "_optinfo", "_basedict"})


def pickles_by_default(array: Any) -> bool:
    bases = live.loaded_types(*live.VIEWS, ("numpy.ma", "MaskedArray"))
    is_default = _pickling_hooks(type(array)) in map(_pickling_hooks, bases)
    return is_default and type(array) not in copyreg.dispatch_table


def attributes(array: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(array)
    own, slots = state if isinstance(state, tuple) else (state, None)
    found = (own or {}) | (slots or {})
    return {name: each for name, each in found.items() if name not in _OF_A_FILE or "_mmap" not in found}


def set_attributes(array: Any, values: dict[str, Any]) -> None:
    for name, each in values.items():
        if type(getattr(type(array), name, None)) is types.MemberDescriptorType:
            object.__setattr__(array, name, each)
        else:
            vars(array)[name] = each
