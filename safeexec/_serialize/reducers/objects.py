"""How objects other than functions, classes and compiled wrappers are taken apart."""

import contextvars
import functools
import os
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from safeexec._compat import jax_presence
from safeexec._errors import InputError, InputTypeError, SendError
from safeexec._serialize import names
from safeexec._serialize.loading import context
from safeexec._serialize.reducers import annotations, exceptions, functions
from safeexec._system.tables import LRU

T = TypeVar("T")
Reducer = Callable[[Any], Any]

MEMOISED_TYPE = type(functools.cache(abs))

_BUILT_IN = (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset)


class _Registered(dict[type, Reducer]):
    version = 0  # counts the registrations


registered = _Registered()


def register_reducer(cls: type[T], reducer: Callable[[T], Any]) -> None:
    """Say how instances of exactly `cls` are sent, in tasks, in their results and by `dumps`.

    Args:
        cls: A class that pickle refuses, or pickles badly.
        reducer: Takes an instance and returns what its `__reduce__` would.
    """
    if not isinstance(cls, type) or not callable(reducer):
        raise InputTypeError(f"register_reducer() takes a class and a function, not {cls!r} and {reducer!r}.")
    if cls in _BUILT_IN:
        raise InputError(f"Pickle does not let {cls.__name__} be overridden. Register a subclass instead.")
    registered[cls] = reducer
    registered.version += 1


def reduce(obj: Any) -> Any:
    """A reduction where pickle's own would fail or change the meaning, otherwise None."""
    cls = type(obj)
    if cls in registered:
        return registered[cls](obj)
    if cls is types.FunctionType:  # `classify` sends no function here but an `__annotate__`.
        return annotations.reduce_annotate(obj)
    if cls is object:
        return _by_name(names.search(obj)) or (sentinel, (_sentinels.token(obj),))
    if cls is contextvars.ContextVar:
        return _by_name(names.search(obj, among=names.is_library))
    if cls is MEMOISED_TYPE:
        return _by_name(names.library_name_of(obj)) or reduce_memoised(obj)
    if cls is typing.ForwardRef and annotations.ARE_DEFERRED:
        return annotations.reduce_forward_reference(obj)
    if cls in annotations.ALIAS_TYPES:
        return None if names.is_importable(obj.__module__) else annotations.reduce_alias(obj)
    if cls in annotations.PARAMETER_PREFIXES:
        is_named = names.is_importable(obj.__module__) and names.look_up(obj.__module__, obj.__name__) is obj
        return None if is_named else annotations.reduce_parameter(obj)
    if issubclass(cls, _SPECIAL):
        return _reduce_special(obj)
    if cls is weakref.WeakKeyDictionary:  # as inside every `functools.singledispatch` function
        return cls, (), None, None, iter(list(obj.items()))
    home = cls.__module__
    if home.startswith("absl.flags") and (name := names.library_name_of(obj)):  # `FLAGS` refuses pickling.
        return _by_name(name)
    if names.is_jax(home) and jax_presence.imported():
        return _reduce_jax(obj)
    if cls.__dictoffset__ and cls.__basicsize__ <= _Empty.__basicsize__ and names.is_library(home):
        # A library's marker, such as `dataclasses.MISSING`, means something only by identity.
        return None if getattr(obj, "__dict__", True) else _by_name(names.library_name_of(obj))
    return None


def never_apply(cls: type) -> bool:
    """Whether all instances of `cls` can skip the reducers, once one has been seen to need none."""
    home = cls.__module__
    if (
        issubclass(cls, (type, types.ModuleType, *_SPECIAL))
        or names.is_jax(home)
        or home in ("typing", "_contextvars")
    ):
        return False
    return not names.is_library(home) or not (cls.__dictoffset__ or home.startswith("numba"))


_SPECIAL = (BaseException, functools.cached_property, property, classmethod, staticmethod, weakref.ref)


def _reduce_special(obj: Any) -> Any:
    cls: Any = type(obj)
    if isinstance(obj, BaseException):
        return None if exceptions.has_own_reduction(obj) else exceptions.reduce(obj)
    if cls is functools.cached_property:
        return cls, (obj.func,), {"attrname": obj.attrname}
    if cls in (weakref.ref, _HoldingReference):
        return reference, (obj(),)
    if (
        cls.__module__ in ("builtins", "abc")
        or cls.__reduce__ is not object.__reduce__
        or isinstance(obj, weakref.ref)
    ):
        return None
    base: Any
    args: tuple[Any, ...]
    if isinstance(obj, property):
        base, args = property, (obj.fget, obj.fset, obj.fdel)
    else:
        base = next(each for each in _SPECIAL if isinstance(obj, each))
        args = (obj.func if base is functools.cached_property else obj.__func__,)
    attributes = {name: value for name, value in getattr(obj, "__dict__", {}).items() if name != "lock"}
    return descriptor, (cls, base, args), attributes or None


