"""Objects that a task holds, and that one of its jits has captured too.

A jit that travels by value stays on the worker with a copy of its own of each. The driver says which of the
task's objects these are, so that the worker can put the task's in their place once they differ.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.loading import context
from safeexec._serialize.pickling import aliases, views
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.reducers import jits
from safeexec._state.traces import paths
from safeexec._state.traces.paths import Path
from safeexec._state.variables import places
from safeexec._system.tables import IdentityTable

# On the driver


class _Captured:
    """What one version of a jit has captured. It holds ids only, so that the jit can be freed."""

    def __init__(self, jit: Any, key: bytes) -> None:
        tree = paths.Tree(jit)
        found = [part for _, _, part in tree.grow() if paths.is_changeable(part)]
        self.key, self.ids = key, set(map(id, found))
        #: By the id of the array that owns their memory.
        self.arrays: dict[int, list[Path]] = collections.defaultdict(list)
        for array in filter(aliases.is_array, found):
            self.arrays[id(aliases.owner_of(array))].append(tree.path(array))
        self._nearest: tuple[set[int], list[Path]] = set(), []

    def nearest(self, jit: Any, shared: set[int]) -> list[Path]:
        """Each way to an object with one of these ids that passes no other such object."""
        known = self._nearest
        if shared and shared != known[0]:
            tree = paths.Tree(jit)
            edges = [(holder, step) for holder, step, part in tree.grow(shared) if id(part) in shared]
            known = self._nearest = shared, [(*tree.path(holder), step) for holder, step in edges]
        return known[1] if shared else []


_captured: IdentityTable[_Captured] = IdentityTable(4096)


def _captures(wrappers: Iterable[tuple[Any, bytes]]) -> Iterator[tuple[Any, _Captured]]:
    for jit, key in wrappers:
        known = _captured.get(jit)
        if (known is None or known.key != key) and jits.kind_of(jit) in jits.TRACING:
            _captured.put(jit, known := _Captured(jit, key))
        if known is not None and known.ids:
            yield jit, known


def captured(wrappers: Iterable[tuple[Any, bytes]]) -> tuple[set[int], list[Any]]:
    """The ids of all that these jits hold and that can change, and the arrays among that."""
    found = list(_captures(wrappers))
    ends = (
        paths.follow(jit, each)[-1] for jit, known in found for ways in known.arrays.values() for each in ways
    )
    return set().union(*(known.ids for _, known in found)), list(filter(aliases.is_array, ends))


def note(
    wrappers: Iterable[tuple[Any, bytes]], memo: Any, variables: Mapping[int, Alias] = {}
) -> Alias | None:
    """What a stream must end with, if it has twins.

    Args:
        wrappers: Those that it names, each with its key.
        memo: Its pickler's.
        variables: The objects in the modules' variables that it can reach, by id.
    """
    found: list[tuple[Any, ...]] = []
    pickled: dict[int, tuple[int, Any]] = {}
    for jit, known in _captures(wrappers):
        pickled = pickled or memo.copy()
        if id(jit) not in pickled:  # It lies inside another, whose paths go through it.
            continue
        for path in known.nearest(jit, (known.ids & pickled.keys()) | (known.ids & variables.keys())):
            obj = paths.follow(jit, path)[-1]
            if paths.is_changeable(obj) and (id(obj) in pickled or id(obj) in variables):
                found.append((jit, path, obj if id(obj) in pickled else variables[id(obj)]))
        arrays = [each for _, each in pickled.values() if aliases.is_array(each)] if known.arrays else []
        for array in (each for each in arrays if id(each) not in known.ids):
            for path in known.arrays.get(id(aliases.owner_of(array)), ()):
                other = paths.follow(jit, path)[-1]
                if aliases.is_array(other) and id(other) not in pickled and aliases.overlap(array, other):
                    found.append((jit, path, array, _layouts(other, array)))
    return Alias(None, _add_to_load, found) if found else None


def _layouts(*arrays: Any) -> tuple[Any, ...]:
    """The size of the memory that these span, and where each lies in it."""
    start, stop, _ = functools.reduce(aliases.Span.joined, map(aliases.span_of, arrays))
    return stop - start, *(aliases.layout_of(each, start) for each in arrays)


# On a worker


def _add_to_load(found: list[tuple[Any, ...]]) -> None:
    context.current().twins += found


class Twin(NamedTuple):
    path: Path
    way: list[Any]  # from the jit to its own copy
    obj: Any  # the task's
    layouts: tuple[Any, ...]  # if the two are arrays that only overlap

    @classmethod
    def of(cls, jit: Any, path: Path, obj: Any, layouts: tuple[Any, ...] = ()) -> "Twin | None":
        """None if the driver has put something else there since it first sent the jit."""
        way = paths.follow(jit, path)
        own = way[-1]
        is_like = aliases.is_array(own) and own.shape == layouts[1][1] if layouts else type(own) is type(obj)
        return cls(path, way, obj, layouts) if is_like and own is not obj else None

    def graft(self, undo: contextlib.ExitStack, *, is_tasks: bool = False) -> None:
        """Have the jit read the task's object, until `undo` is closed.

        Args:
            is_tasks: Whether the task can reach that place too, so that what it puts there must stay.
        """
        new = self._overlaid() if self.layouts else self.obj
        for step, holder, old in reversed(list(zip(self.path, self.way, self.way[1:], strict=False))):
            if isinstance(holder, tuple):
                index = places.name_of(step)
                # Another twin may lie in the same tuple.
                now = paths.follow(self.way[0], self.path[: list(map(id, self.way)).index(id(holder))])[-1]
                new = tuple.__new__(type(holder), (*now[:index], new, *now[index + 1 :]))
            elif type(holder) is types.MethodType or jits.kind_of(holder) in ("jit", "pmap"):
                return _give_state(old, new, undo)  # These cannot be made to hold another.
            else:
                undo.callback(_put_back, holder, step, old, new if is_tasks else ABSENT)
                return paths.write(holder, step, new)

    def _overlaid(self) -> Any:
        size, own, theirs = self.layouts
        memory = views.blank(size)
        found = views.view(memory, own, None, paths.follow(self.way[0], self.path)[-1])
        views.view(memory, theirs, None, self.obj)
        return found


def _put_back(holder: Any, step: Any, old: Any, grafted: Any) -> None:
    if grafted is ABSENT or paths.read(holder, step) is grafted:
        paths.write(holder, step, old)


def _give_state(own: Any, source: Any, undo: contextlib.ExitStack) -> None:
    if type(own).__dictoffset__:
        undo.callback(object.__setattr__, own, "__dict__", vars(own))
        object.__setattr__(own, "__dict__", vars(source))
    for step in () if isinstance(own, tuple) else {*places.steps_into(own), *places.steps_into(source)}:
        if not isinstance(step, str) and step[0] in ("item", "slot"):
            undo.callback(places.write, own, step, places.read(own, step))
            places.write(own, step, places.read(source, step))
