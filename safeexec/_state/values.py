"""One value of the driver's state, pickled, with a quick way to tell that it has not changed since."""

import collections
import contextlib
import functools
import gc
import io
import itertools
import logging
import mmap
import operator
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from safeexec._errors import SendError
from safeexec._protocol import plain
from safeexec._serialize import names
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import blobs, kinds
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.pickling.kinds import Kind
from safeexec._serialize.pickling.pickler import Pickler, Purpose
from safeexec._serialize.reducers import classes, functions, objects, wrappers
from safeexec._system.framing import Chunk

ABSENT: Any = object()

# They belong to one process, even where pickle would take them.
_RESOURCES = (io.IOBase, logging.Handler, mmap.mmap, weakref.finalize)
_INERT = (*kinds.ATOMS - {bytearray}, tuple, frozenset, types.CodeType, types.ModuleType, logging.Logger)
# The collector is shown everything that these hold.
_TRANSPARENT = (
    *(object, dict, list, set, collections.deque, collections.OrderedDict, collections.defaultdict),
    *(types.SimpleNamespace, types.MappingProxyType, functools.partial, property),
)

Reader = Callable[[Any, Any], Any]


class Watch:
    """Notices a rebinding or a change in place, mostly by comparing identities in one pass."""

    def __init__(self) -> None:
        self._readers: list[Reader] = []
        self._keys: list[Any] = []
        self._holders: list[Any] = []
        self._views: list[Iterable[Any]] = []
        self._probes: list[Callable[[], Any]] = []
        self._seen: list[Any] = []
        self._probed: list[Any] = []

    def entry(self, read: Reader, key: Any) -> None:
        """Watch which object `read(key, ABSENT)` gives."""
        self._readers.append(read)
        self._keys.append(key)

    def contents(self, holder: object) -> None:
        """Watch which objects `holder` refers to."""
        self._holders.append(holder)
        if isinstance(holder, dict):
            self._views.append(holder)  # The collector is not shown keys that are strings.

    def items(self, view: Iterable[Any]) -> None:
        self._views.append(view)

    def probe(self, measure: Callable[[], Any]) -> None:
        """Watch the value of `measure()`."""
        self._probes.append(measure)

    def include(self, other: "Watch") -> None:
        self._readers += other._readers
        self._keys += other._keys
        self._holders += other._holders
        self._views += other._views
        self._probes += other._probes

    def __bool__(self) -> bool:
        return any((self._readers, self._holders, self._views, self._probes))

    def start(self) -> None:
        self._seen, self._probed = self._read(), [measure() for measure in self._probes]

    def _read(self) -> list[Any]:
        found = gc.get_referents(*self._holders)
        found += map(operator.call, self._readers, self._keys, itertools.repeat(ABSENT))
        found += itertools.chain.from_iterable(self._views)
        return found

    def holds(self) -> bool:
        found = self._read()
        same = len(found) == len(self._seen) and all(map(operator.is_, found, self._seen))
        return same and list(map(operator.call, self._probes)) == self._probed


def home(function: types.FunctionType) -> str | None:
    """The module of the user's whose globals `function` uses."""
    module: Any = function.__globals__.get("__name__")
    return module if names.is_users(module) and vars(sys.modules[module]) is function.__globals__ else None


def is_generator(obj: object) -> bool:
    """Whether `obj` draws random numbers."""
    numpy = sys.modules.get("numpy.random")
    return isinstance(obj, (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())))


class _Inline:
    """Keeps everything in one stream, and lets the functions of the user's modules use those as globals."""

    purpose = Purpose.STORAGE

    def blob(self, wrapper: object) -> None:
        return None

    def function_key(self, function: types.FunctionType) -> tuple[None, bool]:
        return None, False

    def captures(self, function: types.FunctionType) -> functions.Captures:
        held, module = functions.captures(function), home(function)
        return held._replace(library=module, globals={}) if module else held

    def object_key(self, obj: object) -> None:
        return None

    def constant(self, array: Any) -> None:
        return None


class _ValuePickler(Pickler):
    def __init__(self, defined: object) -> None:
        super().__init__(_Inline(), _Inline())
        self._defined = defined
        self.by_name: set[int] = set()
        self.has_jit = False

    def reducer_override(self, obj: Any) -> Any:
        kind, name = kinds.classify(obj)
        if obj is self._defined or (name and self._lies_in_defined_class(name)):
            return self._define(obj, kind)
        if kind is Kind.OBJECT and _is_library_singleton(obj):
            name = names.library_name_of(obj)
            self.by_name.add(id(obj))
            return names.resolve, name
        if name:
            self.by_name.add(id(obj))
        elif kind is Kind.WRAPPER:
            self.has_jit = True
        elif kind in (Kind.OBJECT, Kind.ARRAY) and _is_resource(obj):
            raise SendError(f"a {type(obj).__name__} belongs to one process")
        return super().reducer_override(obj)

    def _lies_in_defined_class(self, name: names.Name) -> bool:
        cls = self._defined
        return (
            isinstance(cls, type) and name[0] == cls.__module__ and name[1].startswith(f"{cls.__qualname__}.")
        )

    def _define(self, obj: Any, kind: Kind) -> Any:
        if kind is Kind.FUNCTION:
            return self.reduce_function(obj)
        if kind is Kind.CLASS:
            return self.reduce_class(obj)
        if kind is Kind.WRAPPER:
            self.has_jit = True
            return wrappers.take_apart(obj, str(wrappers.kind_of(obj))).reduce()
        if type(obj) is objects.MEMOISED_TYPE:
            return objects.reduce_memoised(obj)
        raise SendError("it is known only by its name")


