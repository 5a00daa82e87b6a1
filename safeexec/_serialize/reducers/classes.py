"""Classes that cannot be imported by name. Each has one counterpart in every process that meets it."""

import abc
import contextlib
import dataclasses
import os
import sys
import types
import typing
import weakref
from typing import Any

from safeexec._compat import abcs, jax_presence
from safeexec._errors import LoadError
from safeexec._serialize import names
from safeexec._serialize.loading import context
from safeexec._serialize.reducers import annotations, enums
from safeexec._system import this_process
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_HOOK = "__init_subclass__"
_SIMPLE = (str, int, float, bool, type(None))
# Made by the interpreter or by a metaclass for each class anew.
_STRUCTURAL = frozenset({"__dict__", "__weakref__", "_abc_impl", "__slotnames__", "__abstractmethods__"})


class _Counterparts(PerProcess):
    """The classes that this process has sent or received, and the tokens that they are known by."""

    def __init__(self) -> None:
        self.by_token: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
        # Each class's token, and the token of the process that defined it, or None for a loaded copy.
        self.origins: weakref.WeakKeyDictionary[type, tuple[bytes, bytes | None]] = (
            weakref.WeakKeyDictionary()
        )
        self.recently_loaded: LRU[bytes, type] = LRU(256)
        super().__init__()

    def renew(self) -> None:
        self.lock = Lock()


_known = _Counterparts()


def is_written_in_python(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE) and not cls.__flags__ & _IMMUTABLE_TYPE


def goes_by_value(cls: type) -> bool:
    return is_written_in_python(cls) and names.library_name_of(cls) is None


def token(cls: type) -> bytes:
    """What `cls` and its counterparts in other processes are all known by."""
    with _known.lock:
        if cls not in _known.origins:
            _known.origins[cls] = os.urandom(12), this_process.token()
            _known.by_token[_known.origins[cls][0]] = cls
        return _known.origins[cls][0]


def attributes(cls: type) -> dict[str, Any]:
    hidden = _STRUCTURAL | annotations.CLASS_ATTRIBUTES | enums.internals(cls)
    with _known.lock:  # `_create` removes `__init_subclass__` for a moment.
        present = dict(vars(cls))
    if annotations.ARE_DEFERRED and (declared := annotations.of(cls)):
        present["__annotations__"] = declared
    return {
        name: value
        for name, value in sorted(present.items())
        if name not in hidden and type(value) not in (types.MemberDescriptorType, types.GetSetDescriptorType)
    }


def bases(cls: type) -> tuple[Any, ...]:
    written = vars(cls).get("__orig_bases__", cls.__bases__)
    return cls.__bases__ if issubclass(cls, tuple) and tuple in cls.__bases__ else tuple(written)


def pytree_registration(cls: type) -> tuple[Any, ...] | None:
    """How `cls` was made a pytree node, unless importing or subclassing will do so again."""
    if not jax_presence.imported():
        return None
    from safeexec._jax import pytrees

    if not pytrees.is_registered(cls):
        return None
    for base in cls.__mro__[1:]:
        hooked = type(base).__module__ not in ("builtins", "abc") or _HOOK in vars(base)
        if hooked and names.is_library(base.__module__) and pytrees.is_registered(base):
            return None
    registration = pytrees.registration(cls)
    if names.is_library(cls.__module__) and not goes_by_value(cls):
        flatten = registration[0]
        home = getattr(flatten, "__globals__", {}).get("__name__")
        if names.is_jax(cls.__module__) or (names.is_library(home) and not names.is_jax(home)):
            return None
    return registration


def reduce(cls: type, *, annotated: bool = True) -> tuple[Any, ...]:
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    if "__slots__" in vars(cls):
        body["__slots__"] = vars(cls)["__slots__"]
    shape = (token(cls), type(cls), cls.__name__, bases(cls), body | enums.body(cls), _declared_fields(cls))
    state = (attributes(cls), enums.member_attributes(cls), pytree_registration(cls))
    relations = {
        "virtual bases": [base for base in abcs.virtual_bases(cls) if not goes_by_value(base)],
        "virtual subclasses": abcs.virtual_subclasses(cls),
        "script names": _script_names(cls) if annotated else None,
    }
    relations = {name: value for name, value in relations.items() if value}
    return make, shape, (*state, relations) if relations else state, None, None, fill


def _script_names(cls: type) -> dict[str, Any]:
    """What `pickle` and `typing.get_type_hints` will look up in the script for `cls`."""
    if cls.__module__ != "__main__":
        return {}
    script, outermost = vars(sys.modules["__main__"]), cls.__qualname__.partition(".")[0]
    found = annotations.named_in_strings(annotations.of(cls), script)
    return (
        found | {outermost: script[outermost]}
        if names.look_up("__main__", cls.__qualname__) is cls
        else found
    )


