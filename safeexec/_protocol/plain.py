"""Plain data: numbers, strings and small arrays, which the standard pickler sends faithfully and quickly."""

import sys
from typing import Any

from safeexec._serialize.pickling import blobs
from safeexec._serialize.reducers import objects

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


def is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def is_plain(value: Any) -> bool:
    cls = type(value)
    if cls in ATOMS:
        return (cls is not str and cls is not bytes) or len(value) < blobs.LARGE_ARRAY_BYTES
    if cls.__module__ != "numpy" or objects.registered:
        return False
    numpy = sys.modules["numpy"]
    is_numeric = isinstance(value, numpy.generic) or cls is numpy.ndarray
    return is_numeric and value.dtype.kind in "biufc" and value.nbytes < blobs.LARGE_ARRAY_BYTES


def snapshot(value: Any) -> Any:
    """Plain data as it is now, to be pickled later."""
    if not is_array(value):
        return value
    copy = value.copy("A")
    if not value.flags.writeable:
        copy.flags.writeable = False
    return copy
