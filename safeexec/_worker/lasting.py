"""The globals of a script that a worker has set for itself, by an initializer or lazily.

Each task brings the driver's values. The worker's own take their place, unless the driver has changed them.
"""

import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from safeexec._compat import initializers, jax_presence
from safeexec._serialize import code, context, functions, initialized, reducers
from safeexec._serialize.digests import Digests, InThisProcess
from safeexec._serialize.initialized import Global
from safeexec._system.tables import LRU

#: Functions that travelled by value, each with the globals that came for it.
Loaded = list[tuple[types.FunctionType, dict[str, Any]]]

_UNBOUND = object()
_DEFINITIONS = (types.FunctionType, type, types.ModuleType, reducers.MEMOISED_TYPE)


@dataclasses.dataclass(eq=False)
class _Setting:
    """What one task set. It lasts or goes as a whole, since a flag may stand for the rest."""

    values: dict[Global, Any]
    sent: dict[Global, Any]  # the driver's values for the same globals
    guards: dict[Global, bytes | None]  # digests of what the driver had sent when it was set
    is_lazy: bool
    in_jits: weakref.WeakSet[types.FunctionType] = dataclasses.field(default_factory=weakref.WeakSet)
    is_used: bool = False


_by_driver: LRU[bytes, list[_Setting]] = LRU(16)


def _is_placeholder(value: object) -> bool:
    """Whether `value` says "not loaded yet". A number does not: a counter starts afresh in each task."""
    return (
        value is None
        or type(value) is object
        or (type(value) in (bool, str, tuple, list, dict, set) and not value)
    )


@functools.cache
def _pools_initializer() -> dict[Global, dict[str, Any]]:
    return dict(initialized.set_by(initializers.of_this_worker()))


