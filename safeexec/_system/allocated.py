"""How much memory this process has allocated and not yet freed."""

import ctypes
import time

_SHARE_OF_TIME = 0.02


class _HeapInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "ordblks", "smblks", "hblks", "mapped", "usm", "fsm", "in_use", "free", "keep")
    ]


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo is not None:
    _mallinfo.restype = _HeapInfo


def allocated() -> int:
    """Bytes, by glibc's count, or 0 without it. The resident size would not show memory that is reused."""
    if _mallinfo is None:
        return 0
    info = _mallinfo()
    return int(info.in_use + info.mapped)


class Gauge:
    """A recent value of `allocated`, which is slow in a fragmented heap and so is read only now and then."""

    _value, _expires = 0, 0.0

    def read(self) -> int:
        return self._value if time.perf_counter() < self._expires else self.refresh()

    def refresh(self) -> int:
        start = time.perf_counter()
        self._value = allocated()
        self._expires = start + (time.perf_counter() - start) / _SHARE_OF_TIME
        return self._value
