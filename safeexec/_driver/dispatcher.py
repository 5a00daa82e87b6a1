"""What all dispatchers have in common. A dispatcher gets each task to a worker, and ends its future."""

import abc
import contextlib
import itertools
import os
import pickle
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from safeexec._backends.base import unsupported
from safeexec._compat import jax_presence
from safeexec._driver.call import Call
from safeexec._driver.futures import TaskFuture
from safeexec._driver.options import Options
from safeexec._driver.spool import Spool
from safeexec._driver.task import Task
from safeexec._errors import SendError, ShutdownError, explained
from safeexec._protocol import messages
from safeexec._serialize.initialized import InitializedGlobals
from safeexec._system import this_process
from safeexec._system.disk_cache import DiskCache
from safeexec._system.locks import Lock
from safeexec._system.scratch_folder import scratch
from safeexec._telemetry.ledger import Ledger

Function = Callable[..., Any]


class Dispatcher(abc.ABC):
    """The defaults are those of an engine that offers no control over its workers."""

    #: Whether it has started nothing that it would share with a fork of this process.
    is_fit_to_fork = False

    def __init__(self, engine: object) -> None:
        self.engine = engine
        self.ledger = Ledger()

    @property
    @abc.abstractmethod
    def workers(self) -> int | None: ...

    @abc.abstractmethod
    def submit(
        self,
        future: TaskFuture[Any],
        fn: Function,
        args: Any,
        kwargs: dict[str, Any],
        options: Options,
        several: bool,
    ) -> None:
        """See to it that `future` ends, or else raise. With `several`, each of `args` is one call's tuple."""

    @abc.abstractmethod
    def close(self, *, stop_inner: bool) -> None:
        """Free everything and wait for that. Every future has ended."""

    def check_options(self, options: Options) -> None:
        if options.timeout is not None:
            raise unsupported("timeout=", self.engine)
        if options.retries:
            raise unsupported("retries=", self.engine)
        if options.resources:
            raise unsupported("resources=", self.engine, "dask and submitit")

    def interrupt(self, future: TaskFuture[Any]) -> None:
        """End a running task and its future."""
        raise unsupported("interrupt()", self.engine)

    def restart(self) -> None:
        raise unsupported("restart()", self.engine, "safeexec.pool() and dask")

    def forget(self, keys: list[bytes]) -> None:  # noqa: B027
        """Free these blobs. Called from a finaliser, so on any thread and at any point."""

    def abort(self) -> None:  # noqa: B027
        """End the running tasks, if they are safeexec's to end."""


class RemoteDispatcher(Dispatcher):
    """Sends tasks as bytes. Starts nothing before the first one."""

    def __init__(self, engine: object) -> None:
        super().__init__(engine)
        self.owner = os.urandom(6)
        self.initialized = InitializedGlobals(engine)
        self.folder = ""  # this executor's part of the scratch folder
        self._spool: Spool | None = None  # once it has started
        self._numbers = itertools.count(1)
        self._starting = Lock()
        self._is_closed = False
        disk = DiskCache.from_environment()
        self._disk_cache = str(disk.directory), disk.limit

    def submit(
        self,
        future: TaskFuture[Any],
        fn: Function,
        args: Any,
        kwargs: dict[str, Any],
        options: Options,
        several: bool,
    ) -> None:
        self.check_open()
        try:
            call = Call(fn, args, kwargs, options.state, self.initialized, self.engine)
        except SendError as error:
            future.fail(error)
        else:
            self.dispatch(self.make_task(future, call, options, several), call)

    def make_task(
        self, future: TaskFuture[Any], call: Call, options: Options, several: bool, calls: Any = None
    ) -> Task:
        """`calls` are argument tuples of plain data, which take the place of the call's own."""
        spool = self._spool or self._start_safely()
        return self._make_task(spool, future, call, options, several, calls)

    def _make_task(
        self,
        spool: Spool,
        future: TaskFuture[Any],
        call: Call,
        options: Options,
        several: bool,
        calls: Any,
        initializer: bool = False,
    ) -> Task:
        files, written = spool.add_blobs(call.blobs)
        head, middle, tail = call.split_stream()
        buffers = []
        for buffer in call.buffers if middle is None else (*call.buffers, middle):
            file, size = spool.add_buffer(buffer)
            buffers.append(file)
            written += size
        number = next(self._numbers)
        fields = (
            number,
            this_process.token(),
            self.owner,
            self.folder,
            self._disk_cache if options.cache else None,
            sys.modules["jax"].config.jax_compilation_cache_dir if jax_presence.imported() else None,
            options.timeout,
            initializer,
            call.state_header,
            call.log_levels.key,
            [file.key for file in files + buffers],
            None if middle is None else buffers[-1].key,
            [(file.key, not buffer.readonly) for file, buffer in zip(buffers, call.buffers, strict=False)],
            several,
            call.mutable,
            call.plain,
        )
        request = b"".join(messages.pack(fields, [head, tail, pickle.dumps(calls, 5) if calls else b""]))
        task = Task(future, call, options, number, request, several)
        task.files, task.buffers, task.bytes_sent = files, buffers, written
        return task

    def _start_safely(self) -> Spool:
        """Start on another thread, where Ctrl-C cannot leave the start half done."""
        failures: list[BaseException] = []

        def start() -> None:
            try:
                with self._starting:
                    if self._is_closed:
                        raise ShutdownError("cannot schedule new futures after shutdown")
                    if self._spool is None:
                        spool = self._open_spool()
                        self.start(spool)
                        self._spool = spool
            except BaseException as error:
                failures.append(explained(error))

        thread = threading.Thread(target=start, name="safeexec-start", daemon=True)
        thread.start()
        thread.join()
        if self._spool is None:
            raise failures[0]
        return self._spool

    def _open_spool(self) -> Spool:
        if not self.folder:
            self.folder = os.path.join(scratch.acquire(), self.owner.hex())
            with contextlib.suppress(OSError):  # Without it, workers only share less.
                os.mkdir(self.folder)
        return Spool(self.folder)

    def start(self, spool: Spool) -> None:
        pass

    def bar_start(self) -> bool:
        """Rule out a start from now on. True if there has been one."""
        with self._starting:
            self._is_closed = True
            return self._spool is not None

    def forget(self, keys: list[bytes]) -> None:
        if self._spool is not None:
            self._spool.forget(keys)

    def remove_folder(self) -> None:
        self.bar_start()
        folder, self.folder = self.folder, ""
        if self._spool is not None:
            self._spool.clear()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            scratch.release()

    def check_open(self) -> None:
        pass

    @abc.abstractmethod
    def dispatch(self, task: Task, call: Call) -> None: ...


def refuse_inputs(task: Task, inputs: Iterable[Any]) -> bool:
    """Fail `task` if it was given a dask future, which this engine cannot resolve."""
    if inputs:
        task.fail(SendError("Cannot send a dask future to workers outside its cluster. Pass its result()."))
    return bool(inputs)
