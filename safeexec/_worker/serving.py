"""Serving one request: find its blobs, load it, call it, and report."""

import contextlib
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from safeexec._errors import LoadError, MissingModuleError, SafeExecError
from safeexec._protocol import messages
from safeexec._serialize import blob_cache, context
from safeexec._system import framing, this_process
from safeexec._system.framing import Chunk
from safeexec._telemetry import recording
from safeexec._worker import host, keeping
from safeexec._worker.replies import Outcomes

# A batch that runs longer than this hands the rest back, since its calls are slower than was thought.
BATCH_SECONDS = 0.1

# Plain requests need only the settings, which seldom change.
_last_plain: tuple[list[bytes], dict[bytes, blob_cache.Entry]] = [], {}


def serve(message: Chunk, blobs: Chunk) -> list[Chunk]:
    started = time.perf_counter()
    header, frames = messages.unpack(message)
    if header is None:
        return messages.pack((), [])
    request = messages.Request._make(header)
    activity, outcomes = recording.Activity(), Outcomes()
    entries = _find(request, blobs)
    if entries is not None:
        outer, recording.current.activity = recording.current.activity, activity
        is_worker = request.driver != this_process.token()
        if is_worker:
            recording.running.append(activity)
        here = host.current(is_worker=is_worker)
        try:
            here.enter(request)
            _Job(request, frames, entries, activity, outcomes, here.settings).run()
        except BaseException as error:
            outcomes.add_error(error)
        finally:
            recording.current.activity, activity.before_trace = outer, None
            if is_worker:
                recording.running.remove(activity)
            here.leave()
    reply = (
        this_process.name(),
        None if entries is None else outcomes.entries,
        time.perf_counter() - started,
        activity.traces,
        activity.seconds,
        [tuple(build) for build in activity.builds],
    )
    return messages.pack(reply, outcomes.frames)


def _find(request: messages.Request, blobs: Chunk) -> dict[bytes, blob_cache.Entry] | None:
    """The request's blobs, or None if one is neither here, nor enclosed, nor in the driver's folder."""
    global _last_plain
    keys, entries = _last_plain
    if request.keys == keys:
        return entries
    cache = blob_cache.shared()
    enclosed = cache.receive(framing.unpack(blobs)) if len(blobs) else {}
    entries = {}
    for key in request.keys:
        entry = enclosed.get(key) or cache.find(key) or _read_spooled(request.scratch, key)
        if entry is None:
            return None
        entries[key] = entry
    cache.use(entries, request.owner)
    if request.plain:
        _last_plain = request.keys, entries
    return entries


def _read_spooled(scratch: str | None, key: bytes) -> blob_cache.Entry | None:
    cache = blob_cache.shared()
    try:
        with open(os.path.join(scratch or os.devnull, key.hex()), "rb") as file:
            frames = framing.unpack(file.read())
    except OSError:
        return None
    needs = [
        cache.find(needed) or _read_spooled(scratch, needed) for needed in blob_cache.keys_in(frames[0])[1:]
    ]
    return cache.receive(frames).get(key) if all(needs) else None


def preload(blobs: bytes, owner: bytes) -> None:
    """Take in blobs ahead of the request that needs them."""
    cache = blob_cache.shared()
    if blobs:
        cache.use(cache.receive(framing.unpack(blobs)), owner)


def release(owner: bytes) -> None:
    """Free what only the executor `owner` has used."""

    def unowned(entry: blob_cache.Entry) -> bool:
        was_owned = owner in entry.owners
        entry.owners.discard(owner)
        return was_owned and not entry.owners

    blob_cache.shared().evict(unowned)
    if not len(blob_cache.shared()):
        keeping.forget()


