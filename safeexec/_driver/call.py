"""A function and its arguments, pickled for a worker."""

import functools
import pickle
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from safeexec import _state
from safeexec._compat import dask, loky
from safeexec._protocol import inputs, logs, plain
from safeexec._serialize import names
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import LIBRARY, package_of
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import jits
from safeexec._state import mapped_files, nnx_updates
from safeexec._state.capture import Contents
from safeexec._state.variables.script import Sent
from safeexec._system.framing import Chunk

# A longer stream is split, so that its middle can be shared with other tasks.
_LONG_STREAM, _PICKLE_FRAME = 1 << 19, 1 << 16


class Call:
    """A function and its arguments as they are now, with the driver's state."""

    buffers: Sequence[memoryview] = ()
    # Results name these classes without describing them, so they must outlive the task.
    classes: Sequence[type] = ()
    originals: Mapping[bytes, Any] = types.MappingProxyType({})  # what results may name by key
    inputs: Sequence[Any] = ()  # the dask futures among the arguments
    handles: Sequence[Any] = ()  # kept alive, so that their data is freed only after the task
    jits: tuple[bytes, ...] = ()  # their keys
    blobs: tuple[Blob, ...] = ()
    mutable = False
    #: Without arguments, as for a `map`: the ids of the containers and arrays in the reach of `fn`.
    held_ids: Collection[int] = ()

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        given: _state.DriverState | None,
        initialized: _state.PoolInitializer | None = None,
        engine: object = None,
        *,
        count: int = 1,
        mapped: Sequence[Iterable[Any]] = (),
        is_initializer: bool = False,
    ) -> None:
        """It serves `count` calls of a `map` over `mapped`, each of which gets random numbers of its own."""
        self.state = given or _state.current()
        pickled = functools.partial(self._pickle, fn, args, kwargs, engine)
        self.state_header, state_blobs, self._files, variable_ids = self.state.for_task(
            pickled, initialized, 0 if is_initializer else count, mapped
        )
        if variable_ids and not (args or kwargs):
            self.held_ids = {*self.held_ids, *variable_ids} if self.held_ids else variable_ids
        self.log_levels = logs.levels.blob()
        self.blobs += (*state_blobs, self.log_levels)

    def _pickle(
        self,
        fn: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        engine: object,
        aliases: Sequence[Alias],
    ) -> Contents:
        self.plain = _is_plain(fn, args, kwargs)
        if self.plain:
            try:
                self.stream = pickle.dumps((fn, args, kwargs), 5)
            except pickle.PicklingError:
                self.plain = False
            else:
                self.name = self.label = fn.__qualname__
                module = fn.__module__ or ""
                is_users = names.is_users(module)
                return Contents(
                    (fn, args, kwargs),
                    {(module, self.name) if is_users else (package_of(module), LIBRARY): False},
                )
        serializer = Serializer(Purpose.TASK)
        found: dict[Any, int] = {}

        def reduce_dask_future(future: Any) -> tuple[Any, ...]:
            return inputs.value, (found.setdefault(future, len(found)),)

        extra = loky.job_reducers(engine)
        if "distributed" in sys.modules:
            extra[dask.FUTURE] = lambda: reduce_dask_future
        try:
            pickler, self.stream = serializer.pickle(
                (fn, args, kwargs), aliases, out_of_band=True, extra_reducers=extra
            )
        except Exception as error:
            raise object_parts.send_error([("fn", fn), ("args", args), ("kwargs", kwargs)], error) from error
        self.buffers, self.classes, self.originals = pickler.buffers, serializer.classes, serializer.originals
        self.blobs, self.inputs, self.jits = (
            tuple(pickler.blobs.values()),
            list(found),
            tuple(pickler.wrappers),
        )
        self.handles = serializer.handles
        self.mutable = pickler.mutable or not (type(fn) is types.FunctionType or jits.kind_of(fn))
        if self.mutable and not (args or kwargs):
            held = pickler.memo.copy().items()
            self.held_ids = {
                n for n, (_, obj) in held if type(obj) in (list, dict, set) or plain.is_array(obj)
            }
        self.name = self.label = jits.label(fn)
        if self.jits:
            self.label = f"{next(iter(pickler.wrappers.values()))} {blobs.digest(*self.jits).hex()[:6]}"
        found_in = pickler.contents
        if found_in.held or found_in.handles:
            serializer.originals[nnx_updates.ROOTS] = [("fn", fn), ("args", args), ("kwargs", kwargs)]
        sent = Sent(found_in.functions, found_in.classes) if found_in.functions or found_in.classes else None
        if "." in self.name:  # A method that is called through its class.
            serializer.mentions[None, self.name.rpartition(".")[2]] = False
        return Contents(
            (fn, args, kwargs), serializer.mentions, serializer.live, sent, serializer, pickler.memo
        )

    def spare_blob(self, key: bytes) -> Blob:
        """One that a worker has asked for: the contents of a mapped file that it cannot see."""
        return next(mapped_files.spare_blob(*each) for each in self._files if each[0].spare == key)

    @property
    def route(self) -> Hashable:
        """Equal for calls that are best run by the same worker."""
        return self.jits or self.label

    def split_stream(self) -> tuple[Chunk, Chunk | None, Chunk]:
        """The stream's head, its middle if it is long, and its tail.

        Arguments that vary are usually small, and stand before or after a large one, in pickle's first or
        last frame. The middle is then the same from task to task.
        """
        if len(self.stream) < _LONG_STREAM:
            return self.stream, None, b""
        is_framed = self.stream[2:3] == pickle.FRAME
        start = 11 + int.from_bytes(self.stream[3:11], "little") if is_framed else 0
        end = start + ((len(self.stream) - start) // _PICKLE_FRAME - 2) * _PICKLE_FRAME
        return self.stream[:start], memoryview(self.stream)[start:end], self.stream[end:]


def _is_plain(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the standard pickler would do, which takes a fraction of the time."""
    cls = type(fn)
    if cls is types.BuiltinFunctionType:
        is_named = type(fn.__self__) is types.ModuleType
    elif cls is type:
        is_named = fn.__module__ == "builtins" and names.name_of(fn) is not None
    else:
        is_named = cls is types.FunctionType and names.name_of(fn) is not None and not jits.kind_of(fn)
    return is_named and all(map(_is_atom, (*args, *kwargs.values())))


def _is_atom(value: object) -> bool:
    return type(value) in plain.ATOMS
