"""Objects that a task cannot simply get a copy of: random generators, context variables and mapped files.

A task's stream holds only a key for each. Whoever sends the stream describes them beside it, and whoever
loads it supplies them. So a generator that has moved on does not make the function that holds it differ.
"""

import contextlib
import contextvars
import mmap
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safeexec._serialize.loading import context
from safeexec._serialize.pickling import blobs
from safeexec._system.tables import IdentityTable

# Each key starts with its kind.
GENERATOR, SPLIT_KEY, VARIABLE, FILE = b"generator ", b"key ", b"variable ", b"file "

#: A read-only array from a file up to this size is copied at `submit`, so that the file may be rewritten.
SMALL_FILE_BYTES = 1 << 18

#: The JAX keys that tasks split. Each has the same key here as those that it has replaced.
split_keys: IdentityTable[bytes] = IdentityTable(4096)

#: Whoever loads a stream sets this to what gives the object for a key.
supplier: contextvars.ContextVar[Callable[[bytes], Any]] = contextvars.ContextVar("supplier")
_GENERATORS = (
    ("numpy.random", "BitGenerator"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "SeedSequence"),
    ("torch", "Generator"),
    ("flax.nnx", "RngKey"),
)
VIEWS = ("numpy", "void"), ("numpy", "ndarray")


def loaded_types(*named: tuple[str, str]) -> tuple[Any, ...]:
    """Those of these classes whose modules are imported."""
    return tuple(filter(None, (getattr(sys.modules.get(module), name, None) for module, name in named)))


def types() -> tuple[type, ...]:
    """The classes, other than arrays, whose instances may be live."""
    return random.Random, contextvars.ContextVar, *loaded_types(*_GENERATORS, ("numpy", "memmap"))


def is_key(obj: Any) -> bool:
    """A typed key, or what `jax.random.PRNGKey` gives."""
    return may_be_keys(obj) and (type(obj).__name__ == "PRNGKeyArray" or obj.ndim == 1)


def may_be_keys(obj: Any) -> bool:
    """As `is_key`, and also a batch of raw keys, which looks just like a list of a graph's edges."""
    if type(obj).__name__ == "PRNGKeyArray":
        return True
    return type(obj).__name__ == "ArrayImpl" and obj.dtype == "uint32" and obj.shape[-1:] == (2,)


def is_generator(obj: object) -> bool:
    """Whether `obj` holds the state of a stream of random numbers. NumPy's `Generator` only wraps one."""
    has_state = isinstance(obj, (random.Random, *loaded_types(*_GENERATORS)))
    return has_state and not isinstance(obj, random.SystemRandom)


def mapped_root(array: Any) -> Any:
    """The `np.memmap` that `array` is a view of, unless that is copy-on-write. Otherwise None."""
    while hasattr(array.base, "base"):  # `as_strided` puts an object of its own in between.
        array = array.base
    is_shared = isinstance(array.base, mmap.mmap) and getattr(array, "mode", "c") != "c"
    return array if is_shared else None


def reduce_mapped_view(obj: Any) -> tuple[Any, ...] | None:
    """For a masked array in a mapped file, which NumPy would copy. None for anything else."""
    if not isinstance(obj, loaded_types(("numpy.ma", "MaskedArray"))) or mapped_root(obj) is None:
        return None
    return masked, (type(obj), obj.data, obj.mask, obj.fill_value, obj.hardmask)


def masked(cls: Any, data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    return cls(data, mask=mask, fill_value=fill_value, hard_mask=is_hard)


def _version_of_file(root: Any) -> object:
    """A small file goes by its contents, since a write through another map need not change its time."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        # Reading past the end of a file that has been cut short would kill the process.
        if root.offset + root.nbytes <= root.base.size() <= SMALL_FILE_BYTES:
            return blobs.data_key(root.base[:])
        return os.stat(root.filename).st_mtime_ns
    return None


def key_of(obj: Any) -> bytes | None:
    """None unless `obj`, which is an array or of one of `types()`, is live."""
    if isinstance(obj, loaded_types(("numpy", "ndarray"))):
        root = mapped_root(obj) if obj.size else None
        if root is None:
            return None
        # What a worker has copied or derived from the file must not outlast a change.
        written = None if obj.flags.writeable else _version_of_file(root)
        return FILE + blobs.digest(repr((blobs.address(obj), type(obj), root.filename, written)).encode())
    if type(obj) is contextvars.ContextVar:
        return b"%b%b %x" % (VARIABLE, obj.name.encode(), id(obj))
    return b"%b%b %x" % (GENERATOR, type(obj).__name__.encode(), id(obj)) if is_generator(obj) else None


def is_stream(key: bytes) -> bool:
    """Whether each call gets another value for this key."""
    return key.startswith((GENERATOR, SPLIT_KEY))


@contextlib.contextmanager
def supplied_by(supply: Callable[[bytes], Any]) -> Iterator[None]:
    outer = supplier.set(supply)
    try:
        yield
    finally:
        supplier.reset(outer)


def fetch(key: bytes) -> Any:
    return supplier.get()(key)


def is_nnx_variable(obj: object) -> bool:
    """Whether `obj` is meant to be updated in place, so that updating a copy of it misleads."""
    variable, counter = loaded_types(("flax.nnx", "Variable")), loaded_types(("flax.nnx", "RngState"))
    return isinstance(obj, variable) and not isinstance(obj, counter)


def marked(key: bytes, build: Callable[..., Any], *args: Any) -> Any:
    """Builds an nnx variable, and lists it under `key` for whoever wants to know if the task updates it."""
    obj = context.current().nnx_variables[key] = build(*args)
    return obj
