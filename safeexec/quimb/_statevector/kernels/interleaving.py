"""The kernels that turn a state's packets into a plain NumPy vector and back, in place.

That also moves the packets, which lie scattered. Four such moves lead each back to where it began, so they go
round in cycles of four, or of two or one. `runs` has the steps of a counter through each place of a cycle.
"""

from collections.abc import Iterator

from safeexec.quimb._llvm.language import Kernel, Pointer, Register
from safeexec.quimb._statevector.kernels.instructions import CYCLE
from safeexec.quimb._statevector.kernels.writer import Complex, Writer


def _cycles(writer: Writer) -> Iterator[list[Pointer]]:
    """Loops over the cycles. The packet that belongs in each place of a plain vector lies in the next."""
    kernel, arguments = writer.kernel, writer.arguments
    state, steps = arguments.pointer("state"), arguments.pointer("runs")
    places = [Register(kernel, writer.word(0)) for _ in range(CYCLE)]
    for offset in writer.packets(arguments["block_bytes"]):
        offsets, carry = [place.get() for place in places], (offset + writer.packet_bytes).trailing_zeros()
        lowest = offset
        for number, (place, own) in enumerate(zip(places, offsets, strict=True)):
            place.set(own ^ steps[carry * CYCLE + number])
            lowest = lowest.at_most(own)
        with kernel.when(lowest.compare("==", offset)):
            yield [state + own for own in offsets]


def interleave(kernel: Kernel, real: str, lanes: int) -> None:
    """Put each amplitude's imaginary part after its real part."""
    writer, order = Writer(kernel, real, lanes), [at // 2 + at % 2 * lanes for at in range(2 * lanes)]
    for places in _cycles(writer):
        packets = [writer.load(place) for place in [*places[1:], places[0]]]
        for place, packet in zip(places, packets, strict=True):
            place.store(packet.real.shuffle(order, packet.imag))


def deinterleave(kernel: Kernel, real: str, lanes: int) -> None:
    writer = Writer(kernel, real, lanes)
    for places in _cycles(writer):
        vectors = [place.load(writer.element, 2 * lanes) for place in places]
        for place, both in zip([*places[1:], places[0]], vectors, strict=True):
            writer.store(place, Complex(*(both.shuffle(range(part, 2 * lanes, 2)) for part in range(2))))
