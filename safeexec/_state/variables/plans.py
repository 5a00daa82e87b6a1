"""The manifest of a task: the sources of the user's modules that it needs, and the variables in its reach.

A variable is any global or class attribute, whether data or a function.
"""

import dataclasses
import pickle
import sys
import types
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from safeexec._errors import SafeExecWarning
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.pickling import aliases, blobs
from safeexec._serialize.pickling.aliases import Alias
from safeexec._serialize.pickling.blobs import Blob
from safeexec._serialize.pickling.contents import Mention
from safeexec._serialize.reducers import live, objects
from safeexec._serialize.reducers.unsendable import LOCKS
from safeexec._state.module_text import sources
from safeexec._state.pickled_values import Value
from safeexec._state.traces import paths
from safeexec._state.variables import places
from safeexec._state.variables.observations import Observation, Observations
from safeexec._state.variables.places import Place
from safeexec._state.variables.reach import Reach
from safeexec._state.variables.sharing import Overlap, Root, Sharing, Tie
from safeexec._state.variables.usage import NOTHING, Code, VariableUse
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock
from safeexec._system.tables import IdentityTable

_MAX_INLINE_BYTES = 1 << 14
_MAX_PLANS = 512
_WITHOUT_JAX = {"numpy", "numpy.random", "cloudpickle", *sys.stdlib_module_names}


class Variable(NamedTuple):
    place: Place
    key: bytes | None  # None if the value cannot be pickled
    data: bytes | None  # None if it is large, and so in the blob with that key
    shape: str  # see `places.shape_of`
    address: int  # equal for variables that share one object
    defines: bool  # whether the data is a definition, which elsewhere goes by this variable's name
    linked: bool  # whether the data names anything in the user's modules
    changed: bool  # whether the driver has been seen to change it
    is_empty: bool
    live: tuple[bytes, ...]  # the keys of the generators and the like in it

    @property
    def version(self) -> tuple[bytes | None, str]:
        return self.key, self.shape


class Manifest(NamedTuple):
    sources: bytes | None  # the key of a blob that holds a list of them
    variables: list[Variable]
    usage: VariableUse
    traced: frozenset[Place]  # those that a jit may have built into a trace
    memoised: frozenset[Place]  # those that the results in a `functools.cache` may depend on
    written: frozenset[Place]  # those that the task changes, so that no other may use them meanwhile
    versions: dict[Place, Hashable]  # of every variable, and the edition of every module
    ties: list[Tie]
    overlaps: list[Overlap]


@dataclasses.dataclass(eq=False)
class Plan:
    """What is known of one kind of task, for as long as nothing in its reach changes."""

    blob: Blob | None  # holds the manifest. None if that would be empty.
    usage: VariableUse
    variables: dict[Place, Observation]
    versions: dict[Place, Hashable]
    empty: list[Place]
    live: dict[bytes, Any]
    traced_files: set[bytes]  # the keys of the mapped files that a jit may have built into a trace
    aliases: Mapping[int, Alias]  # by id, for the objects in the variables, in case the task holds one too
    code: Code
    homes: dict[int, str]  # by the id of each piece of code from a module, that module
    libraries: set[str]
    named: set[str]  # see `Reach`
    watch: Watch | None
    generation: int
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # what others have derived from it


