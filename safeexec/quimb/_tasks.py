"""Running side-effect-free tasks, which may be repeated when a worker dies."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import partial
from typing import Any, TypeVar

from safeexec._errors import WorkerDiedError

T = TypeVar("T")

_RERUNS = 3


def run_pure(executor: Executor, tasks: Sequence[partial[T]]) -> list[T]:
    """`map_pure` for partials of one function."""
    return map_pure(executor, tasks[0].func, [task.args for task in tasks]) if tasks else []


def map_pure(
    executor: Executor,
    function: Callable[..., T],
    tasks: Sequence[tuple[Any, ...]],
    on_done: Callable[[], object] = lambda: None,
) -> list[T]:
    """Call `function` with each tuple of arguments. `on_done` is called, on this thread, as each ends."""

    def submit(arguments: tuple[Any, ...]) -> Future[T]:
        return executor.submit(function, *arguments)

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
