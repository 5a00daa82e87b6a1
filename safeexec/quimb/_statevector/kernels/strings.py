"""The kernel that applies a Hamiltonian's Pauli strings."""

from safeexec.quimb._llvm.language import Kernel, Register
from safeexec.quimb._statevector.kernels.blocks import blocks, sector
from safeexec.quimb._statevector.kernels.instructions import FAMILY, STRINGS, TILE_BITS, Record
from safeexec.quimb._statevector.kernels.writer import (
    DOUBLE,
    Complex,
    Registers,
    Writer,
    multiply_add,
    sum_of_lanes,
)


def apply_strings(kernel: Kernel, real: str, lanes: int) -> None:
    """Add `weight` times the strings times the state to the costate, and their value to the chunk's sum."""
    writer = Writer(kernel, real, lanes)
    arguments, tile = writer.arguments, range(1 << TILE_BITS)
    weight = Complex(writer.spread(arguments.at("weight").load(DOUBLE)))
    strings, tables = arguments.pointer("strings"), arguments.pointer("tables")
    for block in blocks(writer, "state", "costate"):
        (state, costate), value = block.vectors, Register(kernel, writer.zero.real)
        block.clear_unfilled(costate)
        for number in kernel.loop(arguments["string_count"]):
            group = Record(STRINGS, strings, number)
            row = group["table"] + sector(writer, group, block.first) * writer.vector_bytes
            block.spare.after_words(number).store(row)
        tile_bytes = len(tile) * writer.packet_bytes
        for inner in kernel.loop(arguments["block_bytes"], step=tile_bytes):
            start = block.start ^ block.offset(inner)
            carry = (inner + tile_bytes).trailing_zeros() - (tile_bytes.bit_length() - 1)
            block.read_ahead(writer.word(1), writes_state=False)
            totals = Registers(kernel, [writer.zero] * len(tile))
            for at in kernel.loop(arguments["stop"], start=arguments["first"]):
                family, sums = (
                    writer.record(FAMILY, "families", at),
                    Registers(kernel, [writer.zero] * len(tile)),
                )
                for number in kernel.loop(family["stop"], start=family["first"]):
                    group, row = Record(STRINGS, strings, number), block.spare[number]
                    block.spare.after_words(number).store(row ^ group.at("steps")[carry])
                    source, added = start ^ group["packet_flip"], []
                    for packet, old in zip(tile, sums.get(), strict=True):
                        factor = writer.vector(tables + (row ^ group.at("rows")[packet] if packet else row))
                        amplitudes = writer.load(state + (source ^ packet * writer.packet_bytes))
                        added.append(multiply_add(Complex(factor), amplitudes, old))
                    sums.set(added)
                flipped = writer.flipped(sums.get(), family["lane_flip"])
                for is_imaginary in kernel.branches(family["is_imaginary"].compare("!=", 0)):
                    totals.add(Complex(-one.imag, one.real) if is_imaginary else one for one in flipped)
            for packet, total in zip(tile, totals.get(), strict=True):
                offset = start + packet * writer.packet_bytes
                value.set(value.get() + multiply_add(writer.load(state + offset).conj(), total).real)
                writer.store(costate + offset, multiply_add(weight, total, writer.load(costate + offset)))
        block.sums.store(block.sums.load(DOUBLE) + sum_of_lanes(value.get()))