def _guard_of_setter(function: types.FunctionType) -> Global:
    return initialized.module_of(function), f"def {function.__qualname__}"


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
        driver: bytes,
        untouched: Iterable[Global],
        *,
        is_initializer: bool,
    ) -> None:
        self._load, self._in_jits, self._driver = load, in_jits, driver
        self._is_initializer = is_initializer
        self._as_sent = Digests(InThisProcess(load.arrays, by_content=True))
        self._sent: dict[Global, Any] = {}
        self._scopes: dict[Global, list[dict[str, Any]]] = {}
        self._setters: dict[Global, types.FunctionType] = {}
        for function, given in (*in_jits, *load.functions):
            module, facts = initialized.module_of(function), code.facts(function.__code__)
            self._sent.update(((module, name), given.get(name, _UNBOUND)) for name in facts.global_names)
        for function, _ in load.functions:
            module, facts = initialized.module_of(function), code.facts(function.__code__)
            for name in facts.global_names:
                scopes = self._scopes.setdefault((module, name), [])
                if not any(scope is function.__globals__ for scope in scopes):
                    scopes.append(function.__globals__)
            if facts.assigns:
                self._setters[_guard_of_setter(function)] = function
        self._own: dict[Global, tuple[Any, _Setting | None]] = {}
        for where in untouched:
            if where[1] in _pools_initializer().get(where, ()):
                self._own[where] = _pools_initializer()[where][where[1]], None
        for setting in list(_by_driver.get(driver) or ()):
            self._recall(setting)
        # The globals that are about to be set, perhaps, and digests to tell what else is set with them.
        self._awaited = {
            (module, name)
            for (module, _), function in self._setters.items()
            for name in code.facts(function.__code__).assigns
            if (module, name) not in self._own and _is_placeholder(self._sent[module, name])
        }
        self._before: dict[Global, bytes | None] = {}
        self._classes: dict[type, bytes | None] = {}
        if self._awaited or is_initializer:
            self._before = {where: self._digest(where) for where in (*self._scopes, *self._setters)}
            self._classes = {cls: self._as_sent.of(cls).value for cls, _ in load.class_states}
        self._put_in_place()

    @staticmethod
    def are_possible(load: context.Load, driver: bytes) -> bool:
        return bool(_by_driver.get(driver)) or any(code.facts(f.__code__).assigns for f, _ in load.functions)

    def values(self) -> list[Any]:
        return [value for value, _ in self._own.values()]

    def _digest(self, where: Global) -> bytes | None:
        if where not in self._setters:
            return self._as_sent.of(self._sent[where]).value
        function = self._setters[where]
        facts, closure = code.facts(function.__code__), functions.captures(function).closure
        read = tuple(value for name, value in closure.items() if name in facts.read_before_assigning)
        return self._as_sent.of((facts.digest, read, function.__defaults__)).value

    def _recall(self, setting: _Setting) -> None:
        present = (where for where in setting.guards if where in self._sent or where in self._setters)
        changed = {where for where in present if self._digest(where) != setting.guards[where]}
        if setting.is_lazy and (changed or self._has_another_loader(setting)):
            self._drop(setting)
            return
        for where in setting.values.keys() & self._sent.keys() - changed:
            self._own[where], setting.is_used = (setting.values[where], setting), True

    def _has_another_loader(self, setting: _Setting) -> bool:
        """Whether the task would load one of these globals by other code than did so before."""
        if not setting.guards.keys().isdisjoint(self._setters):
            return False
        found = ((module, code.facts(function.__code__)) for (module, _), function in self._setters.items())
        return any(
            (module, name) in setting.values
            for module, facts in found
            for name in facts.assigns & facts.tests
        )

    def _drop(self, setting: _Setting) -> None:
        _by_driver.put(
            self._driver, [each for each in _by_driver.get(self._driver) or () if each is not setting]
        )
        for function in list(setting.in_jits):
            for where, value in setting.values.items():
                if function.__globals__.get(where[1], _UNBOUND) is value:
                    _bind(function.__globals__, where[1], setting.sent[where])
        if setting.is_used and jax_presence.imported():
            sys.modules["jax"].clear_caches()  # A trace may hold the old values.

    def _put_in_place(self) -> None:
        for function, _ in self._load.functions:
            self._give(function)
        for function, _ in self._in_jits:
            for setting in self._give(function):
                setting.in_jits.add(function)
                setting.is_used = True

    def _give(self, function: types.FunctionType) -> list[_Setting]:
        module, facts = initialized.module_of(function), code.facts(function.__code__)
        settings: list[_Setting] = []
        for name in facts.global_names:
            own = self._own.get((module, name))
            if own is not None and (name in facts.reads or self._sent[module, name] is not _UNBOUND):
                function.__globals__[name] = own[0]
                settings += filter(None, own[1:])
        return settings

    def _rebound(self) -> dict[Global, Any]:
        found: dict[Global, Any] = {}
        for where, scopes in self._scopes.items():
            given = self._own.get(where, (self._sent[where],))[0]
            found.update((where, now) for scope in scopes if (now := scope.get(where[1], given)) is not given)
        return found

    def before_trace(self) -> None:
        """Let the task's jits see what it has set so far."""
        for (module, name), value in self._rebound().items() if self._in_jits else ():
            if self._is_initializer or (module, name) in self._awaited or (module, name) in self._own:
                for function, _ in self._in_jits:
                    if (
                        initialized.module_of(function) == module
                        and name in code.facts(function.__code__).reads
                    ):
                        function.__globals__[name] = value

    def finish(self) -> None:
        rebound = self._rebound()
        for where in rebound.keys() & self._own.keys():
            value, setting = rebound.pop(where), self._own[where][1]
            if setting is None:
                _pools_initializer()[where][where[1]] = value
            else:
                setting.values[where] = value
        if self._is_initializer or not self._awaited.isdisjoint(rebound):
            values = rebound | self._changed_in_place(rebound)
            if self._is_initializer or self._is_worth_keeping(rebound, values):
                self._keep(rebound, values)

    def _is_worth_keeping(self, rebound: dict[Global, Any], values: dict[Global, Any]) -> bool:
        """Not if the task would then skip work whose effects do not all last."""
        if all(type(value) is bool for value in values.values()):
            return False
        reads = {name for function, _ in self._load.functions for name in code.facts(function.__code__).reads}
        is_looked_at = any(where[1] in reads or self._sent[where] is not _UNBOUND for where in rebound)
        if not is_looked_at and len(values) > len(rebound):
            return False
        return self._digests_now({cls: cls for cls in self._classes}, values) == self._classes

    def _keep(self, rebound: dict[Global, Any], values: dict[Global, Any]) -> None:
        guarded = set(values)
        for where, function in self._setters.items():
            facts = code.facts(function.__code__)
            if not self._is_initializer and any((where[0], name) in rebound for name in facts.assigns):
                guarded |= {where, *((where[0], name) for name in facts.read_before_assigning)}
        guards = {where: self._before[where] for where in guarded & self._before.keys()}
        setting = _Setting(
            values, {where: self._sent[where] for where in values}, guards, not self._is_initializer
        )
        _by_driver.put(self._driver, [*(_by_driver.get(self._driver) or ()), setting])
        self._own = {where: (value, setting) for where, value in values.items()}
        self._put_in_place()

    def _digests_now(self, objects: Mapping[Any, Any], changed: Iterable[Global]) -> dict[Any, bytes | None]:
        """Digests that are blind to the rebinding of globals, and to what is known to have `changed`."""
        digests = Digests(InThisProcess({}, by_content=True))
        places = [(scope, where) for where, scopes in self._scopes.items() for scope in scopes]
        current = [scope.get(where[1], _UNBOUND) for scope, where in places]
        try:
            for scope, where in places:
                _bind(scope, where[1], self._sent[where])
            for where in changed:
                digests.assume(self._sent[where], self._before[where])
            return {key: digests.of(obj).value for key, obj in objects.items()}
        finally:
            for (scope, where), value in zip(places, current, strict=True):
                _bind(scope, where[1], value)

    def _changed_in_place(self, rebound: dict[Global, Any]) -> dict[Global, Any]:
        others = self._scopes.keys() - rebound.keys() - self._own.keys()
        data = {
            where: self._sent[where] for where in others if not isinstance(self._sent[where], _DEFINITIONS)
        }
        now = self._digests_now(data, ())
        return {where: value for where, value in data.items() if now[where] != self._before[where]}


def _bind(scope: dict[str, Any], name: str, value: object) -> None:
    if value is _UNBOUND:
        scope.pop(name, None)
    else:
        scope[name] = value


def forget_lazily_set() -> None:
    for driver, settings in _by_driver.items():
        _by_driver.put(driver, [setting for setting in settings if not setting.is_lazy])
