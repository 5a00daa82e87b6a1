"""Messages from any process on this host to one reader, through a named pipe.

What was written is not lost if the writer dies. A writer waits while the reader is behind, so a flood of
messages takes up neither memory nor disk.
"""

import contextlib
import os
import select
import struct
import threading
from collections.abc import Callable

from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import LRU

# A write of up to `PIPE_BUF` bytes is never mixed with another, so a message goes in packets of that size.
# Each starts with the message's id, the size of its own piece, and how many packets are still to come.
_HEADER = struct.Struct("<8sHI")
_PIECE_BYTES = select.PIPE_BUF - _HEADER.size
_MORE_THAN_A_PIPE_HOLDS = 1 << 20


class PipeWriter:
    """Raises `OSError` if nobody on this host reads the pipe."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(self._descriptor, True)

    def write(self, message: bytes) -> None:
        name, starts = os.urandom(8), range(0, len(message), _PIECE_BYTES)
        for count, start in enumerate(starts, 1):
            piece = message[start : start + _PIECE_BYTES]
            os.write(self._descriptor, _HEADER.pack(name, len(piece), len(starts) - count) + piece)

    def close(self) -> None:
        os.close(self._descriptor)


class PipeReader(PerProcess):
    """Makes the pipe, and calls `receive` with each message, in order, on a thread of its own."""

    _descriptor: int | None = None

    def __init__(self, path: str, receive: Callable[[bytes], None]) -> None:
        super().__init__()
        os.mkfifo(path, 0o600)
        # Open for writing too, or each writer that left would look like the end of the input.
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._receive = receive
        self._unfinished: LRU[bytes, list[bytes]] = LRU(1024)  # Some never end, as their writer died.
        self._is_closing = False
        self._thread = threading.Thread(target=self._listen, name="safeexec-logs", daemon=True)
        self._thread.start()

    def renew(self) -> None:
        """A fork that kept the pipe open would leave writers waiting after the reader has gone."""
        self._lock = Lock()
        self._close_descriptor()

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._descriptor or 0, select.POLLIN)
        while not self._is_closing:
            poll.poll()
            self.drain()

    def drain(self) -> None:
        """Return once every message that was written before this call has been received."""
        with self._lock:
            try:
                data = b"" if self._descriptor is None else os.read(self._descriptor, _MORE_THAN_A_PIPE_HOLDS)
            except BlockingIOError:
                return
            offset = 0
            while offset < len(data):
                name, size, to_come = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + size
                pieces = self._unfinished.get(name) or []
                pieces.append(data[offset - size : offset])
                if to_come:
                    self._unfinished.put(name, pieces)
                elif size:
                    self._unfinished.discard(name)
                    self._receive(b"".join(pieces))

    def close(self) -> None:
        self._is_closing = True
        if self._descriptor is not None:
            with contextlib.suppress(BlockingIOError):  # A full pipe wakes the thread too.
                os.write(self._descriptor, _HEADER.pack(b"", 0, 0))
            if self._thread is not threading.current_thread():
                self._thread.join()
        with self._lock:
            self._close_descriptor()

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
