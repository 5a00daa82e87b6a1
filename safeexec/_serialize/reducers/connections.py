"""Sockets, pipes and the proxies of a `multiprocessing.Manager`, which stay connected when they are sent."""

import contextlib
import itertools
import os
import socket
import sys
import threading
import weakref
from typing import Any

from safeexec._errors import LoadError
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock


def types() -> tuple[type, ...]:
    optional = ("multiprocessing.connection", "Connection"), ("multiprocessing.managers", "BaseProxy")
    found = (getattr(sys.modules.get(module), name, None) for module, name in optional)
    return socket.SocketType, *filter(None, found)


def reduce(obj: Any, *, is_held: bool) -> tuple[tuple[Any, ...], object]:
    """A reduction, and an object that keeps it valid.

    With `is_held`, the caller keeps that object alive until the last load. Otherwise it serves one load.
    """
    if not isinstance(obj, socket.SocketType | sys.modules["multiprocessing.connection"].Connection):
        rebuild, (*args, options) = obj.__reduce__()
        # A worker that `multiprocessing` did not start has another key.
        return (rebuild, (*args, options | {"authkey": bytes(obj._authkey)})), obj
    loan = _Loan(obj.fileno())
    ticket = _lender.lend(loan, is_held)
    if isinstance(obj, socket.SocketType):
        return (borrow_socket, (ticket, obj.gettimeout())), loan
    return (borrow_connection, (ticket, obj.readable, obj.writable)), loan


class _Loan:
    """A duplicate of a file descriptor, so that its owner may close the original at once."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)


class _Lender(PerProcess):
    """Hands descriptors to processes of this host. A loan can be fetched many times."""

    def renew(self) -> None:
        self._lock = Lock()
        self._loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()
        self._until_first_use: dict[int, _Loan] = {}
        self._numbers = itertools.count()
        self._listener: Any = None
        self._secret = os.urandom(32)

    def lend(self, loan: _Loan, is_held: bool) -> tuple[str, bytes, int]:
        from multiprocessing.connection import Listener

        with self._lock:
            if self._listener is None:
                self._listener = Listener(family="AF_UNIX", backlog=64, authkey=self._secret)
                threading.Thread(target=self._serve, name="safeexec-lender", daemon=True).start()
            number = next(self._numbers)
            self._loans[number] = loan
            if not is_held:
                self._until_first_use[number] = loan
            return self._listener.address, self._secret, number

    def _serve(self) -> None:
        from multiprocessing import AuthenticationError, reduction

        while True:
            # After any of these the borrower's read fails, and it raises the error that the user sees.
            failures = OSError, EOFError, KeyError, AuthenticationError
            with contextlib.suppress(*failures), self._listener.accept() as borrower:
                number = int(borrower.recv_bytes())
                reduction.send_handle(borrower, self._loans[number].descriptor, 0)
                self._until_first_use.pop(number, None)


_lender = _Lender()


def _borrow(ticket: tuple[str, bytes, int]) -> int:
    from multiprocessing import connection, reduction

    address, secret, number = ticket
    try:
        with connection.Client(address, authkey=secret) as lender:
            lender.send_bytes(b"%d" % number)
            return reduction.recv_handle(lender)
    except (OSError, EOFError) as error:
        raise LoadError(
            "A socket or pipe can be sent only within one host, by a process that still runs. "
            "Send an address, and connect inside the task."
        ) from error


def borrow_socket(ticket: tuple[str, bytes, int], timeout: float | None) -> socket.socket:
    borrowed = socket.socket(fileno=_borrow(ticket))
    borrowed.settimeout(timeout)
    return borrowed


def borrow_connection(ticket: tuple[str, bytes, int], readable: bool, writable: bool) -> Any:
    from multiprocessing.connection import Connection

    return Connection(_borrow(ticket), readable, writable)
