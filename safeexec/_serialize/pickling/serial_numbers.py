"""Numbers that tell equal objects apart, and that a copy back from a worker shares with its original."""

import itertools

from safeexec._system.tables import IdentityTable


class _Serials:
    def __init__(self) -> None:
        self._table: IdentityTable[tuple[bytes, bool]] = IdentityTable(1 << 17)
        self._counter = itertools.count()

    def of(self, obj: object) -> bytes:
        entry = self._table.get(obj)
        if entry is None:
            entry = b"%d" % next(self._counter), False
            self._table.put(obj, entry)
        return entry[0]

    def inherit(self, copy: object, original: object) -> None:
        self._table.put(copy, (self.of(original), True))

    def is_inherited(self, obj: object) -> bool:
        entry = self._table.get(obj)
        return entry is not None and entry[1]


serials = _Serials()
