"""The tables in which autoray and flax keep what users register, and the defaults of quimb and autoray.

A table that a later release lacks is taken to be empty.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_AUTORAY, _FLAX, _QUIMB = "autoray.autoray", "flax.serialization", "quimb.tensor.contraction"

# Once one of these is imported, the library has made its own entries.
PACKAGES = ("autoray", "flax", "quimb.tensor")
DEFAULTS = "defaults"


class _Registry(NamedTuple):
    module: str
    register: Callable[[Any, Any, Any], object]  # takes the module, a key and a value


# By the name of each table. Functions come after the entries that make autoray forget them.
_REGISTRIES = {
    "_BACKEND_ALIASES": _Registry(_AUTORAY, lambda m, key, value: m.register_backend_alias(key, value)),
    "_MODULE_ALIASES": _Registry(_AUTORAY, lambda m, key, value: m.register_module_alias(key, value)),
    "_SUBMODULE_ALIASES": _Registry(_AUTORAY, lambda m, key, value: m.register_submodule_alias(*key, value)),
    "_FUNC_ALIASES": _Registry(_AUTORAY, lambda m, key, value: m.register_func_alias(*key, value)),
    "_CREATION_INJECT": _Registry(_AUTORAY, lambda m, key, value: m.register_creation_routine(*key, *value)),
    "_CUSTOM_BACKENDS": _Registry(_AUTORAY, lambda m, key, value: m.register_backend(key, value)),
    "_CUSTOM_WRAPPERS": _Registry(_AUTORAY, lambda m, key, value: m.register_custom_wrapper(*key, value)),
    "_DISPATCHERS": _Registry(_AUTORAY, lambda m, key, value: m.register_dispatch(key, value, False)),
    "_COMPOSED_FUNCTION_GENERATORS": _Registry(
        _AUTORAY, lambda m, key, value: m._COMPOSED_FUNCTION_GENERATORS.update({key: value})
    ),
    "_FUNCS": _Registry(_AUTORAY, lambda m, key, value: m.register_function(*key, value)),
    "_STATE_DICT_REGISTRY": _Registry(
        _FLAX, lambda m, key, value: m.register_serialization_state(key, *value, override=True)
    ),
}
# Each has `get_` and `set_` functions, a context manager and an initial value.
_DEFAULTS = {
    "contract_strategy": (_QUIMB, "contract_strategy", "greedy"),
    "contract_backend": (_QUIMB, "contract_backend", None),
    "tensor_linop_backend": (_QUIMB, "tensor_linop_backend", None),
    "backend": (_AUTORAY, "backend_like", None),
}
_NUMERICAL = ("numpy", "scipy", "jax", "math", "cmath")


def _attributes(module: str) -> dict[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def library(registry: str, key: Any) -> str:
    return (_DEFAULTS[key] if registry == DEFAULTS else _REGISTRIES[registry])[0].partition(".")[0]


def any_loaded() -> bool:
    return _AUTORAY in sys.modules or _FLAX in sys.modules


def loaded() -> dict[str, dict[Any, Any]]:
    """The tables of the libraries that are imported."""
    found = {module: _attributes(module) for module in (_AUTORAY, _FLAX)}
    return {
        name: found[each.module][name] for name, each in _REGISTRIES.items() if name in found[each.module]
    }


def defaults() -> tuple[tuple[str, Any], ...]:
    """The names and values of the defaults on this thread that are not the initial ones."""
    if _AUTORAY not in sys.modules:  # quimb imports it.
        return ()
    found = []
    for name, (module, _, initial) in _DEFAULTS.items():
        if (get := _attributes(module).get("get_" + name)) and (value := get()) != initial:
            found.append((name, value))
    return tuple(found)


@contextlib.contextmanager
def on_this_thread(chosen: tuple[tuple[str, Any], ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in chosen:
            module, block, _ = _DEFAULTS[name]
            stack.enter_context(_attributes(module)[block](value, set_globally=False))
        yield


def is_users(
    registry: str, key: Any, value: Any, is_library: Callable[[Any], bool], name_of: Callable[[Any], Any]
) -> bool:
    """Whether importing the libraries might not make this entry."""
    if isinstance(key, type):
        handlers = value if isinstance(value, tuple) else ()
        is_named = name_of(key) is not None or is_library(key.__module__)
        if any(_holds_users_code(each, is_library) for each in handlers):
            return True
        return not is_named or (not handlers and not is_library(key.__module__))
    if not callable(value) or _holds_users_code(value, is_library):
        return True
    # Beside what was registered, this table holds what autoray has looked up.
    unnamed = "scipy" if type(value).__name__ == "ufunc" else ""  # NumPy's own name their module.
    package = str(getattr(value, "__module__", unnamed)).partition(".")[0]
    if registry != "_FUNCS" or package not in _NUMERICAL:
        return False
    return (package, getattr(value, "__name__", None)) != (key[0], key[1].rpartition(".")[2])


def _holds_users_code(obj: Any, is_library: Callable[[Any], bool], depth: int = 3) -> bool:
    if not callable(obj) or not depth:
        return False
    if isinstance(obj, types.FunctionType):
        module, parts = obj.__globals__.get("__name__"), []
        with contextlib.suppress(ValueError):
            parts = [cell.cell_contents for cell in obj.__closure__ or ()]
    elif isinstance(obj, functools.partial):
        module, parts = "functools", [obj.func, *obj.args]
    elif isinstance(obj, types.MethodType):
        module, parts = "types", [obj.__func__, obj.__self__]
    else:
        module = obj.__module__ if isinstance(obj, type) else type(obj).__module__
        parts = [] if isinstance(obj, type) else list(getattr(obj, "__dict__", {}).values())
    return not is_library(module) or any(_holds_users_code(each, is_library, depth - 1) for each in parts)


def is_ready(registry: str) -> bool:
    """Whether entries can be made there. Defaults are asked one by one, by `put`."""
    return registry == DEFAULTS or registry in _attributes(_REGISTRIES[registry].module)


def put(registry: str, key: Any, value: Any) -> Callable[[], object] | None:
    """Make an entry, and return what takes it back. None if there is nothing to do, or not yet."""
    if registry == DEFAULTS:
        attributes = _attributes(_DEFAULTS[key][0])
        if "set_" + key not in attributes:
            return None
        # autoray would otherwise go by the thread.
        scope = (True,) if _DEFAULTS[key][0] == _AUTORAY else ()
        previous = attributes["get_" + key](*scope)
        attributes["set_" + key](value, *scope)
        return lambda: attributes["set_" + key](previous, *scope)
    name, register = _REGISTRIES[registry]
    module, table = sys.modules[name], _attributes(name)[registry]
    previous = table.get(key)
    if previous == value:
        return None

    def enter(entry: Any) -> None:
        try:
            register(module, key, entry)
        except (AttributeError, TypeError):  # The autoray that PennyLane pins has users write to its tables.
            table[key] = entry

    enter(value)
    return lambda: table.pop(key, None) if previous is None else enter(previous)
