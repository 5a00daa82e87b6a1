"""Any order of submit, cancel, evict, kill and shutdown leaves every future ended, and none wrong."""

import contextlib
import os
import signal
import tempfile
import time
from concurrent.futures import BrokenExecutor, wait
from pathlib import Path

import probes
import pytest
from engines import raw
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import safeexec
from safeexec._serialize.reducers.jits import Resident

pytestmark = pytest.mark.slow_on("dask", "loky")

# These are cached and routed exactly as jits are, and spare each new worker the import of JAX.
PROGRAMS = [Resident(10 * n) for n in range(3)]


def task(program, x, delay, log):
    with open(log, "a") as file:
        print(x, file=file)
    time.sleep(delay)
    return program.value + x


class Machine(RuleBasedStateMachine):
    def __init__(self, backend, client):
        super().__init__()
        self.backend, self.stack = backend, contextlib.ExitStack()
        self.log = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "log")
        self.log.touch()
        if backend == "pool":
            self.ex = safeexec.pool(2, retries=20)
        else:
            self.ex = safeexec.wrap(client or self.stack.enter_context(raw(backend)))
        self.expected = {}
        # Preconditions read these alone: hypothesis replays steps, and needs the same rules on offer each
        # time, whereas the moment at which a broken pool starts to refuse tasks varies.
        self.submits, self.open, self.kills = 0, True, 0

    def send(self, *call):
        try:
            return self.ex.submit(*call)
        except BrokenExecutor:
            assert self.kills
            assert self.backend == "loky"

    @precondition(lambda self: self.open)
    @rule(program=st.sampled_from(PROGRAMS), delay=st.sampled_from([0, 0.02]), count=st.integers(1, 12))
    def submit(self, program, delay, count):
        for _ in range(count):
            x = self.submits = self.submits + 1
            if future := self.send(task, program, x, delay, self.log):
                self.expected[future] = x, program.value + x

    @precondition(lambda self: self.submits)
    @rule(back=st.integers(0, 8))
    def cancel(self, back):
        if not self.expected:
            return
        future = list(self.expected)[-1 - back % len(self.expected)]
        if future.cancel():
            assert wait([future], timeout=0).done

    @precondition(lambda self: self.open)
    @rule()
    def evict(self):
        self.send(probes.evict)

    @precondition(lambda self: self.open and self.backend != "thread" and self.kills < self.max_kills())
    @rule()
    def kill(self):
        pid = self.ex.submit(os.getpid).result(timeout=100)
        self.kills += 1
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def max_kills(self):
        return 3 if self.backend == "pool" else 1

    @precondition(lambda self: self.submits > 12)
    @rule(block=st.booleans(), cancel_futures=st.booleans())
    def shutdown(self, block, cancel_futures):
        self.open = False
        self.ex.shutdown(block, cancel_futures=cancel_futures)
        assert not block or all(future.done() for future in self.expected)
        with pytest.raises(RuntimeError):
            self.ex.submit(int)

    @invariant()
    def results_are_right(self):
        for future, (_, value) in self.expected.items():
            if future.done() and not future.cancelled():
                broken = (
                    self.kills and self.backend == "loky" and isinstance(future.exception(), BrokenExecutor)
                )
                assert broken or future.result() == value

    def teardown(self):
        with self.stack, self.ex:
            assert not wait(self.expected, timeout=100).not_done
            self.results_are_right()
            ran = list(map(int, self.log.read_text().split()))
            assert not {x for future, (x, _) in self.expected.items() if future.cancelled()} & set(ran)
            assert self.kills or len(ran) == len(set(ran))


@pytest.mark.parametrize(("backend", "examples"), [("pool", 6), ("loky", 8), ("dask", 5), ("thread", 15)])
def test_any_order_of_events(backend, examples):
    with raw("dask") if backend == "dask" else contextlib.nullcontext() as client:
        quick = settings(max_examples=examples, stateful_step_count=15)
        run_state_machine_as_test(lambda: Machine(backend, client), settings=quick)
