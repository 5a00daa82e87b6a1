"""Variables, of scripts and modules alike.

1. Each task starts from the driver's value. What an earlier task wrote over it is gone.
2. A variable that is empty on the driver is the worker's to fill. What is put there stays, until the driver
   changes something that the filling task could reach.
3. What an initializer set stays until the driver changes that same variable or entry.

    task            applies these on a worker, with what `capture` below has sent
    script          rule 1 for scripts: each task brings its own copy of their variables
    script_classes  the same on a worker's threads, which share a script's classes
    modules         rule 1 for the user's modules: a worker keeps `records` of them, to undo a task's writes
    own             rules 2 and 3: what a worker keeps, and when it drops it
    initializers    rule 3 for a pool that was made elsewhere and then wrapped
    plans           which variables of modules go with a task, from `reach` and `observations`
    sharing, ties   the parts of modules' variables that are one object, and making them so on a worker
    shared_memory   the same between those and a task's arguments
    usage           what a task's code does with variables
    places          how a variable is named in every process
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from safeexec._state.variables import places, script
from safeexec._state.variables.own import CLOSURE, Versions
from safeexec._state.variables.places import Place, Step
from safeexec._state.variables.plans import Plan, planner
from safeexec._system.tables import LRU

# For each empty variable, the variables that a filling task could read. Their versions go with every later
# task that reaches the empty one, so that the worker can drop a stale fill. The value is the holder and step
# at which the driver reads a script's variable, and None for a module's.
_guards: LRU[Place, dict[Place, tuple[Any, Step] | None]] = LRU(1024)


class Captured(NamedTuple):
    """What tells a worker whether its fills still hold, besides the manifest. It travels as a plain tuple."""

    reached: Versions  # of the variables that travel with the task
    others: Versions  # of the variables that only earlier tasks could reach, and may have made a fill from


def capture(plan: Plan, sent: script.Sent | None, digest: Callable[[object], bytes | None]) -> Any:
    """A `Captured`, or None if the task can neither make nor read a fill."""
    usage, empty = plan.usage, [*plan.empty, *(each.place for each in sent.empty())] if sent else plan.empty
    earlier = list(filter(None, map(_guards.get, empty)))
    is_needed = sent and (earlier or plan.variables or sent.may_be_filled(usage))
    if not (is_needed or empty):
        return None
    reached = sent.versions(digest, usage) if sent and is_needed else {}
    others: dict[Place, Hashable] = {}
    in_modules = {}
    for key, where in {key: where for each in earlier for key, where in each.items()}.items():
        if where is None and key not in plan.versions:
            in_modules[key[0], key[1] if key[1:] else "__name__"] = False
        elif where is not None and key not in reached:
            others[key] = script.version(places.read(*where), digest)
    if in_modules:
        others |= planner.plan(in_modules).versions
    filled = [
        each for each in empty if usage.is_dynamic or each[-1] in usage.assigned or each[-1] in usage.changed
    ]
    if filled:
        found: dict[Place, Any] = dict.fromkeys(plan.versions)
        for place, holder, step, _ in sent.bindings if sent else ():
            if CLOSURE not in place:
                found[script.COPY, *place] = holder, step
        for place in filled:
            _guards.put(place, (_guards.get(place) or {}) | found)
    return (reached, others) if reached or others else None
