"""The loop that runs a plan's instructions, and the kernel that calls BLAS or LAPACK."""

import platform

from llvmlite import ir

from safeexec.quimb._llvm.language import ADDRESS, IMPORTED, Expression, Kernel

#: An instruction is its length in words and its kernel's address, and then the kernel's arguments.
HEADER_WORDS = 2
_FLUSH_DENORMALS = 0x8040


def interpreter(kernel: Kernel) -> None:
    """Arguments: the address of the first instruction, and how many to run."""
    builder, is_x86 = kernel.builder, platform.machine() == "x86_64"
    if is_x86:  # As XLA does: arithmetic on denormal numbers is a hundred times slower.
        before, flushing = kernel.allocate(ir.IntType(32)), kernel.allocate(ir.IntType(32))
        kernel.call("llvm.x86.sse.stmxcsr", [before])
        flushing.store(before.load(ir.IntType(32)) | _FLUSH_DENORMALS)
        kernel.call("llvm.x86.sse.ldmxcsr", [flushing])
    current = kernel.allocate(ADDRESS)
    current.store(Expression(builder, kernel.arguments.pointer(0).raw))
    for _ in kernel.loop(kernel.arguments[1]):
        instruction = current.pointer(0)
        current.store(Expression(builder, instruction.after_words(instruction[0]).raw))
        function = builder.inttoptr(instruction[1].raw, Kernel.SIGNATURE.as_pointer())
        builder.call(function, [instruction.after_words(HEADER_WORDS).raw])
    if is_x86:
        kernel.call("llvm.x86.sse.ldmxcsr", [before])


def fortran_call(kernel: Kernel, routine: str, count: int) -> None:
    """Arguments: those of `routine`, such as "lapack.dgeqrf", which are `count` addresses."""
    kernel.call(IMPORTED + routine, [kernel.arguments.pointer(index) for index in range(count)])
