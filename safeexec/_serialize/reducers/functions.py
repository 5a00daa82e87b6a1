"""Functions that cannot be imported by name: what they capture, and how they are rebuilt."""

import builtins
import importlib
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from safeexec._serialize import names
from safeexec._serialize.inspecting import bytecode
from safeexec._serialize.loading import context
from safeexec._serialize.reducers import annotations
from safeexec._serialize.reducers import code as codes
from safeexec._system.forks import PerProcess
from safeexec._system.locks import Lock


class _ConstantFunctions(PerProcess):
    """Functions with nothing mutable in reach, which every task and wrapper in the process shares."""

    def __init__(self) -> None:
        self.by_key: weakref.WeakValueDictionary[bytes, types.FunctionType] = weakref.WeakValueDictionary()
        super().__init__()

    def renew(self) -> None:
        self.lock = Lock()


_constants = _ConstantFunctions()


class Captures(NamedTuple):
    """All that a function holds besides its code. Names that are unbound are left out."""

    library: str | None  # the installed module that lends it its globals, which then do not travel
    globals: dict[str, Any]
    closure: dict[str, Any]
    defaults: tuple[Any, ...]
    kwdefaults: dict[str, Any]
    attributes: dict[str, Any]

    def values(self) -> list[Any]:
        held = *self.closure.values(), *self.globals.values(), *self.defaults
        return [*held, *self.kwdefaults.values(), *self.attributes.values()]

    def names(self) -> tuple[Any, ...]:
        """Says which of `values()` is which."""
        return [*self.closure], [*self.globals], len(self.defaults), [*self.kwdefaults], [*self.attributes]

    def labelled(self) -> Iterator[tuple[str, Any]]:
        for holder, values in (("closure", self.closure), ("globals", self.globals)):
            yield from ((f".__{holder}__[{name!r}]", value) for name, value in values.items())
        yield from ((f".__defaults__[{index}]", value) for index, value in enumerate(self.defaults))
        yield from ((f".__kwdefaults__[{name!r}]", value) for name, value in self.kwdefaults.items())
        yield from ((f".{name}", self.attributes[name]) for name in sorted(self.attributes))


def library_of(function: types.FunctionType) -> str | None:
    """The installed module whose globals `function` uses."""
    module: Any = function.__globals__.get("__name__")
    return module if names.is_library(module) and vars(sys.modules[module]) is function.__globals__ else None


def captures(function: types.FunctionType) -> Captures:
    scope, library = function.__globals__, library_of(function)
    read = () if library else bytecode.facts(function.__code__).globals
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:
            continue
    return Captures(
        library,
        {name: scope[name] for name in read if name in scope},
        closure,
        function.__defaults__ or (),
        function.__kwdefaults__ or {},
        own_attributes(function),
    )


def own_attributes(wrapper: object) -> dict[str, Any]:
    """`vars(wrapper)`, less the insides of a jit that `functools.wraps` copied there."""
    attributes = vars(wrapper)
    if not attributes or "jax" not in sys.modules:
        return attributes
    from safeexec._jax.compat import JIT_ATTRIBUTES

    if all(name in attributes for name in JIT_ATTRIBUTES):
        return {name: value for name, value in attributes.items() if name not in JIT_ATTRIBUTES}
    return attributes


def state(function: types.FunctionType, held: Captures, *, annotated: bool) -> dict[str, Any]:
    """The argument of `fill`. Short keys and no empty entries keep small functions small."""
    from_jax = names.is_jax(held.library)
    declared = annotations.of(function) if annotated and not from_jax else {}
    named = (
        annotations.named_in_strings(declared, function.__globals__)
        if declared and not held.library
        else None
    )
    entries = {
        "g": held.globals,
        "s": named,
        "c": held.closure,
        "d": held.defaults,
        "k": held.kwdefaults,
        "a": held.attributes,
        "i": list(_submodules(function, held)),
        "t": declared,
        "p": annotated and getattr(function, "__type_params__", None),
        "h": None if from_jax else function.__doc__,
        "n": function.__name__ != function.__code__.co_name and function.__name__,
        "q": function.__qualname__ != function.__code__.co_qualname and function.__qualname__,
        "m": function.__module__ != function.__globals__.get("__name__") and function.__module__,
    }
    return {key: value for key, value in entries.items() if value}


