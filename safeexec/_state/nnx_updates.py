"""A warning where a task updated its copy of an nnx variable in place, and returned none of it."""

import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from safeexec._errors import SafeExecWarning
from safeexec._serialize.inspecting import object_parts
from safeexec._serialize.pickling import blobs

#: Among a task's originals, the paths and objects from which its variables are reached.
ROOTS = b"roots"

_warned: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def report(lost: Iterable[bytes], originals: Mapping[bytes, Any], name: str, audience: object) -> None:
    """On the driver. Warns each `audience` once about the function called `name`."""
    warned = _warned.setdefault(audience, set())
    for key in lost:
        if name not in warned:
            warned.add(name)
            path = object_parts.path_to(originals[key], originals[ROOTS])
            warnings.warn(
                f"{name} updated its copy of the nnx variable {path} in place, and the update stays on the "
                "worker. Return the module or its nnx.state() from the task, and apply that with "
                "nnx.update().",
                SafeExecWarning,
                stacklevel=2,
            )


# On a worker


def _leaves(variable: Any) -> list[Any]:
    return list(sys.modules["jax"].tree.leaves(variable))


def _content(leaf: Any) -> object:
    jax, numpy = sys.modules["jax"], sys.modules["numpy"]
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            return None
        leaf = jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
    array = numpy.asarray(leaf)
    return id(leaf) if array.dtype.hasobject else blobs.data_key(array.tobytes())


class _VariableSnapshot:
    """What a variable held. A JAX array cannot change, so it is read only if it has been replaced."""

    def __init__(self, variable: Any) -> None:
        self.variable, array = variable, sys.modules["jax"].Array
        self._before = [
            (leaf, None if isinstance(leaf, array) else _content(leaf)) for leaf in _leaves(variable)
        ]

    def has_changed(self) -> bool:
        leaves = _leaves(self.variable)
        return len(leaves) != len(self._before) or any(
            (content is not None or leaf is not old) and _content(leaf) != (content or _content(old))
            for leaf, (old, content) in zip(leaves, self._before, strict=True)
        )


class LoadedVariables:
    """The variables of one load as they were before the task ran."""

    def __init__(self, variables: dict[bytes, Any]) -> None:
        self._variables = {key: _VariableSnapshot(obj) for key, obj in variables.items()}
        self._returned: dict[int, object] = {}

    def note_returned(self, obj: object) -> None:
        self._returned[id(obj)] = obj

    def lost(self) -> Iterable[bytes]:
        # A task that returns any of what it changed knows that it has a copy.
        changed, returned = None, self._returned
        for key, watch in self._variables.items():
            is_returned = any(id(part) in returned for part in (watch.variable, *_leaves(watch.variable)))
            if (is_returned or changed is None) and watch.has_changed():
                if is_returned:
                    return
                changed = key
        if changed is not None:
            yield changed
