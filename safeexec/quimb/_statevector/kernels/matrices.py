"""The kernels that turn gates' matrices into operations' tables, and overlaps into derivatives."""

from collections.abc import Callable, Iterator

from safeexec.quimb._llvm.language import Expression, Kernel, Pointer
from safeexec.quimb._statevector.kernels.instructions import GATE, OPERATION, TERM, Record
from safeexec.quimb._statevector.kernels.writer import (
    DOUBLE,
    Complex,
    Registers,
    Writer,
    multiply_add,
    parity,
    sum_of_lanes,
)


def _load_number(place: Pointer) -> Complex:
    return Complex(place.load(DOUBLE), (place + 8).load(DOUBLE))


def _store_number(place: Pointer, value: Complex) -> None:
    place.store(value.real)
    (place + 8).store(value.imag)


def _operations(writer: Writer) -> Iterator[Record]:
    for number in writer.kernel.loop(writer.arguments["stop"], start=writer.arguments["first"]):
        yield writer.record(OPERATION, "operations", number)


class _Tables:
    """Writes the arithmetic on tables of one operation's shape, which multiply as the matrices do."""

    def __init__(self, writer: Writer, operation: Record) -> None:
        self._writer, self._operation, self._kernel = writer, operation, writer.kernel
        self._row_bytes = writer.word(writer.packet_bytes) << operation["flip_bits"]
        self.size = self._row_bytes << operation["mask_count"]
        self.own = writer.arguments.pointer("tables") + operation["table"]
        self.spares = [writer.arguments.pointer("scratch") + self.size * at for at in range(2)]

    def terms(self, gate: Record) -> Iterator[Record]:
        for number in self._kernel.loop(gate["stop_term"], start=gate["first_term"]):
            yield self._writer.record(TERM, "terms", number)

    def entries(self, gate: Record, term: Record, table: str) -> Iterator[tuple[Pointer, Expression]]:
        """The entries of the gate's matrix that the term has, each with its sign over the matrix's side."""
        side, start = gate["side"], self._writer.arguments.pointer(table) + gate["entries"] * 16
        size = self._kernel.constant(DOUBLE, 1.0) / side.cast("sitofp", DOUBLE)
        for row in self._kernel.loop(side):
            sign = (row.like(1) - parity(row & term["own_mask"]) * 2).cast("sitofp", DOUBLE)
            yield start + (row * side + (row ^ term["own_flip"])) * 16, sign * size

    def signs(self, term: Record) -> Iterator[tuple[Expression, Complex]]:
        """The term's offset in each row of a table, and its signs there."""
        writer, row_bytes = self._writer, self._row_bytes
        signs = writer.arguments.pointer("signs") + term["lanes"] * writer.vector_bytes
        column, sectors, half_turns = (
            term["column"] * writer.packet_bytes,
            term["sectors"],
            term["turns"] >> 1,
        )
        for sector in self._kernel.loop(writer.word(1) << self._operation["mask_count"]):
            is_negative = parity(sector & sectors) ^ half_turns
            sign = writer.vector(signs + is_negative * (writer.lanes * writer.vector_bytes))
            yield sector * row_bytes + column, Complex(sign)

    def write_gate(self, target: Pointer, gate: Record) -> None:
        writer, kernel = self._writer, self._kernel
        writer.clear(target, self.size)
        for term in self.terms(gate):
            total = Registers(kernel, [Complex(*[kernel.constant(DOUBLE, 0.0)] * 2)])
            for place, sign in self.entries(gate, term, "entries"):
                total.set([multiply_add(Complex(sign), _load_number(place), total.get()[0])])
            weight = total.get()[0].turned((term["turns"] & 1).compare("!=", 0)).each(writer.spread)
            for offset, signs in self.signs(term):
                writer.store(target + offset, multiply_add(signs, weight, writer.load(target + offset)))

    def contract(self, target: Pointer, factors: Callable[..., tuple[Complex, Complex]]) -> None:
        """Set `target` at `(0, g)` to the sum over `h` of the product of `factors(at, g, h)`.

        There `at(table, a, b)` is the entry that leads from flip `b` of a packet to its flip `a`.
        """
        writer, operation = self._writer, self._operation
        for bits in range(3):
            with self._kernel.when(operation["flip_bits"].compare("==", bits)):
                flips = range(1 << bits)
                row_flips = [operation.at("row_flips")[g] for g in flips]
                for row in self._kernel.loop(self.size, step=writer.packet_bytes << bits):
                    rows = [row ^ flip for flip in row_flips]

                    def at(table: Pointer, a: int, b: int, rows: list[Expression] = rows) -> Complex:
                        return writer.load(table + rows[a] + (a ^ b) * writer.packet_bytes)

                    for g in flips:
                        total = Complex()
                        for h in flips:
                            total = multiply_add(*factors(at, g, h), total)
                        writer.store(target + row + g * writer.packet_bytes, total)


