"""On a worker: the variables of one request, and dropping whatever would hide what its calls set."""

import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from typing import Any

from safeexec._compat import jax_presence
from safeexec._errors import SafeExecError
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.inspecting.watch import Watch
from safeexec._serialize.loading import blob_cache, context
from safeexec._serialize.loading.blob_cache import Entry
from safeexec._serialize.reducers import jits, live, objects
from safeexec._state.variables import places, records, script
from safeexec._state.variables.modules import ModuleVariables
from safeexec._state.variables.own import Slot, Versions, own, spoilt_fills
from safeexec._state.variables.places import Place
from safeexec._state.variables.plans import Manifest
from safeexec._state.variables.records import View
from safeexec._state.variables.usage import INSIDE, NOTHING, VariableUse
from safeexec._system.tables import LRU, IdentityTable

#: Among versions, the place of JAX's settings.
JAX_SETTINGS = "jax", ""
#: Starts the place of a mapped file's digest.
FILE_CONTENTS = "file"


def _is_writable_file(obj: Any) -> bool:
    is_array = isinstance(obj, live.loaded_types(("numpy", "ndarray")))
    return is_array and obj.flags.writeable and live.mapped_root(obj) is not None


class ProcessVariables:
    """What the tasks of one process share."""

    def __init__(self, is_alone: Callable[[], bool], *, forked: bool) -> None:
        self.modules, self._is_alone = ModuleVariables(forked=forked), is_alone
        self.traced: set[str] = set()  # the names of what may be built into JAX's traces
        self.static_parts: set[str] = set()  # the names in the static arguments of those traces
        self.static_arguments: IdentityTable[bool] = IdentityTable(1024)
        self.cached: set[str] = set()
        # For each `functools.cache`, the versions of the other state that its entries may come from.
        self.cache_guards: weakref.WeakKeyDictionary[Any, Versions] = weakref.WeakKeyDictionary()
        self.harmless: LRU[Hashable, bool] = LRU(1024)  # the calls that might have overridden, but did not
        self.overriders: dict[bytes | None, set[str]] = {}  # by manifest, what its tasks have overridden
        self.contents: LRU[Place, Hashable] = LRU(1024)  # of the files in memory, when a task last saw them
        self.written_unseen: set[Place] = (
            set()
        )  # what tasks have written to though their code did not show it
        self.checked: Any = None  # the versions against which the fills were last checked

    def forget_traces(self, *, even_unnamed: bool = False) -> None:
        if (self.traced or even_unnamed) and jax_presence.imported():
            from safeexec._jax.compat import lookups

            lookups.forget_traces(is_alone=self._is_alone())
        self.traced, self.static_parts = set(), set()


