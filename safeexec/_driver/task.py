"""A call on its way to a worker, and the reply on its way into the future."""

import contextlib
import pickle
import time
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from safeexec._driver.futures import TaskFuture
from safeexec._errors import LoadError, RemoteError, RemoteTraceback, SafeExecError, VersionError
from safeexec._protocol import jax_settings, messages
from safeexec._serialize import anatomy, blob_cache, blobs, names, wrappers
from safeexec._serialize.blobs import Blob
from safeexec._serialize.pickler import Purpose
from safeexec._serialize.serializer import Serializer
from safeexec._system import this_process
from safeexec._system.framing import Chunk
from safeexec._telemetry.stats import Ledger, Usage

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


class Ended(NamedTuple):
    """How one call of several ended."""

    value: Any
    error: BaseException | None


class Call:
    """A function and its arguments, pickled as they are now, with the settings now in force."""

    buffers: Sequence[memoryview] = ()
    # Results name these classes without describing them, so they must outlive the task.
    classes: Sequence[type] = ()
    originals: Mapping[bytes, Any] | None = None  # what results may name by key
    mutable = has_programs = False

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.blobs: tuple[Blob, ...] = ()
        self.plain = _is_plain(fn, args, kwargs)
        if self.plain:
            try:
                self.stream = pickle.dumps((fn, args, kwargs), 5)
            except pickle.PicklingError:
                self.plain = False
            self.label = fn.__qualname__
            self.route: Hashable = self.label
        if not self.plain:
            self._pickle(fn, args, kwargs)
        self.settings = jax_settings.current()
        self.reducers = jax_settings.shipped_reducers()
        if self.settings:
            self.blobs += self.settings.blobs
        if self.reducers:
            self.blobs += (self.reducers,)

    def _pickle(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        serializer = Serializer(Purpose.TASK)
        try:
            pickler, self.stream = serializer.pickle((fn, args, kwargs), out_of_band=True)
        except Exception as error:
            raise anatomy.send_error([("fn", fn), ("args", args), ("kwargs", kwargs)], error) from error
        self.buffers, self.classes, self.originals = pickler.buffers, serializer.classes, serializer.originals
        self.blobs = tuple(pickler.blobs.values())
        self.mutable = pickler.mutable or not (type(fn) is types.FunctionType or wrappers.kind_of(fn))
        self.has_programs = bool(pickler.programs)
        self.label = program_label(fn, pickler.programs)
        self.route = tuple(pickler.programs) or self.label

    def request(self, owner: bytes, scratch: str | None, mode: messages.Mode, batch: Any) -> list[Chunk]:
        fields = (
            this_process.token(),
            owner,
            scratch,
            self.settings.header if self.settings else None,
            self.reducers.key if self.reducers else None,
            [blob.key for blob in self.blobs],
            [not buffer.readonly for buffer in self.buffers],
            int(mode),
            self.mutable,
            self.plain,
        )
        return messages.pack(fields, [self.stream, pickle.dumps(batch, 5) if batch else b"", *self.buffers])


def _is_plain(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the standard pickler would do, which takes a fraction of the time."""
    if not (IMMUTABLE.issuperset(map(type, args)) and IMMUTABLE.issuperset(map(type, kwargs.values()))):
        return False
    cls = type(fn)
    if cls is types.BuiltinFunctionType:
        return type(fn.__self__) is types.ModuleType
    if cls is type:
        return fn.__module__ == "builtins" and names.name_of(fn) is not None
    return cls is types.FunctionType and names.name_of(fn) is not None and not wrappers.kind_of(fn)


def program_label(fn: object, programs: dict[bytes, str]) -> str:
    if not programs:
        return wrappers.label(fn)
    return f"{next(iter(programs.values()))} {blobs.digest(*programs).hex()[:6]}"


class Task:
    """Owns a request until its future has ended."""

    __slots__ = (
        *("future", "request", "blobs", "route", "has_programs", "label", "bytes_sent", "size", "created"),
        *("deaths", "was_missed", "_settings", "_classes", "_originals", "_mode", "_ledger"),
    )

    def __init__(
        self,
        future: TaskFuture[Any],
        call: Call,
        request: Any,
        size: int,
        mode: messages.Mode,
        ledger: Ledger,
    ) -> None:
        self.future = future
        self.request = request  # in the form that the dispatcher chose
        self.blobs, self.route, self.has_programs = call.blobs, call.route, call.has_programs
        self.label = call.label
        self.bytes_sent = 0
        self.size = size
        self.created = time.perf_counter()
        self.deaths = 0
        self.was_missed = False
        self._settings, self._classes, self._originals = call.settings, call.classes, call.originals
        self._mode, self._ledger = mode, ledger

    def read(self, message: Chunk) -> "Answer":
        header, frames = messages.unpack(message)
        if header is None:
            raise VersionError(
                f"The driver runs {messages.versions()} but a worker runs {messages.sender(message)}. "
                "Start the workers from the same environment as the driver."
            )
        return Answer(messages.Reply._make(header), frames, self._originals)

    def settle(self, answer: "Answer") -> None:
        """End the future with the outcome in `answer`, whatever goes wrong on the way."""
        try:
            self._record(answer.reply)
            ended = self._load(answer)
        except BaseException as error:
            self.fail(error)
            return
        self.request = None
        if self._mode != messages.Mode.CALL:
            self.future.succeed((ended, answer.reply.seconds))
        elif ended[0].error is None:
            self.future.succeed(ended[0].value)
        else:
            self.future.fail(ended[0].error)

    def fail(self, error: BaseException) -> None:
        self.request = None
        self.future.fail(error)

    def _record(self, reply: messages.Reply) -> None:
        settings, outcomes = self._settings, reply.outcomes or ()
        waited = max(0.0, time.perf_counter() - self.created - reply.seconds)
        ran = max(0.0, reply.seconds - reply.build_seconds)
        usage = Usage(len(outcomes), reply.traces, 0, self.bytes_sent, waited, reply.build_seconds, ran)
        self._ledger.record(
            reply.worker, self.label, usage, reply.builds, settings.snapshot if settings else None
        )

    def _load(self, answer: "Answer") -> list[Ended]:
        settings, outcomes = self._settings, answer.reply.outcomes or ()
        atoms = [Ended(value, None) for kind, value in outcomes if kind == messages.Outcome.ATOM]
        if len(atoms) == len(outcomes):
            return atoms
        with settings.applied() if settings else contextlib.nullcontext():
            return [answer.load(kind, content) for kind, content in outcomes]


class Answer(NamedTuple):
    reply: messages.Reply
    frames: list[Any]
    originals: Mapping[bytes, Any] | None

    def load(self, kind: int, content: Any) -> Ended:
        if kind == messages.Outcome.ATOM:
            return Ended(content, None)
        if kind == messages.Outcome.FAILURE:
            return Ended(None, self._exception(messages.Failure(*content)))
        try:
            return Ended(self._unpickle(content), None)
        except SafeExecError as error:
            return Ended(None, error)
        except BaseException as error:
            failure = LoadError(
                f"The task succeeded, but its result cannot be loaded on the driver: "
                f"{type(error).__name__}: {error}. Return plainer data, or install what it needs."
            )
            failure.__cause__ = error
            return Ended(None, failure)

    def _unpickle(self, fields: tuple[Any, ...]) -> Any:
        start, blob_frames, writable = messages.Parcel(*fields)
        middle = start + 1 + blob_frames
        buffers = messages.buffers(self.frames[middle : middle + len(writable)], writable)
        return blob_cache.shared().load(
            self.frames[start], self.frames[start + 1 : middle], buffers, self.originals or {}
        )

    def _exception(self, failure: messages.Failure) -> BaseException:
        chain: list[BaseException] = []
        with contextlib.suppress(Exception):
            for fields in failure.chain:
                link = self._unpickle(fields)
                if not isinstance(link, BaseException):
                    break
                chain.append(link)
        chain = chain or [RemoteError(f"{failure.summary} (its class cannot be rebuilt on the driver)")]
        remote = RemoteTraceback(f"on worker {self.reply.worker}\n{failure.traceback.rstrip()}")
        for error, cause in zip(chain, [*chain[1:], remote], strict=True):
            BaseException.__setattr__(error, "__cause__", cause)
        return chain[0]
