"""Pickling what a task returned or raised."""

import traceback
from collections.abc import Collection
from typing import Any

from safeexec._protocol import messages, plain
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import exceptions
from safeexec._system.framing import Chunk
from safeexec._worker.running_task import LoadedTask

_MAX_CAUSES = 8


class Shown:
    """Takes the place of an exception's unpicklable detail, so that its message stays the same."""

    def __init__(self, value: object) -> None:
        self._str, self._repr = str(value), repr(value)

    def __str__(self) -> str:
        return self._str

    def __repr__(self) -> str:
        return self._repr


class _Stripped:
    """Pickles as the exception that it was made from, less the details that cannot be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._reduction = exceptions.reduce(error)

    def __reduce__(self) -> tuple[Any, ...]:
        make, (cls, args), attributes, *rest = self._reduction
        kept = {name: _sendable(value) for name, value in attributes.items()}
        return make, (cls, tuple(map(_sendable, args))), kept, *rest


def _sendable(value: object) -> object:
    try:
        Serializer(Purpose.RESULT).pickle(value)
    except Exception:
        return Shown(value)
    return value


class Outcomes:
    """The outcomes of one request, and the frames that they point into."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, Any]] = []
        self.frames: list[Chunk] = []
        self.task: LoadedTask | None = None
        self.reducers: dict[tuple[str, str], Any] = {}
        self._plain: plain.Pickler | None = None
        self._classes: Collection[type] = ()  # those that the driver has, if there is no `task` to say

    def add_value(self, value: Any, *, copy: bool) -> None:
        """`copy` says that more calls follow, which may change the value's buffers."""
        cls = type(value)
        if cls in plain.ATOMS and (cls not in (str, bytes) or len(value) < blobs.LARGE_ARRAY_BYTES):
            self.entries.append((messages.ATOM, value))
            return
        self._plain = self._plain or plain.Pickler()
        if not self.reducers and (data := self._plain.dumps(value)):
            self.entries.append((messages.PLAIN, data))
            return
        try:
            parcel = self._parcel(value, copy=copy)
        except Exception as error:
            # JAX computes asynchronously, so a failed computation can surface only now.
            failed_to_compute = type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError")
            self.add_error(
                error if failed_to_compute else object_parts.send_error([("result", value)], error)
            )
        else:
            self.entries.append((messages.PARCEL, parcel))

    def add_error(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(error))
        summary = "".join(traceback.format_exception_only(error)).strip()
        chain: list[tuple[Any, ...]] = []
        link: BaseException | None = error
        while link is not None and len(chain) < _MAX_CAUSES and (parcel := self._error_parcel(link)):
            chain.append(parcel)
            link = link.__cause__
        self.entries.append((messages.FAILURE, tuple(messages.Failure(chain, summary, text))))

    def fail_last(self, error: BaseException) -> None:
        """Take back the latest value, and give `error` in its place."""
        if self.entries and self.entries[-1][0] != messages.FAILURE:
            self.entries.pop()
            self.add_error(error)

    def notice(self, is_warning: bool, fields: dict[str, Any], detail: Any) -> bytes:
        """The message for a warning, or for a log record with its extra attributes. From any thread."""
        apart, parcel = Outcomes(), None
        apart.reducers, apart._classes = self.reducers, self.task.classes if self.task else ()
        if detail is not None and is_warning:
            parcel = apart._error_parcel(detail)
        elif detail is not None:
            extra = {
                name: each if type(each) in plain.ATOMS else _sendable(each) for name, each in detail.items()
            }
            parcel = apart._parcel(extra, copy=True)
        return b"".join(messages.pack((is_warning, fields, parcel), apart.frames))

    def _error_parcel(self, error: BaseException) -> tuple[Any, ...] | None:
        for form in (lambda: error, lambda: _Stripped(error)):
            try:
                return self._parcel(form(), copy=True)
            except Exception:
                continue
        return None

    def _parcel(self, value: object, *, copy: bool) -> tuple[Any, ...]:
        pickler, stream = Serializer(Purpose.RESULT).pickle(
            value,
            out_of_band=True,
            known_classes=self.task.classes if self.task else self._classes,
            extra_reducers=self.reducers,
            received=self.task,
        )
        blob_frames = blobs.to_frames(blobs.closure(pickler.blobs.values())) if pickler.blobs else []
        parcel = len(self.frames), len(blob_frames), [not buffer.readonly for buffer in pickler.buffers]
        self.frames += (stream, *blob_frames, *(map(bytes, pickler.buffers) if copy else pickler.buffers))
        return parcel
