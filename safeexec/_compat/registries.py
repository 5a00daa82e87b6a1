"""Private names of autoray, flax and numpyro: the tables of what users register, and some settings.

A table that a later release lacks is taken to be empty.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

_AUTORAY, _FLAX, _QUIMB = "autoray.autoray", "flax.serialization", "quimb.tensor.contraction"

_NUMPYRO = "numpyro.distributions.transforms"

#: Once one of these is imported, the library has made its own entries.
LIBRARIES = ("autoray", "flax", "numpyro")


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
    "biject_to": _Registry(_NUMPYRO, lambda m, key, value: m.biject_to.register(key, value)),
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


def _table(name: str) -> Any:
    found = _attributes(_REGISTRIES[name].module).get(name)
    return found if isinstance(found, dict) else getattr(found, "_registry", None)


@functools.cache
def tables(library: str) -> dict[str, dict[Any, Any]]:
    found = {name: _table(name) for name, each in _REGISTRIES.items() if each.module.startswith(library)}
    return {name: table for name, table in found.items() if table is not None}


def defaults(library: str) -> tuple[tuple[str, Any], ...]:
    """The names and values of the defaults on this thread that are not the initial ones."""
    return tuple([(name, value) for name, get, initial in _getters(library) if (value := get()) != initial])


@functools.cache
def _getters(library: str) -> list[tuple[str, Callable[[], Any], Any]]:
    mine = (
        (name, _attributes(module), initial)
        for name, (module, _, initial) in _DEFAULTS.items()
        if module.startswith(library)
    )
    return [(name, found["get_" + name], initial) for name, found, initial in mine if "get_" + name in found]


def default_block(name: str, value: Any, *, everywhere: bool) -> contextlib.AbstractContextManager[None]:
    module, block, _ = _DEFAULTS[name]
    return _attributes(module)[block](value, set_globally=everywhere)  # type: ignore[no-any-return]


def flax_config() -> dict[str, Any]:
    return sys.modules["flax"].config._values  # type: ignore[no-any-return]


def numpyro_validation() -> tuple[bool, bool]:
    """What `enable_validation` sets, and what `set_default_validate_args` does."""
    module = sys.modules["numpyro.distributions.distribution"]
    return module._VALIDATION_ENABLED, module.Distribution._validate_args


def is_users(
    registry: str, key: Any, value: Any, is_library: Callable[[Any], bool], name_of: Callable[[Any], Any]
) -> bool:
    """Whether importing the libraries might not make this entry."""
    if isinstance(key, type):
        handlers = value if isinstance(value, tuple) else (value,) if callable(value) else ()
        is_named = name_of(key) is not None or is_library(key.__module__)
        if any(_holds_users_code(each, is_library) for each in handlers):
            return True
        return not is_named or (not isinstance(value, tuple) and not is_library(key.__module__))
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


def put(registry: str, key: Any, value: Any) -> Callable[[], object] | None:
    """Make an entry, and return what takes it back. None if there is nothing to do."""
    name, register = _REGISTRIES[registry]
    module, table = sys.modules[name], _table(registry)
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
