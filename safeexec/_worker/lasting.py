"""The variables of a script that a worker has set for itself, by an initializer or lazily.

Each task brings the driver's values. The worker's own take their place, unless the driver has changed them.
"""

import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from safeexec._compat import initializers, jax_presence
from safeexec._serialize import initialized
from safeexec._serialize.initialized import UNBOUND, Path, ScriptVariable
from safeexec._serialize.inspecting.digests import Digests, InThisProcess
from safeexec._serialize.loading import context
from safeexec._serialize.reducers import classes, code, functions
from safeexec._system.tables import LRU

#: Functions that travelled by value, each with the globals that came for it.
Loaded = list[tuple[types.FunctionType, dict[str, Any]]]


@dataclasses.dataclass(eq=False)
class _Setup:
    """What one task set. If lazily, that lasts or goes as a whole, since a flag may stand for the rest."""

    values: dict[Path, Any]
    sent: dict[Path, Any]  # the driver's values for the same variables
    guards: dict[Path, bytes | None]  # digests of those, and of what the values were made from
    is_lazy: bool
    in_jits: weakref.WeakSet[types.FunctionType] = dataclasses.field(default_factory=weakref.WeakSet)
    is_used: bool = False


_by_driver: LRU[bytes, list[_Setup]] = LRU(16)


def may_apply(load: context.Load, driver: bytes) -> bool:
    return bool(_by_driver.get(driver)) or any(code.facts(f.__code__).assigns for f, _ in load.functions)


def forget_lazily_set() -> None:
    for driver, setups in _by_driver.items():
        _by_driver.put(driver, [setup for setup in setups if not setup.is_lazy])


def _is_placeholder(value: object) -> bool:
    """Whether `value` says "not loaded yet". A number does not: a counter starts afresh in each task."""
    is_empty = type(value) in (bool, str, tuple, list, dict, set) and not value
    return is_empty or value is None or type(value) is object


def _is_data(value: object) -> bool:
    return not isinstance(value, type | types.ModuleType) and not hasattr(type(value), "__get__")


@functools.cache
def _set_by_wrapped_pool() -> dict[Path, ScriptVariable]:
    # What was empty on the driver is full here.
    return dict(initialized.set_by(initializers.of_this_worker(), may_be_filled=lambda _: True))


class _TaskVariables:
    """The globals and class attributes of one load, and the values that the driver sent for them."""

    def __init__(self, load: context.Load, in_jits: Loaded, loaded_classes: Collection[type]) -> None:
        self.sent: dict[Path, Any] = {}
        self.places: dict[Path, list[ScriptVariable]] = {}  # outside the jits
        self.setters: dict[Path, types.FunctionType] = {}  # the functions that assign to globals
        self.read: set[Path] = set()
        self._classes = {initialized.attribute_path(cls, ""): cls for cls in loaded_classes}
        self._digests = Digests(InThisProcess(load.arrays, by_content=True))
        for index, (function, given) in enumerate((*in_jits, *load.functions)):
            module, facts = initialized.module_of(function), code.facts(function.__code__)
            self.sent.update(((module, name), given.get(name, UNBOUND)) for name in facts.global_names)
            self.read.update((module, name) for name in facts.reads)
            if index < len(in_jits):
                continue
            for name in facts.global_names:
                places = self.places.setdefault((module, name), [])
                if not any(place.owner is function.__globals__ for place in places):
                    places.append(ScriptVariable(function.__globals__, name))
            if facts.assigns:
                self.setters[module, f"def {function.__qualname__}"] = function

    def has(self, path: Path) -> bool:
        owner, dot, name = path[1].rpartition(".")
        if path not in self.sent and (cls := self._classes.get((path[0], owner + dot))) is not None:
            self.places[path] = [ScriptVariable(cls, name)]
            self.sent[path] = self.places[path][0].get()
        return path in self.sent or path in self.setters

    def add_class_attributes(self, *, were_sent: bool) -> None:
        for cls in self._classes.values():
            for name, value in classes.attributes(cls).items():
                path = initialized.attribute_path(cls, name)
                if not name.startswith("__") and path not in self.sent and self.has(path):
                    self.sent[path] = value if were_sent else UNBOUND

    def digest(self, path: Path) -> bytes | None:
        """Of what the driver sent. For a setter, that is its code and what it makes its values from."""
        if path in self.setters:
            function = self.setters[path]
            facts, closure = code.facts(function.__code__), functions.captures(function).closure
            read = tuple(value for name, value in closure.items() if name in facts.read_before_assigning)
            return self._digests.of((facts.digest, read, function.__defaults__)).value
        return b"" if self.sent[path] is UNBOUND else self._digests.of(self.sent[path]).value

    def changed_in_place(self, before: dict[Path, bytes | None], paths: Iterable[Path]) -> dict[Path, Any]:
        """The sent values are bound again meanwhile, so that nothing seems changed by a mere rebinding."""
        data = {path: self.sent[path] for path in paths if _is_data(self.sent[path]) and before.get(path)}
        digests = Digests(InThisProcess({}, by_content=True))
        bound = [(path, place, place.get()) for path, places in self.places.items() for place in places]
        try:
            for path, place, _ in bound:
                place.set(self.sent[path])
            return {path: value for path, value in data.items() if digests.of(value).value != before[path]}
        finally:
            for _, place, value in bound:
                place.set(value)


