"""The one way to tell that objects have changed, and to change them back.

A `Watch` compares references where it can. For the rest it compares a checksum or a pickle's key. `digests`
does another job: it names contents, so that two processes can tell that they hold the same.
"""

import builtins
import collections
import contextlib
import functools
import gc
import itertools
import logging
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode, digests, walk
from safeexec._serialize.pickling import blobs, classification
from safeexec._serialize.pickling.classification import Kind
from safeexec._serialize.pickling.contents import StreamContents
from safeexec._serialize.pickling.pickler import is_jax_array
from safeexec._serialize.reducers import classes, functions, live, objects

ABSENT: Any = object()
_ALWAYS_ABSENT = itertools.repeat(ABSENT)

_MOST_OBJECTS = 400
# Their objects cannot change, though a `Path` for one keeps what it has worked out in attributes.
_VALUES = frozenset({"pathlib", "pathlib._local", "datetime", "fractions", "uuid"})
# The garbage collector is shown all the state of these.
_ONLY_REFERENCES = frozenset(
    {object, *classification.CONTAINERS, collections.deque, collections.OrderedDict, collections.defaultdict}
    | {functools.partial, staticmethod, classmethod, property}
    | {types.CellType, types.MethodType, types.SimpleNamespace, types.MappingProxyType}
)
_FIXED = frozenset(
    {
        *classification.ATOMS - {bytearray},
        types.CodeType,
        types.GetSetDescriptorType,
        types.MemberDescriptorType,
    }
    | {types.ModuleType, logging.Logger, logging.RootLogger}
)


