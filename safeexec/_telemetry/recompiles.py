"""Why a function was compiled again, and one warning when that keeps happening."""

import collections
import contextlib
import dataclasses
import sys
import warnings

from safeexec._errors import SafeExecWarning
from safeexec._system.tables import LRU
from safeexec._telemetry.recording import Build, Snapshot

_TASKS_BEFORE_WARNING = 5
_ADVICE = {
    "argument": "Pad the arguments to a few shapes and keep their dtypes fixed.",
    "static": "Make it an ordinary argument, or give it a value-based __eq__ and __hash__.",
    "captured": "Pass the value as an argument instead.",
    "setting": "Keep the JAX settings the same from task to task.",
    "same": (
        "Define and jit it once, outside the task. If the task sets something that it reads, pass that as an "
        "argument. Otherwise raise SAFEEXEC_CACHE_PROGRAMS on the workers."
    ),
}
_LIBRARY_ADVICE = (
    "That jit is a library's. Give the library JAX arrays rather than Python numbers, and the same functions "
    "each time, or jit the whole task."
)


@dataclasses.dataclass
class _Site:
    """The builds of the functions defined at one place in the source."""

    facts: dict[str, str]  # of the latest
    settings: Snapshot | None
    workers_by_variant: LRU[int, set[str]] = dataclasses.field(default_factory=lambda: LRU(2048))
    tasks_that_rebuilt: int = 0


class History:
    def __init__(self) -> None:
        self._sites: LRU[tuple[str, ...], _Site] = LRU(1024)
        self._warnings: collections.deque[str] = collections.deque()

    def explain(self, worker: str, label: str, builds: list[Build], settings: Snapshot | None) -> list[str]:
        """The reason for each build of one task."""
        reasons, counted = [], set()
        for build in builds:
            if not build.site:
                reasons.append(_reason_for_operation(build))
                continue
            # One jit inside a library compiles many of the user's functions, so each is counted apart.
            key = build.name, build.site, label.partition(" ")[0] if build.in_library else ""
            site = self._sites.get(key)
            if site is None:
                self._sites.put(key, site := _Site(build.facts, settings))
                counted.add(key)  # A first task may well need several variants, so it is not counted.
            kind, reason = _compare(site, worker, label, build, settings)
            reasons.append(reason)
            # A library that only traces again does the same locally, and the user cannot change that.
            if kind and key not in counted and not (build.in_library and build.from_cache):
                counted.add(key)
                site.tasks_that_rebuilt += 1
                if site.tasks_that_rebuilt == _TASKS_BEFORE_WARNING:
                    cached = ", though XLA's part comes from a cache" if build.from_cache else ""
                    advice = _LIBRARY_ADVICE if build.in_library else _ADVICE[kind]
                    self._warnings.append(
                        f"{build.name} ({build.site}) keeps recompiling{cached}: {reason}. {advice}"
                    )
        return reasons

    def warn(self) -> None:
        with contextlib.suppress(IndexError):
            while message := self._warnings.popleft():
                try:
                    warnings.warn(message, SafeExecWarning, stacklevel=1)
                except SafeExecWarning:  # A filter made it an error, which here would cost a good result.
                    print(f"SafeExecWarning: {message}", file=sys.stderr)


def _reason_for_operation(build: Build) -> str:
    """JAX's own functions share names and have hidden parameters, so two builds cannot be compared."""
    types = ", ".join(text for name, text in build.facts.items() if name.startswith("argument"))
    return f"called outside a jit, on {types}" if types else "compiled ahead of time, or by JAX for itself"


def _compare(
    site: _Site, worker: str, label: str, build: Build, settings: Snapshot | None
) -> tuple[str | None, str]:
    """What kind of repeat `build` is, if any, and the reason for it. Then `site` records it."""
    is_first = not len(site.workers_by_variant)
    variant = hash((label, build.digest, tuple(build.facts.items()), repr(settings)))
    workers = site.workers_by_variant.get(variant) or set()
    changes = _changes(site.facts, build.facts)
    if settings != site.settings:
        changes += _changes(_setting_facts(site.settings), _setting_facts(settings))
    site.workers_by_variant.put(variant, workers | {worker})
    site.facts, site.settings = build.facts, settings
    if worker in workers:
        if any(name.startswith("static") and "<" in text for name, text in build.facts.items()):
            return (
                "same",
                "the function or a static argument is a new object, or it was evicted from the cache",
            )
        return "same", "the function is a new object in each task, or was evicted from the cache"
    if workers:
        return None, "first call on this worker"
    if changes:
        return changes[0].split()[0], "; ".join(changes[:3])
    return None, "first call" if is_first else "first call of another computation from the same source"


def _setting_facts(settings: Snapshot | None) -> dict[str, str]:
    return {f"setting {name}": repr(value) for name, value in settings or ()}


def _changes(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """Changed values come first, then added or removed ones. A newly defined setting is no change."""
    names = [name for name in before | after if before.get(name) != after.get(name)]
    return [
        f"{name} changed from {before.get(name, 'absent')} to {after.get(name, 'absent')}"
        for name in sorted(names, key=lambda name: name not in before or name not in after)
        if name in before or not name.startswith("setting")
    ]
