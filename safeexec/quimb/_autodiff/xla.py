"""Runs nodes through XLA: a whole graph on a GPU, and on a CPU the operations that the table lacks.

XLA takes tens of milliseconds to compile each kernel, so like operations at one depth run under one `vmap`.
Constants are arguments, so new values compile nothing.
"""

import contextlib
import hashlib
import os
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from safeexec._errors import LoadError, SendError
from safeexec._jax import executables
from safeexec._system.disk_cache import DiskCache
from safeexec._system.tables import LRU
from safeexec.quimb._autodiff.ops import Node
from safeexec.quimb._autodiff.table import TABLE

#: Stacking arrays larger than this costs more than it saves.
_LARGEST_BATCHED = 1 << 12
_WIDE = frozenset(np.dtype(name) for name in ("float64", "complex128", "int64", "uint64"))

_compiled: LRU[str, Any] = LRU(max_entries=256)


def _apply(node: Node, *inputs: Any) -> Any:
    value = TABLE[node.op].value
    return node.params.function(*inputs) if value is None else value(jnp, node, *inputs)


def _batches(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups of nodes that do the same thing, in an order in which they can run."""
    depths: dict[Node, int] = {}
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        depth = depths[node] = 1 + max(depths.get(each, 0) for each in node.inputs)
        # Those with several results include JAX's own primitives, some of which `vmap` would change.
        is_safe = all(x.size <= _LARGEST_BATCHED and not x.results for x in (node, *node.inputs))
        signature = depth, node.op, node.params, *((each.shape, each.dtype) for each in node.inputs)
        groups[signature if is_safe else node].append(node)
    return sorted(groups.values(), key=lambda group: depths[group[0]])


class _Emitter:
    """Its `emit` is the JAX function `(inputs, constants) -> outputs` that computes `nodes`."""

    def __init__(self, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._inputs, self._batches, self._outputs = inputs, _batches(nodes), outputs
        #: One for each use, so that the function does not change when two constants happen to be equal.
        self.constants: list[Any] = []
        self._operands = [
            [self._source(column) for column in zip(*(n.inputs for n in batch), strict=True)]
            for batch in self._batches
        ]
        self._results = [self._source([output]) for output in outputs]

    def _source(self, column: Sequence[Node]) -> tuple[Sequence[Node], int]:
        fixed = [node.data for node in column if node.data is not None]
        self.constants += [np.stack(fixed) if len(column) > 1 else fixed[0]] if fixed else []
        return column, len(self.constants) - 1

    def emit(self, inputs: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        #: Each node's array, or the array of its batch and its row there.
        places: dict[Node, tuple[Any, int | None]] = {
            x: (a, None) for x, a in zip(self._inputs, inputs, strict=True)
        }

        def gathered(column: Sequence[Node], constant: int) -> Any:
            if len(column) == 1:
                array, row = places.get(column[0]) or (constants[constant], None)
                return array if row is None else array[row]
            sources: list[Any] = []
            starts: dict[int, int] = {}
            rows, length, fixed = [], 0, iter(range(len(column)))
            for node in column:
                array, row = places.get(node) or (constants[constant], next(fixed))
                if id(array) not in starts:
                    sources.append(array[None] if row is None else array)
                    starts[id(array)], length = length, length + len(sources[-1])
                rows.append(starts[id(array)] + (row or 0))
            joined = jnp.concatenate(sources) if len(sources) > 1 else sources[0]
            return joined if rows == list(range(length)) else joined[np.array(rows)]

        for batch, operands in zip(self._batches, self._operands, strict=True):
            apply = partial(_apply, batch[0])
            result = (jax.vmap(apply) if len(batch) > 1 else apply)(*(gathered(*each) for each in operands))
            places.update({node: (result, row if len(batch) > 1 else None) for row, node in enumerate(batch)})
        return [gathered(*each) for each in self._results]


def _executable(lowered: Any, cache: DiskCache | None) -> Any:
    """Compile, unless the same text has been compiled before, in this process or in one that used `cache`."""
    chosen = jax.default_device.value
    device = jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
    machine = executables.machine_signature(device.platform)
    setting = jax.__version__, machine, device.id, os.environ.get("XLA_FLAGS")
    text = lowered.as_text()
    if re.search(r"custom_call @\w*callback", text):  # the text does not say which function is called
        return lowered.compile()
    key = hashlib.sha256(f"{lowered.in_tree}{lowered.out_tree}{text}{setting}".encode()).hexdigest()
    compiled = _compiled.get(key)
    is_saved = cache is None or cache.holds(key)
    if compiled is None:
        if cache and (entry := cache.read(key)):
            data, options = pickle.loads(entry)
            with contextlib.suppress(LoadError):
                compiled = executables.load(data, options | {"trees": (lowered.in_tree, lowered.out_tree)})
        if compiled is None:
            compiled, is_saved = lowered.compile(), False
        _compiled.put(key, compiled)
    if cache and not is_saved:
        with contextlib.suppress(SendError):  # Not every executable can be serialised.
            data, options = executables.take_apart(compiled)
            cache.write(key, pickle.dumps((data, options | {"trees": None})))
    return compiled


class XlaFunction:
    """Computes `outputs` from `inputs` by way of `nodes`. It is lowered at once, and compiled when loaded."""

    def __init__(self, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        emitter = _Emitter(inputs, [node for node in nodes if node.inputs], outputs)
        self._constants = emitter.constants
        self._is_wide = any(node.dtype in _WIDE for node in (*inputs, *nodes))
        self._types = [[(x.shape, x.dtype) for x in arrays] for arrays in (inputs, self._constants)]
        self._exported: bytes | None = None
        self._jitted, self._lowered = self._lower(emitter.emit)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Turns off JAX's checks, which are meant for the user's code: a NaN here may be masked later."""
        precision = jax.enable_x64(True) if self._is_wide else contextlib.nullcontext()
        with precision, jax.debug_nans(False), jax.debug_infs(False), jax.numpy_rank_promotion("allow"):
            yield

    def _arguments(self) -> list[list[Any]]:
        return [[jax.ShapeDtypeStruct(*each) for each in types] for types in self._types]

    def _lower(self, function: Callable[..., Any]) -> tuple[Any, Any]:
        # Unused arguments are kept, so that the text alone says how the executable is called.
        jitted = jax.jit(function, keep_unused=True)
        with self._settings():
            return jitted, jitted.lower(*self._arguments())

    def export(self, platforms: Sequence[str] = ("cpu",)) -> None:
        """Get ready to be pickled. A worker then needs none of the functions that the graph was made from."""
        if self._exported is None:
            with self._settings():
                exported = jax.export.export(self._jitted, platforms=platforms)(*self._arguments())
            self._exported = bytes(exported.serialize())

    def __getstate__(self) -> dict[str, Any]:
        self.export()
        return vars(self) | {"_jitted": None, "_lowered": None}

    def load(self, cache: DiskCache | None) -> Callable[..., list[Any]]:
        lowered = self._lowered
        if self._exported is not None and lowered is None:
            _, lowered = self._lower(jax.export.deserialize(bytearray(self._exported)).call)
        compiled = _executable(lowered, cache)
        with self._settings():
            constants = jax.device_put(self._constants)

        def run(*inputs: Any) -> list[Any]:
            with self._settings():
                arrays = [np.asarray(x, dtype) for x, (_, dtype) in zip(inputs, self._types[0], strict=True)]
                return [np.asarray(output) for output in compiled(arrays, constants)]

        return run
