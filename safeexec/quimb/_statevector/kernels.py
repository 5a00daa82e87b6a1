"""The machine code that works on a state vector, and the records that tell it what to do.

A state is a row of *packets*: the real parts of one vector register of amplitudes, then their imaginary
parts. The lowest bits of an amplitude's index are thus its *lane*.

Every gate is an *operation* of one form. It has 1, 2 or 4 *flips* `f[g]`, which are closed under xor, and

    new[p] = sum over g of table[sector(p)][g] * old[p ^ f[g]]

where each bit of `sector(p)` is the parity of `p` under one of the operation's masks. A table has a packet
for each sector of a packet's first amplitude and each flip, so its lanes line up with the state's.

A *pass* copies one *block* of the state at a time into the cache, and applies many operations to it there.
A *bundle* of a few operations goes through the block in *pieces*, which fit in the nearest cache.
The blocks are dealt to threads in fixed *chunks*, each with sums of its own, so no result depends on threads.
"""

import ctypes
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb._llvm.language import WORD, Expression, Kernel, Pointer, Register, scalar_type

MOST_MASKS = 8
MOST_BLOCK_BITS = 16
MOST_BUNDLED = 16
#: Strings are applied to `2**TILE_BITS` packets at a time, whose sums stay in registers.
TILE_BITS = 2
#: How many runs ahead of its copying a pass asks for memory.
LOOKAHEAD = 8
_CACHE_LINE = 64
# For each piece that an operation visits.
_READ_AHEAD_BYTES = 1024
_DOUBLE = scalar_type(np.dtype(float))


class Kind(enum.IntEnum):
    """What is known of a table. A real or an imaginary one takes half the arithmetic."""

    GENERAL = 0
    REAL = 1
    #: Real on the diagonal and imaginary off it, as in a rotation about X.
    IMAGINARY = 2


def _record(*names: str, **arrays: int) -> np.dtype[Any]:
    return np.dtype(
        [*((name, np.int64) for name in names), *((n, np.int64, (k,)) for n, k in arrays.items())]
    )


#: Offsets are in bytes. `steps[t]` is what a loop's counter does when it carries into bit `t`: the low half
#: is xored into the packet's offset, and the high half into the row's offset in the table.
OPERATION = _record(
    *("flip_bits", "kind", "mask_count", "table", "sums", "count", "repeats", "first_gate", "stop_gate"),
    *("is_movable", "in_packet", "bundle_first", "bundle_stop", "pieces"),
    packet_flips=4,
    lane_flips=4,
    row_flips=4,
    masks=MOST_MASKS,
    steps=MOST_BLOCK_BITS + 1,
)
#: A gate of an operation, whose matrix of `side` rows starts at `entries`.
GATE = _record("first_term", "stop_term", "entries", "side", "is_movable")
#: A Pauli string of a gate. It is `Z**own_mask X**own_flip` in the gate's matrix. In the state it is `turns`
#: quarter turns times flip number `column`, with signs from the bits `sectors` of the sector, and `lanes`.
TERM = _record("own_flip", "own_mask", "turns", "column", "sectors", "lanes")
#: Strings of a Hamiltonian with one flip. Their table has one real vector for each sector.
STRINGS = _record(
    "packet_flip", "mask_count", "table", rows=1 << TILE_BITS, masks=MOST_MASKS, steps=MOST_BLOCK_BITS + 1
)
#: Consecutive `STRINGS` that flip the same lanes, and are all real or all imaginary.
FAMILY = _record("first", "stop", "lane_flip", "is_imaginary")


