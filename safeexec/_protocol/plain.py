"""Plain data: numbers, strings, and small NumPy and JAX arrays and keys, in lists, tuples, sets and dicts.

It holds no code and no state, so it can skip the general pickler, which takes several times as long.
"""

import itertools
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from safeexec._compat import jax_presence
from safeexec._serialize.pickling import aliases, blobs, views
from safeexec._serialize.reducers import objects, small_arrays
from safeexec._system.framing import Chunk

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NUMBERS = ATOMS - {str, bytes}
_BYTES_PER_NUMBER = 8

loads = pickle.loads


def is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


class _NotPlainError(Exception):
    pass


class _Reduced:
    """Pickles as the object that `reduction` builds."""

    __slots__ = ("reduction",)

    def __init__(self, reduction: Any) -> None:
        self.reduction = reduction

    def __reduce__(self) -> Any:
        return self.reduction


class _Output:
    """Gives up as soon as the data turns out to be large."""

    def __init__(self) -> None:
        self.data = b""

    def write(self, chunk: bytes) -> None:
        if len(self.data) + len(chunk) >= blobs.LARGE_ARRAY_BYTES:
            raise _NotPlainError
        self.data += chunk


class Pickler(pickle.Pickler):
    """Serves one thread, for any number of values."""

    def __init__(self) -> None:
        self._output = _Output()
        super().__init__(self._output, 5)

    def dumps(self, value: object) -> bytes | None:
        """None if `value` is not plain, is large, or has an array that cannot be read."""
        self._output.data = b""
        try:
            self.dump(value)
        except Exception:
            return None
        finally:
            self.clear_memo()
        return self._output.data

    def reducer_override(self, obj: Any) -> Any:
        """Pickle asks only about what is no atom or built-in container."""
        cls = type(obj)
        reduction = None if cls in objects.registered else (_reducers.get(cls) or _find_reducer(cls))(obj)
        return _refuse(obj) if reduction is None else reduction


class _CallPickler(Pickler):
    function: object = None

    def reducer_override(self, obj: Any) -> Any:
        return NotImplemented if obj is self.function else super().reducer_override(obj)


def dumps_call(call: tuple[Any, Any, Any]) -> tuple[bytes, dict[int, tuple[int, Any]]] | None:
    """The pickle of an importable function with its arguments, and the memo. None unless those are plain."""
    pickler = _CallPickler()
    pickler.function = call[0]
    try:
        pickler.dump(call)
    except Exception:
        return None
    return pickler._output.data, pickler.memo.copy()


def _refuse(_: object) -> NoReturn:
    raise _NotPlainError


def _by_name(obj: Any) -> Any:
    """The functions and classes that rebuild plain data are the only ones allowed in it."""
    return NotImplemented if obj in _builders else _refuse(obj)


_builders: set[object] = {small_arrays.small_array, small_arrays.scalar, complex, range, slice}
_reducers: dict[type, Callable[[Any], Any]] = {
    types.FunctionType: _by_name,
    type: _by_name,
    _Reduced: _Reduced.__reduce__,
    **dict.fromkeys((complex, range, slice), lambda _: NotImplemented),
}


def _find_reducer(cls: type) -> Callable[[Any], Any]:
    """NumPy's and JAX's types are looked up only once they turn up, so that neither is imported here."""
    if cls.__module__ == "numpy" and issubclass(cls, sys.modules["numpy"].generic):
        return _reducers.setdefault(cls, small_arrays.reduce_scalar)
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _reducers.setdefault(cls, small_arrays.reduce_small)
    if _is_jax_array_type(cls):
        from safeexec._jax import values

        _builders.update((values.array, values.random_key))
        return _reducers.setdefault(cls, values.reduce)
    return _refuse


def _is_jax_array_type(cls: type) -> bool:
    if not (cls.__module__.startswith("jax") and jax_presence.imported()):
        return False
    from safeexec._jax import values

    return cls in values.ARRAY_TYPES


def is_sequence(iterable: object) -> bool:
    """Whether iterating runs none of the user's code. A generator may change anything between its items."""
    cls = type(iterable)
    return cls in (list, tuple, range) or is_array(iterable) or _is_jax_array_type(cls)


