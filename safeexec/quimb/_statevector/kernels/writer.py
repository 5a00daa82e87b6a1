"""What all kernels are written with: complex arithmetic on packets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._llvm.language import WORD, Expression, Kernel, Pointer, Register, scalar_type
from safeexec.quimb._statevector.kernels.instructions import Arguments, Record

DOUBLE = scalar_type(np.dtype(float))


class Complex(NamedTuple):
    """A part that is None is known to be zero, and costs nothing."""

    real: Any = None
    imag: Any = None

    def each(self, change: Callable[[Expression], Expression]) -> "Complex":
        return Complex(*(None if part is None else change(part) for part in self))

    def conj(self) -> "Complex":
        return Complex(self.real, None if self.imag is None else -self.imag)

    def plus(self, other: "Complex") -> "Complex":
        """The sum, in the parts that this number has."""
        return Complex(*(None if a is None else a + b for a, b in zip(self, other, strict=True)))

    def turned(self, is_turned: Expression) -> "Complex":
        """Times i, if `is_turned`."""
        return Complex(is_turned.choose(-self.imag, self.real), is_turned.choose(self.real, self.imag))


def multiply_add(a: Complex, b: Complex, total: Complex = Complex()) -> Complex:  # noqa: B008
    def add(x: Any, y: Any, old: Any) -> Any:
        return old if x is None or y is None else x * y if old is None else x.intrinsic("fmuladd", y, old)

    real = add(a.conj().imag, b.imag, add(a.real, b.real, total.real))
    return Complex(real, add(a.imag, b.real, add(a.real, b.imag, total.imag)))


def sum_of_lanes(vector: Expression) -> Expression:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector if vector.element == DOUBLE else vector.cast("fpext", DOUBLE)


def parity(word: Expression) -> Expression:
    return word.intrinsic("ctpop") & 1


class Registers:
    """Complex values that change in a loop or a branch."""

    def __init__(self, kernel: Kernel, initial: Sequence[Complex]) -> None:
        self._parts = [[part and Register(kernel, part) for part in value] for value in initial]

    def get(self) -> list[Complex]:
        return [Complex(*(part and part.get() for part in parts)) for parts in self._parts]

    def add(self, values: Iterable[Complex]) -> None:
        self.set([old.plus(value) for old, value in zip(self.get(), values, strict=True)])

    def set(self, values: Sequence[Complex]) -> None:
        for parts, value in zip(self._parts, values, strict=True):
            for variable, part in zip(parts, value, strict=True):
                if variable:
                    variable.set(part)


class Writer:
    """Writes what the kernels have in common, for packets of `lanes` numbers of the dtype `real`."""

    def __init__(self, kernel: Kernel, real: str, lanes: int) -> None:
        self.kernel, self.lanes, self.element = kernel, lanes, scalar_type(np.dtype(real))
        self.number_bytes = np.dtype(real).itemsize
        self.vector_bytes = self.number_bytes * lanes
        self.packet_bytes = 2 * self.vector_bytes
        self.arguments = Record(np.dtype(Arguments), kernel.arguments)
        self.zero = Complex(*[kernel.constant(self.element, *[0.0] * lanes)] * 2)

    def word(self, value: int) -> Expression:
        return self.kernel.constant(WORD, value)

    def record(self, layout: np.dtype[Any], table: str, index: Expression) -> Record:
        return Record(layout, self.arguments.pointer(table), index)

    def vector(self, place: Pointer) -> Expression:
        return place.load(self.element, self.lanes)

    def load(self, place: Pointer) -> Complex:
        return Complex(self.vector(place), self.vector(place + self.vector_bytes))

    def store(self, place: Pointer, value: Complex) -> None:
        for offset, part in zip((0, self.vector_bytes), value, strict=True):
            if part is not None:
                (place + offset).store(part)

    def narrowed(self, double: Expression) -> Expression:
        return double if self.element == DOUBLE else double.cast("fptrunc", self.element)

    def spread(self, double: Expression) -> Expression:
        return self.narrowed(double).repeated(self.lanes)

    def packets(self, stop: Expression, start: Expression | int = 0) -> Iterator[Expression]:
        return self.kernel.loop(stop, start=start, step=self.packet_bytes)

    def clear(self, place: Pointer, stop: Expression, start: Expression | int = 0) -> None:
        for offset in self.packets(stop, start):
            self.store(place + offset, self.zero)

    def copy(self, target: Pointer, source: Pointer, size: Expression) -> None:
        for offset in self.packets(size):
            self.store(target + offset, self.load(source + offset))

    def add(self, target: Pointer, source: Pointer, size: Expression) -> None:
        for offset in self.packets(size):
            self.store(target + offset, self.load(target + offset).plus(self.load(source + offset)))

    def flipped(self, packets: Sequence[Complex], lane_flip: Expression | int) -> list[Complex]:
        """The packets with lane `i ^ lane_flip` in lane `i`."""

        def by(known: int, values: Sequence[Complex]) -> list[Complex]:
            order = [lane ^ known for lane in range(self.lanes)]
            return [value.each(lambda part: part.shuffle(order)) for value in values]

        if isinstance(lane_flip, int):
            return by(lane_flip, packets) if lane_flip else list(packets)
        registers = Registers(self.kernel, packets)
        for bit in range(self.lanes.bit_length() - 1):
            with self.kernel.when((lane_flip & 1 << bit).compare("!=", 0)):
                registers.set(by(1 << bit, registers.get()))
        return registers.get()
