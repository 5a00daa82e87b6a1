"""Turning each wrapper into a blob, once, and again only after something that it reads is rebound."""

import dataclasses
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from safeexec._compat import jax_presence
from safeexec._serialize.inspecting import object_parts, walk
from safeexec._serialize.inspecting.digests import NestedWrapperError
from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.pickling import blobs, classification, nesting
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.classification import Kind
from safeexec._serialize.pickling.contents import Address, Mention
from safeexec._serialize.pickling.identity import IdentityKeys
from safeexec._serialize.pickling.pickler import Pickler, Purpose
from safeexec._serialize.reducers import jits
from safeexec._system.tables import IdentityTable

# Each blob has its own copy of what its wrapper captures. Once sizeable blobs have repeated this much of each
# other, the remaining wrappers of the stream share one.
_SIZEABLE, _MOST_REPEATED_BYTES = 1 << 12, 1 << 19


@dataclasses.dataclass(eq=False, slots=True)
class _PickledWrappers:
    """The blob of one wrapper, or of several that lead to each other. It keeps none of them alive."""

    blob: Blob
    inner: list["_PickledWrappers"]
    depth: int
    watch: Watch
    clears: int | None  # see `_clears_so_far`
    classes: weakref.WeakSet[type]
    keyed: dict[bytes, Any]
    mentions: list[Mention]
    live: dict[bytes, Any]
    has_code: bool


_Record = tuple[Address, _PickledWrappers]


class _PickledEarlier:
    """What this process has pickled for earlier tasks."""

    def __init__(self) -> None:
        self.wrappers: IdentityTable[_Record] = IdentityTable(4096, 2**31)
        self.arrays: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()


_earlier = _PickledEarlier()


def _clears_so_far() -> int | None:
    """How often JAX's caches have been cleared, after which it reads a jit's captures again."""
    if not jax_presence.imported():
        return None
    from safeexec._jax.compat import cache_clears

    return cache_clears.count()