class LastingGlobals:
    """Serves one load: puts in the worker's own values, then notes those that the task sets.

    Args:
        in_jits: The functions of the task's jits, which have namespaces of their own.
        untouched: What a wrapped pool's initializer sets, and the driver has not changed since.
    """

    def __init__(
        self,
        load: context.Load,
        in_jits: Loaded,
        loaded_classes: Collection[type],
        driver: bytes,
        untouched: Iterable[Path],
        *,
        is_initializer: bool,
    ) -> None:
        self._in_jits, self._driver, self._is_initializer = in_jits, driver, is_initializer
        self._variables = variables = _TaskVariables(load, in_jits, loaded_classes)
        self._own: dict[Path, tuple[Any, _Setup | None]] = {}
        for path in untouched:
            place = _set_by_wrapped_pool().get(path)
            if place is not None and place.get() is not UNBOUND and variables.has(path):
                self._own[path] = place.get(), None
        for setup in _by_driver.get(driver) or ():
            self._recall(setup)
        # The globals that may be about to be set, and digests to tell what else is set with them.
        self._awaited = {
            (module, name)
            for (module, _), function in variables.setters.items()
            for name in code.facts(function.__code__).assigns
            if (module, name) not in self._own and _is_placeholder(variables.sent[module, name])
        }
        self._before: dict[Path, bytes | None] = {}
        if self._awaited or is_initializer:
            variables.add_class_attributes(were_sent=True)
            self._before = {path: variables.digest(path) for path in (*variables.places, *variables.setters)}
        for path, (value, _) in self._own.items():
            if path in variables.read or variables.sent[path] is not UNBOUND or "." in path[1]:
                for place in variables.places.get(path, ()):
                    place.set(value)
        self._give_to_jits(self._own)
        self._given = {id(place): place.get() for places in variables.places.values() for place in places}

    def values(self) -> list[Any]:
        return [value for value, _ in self._own.values()]

    def _recall(self, setup: _Setup) -> None:
        variables = self._variables
        guards = ((path, digest) for path, digest in setup.guards.items() if variables.has(path))
        changed = {path for path, digest in guards if variables.digest(path) != digest}
        if setup.is_lazy and (changed or self._has_another_loader(setup)):
            self._drop(setup)
            return
        for path in setup.values.keys() & variables.sent.keys() - changed:
            self._own[path], setup.is_used = (setup.values[path], setup), True

    def _has_another_loader(self, setup: _Setup) -> bool:
        """Whether the task would load one of these globals by other code than did so before."""
        setters = self._variables.setters
        found = ((module, code.facts(function.__code__)) for (module, _), function in setters.items())
        loaded = ((module, name) for module, facts in found for name in facts.assigns & facts.tests)
        return setup.guards.keys().isdisjoint(setters) and not setup.values.keys().isdisjoint(loaded)

    def _drop(self, setup: _Setup) -> None:
        _by_driver.put(
            self._driver, [each for each in _by_driver.get(self._driver) or () if each is not setup]
        )
        for function in list(setup.in_jits):
            for path, value in setup.values.items():
                if (place := ScriptVariable(function.__globals__, path[1])).get() is value:
                    place.set(setup.sent[path])
        if setup.is_used and jax_presence.imported():
            sys.modules["jax"].clear_caches()  # A trace may hold the old values.

    def _give_to_jits(self, values: dict[Path, tuple[Any, _Setup | None]]) -> None:
        for function, _ in self._in_jits if values else ():
            module = initialized.module_of(function)
            for name in code.facts(function.__code__).reads:
                if (module, name) in values:
                    function.__globals__[name], setup = values[module, name]
                    if setup is not None:
                        setup.in_jits.add(function)
                        setup.is_used = True

    def _rebound(self) -> dict[Path, Any]:
        return {
            path: value
            for path, places in self._variables.places.items()
            for place in places
            if (value := place.get()) is not UNBOUND and value is not self._given.get(id(place), UNBOUND)
        }

    def before_trace(self) -> None:
        """Let the task's jits see what it has set so far."""
        if self._in_jits:
            lasting = self._variables.places if self._is_initializer else self._awaited | self._own.keys()
            self._give_to_jits(
                {path: (value, None) for path, value in self._rebound().items() if path in lasting}
            )

    def finish(self) -> None:
        variables = self._variables
        if self._before:
            variables.add_class_attributes(were_sent=False)
        rebound = self._rebound()
        for path in rebound.keys() & self._own.keys():
            value, setup = rebound.pop(path), self._own[path][1]
            if setup is None:
                _set_by_wrapped_pool()[path].set(value)
            else:
                setup.values[path] = value
        if self._is_initializer or not self._awaited.isdisjoint(rebound):
            others = variables.places.keys() - rebound.keys() - self._own.keys()
            values = rebound | variables.changed_in_place(self._before, others)
            if self._is_initializer or self._is_worth_keeping(values):
                self._keep(values)

    def _is_worth_keeping(self, values: dict[Path, Any]) -> bool:
        """A flag alone stands for an effect that may not last. A new name that nothing reads is no load."""
        variables, loaded = self._variables, self._awaited & values.keys()
        is_expected = any(path in variables.read or variables.sent[path] is not UNBOUND for path in loaded)
        return any(type(value) is not bool for value in values.values()) and (
            is_expected or values.keys() == loaded
        )

    def _keep(self, values: dict[Path, Any]) -> None:
        guarded = set(values)
        for path, function in () if self._is_initializer else self._variables.setters.items():
            facts = code.facts(function.__code__)
            if any((path[0], name) in values for name in facts.assigns):
                guarded |= {path, *((path[0], name) for name in facts.read_before_assigning)}
        guards = {path: self._before.get(path, b"") for path in guarded if self._variables.has(path)}
        sent = {path: self._variables.sent[path] for path in values}
        setup = _Setup(values, sent, guards, is_lazy=not self._is_initializer)
        _by_driver.put(self._driver, [*(_by_driver.get(self._driver) or ()), setup])
        self._give_to_jits({path: (value, setup) for path, value in values.items()})
