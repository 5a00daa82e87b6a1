"""A state and its costate in memory, and running a program's passes on them."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array
from safeexec.quimb._statevector import kernels
from safeexec.quimb._statevector.passes import Blocks, GatePass
from safeexec.quimb._statevector.program import Program, WideGate

Kernels = dict[Callable[..., None], Callable[[int], None]]

# The arrays are kept apart by a distance that is no power of two, or they would compete for the cache's sets.
_GAP = 17 * 128
_ALL = 2**62


class _Call:
    """The arguments of one pass."""

    def __init__(self, blocks: Blocks | None = None, **fields: int) -> None:
        if blocks:
            fields |= blocks.arguments | {"runs": blocks.runs.ctypes.data}
        self.arguments = kernels.Arguments(**fields)
        self.address, self.chunks = ctypes.addressof(self.arguments), blocks.chunks if blocks else 1

    def run(self, kernel: Callable[[int], None], filled: int, threads: int) -> None:
        arguments = self.arguments
        arguments.filled, arguments.next_chunk, arguments.next_thread = filled, 0, 0
        if (threads := min(threads, self.chunks)) == 1:
            return kernel(self.address)
        _threads.run_all([functools.partial(kernel, self.address)] * threads, threads)


class StateVector:
    """The working memory of one program. All but the gates' entries may be shared with other programs."""

    def __init__(self, program: Program, memory_of: Callable[[int], Array], loaded: Kernels) -> None:
        self.program, self._kernels, layout = program, loaded, program.layout
        passes = [step for step in program.steps if isinstance(step, GatePass)]
        self._threads = 1 if layout.is_one_block else _threads.available()
        chunks = max((one.blocks.chunks for own in (passes, *program.measurements) for one in own), default=1)
        sums_bytes = max((one.sums_bytes for one in passes), default=0) + 1024
        block_bytes = layout.packet_bytes << layout.block_bits
        scratch_bytes = 2 * (block_bytes + _GAP) + 2 * sums_bytes
        sizes = {
            "state": layout.state_bytes,
            "costate": layout.state_bytes,
            "tables": program.table_bytes,
            "sums": sums_bytes * chunks,
            "scratch": scratch_bytes * min(self._threads, chunks),
        }
        memory, arrays = memory_of(sum(sizes.values()) + _GAP * len(sizes)), {}
        for name, size in sizes.items():
            arrays[name], memory = memory[:size], memory[size + _GAP :]
        self.state, self._costate = (
            arrays[name].view(layout.real).reshape(-1, 2, layout.lanes) for name in ("state", "costate")
        )
        self._values = memoryview(arrays["sums"].view(float)[:: layout.packet_bytes // 8])
        self.entries = np.concatenate([program.constants, np.zeros(program.entry_count)])[
            len(program.constants) :
        ]
        self._slopes = np.zeros(program.entry_count, complex)
        arrays |= program.arrays | {"slopes": self._slopes}
        shared = {name: array.ctypes.data for name, array in arrays.items()}
        shared |= {"entries": self.entries.base.ctypes.data + program.constants.nbytes}  # type: ignore[union-attr]
        shared |= {"scratch_bytes": scratch_bytes}
        self._steps: list[tuple[Any, Any]] = [
            (step, _Call(step.blocks, **shared, stop=step.stop) if isinstance(step, GatePass) else None)
            for step in program.steps
        ]
        self._measurements = [
            [
                _Call(
                    blocks,
                    **shared | {"tables": tables.ctypes.data},
                    strings=strings.ctypes.data,
                    families=families.ctypes.data,
                    string_count=len(strings),
                    stop=len(families),
                    sums_bytes=layout.packet_bytes,
                )
                for blocks, strings, families, tables in own
            ]
            for own in program.measurements
        ]
        self._whole = _Call(**shared, block_bytes=layout.state_bytes)
        self._costate_filled = 0

    def start(self, amplitudes: Array | None) -> None:
        """None stands for the first basis state."""
        layout = self.program.layout
        if amplitudes is not None:
            return self._write(self.state, amplitudes)
        self.state[: None if self.program.is_dense or layout.is_one_block else 1 << layout.run_bits].fill(0)
        self.state[0, 0, 0] = 1

    def forward(self, first: int = 0, stop: int = _ALL) -> None:
        """Apply the operations from number `first` up to `stop`."""
        for step, call in self._steps:
            if step.first >= stop:
                break
            if call is None:
                if step.first >= first:
                    self._apply(self.state, step, self._matrix(step))
            elif step.stop > first:
                arguments = call.arguments
                arguments.first, arguments.stop, arguments.sums_bytes = (
                    max(first, step.first),
                    min(stop, step.stop),
                    0,
                )
                self._kernels[kernels.fuse](call.address)
                call.run(
                    self._kernels[kernels.forward],
                    step.filled if step.first >= first else _ALL,
                    self._threads,
                )

    def clear_costate(self) -> None:
        self._costate_filled = 0

    def add_strings(self, observable: int, weight: float) -> float:
        """Add `weight` times its strings times the state to the costate. Returns their expectation value."""
        value = 0.0
        for call in self._measurements[observable]:
            call.arguments.weight_real = weight
            call.run(self._kernels[kernels.apply_strings], self._costate_filled, self._threads)
            self._costate_filled = _ALL
            value += sum(self._values[: call.chunks])
        return value

    def add_vector(self, amplitudes: Array, weight: complex) -> complex:
        """Add `weight` times a vector to the costate. Returns the vector's overlap with the state."""
        arguments, missing = self._whole.arguments, self.state.size // 2 - len(amplitudes)
        vector = np.ascontiguousarray(
            np.append(amplitudes, np.zeros(missing)) if missing else amplitudes, complex
        )
        arguments.vector, arguments.weight_real, arguments.weight_imag = (
            vector.ctypes.data,
            weight.real,
            weight.imag,
        )
        self._whole.run(self._kernels[kernels.add_vector], self._costate_filled, 1)
        self._costate_filled = _ALL
        return complex(arguments.value_real, arguments.value_imag)

    def adjoint(self) -> Array:
        """Take the gates back. Returns `e`: the overlap's real part changes by `Re(e . d entries)`."""
        self._slopes.fill(0)
        first = self.program.first_movable
        for step, call in reversed(self._steps) if self._costate_filled else ():
            if call is None and step.first >= first:
                self._take_back(step)
            elif call is not None and step.stop > first:
                call.arguments.first, call.arguments.sums_bytes = max(first, step.first), step.sums_bytes
                call.run(self._kernels[kernels.adjoint], _ALL, self._threads)
                self._kernels[kernels.add_slopes](call.address)
        return self._slopes.copy()

    def amplitudes(self) -> Array:
        return self._read(self.state)

    def costate_amplitudes(self) -> Array:
        if not self._costate_filled:
            self._costate.fill(0)
        return self._read(self._costate)

    def _read(self, packets: Array) -> Array:
        amplitudes = np.empty((len(packets), packets.shape[2]), complex)
        amplitudes.real, amplitudes.imag = packets[:, 0], packets[:, 1]
        return amplitudes.ravel()[: 1 << self.program.width]

    def _write(self, packets: Array, amplitudes: Array) -> None:
        rows = amplitudes.reshape(-1, min(packets.shape[2], len(amplitudes)))
        if 2 * rows.size < packets.size:
            packets.fill(0)
        used = packets[: len(rows), :, : rows.shape[1]]
        used[:, 0], used[:, 1] = rows.real, rows.imag

    def _matrix(self, step: WideGate) -> Array:
        bits, _, matrix, start = step.gate
        return (
            self.entries[start : start + 4 ** len(bits)].reshape(2 ** len(bits), -1)
            if matrix is None
            else matrix
        )

    def _qubits(self, step: WideGate) -> list[int]:
        return [self.program.width - 1 - bit for bit in reversed(step.gate.bits)]

    def _apply(self, packets: Array, step: WideGate, matrix: Array) -> None:
        self._write(
            packets, applied(functools.partial(np.matmul, matrix), self._read(packets), self._qubits(step))
        )

    def _take_back(self, step: WideGate) -> None:
        inverse = self._matrix(step).conj().T
        self._apply(self.state, step, inverse)
        if step.gate.matrix is None:
            ket, bra = (
                _by_qubits(self._read(one), self._qubits(step)) for one in (self.state, self._costate)
            )
            self._slopes[step.gate.start :][: inverse.size] = (bra.conj() @ ket.T).ravel()
        self._apply(self._costate, step, inverse)


def _by_qubits(amplitudes: Array, qubits: Sequence[int]) -> Array:
    """A state as a matrix whose rows run over these qubits."""
    tensor = amplitudes.reshape((2,) * (len(amplitudes).bit_length() - 1))
    return np.moveaxis(tensor, qubits, range(len(qubits))).reshape(2 ** len(qubits), -1)


def applied(operator: Callable[[Array], Array], amplitudes: Array, qubits: Sequence[int]) -> Array:
    tensor = operator(_by_qubits(amplitudes, qubits)).reshape((2,) * (len(amplitudes).bit_length() - 1))
    return np.moveaxis(tensor, range(len(qubits)), qubits).ravel()
