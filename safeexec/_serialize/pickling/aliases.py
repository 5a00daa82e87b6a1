"""Objects that must arrive as a way to another one, and finding those that share memory.

What has memory here is a NumPy array of any class, a record of one, or a buffer that one may lie in, such as
a `bytearray`. `views` has them share it again where they arrive.
"""

import array as stdlib_array
import collections
import itertools
import mmap
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.reducers import live

#: Where a view lies in memory: its offset in bytes, shape, strides and dtype, and whether it is writable.
Layout = tuple[int, tuple[int, ...], tuple[int, ...], Any, bool]

# Beyond this many arrays, or this much work for a pair, they are kept together in case they overlap.
_MOST_COMPARED, _MOST_WORK = 16, 1000
_BUFFERS = bytearray, stdlib_array.array
_OWNERS = *_BUFFERS, mmap.mmap
_CTYPES = ("ctypes", "Array"), ("ctypes", "Structure"), ("ctypes", "Union")


class Alias:
    """Has `obj` arrive as `find(*args)`. `then` is loaded right after a view, and so may refer to it."""

    def __init__(
        self, obj: object, find: Callable[..., Any], *args: Any, then: "Alias | None" = None
    ) -> None:
        self.obj, self.find, self.args, self.then = obj, find, args, then

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, self.args


class Span(NamedTuple):
    """A range of addresses, and the buffer that it is, if that must arrive as one."""

    start: int
    stop: int
    buffer: Any = None

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.stop, other.stop), self.buffer or other.buffer)


class Run(NamedTuple):
    """Objects whose ranges of addresses are linked by overlaps."""

    members: list[Any]
    span: Span

    def whole(self, preferred: Collection[int] = ()) -> Any:
        """A member that the others can be views of, or None."""
        start, stop, buffer = self.span
        found = (
            each for each in self.members if (each is buffer or not buffer) and is_whole(each, stop - start)
        )
        return min(found, key=lambda each: (can_be_view(each), id(each) not in preferred), default=None)

    def is_shared(self) -> bool:
        """False if nothing can write, or if they only take turns, as the columns of a matrix do."""
        arrays = list(map(plain, self.members))
        return (
            any(each.flags.writeable for each in arrays) if arrays[_MOST_COMPARED:] else any_overlap(arrays)
        )


def is_array(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ()))


def can_be_view(obj: Any) -> bool:
    """An array, or a record that lies in one."""
    is_record = issubclass(type(obj), getattr(sys.modules.get("numpy"), "void", ()))
    return obj.base is not None if is_record else is_array(obj)


def with_memory(objects: Iterable[Any]) -> list[Any]:
    if not (arrays := live.loaded_types(*live.VIEWS)):
        return []
    kinds = *arrays, *_BUFFERS, *live.loaded_types(*_CTYPES)
    found = (each for each in objects if issubclass(type(each), kinds))
    return [each for each in found if not issubclass(type(each), arrays[0]) or can_be_view(each)]


def plain(obj: Any) -> Any:
    """The memory of `obj`, as exactly an `ndarray`."""
    numpy = sys.modules["numpy"]
    return (
        numpy.asarray(obj) if isinstance(obj, (numpy.ndarray, numpy.void)) else numpy.frombuffer(obj, "uint8")
    )


def address(obj: Any) -> int:
    return plain(obj).__array_interface__["data"][0]  # type: ignore[no-any-return]


def is_whole(obj: Any, nbytes: int) -> bool:
    """Whether `obj` is that much memory with no gaps, in which writable views can be made."""
    return any(
        each.flags.writeable and each.flags.forc and each.nbytes == nbytes
        for each in map(plain, with_memory([obj]))
    )


def root_of(array: Any) -> Any:
    """The last array among those that this one is a view of, which may be itself."""
    found, ndarray = array, sys.modules["numpy"].ndarray
    while (array := getattr(array, "base", None)) is not None:  # `as_strided` puts an object in between.
        found = array if isinstance(array, ndarray) else found
    return found


def owner_of(obj: Any) -> Any:
    """The array or buffer whose memory this one uses, which may be itself."""
    while (base := obj.obj if type(obj) is memoryview else getattr(obj, "base", None)) is not None:
        obj = base
    return obj


