"""The kernels that turn packets into NumPy's complex numbers and back, in place."""

from safeexec.quimb._llvm.language import Kernel
from safeexec.quimb._statevector.kernels.writer import Complex, Writer


def interleave(kernel: Kernel, real: str, lanes: int) -> None:
    """Put each amplitude's imaginary part after its real part."""
    writer = Writer(kernel, real, lanes)
    state, order = writer.arguments.pointer("state"), [at // 2 + at % 2 * lanes for at in range(2 * lanes)]
    for offset in writer.packets(writer.arguments["block_bytes"]):
        packet = writer.load(state + offset)
        (state + offset).store(packet.real.shuffle(order, packet.imag))


def deinterleave(kernel: Kernel, real: str, lanes: int) -> None:
    writer = Writer(kernel, real, lanes)
    state = writer.arguments.pointer("state")
    for offset in writer.packets(writer.arguments["block_bytes"]):
        both = (state + offset).load(writer.element, 2 * lanes)
        writer.store(state + offset, Complex(*(both.shuffle(range(part, 2 * lanes, 2)) for part in range(2))))
