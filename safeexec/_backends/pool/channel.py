"""What links a worker to its driver: messages over a Unix socket, and a file that says how far it has got.

Large replies cross in anonymous shared memory.
"""

import contextlib
import errno
import os
import socket
import struct
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence

from safeexec._system import framing, mapping
from safeexec._system.framing import Chunk
from safeexec._system.locks import Lock

# A message's number and the sizes of its two parts. A first size of -1 stands for shared memory.
_HEADER = struct.Struct("<qqq")
_NUMBER = struct.Struct("<q")
_DESCRIPTOR = struct.Struct("i")
_ROOM_FOR_DESCRIPTOR, _WAS_DROPPED = socket.CMSG_LEN(_DESCRIPTOR.size), int(socket.MSG_CTRUNC)
_MAX_INLINE, _READ_AHEAD = 1 << 17, 1 << 12
#: The numbers of messages that are no task.
DISMISSAL, CHORE = -1, -2


def nameless_file() -> int:
    """The descriptor of a file that cannot be left behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("safeexec")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Channel:
    """One thread may receive while others send."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._lock = Lock()
        self._unsent: deque[Chunk] = deque()
        self._unread = bytearray()
        self._descriptors: deque[int | None] = deque()  # None for one that the limit on open files dropped
        connection.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        connection.set_inheritable(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)

    def post(self, number: int, first: bytes = b"", second: bytes = b"") -> None:
        """Send without waiting for the peer. If that has gone, the receiving side finds out."""
        data = b"".join((_HEADER.pack(number, len(first), len(second)), first, second))
        with self._lock:
            if self._unsent:
                self._unsent.append(data)
                return
            try:
                sent = self._socket.send(data, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:
                return
            if sent < len(data):
                self._unsent.append(memoryview(data)[sent:])
                threading.Thread(target=self._send_the_rest, name="safeexec-sender", daemon=True).start()

    def _send_the_rest(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._socket.sendall(self._unsent[0])
            with self._lock:
                self._unsent.popleft()
                if not self._unsent:
                    return

    def send(self, number: int, chunks: Sequence[Chunk]) -> None:
        size = framing.size(chunks)
        if size <= _MAX_INLINE:
            self._socket.sendall(b"".join([_HEADER.pack(number, size, 0), *chunks]))
        elif not self._share(number, chunks):
            for chunk in (_HEADER.pack(number, size, 0), *chunks):
                self._socket.sendall(chunk)

    def _share(self, number: int, chunks: Sequence[Chunk]) -> bool:
        """False if a limit on the size or number of files is in the way."""
        try:
            with open(nameless_file(), "wb") as file:
                file.writelines(chunks)
                file.flush()
                socket.send_fds(self._socket, [_HEADER.pack(number, -1, 0)], [file.fileno()])
        except OSError:
            return False
        return True

    def receive(self, peer_lives: Callable[[], bool] = lambda: True) -> tuple[int, Chunk | Exception, Chunk]:
        """The next message's number and parts, or an error in place of a part that was lost on arrival.

        Raises `EOFError` or `OSError` once the peer has gone.
        """
        while len(self._unread) < _HEADER.size:
            self._read_ahead(peer_lives)
        number, first, second = _HEADER.unpack_from(self._unread)
        del self._unread[: _HEADER.size]
        if first >= 0:
            return number, self._read(first, peer_lives), self._read(second, peer_lives) if second else b""
        if (descriptor := self._descriptors.popleft()) is None:
            return number, OSError(errno.EMFILE, os.strerror(errno.EMFILE)), b""
        try:
            return number, mapping.private_view(descriptor), b""
        except (OSError, MemoryError) as error:
            return number, error, b""
        finally:
            os.close(descriptor)

    def _read_ahead(self, peer_lives: Callable[[], bool]) -> None:
        """A small message arrives in the same call as its header. A read ends at the first descriptor."""
        try:
            data, attached, flags, _ = self._socket.recvmsg(_READ_AHEAD, _ROOM_FOR_DESCRIPTOR)
        except BlockingIOError:
            if peer_lives():
                return
            raise EOFError from None
        if not data:
            raise EOFError
        self._unread += data
        if attached or flags & _WAS_DROPPED:
            self._descriptors.append(None if flags & _WAS_DROPPED else _DESCRIPTOR.unpack(attached[0][2])[0])

    def _read(self, size: int, peer_lives: Callable[[], bool]) -> memoryview:
        start = self._unread[:size]
        del self._unread[:size]
        if len(start) == size:
            return memoryview(start)
        view, done = memoryview(bytearray(size)), len(start)
        view[:done] = start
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
        with self._lock:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is still sending
            self._socket.close()


class ProgressFile:
    """Holds the last request that the worker began, and the first that it must not begin.

    Each side writes its own number before it reads the other's. So if an interrupt and the start of its task
    coincide, the driver sees that the task has begun, or the worker sees that it must not.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def _read(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.descriptor, _NUMBER.size, offset), "little")

    def begin(self, number: int) -> bool:
        """On the worker. False if it must end instead."""
        os.pwrite(self.descriptor, _NUMBER.pack(number), 0)
        return not 0 < self._read(_NUMBER.size) <= number

    def begun(self) -> int:
        return self._read(0)

    def bar_from(self, number: int) -> None:
        os.pwrite(self.descriptor, _NUMBER.pack(number), _NUMBER.size)