class Arguments(ctypes.Structure):
    """What every kernel is called with. It describes one pass."""

    _fields_ = [
        *(
            (name, ctypes.c_int64)
            for name in (
                # Addresses. `signs` has a vector of signs for each mask of the lanes, then their negatives.
                *("state", "costate", "scratch", "tables", "sums", "entries", "slopes", "signs", "vector"),
                *("operations", "gates", "terms", "strings", "families"),
                # The operations or families to apply, and the strings that those families hold.
                *("first", "stop", "string_count"),
                # A block is `run_count` runs of `run_bytes`, at the offsets `runs` plus the block's own. That
                # is the block's number with its bits spread to the places of the bits of `outer`.
                *("runs", "run_count", "run_bytes", "block_bytes", "outer"),
                *("chunks", "blocks_per_chunk", "sums_bytes", "scratch_bytes"),
                # The state or costate that is written is taken to be zero from this offset on.
                "filled",
                # Counters that threads share.
                *("next_chunk", "next_thread"),
            )
        ),
        *((name, ctypes.c_double) for name in ("weight_real", "weight_imag", "value_real", "value_imag")),
    ]


_ARGUMENTS = np.dtype(Arguments)


class _Record:
    """Reads the fields of record number `index` of a table."""

    def __init__(self, layout: np.dtype[Any], table: Pointer, index: Expression | int = 0) -> None:
        self._fields: Any = layout.fields
        self._start = table + index * layout.itemsize

    def at(self, name: str) -> Pointer:
        return self._start + int(self._fields[name][1])

    def __getitem__(self, name: str) -> Expression:
        return self.at(name)[0]

    def pointer(self, name: str) -> Pointer:
        return self.at(name).pointer(0)


class _Complex(NamedTuple):
    """A part that is None is known to be zero, and costs nothing."""

    real: Any = None
    imag: Any = None

    def each(self, change: Callable[[Expression], Expression]) -> "_Complex":
        return _Complex(*(None if part is None else change(part) for part in self))

    def conj(self) -> "_Complex":
        return _Complex(self.real, None if self.imag is None else -self.imag)

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def turned(self, is_turned: Expression) -> "_Complex":
        """Times i, if `is_turned`."""
        return _Complex(is_turned.choose(-self.imag, self.real), is_turned.choose(self.real, self.imag))


def _multiply_add(a: _Complex, b: _Complex, total: _Complex = _Complex()) -> _Complex:  # noqa: B008
    def add(x: Any, y: Any, old: Any) -> Any:
        return old if x is None or y is None else x * y if old is None else x.intrinsic("fmuladd", y, old)

    real = add(a.conj().imag, b.imag, add(a.real, b.real, total.real))
    return _Complex(real, add(a.imag, b.real, add(a.real, b.imag, total.imag)))


def _sum_of_lanes(vector: Expression) -> Expression:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector if vector.element == _DOUBLE else vector.cast("fpext", _DOUBLE)


def _parity(word: Expression) -> Expression:
    return word.intrinsic("ctpop") & 1


def _load_number(place: Pointer) -> _Complex:
    return _Complex(place.load(_DOUBLE), (place + 8).load(_DOUBLE))


def _store_number(place: Pointer, value: _Complex) -> None:
    place.store(value.real)
    (place + 8).store(value.imag)


class _Registers:
    """Complex values that change in a loop or a branch."""

    def __init__(self, kernel: Kernel, initial: Sequence[_Complex]) -> None:
        self._parts = [[Register(kernel, part) for part in value] for value in initial]

    def get(self) -> list[_Complex]:
        return [_Complex(real.get(), imag.get()) for real, imag in self._parts]

    def set(self, values: Sequence[_Complex]) -> None:
        for parts, value in zip(self._parts, values, strict=True):
            for variable, part in zip(parts, value, strict=True):
                variable.set(part)


class _Block(NamedTuple):
    """A block in the cache: the index of its first amplitude, its copies, and its chunk's sums."""

    first: Expression
    states: list[Pointer]
    spare: Pointer
    sums: Pointer
    #: Asks memory for so many more bytes of the next block, which then arrive while this one is worked on.
    read_ahead: Callable[[int], None]


class _Visit(NamedTuple):
    """An operation on one piece of a block. `position` keeps where its loop goes on in the next."""

    operation: _Record
    piece: Expression
    position: Pointer