class Calls(NamedTuple):
    """The arguments of the calls of a `map`, as they were at its start.

    A column has an item for each call. It comes with what makes arguments of the items: nothing for numbers,
    or a layout for the bytes of arrays that are all alike. Any other calls are pickled, into one column.
    """

    columns: list[tuple[small_arrays.Layout | None, list[Any]]]
    are_pickled: bool
    #: About how many bytes come before each call, and after the last.
    offsets: Sequence[int]
    has_views: bool = False  # whether the arguments of any call share memory with each other

    def pack(self, start: int, stop: int) -> bytes:
        columns = [(form, items[start:stop]) for form, items in self.columns]
        return pickle.dumps((columns, self.are_pickled), 5)


def capture_calls(iterables: Sequence[Iterable[Any]]) -> Calls | None:
    """None unless there are calls, and all their arguments are plain."""
    if not all(map(is_sequence, iterables)):
        return None
    calls = list(zip(*map(_items, iterables), strict=False))
    if not calls:
        return None
    return _by_column(calls) or _by_call(calls)


def _by_column(calls: list[tuple[Any, ...]]) -> Calls | None:
    """A sampler's usual case, at no cost in Python for each call."""
    columns: list[tuple[small_arrays.Layout | None, list[Any]]] = []
    size, arrays = _BYTES_PER_NUMBER, list[Sequence[Any]]()
    for items in zip(*calls, strict=True):
        classes = set(map(type, items))
        if classes <= _NUMBERS:
            columns.append((None, list(items)))
            size += _BYTES_PER_NUMBER
            continue
        if len(classes) > 1 or not is_array(items[0]) or any(_may_meet(items, each) for each in arrays):
            return None
        if classes.pop() in objects.registered or (layout := small_arrays.common_layout(items)) is None:
            return None
        arrays.append(items)
        columns.append((layout, list(map(operator.methodcaller("tobytes", "A"), items))))
        size += items[0].nbytes
    return Calls(columns, False, range(0, size * (len(calls) + 1), size))


def _may_meet(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Whether two columns give one call the same memory, going by bounds alone."""
    return any(map(sys.modules["numpy"].may_share_memory, these, those))


class _ArgumentsPickler(Pickler):
    """Keeps the views among the arguments of one call."""

    has_views = False

    def __init__(self) -> None:
        super().__init__()
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
        self._arrays: list[Any] = []
        self._views: dict[int, Any] = {}

    def arguments(self, call: tuple[Any, ...]) -> bytes | None:
        arrays = self._arrays = []
        data = self.dumps(call)
        if data and arrays[1:] and aliases.any_overlap(arrays):
            self._views = {id(each.obj): each.__reduce__() for each in views.among(arrays, tuple)}
            data, self._views, self.has_views = self.dumps(call), {}, True
        return data

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is self._ndarray:
            self._arrays.append(obj)
            return self._views.get(id(obj)) or Pickler.reducer_override(self, obj)
        if obj is small_arrays.small_array:
            return NotImplemented
        try:
            return Pickler.reducer_override(self, obj)
        except _NotPlainError:
            if self._views:  # The call is known to be plain, so this is what describes a view.
                return NotImplemented
            raise


def _by_call(calls: list[tuple[Any, ...]]) -> Calls | None:
    pickler = _ArgumentsPickler()
    pickles = list(itertools.takewhile(bool, map(pickler.arguments, calls)))
    if len(pickles) < len(calls):
        return None
    offsets = [0, *itertools.accumulate(map(len, filter(None, pickles)))]
    return Calls([(None, pickles)], True, offsets, pickler.has_views)


def unpack_calls(packed: Chunk) -> list[tuple[Any, ...]]:
    """The arguments of each call that `Calls.pack` was asked for."""
    columns, are_pickled = loads(packed)
    if are_pickled:
        return list(map(loads, columns[0][1]))
    arguments = [small_arrays.from_layout(form, items) if form else items for form, items in columns]
    return list(zip(*arguments, strict=True))


def _items(iterable: Any) -> Iterable[Any]:
    """The rows of a JAX array are cut on the host, since each would otherwise be an operation of JAX's."""
    if _is_jax_array_type(type(iterable)):
        from safeexec._jax import values

        if (rows := values.reduce_rows(iterable, _Reduced)) is not None:
            _find_reducer(type(iterable))
            return rows
    return iterable  # type: ignore[no-any-return]
