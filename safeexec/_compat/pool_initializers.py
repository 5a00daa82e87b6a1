"""Private names that lead to the initializer of a process pool of the standard library's, or of loky's."""

import sys
from typing import Any


def of_pool(pool: object) -> list[Any]:
    """On the driver."""
    return _unchained([getattr(pool, "_initializer", None)])


def of_this_worker() -> list[Any]:
    """On a worker, which got its initializer among the arguments of its process."""
    process = sys.modules.get("multiprocessing.process")
    return _unchained(getattr(process and process.current_process(), "_args", ()))


def _unchained(found: Any) -> list[Any]:
    return [each for one in found if callable(one) for each in getattr(one, "_initializers", [one])]
