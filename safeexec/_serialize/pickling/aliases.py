"""Objects that must arrive as a way to another one, and not as a copy, such as a view of an array.

What has memory here is a NumPy array of any class, or a buffer that one may lie in, such as a `bytearray`.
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

_ALIGNMENT = 16
# Beyond this many arrays, or this much work for a pair, they are kept together in case they overlap.
_MOST_COMPARED, _MOST_WORK = 16, 1000
_BUFFERS = bytearray, stdlib_array.array
_OWNERS = *_BUFFERS, mmap.mmap
_CTYPES = ("ctypes", "Array"), ("ctypes", "Structure"), ("ctypes", "Union")
_BLANK = [("blank", "u1")]  # This dtype marks the memory that `blank` has made.


class Alias:
    """Has `obj` arrive as `find(*args)`."""

    def __init__(self, obj: object, find: Callable[..., Any], *args: Any) -> None:
        self.obj, self.find, self.args = obj, find, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, self.args


class Span(NamedTuple):
    """A range of addresses, and the buffer that it is, if that must arrive as one."""

    start: int
    stop: int
    buffer: Any = None

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.start, other.start), max(self.stop, other.stop), self.buffer or other.buffer)

    def blank(self) -> tuple[int, Any]:
        """The arguments for a `blank` like it."""
        return self.stop - self.start, self.buffer and self.buffer[:1]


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
        return min(found, key=lambda each: (is_array(each), id(each) not in preferred), default=None)

    def is_shared(self) -> bool:
        """False if nothing can write, or if they only take turns, as the columns of a matrix do."""
        arrays = list(map(plain, self.members))
        return (
            any(each.flags.writeable for each in arrays) if arrays[_MOST_COMPARED:] else any_overlap(arrays)
        )


def is_array(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("numpy"), "ndarray", ()))


def with_memory(objects: Iterable[Any]) -> list[Any]:
    if not (arrays := live.loaded_types(("numpy", "ndarray"))):
        return []
    kinds = *arrays, *_BUFFERS, *live.loaded_types(*_CTYPES)
    return [each for each in objects if issubclass(type(each), kinds)]


def plain(obj: Any) -> Any:
    """The memory of `obj`, as exactly an `ndarray`."""
    numpy = sys.modules["numpy"]
    return numpy.asarray(obj) if isinstance(obj, numpy.ndarray) else numpy.frombuffer(obj, "uint8")


def address(obj: Any) -> int:
    return plain(obj).__array_interface__["data"][0]  # type: ignore[no-any-return]


def is_whole(obj: Any, nbytes: int) -> bool:
    """Whether `obj` is that much memory with no gaps, in which writable views can be made."""
    return any(
        each.flags.writeable and each.flags.forc and each.nbytes == nbytes
        for each in map(plain, with_memory([obj]))
    )


def _root(array: Any) -> Any:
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


def _groups(objects: Collection[Any]) -> Collection[list[Any]]:
    """Those in different groups cannot overlap. This is far quicker than comparing their addresses."""
    ndarray, found = sys.modules["numpy"].ndarray, collections.defaultdict(list)
    for each in objects:
        owner = owner_of(each)
        owns = owner.flags.owndata if isinstance(owner, ndarray) else isinstance(owner, _OWNERS)
        if not owns and plain(each).flags.writeable:  # As behind a pointer, the memory may be anyone's.
            return [list(objects)]
        found[id(owner)].append(each)
    return found.values()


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
    usable = (each for each in group if (array := plain(each)).nbytes and not array.dtype.hasobject)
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


def of_views(
    copied: Collection[Any], memo: Callable[[], Collection[int]], given: Collection[Any] = ()
) -> list[Alias]:
    """For those of a stream's objects that share memory with another, unless none of them is writable.

    Args:
        copied: Its arrays.
        memo: Gives the ids of all its objects, since pickle asks no reducer about a `bytearray`.
        given: What the receiver has already, with room around it for whatever overlaps it.
    """
    if not given and all(each.base is None for each in copied):
        return []
    members, theirs = {id(each): each for each in (*given, *copied)}, set(map(id, given))
    if buffers := [each for each in map(owner_of, members.values()) if not is_array(each)]:
        held = memo()
        members |= {id(each): each for each in with_memory(buffers) if id(each) in held}
    return [each for run in runs(members.values()) if run.is_shared() for each in _joined(run, theirs)]


def _joined(run: Run, given: set[int]) -> list[Alias]:
    whole, span = run.whole(given), aligned(run)
    anchor = next((each for each in run.members if id(each) in given), None)
    arrays = [each for each in run.members if id(each) not in given and is_array(each)]
    if whole is not None and (anchor is None or id(whole) in given):
        return _views([each for each in arrays if each is not whole], whole, run.span)
    if anchor is not None:
        around = room, anchor, layout_of(anchor, span.start), *span.blank()
        if span.buffer:
            return [Alias(span.buffer, *around, bytes(span.buffer)), *_views(arrays, span.buffer, span)]
        return _views(arrays, Alias(None, *around), span, is_blank=True)
    root, size = plain(_root(run.members[0])), span.stop - span.start
    start = span.start - address(root)
    is_inside = is_whole(root, root.nbytes) and 0 <= start <= root.nbytes - size
    if is_inside and size <= sum(each.nbytes for each in arrays):
        return _views(arrays, _bytes_of(root)[start:][:size], span)
    # A row and a column must not cost the whole matrix.
    return _views(arrays, Alias(None, blank, size), span, is_blank=True)


def _views(arrays: list[Any], memory: Any, span: Span, *, is_blank: bool = False) -> list[Alias]:
    return [
        Alias(
            each,
            view,
            memory,
            layout_of(each, span.start),
            type(each),
            plain(each)[...] if is_blank else None,
        )
        for each in arrays
    ]


def aligned(run: Run) -> Span:
    """Its span, from where new memory keeps the members as well aligned as they are."""
    start, stop, buffer = run.span
    first = address(_root(run.members[0]))
    return Span(start if buffer else start - (start - first) % _ALIGNMENT, stop, buffer)


def layout_of(obj: Any, start: int | None = None) -> Layout:
    array = plain(obj)
    offset = 0 if start is None else address(array) - start
    return offset, array.shape, array.strides, array.dtype, array.flags.writeable


def _bytes_of(obj: Any) -> Any:
    return plain(obj).ravel("K").view("uint8")


# On the receiver


def blank(nbytes: int, item: Any = None) -> Any:
    """New memory. Given a buffer of one item, it is a buffer like that."""
    import numpy

    if item is None:
        return numpy.zeros(nbytes, _BLANK)
    return numpy.frombuffer(item * (nbytes // memoryview(item).nbytes), _BLANK)


def memory_around(array: Any, layout: Layout, nbytes: int, item: Any, *, only_blank: bool) -> Any:
    """The memory in which `array` lies at `layout`, or None if it has not that much room."""
    root = _root(array)
    if (
        not (is_array(root) and root.flags.forc and root.flags.writeable)
        or layout_of(array)[1:] != layout[1:]
    ):
        return None
    start = layout_of(array, address(root))[0] - layout[0]
    is_fit = (root.dtype == _BLANK or not only_blank) and (item is None or type(owner_of(root)) is type(item))
    return _bytes_of(root)[start:][:nbytes] if is_fit and 0 <= start <= root.nbytes - nbytes else None


def room(array: Any, layout: Layout, nbytes: int, item: Any, contents: bytes | None = None) -> Any:
    """For a task's views of what lies around a module's array. It is new if the worker has its own array."""
    memory = memory_around(array, layout, nbytes, item, only_blank=True)
    memory = blank(nbytes, item) if memory is None else memory
    if contents is None:
        return memory
    _bytes_of(memory)[:] = plain(contents)
    return owner_of(memory)


def view(memory: Any, layout: Layout, cls: Any = None, contents: Any = None) -> Any:
    import numpy

    (offset, shape, strides, dtype, is_writable), buffer = layout, _bytes_of(memory)
    array = numpy.ndarray.__new__(cls or numpy.ndarray, shape, dtype, buffer, offset, strides)
    if contents is not None:
        plain(array)[...] = plain(contents)
    array.flags.writeable = is_writable and buffer.flags.writeable
    return array


def recast(array: Any, cls: type) -> Any:
    """It starts the instance as pickle does, unless the array has gaps, as one in a mapped file may."""
    return view(array, layout_of(array), cls) if array.flags.forc else array.view(cls)
