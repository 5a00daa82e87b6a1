"""The driver's side of the user's own modules.

They travel by name, like a library. With each task goes a manifest of their sources, and of the variables
that the task can reach. A variable is any global or class attribute, whether data or a function.
"""

import pickle
import types
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from safeexec._errors import SafeExecWarning
from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.reducers import objects
from safeexec._state import values
from safeexec._state.modules import bytecode, manifest, sources
from safeexec._state.modules.manifest import Manifest, Place, Variable
from safeexec._state.modules.reach import Reach
from safeexec._state.modules.variables import LOCKS, Observation, Observations
from safeexec._state.values import Value, Watch
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock

_MAX_INLINE_BYTES = 1 << 14
_MAX_PLANS = 512


class _Plan(NamedTuple):
    blob: Blob | None
    watch: Watch | None
    generation: int


class _Planner(PerProcess):
    """Keeps the manifest of each kind of task for as long as nothing in it changes."""

    def renew(self) -> None:
        self._lock = Lock()
        self._sources, self._observations = sources.Sources(), Observations()
        self._plans: dict[Hashable, _Plan] = {}

    def manifest(self, mentions: Mapping[Mention, bool], extra: tuple[Value, ...]) -> Blob | None:
        """For a task that mentions these and may call `extra`. None if it reaches no module of the user's."""
        key = *mentions.items(), extra
        plan = self._plans.get(key)
        if plan is None or plan.generation != self._sources.generation or not _holds(plan.watch):
            with self._lock:
                reach = self._reach(list(mentions), extra)
                plan = self._plan(reach, mentions)
                if len(self._plans) >= _MAX_PLANS:
                    del self._plans[next(iter(self._plans))]
                self._plans[key] = plan
            _report(reach)
        return plan.blob

    def _reach(
        self, mentions: Sequence[Mention], extra: Sequence[Value], places: Sequence[Place] = ()
    ) -> Reach:
        reach = Reach(self._sources, self._observations)
        reach.add_mentions(mentions)
        for value in extra:
            reach.add_value(value)
        for module, name, *_ in places:
            reach.add_global(module, name)
        if not any(isinstance(what, types.CodeType) for _, what in mentions):
            for module in (module for module, what in mentions if not what):
                reach.add_module(str(module))  # It is an argument, so a library may read any of it.
        reach.finish()
        return reach

    def _plan(self, reach: Reach, mentions: Mapping[Mention, bool]) -> _Plan:
        needed = self._sources.closure(name for name, reading in reach.modules.items() if reading)
        for source in needed:
            if source.edited:
                reach.add_module(source.name)
        reach.finish()
        needed = self._sources.closure(name for name, reading in reach.modules.items() if reading)
        reach.watch.start()
        if not needed:
            return _Plan(None, reach.watch or None, self._sources.generation)
        found = reach.variables
        variables = [_describe(place, each, place[-1] in reach.assigned) for place, each in found.items()]
        memoised = [each for each in found.values() if type(each.obj) is objects.MEMOISED_TYPE]
        under_caches = self._reach([], [each.value for each in memoised if each.value]).variables
        keys = {each.place: each.key for each in variables} | {(each.name,): each.edition for each in needed}
        text = sources.blob(needed)
        data = pickle.dumps(
            Manifest(text.key, variables, self._traced(reach, mentions), frozenset(under_caches), keys), 5
        )
        pickled = (each.value for each in found.values() if each.value)
        large = {
            v.key: Blob(v.key, v.data)
            for v in pickled
            if v.key and v.data and len(v.data) > _MAX_INLINE_BYTES
        }
        blob = Blob(blobs.digest(data), data, (text, *large.values()))
        return _Plan(blob, reach.watch, self._sources.generation)

    def _traced(self, reach: Reach, mentions: Mapping[Mention, bool]) -> frozenset[Place]:
        task_traces = _traces(list(mentions))
        roots = [mention for mention, under_jit in mentions.items() if under_jit or task_traces]
        inside, places = [], []
        for place, each in reach.variables.items():
            if each.key is None and callable(each.obj):  # It may be a jit, or hold one.
                places.append(place)
            elif each.value and (each.value.has_jit or _traces(each.value.mentions)):
                inside.append(each.value)
        return frozenset(self._reach(roots, inside, places).variables)


def _holds(watch: Watch | None) -> bool:
    return watch is None or watch.holds()


def _traces(mentions: Sequence[Mention]) -> bool:
    return any(isinstance(what, types.CodeType) and bytecode.usage(what).traces for _, what in mentions)


def _describe(place: Place, found: Observation, assigned: bool) -> Variable:
    value = found.value
    data = value.data if value and value.data and len(value.data) <= _MAX_INLINE_BYTES else None
    linked = bool(value and value.mentions)
    return Variable(
        place, found.key, data, found.shape, id(found.obj), found.defines, linked, found.changed, assigned
    )


def _report(reach: Reach) -> None:
    for place, found in reach.variables.items():
        if found.reported or not found.value:
            continue
        if values.is_generator(found.obj):
            problem = (
                "is a random generator. Each worker draws from its own, so with a seed they repeat each "
                "other's numbers. Pass each task a seed or a generator of its own"
            )
        elif found.key is None and found.changed and not found.steps and place[-1] not in reach.assigned:
            if type(found.obj) in LOCKS:
                continue
            problem = (
                f"was changed on the driver, but cannot be sent ({found.value.error}), so workers keep their "
                "own. Set it in the pool's initializer"
            )
        else:
            continue
        found.reported = True
        advice = f"or name it in {place[0]}.{sources.SWITCH} to accept this"
        warnings.warn(f"{manifest.label(place)} {problem}, {advice}.", SafeExecWarning, stacklevel=2)


planner = _Planner()
