"""Why a function was compiled again, and one warning when that keeps happening."""

import collections
import contextlib
import dataclasses
import sys
import warnings

from safeexec._errors import SafeExecWarning
from safeexec._system.tables import LRU
from safeexec._telemetry.recording import Build, Snapshot

_REBUILDS_BEFORE_WARNING = 5
_ADVICE = {
    "argument": "Pad the arguments to a few shapes and keep their dtypes fixed.",
    "static": "Make it an ordinary argument, or give it a value-based __eq__ and __hash__.",
    "captured": "Pass the value as an argument instead.",
    "setting": "Keep the JAX settings the same from task to task.",
    "same": "Define and jit it once, outside the task, or raise SAFEEXEC_CACHE_PROGRAMS on the workers.",
}


@dataclasses.dataclass
class _Site:
    """The builds of the functions defined at one place in the source."""

    facts: dict[str, str]
    settings: Snapshot | None
    workers_by_variant: LRU[int, set[str]] = dataclasses.field(default_factory=lambda: LRU(2048))
    rebuilds: int = 0


class History:
    def __init__(self) -> None:
        self._sites: LRU[tuple[str, str], _Site] = LRU(1024)
        self._warnings: collections.deque[str] = collections.deque()

    def explain(self, worker: str, label: str, builds: list[Build], settings: Snapshot | None) -> list[str]:
        return [self._explain(worker, label, build, settings) for build in builds]

    def _explain(self, worker: str, program: str, build: Build, settings: Snapshot | None) -> str:
        site = self._sites.get((build.name, build.site))
        first = site is None
        if site is None:
            site = _Site(build.facts, settings)
            self._sites.put((build.name, build.site), site)
        variant = hash((program, tuple(build.facts.items()), repr(settings)))
        workers = site.workers_by_variant.get(variant) or set()
        changes = _changes(site.facts, build.facts)
        if settings != site.settings:
            changes += _changes(_setting_facts(site.settings), _setting_facts(settings))
        if worker in workers:
            kind, reason = "same", "the function is a new object in each task, or was evicted from the cache"
        elif workers:
            kind, reason = None, "first call on this worker"
        elif changes:
            kind, reason = changes[0].split()[0], "; ".join(changes[:3])
        else:
            kind, reason = None, "first call" if first else "first call of a new program from the same source"
        site.workers_by_variant.put(variant, workers | {worker})
        site.facts, site.settings = build.facts, settings
        if kind and build.site:
            site.rebuilds += 1
            if site.rebuilds == _REBUILDS_BEFORE_WARNING:
                self._warnings.append(
                    f"{build.name} ({build.site}) keeps recompiling: {reason}. {_ADVICE[kind]}"
                )
        return reason

    def warn(self) -> None:
        with contextlib.suppress(IndexError):
            while message := self._warnings.popleft():
                try:
                    warnings.warn(message, SafeExecWarning, stacklevel=1)
                except SafeExecWarning:  # A filter made it an error, which here would cost a good result.
                    print(f"SafeExecWarning: {message}", file=sys.stderr)


def _setting_facts(settings: Snapshot | None) -> dict[str, str]:
    return {f"setting {name}": repr(value) for name, value in settings or ()}


def _changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [
        f"{name} changed from {before.get(name, 'absent')} to {after.get(name, 'absent')}"
        for name in before | after
        if before.get(name) != after.get(name) and not (name.startswith("setting") and name not in before)
    ]