class _Job:
    def __init__(
        self,
        request: messages.Request,
        frames: list[Any],
        entries: dict[bytes, blob_cache.Entry],
        activity: recording.Activity,
        outcomes: Outcomes,
        settings: Callable[[recording.Snapshot | None], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._request, self._entries = request, entries
        self._stream, self._batch, *self._buffers = frames
        self._activity, self._outcomes, self._settings = activity, outcomes, settings
        self._snapshot: recording.Snapshot | None = None

    def run(self) -> None:
        request = self._request
        host.check_jax_version(request)
        if request.jax:
            self._snapshot = self._guard(self._entries[request.jax[2]].value)
        if request.reducers:
            self._outcomes.use_reducers(self._entries[request.reducers].data)
        load_and_call = self._import_and_call if request.plain else self._load_and_call
        if request.mode != messages.Mode.BATCH:
            load_and_call(None, math.inf)
            return
        calls, deadline = pickle.loads(self._batch), time.perf_counter() + BATCH_SECONDS
        # Each call gets a fresh copy of whatever an earlier one could have changed.
        for group in ([call] for call in calls) if request.mutable else [calls]:
            load_and_call(group, deadline)
            if time.perf_counter() > deadline:
                break

    def _import_and_call(self, calls: list[tuple[Any, ...]] | None, deadline: float) -> None:
        """A plain request has no state to restore or keep."""
        modules = len(sys.modules)
        with self._settings(self._snapshot):
            function, args, kwargs = self._guard(pickle.loads, self._stream)
            if len(sys.modules) == modules:
                self._call_each(function, calls or [args], kwargs, deadline)
                return
        host.check_jax_version(self._request)
        with self._settings(self._snapshot):
            self._call_each(function, calls or [args], kwargs, deadline)

    def _load_and_call(self, calls: list[tuple[Any, ...]] | None, deadline: float) -> None:
        request, arena = self._request, keeping.lease()
        load = context.Load(self._entries, arena)
        try:
            classes = {cls for entry in self._entries.values() for cls in entry.restore_classes()}
            buffers = messages.buffers(self._buffers, request.writable, copy=calls is not None)
            with self._settings(self._snapshot):
                function, args, kwargs = self._guard(load.run, self._stream, buffers)
            host.check_jax_version(request)
            self._outcomes.known_classes = classes | {cls for cls, _ in load.class_states}
            size = len(self._stream) + sum(len(entry.data) for entry in self._entries.values())
            keeper = keeping.Keeper(load, self._entries, size)
            self._activity.before_trace, self._outcomes.arrivals = keeper.before_trace, keeper
            if calls is None:
                calls = args if request.mode == messages.Mode.CHUNK else [args]
            # Entered again, since a module imported by the load may have changed the settings.
            with self._settings(self._snapshot):
                self._call_each(function, calls, kwargs, deadline)
            keeper.finish()
        finally:
            keeping.give_back(arena, load)

    def _call_each(self, function: Any, calls: Any, kwargs: dict[str, Any], deadline: float) -> None:
        several = self._request.mode != messages.Mode.CALL
        for args in calls:
            try:
                value = function(*args, **kwargs)
                if not several:
                    host.check_jax_version(self._request)
            except BaseException as error:
                from_task = error.__traceback__ and error.__traceback__.tb_next
                self._outcomes.add_error(error.with_traceback(from_task))
            else:
                self._outcomes.add_value(value, copy=several)
            if time.perf_counter() > deadline:
                break

    def _guard(self, load: Callable[..., Any], *args: Any) -> Any:
        try:
            return load(*args)
        except BaseException as error:
            host.check_jax_version(self._request)
            if isinstance(error, SafeExecError | KeyboardInterrupt):
                raise
            raise _load_error(error) from error


def _load_error(error: BaseException) -> BaseException:
    cause = f"Worker {this_process.name()} cannot load this task: {type(error).__name__}: {error}."
    if isinstance(error, ModuleNotFoundError):
        return MissingModuleError(
            f"{cause} Install the module on the workers, or send it along with "
            "cloudpickle.register_pickle_by_value(module).",
            name=error.name,
        )
    return LoadError(f"{cause} Check that safeexec.loads(safeexec.dumps(...)) of it works in a new process.")
