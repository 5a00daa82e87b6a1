"""Private names of loky."""

import sys

_MODULES = ("loky.process_executor", "joblib.externals.loky.process_executor")


def keep_this_worker() -> None:
    """loky replaces a worker that has grown by 300 MB, and compiling easily takes that much."""
    for name in _MODULES:
        if name in sys.modules:
            vars(sys.modules[name])["_MAX_MEMORY_LEAK_SIZE"] = sys.maxsize
