"""Private names of dask."""

import inspect
import sys
from typing import Any

#: The module and name of dask's future.
FUTURE = "distributed.client", "Future"


def client_of(executor: Any) -> tuple[Any, dict[str, Any]] | None:
    """The dask `Client` that `executor` is or came from, with the options given to `get_executor`."""
    if isinstance(executor, getattr(sys.modules.get("distributed.client"), "Client", ())):
        return executor, {}
    if isinstance(executor, getattr(sys.modules.get("distributed.cfexecutor"), "ClientExecutor", ())):
        return vars(executor)["_client"], dict(vars(executor).get("_kwargs", {}))
    return None


async def describe_workers(client: Any) -> dict[str, dict[str, Any]]:
    """What `scheduler_info` gives, which on the event loop is stale and covers only five workers."""
    everyone = {"n_workers": -1} if "n_workers" in inspect.signature(client.scheduler_info).parameters else {}
    return dict((await client.scheduler.identity(**everyone))["workers"])