class Serializer:
    """Serves one top-level stream and the streams of all the wrappers inside it."""

    def __init__(self, purpose: Purpose) -> None:
        self.purpose = purpose
        self.has_code = False
        self.classes: list[type] = []
        self.handles: list[Any] = []
        self.keyed: dict[bytes, Any] = {}  # what has an identity key in the top-level stream
        self.originals: dict[bytes, Any] = {}  # all that a result may name by key
        self.mentions: dict[Mention, bool] = {}  # the user's code in reach, and whether it is under a wrapper
        self.live: dict[bytes, Any] = {}  # see `live`
        self._keys: IdentityKeys | None = None
        self._for_workers = purpose in (Purpose.TASK, Purpose.HANDLE)
        self._arrays: dict[tuple[Any, ...], tuple[Any, Blob]] = {}
        self._records: dict[int, tuple[object, _Record]] = {}
        self._is_current: dict[_PickledWrappers, bool] = {}
        self._root: object = None
        self._aliases: Sequence[Alias] = ()
        self._clears: int | None = None  # read once for all its wrappers
        self._last_data, self._repeated_bytes = b"", 0.0
        self._included: set[_PickledWrappers] = set()
        # While wrappers are pickled: their ids, the blobs that they name, and whether those were sought.
        self._open: tuple[set[int], dict[_PickledWrappers, None], bool] | None = None

    def pickle(self, obj: Any, given: Sequence[Alias] = (), **options: Any) -> tuple[Pickler, bytes]:
        """Pickle the top-level stream. Returns the pickler too, for what it collected."""
        self._root, self._aliases = obj, given
        pickler, data, self.keyed = nesting.with_room(lambda: self._stream(obj, options))
        self.classes += pickler.contents.classes
        self.handles += pickler.contents.handles
        for handle in pickler.contents.handles:
            self.originals.update(handle.originals)
            self.live.update(handle.live)
            self.mentions.update(
                {m: under for m, under in handle.mentions.items() if not self.mentions.get(m)}
            )
        if self._for_workers:
            self.originals.update(self.keyed)
            self.originals.update(pickler.contents.held)
            self.live.update(pickler.contents.live)
            for mention in pickler.contents.mentions():
                self.mentions.setdefault(mention, False)
        return pickler, data

    def wrappers(self) -> list[tuple[Any, bytes]]:
        """Those that have blobs of their own, each with its key."""
        return [(wrapper, address.key) for wrapper, (address, _) in self._records.values()]

    def _stream(self, obj: object, options: dict[str, Any]) -> tuple[Pickler, bytes, dict[bytes, Any]]:
        try:
            return self._attempt(obj, options)
        except (NestedWrapperError, RecursionError, MemoryError):
            raise
        except Exception:  # A type that only an annotation names may be all that cannot be pickled.
            options = options | {"annotated": False}
        try:
            return self._attempt(obj, options)
        except (NestedWrapperError, RecursionError, MemoryError):
            raise
        except Exception:  # So may something that only a method needs, which the task may never call.
            if self.purpose is Purpose.STORAGE:
                raise
        return self._attempt(obj, options | {"can_send": object_parts.can_send_itself})

    def digest(self, obj: object) -> bytes | None:
        """It changes with anything that `obj` holds, and is known already for most of what was pickled."""
        self._keys = keys = self._keys or IdentityKeys(self, obj, in_wrapper=False)
        return nesting.with_room(lambda: keys.digest(obj))

    def _attempt(self, obj: object, options: dict[str, Any]) -> tuple[Pickler, bytes, dict[bytes, Any]]:
        in_wrapper = self._open is not None
        if not self._for_workers:
            pickler = Pickler(self, **options)
            return pickler, pickler.stream(obj), {}
        keys = IdentityKeys(self, obj, in_wrapper=in_wrapper)
        pickler = Pickler(self, keys, in_wrapper=in_wrapper, **options)
        given = () if in_wrapper else self._aliases
        data = pickler.stream(obj, given)
        views = [] if in_wrapper else pickler.views(given)
        if views or keys.constants_may_change():
            keys = keys.without_constants() if keys.constants_may_change() else keys
            pickler = Pickler(self, keys, in_wrapper=in_wrapper, **options)
            data = pickler.stream(obj, given, views)
        if not in_wrapper:
            self._keys = keys
        pickler.mutable = pickler.mutable or keys.saw_mutable or bool(pickler.contents.handles)
        return pickler, data, keys.by_key()

    def blob(self, wrapper: object) -> Address | None:
        if self._open is None:
            address, pickled = self._find(wrapper) or self._pickle_outermost(wrapper)
            self.originals.setdefault(address.key, wrapper)
            self._include(pickled)
            return address
        members, inner, searched = self._open
        if id(wrapper) in members:
            return None
        record = self._find(wrapper)
        if record is None:
            if searched:  # It is held in a way that only pickling shows, so it stays with its holder.
                return None
            raise NestedWrapperError
        inner[record[1]] = None
        return record[0]

    def _find(self, wrapper: object) -> _Record | None:
        if id(wrapper) in self._records:
            return self._records[id(wrapper)][1]
        record = _earlier.wrappers.get(wrapper) if self._for_workers else None
        if record is None or not self._check(record[1]):
            return None
        self._records[id(wrapper)] = wrapper, record
        return record

    def _check(self, outermost: _PickledWrappers) -> bool:
        """Whether nothing that these wrappers read has been rebound, nor have JAX's caches been cleared."""
        known, pending = self._is_current, [outermost]
        if self._clears is None:
            self._clears = _clears_so_far()
        while pending:
            pickled = pending[-1]
            if unknown := [inner for inner in pickled.inner if inner not in known]:
                pending += unknown
            elif pending.pop() not in known:
                is_traced = pickled.clears in (None, self._clears)
                known[pickled] = is_traced and all(map(known.get, pickled.inner)) and pickled.watch.holds()
        return known[outermost]

    def _include(self, outermost: _PickledWrappers) -> None:
        pending = [outermost]
        for pickled in pending:
            if pickled not in self._included:
                self._included.add(pickled)
                pending += pickled.inner
                self.live.update(pickled.live)
                self.has_code = self.has_code or pickled.has_code
                if pickled.classes:
                    self.classes += pickled.classes
                for key, function in pickled.keyed.items():
                    self.originals.setdefault(key, function)
                self.mentions.update(dict.fromkeys(pickled.mentions, True))

    def _pickle_outermost(self, wrapper: object) -> _Record:
        """A blob names those inside it by their content, so the innermost are pickled first."""
        try:
            self._pickle_unless_done([wrapper], searched=False)
        except NestedWrapperError:
            for group in self._groups(wrapper):
                self._pickle_unless_done(group, searched=True)
        return self._records[id(wrapper)][1]

    def _pickle_unless_done(self, group: list[Any], *, searched: bool) -> None:
        if self._repeated_bytes > _MOST_REPEATED_BYTES:
            self._repeated_bytes = -math.inf
            if rest := [wrapper for each in self._groups(self._root) for wrapper in each]:
                self._pickle_together(rest, searched=True)
        if id(group[0]) not in self._records:
            self._pickle_together(group, searched=searched)

    def _groups(self, outermost: object) -> list[list[Any]]:
        """The wrappers in reach that have no blob yet, innermost first. A cycle makes one group."""
        unsent: set[int] = set()

        def successors(obj: Any) -> Iterable[Any]:
            if classification.classify(obj) == (Kind.WRAPPER, None):
                if self._find(obj):
                    return ()
                unsent.add(id(obj))
            return object_parts.referents(obj)

        finished: dict[int, object] = {}
        groups = []
        for members in walk.components(outermost, successors, finished):
            finished.update((id(member), member) for member in members)
            groups.append([member for member in members if id(member) in unsent])
        return list(filter(None, groups))

    def _pickle_together(self, group: list[Any], *, searched: bool) -> None:
        inner: dict[_PickledWrappers, None] = {}
        self._open = set(map(id, group)), inner, searched
        try:
            pickler, data, keyed = self._stream(tuple(group) if group[1:] else group[0], {})
        finally:
            self._open = None
        depth = 1 + max((each.depth for each in inner), default=0)
        if depth > nesting.MAX_DEPTH:
            raise nesting.too_deep()
        if len(data) > _SIZEABLE:
            middle = len(data) // 2
            self._repeated_bytes += len(data) * (data[middle : middle + 64] in self._last_data)
            self._last_data = data
        contents = pickler.contents
        blob = Blob(blobs.digest(data), data, tuple(pickler.blobs.values()), jits.label(group[0]))
        mentions = [*contents.mentions(), *(each for handle in contents.handles for each in handle.mentions)]
        classes = weakref.WeakSet(contents.classes)
        pickled = _PickledWrappers(
            blob,
            list(inner),
            depth,
            Watch.of_bindings(contents).start(),
            _clears_so_far(),
            classes,
            keyed | contents.held,
            mentions,
            contents.live | {key: obj for handle in contents.handles for key, obj in handle.live.items()},
            pickler.has_code,
        )
        self._is_current[pickled] = True
        for position, wrapper in enumerate(group):
            record = Address(blob, position if group[1:] else None, jits.label(wrapper)), pickled
            self._records[id(wrapper)] = wrapper, record
            if self._for_workers:
                _earlier.wrappers.put(wrapper, record, len(data) // len(group))

    def constant(self, array: Any) -> Blob:
        """One blob for a large captured array, however many wrappers and submits share it."""
        address = blobs.address(array)
        if address not in self._arrays:
            data = blobs.array_bytes(array)
            key = blobs.data_key(data)
            blob = _earlier.arrays[key] = _earlier.arrays.get(key) or Blob(key, bytes(data))
            self._arrays[address] = array, blob
        return self._arrays[address][1]
