"""Plain data: numbers, strings, and small NumPy and JAX arrays and keys, in lists, tuples, sets and dicts.

It holds no code and no state, so it can skip the general pickler, which takes several times as long.
"""

import gc
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

from safeexec._compat import jax_presence
from safeexec._serialize.pickling import blobs
from safeexec._serialize.reducers import objects, small_arrays

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NUMBERS = ATOMS - {str, bytes}
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_BYTES_PER_NUMBER = 8

#: Those of one call of a `map`: a tuple of numbers and copied NumPy arrays, or else the pickle of the tuple.
Arguments = tuple[Any, ...] | bytes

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


def pickle_calls(iterables: Sequence[Iterable[Any]]) -> list[Arguments] | None:
    """The arguments of each call of a `map`, as they are now, or None unless all are plain."""
    if not all(map(is_sequence, iterables)):
        return None
    calls: list[Any] = list(zip(*map(_items, iterables), strict=False))
    others = set(map(type, itertools.chain.from_iterable(calls))) - _NUMBERS
    if not others:
        return calls
    if others == {getattr(sys.modules.get("numpy"), "ndarray", None)} and others.isdisjoint(
        objects.registered
    ):
        try:  # A sampler's usual case. One pickle for a whole batch is quicker than one for each call.
            return [tuple([_copy_if_array(each) for each in arguments]) for arguments in calls]
        except _NotPlainError:
            return None
    pickler = Pickler()
    for position, arguments in enumerate(calls):
        calls[position] = pickler.dumps(arguments)
        if calls[position] is None:
            return None
    return calls


def _copy_if_array(value: Any) -> Any:
    return value if type(value) in _NUMBERS else _Reduced(small_arrays.reduce_small(value) or _refuse(value))


def _items(iterable: Any) -> Iterable[Any]:
    """The rows of a JAX array are cut on the host, since each would otherwise be an operation of JAX's."""
    if _is_jax_array_type(type(iterable)):
        from safeexec._jax import values

        if (rows := values.reduce_rows(iterable, _Reduced)) is not None:
            _find_reducer(type(iterable))
            return rows
    return iterable  # type: ignore[no-any-return]


def load_calls(calls: Sequence[Arguments]) -> list[tuple[Any, ...]]:
    return [each if type(each) is tuple else loads(each) for each in calls]  # type: ignore[arg-type]


def offsets(calls: Sequence[Arguments]) -> Sequence[int]:
    """About how many bytes come before each call, and after the last."""
    if not calls:
        return ()
    if type(calls[0]) is bytes:
        return [0, *itertools.accumulate(map(len, calls))]
    if _Reduced in set(map(type, itertools.chain.from_iterable(calls))):
        sizes = (
            sum([len(each.reduction[1][2]) for each in call if type(each) is _Reduced]) for call in calls
        )
        return [0, *itertools.accumulate(size + _BYTES_PER_NUMBER for size in sizes)]
    step = _BYTES_PER_NUMBER * (1 + len(calls[0]))
    return range(0, step * (len(calls) + 1), step)


def hold_any_of(iterables: Sequence[Iterable[Any]], ids: Collection[int]) -> bool:
    """Whether the plain data in `iterables` includes an object with one of these ids."""
    level, seen = [item for each in iterables if type(each) in _CONTAINERS for item in each], set[int]()
    while level:
        if any(map(ids.__contains__, map(id, level))):
            return True
        containers = {id(each): each for each in level if type(each) in _CONTAINERS and id(each) not in seen}
        seen.update(containers)
        level = gc.get_referents(*containers.values())
    return False