class _Planner(PerProcess):
    def renew(self) -> None:
        self._lock = Lock()
        self._sources, self._observations = sources.Sources(), Observations()
        self._plans: dict[Hashable, Plan] = {}
        # By an array, and then by its own addresses, which `resize` may change, or those of a record in it.
        self._rooms: IdentityTable[dict[tuple[int, int], aliases.Span]] = IdentityTable(sys.maxsize)

    def make_room(self, needs: Sequence[tuple[Any, aliases.Span]]) -> bool:
        """Have workers lay each of these arrays of a module's in all of its span. False if they do already.

        A room only grows, so that the tasks which share a worker all find theirs.
        """
        is_new = False
        with self._lock:
            for array, span in needs:
                old = self._room(array)
                new = span.joined(old) if old else span
                if not old or old[:2] != new[:2] or old.buffer is not new.buffer:
                    rooms = self._rooms.get(_keeper(array)) or {}
                    rooms[aliases.span_of(array)[:2]] = new
                    self._rooms.put(_keeper(array), rooms)
                    self._plans.clear()
                    is_new = True
        return is_new

    def _room(self, array: Any) -> aliases.Span | None:
        rooms = self._rooms.get(_keeper(array))
        return rooms.get(aliases.span_of(array)[:2]) if rooms else None

    def plan(self, mentions: Mapping[Mention, bool], extra: tuple[Value, ...] = ()) -> Plan:
        """For a task that mentions these, each under a jit or not, and that may call `extra`."""
        # Equal code may come from different files, and is slow to hash. The plan keeps it alive.
        key = *[(m, w if type(w) is str else id(w), under) for (m, w), under in mentions.items()], extra
        plan = self._plans.get(key)
        if (
            plan is None
            or plan.generation != self._sources.generation
            or (plan.watch and not plan.watch.holds())
        ):
            with self._lock:
                plan = self._plan(self._reach(list(mentions), extra), mentions)
                if len(self._plans) >= _MAX_PLANS:
                    del self._plans[next(iter(self._plans))]
                self._plans[key] = plan
            _report(plan)
        return plan

    def _reach(
        self, mentions: Sequence[Mention], extra: Sequence[Value], roots: Sequence[Place] = ()
    ) -> Reach:
        reach = Reach(self._sources, self._observations)
        reach.add_mentions(mentions)
        for value in extra:
            reach.add_value(value)
        for module, name, *_ in roots:
            reach.add_global(module, name)
        if not any(isinstance(what, types.CodeType) for _, what in mentions):
            for module in (module for module, what in mentions if module and not what):
                reach.add_module(str(module))  # It is an argument, so a library may read any of it.
        reach.finish()
        return reach

    def _plan(self, reach: Reach, mentions: Mapping[Mention, bool]) -> Plan:
        for source in self._sources.closure(name for name, reading in reach.modules.items() if reading):
            if source.edited:
                reach.add_module(source.name)
        reach.finish()
        needed = self._sources.closure(name for name, reading in reach.modules.items() if reading)
        found, code = reach.variables, Code(reach.code.values(), reach.named)
        memoised = (each.value for each in found.values() if objects.cache_in(each.obj))
        under_caches, under_jits = (
            self._reach([], list(filter(None, memoised))),
            self._under_jits(reach, mentions),
        )
        cached = [*under_caches.code.values(), *code.named(reach.memoised)]
        usage = code.usage(under_jits.code.values(), cached)
        finds = "equinox" in reach.libraries or any(bytecode.facts(each).traces for each in code.called)
        if finds or any(mentions.values()) or any(e.value and e.value.jits for e in found.values()):
            usage = usage._replace(may_trace=True, finds_functions=finds, shows_writes=code.shows_writes)
        versions: dict[Place, Hashable] = {place: (each.key, each.shape) for place, each in found.items()}
        versions |= {(each.name,): each.edition for each in needed}
        sent = [each.value for each in found.values() if each.value and each.value.data]
        roots = {
            place: Root(each.obj, each.value.pickled, places.is_empty(each.obj))
            for place, each in found.items()
            if each.value and each.key
        }
        blob, sharing = None, Sharing(roots)
        traced: Mapping[Place, Observation] = {}
        if needed or usage != NOTHING:
            usage = usage._replace(may_use_jax=not reach.libraries <= _WITHOUT_JAX)
            traced = self._under_jits(reach, mentions, or_transforms=True).variables
            text = [sources.blob(needed)] if needed else []
            variables = [_describe(place, each) for place, each in found.items()]
            written = frozenset(place for place, each in found.items() if _is_written(place, each, usage))
            parts = variables, usage, frozenset(traced), frozenset(under_caches.variables), written, versions
            shared = sharing.ties, sharing.overlaps(self._room)
            data = pickle.dumps(Manifest(text[0].key if text else None, *parts, *shared), 5)
            large = {
                v.key: Blob(v.key, v.data)
                for v in sent
                if v.key and v.data and len(v.data) > _MAX_INLINE_BYTES
            }
            blob = Blob(blobs.digest(data), data, (*text, *large.values()))
        return Plan(
            blob,
            usage,
            found,
            versions,
            [place for place, each in found.items() if places.is_empty(each.obj)],
            {key: obj for value in sent for key, obj in value.live.items()},
            {
                key
                for each in traced.values()
                if each.value
                for key in each.value.live
                if key.startswith(live.FILE)
            },
            sharing.parts,
            code,
            {address: module for module, address in reach.code if module},
            reach.libraries,
            reach.named,
            reach.watch.start() or None,
            self._sources.generation,
        )

    def _under_jits(
        self, reach: Reach, mentions: Mapping[Mention, bool], *, or_transforms: bool = False
    ) -> Reach:
        """What the task's jits reach, and with `or_transforms` what code that makes one of its own does."""
        task_traces = or_transforms and _traces(list(mentions))
        roots = [mention for mention, under_jit in mentions.items() if under_jit or task_traces]
        inside, opaque = [], []
        for place, each in reach.variables.items():
            if (
                each.key is None and callable(each.obj) and not each.is_own_class
            ):  # It may be a jit, or hold one.
                opaque.append(place)
            elif each.value and (each.value.jits or (or_transforms and _traces(each.value.mentions))):
                inside.append(each.value)
        return self._reach(roots, inside, opaque)