def fuse(kernel: Kernel, real: str, lanes: int) -> None:
    """Make each operation's table, the product of its gates."""
    writer = Writer(kernel, real, lanes)
    for operation in _operations(writer):
        tables = _Tables(writer, operation)
        (gate, product), own = tables.spares, tables.own
        tables.write_gate(own, writer.record(GATE, "gates", operation["first_gate"]))
        for number in kernel.loop(operation["stop_gate"], start=operation["first_gate"] + 1):
            tables.write_gate(gate, writer.record(GATE, "gates", number))
            tables.contract(product, lambda at, g, h: (at(gate, 0, h), at(own, h, g)))  # noqa: B023
            writer.copy(own, product, tables.size)


def add_slopes(kernel: Kernel, real: str, lanes: int) -> None:
    """Turn the sums that `adjoint` left for each operation into derivatives by the entries of its gates."""
    writer = Writer(kernel, real, lanes)
    sums, size = writer.arguments.pointer("sums"), writer.arguments["sums_bytes"]
    for chunk in kernel.loop(writer.arguments["chunks"], start=1):
        writer.add(sums, sums + chunk * size, size)
    for operation in _operations(writer):
        with kernel.when(operation["is_movable"].compare("!=", 0)):
            _add_slopes_of(writer, operation, sums + operation["sums"])


def _add_slopes_of(writer: Writer, operation: Record, overlaps: Pointer) -> None:
    """From the last gate to the first. With `U` the gate and `S` the overlaps after it, `S U*` is the
    derivative by its entries, and `U^T S U*` are the overlaps before it.
    """
    kernel, tables = writer.kernel, _Tables(writer, operation)
    (matrix, slopes), first, stop = tables.spares, operation["first_gate"], operation["stop_gate"]
    repeats = operation["repeats"].cast("sitofp", DOUBLE)
    for left in kernel.loop(stop - first):
        number = stop - 1 - left
        gate = writer.record(GATE, "gates", number)
        for is_alone in kernel.branches((stop - first).compare("==", 1)):
            writer.copy(matrix, tables.own, tables.size) if is_alone else tables.write_gate(matrix, gate)
        tables.contract(slopes, lambda at, g, h: (at(overlaps, 0, h), at(matrix, h, g).conj()))
        with kernel.when(number.compare(">", first)):
            tables.contract(overlaps, lambda at, g, h: (at(matrix, h, 0), at(slopes, h, g)))
        with kernel.when(gate["is_movable"].compare("!=", 0)):
            for term in tables.terms(gate):
                total = Registers(kernel, [writer.zero])
                for offset, signs in tables.signs(term):
                    total.set([multiply_add(signs, writer.load(slopes + offset), total.get()[0])])
                slope = total.get()[0].each(lambda part: sum_of_lanes(part) / repeats)
                slope = slope.turned((term["turns"] & 1).compare("!=", 0))
                for place, sign in tables.entries(gate, term, "slopes"):
                    _store_number(place, multiply_add(Complex(sign), slope, _load_number(place)))
