"""The machine code that works on a state vector. Each kernel is a function that writes it for LLVM.

A state is a row of *packets*: the real parts of one vector register of amplitudes, then their imaginary
parts. The lowest bits of an amplitude's index are thus its *lane*.

Every gate is an *operation* of one form. It has 1, 2 or 4 *flips* `f[g]`, which are closed under xor, and

    new[p] = sum over g of table[sector(p)][g] * old[p ^ f[g]]

where each bit of `sector(p)` is the parity of `p` under one of the operation's masks. A table has a packet
for each sector of a packet's first amplitude and each flip, so its lanes line up with the state's.

A *pass* goes through the state one *block* at a time, and applies many operations to a block while it is in
the cache. A *bundle* of a few operations goes through the block in *pieces*, which fit in the nearest cache,
and each operation through a piece in *streaks* of packets that have the same sector.
The blocks are dealt to threads in fixed *chunks*, each with sums of its own, so no result depends on threads.
"""

from safeexec.quimb._statevector.kernels.interleaving import deinterleave, interleave
from safeexec.quimb._statevector.kernels.matrices import add_slopes, fuse
from safeexec.quimb._statevector.kernels.operations import adjoint, forward
from safeexec.quimb._statevector.kernels.strings import apply_strings

__all__ = [
    "KERNELS",
    "add_slopes",
    "adjoint",
    "apply_strings",
    "deinterleave",
    "forward",
    "fuse",
    "interleave",
]

KERNELS = fuse, forward, apply_strings, adjoint, add_slopes, interleave, deinterleave
