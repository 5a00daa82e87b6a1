"""Acting as soon as a task imports a library, without importing it for the task."""

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    def __init__(self, inner: Any, action: Callable[[], None]) -> None:
        self._inner, self._action = inner, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._inner
        self._inner.exec_module(module)
        self._action()


class _Finder(threading.local):
    busy = False

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self._module, self._action = module, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module or self.busy:
            return None
        self.busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.busy = False
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._action)
        return spec  # type: ignore[no-any-return]


def when_imported(module: str, action: Callable[[], None]) -> None:
    """Call `action` now if `module` is loaded, or else before the statement that imports it returns."""
    if module in sys.modules:
        importlib.import_module(module)  # waits for another thread that is still importing it
        action()
    else:
        sys.meta_path.insert(0, _Finder(module, action))


def has_finished(module: str) -> bool:
    """Whether `module` is imported. Another thread may be halfway through it."""
    found = sys.modules.get(module)
    return found is not None and not getattr(getattr(found, "__spec__", None), "_initializing", False)
