"""One value of the driver's state, pickled, with a quick way to tell that it has not changed since."""

import functools
import io
import logging
import mmap
import pickle
import sys
import types
import weakref
from typing import Any

from safeexec._errors import SendError
from safeexec._serialize import names
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.inspecting import watch as watches
from safeexec._serialize.inspecting.watch import ABSENT, Watch
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import blobs, classification
from safeexec._serialize.pickling.classification import Kind
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.pickling.pickler import Pickler, Purpose
from safeexec._serialize.reducers import classes, functions, jits, live, objects, unsendable
from safeexec._system.framing import Chunk
from safeexec._system.tables import LRU

# These are never sent, though some could be pickled, since they belong to one process.
_RESOURCES = (io.IOBase, logging.Handler, mmap.mmap, weakref.finalize)

#: On a worker, by id: each task's copy of a generator, and the key that it has on the driver.
drivers_keys: LRU[int, tuple[object, bytes]] = LRU(1024)


def home(function: types.FunctionType) -> str | None:
    """The module of the user's whose globals `function` uses."""
    module: Any = function.__globals__.get("__name__")
    return module if names.is_users(module) and vars(sys.modules[module]) is function.__globals__ else None


def definition_in(obj: Any) -> Any:
    """What a variable's name leads to. For a static method that is its function."""
    return obj.__func__ if type(obj) is staticmethod else obj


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
        self._defined = definition_in(defined)
        self.by_name: set[int] = set()
        self.inner: list[Value] = []
        self.jits: list[Any] = []

    def sends_live(self, obj: Any) -> bool:
        return True

    def _attributes(self, array: Any) -> dict[str, Any]:
        """There is no second try here, and one such as a lock must not keep the data from being sent."""
        attributes = super()._attributes(array)
        return unsendable.replaced(attributes, object_parts.can_send_itself, type(array).__qualname__)

    def _reduce_live(self, obj: Any, key: bytes | None) -> Any:
        copied = drivers_keys.get(id(obj))
        return super()._reduce_live(obj, copied[1] if copied else key)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Value:  # It arrives as its bytes, for the receiver to load when it needs to.
            self.inner.append(obj)
            return bytes, (obj.data,)
        kind, name = classification.classify(obj)
        if obj is self._defined or (name and self._lies_in_defined_class(name)):
            return self._define(obj, kind)
        if kind is Kind.OBJECT and _is_library_singleton(obj):
            name = names.library_name_of(obj)
            self.by_name.add(id(obj))
            return names.resolve, name
        if name:
            self.by_name.add(id(obj))
        elif kind is Kind.WRAPPER or jits.is_checkpoint(obj):
            self.jits.append(obj)
        elif kind in (Kind.OBJECT, Kind.ARRAY) and _is_resource(obj):
            raise SendError(f"a {type(obj).__name__} belongs to one process")
        elif type(obj) is memoryview:  # cloudpickle would make it `bytes`.
            parts = obj.tobytes(), obj.readonly, obj.format, obj.shape
            _memory_view(*parts)  # Not every format can be made again.
            return _memory_view, parts
        return super().reducer_override(obj)

    def _lies_in_defined_class(self, name: names.Name) -> bool:
        cls = self._defined
        return (
            isinstance(cls, type) and name[0] == cls.__module__ and name[1].startswith(f"{cls.__qualname__}.")
        )

    def _define(self, obj: Any, kind: Kind) -> Any:
        if kind is Kind.WRAPPER or jits.is_checkpoint(obj):
            self.jits.append(obj)
        if kind is Kind.FUNCTION:
            return self.reduce_function(obj)
        if kind is Kind.CLASS:
            return self.reduce_class(obj)
        if kind is Kind.WRAPPER:
            return jits.take_apart(obj, str(jits.kind_of(obj))).reduce()
        if type(obj) is objects.MEMOISED_TYPE:
            return objects.reduce_memoised(obj)
        raise SendError("it is known only by its name")


def _memory_view(data: bytes, is_read_only: bool, item: Any, shape: Any) -> memoryview:
    return memoryview(data if is_read_only else bytearray(data)).cast(item, shape)


def _is_library_singleton(obj: object) -> bool:
    """Such as `os.environ`, which a module may have imported by name."""
    cls = type(obj)
    if not cls.__dictoffset__ or live.is_generator(obj) or not names.is_library(cls.__module__):
        return False
    name = names.library_name_of(obj)
    return name is not None and names.is_library(name[0])


