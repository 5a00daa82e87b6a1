"""A request on its way to a worker, and the reply on its way into the future."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safeexec._driver.call import Call
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.spool import Spooled
from safeexec._errors import LoadError, RemoteError, RemoteTraceback, SafeExecError, VersionError, explained
from safeexec._protocol import logs, messages
from safeexec._serialize import advice
from safeexec._serialize.loading import blob_cache
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._system.framing import Chunk
from safeexec._telemetry.ledger import Ledger, Receipt


class Outcome(NamedTuple):
    """How one call ended."""

    value: Any
    error: BaseException | None


class Task:
    """Owns a request, and the files that it needs, until its future has ended."""

    files: Sequence[Spooled] = ()  # of its blobs
    buffers: Sequence[Spooled] = ()
    hints: Mapping[str, Any] = {}
    calls_behind = 0  # those of its `map` that are not yet tasks
    deaths = failures = misses = 0
    sent_at = 0.0
    is_interrupted = False

    def __init__(
        self,
        future: TaskFuture[Any],
        call: Call,
        options: Options,
        number: int,
        request: bytes,
        several: bool,
    ) -> None:
        self.future, self.options, self.number, self.request = future, options, number, request
        self.blobs, self.jits, self.route = call.blobs, call.jits, call.route
        self.name, self.label = call.name, call.label
        self.bytes_sent = 0
        self.created = time.time()
        self._state, self._classes, self._originals = call.state, call.classes, call.originals
        self._several, self._handles = several, call.handles

    def all_blobs(self) -> list[Blob]:
        """What a worker that cannot see the driver's files needs."""
        return [*blobs.closure(self.blobs), *(file.as_blob() for file in dict.fromkeys(self.buffers))]

    def read(self, message: Chunk) -> "ReceivedReply":
        header, frames = messages.unpack(message)
        if header is None:
            raise VersionError(
                f"The driver runs {messages.versions()} but a worker runs {messages.sender(message)}. "
                "Start the workers from the same environment as the driver."
            )
        reply = messages.Reply(*header)
        if reply.number != self.number:
            raise SafeExecError(
                "The executor returned another task's reply for this one. Use a new executor."
            )
        return ReceivedReply(reply, frames, self._originals)

    def record(self, received: "ReceivedReply", ledger: Ledger) -> None:
        reply, sent, self.bytes_sent = received.reply, self.bytes_sent, 0
        times = self.created, reply.started, reply.seconds, reply.load_seconds
        receipt = Receipt(reply.worker, self.label, len(reply.outcomes or ()), sent, *times)
        ledger.record(receipt, reply.jax_work, self._state.jax_snapshot if reply.jax_work else None)
        for notice in reply.notices:
            received.show(messages.Notice(*notice))
        if reply.changes:
            advice.review(reply.changes, self._originals, self.name, ledger)

    def settle(self, received: "ReceivedReply") -> None:
        """End the future with the outcome in `received`."""
        contents = received.reply.outcomes or ()
        outcomes = [Outcome(value, None) for kind, value in contents if kind == messages.PLAIN]
        if len(outcomes) < len(contents):
            with self._state.for_result():
                outcomes = [received.load(kind, content) for kind, content in contents]
        self._let_go()
        if self._several:
            self.future.succeed((outcomes, received.reply.seconds))
        elif outcomes[0].error is None:
            self.future.succeed(outcomes[0].value)
        else:
            self.future.fail(outcomes[0].error)

    def fail(self, error: BaseException) -> None:
        self._let_go()
        self.future.fail(explained(error))

    def _let_go(self) -> None:
        self.request, self.files, self.buffers, self.blobs, self.hints = b"", (), (), (), {}
        self._handles = ()


class ReceivedReply(NamedTuple):
    reply: messages.Reply
    frames: list[Any]
    originals: Mapping[bytes, Any]

    def load(self, kind: int, content: Any) -> Outcome:
        if kind == messages.PLAIN:
            return Outcome(content, None)
        if kind == messages.FAILURE:
            return Outcome(None, self._exception(messages.Failure(*content)))
        try:
            return Outcome(self._unpickle(content), None)
        except SafeExecError as error:
            return Outcome(None, error)
        except BaseException as error:
            failure = LoadError(
                f"The task succeeded, but its result cannot be loaded on the driver: "
                f"{type(error).__name__}: {error}. Return plainer data, or install what it needs."
            )
            failure.__cause__ = error
            return Outcome(None, failure)

    def show(self, notice: messages.Notice) -> None:
        detail: Any = None
        with contextlib.suppress(Exception):
            detail = notice.parcel and self._unpickle(notice.parcel)
        with contextlib.suppress(Exception):  # A faulty handler must not cost the result.
            (logs.show_warning if notice.is_warning else logs.show_record)(notice.fields, detail)

    def _unpickle(self, fields: tuple[Any, ...]) -> Any:
        start, blob_frames, writable = messages.Parcel(*fields)
        middle = start + 1 + blob_frames
        # Arrays that were writable must arrive so, which costs a copy if the message is `bytes`.
        buffers = [
            bytearray(frame) if wanted and memoryview(frame).readonly else frame
            for frame, wanted in zip(self.frames[middle : middle + len(writable)], writable, strict=True)
        ]
        frames = self.frames[start + 1 : middle]
        return blob_cache.shared().load(self.frames[start], frames, buffers, self.originals)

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
