"""The driver's warnings about tasks that changed their copy of a generator or an nnx module."""

import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from safeexec._errors import SafeExecWarning
from safeexec._serialize import lost_updates
from safeexec._serialize.inspecting import anatomy
from safeexec._system.tables import LRU

#: Among a task's originals, the paths and objects from which its changeable objects are reached.
ROOTS = b"roots"


class _WarningHistory:
    """Each entry holds its generator, so that no other can get the same address and key."""

    def __init__(self) -> None:
        self.draws: LRU[lost_updates.Change, object] = LRU(4096)
        self.warned: LRU[object, object] = LRU(4096)


_histories: weakref.WeakKeyDictionary[object, _WarningHistory] = weakref.WeakKeyDictionary()


def review(
    changes: Iterable[lost_updates.Change], originals: Mapping[bytes, Any], name: str, audience: object
) -> None:
    """Warn each `audience` once about a generator, and once about a function that loses an update."""
    history = _histories.setdefault(audience, _WarningHistory())
    for key, state in changes:
        obj, subject = originals[key], name if state is None else key
        if state is not None and history.draws.get((key, state)) is None:
            history.draws.put((key, state), obj)  # One task alone draws what it would have drawn here.
        elif history.warned.get(subject) is None:
            history.warned.put(subject, True if state is None else obj)
            path = anatomy.path_to(obj, originals[ROOTS])
            warnings.warn(_repeated_draws(path) if state else _lost_update(path, name), SafeExecWarning, 2)


def _repeated_draws(path: str) -> str:
    return (
        f"Several tasks drew the same numbers, each from its own copy of the random generator "
        f"{path.partition('.__reduce__')[0]}. Pass one generator or seed to each task, as in "
        "ex.map(f, rng.spawn(n))."
    )


def _lost_update(path: str, name: str) -> str:
    return (
        f"{name} updated its copy of the nnx variable {path} in place, and the update stays on the worker. "
        "Return the module or its nnx.state() from the task, and apply that with nnx.update()."
    )
