"""A state and its costate in memory, and running a program's passes on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from safeexec.quimb import _threads
from safeexec.quimb._arrays import Array
from safeexec.quimb._statevector import kernels, wide_operators
from safeexec.quimb._statevector.buffer import Buffer
from safeexec.quimb._statevector.calls import Call, Instruction, Kernels, Script
from safeexec.quimb._statevector.cliffords import index_bits
from safeexec.quimb._statevector.gate_passes import GatePass
from safeexec.quimb._statevector.kernels.instructions import ALL, TILE_BITS
from safeexec.quimb._statevector.memory_layout import aligned
from safeexec.quimb._statevector.schedule import Schedule, WideGate
from safeexec.quimb._statevector.string_passes import StringPass

# The arrays are kept apart by a distance that is no power of two, or they would compete for the cache's sets.
_GAP = 17 * 128
_SUMMED_AT_ONCE = 1 << 14


class StateVector:
    """The working memory of one program. All but the gates' entries may be shared with other programs.

    If it is given a `state`, it only runs forwards, on that.
    """

    def __init__(
        self,
        program: Schedule,
        memory_of: Callable[[int], Array],
        loaded: Kernels,
        state: Buffer | None = None,
    ) -> None:
        self.program, self._kernels, layout = program, loaded, program.layout
        passes = [step for step in program.steps if isinstance(step, GatePass)]
        self._threads = 1 if layout.is_one_block else _threads.available()
        every = [one.blocks for one in passes] + [one.blocks for own in program.measurements for one in own]
        chunks = max((blocks.chunks for blocks in every), default=1)
        sums_bytes = max((one.sums_bytes for one in passes), default=0) + 1024
        scratch_bytes = 2 * sums_bytes
        wide = [step for step in program.steps if isinstance(step, WideGate)]
        kept = [step.first for step in wide if not step.gate.form.is_unitary]
        sizes = {
            "state": 0 if state else layout.state_bytes,
            "costate": 0 if state else layout.state_bytes,
            "kept": len(kept) * layout.state_bytes,
            "tables": program.table_bytes,
            "sums": sums_bytes * chunks,
            "scratch": scratch_bytes * min(self._threads, chunks),
        }
        memory, arrays = memory_of(sum(sizes.values()) + _GAP * len(sizes)), {}
        for name, size in sizes.items():
            arrays[name], memory = memory[:size], memory[size + _GAP :]
        self.state = state or Buffer(arrays["state"], program, loaded)
        self.costate = Buffer(arrays["costate"], program, loaded)
        # A gate that is not unitary cannot be taken back, so the state before it is kept.
        copies = arrays.pop("kept").reshape(len(kept), layout.state_bytes).view(complex)
        self._before = dict(zip(kept, copies[:, : self.state.size], strict=True))
        self._first_run = np.zeros((1 << layout.run_bits, 2, layout.lanes), layout.real)
        self._first_run[0, 0, 0] = 1
        self.entries = np.append(program.constants, np.zeros(program.entry_count))[len(program.constants) :]
        self._slopes = np.zeros(program.entry_count, complex)
        arrays |= program.arrays | {"entries": self.entries, "slopes": self._slopes}
        shared = {name: array.ctypes.data for name, array in arrays.items()}
        # An empty slice need not point at its place.
        shared["entries"] = np.asarray(self.entries.base).ctypes.data + program.constants.nbytes
        shared |= {"state": self.state.address, "scratch_bytes": scratch_bytes}
        self._steps: list[tuple[Any, Any]] = [
            (
                one,
                Call(one.blocks, one.stop - one.first, one.groups, **shared)
                if isinstance(one, GatePass)
                else None,
            )
            for one in program.steps
        ]
        self._measurements = [self._measurement(own, shared) for own in program.measurements]
        self._on_costate: dict[Schedule, StateVector] = {}
        self._recorded: list[bytes] | None = None

    def _measurement(self, passes: Sequence[StringPass], shared: dict[str, int]) -> tuple[list[Call], Any]:
        """The calls of an observable's passes, and the values that their chunks leave."""
        size, calls = self.program.layout.packet_bytes, []
        values = np.zeros((sum(one.blocks.chunks for one in passes), size // 8))
        sums = values.ctypes.data
        for blocks, strings, families, tables in passes:
            own = {"strings": strings, "families": families, "tables": tables}
            fields = shared | {name: array.ctypes.data for name, array in own.items()} | {"sums": sums}
            calls.append(
                Call(
                    blocks,
                    len(strings),
                    1 << self.program.layout.block_bits - TILE_BITS,
                    **fields,
                    string_count=len(strings),
                    stop=len(families),
                    sums_bytes=size,
                )
            )
            sums += size * blocks.chunks
        return calls, values[:, 0].data

    def _run(self, call: Call, kernel: Callable[..., None], filled: int | None = None) -> None:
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

    def on_costate(self, program: Schedule) -> "StateVector":
        """Another program, whose state is this one's costate."""
        if program not in self._on_costate:
            self._on_costate[program] = StateVector(program, aligned, self._kernels, self.costate)
        return self._on_costate[program]

    def start(self) -> None:
        """Make the state the first basis state."""
        self.state.clear()
        packets = self.state.packets()
        if self.program.is_dense or not self._steps:
            packets.fill(0)
        packets[: len(self._first_run)] = self._first_run

    def forward(self, first: int = 0, stop: int = ALL) -> None:
        """Apply the operations from number `first` up to `stop`."""
        for step, call in self._steps:
            if step.first >= stop:
                break
            if call is None:
                if step.first >= first:
                    if step.first in self._before:
                        self._before[step.first][:] = self.state.amplitudes()
                    wide_operators.apply_gate(*self._wide_gate(step), self.state.amplitudes())
            elif step.stop > first:
                call.arguments.first, call.arguments.stop = max(first, step.first), min(stop, step.stop)
                call.arguments.sums_bytes = 0
                self.state.packets()
                self._run(call, kernels.fuse)
                self._run(call, kernels.forward, step.filled if step.first >= first else ALL)

    def add_strings(self, observable: int, weight: float) -> float:
        """Add `weight` times its strings times the state to the costate. Returns their expectation value."""
        calls, values = self._measurements[observable]
        for call in calls:
            call.arguments.weight, filled = weight, 0 if self.costate.is_zero else ALL
            self._as_packets()
            self._run(call, kernels.apply_strings, filled)
        return float(sum(values))

    def overlap(self) -> complex:
        """<costate|state>, summed in parts so that 32 bits lose no digits."""
        bra, ket = self.costate.amplitudes(), self.state.amplitudes()
        parts = (slice(start, start + _SUMMED_AT_ONCE) for start in range(0, len(ket), _SUMMED_AT_ONCE))
        return sum(complex(np.vdot(bra[part], ket[part])) for part in parts)

    def adjoint(self) -> Array:
        """Take the gates back. Returns `e`: the overlap's real part changes by `Re(e . d entries)`."""
        self._slopes.fill(0)
        first = self.program.first_movable
        for step, call in () if self.costate.is_zero else reversed(self._steps):
            if call is None and step.first >= first:
                slopes = self._undo(step)
                if step.matrix is None:
                    self._slopes[step.gate.start :][: slopes.size] = slopes.ravel()
            elif call is not None and step.stop > first:
                call.arguments.first, call.arguments.stop = max(first, step.first), step.stop
                call.arguments.sums_bytes = step.sums_bytes
                self._as_packets()
                self._run(call, kernels.adjoint, ALL)
                self._run(call, kernels.add_slopes)
        return self._slopes.copy()

    def _undo(self, step: WideGate) -> Array:
        gate, state, costate = self._wide_gate(step), self.state.amplitudes(), self.costate.amplitudes()
        if step.first not in self._before:
            return wide_operators.undo_gate(*gate, state, costate, is_fixed=step.matrix is not None)
        state[:] = self._before[step.first]
        return wide_operators.undo_any_matrix(*gate, state, costate)

    def _as_packets(self) -> None:
        self.state.packets()
        self.costate.packets()

    def _wide_gate(self, step: WideGate) -> tuple[Any, Sequence[int]]:
        """Its matrix and its qubits."""
        bits, start, matrix = step.gate.bits, step.gate.start, step.matrix
        if matrix is None:
            matrix = self.entries[start : start + 4 ** len(bits)].reshape(2 ** len(bits), -1)
        return matrix, index_bits(bits, self.program.width)

    @functools.cached_property
    def is_scripted(self) -> bool:
        """Whether `run_script` serves: the state is small, and there are only kernels to run."""
        program = self.program
        return program.layout.is_one_block and not program.is_dense and len(program.measurements) == 1

    @functools.cached_property
    def _script(self) -> tuple[Script, memoryview, bytes]:
        recorded = self._recorded = []
        try:
            self.forward()
            self.costate.clear()
            self.add_strings(0, 1.0)
            self.adjoint()
        finally:
            self._recorded = None
        content = bytearray(b"".join(recorded))
        return (
            Script((Instruction * len(recorded)).from_buffer(content)),
            memoryview(content),
            bytes(content),
        )

    def run_script(self) -> tuple[float, Array]:
        """The value and `adjoint` in a single call, during which other threads can run Python."""
        self.start()
        script, content, original = self._script
        content[:] = original  # This resets the counters in the kernels' arguments.
        self._slopes.fill(0)
        self._kernels.interpret(script.address)
        return sum(self._measurements[0][1]), self._slopes.copy()
