"""What the initializer of a wrapped pool has set.

It does not pass through safeexec, so nothing saw the variables before it ran. The driver sends them as they
were when it wrapped the pool, and the initializer's bytecode says which differences are its work.
"""

import contextlib
import pickle
import types
from collections.abc import Iterator
from typing import Any

from safeexec._compat import pool_initializers
from safeexec._serialize.inspecting import substitution
from safeexec._serialize.inspecting.watch import ABSENT
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import functions
from safeexec._state import pickled_values
from safeexec._state.variables import places, script
from safeexec._state.variables.own import CLOSURE, edit_between, outline, own
from safeexec._state.variables.places import Place
from safeexec._state.variables.plans import Plan, planner
from safeexec._state.variables.usage import VariableUse


def read(initializer: list[Any]) -> tuple[Plan, script.Sent] | None:
    """On the driver. The plan of these functions, and the variables that they bring."""
    serializer = Serializer(Purpose.TASK)
    try:
        pickler, _ = serializer.pickle((initializer, (), {}))
    except Exception:  # Then tasks that share its variables cannot be sent either.
        return None
    return planner.plan(serializer.mentions), script.Sent(
        pickler.contents.functions, pickler.contents.classes
    )


def describe(plan: Plan, sent: script.Sent) -> Blob:
    """Holds its `VariableUse`, and the pickle or the outline of each variable that it may set."""
    usage = plan.usage
    variables = {
        (script.module_of(cls), cls.__qualname__, name): ABSENT
        for cls in sent.classes
        for name in usage.assigned
    }
    variables |= {each.place: each.sent for each in sent.bindings if CLOSURE not in each.place}
    variables |= {place: each.obj for place, each in plan.variables.items()}
    pickled = {}
    for place, obj in variables.items():
        is_open = places.is_empty(obj) or places.is_record(obj)
        if place[-1] in usage.assigned or (not callable(obj) and (is_open or place[-1] in usage.changed)):
            value = None if obj is ABSENT else pickled_values.Value(obj)
            # A generator cannot be loaded without a task's streams.
            pickled[place] = outline(obj) if value is None or value.live else value.data
    data = pickle.dumps((usage, {place: each for place, each in pickled.items() if each is not None}), 5)
    return Blob(blobs.digest(data), data)


def adopt(usage: VariableUse, pickled: dict[Place, Any]) -> None:
    """On a worker, before its first task."""

    def may_have_set(place: Place) -> bool:
        is_named = not (usage.assigned | usage.filled).isdisjoint(map(places.name_of, place[1:]))
        return is_named or usage.is_dynamic or is_empty_container

    holders = dict(_holders())
    for place, data in pickled.items():
        with contextlib.suppress(Exception):  # If it cannot be loaded, a task that needs it will say so.
            theirs = pickled_values.load(data) if type(data) is bytes else ABSENT
            before = outline(theirs) if type(data) is bytes else data
            is_empty_container = isinstance(theirs, places.CONTAINERS) and not theirs
            holder = holders.get(place[:-1]) or places.at(place[:-1])
            mine = (
                holder.get(place[-1], ABSENT)
                if type(holder) is dict and len(place) == 2
                else places.read(holder, place[-1])
            )
            if holder is not ABSENT and (edit := edit_between(before, mine, place, may_have_set)):
                own.edits[place] = edit


def _holders() -> Iterator[tuple[Place, Any]]:
    """The namespaces and classes that the initializer has, which may be copies of the script's."""
    for obj in substitution.reachable(pool_initializers.of_this_worker()):
        if isinstance(obj, type):
            yield (script.module_of(obj), obj.__qualname__), obj
        elif type(obj) is types.FunctionType and not functions.library_of(obj):
            yield (script.module_of(obj),), obj.__globals__