def _declared_fields(cls: type) -> dict[str, dict[Any, Any]]:
    """Bases such as equinox's `Module` read the fields and their metadata while the class is created."""
    if "__dataclass_fields__" not in vars(cls) or not any(map(dataclasses.is_dataclass, cls.__bases__)):
        hooked = any(_HOOK in vars(base) for base in cls.__mro__[1:-1])
        if not (hooked and dataclasses.is_dataclass(cls)):
            return {}
    declared = annotations.of(cls)
    return {
        field.name: {key: value for key, value in field.metadata.items() if type(value) in _SIMPLE}
        for field in dataclasses.fields(cls)
        if field.name in declared
    }


def make(
    key: bytes,
    metaclass: type,
    name: str,
    parents: tuple[Any, ...],
    body: dict[str, Any],
    fields: dict[str, dict[Any, Any]],
) -> type:
    """The counterpart known by `key`, created empty if this process has none yet."""

    def create(extra: dict[str, Any]) -> type:
        return _create(metaclass, name, parents, body | extra)

    with _known.lock:
        cls = _known.by_token.get(key)
        if cls is None:
            if fields and "__slots__" not in body:
                stubs = {n: dataclasses.field(kw_only=True, metadata=data) for n, data in fields.items()}
                # A base may refuse fields that it adds itself, as flax's does.
                with contextlib.suppress(Exception):
                    cls = create({"__annotations__": dict.fromkeys(fields, Any), **stubs})
            cls = cls or create({})
            _known.by_token[key], _known.origins[cls] = cls, (key, None)
    if _known.origins[cls][1] is None:
        _known.recently_loaded.put(key, cls)
    return cls


def _create(metaclass: type, name: str, parents: tuple[Any, ...], body: dict[str, Any]) -> type:
    """Make a class without running the metaclass or `__init_subclass__` of any class that travels with it.

    Their effects are already among the attributes, and they might fail on the empty class that is made here.
    """
    maker: Any = next(m for m in metaclass.__mro__ if issubclass(m, type) and not goes_by_value(m))
    resolved = types.resolve_bases(parents)
    scope = maker.__prepare__(name, resolved)
    for attribute, value in (body | ({} if resolved is parents else {"__orig_bases__": parents})).items():
        scope[attribute] = value
    hooks = {
        base: vars(base)[_HOOK]
        for parent in resolved
        for base in parent.__mro__
        if _HOOK in vars(base) and goes_by_value(base)
    }
    try:
        for base in hooks:
            type.__delattr__(base, _HOOK)
        cls: type = maker.__new__(metaclass, name, resolved, scope)
    finally:
        for base, hook in hooks.items():
            type.__setattr__(base, _HOOK, hook)
    if isinstance(cls, metaclass):
        maker.__init__(cls, name, resolved, scope)
    return cls


def known(key: bytes, name: str) -> type:
    cls = _known.by_token.get(key)
    if cls is None:
        raise LoadError(f"The class {name} no longer exists in this process. Keep a reference to it.")
    return cls


def fill(cls: type, state: tuple[Any, ...]) -> None:
    if _known.origins[cls][1] == this_process.token():
        return  # The original is never rewritten from a copy.
    load = context.current()
    if load.salt and any(cls is filled for filled, _ in load.class_states):
        return  # The task has already brought the class, in a newer state than this handle's.
    values, by_member, registration = state[:3]
    relations = state[3] if state[3:] else {}
    restore(cls, context.overridden((cls.__module__, cls.__qualname__), values))
    load.class_states.append((cls, values))
    for name, extra in by_member.items():
        vars(typing.cast(Any, cls)[name]).update(extra)
    register(cls, registration)
    for base in relations.get("virtual bases", ()):
        abc.ABCMeta.register(base, cls)
    for subclass in relations.get("virtual subclasses", ()):
        abc.ABCMeta.register(typing.cast(Any, cls), subclass)
    load.script_names.update(relations.get("script names", ()))


def restore(cls: type, values: dict[str, Any]) -> None:
    """Make `values` the attributes of `cls`, undoing what earlier tasks did to it."""
    present = attributes(cls)
    for name in present.keys() - values.keys():
        with contextlib.suppress(AttributeError, TypeError):
            type.__delattr__(cls, name)
    for name, value in values.items():
        if name not in present or present[name] is not value:
            type.__setattr__(cls, name, value)
    if "__abstractmethods__" in vars(cls):
        abstract = (n for n in dir(cls) if getattr(getattr(cls, n, None), "__isabstractmethod__", False))
        type.__setattr__(cls, "__abstractmethods__", frozenset(abstract))


def register(cls: type, registration: tuple[Any, ...] | None) -> None:
    if registration is not None:
        from safeexec._jax import pytrees

        with _known.lock:
            pytrees.register(cls, registration)