def overlap(one: Any, other: Any) -> bool:
    """Whether a write to either of these plain arrays may show in the other."""
    may_share = sys.modules["numpy"].may_share_memory(one, other, _MOST_WORK)
    return bool(may_share and (one.flags.writeable or other.flags.writeable))


def any_overlap(arrays: Collection[Any]) -> bool:
    """Among these plain arrays."""
    if len(arrays) > _MOST_COMPARED:
        return any(map(Run.is_shared, runs(arrays)))
    near = itertools.starmap(sys.modules["numpy"].may_share_memory, itertools.combinations(arrays, 2))
    return any(near) and any(itertools.starmap(overlap, itertools.combinations(arrays, 2)))


def _owner_id(obj: Any) -> int | None:
    """None if the memory may be anyone's, as behind a pointer."""
    owner = owner_of(obj)
    owns = owner.flags.owndata if is_array(owner) else isinstance(owner, _OWNERS)
    return id(owner) if owns or not plain(obj).flags.writeable else None


def _groups(objects: Collection[Any]) -> Collection[list[Any]]:
    """Those in different groups cannot overlap. This is far quicker than comparing their addresses."""
    found = collections.defaultdict(list)
    for each in objects:
        found[_owner_id(each)].append(each)
    return [list(objects)] if None in found else found.values()


def runs(objects: Collection[Any], rooms: Mapping[int, Span] = {}) -> Iterator[Run]:
    """Those with several members, or with one that has a wider span, by its id, in `rooms`."""
    for group in _groups(objects) if objects else ():
        for run in _linked(group, rooms) if group[1:] or id(group[0]) in rooms else ():
            if run.members[1:] or id(run.members[0]) in rooms:
                yield run


def span_of(obj: Any) -> Span:
    from numpy.lib.array_utils import byte_bounds

    return Span(*byte_bounds(plain(obj)), obj if type(obj) in _BUFFERS else None)


def _linked(group: list[Any], rooms: Mapping[int, Span]) -> list[Run]:
    # NumPy cannot lay an array of `StringDType` in given memory.
    usable = (each for each in group if (array := plain(each)).nbytes and array.dtype.kind != "T")
    spans = [(rooms.get(id(each)) or span_of(each), each) for each in usable]
    found: list[Run] = []
    for span, each in sorted(spans, key=lambda pair: pair[0].start):
        if found and span.start < (last := found[-1]).span.stop:
            found[-1] = Run(last.members, last.span.joined(span))
            last.members.append(each)
        else:
            found.append(Run([each], span))
    return found


def overlapped(these: Collection[Any], by: Collection[Any]) -> Iterator[Any]:
    """Those of `these` that share memory with any of `by`, so that a write to one shows in the other."""
    mine, theirs = set(map(id, these)), set(map(id, by))
    for group in _groups([*these, *by]) if these and by else ():
        if group[1:] and not (mine.isdisjoint(map(id, group)) or theirs.isdisjoint(map(id, group))):
            is_large = min(len(mine), len(theirs), len(group)) > _MOST_COMPARED
            for near in (run.members for run in _linked(group, {})) if is_large else [group]:
                others = [plain(each) for each in near if id(each) in theirs]
                for each in (each for each in near if id(each) in mine):
                    if any(map(overlap, itertools.repeat(plain(each)), others)):
                        yield each


class Index:
    """Objects with memory, among which those that others overlap are found without a look at the rest."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._by_owner: dict[int | None, list[Any]] = collections.defaultdict(list)
        for each in objects:
            self._by_owner[_owner_id(each)].append(each)

    def near(self, objects: Iterable[Any]) -> list[Any]:
        """Those that any of these may overlap."""
        owners = set(map(_owner_id, objects)) if self._by_owner else ()
        keys = self._by_owner if None in owners else owners and (None, *owners)
        return [each for key in keys for each in self._by_owner.get(key, ())]


def layout_of(obj: Any, start: int | None = None) -> Layout:
    array = plain(obj)
    offset = 0 if start is None else address(array) - start
    return offset, array.shape, array.strides, array.dtype, array.flags.writeable
