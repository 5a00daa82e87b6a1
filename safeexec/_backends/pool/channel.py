"""Messages over a Unix socket. Large ones cross in anonymous shared memory, which cannot be left behind."""

import mmap
import os
import resource
import socket
import struct
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from safeexec._system import framing
from safeexec._system.framing import Chunk

# The sizes of a message's two parts, negative for a part that is in shared memory.
_HEADER = struct.Struct("<qq")
_WORTH_MAPPING = 1 << 20
# Each segment and each mapping holds a file descriptor, and those are few.
_MAX_OPEN = min(128, max(256, resource.getrlimit(resource.RLIMIT_NOFILE)[0]) // 8)
_open: weakref.WeakSet[Any] = weakref.WeakSet()


class Segment:
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("safeexec")
        else:
            with tempfile.TemporaryFile() as nameless:
                self.descriptor = os.dup(nameless.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        with open(self.descriptor, "wb", closefd=False) as file:
            file.writelines(chunks)
        self.size = framing.size(chunks)


def hold(chunks: Sequence[Chunk]) -> bytes | Segment:
    """The one copy of a message that may wait long before it is sent."""
    if framing.size(chunks) < _WORTH_MAPPING or len(_open) >= _MAX_OPEN:
        return b"".join(chunks)
    segment = Segment(chunks)
    _open.add(segment)
    return segment


def _read_segment(descriptor: int, size: int) -> memoryview:
    try:
        if size >= _WORTH_MAPPING and len(_open) < _MAX_OPEN:
            # Copy on write, so that a task cannot change what a rerun of it will see.
            mapping = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
            _open.add(mapping)
            return memoryview(mapping)
        view, done = memoryview(bytearray(size)), 0
        while done < size:
            done += os.preadv(descriptor, [view[done:]], done)
        return view
    finally:
        os.close(descriptor)


class Channel:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket, max_inline: int) -> None:
        self._socket, self._max_inline = connection, max_inline
        connection.set_inheritable(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)

    def send(self, first: Sequence[Chunk] | Segment, second: Sequence[Chunk] = ()) -> None:
        sizes, inline, segments = [], list[Chunk](), []
        for part in (first, second):
            if not isinstance(part, Segment) and (size := framing.size(part)) <= self._max_inline:
                inline += part
                sizes.append(size)
            else:
                segments.append(part if isinstance(part, Segment) else Segment(part))
                sizes.append(-segments[-1].size)
        data = b"".join([_HEADER.pack(*sizes), *inline])
        sent = socket.send_fds(self._socket, [data], [s.descriptor for s in segments]) if segments else 0
        self._socket.sendall(data[sent:])

    def receive(self, peer_lives: Callable[[], bool] = lambda: True) -> list[memoryview]:
        """The next message's two parts. Raises `EOFError` or `OSError` once the peer has gone."""
        while True:
            try:
                start, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, 2)
                break
            except BlockingIOError:
                if not peer_lives():
                    raise EOFError from None
        sizes = _HEADER.unpack(start + self._read(_HEADER.size - len(start), peer_lives))
        if len(descriptors) != sum(size < 0 for size in sizes):
            raise OSError("too many open files to receive shared memory")
        return [
            _read_segment(descriptors.pop(0), -size) if size < 0 else self._read(size, peer_lives)
            for size in sizes
        ]

    def _read(self, size: int, peer_lives: Callable[[], bool]) -> memoryview:
        view, done = memoryview(bytearray(size)), 0
        while done < size:
            try:
                count = self._socket.recv_into(view[done:])
            except BlockingIOError:
                if peer_lives():
                    continue
                count = 0
            if count == 0:
                raise EOFError
            done += count
        return view

    def check_peer_every(self, seconds: int) -> None:
        """A fork of the peer keeps the socket open after the peer has died."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))

    def close(self) -> None:
        self._socket.close()
