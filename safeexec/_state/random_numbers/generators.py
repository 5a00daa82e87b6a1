"""Reading and setting the state of each kind of random generator, and of JAX's keys."""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from safeexec._serialize.pickling import blobs
from safeexec._serialize.pickling.pickler import Purpose
from safeexec._serialize.pickling.serializer import Serializer
from safeexec._serialize.reducers import live
from safeexec._state import imports, pickled_values

NUMPY, PYTHON, TORCH = "numpy.random", "random", "torch"  # the modules that have a global generator

# Each call numbers the children of a `SeedSequence` from another start. The stride is the golden section of
# their range, which keeps any number of starts about as far apart as they can be.
_CHILDREN = 2**32 - 2**20
_STRIDE = 2_653_787_711


def _entropy(root: bytes, number: int, size: int = 16) -> bytes:
    return hashlib.shake_128(b"%b%d" % (root, number)).digest(size)


def of_module(module: str) -> Any:
    found = sys.modules[module]
    return found.default_generator if module == TORCH else found.random.__self__


def of_modules() -> dict[str, Any]:
    """The global generators of those that are imported."""
    return {module: of_module(module) for module in (PYTHON, NUMPY, TORCH) if imports.has_finished(module)}


# The generators: `random.Random`, NumPy's `RandomState`, `BitGenerator` and `SeedSequence`, torch's, and
# `nnx.RngKey`.


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, live.loaded_types((NUMPY, "RandomState"))):
        return generator.get_state(legacy=False)
    if isinstance(generator, live.loaded_types((NUMPY, "BitGenerator"), (NUMPY, "SeedSequence"))):
        return generator.state
    if isinstance(generator, live.loaded_types((TORCH, "Generator"))):
        return generator.get_state().numpy().tobytes()
    return key_data(generator if live.is_key(generator) else generator[...]).tobytes()


def copy_state(source: Any, generator: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(source.getstate())
    elif isinstance(generator, live.loaded_types((NUMPY, "RandomState"))):
        if generator is of_module(NUMPY):  # The driver's may be of another kind.
            sys.modules[NUMPY].set_bit_generator(source.__reduce__()[1][0])
        generator.set_state(state_of(source))
    elif isinstance(generator, live.loaded_types((NUMPY, "BitGenerator"))):
        generator.__setstate__(source.__getstate__())  # with its `SeedSequence`, from which `spawn` draws
    elif is_seed_sequence(generator):
        generator.__init__(**source.state)
    elif isinstance(generator, live.loaded_types((TORCH, "Generator"))):
        generator.set_state(source.get_state())
    else:
        generator.set_value(source[...])


def seed(generator: Any, root: bytes, number: int) -> None:
    entropy = _entropy(root, number)
    if isinstance(generator, random.Random):
        generator.seed(int.from_bytes(entropy))
    elif hasattr(generator, "random_sample"):  # a `RandomState`
        try:
            generator.seed(sys.modules["numpy"].frombuffer(entropy, "<u4"))
        except TypeError:  # It has another bit generator than MT19937.
            bits = type(generator.__reduce__()[1][0])(int.from_bytes(entropy))
            generator.set_state(bits.state | {"has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, live.loaded_types((NUMPY, "BitGenerator"))):
        copy_state(type(generator)(int.from_bytes(entropy)), generator)
    elif isinstance(generator, live.loaded_types((TORCH, "Generator"))):
        generator.manual_seed(int.from_bytes(entropy[:8]))
    else:
        generator.set_value(new_key(generator[...], root, number))


# JAX's keys


def key_data(key: Any) -> Any:
    is_typed = type(key).__name__ == "PRNGKeyArray"
    return sys.modules["numpy"].asarray(sys.modules["jax"].random.key_data(key) if is_typed else key)


def key_like(key: Any, data: Any) -> Any:
    jax = sys.modules["jax"]
    array = jax.device_put(data, key.sharding if getattr(key, "committed", False) and not key.ndim else None)
    is_typed = type(key).__name__ == "PRNGKeyArray"
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(key)) if is_typed else array


def new_key(key: Any, root: bytes, number: int) -> Any:
    old = key_data(key)
    return key_like(
        key, sys.modules["numpy"].frombuffer(_entropy(root, number, old.nbytes), "<u4").reshape(old.shape)
    )


def digest(generator: Any) -> bytes:
    return blobs.digest(pickle.dumps(state_of(generator), 5))


def is_seed_sequence(obj: Any) -> bool:
    return isinstance(obj, live.loaded_types((NUMPY, "SeedSequence")))


def skip_children(sequence: Any, calls: int) -> None:
    """Only `spawn` notices, so a sequence that is used as a seed stays the same seed."""
    spawned = (sequence.n_children_spawned + calls * _STRIDE) % _CHILDREN
    sequence.__init__(**sequence.state | {"n_children_spawned": spawned})


def dumps(generator: Any) -> bytes:
    return Serializer(Purpose.RESULT).pickle(generator)[1]


def position(generator: Any, data: bytes | None, root: bytes | None, first: int, call: int) -> None:
    """Call 0 gets `data` if there is any, and the others stream `first + call` of `root`."""
    if root is not None and (call or data is None) and not is_seed_sequence(generator):
        seed(generator, root, first + call)
    elif data is not None:
        copy_state(pickled_values.load(data), generator)
        if root is not None and call:
            skip_children(generator, call)


class Positioner:
    """Gives a generator the state for a call with any number, starting from the one that it has now."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._data, self.root = generator, dumps(generator), digest(generator)

    def __call__(self, number: int) -> None:
        position(self._generator, self._data, self.root, 0, number)


def positioners() -> dict[str, Positioner]:
    """For the global generators."""
    return {module: Positioner(each) for module, each in of_modules().items()}


def rewinder(count: Any) -> Callable[[int], object]:
    """Like a `Positioner`, for the `nnx.RngCount` that lies beside each key of an `nnx.Rngs`."""
    start = count[...]
    return lambda _: count.set_value(start)