class _Writer:
    """Writes what the kernels have in common, for packets of `lanes` numbers of the dtype `real`."""

    def __init__(self, kernel: Kernel, real: str, lanes: int) -> None:
        self.kernel, self.lanes, self.element = kernel, lanes, scalar_type(np.dtype(real))
        self.number_bytes = np.dtype(real).itemsize
        self.vector_bytes = self.number_bytes * lanes
        self.packet_bytes = 2 * self.vector_bytes
        self.arguments = _Record(_ARGUMENTS, kernel.arguments)
        self.zero = _Complex(*[kernel.constant(self.element, *[0.0] * lanes)] * 2)

    def word(self, value: int) -> Expression:
        return self.kernel.constant(WORD, value)

    def record(self, layout: np.dtype[Any], table: str, index: Expression) -> _Record:
        return _Record(layout, self.arguments.pointer(table), index)

    def vector(self, place: Pointer) -> Expression:
        return place.load(self.element, self.lanes)

    def load(self, place: Pointer) -> _Complex:
        return _Complex(self.vector(place), self.vector(place + self.vector_bytes))

    def store(self, place: Pointer, value: _Complex) -> None:
        for offset, part in zip((0, self.vector_bytes), value, strict=True):
            if part is not None:
                (place + offset).store(part)

    def narrowed(self, double: Expression) -> Expression:
        return double if self.element == _DOUBLE else double.cast("fptrunc", self.element)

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

    def flipped(self, packets: Sequence[_Complex], lane_flip: Expression | int) -> list[_Complex]:
        """The packets with lane `i ^ lane_flip` in lane `i`."""

        def by(known: int, values: Sequence[_Complex]) -> list[_Complex]:
            order = [lane ^ known for lane in range(self.lanes)]
            return [value.each(lambda part: part.shuffle(order)) for value in values]

        if isinstance(lane_flip, int):
            return by(lane_flip, packets) if lane_flip else list(packets)
        registers = _Registers(self.kernel, packets)
        for bit in range(self.lanes.bit_length() - 1):
            with self.kernel.when((lane_flip & 1 << bit).compare("!=", 0)):
                registers.set(by(1 << bit, registers.get()))
        return registers.get()

    def sector(self, record: _Record, index: Expression) -> Expression:
        sector = Register(self.kernel, self.word(0))
        with self.kernel.when(index.compare("!=", 0)):
            for bit in self.kernel.loop(record["mask_count"]):
                sector.set(sector.get() | _parity(index & record.at("masks")[bit]) << bit)
        return sector.get()

    def blocks(self, read: Sequence[str], written: Sequence[str]) -> Iterator[_Block]:
        """Loops over this thread's blocks of the states that are `read`, and copies back the `written`."""
        kernel, arguments = self.kernel, self.arguments
        size, is_copied = arguments["block_bytes"], arguments["run_count"].compare("!=", 0)
        scratch = (
            arguments.pointer("scratch")
            + arguments.at("next_thread").take_ticket() * arguments["scratch_bytes"]
        )
        # Two copies that were a power of two apart would compete for the same sets of the cache.
        *copies, spare = (scratch + (size + 17 * 2 * _CACHE_LINE) * at for at in range(3))
        for chunk in kernel.tickets(arguments.at("next_chunk"), arguments["chunks"]):
            sums = arguments.pointer("sums") + chunk * arguments["sums_bytes"]
            self.clear(sums, arguments["sums_bytes"])
            for number in kernel.loop(arguments["blocks_per_chunk"]):
                start = self._deposited(chunk * arguments["blocks_per_chunk"] + number, arguments["outer"])
                places = [kernel.allocate(WORD) for _ in read]
                for name, copy, place in zip(read, copies, places, strict=False):
                    filled = arguments["filled"] if name in written else self.word(2**62)
                    for copied in kernel.branches(is_copied):
                        if copied:
                            self._gather(copy, arguments.pointer(name), start, filled)
                        else:
                            self.clear(arguments.pointer(name), size, filled)
                        place.store(
                            Expression(kernel.builder, (copy if copied else arguments.pointer(name)).raw)
                        )
                first = start >> (2 * self.number_bytes).bit_length() - 1
                following = self._deposited(
                    chunk * arguments["blocks_per_chunk"] + number + 1, arguments["outer"]
                )
                asked = Register(kernel, is_copied.choose(self.word(0), size))
                read_ahead = functools.partial(self._read_ahead, read, following, asked)
                yield _Block(first, [place.pointer(0) for place in places], spare, sums, read_ahead)
                for name in written:
                    self._scatter(arguments.pointer(name), copies[read.index(name)], start)

    def _read_ahead(self, names: Sequence[str], start: Expression, asked: Register, size: int) -> None:
        arguments, first = self.arguments, asked.get()
        stop = (first + size).at_most(arguments["block_bytes"])
        asked.set(stop)
        for inner in self.kernel.loop(stop, start=first, step=4 * _CACHE_LINE):
            run = arguments.pointer("runs")[inner >> arguments["run_bytes"].trailing_zeros()]
            outer = (run ^ start) + (inner & arguments["run_bytes"] - 1)
            for name, line in itertools.product(names, range(4)):
                (arguments.pointer(name) + outer + line * _CACHE_LINE).prefetch()

    def _deposited(self, number: Expression, places: Expression) -> Expression:
        """The bits of `number` moved up to the bits that are set in `places`."""
        remaining, result = Register(self.kernel, places), Register(self.kernel, self.word(0))
        for bit in self.kernel.loop(places.intrinsic("ctpop")):
            left = remaining.get()
            remaining.set(left & left - 1)
            result.set(result.get() | (number >> bit & 1) << left.trailing_zeros())
        return result.get()

    def _runs(self, state: Pointer, start: Expression) -> Iterator[tuple[Expression, Expression]]:
        """Each run's offset in the block's copy and in the state."""
        runs, size = self.arguments.pointer("runs"), self.arguments["run_bytes"]
        for run in self.kernel.loop(self.arguments["run_count"]):
            ahead = state + (runs[run + LOOKAHEAD] ^ start)
            for line in self.kernel.loop(size.at_most(self.word(8 * _CACHE_LINE)), step=_CACHE_LINE):
                (ahead + line).prefetch()
            yield run * size, runs[run] ^ start

    def _gather(self, copy: Pointer, state: Pointer, start: Expression, filled: Expression) -> None:
        size = self.arguments["run_bytes"]
        for inner, outer in self._runs(state, start):
            known = (filled - outer.at_most(filled)).at_most(size)
            self.copy(copy + inner, state + outer, known)
            self.clear(copy + inner, size, known)

    def _scatter(self, state: Pointer, copy: Pointer, start: Expression) -> None:
        size = self.arguments["run_bytes"]
        for inner, outer in self._runs(state, start):
            self.copy(state + outer, copy + inner, size)

    def operations(self) -> Iterator[_Record]:
        for number in self.kernel.loop(self.arguments["stop"], start=self.arguments["first"]):
            yield self.record(OPERATION, "operations", number)

    def visits(self, block: _Block, *, backwards: bool = False) -> Iterator[_Visit]:
        """Loops over the bundles, the pieces of the block, and the operations of the bundle."""
        kernel, first, stop = self.kernel, self.arguments["first"], self.arguments["stop"]
        positions = kernel.allocate(WORD, MOST_BUNDLED)

        def numbers(low: Expression, high: Expression) -> Iterator[Expression]:
            for number in kernel.loop(high, start=low):
                yield low + high - 1 - number if backwards else number

        for leader in numbers(first, stop):
            bundle = self.record(OPERATION, "operations", leader)
            low = bundle["bundle_first"].compare(">", first).choose(bundle["bundle_first"], first)
            high = bundle["bundle_stop"].at_most(stop)
            with kernel.when(leader.compare("==", low)):
                for piece in kernel.loop(bundle["pieces"]):
                    for number in numbers(low, high):
                        operation = self.record(OPERATION, "operations", number)
                        position = positions.after_words(number - low)
                        with kernel.when(piece.compare("==", 0)):
                            row = (
                                self.sector(operation, block.first) * self.packet_bytes
                                << operation["flip_bits"]
                            )
                            position.store(row << 32)
                        block.read_ahead(_READ_AHEAD_BYTES)
                        yield _Visit(operation, piece, position)


