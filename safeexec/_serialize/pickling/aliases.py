"""Objects that must arrive as a way to another one, and not as a copy, such as a view of an array."""

import collections
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from safeexec._serialize.pickling import blobs

#: Where a view lies in an array: its offset in bytes, shape, strides and dtype, and whether it is writable.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], Any, bool]


class Alias:
    """Has `obj` arrive as `find(*args)`."""

    def __init__(self, obj: object, find: Callable[..., Any], *args: Any) -> None:
        self.obj, self.find, self.args = obj, find, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, self.args


def arrays_of(aliases: Iterable[Alias]) -> list[Any]:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return [each.obj for each in aliases if type(each.obj) is ndarray]


def of_views(arrays: Collection[Any]) -> list[Alias]:
    """For those of these NumPy arrays that are views of a writable one which is among them as a whole."""
    by_owner = collections.defaultdict(list)
    for array in [each for each in arrays if type(each.base) is type(each)]:
        by_owner[id(array.base)].append(array)
    ids, found = set(map(id, arrays if by_owner else ())), list[Alias]()
    for owner, group in by_owner.items():
        size, group = group[0].base.nbytes, [group[0].base] * (owner in ids) + group
        wholes = (each for each in group if each.nbytes == size and each.flags.forc and each.flags.writeable)
        whole = next(wholes, None)
        if whole is not None and size and not whole.dtype.hasobject:
            views = (each for each in group if each is not whole and each.size)
            found += (Alias(each, view, whole, _layout(each, whole)) for each in views)
    return found


def _layout(array: Any, whole: Any) -> Layout:
    address, *rest = blobs.address(array)
    return address - blobs.address(whole)[0], *rest, array.flags.writeable


def view(whole: Any, layout: Layout) -> Any:
    offset, shape, strides, dtype, is_writable = layout
    array = type(whole)(shape, dtype, whole.ravel("K").view("uint8"), offset, strides)
    array.flags.writeable = is_writable and whole.flags.writeable
    return array
