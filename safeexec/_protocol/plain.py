"""Plain data: numbers, strings, and small NumPy and JAX arrays and keys, in lists, tuples, sets and dicts.

It holds no code and no state, so it can skip the general pickler, which takes several times as long.
"""

import functools
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from safeexec._compat import jax_presence
from safeexec._serialize.pickling import blobs
from safeexec._serialize.reducers import live, objects

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NUMBERS = ATOMS - {str, bytes}
_BYTES_PER_NUMBER = 8

#: Those of one call of a `map`: a tuple of numbers, or the pickle of any other tuple.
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
        reducer = _reducers.get(type(obj)) or _find_reducer(type(obj))
        return _refuse(obj) if type(obj) in objects.registered else reducer(obj)


def _refuse(_: object) -> NoReturn:
    raise _NotPlainError


def _by_name(obj: Any) -> Any:
    """The functions and classes that rebuild plain data are the only ones allowed in it."""
    return NotImplemented if obj in _builders else _refuse(obj)


def _dtype_name(array: Any) -> str:
    dtype = array.dtype
    if array.nbytes < blobs.LARGE_ARRAY_BYTES:
        if dtype.isbuiltin == 1 and dtype.kind in "biufc":
            return dtype.char  # type: ignore[no-any-return]
        if dtype.isbuiltin == 2 and dtype.type.__module__ == "ml_dtypes":
            return dtype.name  # type: ignore[no-any-return]
    _refuse(array)


def _reduce_array(array: Any) -> tuple[Any, ...]:
    if array.base is not None and live.mapped_root(array) is not None:
        _refuse(array)  # A worker maps the same file.
    name, flags = _dtype_name(array), array.flags
    data = array.tobytes("A")
    return _array, (array.shape, name, bytearray(data) if flags.writeable else data, flags.fnc)


def _array(shape: tuple[int, ...], name: str, data: bytes | bytearray, is_fortran: bool) -> Any:
    ndarray, dtype = _numpy_types(name)
    return ndarray(shape, dtype, data, 0, None, "F" if is_fortran else "C")


def _reduce_scalar(scalar: Any) -> tuple[Any, ...]:
    return _scalar, (_dtype_name(scalar), scalar.tobytes())


def _scalar(name: str, data: bytes) -> Any:
    return _array((), name, data, False)[()]


@functools.cache
def _numpy_types(name: str) -> tuple[Any, Any]:
    import numpy

    if len(name) > 1:
        import ml_dtypes  # noqa: F401  It teaches NumPy names such as "bfloat16".
    return numpy.ndarray, numpy.dtype(name)


_builders: set[object] = {_array, _scalar, complex, range, slice}
_reducers: dict[type, Callable[[Any], Any]] = {
    types.FunctionType: _by_name,
    type: _by_name,
    _Reduced: lambda obj: obj.reduction,
    **dict.fromkeys((complex, range, slice), lambda _: NotImplemented),
}


def _find_reducer(cls: type) -> Callable[[Any], Any]:
    """NumPy's and JAX's types are looked up only once they turn up, so that neither is imported here."""
    if cls.__module__ == "numpy" and issubclass(cls, sys.modules["numpy"].generic):
        return _reducers.setdefault(cls, _reduce_scalar)
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _reducers.setdefault(cls, _reduce_array)
    if _is_jax_array_type(cls):
        from safeexec._jax import values

        _builders.update((values.array, values.random_key))
        return _reducers.setdefault(cls, lambda obj: values.reduce(obj) or _refuse(obj))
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
    if set(map(type, itertools.chain.from_iterable(calls))) <= _NUMBERS:
        return calls
    pickler = Pickler()
    for position, arguments in enumerate(calls):
        calls[position] = pickler.dumps(arguments)
        if calls[position] is None:
            return None
    return calls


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
    step = _BYTES_PER_NUMBER * (1 + len(calls[0]))
    return range(0, step * (len(calls) + 1), step)