class _Applier:
    """Writes one variant of the loop that applies an operation to a block.

    With `in_packet`, the one flip stays within a packet, which is then its own partner.
    """

    def __init__(
        self, writer: _Writer, operation: _Record, flips: int, kind: Kind, *, has_lanes: bool, in_packet: bool
    ) -> None:
        self._writer, self._operation, self._kind = writer, operation, kind
        self._flips, self._rows = range(flips), range(1 if in_packet else flips)

        def by_flip(name: str, is_used: bool = True) -> list[Any]:
            return [operation.at(name)[g] if g and is_used else 0 for g in self._flips]

        self._packet_flips, self._row_flips = by_flip("packet_flips", not in_packet), by_flip("row_flips")
        self._lane_flips = by_flip("lane_flips", has_lanes)
        self._table = writer.arguments.pointer("tables") + operation["table"]

    @classmethod
    def variants(cls, writer: _Writer, operation: _Record) -> Iterator["_Applier"]:
        """Emits its body once for each variant, under the condition that the operation is of it."""
        kernel, flip_bits = writer.kernel, operation["flip_bits"]
        for bits in (0, 2):
            with kernel.when(flip_bits.compare("==", bits)):
                yield cls(writer, operation, 1 << bits, Kind.GENERAL, has_lanes=True, in_packet=False)
        for kind in Kind:
            with kernel.when(flip_bits.compare("==", 1) & operation["kind"].compare("==", int(kind))):
                for has_lanes in kernel.branches(operation.at("lane_flips")[1].compare("!=", 0)):
                    is_inside = operation["in_packet"].compare("!=", 0)
                    for in_packet in kernel.branches(is_inside) if has_lanes else [False]:
                        yield cls(writer, operation, 2, kind, has_lanes=has_lanes, in_packet=in_packet)

    def groups(self, visit: _Visit) -> Iterator[tuple[list[Expression], list[Expression]]]:
        """Loops over the packets that the operation mixes, and gives their offsets and their rows'."""
        writer, operation = self._writer, self._operation
        position, steps = Register(writer.kernel, visit.position[0]), operation.at("steps")
        first = visit.piece * operation["count"] + 1
        for number in writer.kernel.loop(first + operation["count"], start=first):
            both = position.get()
            position.set(both ^ steps[number.trailing_zeros()])
            packet, row = both & 0xFFFFFFFF, both >> 32
            yield [packet ^ flip for flip in self._packet_flips], [row ^ flip for flip in self._row_flips]
        visit.position.store(position.get())

    def load(self, state: Pointer, offsets: Sequence[Expression]) -> list[_Complex]:
        writer = self._writer
        return [
            writer.flipped([writer.load(state + offsets[g])], self._lane_flips[g])[0] for g in self._flips
        ]

    def _entry(self, row: Expression, column: int) -> _Complex:
        real, imag = self._writer.load(self._table + row + column * self._writer.packet_bytes)
        if self._kind is Kind.GENERAL:
            return _Complex(real, imag)
        return _Complex(None, imag) if column and self._kind is Kind.IMAGINARY else _Complex(real, None)

    def apply(
        self, states: Sequence[Pointer], offsets: Sequence[Expression], rows: Sequence[Expression],
        olds: Sequence[Sequence[_Complex]], *, inverse: bool = False,
    ) -> None:  # fmt: skip
        for g in self._rows:
            news = [_Complex()] * len(states)
            for h in self._flips:
                entry = self._entry(rows[h], g ^ h).conj() if inverse else self._entry(rows[g], g ^ h)
                news = [_multiply_add(entry, old[h], new) for old, new in zip(olds, news, strict=True)]
            for state, new in zip(states, self._writer.flipped(news, self._lane_flips[g]), strict=True):
                self._writer.store(state + offsets[g], new)

    def add_overlaps(
        self, sums: Pointer, rows: Sequence[Expression], kets: Sequence[_Complex], bras: Sequence[_Complex]
    ) -> None:
        """Add up `conj(bra[g]) * ket[h]`, laid out as the table is.

        A unitary matrix changes by an anti-Hermitian factor, so only that part of these sums is needed.
        """
        writer, kind = self._writer, self._kind
        for g, h in itertools.product(self._rows, self._flips):
            if g > h or (g == h and kind is not Kind.GENERAL):
                continue
            place = sums + rows[g] + (g ^ h) * writer.packet_bytes
            total = _multiply_add(bras[g].conj(), kets[h])
            if g != h and h in self._rows:
                total = _multiply_add(bras[h].each(lambda part: -part), kets[g].conj(), total)
            real, imag = writer.load(place).plus(total)
            has_real = g != h and kind is not Kind.IMAGINARY
            writer.store(place, _Complex(real if has_real else None, None if kind is Kind.REAL else imag))


