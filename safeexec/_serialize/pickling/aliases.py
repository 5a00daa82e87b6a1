"""Objects that must arrive as a way to another one, and not as a copy, such as a view of an array."""

import collections
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from safeexec._serialize.pickling import blobs

#: Where a view lies in an array: its offset in bytes, shape, strides and dtype, and whether it is writable.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], Any, bool]

_ALIGNMENT = 16
# Beyond this many arrays, or this much work for a pair, they are kept together in case they overlap.
_MOST_COMPARED, _MOST_WORK = 16, 1000


class Alias:
    """Has `obj` arrive as `find(*args)`."""

    def __init__(self, obj: object, find: Callable[..., Any], *args: Any) -> None:
        self.obj, self.find, self.args = obj, find, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, self.args


def arrays_of(aliases: Iterable[Alias]) -> list[Any]:
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return [each.obj for each in aliases if type(each.obj) is ndarray]


class _Blank:
    """Arrives as memory of this size, for views to be laid in."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (self.nbytes,)


def owner_of(array: Any) -> Any:
    """The array whose memory this one uses, which may be itself."""
    found, ndarray = array, sys.modules["numpy"].ndarray
    while (array := getattr(array, "base", None)) is not None:  # `as_strided` puts an object in between.
        found = array if isinstance(array, ndarray) else found
    return found


def overlap(one: Any, other: Any) -> bool:
    return bool(sys.modules["numpy"].may_share_memory(one, other, _MOST_WORK))


def of_views(arrays: Collection[Any]) -> list[Alias]:
    """For those of these NumPy arrays that share memory with another, unless none of them is writable.

    The first argument of each is what it is a view of: one of the arrays, or else memory that they lie in.
    """
    by_owner = collections.defaultdict(list)
    for array in [each for each in arrays if each.base is not None and each.size]:
        if (owner := owner_of(array)) is not array:
            by_owner[id(owner)].append(array)
    ids, found = set(map(id, arrays if by_owner else ())), list[Alias]()
    for address, group in by_owner.items():
        owner = owner_of(group[0])
        group = [owner] * (address in ids) + group
        if group[1:] and not owner.dtype.hasobject:
            found += (each for run in _runs(group) for each in _joined(owner, *run))
    return found


def _runs(group: list[Any]) -> Iterator[tuple[list[Any], int, int]]:
    """Several arrays whose ranges of addresses are linked by overlaps, with the range of them all."""
    from numpy.lib.array_utils import byte_bounds

    run: list[Any] = []
    start = stop = 0
    for (low, high), array in sorted(zip(map(byte_bounds, group), group, strict=True), key=lambda x: x[0][0]):
        if low >= stop:
            yield from [(run, start, stop)] if run[1:] else ()
            run, start = [], low
        run.append(array)
        stop = max(stop, high)
    yield from [(run, start, stop)] if run[1:] else ()


def _joined(owner: Any, run: list[Any], start: int, stop: int) -> list[Alias]:
    numpy, writable = sys.modules["numpy"], [each for each in run if each.flags.writeable]
    whole = next((each for each in writable if each.flags.forc and each.nbytes == stop - start), None)
    if whole is not None:
        return [Alias(each, view, whole, _layout(each, start)) for each in run if each is not whole]
    pairs = ((one, other) for one in writable for other in run if one is not other)
    if not any(len(run) > _MOST_COMPARED or overlap(*each) for each in pairs):
        return []  # as with the columns of a matrix
    first = blobs.address(owner)[0]
    start -= (start - first) % _ALIGNMENT
    if owner.flags.forc and owner.flags.writeable and stop - start <= sum(each.nbytes for each in run):
        whole = numpy.asarray(owner).ravel("K").view("uint8")[start - first : stop - first]
        return [Alias(each, view, whole, _layout(each, start)) for each in run]
    whole = _Blank(stop - start)  # A row and a column must not cost the whole matrix.
    return [Alias(each, view, whole, _layout(each, start), each.view()) for each in run]


def _layout(array: Any, start: int) -> Layout:
    address, *rest = blobs.address(array)
    return address - start, *rest, array.flags.writeable


def blank(nbytes: int) -> Any:
    import numpy

    return numpy.zeros(nbytes, "uint8")


def view(whole: Any, layout: Layout, contents: Any = None) -> Any:
    offset, shape, strides, dtype, is_writable = layout
    array = type(whole)(shape, dtype, whole.ravel("K").view("uint8"), offset, strides)
    if contents is not None:
        array[...] = contents
    array.flags.writeable = is_writable and whole.flags.writeable
    return array