class Watch:
    """Notices a rebinding or a change in place, mostly by comparing identities in one pass.

    Say what to watch, call `start`, and later ask `holds`.
    """

    def __init__(self) -> None:
        self._readers: list[Callable[[Any, Any], Any]] = []
        self._keys: list[Any] = []
        self._holders: list[Any] = []
        self._views: list[Iterable[Any]] = []
        self._arrays: list[Any] = []
        self._probes: list[Callable[[], Any]] = []
        self._seen: list[Any] = []
        self._measured: list[Any] = []
        self._checksums: list[Any] = []
        self._undo: list[Callable[[], None]] = []

    @classmethod
    def of(cls, root: object, ignored: Collection[int] = ()) -> Self | None:
        """On all that `root` holds, less the objects with these ids. None if that is much, or is opaque."""
        watch, skipped = cls(), {id(vars(builtins)), *ignored}

        def parts(obj: Any) -> Iterable[Any]:
            kind, name = classification.classify(obj)
            watch.donation(obj)
            if (
                name
                or id(obj) in skipped
                or kind is Kind.WRAPPER
                or is_fixed(obj)
                or digests.is_immutable(obj)
            ):
                return ()
            if (
                kind is Kind.ARRAY
                and not obj.dtype.hasobject
                and not (is_writable(obj) and blobs.is_large(obj))
            ):
                watch.array(obj)
                return ()
            if type(obj) is objects.MEMOISED_TYPE:  # Its entries are meant to last.
                return (obj.__wrapped__,)
            if kind not in (Kind.FUNCTION, Kind.CLASS) and not has_only_references(type(obj)):
                raise _OpaqueError
            if kind is Kind.FUNCTION and functions.library_of(obj):
                skipped.add(id(obj.__globals__))
            if kind is Kind.OBJECT and type(obj).__dictoffset__:
                vars(obj)  # Python may not have made the dict yet.
            watch.contents(obj)
            found = gc.get_referents(obj)
            if len(found) + len(watch._holders) > _MOST_OBJECTS:
                raise _OpaqueError
            return (part for part in found if type(part) not in _FIXED)

        try:
            collections.deque(walk.reachable([root], parts), 0)
        except _OpaqueError:
            return None
        return watch

    @classmethod
    def of_bindings(cls, contents: StreamContents) -> Self:
        """For a jit: on what its functions' variables, its classes' attributes and its imports are bound to.

        Like JAX, it ignores changes in place. It holds what it can weakly, so that the jit can be freed.
        """
        watch = cls()
        for name, obj in contents.named:
            watch.probe(functools.partial(_is_named, name, _hold(obj)))
        for function in contents.functions:
            if not names.is_jax(library := functions.library_of(function)):
                read = () if library else bytecode.facts(function.__code__).globals
                held = list(map(_hold, _variables(function, read)))
                watch.probe(functools.partial(_is_bound_to, weakref.ref(function), read, held))
        facts = [bytecode.facts(each.__code__) for each in contents.functions if contents.classes]
        words = {word for each in facts for word in each.words}
        for holder in contents.classes:
            for word in words & vars(holder).keys() & classes.attributes(holder).keys():
                if not any(word in each.flow.counters for each in facts if word in each.words):
                    watch.probe(functools.partial(_has, weakref.ref(holder), word, _hold(vars(holder)[word])))
        return watch

    def entry(self, read: Callable[[Any, Any], Any], key: Any) -> None:
        """Watch which object `read(key, ABSENT)` gives."""
        self._readers.append(read)
        self._keys.append(key)

    def contents(self, holder: object) -> None:
        """Watch which objects `holder` refers to."""
        self._holders.append(holder)
        if isinstance(holder, dict):
            self._views.append(holder)  # The collector is not shown keys that are strings.
        elif isinstance(holder, list | set):
            self._probes.append(holder.__len__)  # All holders' items are compared as one list.

    def items(self, view: Iterable[Any]) -> None:
        self._views.append(view)

    def array(self, array: Any) -> None:
        if is_writable(array):
            self._arrays.append(array)

    def donation(self, obj: Any) -> None:
        """If `obj` is a JAX array, watch for the one change that it can undergo: a jit may consume it."""
        if is_jax_array(obj):
            self._probes.append(obj.is_deleted)

    def probe(self, measure: Callable[[], Any]) -> None:
        """Watch the value of `measure()`."""
        self._probes.append(measure)

    def include(self, other: "Watch", *, only_references: bool = False) -> None:
        self._readers += other._readers
        self._keys += other._keys
        self._holders += other._holders
        self._views += other._views
        if not only_references:
            self._arrays += other._arrays
            self._probes += other._probes

    def ignore(self, holder: object) -> None:
        self._holders = [each for each in self._holders if each is not holder]
        self._views = [each for each in self._views if each is not holder]
        self._probes = [each for each in self._probes if getattr(each, "__self__", None) is not holder]

    def __bool__(self) -> bool:
        return any((self._readers, self._holders, self._views, self._arrays, self._probes))

    def start(self, *, restorable: bool = False) -> Self:
        self._seen = self._references()
        self._measured = [*map(operator.call, self._probes)]
        self._checksums = [*map(_checksum, self._arrays)]
        if restorable:
            small = (each for each in self._arrays if not blobs.is_large(each))
            self._undo = [*map(_saved, self._holders), *map(_saved_array, small)]
        return self

    def _references(self) -> list[Any]:
        found = gc.get_referents(*self._holders)
        found += map(operator.call, self._readers, self._keys, _ALWAYS_ABSENT)
        for view in self._views:
            found += view
        return found

    def holds(self) -> bool:
        found = self._references()
        return (
            len(found) == len(self._seen)
            and all(map(operator.is_, found, self._seen))
            and [*map(operator.call, self._probes)] == self._measured
            and not (self._arrays and self.has_changed_array())
        )

    def holds_in_value(self) -> bool:
        """As `holds`, but an object may have been replaced by one with the same contents."""
        if self.holds():
            return True
        found = self._references()
        if len(found) != len(self._seen) or not all(map(self._is_like, self._seen, found)):
            return False
        if [*map(operator.call, self._probes[: len(self._measured)])] != self._measured:
            return False
        return not self.has_changed_array() and bool(self.start())

    def _is_like(self, old: Any, new: Any, depth: int = 4) -> bool:
        if old is new or type(old) is not type(new):
            return old is new
        if type(old) in classification.ATOMS:
            return repr(old) == repr(new)
        if is_jax_array(old):
            is_readable = type(old).__name__ == "ArrayImpl" and not (old.is_deleted() or new.is_deleted())
            return is_readable and old.aval == new.aval and old.tobytes() == new.tobytes()
        if not depth or callable(old) or not has_only_references(type(old)):
            return False
        theirs, ours = map(_held_by, (old, new))
        self.contents(new)
        return len(theirs) == len(ours) and all(map(self._is_like, theirs, ours, itertools.repeat(depth - 1)))

    def has_only_grown(self) -> bool:
        """Whether all that was there still is, as after a library has filled a cache."""
        gone = collections.Counter(map(id, self._seen)) - collections.Counter(map(id, self._references()))
        return gone.keys() <= {id(None), id(ABSENT)} and not self.has_changed_array()

    def has_changed_array(self) -> bool:
        return [*map(_checksum, self._arrays)] != self._checksums

    def restore(self) -> bool:
        """Put back what was there at the `start`. False if something cannot be, such as a large array."""
        for undo in self._undo:
            undo()
        return self.holds()


class _OpaqueError(Exception):
    pass


def is_fixed(obj: Any) -> bool:
    """Whether a watch ignores changes inside `obj`: it cannot change, or is followed in another way."""
    if (
        type(obj) in _FIXED
        or type(obj).__module__ in _VALUES
        or isinstance(obj, live.loaded_types(("numpy.random", "Generator")))
    ):
        return True
    return isinstance(obj, (*live.types(), *live.loaded_types(("numpy", "ndarray")))) and bool(
        live.key_of(obj)
    )