def forward(kernel: Kernel, real: str, lanes: int) -> None:
    """Apply the operations to the state."""
    writer = _Writer(kernel, real, lanes)
    for block in writer.blocks(["state"], ["state"]):
        for visit in writer.visits(block):
            for applier in _Applier.variants(writer, visit.operation):
                for offsets, rows in applier.groups(visit):
                    applier.apply(block.states, offsets, rows, [applier.load(block.states[0], offsets)])


def adjoint(kernel: Kernel, real: str, lanes: int) -> None:
    """Take the operations back from the state and the costate, and sum the overlaps of the two at each."""
    writer = _Writer(kernel, real, lanes)
    for block in writer.blocks(["state", "costate"], ["state", "costate"]):
        # Each block is summed alone first, which keeps the rounding of long sums small.
        writer.clear(block.spare, writer.arguments["sums_bytes"])
        for visit in writer.visits(block, backwards=True):
            sums = block.spare + visit.operation["sums"]
            for applier in _Applier.variants(writer, visit.operation):
                for offsets, rows in applier.groups(visit):
                    kets, bras = (applier.load(state, offsets) for state in block.states)
                    applier.add_overlaps(sums, rows, kets, bras)
                    applier.apply(block.states, offsets, rows, [kets, bras], inverse=True)
        writer.add(block.sums, block.spare, writer.arguments["sums_bytes"])


