"""Noticing `cache_clear()` on a `functools.lru_cache`, even one that this process has never called."""

import gc
import sys
from typing import Any

from safeexec._system.tables import IdentityTable

# For each cache: how often it was found cleared, then its misses and the size of its table when last seen.
_seen: IdentityTable[tuple[int, int, int]] = IdentityTable(4096)
_ROOM = 50


def clearings(cached: Any) -> int:
    """Grows when `cached` has been cleared. Only clearing gives back the room in a dict."""
    tables = [part for part in gc.get_referents(cached) if type(part) is dict and part is not vars(cached)]
    table, misses, before = tables[-1] if tables else {}, cached.cache_info().misses, _seen.get(cached)
    count = 0 if before is None else before[0] + (misses < before[1] or sys.getsizeof(table) < before[2])
    if before is None or count != before[0]:
        fillers = dict.fromkeys(object() for _ in range(_ROOM))
        table.update(fillers)
        for filler in fillers:
            table.pop(filler, None)
    _seen.put(cached, (count, misses, min(sys.getsizeof(table), 1024) if tables else 0))
    return count
