"""Which objects another process can import by name, and which modules are installed libraries."""

import functools
import importlib
import itertools
import operator
import os
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

from safeexec._system.tables import LRU

Name = tuple[str, str]

_SCRIPTS = ("__main__", "__mp_main__")
_searched: LRU[int, tuple[object, Name | None]] = LRU(1024)


def resolve(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def is_importable(module: object) -> bool:
    if not isinstance(module, str) or module in _SCRIPTS or module not in sys.modules:
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    return not by_value or not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def is_library(module: object) -> bool:
    """Whether `module` was installed rather than written by the user, so is the same everywhere."""
    return is_importable(module) and _is_installed(module)


def is_users(module: object) -> bool:
    """Whether `module` can be imported, but was written by the user."""
    return is_importable(module) and not _is_installed(module)


def is_jax(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in ("jax", "jaxlib")


@functools.lru_cache(4096)
def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package in ("safeexec", "jax", "jaxlib") or package in sys.builtin_module_names:
        return True
    file = getattr(sys.modules[module], "__file__", None) or getattr(sys.modules.get(package), "__file__", "")
    return isinstance(file, str) and os.path.realpath(file).startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if str(entry).endswith(("site-packages", "dist-packages"))]
    return tuple({os.path.realpath(folder) + os.sep for folder in folders})


def name_of(obj: object) -> Name | None:
    """The name that `obj` gives itself, if importing that name leads back to it."""
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(qualname, str) or not is_importable(module):
        return None
    return (module, qualname) if qualname and look_up(module, qualname) is obj else None


def look_up(module: str, qualname: str) -> object:
    """What has this name now, or None. An empty `qualname` names the module."""
    found: object = sys.modules.get(module)
    for part in qualname.split(".") if qualname else ():
        found = getattr(found, part, None)
    return found


def library_name_of(obj: object) -> Name | None:
    """Like `name_of`, but also finds a global that a library built from something of another name."""
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(module, str) or not is_importable(module):
        return None
    if isinstance(qualname, str) and qualname and look_up(module, qualname) is obj:
        return module, qualname
    return _global_in(module, obj) if _is_installed(module) else None


def search(obj: object, among: Callable[[str], bool] = is_importable) -> Name | None:
    """Find `obj` among the globals of every such module. Slow the first time for each object."""
    known = _searched.get(id(obj))
    if known is None:
        # Sorted and JAX's own first, so that the name depends little on what else has been imported.
        modules = sorted(sys.modules.copy(), key=lambda module: (not module.startswith("jax._src."), module))
        names = (_global_in(module, obj) for module in modules if among(module))
        known = obj, next(filter(None, names), None)
        _searched.put(id(obj), known)
    return known[1]


def _global_in(module: str, obj: object) -> Name | None:
    holder = sys.modules.get(module)
    # Most objects are no global, and that is found out ten times as fast without a loop in Python.
    if type(holder) is types.ModuleType and any(
        map(operator.is_, vars(holder).values(), itertools.repeat(obj))
    ):
        for name, value in list(vars(holder).items()):
            if value is obj and name != "_":
                return module, name
    return None
