"""How much memory a piece of work may take, and the error for work that takes more."""

import contextlib
import resource
from collections.abc import Iterator

import psutil

from safeexec._errors import InputError

BYTES_PER_ENTRY = 16


def memory_limit() -> int:
    """Half of the machine's memory, or of what `ulimit -v` leaves this process."""
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    total: int = psutil.virtual_memory().total
    if address_space != resource.RLIM_INFINITY:
        total = min(total, address_space - psutil.Process().memory_info().vms)
    return total // 2


def in_units(size: int) -> str:
    if size >= 2**1000:
        return f"2^{size.bit_length() - 31} GiB"
    unit = min(max(size.bit_length() - 1, 10) // 10, 3)
    return f"{size / 1024**unit:.4g} {'KMG'[unit - 1]}iB"


def too_large(size: int, action: str, reason: str) -> InputError:
    return InputError(
        f"{action} needs {in_units(size)} of memory, {reason}. Use a shallower circuit or one with fewer "
        "long-range gates, or search harder for a contraction order with optimize=."
    )


def require_memory(size: int, action: str) -> None:
    # Asking the system takes longer than small work does.
    if size > 1 << 24 and size > (limit := memory_limit()):
        raise too_large(size, action, f"and the limit here is {in_units(limit)}")


def out_of_memory(size: int, action: str) -> InputError:
    """The error for work that passed the limit, but for which memory then ran out."""
    return too_large(size, action, "which this process could not get")


@contextlib.contextmanager
def needing(size: int, action: str) -> Iterator[None]:
    require_memory(size, action)
    try:
        yield
    except MemoryError:
        raise out_of_memory(size, action) from None
