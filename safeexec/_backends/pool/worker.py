"""The main loop of a process in `pool()`."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import sys

from safeexec._backends.pool.channel import CHORE, DISMISSAL, Channel, ProgressFile
from safeexec._protocol import messages
from safeexec._worker import dedicate, serve


def main(descriptor: int, progress_file: int) -> None:
    """Message 0 is the initializer's request, or empty. It is answered with nothing, or with its failure."""
    connection = socket.socket(fileno=descriptor)
    channel, progress = Channel(connection), ProgressFile(progress_file)
    os.set_inheritable(progress_file, False)
    dedicate()
    with connection, contextlib.suppress(EOFError, ConnectionError):
        # Without the driver's key, the proxies of its `multiprocessing.Manager` would be refused.
        multiprocessing.current_process().authkey = bytes(channel.receive()[1])  # type: ignore[arg-type]
        while True:
            number, request, blobs = channel.receive()
            if number == DISMISSAL or isinstance(request, Exception):
                return
            if number == CHORE:
                function, args = pickle.loads(request)
                function(*args)
                continue
            if not progress.begin(number):
                os._exit(0)
            reply = serve(request, blobs) if len(request) else []
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if number == 0 and reply and (failures := messages.failures_in(b"".join(reply))):
                channel.send(0, [failures[0].traceback.encode(errors="replace")])
                os._exit(1)
            channel.send(number, reply if number else [])
            del request, blobs, reply