def _keeper(array: Any) -> Any:
    """There are no weak references to a record."""
    return array if aliases.is_array(array) else getattr(array, "base", array)


def _traces(mentions: Sequence[Mention]) -> bool:
    return any(isinstance(what, types.CodeType) and bytecode.facts(what).traces for _, what in mentions)


def _describe(place: Place, found: Observation) -> Variable:
    value = found.value
    data = value.data if value and value.data and len(value.data) <= _MAX_INLINE_BYTES else None
    linked = bool(value and value.is_linked)
    held = tuple(value.live) if value else ()
    return Variable(
        place,
        found.key,
        data,
        found.shape,
        id(found.obj),
        found.defines,
        linked,
        found.changed,
        places.is_empty(found.obj),
        held,
    )


def _is_written(place: Place, found: Observation, usage: VariableUse) -> bool:
    obj, name = found.obj, places.name_of(place[-1])
    if found.value and any(map(live.is_stream, found.value.live)):
        return True
    if places.is_empty(obj) or paths.is_code(obj):
        return False
    is_changed = name in usage.changed or any(path[0] == name for path in usage.writes)
    is_changed = is_changed or (name in usage.commanded and paths.is_changeable(obj))
    # `self.rate = rate` does not set the class's attribute of that name.
    is_set = not place[2:] or "__class__" in usage.changed or name in usage.counters
    is_set = name in usage.assigned and (is_set or any(name in path for path in usage.writes))
    return usage.patches or is_set or (is_changed and found.key is not None)


def _report(plan: Plan) -> None:
    for place, found in plan.variables.items():
        is_unsendable = found.value and found.key is None and not found.steps and found.shape not in LOCKS
        if is_unsendable and found.changed and not found.reported and place[-1] not in plan.usage.assigned:
            found.reported = True
            warnings.warn(
                f"{places.label(place)} was changed on the driver, but cannot be sent "
                f"({found.value and found.value.error}), so workers keep their own. Set it in the pool's "
                f"initializer, or name it in {place[0]}.{sources.SWITCH} to accept this.",
                SafeExecWarning,
                stacklevel=2,
            )


planner = _Planner()
