"""Running side-effect-free tasks, which may be repeated when a worker dies."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import partial
from typing import TypeVar

from safeexec._errors import WorkerDiedError

T = TypeVar("T")

_RERUNS = 3


def run_pure(
    executor: Executor, tasks: Sequence[partial[T]], on_done: Callable[[], object] = lambda: None
) -> list[T]:
    """Return each task's result, in order. `on_done` is called, on this thread, as each one ends."""

    def submit(task: partial[T]) -> Future[T]:
        # Inside the partial, a step's arrays would be taken for constants: hashed, and kept by the worker.
        return executor.submit(task.func, *task.args, **task.keywords)

    running = {submit(task): index for index, task in enumerate(tasks)}
    deaths = [0] * len(tasks)
    results: dict[int, T] = {}
    try:
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index = running.pop(future)
                try:
                    results[index] = future.result()
                except WorkerDiedError:
                    deaths[index] += 1
                    if deaths[index] > _RERUNS:
                        raise
                    running[submit(tasks[index])] = index
                else:
                    on_done()
    finally:
        for future in running:
            future.cancel()
    return [results[index] for index in range(len(tasks))]
