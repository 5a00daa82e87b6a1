"""A `multiprocessing.Pool`. It replaces a worker that dies, but never says what became of its task."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from safeexec._backends.base import Backend, Roster
from safeexec._backends.light_futures import SlimFuture
from safeexec._backends.pool.backend import BrokenPoolError, PoolBackend
from safeexec._backends.process_pool import inherits_jax
from safeexec._compat import jax_presence, stdlib
from safeexec._errors import ShutdownError, WorkerDiedError
from safeexec._system.scratch_folder import scratch
from safeexec._system.this_process import describe_exit

_POLL_SECONDS = 0.05
_CLOSED = "The multiprocessing pool is closed. Shut down the wrapper rather than the pool: it waits."


@functools.cache
def _was_forked_from_jax() -> bool:
    """Asked before the worker's first task, which may start JAX and fork."""
    return multiprocessing.get_start_method() == "fork" and jax_presence.forked_while_started()


def _run_announced(folder: str, number: int, fn: Callable[..., bytes], *payloads: bytes) -> bytes:
    """Tells the driver which call this process is in, by a file with its number, negated once it is over."""
    if _was_forked_from_jax():
        raise BrokenPoolError(
            "This pool replaced a worker by forking a process in which JAX runs, and JAX would deadlock "
            'there. Use safeexec.pool(), or multiprocessing.get_context("spawn").Pool().'
        )
    try:
        note = os.open(f"{folder}/{os.getpid()}", os.O_WRONLY | os.O_CREAT, 0o600)
    except OSError:
        return fn(*payloads)
    try:
        os.pwrite(note, b"%20d" % number, 0)
        return fn(*payloads)
    finally:
        os.pwrite(note, b"%20d" % -number, 0)
        os.close(note)


class MultiprocessingBackend(Backend):
    """The pool chooses the process, so all of it counts as one worker."""

    quick_seconds = 0.005
    slots_are_threads = False

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self.prefetch = 4 * self.workers
        self._numbers = itertools.count(1)
        self._calls: dict[int, tuple[SlimFuture[Any], Any]] = {}
        self._unwanted: set[object] = set()  # the futures that were interrupted
        self._stopped = threading.Event()

    @property
    def workers(self) -> int:
        return stdlib.pool_size(self.executor)

    def connect(self, roster: Roster) -> None:
        self._roster, self._folder = roster, Path(scratch.acquire(), os.urandom(6).hex())
        with contextlib.suppress(OSError):
            self._folder.mkdir()
        self._watcher = threading.Thread(target=self._watch, name="safeexec-multiprocessing", daemon=True)
        self._watcher.start()
        roster.joined("pool", self.workers)

    def check_open(self) -> None:
        if not stdlib.pool_takes_work(self.executor):
            raise ShutdownError(_CLOSED)

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        return super().hints(timeout=None, resources=resources)

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        future: SlimFuture[Any] = SlimFuture()
        number = next(self._numbers)
        args = str(self._folder), number, fn, *payloads
        self._calls[number] = (
            future,
            self.executor.apply_async(_run_announced, args, {}, future.succeed, future.fail),
        )
        future.add_done_callback(lambda _: self._forget(number))
        return future

    def _forget(self, number: int) -> None:
        self._unwanted.discard(self._calls.pop(number)[0])

    def interrupt(self, future: Future[Any]) -> None:
        if not future.done():
            self._unwanted.add(future)

    def _watch(self) -> None:
        known: dict[int, Any] = {}
        while not self._stopped.wait(_POLL_SECONDS):
            if self._calls and stdlib.pool_is_terminated(self.executor):
                for future, _ in self._calls.copy().values():
                    future.fail(ShutdownError(_CLOSED))
            living = {process.pid: process for process in stdlib.pool_processes(self.executor)}
            known |= living
            for note in self._folder.glob("*") if self._calls else ():
                with contextlib.suppress(OSError, ValueError):
                    self._inspect(note, known)
            known = {
                pid: each
                for pid, each in known.items()
                if pid in living or (self._folder / str(pid)).exists()
            }
        shutil.rmtree(self._folder, ignore_errors=True)
        scratch.release()

    def _inspect(self, note: Path, known: dict[int, Any]) -> None:
        """Fail the call of a process that has died, or kill a process whose call was interrupted."""
        pid = int(note.name)
        code = known[pid].exitcode if pid in known else None
        is_dead = code is not None if pid in known else not _exists(pid)
        number = int(note.read_bytes())
        future, result = self._calls.get(abs(number), (None, None))
        if is_dead:
            note.unlink()
            # Its reply may still be on the way.
            if result is not None and (number > 0 or not (result.wait(1) or result.ready())):
                cause = f"process {pid} ended" if code is None else describe_exit(pid, code)
                stdlib.fail_pool_result(result, WorkerDiedError(cause))
        elif number > 0 and future in self._unwanted:
            # Stopped first: if it had moved on, it could be holding a lock that the whole pool needs.
            os.kill(pid, signal.SIGSTOP)
            os.kill(pid, signal.SIGKILL if int(note.read_bytes()) == number else signal.SIGCONT)

    def disconnect(self, *, kill: bool) -> None:
        while self._unwanted and not kill and not stdlib.pool_is_terminated(self.executor):
            self._stopped.wait(_POLL_SECONDS)
        self._stopped.set()
        self._watcher.join()

    def shutdown(self, wait: bool = True) -> None:
        self.executor.terminate() if self._calls else self.executor.close()
        self.executor.join()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def for_pool(pool: Any) -> Backend:
    context = stdlib.pool_context(pool)
    # By the time that it forks again, a result may have started JAX here.
    will_fork = context.get_start_method() == "fork" and stdlib.pool_renews_workers(pool)
    return (
        _StandIn(pool)
        if will_fork or inherits_jax(context, has_forked=True)
        else MultiprocessingBackend(pool)
    )


class _StandIn(PoolBackend):
    """Workers of safeexec's own, in place of those of a pool that forks."""

    def __init__(self, pool: Any) -> None:
        super().__init__(stdlib.pool_size(pool), stdlib.initializer(pool))
        self.executor = pool

    def shutdown(self, wait: bool = True) -> None:
        self.executor.close()
        self.executor.join()


class ThreadPoolAdapter(Executor):
    """A `multiprocessing.pool.ThreadPool` as an executor."""

    def __init__(self, pool: Any) -> None:
        self._pool, self._max_workers = pool, stdlib.pool_size(pool)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: SlimFuture[Any] = SlimFuture()
        self._pool.apply_async(fn, args, kwargs, future.succeed, future.fail)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.close()
        self._pool.join()
