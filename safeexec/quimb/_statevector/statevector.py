"""A state and its costate in memory, and running a program's passes on them."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array
from safeexec.quimb._statevector import kernels
from safeexec.quimb._statevector.passes import Blocks, GatePass, StringPass
from safeexec.quimb._statevector.schedule import Program, WideGate

# The arrays are kept apart by a distance that is no power of two, or they would compete for the cache's sets.
_GAP = 17 * 128
_ALL = 2**62
# Going through less than this takes less time than waking a thread for it.
_BYTES_FOR_A_THREAD = 4 << 20


class Kernels(NamedTuple):
    """The kernels' addresses, by the functions that write them, and the engine's loop that calls them."""

    addresses: dict[Callable[..., None], int]
    interpret: Callable[[int], None]


class _Instruction(ctypes.Structure):
    """A call of a kernel, as the engine's `interpreter` reads it."""

    _fields_ = (("words", ctypes.c_int64), ("kernel", ctypes.c_int64), ("arguments", kernels.Arguments))


class _Script:
    """Instructions in a row."""

    def __init__(self, instructions: Any) -> None:
        self.instructions = instructions
        count = ctypes.sizeof(instructions) // ctypes.sizeof(_Instruction)
        self._header = (ctypes.c_int64 * 4)(ctypes.addressof(instructions), count)
        self.address = ctypes.addressof(self._header)
        # The interpreter reports its progress in a word, which nothing here watches.
        self._header[2] = self.address + 3 * 8


