"""One request on a worker: the driver's state in force, and a fresh function for each of its calls."""

import contextlib
import pickle
import sys
from collections.abc import Mapping
from typing import Any, Self

from safeexec._protocol import messages
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._system.framing import Chunk
from safeexec._telemetry.recording import Activity
from safeexec._worker import host, keeping
from safeexec._worker.unchanged import ReferenceSnapshot


def wanted_blobs(request: messages.Request) -> list[bytes]:
    """The keys of the blobs that this worker needs besides `request.keys`. `Call.spare_blob` makes them."""
    return []


class RunningTask:
    """Used as a context manager, with `begin` before each call and `check` after it."""

    def __init__(
        self,
        request: messages.Request,
        entries: Mapping[bytes, Entry],
        stream: Chunk,
        activity: Activity,
        *,
        is_worker: bool,
    ) -> None:
        self.loaded: keeping.LoadedTask | None = None
        self.changes: list[Any] = []
        self._request, self._entries, self._stream, self._activity = request, entries, stream, activity
        self._scope = host.Scope(request, entries, is_worker=is_worker)
        self._stack = contextlib.ExitStack()
        self._call: Any = None
        self._snapshot: ReferenceSnapshot | None = None
        self._retained = 0
        self.check, self.result_reducers = self._scope.check, self._scope.result_reducers

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._unload()
        finally:
            self._scope.__exit__()

    def begin(self, position: int = 0, following: int = 0) -> tuple[Any, Any, dict[str, Any]]:
        """The function and arguments for the call at `position` of a `map`, with `following` to come here."""
        if self._call is None:
            self._scope.prepare()
        elif not self._request.mutable or (self._snapshot and self._snapshot.still_holds()):
            return self._call  # type: ignore[no-any-return]
        self._unload()
        is_first, modules = self._call is None, len(sys.modules)
        self._stack.enter_context(self._scope.settings())
        self._call = self._load()
        if len(sys.modules) != modules:
            self._stack.close()
            self.check()
            self._stack.enter_context(self._scope.settings())
        may_reuse = is_first and following > 1 and self._request.mutable
        self._snapshot = ReferenceSnapshot.of(self._call[0]) if may_reuse else None
        return self._call  # type: ignore[no-any-return]

    def _load(self) -> Any:
        request, entries = self._request, self._entries
        if request.plain:
            return pickle.loads(self._stream)
        self._retained = self._activity.retained_bytes
        self.loaded = keeping.LoadedTask(entries, request.driver)
        buffers = [
            entries[key].private_copy() if writable else entries[key].data
            for key, writable in request.buffers
        ]
        call = self.loaded.load(self._stream, buffers, is_initializer=request.initializer)
        self._activity.before_trace = self.loaded.before_trace
        return call

    def _unload(self) -> None:
        self._stack.close()
        loaded, self.loaded, self._activity.before_trace = self.loaded, None, None
        if loaded is not None:
            try:
                self.changes += loaded.finish(self._activity.retained_bytes - self._retained)
            finally:
                loaded.close()


LoadedTask, forget = keeping.LoadedTask, keeping.forget
