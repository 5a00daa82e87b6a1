"""Private names of dask."""

import sys
from typing import Any


def client_of(executor: Any) -> Any:
    """The dask `Client` that `executor` is, or came from by `get_executor()`, else None."""
    if isinstance(executor, getattr(sys.modules.get("distributed.client"), "Client", ())):
        return executor
    if isinstance(executor, getattr(sys.modules.get("distributed.cfexecutor"), "ClientExecutor", ())):
        return vars(executor)["_client"]
    return None
