"""Evaluates programs on a flat parameter vector, on the driver or on a worker.

The vector is real, and holds a complex number as two entries. So do gradients and Hessian products.
"""

import enum
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import NDArray

from safeexec._serialize.resident import Resident
from safeexec.quimb._engine.executables import Lowering
from safeexec.quimb._engine.store import Store

Vector = NDArray[np.float64]
#: `(variables, tangents, constants) -> (loss, one array for each variable, or none)`
Executable = Callable[[list[Any], list[Any], list[Any]], tuple[Any, list[Any]]]


class Wanted(enum.Enum):
    VALUE = "loss"
    GRADIENT = "gradient"
    HESSP = "Hessian product"


def differentiate(loss: Callable[[list[Any], list[Any]], Any], wanted: Wanted) -> Executable:
    """Turn `loss(variables, constants)` into the function that gives what is `wanted`."""

    def program(variables: list[Any], tangents: list[Any], constants: list[Any]) -> tuple[Any, list[Any]]:
        if wanted is Wanted.VALUE:
            return loss(variables, constants), []
        gradient = jax.value_and_grad(lambda point: loss(point, constants))
        if wanted is Wanted.GRADIENT:
            return gradient(variables)
        (value, _), (_, product) = jax.jvp(gradient, (variables,), (tangents,))
        return value, product

    return program


@dataclass(frozen=True)
class Window:
    """Where one array argument lies in the vector."""

    where: slice | NDArray[np.intp]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, vector: Vector) -> NDArray[Any]:
        entries = vector[self.where]
        numbers = entries.view(np.complex128) if self.dtype.kind == "c" else entries
        return numbers.astype(self.dtype).reshape(self.shape)

    def add(self, total: Vector, cotangent: Any) -> None:
        entries = np.asarray(cotangent).ravel()
        if self.dtype.kind == "c":
            # JAX's cotangent is the conjugate of the derivative by real and imaginary parts.
            entries = entries.conj().view(entries.real.dtype)
        if isinstance(self.where, slice):
            total[self.where] += entries
        else:
            np.add.at(total, self.where, entries.astype(np.float64))


def windows_of(arrays: Sequence[Any]) -> list[Window]:
    """The windows of `arrays` laid end to end, each with the type that JAX would give it now."""
    windows, start = [], 0
    for array in arrays:
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
        stop = start + math.prod(array.shape) * (2 if dtype.kind == "c" else 1)
        windows.append(Window(slice(start, stop), tuple(array.shape), dtype))
        start = stop
    return windows


@dataclass
class Wiring:
    """A program's arguments: all that may change without a new compile."""

    windows: list[Window]
    constants: list[Any] = field(default_factory=list)

    @cached_property
    def device_constants(self) -> list[Any]:
        return list(jax.device_put(self.constants))


class Code(Protocol):
    def executable(self, store: Store | None) -> Executable:
        """Compile, or find what was compiled before."""


@dataclass
class ExportedCode:
    """A program in JAX's portable form. A worker needs neither the loss function nor quimb to run it."""

    serialised: bytes

    def executable(self, store: Store | None) -> Executable:
        exported = jax.export.deserialize(bytearray(self.serialised))
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in exported.in_avals]
        arguments, _ = jax.tree.unflatten(exported.in_tree, types)
        executable: Executable = Lowering(exported.call, arguments).executable(store)
        return executable


@dataclass
class PythonCode:
    """A function that is jitted as it stands, or not at all."""

    loss: Callable[[list[Any], list[Any]], Any]
    wanted: Wanted
    jit: bool

    def executable(self, store: Store | None) -> Executable:
        program = differentiate(self.loss, self.wanted)
        return jax.jit(program) if self.jit else program


class Result(NamedTuple):
    loss: float
    derivative: Vector
    #: The time spent computing, or None if the programs had not run there before.
    seconds: float | None


@dataclass
class Share:
    """The programs that one process runs. `number` tells equal shares apart, so each gets its own worker."""

    number: int
    codes: Sequence[Code]
    store: Store | None
    executables: list[Executable] = field(default_factory=list)

    def evaluate(self, wirings: Sequence[Wiring], vector: Vector, tangent: Vector | None) -> Result:
        warm = bool(self.executables)
        if not warm:
            self.executables = [code.executable(self.store) for code in self.codes]
        started = time.perf_counter(), time.process_time()
        loss, derivative = 0.0, np.zeros_like(vector)
        for executable, wiring in zip(self.executables, wirings, strict=True):
            variables = [window.read(vector) for window in wiring.windows]
            tangents = [] if tangent is None else [window.read(tangent) for window in wiring.windows]
            term, cotangents = executable(variables, tangents, wiring.device_constants)
            loss += np.asarray(term).item()
            for window, cotangent in zip(wiring.windows, cotangents, strict=False):
                window.add(derivative, cotangent)
        seconds = time.perf_counter() - started[0]
        if jax.default_backend() == "cpu":  # waiting for a core that another worker holds is not computing
            seconds = min(seconds, time.process_time() - started[1])
        return Result(loss, derivative, seconds if warm else None)


def evaluate_resident(
    share: Resident[Share], wirings: Resident[list[Wiring]], vector: Vector, tangent: Vector | None
) -> Result:
    """The task that a worker gets at each step."""
    return share.value.evaluate(wirings.value, vector, tangent)