def _is_library_singleton(obj: object) -> bool:
    """Such as `os.environ`, which a module may have imported by name."""
    cls = type(obj)
    if not cls.__dictoffset__ or is_generator(obj) or not names.is_library(cls.__module__):
        return False
    name = names.library_name_of(obj)
    return name is not None and names.is_library(name[0])


def _is_resource(obj: Any) -> bool:
    numpy = sys.modules.get("numpy")
    while numpy and isinstance(obj, numpy.ndarray):
        obj = obj.base
    return isinstance(obj, _RESOURCES) or isinstance(getattr(type(obj), "__del__", None), types.FunctionType)


def key_of(obj: object, *, define: bool = False) -> bytes | None:
    """What `Value(obj).key` would be."""
    try:
        return blobs.data_key(_ValuePickler(obj if define else ABSENT).stream(obj))
    except Exception:
        return None


def load(data: Chunk) -> Any:
    return context.Load({}).run(data)


class Value:
    """`obj` as it is now. `data` and `key` are None if it cannot be pickled, and then `error` says why.

    Args:
        define: Pickle `obj` itself, though importing its name would give it.
    """

    def __init__(self, obj: Any, *, define: bool = False) -> None:
        self.obj = obj
        self.data: bytes | None = None
        self.key: bytes | None = None
        self.error = ""
        self.watch = Watch()
        self.mentions: list[Mention] = []
        self.functions: list[tuple[str, types.CodeType]] = []  # those that use the globals of a user's module
        self.has_jit = False
        pickler = _ValuePickler(obj if define else ABSENT)
        try:
            self.data = pickler.stream(obj)
        except Exception as error:
            self.error = str(error).partition("\n")[0][:200]
        else:
            self.key, self.has_jit = blobs.data_key(self.data), pickler.has_jit
            self.mentions = pickler.contents.mentions()
            self.functions = [(m, each.__code__) for each in pickler.contents.functions if (m := home(each))]
            for name in {name for name, _ in pickler.contents.named}:  # A reload gives it to another object.
                self.watch.entry(_named, name)
            pickled = (each for _, each in pickler.memo.copy().values() if id(each) not in pickler.by_name)
            if [each for each in pickled if not self._watch(each)]:
                self.watch.probe(functools.partial(key_of, obj, define=define))
        self.watch.start()

    def _watch(self, obj: Any) -> bool:
        """False if only pickling `obj` again shows whether it has changed."""
        cls, watch = type(obj), self.watch
        if cls in _INERT or cls is pickle.PickleBuffer or is_generator(obj):
            return True
        if isinstance(obj, type):
            if classes.is_written_in_python(obj):
                watch.items(vars(obj).values())
            return True
        if plain.is_array(obj) and not obj.dtype.hasobject:
            if _can_change(obj):
                watch.probe(functools.partial(_checksum, obj))
            return True
        attributes = getattr(obj, "__dict__", None) if cls.__dictoffset__ else None
        if isinstance(attributes, dict):
            watch.contents(attributes)
        if cls is types.FunctionType:
            self._watch_function(obj)
        elif all(base in _TRANSPARENT or classes.is_written_in_python(base) for base in cls.__mro__):
            watch.contents(obj)
            return cls in _TRANSPARENT or _is_constant(obj) or not _pickles_itself(cls)
        return _is_constant(obj)

    def _watch_function(self, function: types.FunctionType) -> None:
        if functions.library_of(function):
            return
        for holder in (function, function.__kwdefaults__, *(function.__closure__ or ())):
            self.watch.contents(holder)
        if not home(function):
            for name in functions.captures(function).globals:
                self.watch.entry(function.__globals__.get, name)


def _named(name: names.Name, _: object) -> object:
    return names.look_up(*name)


def _is_constant(obj: object) -> bool:
    """Whether `obj` has no state besides its attributes, going by the conventions of its kind."""
    cls = type(obj)
    hashes_by_value = cls.__hash__ not in (None, object.__hash__) and not hasattr(cls, "__setitem__")
    is_descriptor = hasattr(cls, "__get__") or cls.__module__.startswith(
        ("typing", "safeexec", "numpy.random")
    )
    return hashes_by_value or callable(obj) or is_descriptor or names.is_jax(cls.__module__) or cls is object


def _pickles_itself(cls: type) -> bool:
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
    return any(isinstance(getattr(cls, hook), types.FunctionType) for hook in hooks)


def _can_change(array: Any) -> bool:
    while plain.is_array(array):
        if array.flags.writeable:
            return True
        array = array.base
    return False


def _checksum(array: Any) -> tuple[Any, ...]:
    with contextlib.suppress(ValueError):  # Its items have no size.
        return array.shape, blobs.data_key(blobs.array_bytes(array))
    return (array.shape,)