def _is_resource(obj: Any) -> bool:
    numpy, obj = sys.modules.get("numpy"), obj.obj if type(obj) is memoryview else obj
    if numpy and isinstance(obj, numpy.ndarray) and live.mapped_root(obj) is not None:
        return False
    while numpy and isinstance(obj, numpy.ndarray):
        if type(obj := obj.base) is mmap.mmap:
            try:
                obj.size()
            except OSError:  # It maps no file, so it is memory like any other.
                return False
    return isinstance(obj, _RESOURCES) or isinstance(getattr(type(obj), "__del__", None), types.FunctionType)


def _pickle(obj: object, *, define: bool) -> tuple[_ValuePickler, bytes]:
    pickler = _ValuePickler(obj if define else ABSENT)
    data = pickler.stream(obj)
    if views := pickler.views():
        pickler = _ValuePickler(obj if define else ABSENT)
        data = pickler.stream(obj, (), views)
    return pickler, data


def key_of(obj: object, *, define: bool = False) -> bytes | None:
    """What `Value(obj).key` would be."""
    try:
        return blobs.data_key(_pickle(obj, define=define)[1])
    except Exception:
        return None


def load(data: Chunk) -> Any:
    return context.Load({}).run(data)


class Value:
    """`obj` as it is now. `data` and `key` are None if it cannot be pickled, and then `error` says why.

    Args:
        define: Pickle `obj` itself, though importing its name would give it.
        on_driver: Whether the watch also covers what names lead to, and the files that are mapped.
    """

    def __init__(self, obj: Any, *, define: bool = False, on_driver: bool = True) -> None:
        self.obj = obj
        self.data: bytes | None = None
        self.key: bytes | None = None
        self.error = ""
        self.watch = Watch()
        self.mentions: list[Mention] = []
        self.functions: list[tuple[str, types.CodeType]] = []  # those that use the globals of a user's module
        self.live: dict[bytes, Any] = {}
        self.held_functions: list[types.FunctionType] = []  # all that travel in it
        self.jits: list[Any] = []  # and whatever else in it keeps traces
        self.pickled: set[int] = set()  # the ids of the objects in `data`
        self.has_library_objects = False
        self.is_linked = False  # whether it holds the user's code, or names any
        try:
            pickler, self.data = _pickle(obj, define=define)
        except Exception as error:
            self.error = str(error).partition("\n")[0][:200]
        else:
            contents = pickler.contents
            self.key, self.jits = blobs.data_key(self.data), pickler.jits
            self.mentions, self.live = contents.mentions(), contents.live
            self.held_functions = contents.functions
            self.functions = [(m, each.__code__) for each in contents.functions if (m := home(each))]
            for name in {name for name, _ in contents.named if on_driver}:
                self.watch.entry(_named, name)
            for key, each in self.live.items():
                if on_driver and key.startswith(live.FILE):
                    self.watch.probe(functools.partial(live.key_of, each))
            self.is_linked = bool(
                contents.named or contents.functions or any(v.is_linked for v in pickler.inner)
            )
            for inner in pickler.inner:
                self.mentions += inner.mentions
                self.functions += inner.functions
                self.live |= inner.live
                self.watch.include(inner.watch)
            skipped = pickler.by_name | set(map(id, (*pickler.inner, *self.live.values())))
            memo = pickler.memo.copy()
            self.pickled = memo.keys() - skipped
            pickled = (each for _, each in memo.values() if id(each) not in skipped)
            if [each for each in pickled if not self._watch(each)]:
                self.watch.probe(functools.partial(key_of, obj, define=define))
        self.watch.start()

    def _watch(self, obj: Any) -> bool:
        """False if only pickling `obj` again shows whether it has changed."""
        cls, watch = type(obj), self.watch
        watch.donation(obj)
        if cls in (tuple, frozenset, pickle.PickleBuffer) or watches.is_fixed(obj):
            return True
        if isinstance(obj, type):
            if classes.is_written_in_python(obj):
                watch.items(vars(obj).values())
            return True
        if classification.classify(obj)[0] is Kind.ARRAY and not obj.dtype.hasobject:
            watch.array(obj)
            return True
        self.has_library_objects |= classes.is_written_in_python(cls) and names.is_library(cls.__module__)
        attributes = getattr(obj, "__dict__", None) if cls.__dictoffset__ else None
        if isinstance(attributes, dict):
            watch.contents(attributes)
        if cls is types.FunctionType:
            self._watch_function(obj)
        elif watches.has_only_references(cls):
            watch.contents(obj)
            return _is_constant(obj) or not _pickles_itself(cls)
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
