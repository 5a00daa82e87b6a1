"""What a guard such as `if self.rng is None:` tests, read from its frame to see if its branch fills that."""

import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from safeexec._serialize import names
from safeexec._serialize.inspecting import walk
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._state.variables import places
from safeexec._state.variables.own import is_inherited


class TestedParts:
    """As they are before the branch.

    Args:
        tested: The words in the test.
        holders: Objects that the test may get at in ways that its words do not show.
    """

    def __init__(self, frame: types.FrameType, tested: frozenset[str], holders: Iterable[Any]) -> None:
        self._tested, code, scope = tested, frame.f_code, dict(frame.f_locals)
        of_globals = tested.intersection(code.co_names) - scope.keys()
        #: The values of the global variables in the test.
        self.globals = [frame.f_globals[name] for name in of_globals if name in frame.f_globals]
        self._cells = {name: scope.get(name, ABSENT) for name in tested.intersection(code.co_freevars)}
        roots = (*holders, *self.globals, *(scope[name] for name in tested & scope.keys()))
        found = list(itertools.islice(walk.reachable(roots, self._inside), places.MOST_PARTS))
        parts = [(frame.f_globals, name) for name in of_globals]
        parts += itertools.product(filter(_has_named_parts, found), tested)
        values = [places.part_named(*each) for each in parts]
        self._empty = [
            (*at, value) for at, value in zip(parts, values, strict=True) if places.is_empty(value)
        ]
        # A container that has an entry which the test names is tested for that entry, and not for a key.
        containers = (each for each in found if isinstance(each, places.CONTAINERS))
        self._sizes = [
            (each, len(each))
            for each in containers
            if not isinstance(each, dict) or each.keys().isdisjoint(tested)
        ]
        present = {name for (_, name), value in zip(parts, values, strict=True) if value is not ABSENT}
        missing = (name for name in tested - present - scope.keys() - frame.f_builtins.keys())
        #: False if all that it tests has a value, so that the branch cannot be a setup.
        self.may_be_filled = bool(
            self._sizes
            or any(map(places.is_empty, self._cells.values()))
            or any(value is not ABSENT for *_, value in self._empty)
            or any(not any(is_inherited(type(each), name) for each in found) for name in missing)
        )

    def _inside(self, obj: Any) -> Iterator[Any]:
        if _has_named_parts(obj):
            yield from (places.part_named(obj, name) for name in self._tested)
        if places.is_record(obj):
            yield type(obj)
        elif isinstance(obj, dict | list):  # as in `ENVS[i].rng`
            items = obj.values() if isinstance(obj, dict) else obj
            yield from filter(places.is_record, list(itertools.islice(items, places.MOST_PARTS)))

    def filled(self, frame: types.FrameType) -> list[Any]:
        """The objects that have got such a part since. For a closure's variable, the function's code."""
        found: list[Any] = [
            holder for holder, name, value in self._empty if places.part_named(holder, name) is not value
        ]
        found += (each for each, size in self._sizes if len(each) > size)
        cells = (name for name, value in self._cells.items() if places.is_empty(value))
        return found + [
            frame.f_code for name in cells if frame.f_locals.get(name, ABSENT) is not self._cells[name]
        ]


def _has_named_parts(obj: Any) -> bool:
    if issubclass(type(obj), type | types.ModuleType):
        return not names.is_library(obj.__module__ if isinstance(obj, type) else obj.__name__)
    return issubclass(type(obj), dict) or places.is_record(obj) or type(obj) is types.FunctionType
