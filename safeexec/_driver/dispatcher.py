"""What all dispatchers have in common."""

import abc
import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from typing import Any

from safeexec._driver.futures import TaskFuture
from safeexec._driver.task import Call, Task
from safeexec._errors import SendError
from safeexec._protocol import messages
from safeexec._system import framing, scratch_folder
from safeexec._system.framing import Chunk
from safeexec._telemetry.stats import Ledger

Function = Callable[..., Any]


class Dispatcher(abc.ABC):
    # Whether tasks wait on the driver anyway, so that `map` loses nothing by submitting as it goes.
    queues_locally = False

    def __init__(self) -> None:
        self.ledger = Ledger()

    @property
    @abc.abstractmethod
    def workers(self) -> int | None: ...

    @abc.abstractmethod
    def submit(
        self, future: TaskFuture[Any], fn: Function, args: Any, kwargs: dict[str, Any], mode: messages.Mode
    ) -> None:
        """See to it that `future` ends, or else raise."""

    @abc.abstractmethod
    def close(self, *, stop_inner: bool) -> None:
        """Free everything and wait for that. Every future has ended."""

    def abort(self) -> None:  # noqa: B027
        """End the running tasks, if they are safeexec's to end."""


class RemoteDispatcher(Dispatcher):
    """Sends tasks as bytes. Starts nothing before the first one."""

    def __init__(self) -> None:
        super().__init__()
        self.owner = os.urandom(6)
        self._scratch: scratch_folder.Scratch | None = None
        self.folder = ""  # this executor's part of the scratch folder, once it has started
        self._starting = threading.Lock()

    def submit(
        self, future: TaskFuture[Any], fn: Function, args: Any, kwargs: dict[str, Any], mode: messages.Mode
    ) -> None:
        self.check_open()
        try:
            call = Call(fn, args, kwargs)
        except SendError as error:
            future.fail(error)
        else:
            self.send(future, call, mode)

    def send(self, future: TaskFuture[Any], call: Call, mode: messages.Mode, batch: Any = None) -> None:
        chunks = call.request(self.owner, self.folder or self._start_once(), mode, batch)
        self.dispatch(Task(future, call, self.hold(chunks), framing.size(chunks), mode, self.ledger))

    def _start_once(self) -> str:
        with self._starting:
            if not self.folder:
                self._scratch = self._scratch or scratch_folder.acquire()
                self.start(self._scratch)
                folder = os.path.join(self._scratch.folder, self.owner.hex())
                with contextlib.suppress(OSError):  # Without it, workers only share less.
                    os.mkdir(folder)
                self.folder = folder
            return self.folder

    def release_scratch(self) -> None:
        with self._starting:
            scratch, self._scratch = self._scratch, None
        if scratch is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            scratch.release()

    def check_open(self) -> None:
        pass

    def hold(self, chunks: Sequence[Chunk]) -> Any:
        return b"".join(chunks)

    def start(self, scratch: scratch_folder.Scratch) -> None:
        pass

    @abc.abstractmethod
    def dispatch(self, task: Task) -> None: ...
