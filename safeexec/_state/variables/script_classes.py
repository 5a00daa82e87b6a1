"""A script's classes on a worker with several threads.

Each task has its own copy of a script's variables, but a process has only one of each class. Its attributes,
and the variables that its methods read, are those of the task that was loaded last. So tasks for which that
makes a difference take turns.
"""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.reducers import classes, live
from safeexec._state.traces import paths
from safeexec._state.variables import places, script
from safeexec._state.variables.invocation import Contents
from safeexec._state.variables.own import CLOSURE
from safeexec._state.variables.plans import Plan


class Needs(NamedTuple):
    """What one task needs of them. It travels as a plain tuple. The keys are places, and classes' tokens."""

    versions: dict[Hashable, Hashable]
    through_classes: set[Hashable]  # those that it may read through a class
    written: set[Hashable]

    def conflicts_with(self, other: "Needs") -> bool:
        for key in self.through_classes & other.versions.keys():
            if key in self.written or key in other.written or self.versions[key] != other.versions[key]:
                return True
        return False


def capture(plan: Plan, found: Contents) -> Any:
    """Only dask runs several tasks in one process."""
    serializer, usage = found.serializer, plan.usage
    if serializer is None or "distributed" not in sys.modules or not (found.sent or serializer.classes):
        return None
    in_jits = tuple(key for _, key in serializer.wrappers())
    needs = Needs({classes.token(each): in_jits for each in serializer.classes}, set(), set())
    needs.through_classes.update(needs.versions)
    roots, draws = {path[0] for path in usage.writes}, any(map(live.is_stream, found.live))
    in_methods, sets_class = _in_methods(plan)
    # A fill or a cached result may hold the variables of the task that made it, and is shared too.
    fills = (usage.made_from.get(each.place[-1], ()) for each in (found.sent.empty() if found.sent else ()))
    in_methods = in_methods.union(usage.cached, *fills)
    given = {*map(id, found.call[1]), *map(id, found.call[2].values())} if plan.code.shows_writes else ()
    for cls in found.sent.classes if found.sent else ():
        needs.versions[token := classes.token(cls)] = script.version(cls, serializer.digest)
        data = [name for name, each in classes.attributes(cls).items() if _may_change(each)]
        if sets_class or cls.__name__ in roots or not usage.changed.isdisjoint(data):
            needs.written.add(token)
    for place, _, _, value in found.sent.bindings if found.sent else ():
        if CLOSURE not in place and not place[2:] and not places.is_empty(value):
            needs.versions[place] = script.version(value, serializer.digest)
            needs.through_classes.update([place] * (place[1] in in_methods))
            is_changed = _may_change(value) and (
                draws or usage.patches or id(value) in given or place[1] in usage.changed
            )
            is_changed = is_changed or (place[1] in usage.commanded and paths.is_changeable(value))
            if not paths.is_code(value) and (is_changed or place[1] in roots or bytecode.ANY in roots):
                needs.written.add(place)
    return tuple(needs)


def _may_change(value: Any) -> bool:
    is_mutable = getattr(type(value), "__hash__", None) in (None, object.__hash__) or live.is_generator(value)
    return not paths.is_code(value) and not places.is_empty(value) and (is_mutable or live.may_be_keys(value))


def _in_methods(plan: Plan) -> tuple[frozenset[str], bool]:
    """The globals that methods may name, and whether any code sets an attribute of an object's class."""
    if "methods" not in plan.notes:
        facts = list(map(bytecode.facts, plan.code.from_methods()))
        called = list(map(bytecode.facts, plan.code.called))
        targets = (store.value for each in called for store, _ in each.flow.indirect)
        by_type = any(isinstance(each, bytecode.Site) and each.callee[1] == ("type",) for each in targets)
        sets_class = by_type or "__class__" in plan.usage.changed or plan.usage.patches
        plan.notes["methods"] = frozenset().union(*(each.globals for each in facts)), sets_class
    return plan.notes["methods"]  # type: ignore[no-any-return]
