"""Reading a worker's reply into a future, and showing what its task logged."""

import contextlib
from collections.abc import Mapping
from typing import Any

from safeexec import _state
from safeexec._driver.futures import Outcome
from safeexec._driver.sending.task import Task
from safeexec._errors import LoadError, RemoteError, RemoteTraceback, SafeExecError, VersionError
from safeexec._protocol import logs, messages, plain
from safeexec._serialize.loading import blob_cache
from safeexec._system.framing import Chunk
from safeexec._telemetry.ledger import Ledger, Receipt


class Received:
    """The reply to `task`."""

    def __init__(self, message: Chunk, task: Task) -> None:
        header, self._frames = messages.unpack(message)
        if header is None:
            raise VersionError(
                f"The driver runs {messages.versions()} but a worker runs {messages.sender(message)}. "
                "Start the workers from the same environment as the driver."
            )
        self.reply, self._task = messages.Reply(*header), task
        if self.reply.number != task.number:
            raise SafeExecError(
                "The executor returned another task's reply for this one. Use a new executor."
            )

    def has_failure(self) -> bool:
        return any(kind == messages.FAILURE for kind, _ in self.reply.outcomes or ())

    def record(self, ledger: Ledger) -> None:
        """Take in all but the outcomes: the counts, and the log records that found no quicker way."""
        reply, job = self.reply, self._task.job
        sent, job.bytes_sent = job.bytes_sent, 0
        times = job.created, reply.started, reply.seconds, reply.load_seconds
        receipt = Receipt(reply.worker, job.label, len(reply.outcomes or ()), sent, *times)
        ledger.record(receipt, reply.jax_work, job.state.jax_snapshot if reply.jax_work else None)
        for notice in reply.notices:
            show_notice(notice)
        if reply.changes:
            _state.report_lost_updates(reply.changes, job.originals, job.name, ledger)

    def settle(self) -> None:
        """End the task's future."""
        contents, job, future = self.reply.outcomes or (), self._task.job, self._task.future
        outcomes: list[Outcome] = [(value, None) for kind, value in contents if kind == messages.ATOM]
        if len(outcomes) < len(contents):
            with job.state.for_result():
                outcomes = [self._load(kind, content) for kind, content in contents]
        value, error = (outcomes, None) if job.gives_list else outcomes[0]
        future.succeed(value) if error is None else future.fail(error)

    def _load(self, kind: int, content: Any) -> Outcome:
        if kind == messages.ATOM:
            return content, None
        if kind == messages.FAILURE:
            return None, self._exception(messages.Failure(*content))
        try:
            if kind == messages.PLAIN:
                return plain.loads(content), None
            return _unpickle(content, self._frames, self._task.job.originals), None
        except SafeExecError as error:
            return None, error
        except BaseException as error:
            failure = LoadError(
                f"The task succeeded, but its result cannot be loaded on the driver: "
                f"{type(error).__name__}: {error}. Return plainer data, or install what it needs."
            )
            failure.__cause__ = error
            return None, failure

    def _exception(self, failure: messages.Failure) -> BaseException:
        chain: list[BaseException] = []
        with contextlib.suppress(Exception):
            for parcel in failure.chain:
                link = _unpickle(parcel, self._frames, self._task.job.originals)
                if not isinstance(link, BaseException):
                    break
                chain.append(link)
        chain = chain or [RemoteError(f"{failure.summary} (its class cannot be rebuilt on the driver)")]
        remote = RemoteTraceback(f"on worker {self.reply.worker}\n{failure.traceback.rstrip()}")
        for error, cause in zip(chain, [*chain[1:], remote], strict=True):
            BaseException.__setattr__(error, "__cause__", cause)
        return chain[0]


def _unpickle(parcel: tuple[Any, ...], frames: list[Any], originals: Mapping[bytes, Any]) -> Any:
    start, blob_frames, writable = messages.Parcel(*parcel)
    middle = start + 1 + blob_frames
    # Arrays that were writable must arrive so, which costs a copy if the message is `bytes`.
    buffers = [
        bytearray(frame) if wanted and memoryview(frame).readonly else frame
        for frame, wanted in zip(frames[middle : middle + len(writable)], writable, strict=True)
    ]
    return blob_cache.shared().load(frames[start], frames[start + 1 : middle], buffers, originals)


def show_notice(message: Chunk) -> None:
    """Hand a task's log record or warning to the driver's handlers."""
    with contextlib.suppress(Exception, SystemExit):  # A faulty handler must not cost a result.
        header, frames = messages.unpack(message)
        notice = messages.Notice(*header)
        detail: Any = None
        with contextlib.suppress(Exception):
            detail = notice.parcel and _unpickle(notice.parcel, frames, {})
        (logs.show_warning if notice.is_warning else logs.show_record)(notice.fields, detail)
