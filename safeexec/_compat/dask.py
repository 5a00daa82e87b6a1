"""Private names of dask."""

import inspect
from typing import Any

#: The module and name of dask's future.
FUTURE = "distributed.client", "Future"


def client_of(executor: Any) -> tuple[Any, dict[str, Any]]:
    """The dask `Client` that `executor` is or came from, with the options given to `get_executor`."""
    return vars(executor).get("_client", executor), dict(vars(executor).get("_kwargs", {}))


async def describe_workers(client: Any) -> dict[str, dict[str, Any]]:
    """What `scheduler_info` gives, which on the event loop is stale and covers only five workers."""
    everyone = {"n_workers": -1} if "n_workers" in inspect.signature(client.scheduler_info).parameters else {}
    return dict((await client.scheduler.identity(**everyone))["workers"])


async def no_workers_timeout(client: Any) -> float | None:
    """The scheduler's own, which it read from its configuration as it started."""
    scheduler = getattr(client.cluster, "scheduler", None)
    if hasattr(scheduler, "no_workers_timeout"):  # It is in this process.
        timeout = scheduler.no_workers_timeout  # type: ignore[union-attr]
    else:
        timeout = await client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.no_workers_timeout)
    return None if timeout is None else float(timeout)


async def put_in_queue(worker: Any, name: str, data: Any, timeout: float) -> None:
    """`Queue.put`, without the `Client` that it would need on the worker."""
    await worker.scheduler.queue_put(name=name, data=data, timeout=timeout)


def is_starting_worker(nanny: Any) -> bool:
    status = getattr(nanny.process, "status", None)
    return "starting" in (nanny.status.name, getattr(status, "name", None))