class _Call(_Script):
    """The instruction of one pass, whose kernel and some of whose arguments are set before each use."""

    def __init__(self, blocks: Blocks | None, sweeps: int, **fields: int) -> None:
        """It goes `sweeps` times through each block."""
        self.most_threads = 1
        if blocks:
            fields |= blocks.arguments | {"runs": blocks.runs.ctypes.data}
            work = (sweeps + 2) * blocks.chunks * fields["blocks_per_chunk"] * fields["block_bytes"]
            self.most_threads = min(max(work // _BYTES_FOR_A_THREAD, 1), blocks.chunks)
        super().__init__(_Instruction(ctypes.sizeof(_Instruction) // 8, 0, kernels.Arguments(**fields)))
        self.arguments = self.instructions.arguments


class StateVector:
    """The working memory of one program. All but the gates' entries may be shared with other programs."""

    def __init__(self, program: Program, memory_of: Callable[[int], Array], loaded: Kernels) -> None:
        self.program, self._kernels, layout = program, loaded, program.layout
        passes = [step for step in program.steps if isinstance(step, GatePass)]
        self._threads = 1 if layout.is_one_block else _threads.available()
        every = [one.blocks for one in passes] + [one.blocks for own in program.measurements for one in own]
        chunks = max((blocks.chunks for blocks in every), default=1)
        sums_bytes = max((one.sums_bytes for one in passes), default=0) + 1024
        scratch_bytes = 2 * ((layout.packet_bytes << layout.block_bits) + _GAP + sums_bytes)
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
        self._first_run = np.zeros_like(self.state[: 1 << layout.run_bits])
        self._first_run[0, 0, 0] = 1
        self.entries = np.append(program.constants, np.zeros(program.entry_count))[len(program.constants) :]
        self._slopes = np.zeros(program.entry_count, complex)
        arrays |= program.arrays | {"entries": self.entries, "slopes": self._slopes}
        shared = {name: array.ctypes.data for name, array in arrays.items()}
        # An empty slice need not point at its place.
        shared["entries"] = np.asarray(self.entries.base).ctypes.data + program.constants.nbytes
        shared["scratch_bytes"] = scratch_bytes
        self._steps: list[tuple[Any, Any]] = [
            (one, _Call(one.blocks, one.stop - one.first, **shared) if isinstance(one, GatePass) else None)
            for one in program.steps
        ]
        self._measurements = [self._measurement(own, shared) for own in program.measurements]
        self._whole = _Call(None, 1, **shared, block_bytes=layout.state_bytes)
        self._costate_filled = 0
        self._recorded: list[bytes] | None = None

    def _measurement(self, passes: Sequence[StringPass], shared: dict[str, int]) -> tuple[list[_Call], Any]:
        """The calls of an observable's passes, and the values that their chunks leave."""
        size, calls = self.program.layout.packet_bytes, []
        values = np.zeros((sum(one.blocks.chunks for one in passes), size // 8))
        sums = values.ctypes.data
        for blocks, strings, families, tables in passes:
            own = {"strings": strings, "families": families, "tables": tables}
            fields = shared | {name: array.ctypes.data for name, array in own.items()} | {"sums": sums}
            calls.append(
                _Call(
                    blocks,
                    len(strings),
                    **fields,
                    string_count=len(strings),
                    stop=len(families),
                    sums_bytes=size,
                )
            )
            sums += size * blocks.chunks
        return calls, values[:, 0].data

    def _run(self, call: _Call, kernel: Callable[..., None], filled: int | None = None) -> None:
        """A kernel that is told how far its vector is `filled` goes over the blocks, and threads share it."""
        call.instructions.kernel, threads = self._kernels.addresses[kernel], 1
        if filled is not None:
            arguments, threads = call.arguments, min(self._threads, call.most_threads)
            arguments.filled, arguments.next_chunk, arguments.next_thread = filled, 0, 0
        if self._recorded is not None:
            self._recorded.append(bytes(call.instructions))
        elif threads == 1:
            self._kernels.interpret(call.address)
        else:
            _threads.run_all([functools.partial(self._kernels.interpret, call.address)] * threads, threads)

    def start(self, amplitudes: Array | None) -> None:
        """None stands for the first basis state."""
        if amplitudes is not None:
            return self._write(self.state, amplitudes)
        if self.program.is_dense or not self._steps:
            self.state.fill(0)
        self.state[: len(self._first_run)] = self._first_run

    def forward(self, first: int = 0, stop: int = _ALL) -> None:
        """Apply the operations from number `first` up to `stop`."""
        for step, call in self._steps:
            if step.first >= stop:
                break
            if call is None:
                if step.first >= first:
                    self._apply(self.state, step, self._matrix(step))
            elif step.stop > first:
                call.arguments.first, call.arguments.stop = max(first, step.first), min(stop, step.stop)
                call.arguments.sums_bytes = 0
                self._run(call, kernels.fuse)
                self._run(call, kernels.forward, step.filled if step.first >= first else _ALL)

    def clear_costate(self) -> None:
        self._costate_filled = 0

    def add_strings(self, observable: int, weight: float) -> float:
        """Add `weight` times its strings times the state to the costate. Returns their expectation value."""
        calls, values = self._measurements[observable]
        for call in calls:
            call.arguments.weight_real = weight
            self._run(call, kernels.apply_strings, self._costate_filled)
            self._costate_filled = _ALL
        return float(sum(values))

    def add_vector(self, amplitudes: Array, weight: complex) -> complex:
        """Add `weight` times a vector to the costate. Returns the vector's overlap with the state."""
        arguments, missing = self._whole.arguments, self.state.size // 2 - len(amplitudes)
        padded = np.append(amplitudes, np.zeros(missing)) if missing else amplitudes
        vector = np.ascontiguousarray(padded, complex)
        arguments.vector = vector.ctypes.data
        arguments.weight_real, arguments.weight_imag = weight.real, weight.imag
        self._run(self._whole, kernels.add_vector, self._costate_filled)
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
                call.arguments.first, call.arguments.stop = max(first, step.first), step.stop
                call.arguments.sums_bytes = step.sums_bytes
                self._run(call, kernels.adjoint, _ALL)
                self._run(call, kernels.add_slopes)
        return self._slopes.copy()

    @functools.cached_property
    def is_scripted(self) -> bool:
        """Whether `run_script` serves: the state is small, and there are only kernels to run."""
        program = self.program
        return program.layout.is_one_block and not program.is_dense and len(program.measurements) == 1

    @functools.cached_property
    def _script(self) -> tuple[_Script, memoryview, bytes]:
        recorded = self._recorded = []
        try:
            self.forward()
            self.clear_costate()
            self.add_strings(0, 1.0)
            self.adjoint()
        finally:
            self._recorded = None
        content = bytearray(b"".join(recorded))
        return (
            _Script((_Instruction * len(recorded)).from_buffer(content)),
            memoryview(content),
            bytes(content),
        )

    def run_script(self) -> tuple[float, Array]:
        """The value and `adjoint` in a single call, during which other threads can run Python."""
        script, content, original = self._script
        content[:] = original  # The kernels count in their arguments.
        self.start(None)
        self._slopes.fill(0)
        self._kernels.interpret(script.address)
        return sum(self._measurements[0][1]), self._slopes.copy()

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