class TaskVariables:
    """The variables of one request: `enter`, then for each call `before_call` and `after_call`."""

    has_imported = has_just_filled = False
    #: Set by `after_call` if the call's result cannot be trusted.
    error: SafeExecError | None = None
    #: The same, set by a task on another thread.
    race: SafeExecError | None = None
    _view: View | None = None
    _script: script.ScriptVariables | None = None
    _outlines: Mapping[Place, Any] = {}
    _is_first, _has_traced = True, False
    # These are of the present call.
    _call: Hashable = None  # equal for equal calls
    _at_risk: Set[str] = frozenset()  # what it may override
    _split: Set[str] = frozenset()  # the variables in which it only splits a key
    is_contested = False  # whether it may override what a jit reads
    has_own_traces = False  # whether it has used none from before a change
    _has_dropped = False  # whether fills were dropped for it, so that its load cannot serve another

    def __init__(
        self,
        process: ProcessVariables,
        manifest: tuple[bytes, Entry] | None,
        captured: Any,
        around: Callable[[VariableUse], Versions],
        *,
        has_modules: bool,
        is_initializer: bool,
    ) -> None:
        """
        Args:
            around: Gives the versions of the other state that a fill may come from.
            has_modules: False in the driver's own process, where they are as they should be.
        """
        self._process, self._entry, self._captured, self._around = process, manifest, captured, around
        self.manifest_key = manifest[0] if manifest else None
        self._manifest: Manifest | None = manifest[1].value() if manifest else None
        self.usage = self._manifest.usage if self._manifest else NOTHING
        self._has_modules = has_modules and bool(self._manifest and self._manifest.sources)
        self._is_initializer = is_initializer
        self.is_idle = self._manifest is None and captured is None  # unless `loaded` finds otherwise

    def may_write(self) -> bool:
        usage = self.usage
        return bool(usage.assigned or usage.changed or usage.filled or usage.writes or usage.is_dynamic)

    def conflicts_with(self, other: "TaskVariables", may_write_any: bool) -> bool:
        """Whether the two must not run at once on one worker."""
        mine, theirs = self._manifest, other._manifest
        if mine is None or theirs is None:
            return False
        if may_write_any and any(place[1:] for place in mine.versions.keys() & theirs.versions.keys()):
            return True
        if any(place in mine.versions and place in theirs.versions for place in self._process.written_unseen):
            return True
        if other._view is not None and other._view.has_overwritten(mine.versions):
            return True
        if not (mine.written.isdisjoint(theirs.versions) and theirs.written.isdisjoint(mine.versions)):
            return True
        return mine is not theirs and any(
            theirs.versions.get(key, each) != each for key, each in mine.versions.items()
        )

    def report_races(self, others: Iterable["TaskVariables"]) -> None:
        """Follows `after_call`. Fails it and the others if they shared a variable that was written to."""
        if self._view is None or self._manifest is None:
            return
        undone = [each for each in self._view.undone if each.place not in self._manifest.written]
        self._process.written_unseen.update(each.place for each in undone)
        unseen = {each.place for each in undone if not each.had_only_cached}
        for other in others if unseen else ():
            if other._manifest and (shared := unseen & other._manifest.versions.keys()):
                self.error = other.race = SafeExecError(
                    f"A task changed {min(map(places.label, shared))} in a way that its code does not show, "
                    "while others were using it on the same worker, so the result cannot be trusted. Assign "
                    "to it by name, change a copy, or give each worker one thread."
                )

    def _versions(self) -> Versions:
        in_modules = self._manifest.versions if self._manifest else {}
        return {**in_modules, **(self._captured[0] if self._captured else {}), **self._around(self.usage)}

    def _as_guards(self, versions: Versions) -> Versions:
        """Those of them that what this task fills may depend on."""
        return {key: each for key, each in versions.items() if key != JAX_SETTINGS or self.usage.may_use_jax}

    def _reaches_fills(self) -> bool:
        """Whether it may make or read a fill or a cached result."""
        is_empty = (each.is_empty for each in self._manifest.variables) if self._manifest else ()
        return bool(self._captured or self.usage.cached or self.usage.lazy_parts or any(is_empty))

    def shares_fills_from_jax(self, other: "TaskVariables") -> bool:
        """Whether this task may fill something with JAX's help that the other may read."""
        usage = self.usage
        may_fill = usage.cached or usage.lazy_parts or (usage.made_from and self._reaches_fills())
        return bool(usage.may_use_jax and may_fill and other._reaches_fills())

    def enter(self, *, is_alone: bool, settings: Callable[[], Any]) -> bool:
        """Bring the modules into line. True if functions or classes were replaced.

        Args:
            settings: Gives a context in which JAX has the driver's settings, since a module may use it.
        """
        process = self._process
        now = own.fills and (self.manifest_key, self._captured, self._around(self.usage))
        if now and process.checked != now:
            process.checked = now
            versions = {**(self._captured[1] if self._captured else {}), **self._versions()}
            if not self._reaches_fills():  # A `with` block around another task must not cost a model.
                del versions[JAX_SETTINGS]
            if expired := own.expire(versions):
                process.modules.empty(expired)
                self._forget_what_rests_on({places.name_of(step) for place in expired for step in place[1:]})
        if not self._has_modules:
            return False
        assert self._entry is not None
        self._view = process.modules.in_force(self._entry[0])
        if self._view is not None:
            return False
        count = len(sys.modules)
        with settings():
            self._view, outdated = process.modules.adopt(*self._entry, is_alone=is_alone)
        self.has_imported = len(sys.modules) != count or outdated.definitions
        if outdated.traces:
            blob_cache.shared().unload()
            process.forget_traces(even_unnamed=True)
        return outdated.definitions

    def needs_entering(self) -> bool:
        return self._view is not None and not self._view.is_current

    def is_untouched(self) -> bool:
        """Whether the last call has left nothing for `after_call` to do."""
        view = self._view
        is_followed_up = self._has_traced or self._call is not None or self._at_risk or self.usage.cached
        if is_followed_up or self.race or self._has_dropped or self._script or self._is_initializer:
            return False
        return view is None or (view.is_current and view.watch.holds() and all(map(Watch.holds, view.large)))

    def held(self) -> dict[bytes, Any]:
        """The live objects that the modules' variables hold."""
        return self._view.live if self._view else {}

    def reload_split_keys(self) -> None:
        """A key cannot change, so what holds one is loaded again with the next call's."""
        self._process.modules.reload(lambda keys: any(key.startswith(live.SPLIT_KEY) for key in keys))

    def loaded(self, load: context.Load, entries: Callable[[], list[Entry]]) -> None:
        usage = self.usage
        is_needed = own.ever_filled or own.edits or self._captured or self._is_initializer
        if is_needed or usage.cached or (usage.traced and self.may_write()):
            fills = [slot.value for slot in self._view.slots] if self._view else []
            self._script = script.ScriptVariables(
                load, entries(), usage, fills, is_initializer=self._is_initializer
            )
            self.is_idle = False

    def own_values(self) -> list[Any]:
        return self._script.values() if self._script else []

    def _variables(self) -> Iterator[tuple[Place, Any]]:
        view, in_script = self._view, self._script
        return itertools.chain(view.variables() if view else (), in_script.variables() if in_script else ())

    def slots(self) -> list[Slot]:
        """The places in the task's reach that are the worker's to fill, with the names that it has added."""
        found = (each for each in (self._view, self._script) if each)
        return [slot for each in found for slot in (*each.slots, *each.new_slots())]

    def known_slots(self) -> list[Slot]:
        return [slot for each in (self._view, self._script) if each for slot in each.slots]

    def initialized(self) -> Iterator[tuple[Place, Any]]:
        """The values in the task's reach that an initializer set."""
        if own.edits:
            reached = {*(place for place, _ in self._variables()), *(slot.place for slot in self.slots())}
            for place in reached & own.edits.keys():
                yield from own.edits[place].values(place)

    def caches(self) -> list[Any]:
        found = filter(None, (objects.cache_in(obj) for _, obj in self._variables()))
        return [*found, *(self._script.memoised if self._script else ())]

    def _may_override(self, *, for_jits: bool = False) -> set[str]:
        """The names of what the task's code may write over, and of what such tasks have written over."""
        found = set(self._process.overriders.get(self.manifest_key, ()))
        if for_jits:
            found -= self._written_beside()
        values = {name: obj for place, obj in self._variables() for name in place[1:2] + place[-1:]}
        for root, *rest in self.usage.writes:
            is_scope = isinstance(values.get(root), type | types.ModuleType) or root == bytecode.ANY
            if for_jits and not (is_scope or root in self.usage.traced):
                continue  # `LOG["loss"] = ...` does not change a function named `loss`.
            if root == bytecode.ANY:
                found.update(name for name, obj in values.items() if places.is_data(obj))
            elif root in values and rest != [INSIDE]:
                found.add(next(name for name in reversed((root, *rest)) if name != INSIDE))
                found.add(root + INSIDE)
            elif root in values and not isinstance(
                values[root], types.ModuleType
            ):  # `np.append` writes nothing.
                found.add(root)
        return found

    def _only_split(self, keys: list[Any]) -> set[str]:
        """The variables in which the task writes nothing but these keys. That is drawing, not overriding."""
        values, ids = {place[-1]: obj for place, obj in self._variables()}, set(map(id, keys))
        is_key: dict[str, bool] = {}
        for root, *rest in self.usage.writes:
            obj = values.get(root)
            for name in rest:
                obj = places.read(obj, ("item", name) if isinstance(obj, dict) else name)
            is_key[root] = is_key.get(root, True) and id(obj) in ids
        return {root for root, each in is_key.items() if each}

    def is_exposed(self) -> bool:
        """Whether its calls need `before_call`, unless they have mapped files or keys to split."""
        usage = self.usage
        may_override = usage.writes or self.manifest_key in self._process.overriders
        may_hide = usage.cached or usage.traced_parts or (may_override and (usage.traced or usage.made_from))
        return bool(self._is_initializer or may_hide)

    def before_call(self, call: Callable[[], Hashable] | None, keys: list[Any]) -> None:
        """Drop the traces, fills and cached results that would hide what the call sets.

        Args:
            call: Gives what is equal for equal calls. None if that is not known.
            keys: The JAX keys that it splits.
        """
        usage, view, process = self.usage, self._view, self._process
        if self._is_initializer and view:
            self._outlines = view.outlines()
        self._split = self._only_split(keys) if keys else set()
        if not (usage.traced or usage.cached or usage.made_from):
            return
        at_risk = self._may_override()
        is_restored = not usage.restored.isdisjoint(place[-1] for place, _ in self._variables())
        shows_overrides = at_risk and not (is_restored or usage.configures)
        self._call = call() if call and shows_overrides else None
        if self._call is not None and process.harmless.get(self._call):
            at_risk = set()
        self._at_risk = set(at_risk)
        self.is_contested = bool(at_risk and usage.traced & self._may_override(for_jits=True))
        if self.is_contested or usage.traced_parts & process.static_parts:
            process.forget_traces()
        if self._is_first:  # Nothing shows whether the file has been written to since the last request.
            self._is_first = False
            at_risk.update(place[-1] for place, obj in self._variables() if _is_writable_file(obj))
            self._follow_files_in_memory()
        if usage.cached:
            around = self._around(usage)
            for cache in self.caches():
                guards = process.cache_guards.get(cache, {})
                is_stale = any(guards.get(key, each) != each for key, each in around.items())
                if is_stale or not usage.cached.isdisjoint(at_risk):
                    cache.cache_clear()
                process.cache_guards[cache] = {**guards, **self._as_guards(around)}
        if at_risk and own.fills:
            self._drop_fills({name for name, words in usage.made_from.items() if words & at_risk})

    def _follow_files_in_memory(self) -> None:
        """Their keys stay the same when they are written to, so only a digest shows that a trace is stale."""
        process = self._process
        for place, digest in self._around(self.usage).items() if self.usage.traced else ():
            if place[0] == FILE_CONTENTS:
                if process.contents.get(place) not in (None, digest):
                    process.forget_traces()
                process.contents.put(place, digest)

    def _drop_fills(self, names: set[str]) -> None:
        slots = self.known_slots()
        dropped = [slot for slot in slots if places.name_of(slot.step) in names and slot.place in own.fills]
        for slot in dropped:
            own.fills.pop(slot.place, None)
            records.empty(slot)
        if dropped:
            self._has_dropped = True
            self._process.modules.empty([slot.place for slot in dropped])
            self._forget_what_rests_on(names)

    def before_trace(self) -> None:
        self._has_traced = True
        self.lend()

    def lend(self) -> None:
        if self._script:
            self._script.before_trace()

    def watch_traced(self, watch: Watch) -> None:
        if self._script:
            self._script.watch_traced(watch)

    def forget_traces(self) -> None:
        self._process.forget_traces(even_unnamed=True)

    def notes(self) -> dict[Any, Any]:
        """A place for what holds as long as the modules' variables and the static arguments stay the same."""
        return self._view.notes.setdefault(len(self._process.static_arguments), {}) if self._view else {}

    def definitions(self) -> list[Any]:
        """The classes and functions in the modules' variables."""
        records = self._view.records if self._view else ()
        return [each for record in records for each in (record.obj, *record.functions) if callable(each)]

    def jits(self) -> list[Any]:
        """Those in the modules' variables, and those that the worker has made."""
        found = [jit for record in (self._view.records if self._view else ()) for jit in record.jits]
        kept = [*(slot.value for slot in self.known_slots()), *(value for _, value in self.initialized())]
        inside = (part for each in kept for _, _, part in places.parts(each, ()))
        return found + [each for each in (*kept, *inside) if callable(each) and jits.keeps_traces(each)]

    def static_arguments(self, load: context.Load | None) -> list[Any]:
        """Those of earlier calls of jits that are in this task's reach."""
        known = self._process.static_arguments
        if not len(known):
            return []
        roots = [*(obj for _, obj in self._variables()), *(slot.value for slot in self.known_slots())]
        inside = (part for root in roots for _, _, part in places.parts(root, ()))
        return list(filter(known.get, (*roots, *inside, *(load.keyed.values() if load else ()))))

    def note_static(self, argument: Any, *, is_kept: bool) -> None:
        """JAX keeps a static argument that compares by identity, and does not notice if it is changed.

        Args:
            is_kept: Whether a later task may be given this object, even if no variable holds it.
        """
        roots = [*(obj for _, obj in self._variables()), *(slot.value for slot in self.slots())]
        held = itertools.chain(roots, (part for root in roots for _, _, part in places.parts(root, ())))
        if is_kept or any(each is argument for each in held):
            parts = (places.name_of(at[-1]) for at, _, _ in places.parts(argument, ()))
            self._process.static_parts.update(parts)
            self._process.static_arguments.put(argument, True)

    def after_call(self, *, is_unloading: bool) -> bool:
        """Undo what the call wrote, and keep what it filled. True if the load cannot serve another call."""
        process, view, usage = self._process, self._view, self.usage
        if self._is_initializer:
            if view:
                process.modules.keep_as_initialized(view, self._outlines)
            if self._script:
                self._script.keep_as_initialized()
            return True
        written = view.undo() if view else None
        caches = self.caches() if usage.cached else []
        is_unloading, self._has_dropped = is_unloading or self._has_dropped, False
        overwritten, filled = written or (set(), [])
        if view and written and any(each.is_spoilt for each in view.records):
            is_unloading = True  # The task may hold the object that is about to be replaced, or a view of it.
        if not usage.restored.isdisjoint(place[-1] for place, _ in self._variables()):
            overwritten |= self._at_risk  # The task may have overridden it and then put it back.
        rebound = {places.name_of(slot.step) for slot, value in filled if value is not slot.value}
        is_unloading = is_unloading or bool(written and self._script and self._script.has_filled())
        in_script, variables = list[Slot](), self._variables()
        every_slot = self.known_slots()
        arrays = (
            {each.place[-1] for each in view.records if each.had_changed_array} if view and written else set()
        )
        if is_unloading and self._script:
            script_variables, self._script = self._script, None
            arrays |= script_variables.changed_arrays()
            self.has_just_filled = script_variables.has_filled()
            in_script = script_variables.finish(overwritten)
            rebound.update(places.name_of(slot.step) for slot in in_script if slot.is_rebound())
        overridden = overwritten - usage.counters
        self.error = self._error_if_hidden(arrays, every_slot) if arrays else None
        if written or in_script:
            slots = [*in_script, *(slot for slot, _ in filled)]
            named = [(places.name_of(place[-1]), obj) for place, obj in variables]
            named += ((places.name_of(slot.step), slot.value) for slot in every_slot)
            spoilt, versions = (
                spoilt_fills(slots, overridden - self._split, usage.setups, named),
                self._as_guards(self._versions()),
            )
            for slot in in_script:
                own.keep(slot, slot.read(), versions, is_spoilt=slot.place in spoilt)
            if view and written:
                view.keep(filled, versions, spoilt)
                process.modules.settle(view, filled, has_overwritten=bool(overridden - self._split))
        if self._call is not None:
            process.harmless.put(self._call, not overridden)
        if overridden and self._entry:
            if len(process.overriders) > 1024:
                del process.overriders[next(iter(process.overriders))]
            process.overriders.setdefault(self._entry[0], set()).update(overridden)
        if rebound:
            self._forget_what_rests_on(rebound)
        process.cached |= usage.cached
        if self._has_traced:
            process.traced |= usage.traced
            is_spoilt = overridden and (
                self.is_contested or (overridden & usage.traced) - self._written_beside()
            )
            if is_spoilt or usage.traced_parts & process.static_parts:
                process.forget_traces()
            self._has_traced = False
        if overridden and not usage.cached.isdisjoint(overridden | self._at_risk):
            process.modules.clear_caches()
            for cache in caches:
                cache.cache_clear()
        return is_unloading

    def _written_beside(self) -> set[str]:
        """The variables in which the code sets only entries that no jit names, as in `CONFIG["seed"] = 1`."""
        writes, traced = self.usage.writes, self.usage.traced
        others = {path[0] for path in writes if not path[1:] or path[-1] == INSIDE or path[-1] in traced}
        return {path[0] for path in writes} - others

    def _error_if_hidden(self, changed: set[str], slots: list[Slot]) -> SafeExecError | None:
        """If the call changed arrays unforeseen, `before_call` has kept what was made from them earlier."""
        process, usage = self._process, self.usage
        kept = (
            usage.made_from.get(places.name_of(each.step), ()) for each in slots if each.place in own.fills
        )
        traced = set() if self.has_own_traces else usage.traced & process.traced
        read = (usage.cached & process.cached).union(traced, *kept)
        hidden = (changed & read).difference(self._at_risk, usage.changed, (path[0] for path in usage.writes))
        if not hidden:
            return None
        return SafeExecError(
            f"The task changed an array in {min(hidden)} through a library or under another name. Its worker "
            "had a trace, a cached result or a lazily set variable that may be made from the earlier "
            "contents, so the result cannot be trusted. Write to the array by name, as in "
            "`WEIGHTS[...] = new`, or pass it as an argument to the function that reads it."
        )

    def _forget_what_rests_on(self, changed: set[str]) -> None:
        """Drop the traces and cached results that read any of these variables."""
        process = self._process
        if not process.traced.isdisjoint(changed):
            process.forget_traces()
        if not process.cached.isdisjoint(changed):
            process.cached = set()
            process.modules.clear_caches()