def has_only_references(cls: type) -> bool:
    """False for an extension type, though those of pybind11 and the like have the flags of Python's."""
    return all(
        base in _ONLY_REFERENCES
        or (
            classes.is_written_in_python(base)
            and type(vars(base).get("__new__")) is not types.BuiltinFunctionType
        )
        for base in cls.__mro__
    )


def is_writable(array: Any) -> bool:
    """Through itself or what it is a view of. One that owns its data can be made writable at any time."""
    while hasattr(array, "base"):  # `as_strided` puts an object with no flags in between.
        if hasattr(array, "flags") and (array.flags.writeable or array.flags.owndata):
            return True
        array = array.base
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(array) as buffer:
        return not buffer.readonly
    return False


def _checksum(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.nbytes and blobs.data_key(blobs.array_bytes(array))


def _held_by(obj: Any) -> list[Any]:
    if type(obj).__dictoffset__:
        vars(obj)  # Python may not have made the dict yet.
    return [*gc.get_referents(obj), *(obj if isinstance(obj, dict) else ())]


def _identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _saved_array(array: Any) -> Callable[[], None]:
    copy = array.copy()

    def undo() -> None:
        if array.flags.writeable and array.shape == copy.shape:
            array[...] = copy

    return undo


def _saved(holder: Any) -> Callable[[], None]:
    """A function that gives `holder` its present contents again. It runs none of the user's code."""
    base: Any = next((each for each in _MUTABLE if isinstance(holder, each)), None)
    fields = [(field, _read(field, holder)) for field in _fields(type(holder))]

    def items() -> list[Any]:
        if isinstance(holder, dict):
            return [*itertools.chain.from_iterable(base.items(holder))]
        return [*base.__iter__(holder)] if base else []

    before = items()

    def undo() -> None:
        for field, value in fields:
            if _read(field, holder) is not value:
                with contextlib.suppress(AttributeError, TypeError):
                    field.__delete__(holder) if value is ABSENT else field.__set__(holder, value)
        if _identical(items(), before):
            return
        if isinstance(holder, dict):
            # Other threads may be reading it, so it is emptied only if the order of its keys needs that.
            keys, kept = before[::2], set(before[::2])
            for key in [key for key in base.keys(holder) if key not in kept]:
                base.__delitem__(holder, key)
            if not _identical([*base.keys(holder)], keys):
                base.clear(holder)
            for key, value in zip(keys, before[1::2], strict=True):
                base.__setitem__(holder, key, value)
        else:
            base.clear(holder)
            (base.update if base is set else base.extend)(holder, before)

    return undo


_MUTABLE = collections.OrderedDict, dict, list, set, collections.deque


def _fields(cls: type) -> list[Any]:
    """The descriptors of what an instance holds outside its `__dict__`."""
    if cls is types.CellType:
        return [vars(cls)["cell_contents"]]
    if cls is types.FunctionType:
        return [vars(cls)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")]
    own = (vars(base).values() for base in cls.__mro__ if "__slots__" in vars(base))
    return [each for values in own for each in values if type(each) is types.MemberDescriptorType]


def _read(field: Any, holder: object) -> Any:
    try:
        return field.__get__(holder)
    except (AttributeError, ValueError):
        return ABSENT


def _hold(value: object) -> Callable[[], object]:
    """Weakly where possible, since the value may lead back to the wrapper and keep it alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _variables(function: types.FunctionType, global_names: tuple[str, ...]) -> list[object]:
    values = [*map(function.__globals__.get, global_names, _ALWAYS_ABSENT)]
    values += (function.__code__, function.__defaults__, function.__kwdefaults__)
    return values + gc.get_referents(*function.__closure__ or ())


def _is_bound_to(reference: Any, global_names: tuple[str, ...], held: list[Callable[[], object]]) -> bool:
    function = reference()
    if function is None:  # It was made only for pickling.
        return True
    now = _variables(function, global_names)
    return len(now) == len(held) and all(map(_is_held, now, held))


def _has(cls: Any, name: str, held: Callable[[], object]) -> bool:
    return cls() is None or _is_held(vars(cls()).get(name, ABSENT), held)


def _is_held(value: object, held: Callable[[], object]) -> bool:
    """A dead reference reads None, which is not the None that may have replaced its object."""
    return value is held() and not (value is None and isinstance(held, weakref.ref))


def _is_named(name: names.Name, held: Callable[[], object]) -> bool:
    return names.is_importable(name[0]) and names.look_up(*name) is held()
