"""Keys that let an unchanged function or object keep its identity on a worker.

JAX caches on identity, so `jax.jit(g)` inside a task, or a static `self`, would otherwise compile anew for
each task. A key covers everything in the object's reach, so a changed object never meets an old trace.
"""

import collections
import functools
import sys
import types
from typing import Any, Protocol, Self

from safeexec._compat import jax_presence, lru_caches
from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.digests import Digests, OverBudgetError
from safeexec._serialize.pickling import blobs, pickler
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Address
from safeexec._serialize.pickling.serial_numbers import serials
from safeexec._serialize.reducers import functions, jits, objects
from safeexec._system import this_process

_MAX_OBJECTS = 128
# Data that is neither called nor a `self` is rarely a static argument, so little is spent on it.
_SPARE_STREAM_BYTES, _SPARE_ARRAY_BYTES = 1 << 18, 1 << 24


class ConstantSource(pickler.BlobSource, Protocol):
    def constant(self, array: Any) -> Blob: ...


def is_pytree(obj: object) -> bool:
    if not jax_presence.imported():
        return False
    from safeexec._jax import pytrees

    return pytrees.is_node(obj)


class _Budget:
    """The source of a stream's digests. It limits what is spent on objects that may not need a key."""

    def __init__(self, source: ConstantSource) -> None:
        self._source, self.purpose = source, source.purpose
        self.applies = False
        self.captured_arrays: set[tuple[Any, ...]] = set()
        self._stream_bytes, self._array_bytes = _SPARE_STREAM_BYTES, _SPARE_ARRAY_BYTES

    def blob(self, wrapper: object) -> Address | None:
        return self._source.blob(wrapper)

    @property
    def is_spent(self) -> bool:
        return self._stream_bytes < 0

    def spend(self, size: int) -> None:
        if self.applies:
            self._stream_bytes -= size
            if self._stream_bytes < 0:
                raise OverBudgetError

    def array_digest(self, array: Any) -> bytes:
        if not self.applies:
            self.captured_arrays.add(blobs.address(array))
            return self._source.constant(array).key
        self._array_bytes -= array.nbytes
        if self._array_bytes < 0:
            raise OverBudgetError
        return blobs.data_key(blobs.array_bytes(array))


class IdentityKeys:
    """Hands out the keys for one stream, whose `root` is a call, a wrapper or the object of a handle."""

    def __init__(self, source: ConstantSource, root: Any, *, in_wrapper: bool) -> None:
        self._source, self._root = source, root
        # What a wrapper captures stays loaded with it, so only sharing its constant functions is of use.
        self._only_constants = in_wrapper
        self._is_handle = source.purpose is pickler.Purpose.HANDLE
        self._budget = _Budget(source)
        self._digests = Digests(self._budget, only_constants=in_wrapper)
        self.saw_mutable = False
        self._allow_constants = True
        self._saw_constant = self._saw_rebinding = False
        self._keys: dict[int, tuple[object, bytes | None, bool]] = {}
        self._occurrences: collections.Counter[bytes] = collections.Counter()
        self._objects = 0
        self._selves: set[int] = set()

    def constants_may_change(self) -> bool:
        """Whether one function could assign to a variable that another, taken for constant, reads."""
        return self._saw_constant and self._saw_rebinding

    def without_constants(self) -> Self:
        self._allow_constants = False
        self._keys.clear()
        self._occurrences.clear()
        self._objects = 0
        return self

    def digest(self, obj: object) -> bytes | None:
        return self._digests.of(obj).value

    def by_key(self) -> dict[bytes, object]:
        return {key: obj for obj, key, _ in self._keys.values() if key is not None}

    def function_key(self, function: types.FunctionType) -> tuple[bytes | None, bool]:
        self._saw_rebinding = self._saw_rebinding or bytecode.facts(function.__code__).rebinds
        return self._key(function)

    def captures(self, function: types.FunctionType) -> functions.Captures:
        return self._digests.captures.get(id(function)) or functions.captures(function)

    def object_key(self, obj: Any) -> bytes | None:
        if self._only_constants:
            return None
        cls: Any = type(obj)
        if cls is types.MethodType:
            self._selves.add(id(obj.__self__))
            return None
        if cls is objects.MEMOISED_TYPE:
            return None if names.library_name_of(obj) else self._key(obj)[0]
        if id(obj) in self._keys:
            return self._keys[id(obj)][1]
        if self._objects >= _MAX_OBJECTS:
            return None
        # A bound method compares its `self` by identity, whatever that object's own `==` does.
        has_methods = callable(obj) or id(obj) in self._selves
        if cls.__hash__ is not object.__hash__ and (not has_methods or is_pytree(obj)):
            return None
        if not (cls is functools.partial or self._digests.is_plain_instance(obj)):
            return None
        wanted = has_methods or self._may_be_static(obj)
        if not (wanted or ("jax" in sys.modules and not self._budget.is_spent)):
            return None
        self._objects += 1
        self._budget.applies = not wanted
        try:
            return self._key(obj)[0]
        finally:
            self._budget.applies = False

    def _may_be_static(self, obj: object) -> bool:
        if self._is_handle:
            return True  # A handle is hashed only at `put`, so assuming this costs little.
        function, args, kwargs = self._root[:3]
        jitted = jits.kind_of(getattr(function, "__func__", function))
        return bool(jitted) and any(obj is arg for arg in (*args, *kwargs.values()))

    def _key(self, obj: object) -> tuple[bytes | None, bool]:
        if id(obj) not in self._keys:
            self._keys[id(obj)] = obj, *self._new_key(obj)
        return self._keys[id(obj)][1:]

    def _new_key(self, obj: object) -> tuple[bytes | None, bool]:
        try:
            digest, constant = self._digests.of(obj)
        except OverBudgetError:
            digest, constant = None, False
        if digest and constant and self._allow_constants:
            self._saw_constant = True
            return self._numbered(digest), True
        self.saw_mutable = True
        if digest is None or self._only_constants:
            return None, False
        if type(obj) is objects.MEMOISED_TYPE:
            digest += b"%d," % lru_caches.clearings(obj)
        # Two equal objects may be changed differently by their tasks, so they must not share a trace.
        return self._numbered(b"%b%b%b." % (digest, this_process.token(), serials.of(obj))), False

    def _numbered(self, digest: bytes) -> bytes:
        """Twins in one stream must stay two objects."""
        self._occurrences[digest] += 1
        return digest + b"%d" % self._occurrences[digest]

    def constant(self, array: Any) -> Blob | None:
        """The blob of a large array that is captured, rather than an argument of this one task."""
        lasting = (
            self._only_constants or self._is_handle or blobs.address(array) in self._budget.captured_arrays
        )
        return self._source.constant(array) if lasting else None
