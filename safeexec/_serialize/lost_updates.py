"""Objects whose use is to be changed in place, so that a task's copy of one misleads.

The pickler marks random generators and the variables of `flax.nnx`. The worker reports those that a task
changed, and the driver warns.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

from safeexec._serialize.loading import context
from safeexec._serialize.pickling import blobs

# The key of a marked object, and a digest of a generator's state before the task drew from it.
Change = tuple[bytes, bytes | None]


def types() -> tuple[type, ...]:
    optional = ("numpy.random", "BitGenerator"), ("flax.nnx", "Variable")
    return random.Random, *filter(None, (getattr(sys.modules.get(m), name, None) for m, name in optional))


def key_of(obj: object) -> bytes:
    return b"changeable %x" % id(obj)


def mark(obj: Any) -> tuple[Any, ...]:
    build, args, *rest = obj.__reduce_ex__(5)
    return marked, (key_of(obj), build, *args), *rest


def marked(key: bytes, build: Callable[..., Any], *args: Any) -> Any:
    obj = context.current().changeable[key] = build(*args)
    return obj


def is_generator(obj: object) -> bool:
    return not isinstance(obj, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _generator_state(generator: Any) -> bytes:
    state = generator.getstate() if isinstance(generator, random.Random) else generator.state
    return blobs.data_key(pickle.dumps(state))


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


class ChangeWatch:
    """On a worker, the marked objects of one load as they were before the task ran."""

    def __init__(self, changeable: dict[bytes, Any]) -> None:
        self._generators = {
            k: (obj, _generator_state(obj)) for k, obj in changeable.items() if is_generator(obj)
        }
        self._variables = {
            k: _VariableSnapshot(obj) for k, obj in changeable.items() if not is_generator(obj)
        }
        self._returned: dict[int, object] = {}

    def note_returned(self, obj: object) -> None:
        if self._variables:
            self._returned[id(obj)] = obj

    def changes(self) -> Iterable[Change]:
        for key, (generator, before) in self._generators.items():
            if _generator_state(generator) != before:
                yield key, before
        # A task that returns any of what it changed knows that it has a copy.
        changed, returned = None, self._returned
        for key, watch in self._variables.items():
            is_returned = any(id(part) in returned for part in (watch.variable, *_leaves(watch.variable)))
            if (is_returned or changed is None) and watch.has_changed():
                if is_returned:
                    return
                changed = key
        if changed is not None:
            yield changed, None
