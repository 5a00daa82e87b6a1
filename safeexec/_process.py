"""Which process this is, on any host and across forks."""

import os

_token = os.urandom(8)


def token() -> bytes:
    """Random bytes that no other process has."""
    return _token


def _renew() -> None:
    global _token
    _token = os.urandom(8)


os.register_at_fork(after_in_child=_renew)
