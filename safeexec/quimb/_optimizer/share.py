"""The parts that one process evaluates at each step, be it the driver or a worker."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from safeexec._serialize.resident import Resident
from safeexec._system.disk_cache import DiskCache
from safeexec.quimb import _threads
from safeexec.quimb._autodiff import Plan, partition
from safeexec.quimb._autodiff.cpu.plan import Arena
from safeexec.quimb._llvm import linker
from safeexec.quimb._optimizer.parts import Contribution, Evaluator, GraphPart, Part
from safeexec.quimb._optimizer.vectorizer import Vector


class Evaluation(NamedTuple):
    #: By the number of the part.
    contributions: dict[int, Contribution]
    #: The time spent computing, or None if the share had not run there before.
    seconds: float | None


def _plans(parts: Sequence[Part]) -> list[Plan]:
    return [part.code for part in parts if isinstance(part, GraphPart) and isinstance(part.code, Plan)]


class Share:
    def __init__(self, parts: dict[int, Part], cache: DiskCache | None) -> None:
        self._parts, self._cache = parts, cache
        #: For each thread, its parts' numbers and evaluators.
        self._loaded: list[list[tuple[int, Evaluator]]] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": []}

    def load(self, *, progress: bool = False, on_part: Callable[[], object] = lambda: None) -> None:
        numbers, parts = list(self._parts), list(self._parts.values())
        plans = _plans(parts)
        linker.kernel_addresses(
            [name for plan in plans for name in plan.kernels], self._cache, progress=progress
        )
        available = _threads.available() if plans else 1
        hands = partition.deal([part.nanoseconds for part in parts], available)
        loaded: list[list[tuple[int, Evaluator]]] = []
        for hand in hands:
            arena = Arena(max((p.arena_bytes for p in _plans([parts[at] for at in hand])), default=0))
            options = {"arena": arena, "thread_count": available // len(hands)}
            loaded.append([])
            for at in hand:
                loaded[-1].append((numbers[at], parts[at].load(self._cache, **options)))
                on_part()
        self._loaded = loaded

    def evaluate(self, vector: Vector, tangent: Vector | None) -> Evaluation:
        is_warm = bool(self._loaded)
        if not is_warm:
            self.load()
        contributions: dict[int, Contribution] = {}

        def run(hand: list[tuple[int, Evaluator]]) -> None:
            contributions.update({number: evaluate(vector, tangent) for number, evaluate in hand})

        started = time.perf_counter(), time.process_time()
        _threads.run_all([partial(run, hand) for hand in self._loaded], len(self._loaded))
        seconds = time.perf_counter() - started[0]
        if jax.default_backend() == "cpu":  # waiting for a core that another worker holds is not computing
            seconds = min(seconds, time.process_time() - started[1])
        return Evaluation(contributions, seconds if is_warm else None)


def evaluate_resident(share: Resident[Share], vector: Vector, tangent: Vector | None) -> Evaluation:
    """The task that a worker gets at each step."""
    return share.value.evaluate(vector, tangent)


def worker_platform() -> str:
    """Where JAX computes by default. Asking also makes a worker import what a share needs."""
    chosen = jax.default_device.value
    return str(jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen))
