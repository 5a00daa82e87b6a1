"""The protocol of back ends that can send a task to a chosen worker."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from safeexec._system.framing import Chunk
from safeexec._system.scratch_folder import Scratch


class Listener(Protocol):
    """What such a back end reports, from any thread. A ticket is whatever `send` was given."""

    def joined(self, worker: Hashable, slots: int) -> None: ...

    def left(self, worker: Hashable, cause: str, running: int | None) -> None:
        """`running` is how many of its unanswered tickets the worker had started, if that is known."""

    def replied(self, worker: Hashable, ticket: Any, message: Chunk) -> None: ...

    def handed_back(self, worker: Hashable, ticket: Any) -> None:
        """It was not started, and may go to any worker."""

    def lost(self, worker: Hashable, ticket: Any, cause: str) -> None:
        """No reply will come, though sending again may work."""

    def failed(self, worker: Hashable, ticket: Any, error: BaseException) -> None: ...

    def broken(self, error: BaseException) -> None:
        """Nothing more can run."""


class Lanes(Protocol):
    retries: int  # how often a task is run again after its worker died
    advice: str  # what to do about a task that has used them up
    quick_seconds: float  # a shorter task is dwarfed by the round trip, so is worth queueing at the worker
    prefetch: int  # how many such tasks may wait there

    @property
    def workers(self) -> int: ...

    def start(self, listener: Listener, scratch: Scratch, owner: bytes) -> None: ...

    def check_open(self) -> None:
        """Raise if the engine takes no more work."""

    def hold(self, chunks: Sequence[Chunk]) -> Any:
        """Copy a request into the form that `send` takes."""

    def send(self, worker: Any, ticket: Any, request: Any, blobs: Sequence[Chunk], together: bool) -> None:
        """Must not wait for the worker. With `together`, nothing may come between blobs and request."""

    def send_repeat(self, worker: Any, ticket: Any, request: Any) -> None:
        """Send one of a long run of quick tasks, whose blobs the worker has."""

    def starved(self) -> None:
        """Tasks are waiting and there is no worker."""

    def close(self, *, kill: bool) -> None: ...
