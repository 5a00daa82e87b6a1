"""The machine code, programs and working memory that a process has loaded for one loss."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from safeexec._system.disk_cache import DiskCache
from safeexec._system.tables import LRU
from safeexec.quimb._arrays import Array
from safeexec.quimb._autodiff.cpu.control_kernels import interpreter
from safeexec.quimb._llvm.linker import kernel_addresses, kernel_function
from safeexec.quimb._statevector.calls import Kernels
from safeexec.quimb._statevector.kernels import KERNELS
from safeexec.quimb._statevector.memory_layout import aligned
from safeexec.quimb._statevector.schedule import Schedule
from safeexec.quimb._statevector.statevector import StateVector

#: The working memory that contractions keep between calls. Loading a large one takes less than running it.
KEPT_BYTES = 512 << 20


class Workspace:
    """Memory for one state vector at a time. Small ones thus find it in the cache."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self.vectors: dict[Schedule, StateVector] = {}
        #: The simulation and its gates' entries, if the memory still holds the state that they ended in.
        self.holds: Hashable = None

    def memory(self, size: int) -> Array:
        if size > len(self._memory):
            self.vectors.clear()
            self._memory = np.empty(0, np.uint8)  # The old memory goes before the new comes.
            self._memory = aligned(size)
        return self._memory


class NativeCode:
    """All of it is made at first use. It is not pickled, so a copy on a worker makes its own."""

    def __init__(self, cache: bool, progress: bool = False) -> None:
        self._cache, self._progress = cache, progress
        self._plans: dict[Hashable, Any] = {}
        self._loaded: LRU[Hashable, Callable[..., Any]] = LRU(max_entries=1 << 16, max_bytes=KEPT_BYTES)
        self._kernels: dict[Hashable, Kernels] = {}
        self._idle: dict[int, Workspace] = {}
        #: By simulation, and by what a program is made from, so that light cones of one shape share theirs.
        self.programs: dict[Hashable, Schedule] = {}
        #: By simulation, its initial state and its targets.
        self.fixed_states: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeCode, (self._cache,)

    def borrow(self) -> Workspace:
        """The workspace that this thread gave back, or else any that is idle, or else a new one."""
        try:
            return self._idle.pop(threading.get_ident(), None) or self._idle.popitem()[1]
        except KeyError:
            return Workspace()

    def give_back(self, workspace: Workspace) -> None:
        self._idle[threading.get_ident()] = workspace

    def vector(self, program: Schedule, workspace: Workspace) -> StateVector:
        if (vector := workspace.vectors.get(program)) is None:
            variant = program.layout.real.char, program.layout.lanes
            if variant not in self._kernels:
                cache = DiskCache.from_environment() if self._cache else None
                names = [(interpreter,), *((write, *variant) for write in KERNELS)]
                _, *addresses = kernel_addresses(names, cache, progress=self._progress)
                self._kernels[variant] = Kernels(
                    dict(zip(KERNELS, addresses, strict=True)), kernel_function(interpreter, cache=cache)
                )
            vector = StateVector(program, workspace.memory, self._kernels[variant])
            workspace.vectors[program] = vector
        return vector

    def loaded(self, key: Hashable, make_plan: Callable[[], Any], size: int) -> Callable[..., Any]:
        """A contraction's plan, ready to run."""
        if (run := self._loaded.get(key)) is None:
            if key not in self._plans:
                self._plans[key] = make_plan()
            if size > KEPT_BYTES:
                self._loaded.clear()
            run = self._plans[key].load(cache=self._cache, progress=self._progress)
            self._loaded.put(key, run, size)
        return run
