"""The globals of a script that a wrapped pool's initializer sets on its workers.

Such an initializer does not pass through safeexec, so its bytecode is all that says what it sets.
"""

import types
from collections.abc import Iterable, Iterator
from typing import Any

from safeexec._compat import initializers
from safeexec._serialize import code, functions, names, substitution
from safeexec._serialize.digests import Digests, InThisProcess

#: A module and one of its globals.
Global = tuple[str, str]


def module_of(function: types.FunctionType) -> str:
    module = str(function.__globals__.get("__name__"))
    return "__main__" if module == "__mp_main__" else module


def set_by(initializers: Iterable[Any]) -> Iterator[tuple[Global, dict[str, Any]]]:
    """Each global that these or their helpers assign or fill, with the namespace that it is in."""
    for function in substitution.reachable(initializers):
        if type(function) is types.FunctionType and not names.is_importable(module_of(function)):
            facts, read = code.facts(function.__code__), functions.captures(function).globals
            empty = {name for name, value in read.items() if type(value) in (dict, list, set) and not value}
            for name in facts.assigns | facts.fills | empty:
                if not isinstance(read.get(name), types.ModuleType | type | types.FunctionType):
                    yield (module_of(function), name), function.__globals__


class InitializedGlobals:
    """On the driver, what those globals were when `pool` was wrapped."""

    def __init__(self, pool: object) -> None:
        self._scopes = dict(set_by(initializers.of_pool(pool)))
        self._before = self._digests()

    def _digests(self) -> dict[Global, bytes | None]:
        digests = Digests(InThisProcess({}))
        return {where: digests.of(scope.get(where[1])).value for where, scope in self._scopes.items()}

    def untouched(self) -> list[Global]:
        now = self._digests() if self._scopes else {}
        return [where for where, digest in now.items() if digest == self._before[where]]
