"""Builds the programs that each process runs, in the form that it can take them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import loky
import numpy as np

from safeexec._jax import config
from safeexec._serialize.resident import Resident
from safeexec._system.tables import LRU
from safeexec.quimb._engine.emit import SumOfTerms
from safeexec.quimb._engine.executables import Lowering, default_device
from safeexec.quimb._engine.nodes import Value
from safeexec.quimb._engine.running import (
    ExportedCode,
    PythonCode,
    Share,
    Wanted,
    Window,
    Wiring,
    differentiate,
)
from safeexec.quimb._engine.store import Store
from safeexec.quimb._optimizer.problem import Problem

#: Each compile in flight holds its own working memory.
_MOST_COMPILE_THREADS = 8

# The same object must be sent for the same programs, or tasks would miss the worker that compiled them.
_sent: LRU[Any, Resident[Share]] = LRU(max_entries=256, max_bytes=256 << 20)


class Program(NamedTuple):
    lowering: Lowering
    arguments: Sequence[Any]
    wiring: Wiring


class Assignment(NamedTuple):
    """What one process is given once, and then evaluates at every step."""

    share: Resident[Share]
    wirings: Resident[list[Wiring]]


def lower(terms: Sequence[Value], variables: Sequence[Window], wanted: Wanted) -> Program:
    loss = SumOfTerms(terms)
    windows = []
    for numbers, shape, dtype in loss.variables:
        spans: list[Any] = [variables[number].where for number in numbers]
        where = spans[0] if len(spans) == 1 else np.concatenate([np.r_[span] for span in spans])
        windows.append(Window(where, shape, dtype))
    points, constants = (
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        for arrays in (windows, loss.constants)
    )
    arguments = points, points if wanted is Wanted.HESSP else [], constants
    return Program(
        Lowering(differentiate(loss, wanted), arguments), arguments, Wiring(windows, loss.constants)
    )


def _assign(share: Resident[Share], wirings: list[Wiring]) -> Assignment:
    return Assignment(share, Resident(wirings, "TNOptimizer constants"))


def compile_here(
    programs: Sequence[Program], store: Store | None, on_done: Callable[[], object]
) -> Assignment:
    """Compile on as many threads as there are cores: XLA releases the GIL."""
    settings = config.snapshot()

    def compile_one(program: Program) -> Any:
        with config.applied(settings):
            executable = program.lowering.executable(store)
        on_done()
        return executable

    threads = ThreadPoolExecutor(min(loky.cpu_count(), _MOST_COMPILE_THREADS))
    try:
        executables = list((threads.map if len(programs) > 1 else map)(compile_one, programs))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return _assign(Resident(Share(0, [], store, executables)), [program.wiring for program in programs])


def export(
    number: int, programs: Sequence[Program], store: Store | None, platforms: Sequence[str]
) -> Assignment:
    key = (
        number,
        store,
        str(default_device()),
        *platforms,
        *(program.lowering.digest for program in programs),
    )
    share = _sent.get(key)
    if share is None:
        exports = (jax.export.export(p.lowering.jitted, platforms=platforms)(*p.arguments) for p in programs)
        codes = [ExportedCode(bytes(exported.serialize())) for exported in exports]
        share = Resident(Share(number, codes, store), "TNOptimizer programs")
        _sent.put(key, share, sum(len(code.serialised) for code in codes))
    return _assign(share, [program.wiring for program in programs])


def plain(
    problem: Problem, variables: list[Window], wanted: Wanted, workers: int, *, jit: bool
) -> list[Assignment]:
    """One function for each loss, as in quimb."""
    codes = [PythonCode(term, wanted, jit) for term in problem.terms()]
    assignments = []
    for number in range(min(workers, len(codes))):
        share = Share(number, codes[number::workers], None)
        assignments.append(
            _assign(Resident(share, "TNOptimizer losses"), [Wiring(variables)] * len(share.codes))
        )
    return assignments