def apply_strings(kernel: Kernel, real: str, lanes: int) -> None:
    """Add `weight` times the strings times the state to the costate, and their value to the chunk's sum."""
    writer = _Writer(kernel, real, lanes)
    arguments, tile = writer.arguments, range(1 << TILE_BITS)
    weight = _Complex(writer.spread(arguments.at("weight_real").load(_DOUBLE)))
    strings, tables = arguments.pointer("strings"), arguments.pointer("tables")
    for block in writer.blocks(["state", "costate"], ["costate"]):
        (state, costate), value = block.states, Register(kernel, writer.zero.real)
        for number in kernel.loop(arguments["string_count"]):
            group = _Record(STRINGS, strings, number)
            row = group["table"] + writer.sector(group, block.first) * writer.vector_bytes
            block.spare.after_words(number).store(row)
        tile_bytes = len(tile) * writer.packet_bytes
        for start in kernel.loop(arguments["block_bytes"], step=tile_bytes):
            carry = (start + tile_bytes).trailing_zeros() - (tile_bytes.bit_length() - 1)
            block.read_ahead(tile_bytes)
            totals = _Registers(kernel, [writer.zero] * len(tile))
            for at in kernel.loop(arguments["stop"], start=arguments["first"]):
                family, sums = (
                    writer.record(FAMILY, "families", at),
                    _Registers(kernel, [writer.zero] * len(tile)),
                )
                for number in kernel.loop(family["stop"], start=family["first"]):
                    group, row = _Record(STRINGS, strings, number), block.spare[number]
                    block.spare.after_words(number).store(row ^ group.at("steps")[carry])
                    source, added = start ^ group["packet_flip"], []
                    for packet, old in zip(tile, sums.get(), strict=True):
                        factor = writer.vector(tables + (row ^ group.at("rows")[packet] if packet else row))
                        amplitudes = writer.load(state + (source ^ packet * writer.packet_bytes))
                        added.append(_multiply_add(_Complex(factor), amplitudes, old))
                    sums.set(added)
                flipped = writer.flipped(sums.get(), family["lane_flip"])
                for is_imaginary in kernel.branches(family["is_imaginary"].compare("!=", 0)):
                    turned = [_Complex(-one.imag, one.real) if is_imaginary else one for one in flipped]
                    totals.set([a.plus(b) for a, b in zip(totals.get(), turned, strict=True)])
            for packet, total in zip(tile, totals.get(), strict=True):
                offset = start + packet * writer.packet_bytes
                value.set(value.get() + _multiply_add(writer.load(state + offset).conj(), total).real)
                writer.store(costate + offset, _multiply_add(weight, total, writer.load(costate + offset)))
        block.sums.store(block.sums.load(_DOUBLE) + _sum_of_lanes(value.get()))


