"""Gives each intermediate array a place in one block of memory, which is reused once the array is dead."""

import bisect
from collections import defaultdict

ALIGNMENT = 64
_LARGE = 1 << 16


class Allocator:
    """Small places are reused at exactly their size, the latest first since it is still in cache.

    Large ones are cut from the gap that fits best, and gaps that touch are joined.
    """

    def __init__(self) -> None:
        self.size = 0
        self._small: dict[int, list[int]] = defaultdict(list)
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        size += -size % ALIGNMENT
        if size < _LARGE:
            if free := self._small[size]:
                return free.pop()
        elif fitting := [(stop - start, start, stop) for start, stop in self._gaps if stop - start >= size]:
            _, start, stop = min(fitting)
            at = bisect.bisect_left(self._gaps, (start, stop))
            self._gaps[at : at + 1] = [(start + size, stop)] if start + size < stop else []
            return start
        elif self._gaps and self._gaps[-1][1] == self.size:
            self.size = self._gaps.pop()[0]
        self.size += size
        return self.size - size

    def release(self, start: int, size: int) -> None:
        size += -size % ALIGNMENT
        if size < _LARGE:
            self._small[size].append(start)
            return
        stop = start + size
        at = bisect.bisect_left(self._gaps, (start, stop))
        if at < len(self._gaps) and self._gaps[at][0] == stop:
            stop = self._gaps.pop(at)[1]
        if at and self._gaps[at - 1][1] == start:
            at -= 1
            start = self._gaps.pop(at)[0]
        self._gaps.insert(at, (start, stop))
