"""How much memory a piece of work may take, and the error for work that takes more."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from safeexec._errors import InputError
from safeexec.quimb import _threads

BYTES_PER_ENTRY = 16
# The rest is left for what no estimate counts, such as the optimiser's own arrays.
_USABLE_SHARE = 0.9

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves empty: the files of the limit and the use, and the droppable cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def memory_limit() -> int:
    """Most of the least that the machine, this process's cgroups, `ulimit -v` and `ulimit -d` leave free."""
    free = [psutil.virtual_memory().available, *_free_in_cgroups()]
    for counted, limit in _threads.ulimits().items():
        free.append(limit - getattr(psutil.Process().memory_info(), counted, 0) - _threads.reserved_bytes())
    return max(int(_USABLE_SHARE * min(free)), 0)


def _free_in_cgroups() -> Iterator[int]:
    """A limit may be set on any group above this process's own, as SLURM does for a job."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, used, caches = _CGROUP_FILES[controller]
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = _CGROUP_ROOT / controller / group
            # A container does not see the groups above its own, and "max" stands for no limit.
            with contextlib.suppress(OSError, ValueError):
                free = int((folder / limit).read_text())
                with contextlib.suppress(OSError):
                    free -= int((folder / used).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    free += sum(int(counts.get(name, 0)) for name in caches)
                yield free


def in_units(size: int) -> str:
    if size >= 2**1000:
        return f"2^{size.bit_length() - 31} GiB"
    unit = min(max(size.bit_length() - 1, 10) // 10, 3)
    return f"{size / 1024**unit:.4g} {'KMG'[unit - 1]}iB"


def too_large(size: int, action: str, reason: str) -> InputError:
    return InputError(
        f"{action} needs {in_units(size)} of memory, {reason}. Raise the limit on memory, use a shallower "
        "circuit or one with fewer long-range gates, or search harder for a contraction order with optimize=."
    )


def fits(size: int) -> bool:
    # Asking the system takes longer than small work does.
    return size <= 1 << 24 or size <= memory_limit()


def require_memory(size: int, action: str) -> None:
    if not fits(size):
        raise too_large(size, action, f"and the limit here is {in_units(memory_limit())}")


def out_of_memory(size: int, action: str) -> InputError:
    """The error for work that passed the limit, but for which memory then ran out."""
    return too_large(size, action, "which this process could not get")


@contextlib.contextmanager
def using(size: int, action: str) -> Iterator[None]:
    """For work that has passed the limit. The memory that it keeps must not count against it again."""
    try:
        yield
    except MemoryError:
        raise out_of_memory(size, action) from None


def needing(size: int, action: str) -> contextlib.AbstractContextManager[None]:
    require_memory(size, action)
    return using(size, action)