def add_vector(kernel: Kernel, real: str, lanes: int) -> None:
    """Add `weight` times `vector`, of complex128, to the costate, and set `value` to <vector|state>."""
    writer = _Writer(kernel, real, lanes)
    arguments = writer.arguments
    state, costate, vector = map(arguments.pointer, ("state", "costate", "vector"))
    weight, filled = _load_number(arguments.at("weight_real")).each(writer.spread), arguments["filled"]
    value = _Registers(kernel, [_Complex(*[kernel.constant(_DOUBLE, *[0.0] * lanes)] * 2)])
    writer.clear(costate, arguments["block_bytes"], filled)
    for offset in writer.packets(arguments["block_bytes"]):
        mixed = (vector + offset * (8 // writer.number_bytes)).load(_DOUBLE, 2 * lanes)
        given = _Complex(*(mixed.shuffle(range(part, 2 * lanes, 2)) for part in range(2)))
        ket = writer.load(state + offset)
        ket = ket if writer.element == _DOUBLE else ket.each(lambda part: part.cast("fpext", _DOUBLE))
        value.set([_multiply_add(given.conj(), ket, value.get()[0])])
        added = _multiply_add(weight, given.each(writer.narrowed), writer.load(costate + offset))
        writer.store(costate + offset, added)
    _store_number(arguments.at("value_real"), value.get()[0].each(_sum_of_lanes))


class _Tables:
    """Writes the arithmetic on tables of one operation's shape, which multiply as the matrices do."""

    def __init__(self, writer: _Writer, operation: _Record) -> None:
        self._writer, self._operation, self._kernel = writer, operation, writer.kernel
        self._row_bytes = writer.word(writer.packet_bytes) << operation["flip_bits"]
        self.size = self._row_bytes << operation["mask_count"]
        self.own = writer.arguments.pointer("tables") + operation["table"]
        self.spares = [writer.arguments.pointer("scratch") + self.size * at for at in range(2)]

    def terms(self, gate: _Record) -> Iterator[_Record]:
        for number in self._kernel.loop(gate["stop_term"], start=gate["first_term"]):
            yield self._writer.record(TERM, "terms", number)

    def entries(self, gate: _Record, term: _Record, table: str) -> Iterator[tuple[Pointer, Expression]]:
        """The entries of the gate's matrix that the term has, each with its sign over the matrix's side."""
        side, start = gate["side"], self._writer.arguments.pointer(table) + gate["entries"] * 16
        size = self._kernel.constant(_DOUBLE, 1.0) / side.cast("sitofp", _DOUBLE)
        for row in self._kernel.loop(side):
            sign = (row.like(1) - _parity(row & term["own_mask"]) * 2).cast("sitofp", _DOUBLE)
            yield start + (row * side + (row ^ term["own_flip"])) * 16, sign * size

    def signs(self, term: _Record) -> Iterator[tuple[Expression, _Complex]]:
        """The term's offset in each row of a table, and its signs there."""
        writer, row_bytes = self._writer, self._row_bytes
        signs = writer.arguments.pointer("signs") + term["lanes"] * writer.vector_bytes
        column, sectors, half_turns = (
            term["column"] * writer.packet_bytes,
            term["sectors"],
            term["turns"] >> 1,
        )
        for sector in self._kernel.loop(writer.word(1) << self._operation["mask_count"]):
            is_negative = _parity(sector & sectors) ^ half_turns
            sign = writer.vector(signs + is_negative * (writer.lanes * writer.vector_bytes))
            yield sector * row_bytes + column, _Complex(sign)

    def write_gate(self, target: Pointer, gate: _Record) -> None:
        writer, kernel = self._writer, self._kernel
        writer.clear(target, self.size)
        for term in self.terms(gate):
            total = _Registers(kernel, [_Complex(*[kernel.constant(_DOUBLE, 0.0)] * 2)])
            for place, sign in self.entries(gate, term, "entries"):
                total.set([_multiply_add(_Complex(sign), _load_number(place), total.get()[0])])
            weight = total.get()[0].turned((term["turns"] & 1).compare("!=", 0)).each(writer.spread)
            for offset, signs in self.signs(term):
                writer.store(target + offset, _multiply_add(signs, weight, writer.load(target + offset)))

    def contract(self, target: Pointer, factors: Callable[..., tuple[_Complex, _Complex]]) -> None:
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

                    def at(table: Pointer, a: int, b: int, rows: list[Expression] = rows) -> _Complex:
                        return writer.load(table + rows[a] + (a ^ b) * writer.packet_bytes)

                    for g in flips:
                        total = _Complex()
                        for h in flips:
                            total = _multiply_add(*factors(at, g, h), total)
                        writer.store(target + row + g * writer.packet_bytes, total)


def fuse(kernel: Kernel, real: str, lanes: int) -> None:
    """Make each operation's table, the product of its gates."""
    writer = _Writer(kernel, real, lanes)
    for operation in writer.operations():
        tables = _Tables(writer, operation)
        (gate, product), own = tables.spares, tables.own
        tables.write_gate(own, writer.record(GATE, "gates", operation["first_gate"]))
        for number in kernel.loop(operation["stop_gate"], start=operation["first_gate"] + 1):
            tables.write_gate(gate, writer.record(GATE, "gates", number))
            tables.contract(product, lambda at, g, h: (at(gate, 0, h), at(own, h, g)))  # noqa: B023
            writer.copy(own, product, tables.size)


def add_slopes(kernel: Kernel, real: str, lanes: int) -> None:
    """Turn the sums that `adjoint` left for each operation into derivatives by the entries of its gates."""
    writer = _Writer(kernel, real, lanes)
    sums, size = writer.arguments.pointer("sums"), writer.arguments["sums_bytes"]
    for chunk in kernel.loop(writer.arguments["chunks"], start=1):
        writer.add(sums, sums + chunk * size, size)
    for operation in writer.operations():
        with kernel.when(operation["is_movable"].compare("!=", 0)):
            _add_slopes_of(writer, operation, sums + operation["sums"])


def _add_slopes_of(writer: _Writer, operation: _Record, overlaps: Pointer) -> None:
    """Taking a gate back from the state alone leaves its derivative, and from both the overlaps before it."""
    kernel, tables = writer.kernel, _Tables(writer, operation)
    (matrix, slopes), first, stop = tables.spares, operation["first_gate"], operation["stop_gate"]
    repeats = operation["repeats"].cast("sitofp", _DOUBLE)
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
                total = _Registers(kernel, [writer.zero])
                for offset, signs in tables.signs(term):
                    total.set([_multiply_add(signs, writer.load(slopes + offset), total.get()[0])])
                slope = total.get()[0].each(lambda part: _sum_of_lanes(part) / repeats)
                slope = slope.turned((term["turns"] & 1).compare("!=", 0))
                for place, sign in tables.entries(gate, term, "slopes"):
                    _store_number(place, _multiply_add(_Complex(sign), slope, _load_number(place)))


KERNELS = fuse, forward, apply_strings, add_vector, adjoint, add_slopes
