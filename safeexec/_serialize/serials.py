"""Numbers that tell equal objects apart, and that a copy back from a worker shares with its original."""

import itertools

from safeexec._system.tables import IdentityTable

_own: IdentityTable[bytes] = IdentityTable(1 << 16)
_inherited: IdentityTable[bytes] = IdentityTable(1 << 16)
_counter = itertools.count()


def of(obj: object) -> bytes:
    serial = _inherited.get(obj) or _own.get(obj)
    if serial is None:
        serial = b"%d" % next(_counter)
        _own.put(obj, serial)
    return serial


def inherit(copy: object, original: object) -> None:
    _inherited.put(copy, of(original))


def inherited(obj: object) -> bytes | None:
    return _inherited.get(obj)