def descriptor(cls: type, base: Any, args: tuple[Any, ...]) -> Any:
    """An instance of a subclass of `property` or the like, whose own constructor may want other arguments."""
    obj = base.__new__(cls)
    base.__init__(obj, *args)
    return obj


class _HoldingReference(weakref.ref[Any]):
    """A weak reference that keeps its referent alive, since the real owner may not have been sent."""

    __slots__ = ("referent",)


def reference(referent: object) -> weakref.ref[Any]:
    if referent is None:
        return weakref.ref(_Empty())
    held: Any = _HoldingReference(referent)
    held.referent = referent
    return held  # type: ignore[no-any-return]


class _Empty:
    pass


def _reduce_jax(obj: Any) -> Any:
    from safeexec._jax import values

    reduction = values.reduce(obj)
    if reduction is not None:
        return reduction
    if values.is_singleton(obj):
        name = names.search(obj)
        if name is None and values.is_primitive(obj):
            raise SendError(
                "a primitive's rules do not travel. Define it in a module that workers can import"
            )
        return _by_name(name)
    if hasattr(obj, "__dict__") and (name := names.library_name_of(obj)):
        return _by_name(name)
    if is_jax_decorator(obj):
        return (
            context.blank,
            (type(obj),),
            functions.own_attributes(obj),
            None,
            None,
            context.replace_attributes,
        )
    return None


def is_jax_decorator(obj: object) -> bool:
    """Such as `custom_vjp`: only attributes, but with a `__new__` that pickle cannot call."""
    cls = type(obj)
    written_in_python = all(base is object or "__module__" in vars(base) for base in cls.__mro__)
    return (
        names.is_jax(cls.__module__) and written_in_python and "__wrapped__" in getattr(obj, "__dict__", ())
    )


def _by_name(name: names.Name | None) -> Any:
    return name and (names.resolve, name)


def module(name: str) -> types.ModuleType:
    return __import__(name, fromlist=["__name__"])


def cache_in(obj: Any) -> Any:
    """The `functools.cache` that it is, or that this static or class method is made of. Otherwise None."""
    inner = obj.__func__ if type(obj) in (staticmethod, classmethod) else obj
    return inner if type(inner) is MEMOISED_TYPE else None


def reduce_memoised(obj: Any) -> tuple[Any, ...]:
    return memoised, (obj.__wrapped__, *obj.cache_parameters().values())


def memoised(function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(function)


def kept_memoised(key: bytes, function: Callable[..., Any], maxsize: int | None, typed: bool) -> Any:
    """A cache whose entries outlast the task, over the function that this task brought."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return cached.__wrapped__(*args, **kwargs)

    cached: Any = context.earlier(key)
    if cached is None:
        cached = functools.lru_cache(maxsize, typed)(forward)
    return context.keep(key, functools.update_wrapper(cached, function, updated=()))


class _Sentinels:
    """The plain `object()`s that this process has sent or received, and the tokens that they are known by."""

    def __init__(self) -> None:
        self._tokens: LRU[int, tuple[object, bytes]] = LRU(4096)
        self._objects: LRU[bytes, object] = LRU(4096)

    def token(self, obj: object) -> bytes:
        entry = self._tokens.get(id(obj))
        return self._remember(obj, os.urandom(8) if entry is None else entry[1])[1]

    def counterpart(self, token: bytes) -> object:
        return self._remember(self._objects.get(token) or object(), token)[0]

    def _remember(self, obj: object, token: bytes) -> tuple[object, bytes]:
        self._tokens.put(id(obj), (obj, token))
        self._objects.put(token, obj)
        return obj, token


_sentinels = _Sentinels()


def sentinel(token: bytes) -> object:
    """The one counterpart of a plain `object()`, so that `is` holds between a task, a jit and a result."""
    return _sentinels.counterpart(token)


def keeps_attributes(obj: object) -> bool:
    """Whether no reducer here would send `obj` as anything but its attributes."""
    reduction = reduce(obj)
    return not reduction or reduction[0] is context.blank
