"""Turning a compiled wrapper into a blob, once, and again only after something it reads is rebound."""

import collections
import contextlib
import dataclasses
import types
import weakref
from collections.abc import Callable
from typing import Any

from safeexec._serialize import blobs, code, functions, names, wrappers
from safeexec._serialize.blobs import Blob
from safeexec._serialize.identity import CycleError, Identities
from safeexec._serialize.pickler import Pickler, Purpose
from safeexec._system.tables import IdentityTable

_UNBOUND = object()


def _hold(value: object) -> Callable[[], object]:
    """Weakly where possible, since the value may lead back to the wrapper and keep it alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class _Watch:
    """The bindings that one function had when it was frozen."""

    def __init__(self, function: types.FunctionType, held: functions.Captures) -> None:
        self._function = weakref.ref(function)
        self._names = () if held.library else code.facts(function.__code__).global_names
        self._values = [_hold(value) for value in self._read(function)]

    def _read(self, function: types.FunctionType) -> list[object]:
        scope = function.__globals__
        values = [scope.get(name, _UNBOUND) for name in self._names]
        values += (function.__code__, function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                values.append(cell.cell_contents)
            except ValueError:
                values.append(_UNBOUND)
        return values

    def holds(self) -> bool:
        function = self._function()
        if function is None:
            return True  # made during pickling, or replaced in place, which is not tracked
        for value, held in zip(self._read(function), self._values, strict=True):
            # A dead reference reads None, which is not the None that may have replaced it.
            if value is not held() or (value is None and isinstance(held, weakref.ref)):
                return False
        return True


@dataclasses.dataclass
class _Frozen:
    watches: list[_Watch] = dataclasses.field(default_factory=list)
    classes: weakref.WeakSet[type] = dataclasses.field(default_factory=weakref.WeakSet)
    functions: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    has_code: bool = False


_frozen: IdentityTable[tuple[Blob, _Frozen]] = IdentityTable(4096, 2**31)


class Serializer:
    """Serves one top-level stream and the streams of all the wrappers inside it."""

    def __init__(self, purpose: Purpose) -> None:
        self.purpose = purpose
        self.classes: list[type] = []
        # What has a key in the top-level stream, then what has one inside each of its programs.
        self.originals: collections.ChainMap[bytes, Any] = collections.ChainMap()
        self.has_code = False
        self.constants: dict[tuple[Any, ...], tuple[Any, Blob]] = {}
        self._open: list[tuple[object, _Frozen]] = []
        self._inlined: list[int] = []
        self._seen: dict[int, tuple[object, tuple[Blob, _Frozen] | None]] = {}

    def saw_function(self, function: types.FunctionType, held: functions.Captures) -> None:
        if self._open and self.purpose is Purpose.TASK and not names.is_jax(held.library):
            self._open[-1][1].watches.append(_Watch(function, held))

    def saw_class(self, cls: type) -> None:
        self.classes.append(cls)
        if self._open:
            self._open[-1][1].classes.add(cls)

    def blob(self, wrapper: object, kind: str) -> Blob | None:
        for depth, (outer, _) in enumerate(self._open):
            if outer is wrapper:
                if depth < len(self._open) - 1:
                    raise CycleError
                return None
        if id(wrapper) not in self._seen:
            made = self._recall(wrapper) or self._freeze(wrapper, kind)
            self._seen[id(wrapper)] = wrapper, made
            if made is None:
                self._inlined.append(id(wrapper))
        found = self._seen[id(wrapper)][1]
        if found is None:
            return None
        blob, frozen = found
        self.has_code = self.has_code or frozen.has_code
        if frozen.classes:
            self.classes += frozen.classes
        if self._open:
            outer_frozen = self._open[-1][1]
            outer_frozen.watches = list(dict.fromkeys(outer_frozen.watches + frozen.watches))
            outer_frozen.classes |= frozen.classes
            outer_frozen.functions |= frozen.functions
        elif self.originals.maps[0].setdefault(blob.key, wrapper) is wrapper:
            self.originals.maps.append(frozen.functions)
        return blob

    def _recall(self, wrapper: object) -> tuple[Blob, _Frozen] | None:
        found = _frozen.get(wrapper) if self.purpose is Purpose.TASK else None
        return found if found and all(watch.holds() for watch in found[1].watches) else None

    def _freeze(self, wrapper: object, kind: str) -> tuple[Blob, _Frozen] | None:
        frozen, inlined_before = _Frozen(), len(self._inlined)
        self._open.append((wrapper, frozen))
        try:
            with contextlib.suppress(CycleError):
                pickler, data = self.pickle(wrapper)
                frozen.has_code = pickler.has_code
                found = Blob(blobs.digest(data), data, tuple(pickler.blobs.values()), wrappers.label(wrapper))
                if self.purpose is Purpose.TASK:
                    _frozen.put(wrapper, (found, frozen), len(data))
                # Those that had to stay inside this stream get blobs of their own when met outside it.
                while len(self._inlined) > inlined_before:
                    del self._seen[self._inlined.pop()]
                return found, frozen
            return None
        finally:
            self._open.pop()

    def pickle(self, obj: object, **options: Any) -> tuple[Pickler, bytes]:
        """Pickle one stream. Returns the pickler too, for what it collected."""
        if self.purpose is not Purpose.TASK:
            pickler = Pickler(self, **options)
            return pickler, pickler.stream(obj)
        identities = Identities(self, in_program=bool(self._open), root=obj)
        pickler = Pickler(self, identities, **options)
        data = pickler.stream(obj)
        if identities.constants_may_change():
            pickler = Pickler(self, identities.without_constants(), **options)
            data = pickler.stream(obj)
        pickler.mutable = identities.saw_mutable
        (self._open[-1][1].functions if self._open else self.originals).update(identities.by_key())
        return pickler, data

    def constant(self, array: Any) -> Blob:
        """One blob for a large captured array, however many programs and submits share it."""
        address = blobs.address(array)
        if address not in self.constants:
            data = blobs.array_bytes(array)
            key = blobs.digest(b"array", data)
            blob = _constants.get(key) or Blob(key, bytes(data))
            _constants[key] = blob
            self.constants[address] = array, blob
        return self.constants[address][1]


_constants: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()
