"""Making arrays that share memory on the sender do so on the receiver. `aliases` finds which these are."""

import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from safeexec._errors import LoadError
from safeexec._serialize.pickling import aliases
from safeexec._serialize.pickling.aliases import Alias, Layout, Run, Span, address, layout_of, plain, root_of
from safeexec._serialize.reducers import array_classes

_ALIGNMENT = 16

#: By id, the memory that `blank` has made. Nothing lies in it but what was laid there.
_blanks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Memory(NamedTuple):
    """The arguments of `blank`."""

    nbytes: int
    buffer: Any = None  # one item of the buffer that it is, if it must be one
    dtype: Any = None  # if it holds references, which only an array of their dtype can own


def memory_for(run: Run) -> tuple[Span, Memory]:
    """New memory that keeps the members as well aligned as they are, and the span that it stands for."""
    (start, stop, buffer), root = run.span, plain(root_of(run.members[0]))
    dtype = root.dtype if root.dtype.hasobject else None
    if dtype is not None:
        start -= (start - address(root)) % dtype.itemsize
        stop += (start - stop) % dtype.itemsize
    elif not buffer:
        start -= (start - address(root)) % _ALIGNMENT
    return Span(start, stop, buffer), Memory(stop - start, buffer and buffer[:1], dtype)


def among(
    copied: Collection[Any], memo: Callable[[], Collection[int]], given: Collection[Any] = ()
) -> list[Alias]:
    """For those of a stream's objects that share memory with another, unless none of them is writable.

    Args:
        copied: Its arrays and records.
        memo: Gives the ids of all its objects, since pickle asks no reducer about a `bytearray`.
        given: What the receiver has already, with room around it for whatever overlaps it.
    """
    if not given and all(each.base is None for each in copied):
        return []
    members, theirs = {id(each): each for each in (*given, *copied)}, set(map(id, given))
    if buffers := [each for each in map(aliases.owner_of, members.values()) if not aliases.is_array(each)]:
        held = memo()
        members |= {id(each): each for each in aliases.with_memory(buffers) if id(each) in held}
    runs = filter(Run.is_shared, aliases.runs(members.values()))
    return [each for run in runs for each in _joined(run, theirs)]


def _joined(run: Run, given: set[int]) -> list[Alias]:
    whole, (span, memory) = run.whole(given), memory_for(run)
    anchor = next((each for each in run.members if id(each) in given), None)
    arrays = [each for each in run.members if id(each) not in given and aliases.can_be_view(each)]
    # An array of objects gets its memory only after them, and they may hold a view of it.
    can_copy = anchor is None and memory.dtype is None
    if whole is not None and (can_copy or id(whole) in given):
        return [_view(each, whole, run.span) for each in arrays if each is not whole]
    if can_copy and memory.nbytes <= sum(each.nbytes for each in arrays):  # unlike a row and a column
        part = _cut(root_of(run.members[0]), span.start, memory.nbytes)
        if part is not None:
            return [_view(each, part, span) for each in arrays]
    new = (blank, *memory) if anchor is None else (room, anchor, layout_of(anchor, span.start), memory)
    if span.buffer:
        filled = Alias(span.buffer, *new, bytes(span.buffer))
        return [filled, *(_view(each, span.buffer, span) for each in arrays)]
    empty = Alias(None, *new)
    return [_view(each, empty, span, plain(each)[...]) for each in arrays]


def _view(array: Any, memory: Any, span: Span, contents: Any = None) -> Alias:
    args = memory, layout_of(array, span.start)
    if contents is None or not array.dtype.hasobject:
        return Alias(array, view, *args, type(array), contents)
    return Alias(array, view, *args, type(array), then=Alias(None, view, *args, None, contents))


def alone(obj: Any) -> Alias:
    """For a record or an instance of a subclass that shares memory with nothing, as its plain data."""
    body = plain(obj)
    if not body.dtype.hasobject or body.dtype.kind == "T":
        return Alias(obj, recast, body, type(obj))
    body = body.copy("K")
    span, memory = memory_for(Run([body], aliases.span_of(body)))
    args = Alias(None, blank, *memory), (*layout_of(body, span.start)[:-1], obj.flags.writeable)
    return Alias(obj, view, *args, type(obj), then=Alias(None, view, *args, None, body))


def _cut(array: Any, start: int, nbytes: int) -> Any:
    """The memory at this address, or None unless it lies in `array` and can be written to."""
    if not (aliases.is_array(array) and aliases.is_whole(array, array.nbytes)):
        return None
    flat, start = plain(array).ravel("K"), start - address(array)
    flat = flat if flat.dtype.hasobject else flat.view("uint8")
    is_inside = 0 <= start <= flat.nbytes - nbytes and not start % flat.itemsize
    return flat[start // flat.itemsize :][: nbytes // flat.itemsize] if is_inside else None


# On the receiver


def blank(nbytes: int, buffer: Any = None, dtype: Any = None) -> Any:
    """New memory, as `Memory` describes it."""
    import numpy

    if buffer is not None:
        memory = numpy.frombuffer(buffer * (nbytes // memoryview(buffer).nbytes), "uint8")
    else:
        memory = (
            numpy.zeros(nbytes, "uint8") if dtype is None else numpy.zeros(nbytes // dtype.itemsize, dtype)
        )
    _blanks[id(memory)] = memory
    return memory


def memory_around(array: Any, layout: Layout, memory: Memory, *, only_blank: bool) -> Any:
    """The memory in which `array` lies at `layout`, or None if it has not that much room."""
    root = root_of(array)
    is_fit = (
        layout_of(array)[1:] == layout[1:]
        and (id(root) in _blanks or not only_blank)
        and (memory.buffer is None or type(aliases.owner_of(root)) is type(memory.buffer))
        and (root.dtype == memory.dtype if memory.dtype is not None else not root.dtype.hasobject)
    )
    return _cut(root, address(array) - layout[0], memory.nbytes) if is_fit else None


def room(array: Any, layout: Layout, memory: Memory, contents: bytes | None = None) -> Any:
    """For a task's views of what lies around a module's array. It is new if the worker has its own array."""
    found = memory_around(array, layout, memory, only_blank=True)
    found = blank(*memory) if found is None else found
    if contents is None:
        return found
    found[:] = plain(contents)
    return aliases.owner_of(found)


def view(memory: Any, layout: Layout, cls: Any = None, contents: Any = None) -> Any:
    import numpy

    (offset, shape, strides, dtype, is_writable), buffer = layout, plain(memory).ravel("K")
    if dtype.hasobject and not buffer.dtype.hasobject and id(memory) not in _blanks:
        raise LoadError(
            "The task holds a view of a module's array of objects, and the worker has set another kind of "
            "array there. Make the view in the task."
        )
    is_record = cls is not None and issubclass(cls, numpy.void)
    cls = numpy.ndarray if cls is None or is_record else cls
    array = numpy.ndarray.__new__(cls, shape, dtype, buffer, offset, strides)
    if contents is not None:
        plain(array)[...] = plain(contents)
    array.flags.writeable = is_writable and buffer.flags.writeable
    return array[()] if is_record else array


def finish(array: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """`Alias.then` has done its work by being loaded, which leaves the attributes."""
    array_classes.set_attributes(array, state[1])


def recast(array: Any, cls: type) -> Any:
    """It starts the instance as pickle does, unless the array has gaps, as one in a mapped file may."""
    can_lay = array.flags.forc and not array.dtype.hasobject
    return view(array, layout_of(array), cls) if can_lay else array.view(cls)
