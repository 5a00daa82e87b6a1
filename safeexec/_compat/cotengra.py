"""Private names of cotengra."""

import sys

PARALLEL_MODULE = "cotengra.parallel"


def mark_as_worker() -> None:
    """Otherwise `optimize="auto-hq"` opens a process pool inside every worker."""
    vars(sys.modules[PARALLEL_MODULE])["_IS_WORKER"] = True
