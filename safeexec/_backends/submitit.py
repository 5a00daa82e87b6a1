"""A submitit executor, which runs each task as a job of its own, usually on SLURM."""

import copy
import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from submitit.core.utils import UncompletedJobError

from safeexec._backends.base import Backend, Roster
from safeexec._backends.futures import SlimFuture
from safeexec._errors import WorkerDiedError

# Clusters limit the jobs that one user may have queued. Further tasks wait on the driver.
_MAX_JOBS = 256
_POLL_SECONDS = 0.2


class SubmititBackend(Backend):
    """One thread submits and polls, since both may wait for the cluster's scheduler."""

    workers_persist = slots_are_threads = False

    def __init__(self, executor: Any) -> None:
        super().__init__(executor)
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: dict[SlimFuture[Any], Any] = {}

    @property
    def workers(self) -> None:
        return None

    def connect(self, roster: Roster) -> None:
        self._thread = threading.Thread(target=self._serve, name="safeexec-submitit", daemon=True)
        self._thread.start()
        roster.joined("cluster", _MAX_JOBS)

    def hints(self, *, timeout: float | None, resources: Mapping[str, Any] | None) -> dict[str, Any]:
        """`resources` are parameters of the job, such as `gpus_per_node`."""
        if not resources:
            return {}
        executor = copy.deepcopy(self.executor)
        executor.update_parameters(**resources)
        return {"executor": executor}

    def submit_to(
        self, worker: Any, fn: Callable[..., bytes], /, *payloads: bytes, **hints: Any
    ) -> Future[Any]:
        future: SlimFuture[Any] = SlimFuture()

        def submit() -> None:
            try:
                self._jobs[future] = hints.get("executor", self.executor).submit(fn, *payloads)
            except Exception as error:
                future.fail(error)

        self._orders.put(submit)
        return future

    def interrupt(self, future: Future[Any]) -> None:
        self._orders.put(lambda: self._cancel(future))

    def _cancel(self, future: Any) -> None:
        if job := self._jobs.pop(future, None):
            job.cancel(check=False)
            future.cancel()

    def _serve(self) -> None:
        while True:
            try:
                while (order := self._orders.get(timeout=_POLL_SECONDS)) is not None:
                    order()
            except queue.Empty:
                for future, job in list(self._jobs.items()):
                    self._poll(future, job)
            else:
                for future in list(self._jobs):
                    self._cancel(future)
                return

    def _poll(self, future: SlimFuture[Any], job: Any) -> None:
        try:
            if not job.done():
                return
        except Exception as error:
            future.fail(error)
        del self._jobs[future]
        # submitit waits a while for the output of a job that died, in case the file system is slow.
        threading.Thread(target=_collect, args=(future, job), name="safeexec-submitit", daemon=True).start()

    def disconnect(self, *, kill: bool) -> None:
        self._orders.put(None)
        self._thread.join()

    def shutdown(self, wait: bool = True) -> None:
        """A submitit executor holds nothing open."""


def _collect(future: SlimFuture[Any], job: Any) -> None:
    try:
        future.succeed(job.result())
    except UncompletedJobError as error:
        future.fail(WorkerDiedError(str(error).strip()))
    except Exception as error:
        future.fail(error)
