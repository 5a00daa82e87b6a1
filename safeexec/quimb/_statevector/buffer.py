"""The memory of one vector, as the kernels see it and as NumPy does."""

import functools
from collections.abc import Callable

import numpy as np

from safeexec.quimb._arrays import Array
from safeexec.quimb._statevector import kernels
from safeexec.quimb._statevector.calls import Call, Kernels
from safeexec.quimb._statevector.schedule import Schedule


class Buffer:
    """It holds packets or a plain vector of complex numbers, whichever was last asked for."""

    def __init__(self, memory: Array, program: Schedule, loaded: Kernels) -> None:
        layout, self._layout, self._kernels = program.layout, program.layout, loaded
        self._packets = memory.view(layout.real).reshape(-1, 2, layout.lanes)
        self._numbers = memory.view(np.result_type(layout.real, np.complex64))
        self._amplitudes = self._numbers[: 1 << program.width]
        self.size = len(self._amplitudes)
        self.address: int = memory.ctypes.data
        self._is_interleaved = False
        #: Whether it counts as zero, although its memory has not been cleared yet.
        self.is_zero = False

    @functools.cached_property
    def _conversion(self) -> tuple[Call, Array]:
        """The call, and the array whose address it holds."""
        steps, size = self._layout.cycle_steps(), self._layout.state_bytes
        return Call(state=self.address, runs=steps.ctypes.data, block_bytes=size), steps

    def _convert(self, kernel: Callable[..., None]) -> None:
        call, _ = self._conversion
        call.instructions.kernel = self._kernels.addresses[kernel]
        self._kernels.interpret(call.address)

    def clear(self) -> None:
        self.is_zero, self._is_interleaved = True, False

    def packets(self) -> Array:
        """For the kernels. If it `is_zero`, the caller must fill in those zeros."""
        if self._is_interleaved:
            self._convert(kernels.deinterleave)
        self.is_zero = self._is_interleaved = False
        return self._packets

    def amplitudes(self) -> Array:
        """A view that holds until `packets` is next called."""
        if self.is_zero:
            self._numbers.fill(0)
        elif not self._is_interleaved:
            self._convert(kernels.interleave)
        self.is_zero, self._is_interleaved = False, True
        return self._amplitudes

    def overwritten(self) -> Array:
        """As `amplitudes`, for a caller that sets them all."""
        self._numbers[len(self._amplitudes) :] = 0
        self.is_zero, self._is_interleaved = False, True
        return self._amplitudes