def _submodules(function: types.FunctionType, held: Captures) -> Iterator[str]:
    """`import a.b` binds only `a`, so `a.b` must be imported again wherever the function uses it."""
    values = (*held.globals.values(), *held.closure.values())
    packages = [value.__name__ for value in values if type(value) is types.ModuleType]
    used = sorted(bytecode.facts(function.__code__).names) if packages else ()
    for package in packages:
        for submodule in (f"{package}.{name}" for name in used):
            if sys.modules.get(submodule) is not None:
                packages.append(submodule)
                yield submodule


def namespace(module: str | None, package: str | None = None, key: bytes | None = None) -> dict[str, Any]:
    """The globals for functions of one script or module. On a worker, the same dict serves each task."""
    load = context.current()
    kept, key = load.kept, key and key + load.salt
    scope = kept.namespaces.get(key) if kept and key else None
    if scope is None:
        scope = {"__builtins__": vars(builtins)}
        if kept and key:
            kept.namespaces.put(key, scope)
    scope.update(__name__=module, __package__=package)
    return scope


def make(
    code: bytes | tuple[str, int],
    scope: str | dict[str, Any],
    shared: tuple[tuple[int, types.FunctionType, int], ...] = (),
    key: bytes | None = None,
) -> types.FunctionType:
    """A function with empty cells, except those `shared` with functions made before it."""
    body = codes.unmarshal(code) if isinstance(code, bytes) else codes.dereference(str(scope), code)
    if isinstance(scope, str):
        scope = vars(importlib.import_module(scope))
    elif key:
        key += context.current().salt
    cells = [types.CellType() for _ in body.co_freevars]
    for index, owner, position in shared:
        cells[index] = (owner.__closure__ or ())[position]
    function: types.FunctionType | None = context.earlier(key)
    if function is not None and context.is_shared(function):
        return function
    if (
        function is None
        or function.__globals__ is not scope
        or any((function.__closure__ or ())[index] is not cells[index] for index, _, _ in shared)
    ):
        function = types.FunctionType(body, scope, closure=tuple(cells) or None)
    context.keep(key, function)
    return function


def make_constant(code: bytes | tuple[str, int], scope: str | tuple[Any, Any], key: bytes) -> Any:
    if context.current().is_private:
        return make(code, scope if isinstance(scope, str) else namespace(*scope))
    function = _constants.by_key.get(key)
    if function is None:
        # Built outside the lock, because it may import a module that loads functions itself.
        fresh = make(code, scope if isinstance(scope, str) else namespace(*scope))
        with _constants.lock:
            function = _constants.by_key.setdefault(key, fresh)
    context.current().constants[key] = function
    return function


def fill(function: types.FunctionType, entries: dict[str, Any]) -> None:
    """Give `function` its state, replacing whatever an earlier task left in it."""
    if context.is_shared(function):
        return
    for submodule in entries.get("i", ()):
        if submodule not in sys.modules:
            importlib.import_module(submodule)
    code, scope = function.__code__, function.__globals__
    given = entries.get("g", {})
    if getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) is not scope:
        values = context.overridden((scope.get("__name__"),), given)
        for name in scope.keys() & bytecode.facts(code).globals - values.keys():
            del scope[name]
        scope.update(entries.get("s", ()), **values)
        context.current().functions.append((function, given))
    closure = entries.get("c", {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name in closure:
            cell.cell_contents = closure[name]
        else:
            del cell.cell_contents
    function.__defaults__ = entries.get("d")
    function.__kwdefaults__ = entries.get("k")
    function.__dict__ = entries.get("a", {})
    function.__annotations__ = entries.get("t", {})
    if "p" in entries:
        function.__type_params__ = entries["p"]  # type: ignore[attr-defined, unused-ignore]
    function.__doc__ = entries.get("h")
    function.__name__ = entries.get("n", code.co_name)
    function.__qualname__ = entries.get("q", code.co_qualname)
    function.__module__ = entries.get("m", scope.get("__name__", ""))
