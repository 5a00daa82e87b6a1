"""The variables of a script that a wrapped pool's initializer sets on its workers.

Such an initializer does not pass through safeexec, so its bytecode is all that says what it sets.
"""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from safeexec._compat import initializers
from safeexec._serialize import names
from safeexec._serialize.inspecting import substitution
from safeexec._serialize.inspecting.digests import Digests, InThisProcess
from safeexec._serialize.reducers import code, functions

#: A module, and in it a global or a class attribute such as `Model.table`. The same in every process.
Path = tuple[str, str]

UNBOUND = object()


class ScriptVariable(NamedTuple):
    owner: dict[str, Any] | type  # the globals of some functions, or a class
    name: str

    def get(self) -> Any:
        return (vars(self.owner) if isinstance(self.owner, type) else self.owner).get(self.name, UNBOUND)

    def set(self, value: object) -> None:
        if value is self.get():
            return
        if isinstance(self.owner, type):
            if value is UNBOUND:
                type.__delattr__(self.owner, self.name)
            else:
                type.__setattr__(self.owner, self.name, value)
        elif value is UNBOUND:
            del self.owner[self.name]
        else:
            self.owner[self.name] = value


def _module(name: object) -> str:
    return "__main__" if name == "__mp_main__" else str(name)


def module_of(function: types.FunctionType) -> str:
    return _module(function.__globals__.get("__name__"))


def attribute_path(cls: type, name: str) -> Path:
    return _module(cls.__module__), f"{cls.__qualname__}.{name}"


def _is_empty(value: object) -> bool:
    return type(value) in (dict, list, set) and not value


def set_by(
    initializers: Iterable[Any], may_be_filled: Callable[[object], bool] = _is_empty
) -> Iterator[tuple[Path, ScriptVariable]]:
    """Each variable that these or their helpers assign or fill, or that they read and `may_be_filled`."""
    for function in substitution.reachable(initializers):
        if type(function) is not types.FunctionType or names.is_importable(module_of(function)):
            continue
        facts, read = code.facts(function.__code__), functions.captures(function).globals
        for name in facts.assigns | facts.fills | {name for name in read if may_be_filled(read[name])}:
            value = read.get(name)
            if isinstance(value, type):
                empty = {each for each in facts.all_names if may_be_filled(vars(value).get(each))}
                for attribute in facts.assigned_attributes | empty:
                    yield attribute_path(value, attribute), ScriptVariable(value, attribute)
            elif name in facts.assigns or not isinstance(value, types.ModuleType | types.FunctionType):
                yield (module_of(function), name), ScriptVariable(function.__globals__, name)


class InitializedGlobals:
    """On the driver, what those variables were when `pool` was wrapped."""

    def __init__(self, pool: object) -> None:
        self._variables = dict(set_by(initializers.of_pool(pool)))
        self._before = self._digests()

    def _digests(self) -> dict[Path, bytes | None]:
        if not self._variables:
            return {}
        digests, values = Digests(InThisProcess({})), {path: v.get() for path, v in self._variables.items()}
        return {path: b"" if value is UNBOUND else digests.of(value).value for path, value in values.items()}

    def untouched(self) -> list[Path]:
        return [path for path, digest in self._digests().items() if digest == self._before[path]]
