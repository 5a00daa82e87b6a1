"""The machine code and working memory that a process has loaded for one loss."""

import threading
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from safeexec._system.disk_cache import DiskCache
from safeexec._system.tables import LRU
from safeexec.quimb._llvm.linker import kernel_addresses, kernel_function
from safeexec.quimb._statevector import kernels

_KERNELS = kernels.advance, kernels.apply_strings, kernels.overlap, kernels.retreat


#: The working memory that plans keep between calls. Loading a large one takes less than running it.
KEPT_BYTES = 512 << 20


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.kept: dict[Hashable, Any] = {}


class NativeCode:
    """It is loaded at first use, and a copy on a worker loads its own."""

    def __init__(self, cache: bool, progress: bool = False) -> None:
        self._cache, self._progress = cache, progress
        self._plans: dict[Hashable, Any] = {}
        self._loaded: LRU[Hashable, Callable[..., Any]] = LRU(max_entries=1 << 16, max_bytes=KEPT_BYTES)
        #: Each thread's arrays for state vectors.
        self.workspace = _Workspace()

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeCode, (self._cache,)

    @cached_property
    def kernels(self) -> dict[Callable[..., None], Callable[[int], None]]:
        """The state vector's kernels, by the functions that write them."""
        cache = DiskCache.from_environment() if self._cache else None
        kernel_addresses([(write,) for write in _KERNELS], cache, progress=self._progress)
        return {write: kernel_function(write, cache=cache) for write in _KERNELS}

    def loaded(self, key: Hashable, make_plan: Callable[[], Any], size: int) -> Callable[..., Any]:
        if (run := self._loaded.get(key)) is None:
            if key not in self._plans:
                self._plans[key] = make_plan()
            if size > KEPT_BYTES:
                self._loaded.clear()
            run = self._plans[key].load(cache=self._cache, progress=self._progress)
            self._loaded.put(key, run, size)
        return run
