"""A function and its arguments, pickled for a worker."""

import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from safeexec import _state
from safeexec._compat import dask, loky
from safeexec._protocol import inputs, logs, plain
from safeexec._serialize import names
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.pickling import blobs, views
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import KEY, LIBRARY, Mention, package_of
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import jits, live
from safeexec._state import mapped_files, nnx_updates
from safeexec._state.variables.invocation import Contents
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
        self.state_header, state_blobs, self._files = self.state.for_task(
            pickled, initialized, 0 if is_initializer else count, mapped
        )
        self.mutable |= bool(mapped and kwargs)  # Each call may write to what its arguments are cut from.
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
        found_plain = None if aliases or not _is_named(fn) else self._pickle_plain((fn, args, kwargs), engine)
        self.plain = found_plain is not None
        if found_plain is not None:
            return found_plain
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
        self.name = self.label = jits.label(fn)
        if self.jits:
            self.label = f"{next(iter(pickler.wrappers.values()))} {blobs.digest(*self.jits).hex()[:6]}"
        found_in = pickler.contents
        if found_in.held or found_in.handles:
            serializer.originals[nnx_updates.ROOTS] = [("fn", fn), ("args", args), ("kwargs", kwargs)]
        sent = Sent(found_in.functions, found_in.classes) if found_in.functions or found_in.classes else None
        if "." in self.name:  # A method that is called through its class.
            serializer.mentions[None, self.name.rpartition(".")[2]] = False

        def end_with(note: Alias) -> None:
            self.stream = pickler.extended(note)

        call = fn, args, kwargs
        return Contents(call, serializer.mentions, serializer.live, sent, serializer, pickler.memo, end_with)

    def _pickle_plain(self, call: tuple[Any, Any, dict[str, Any]], engine: object) -> Contents | None:
        """For a function that can be imported, in a fraction of the time. None unless its data is plain."""
        fn, args, kwargs = call
        self.name = self.label = fn.__qualname__
        module = fn.__module__ or ""
        mention = (module, self.name) if names.is_users(module) else (package_of(module), LIBRARY)
        mentions: dict[Mention, bool] = {mention: False}
        if plain.ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
            with contextlib.suppress(pickle.PicklingError):
                self.stream = pickle.dumps(call, 5)
                return Contents(call, mentions)
        if loky.job_reducers(engine) or (pickled := plain.dumps_call(call)) is None:
            return None
        self.stream, memo = pickled
        held = [obj for _, obj in memo.values()]
        keys = [*filter(live.may_be_keys, held)]
        if views.among([*filter(plain.is_array, held)], memo.keys) or any(map(live.split_keys.get, keys)):
            return None
        return Contents(call, mentions | ({(None, KEY): False} if keys else {}), memo=memo)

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


def _is_named(fn: Any) -> bool:
    """Whether the standard pickler sends it rightly, by its name."""
    cls = type(fn)
    if cls is types.BuiltinFunctionType:
        return type(fn.__self__) is types.ModuleType
    if cls is type:
        return fn.__module__ == "builtins" and names.name_of(fn) is not None
    return cls is types.FunctionType and names.name_of(fn) is not None and not jits.kind_of(fn)
