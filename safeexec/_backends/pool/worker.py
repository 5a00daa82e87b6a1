"""The main loop of a process in `pool()`."""

import contextlib
import os
import socket
import sys

from safeexec._backends.pool.channel import Channel
from safeexec._serialize import stored
from safeexec._worker import serve

_MAX_INLINE = 1 << 17


def main(connection: int, progress: int) -> None:
    """`progress` is a file that holds how many requests have been started, once this worker is ready."""
    channel = Channel(socket.socket(fileno=connection), _MAX_INLINE)
    os.set_inheritable(progress, False)
    with contextlib.suppress(EOFError, ConnectionError):
        setup, _ = channel.receive()
        sys.argv[:], initializer, args = stored.loads(setup)
        if initializer is not None:
            initializer(*args)
        started = 0
        os.pwrite(progress, b"0", 0)
        while (parts := channel.receive())[0]:
            started += 1
            os.pwrite(progress, b"%d" % started, 0)
            reply = serve(*parts)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            channel.send(reply)
            del parts, reply
