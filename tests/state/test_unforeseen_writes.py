"""A jit sees what its task changes in a way that no bytecode shows, and later tasks do not."""

import functools

import jax
import numpy as np
import pytest
from engines import opened
from probes import TraceLog

pytestmark = pytest.mark.filterwarnings("error::safeexec.SafeExecWarning")

TEXT = """
    import argparse, contextlib, functools, operator, types, jax, numpy as np
    from unittest import mock
    class Options:
        def __init__(self, rate=1): self.rate = rate
    class Model:
        factor = 1
        def __init__(self):
            self.options, self.table, self.weights = Options(), {"rate": 1}, np.ones(SIZE)
            self.flags = argparse.ArgumentParser(prog="1")
            self.step = WRAP
        def extra(self): return 1
        def plain(self, x):
            log()
            x = x * self.options.rate * self.table["rate"] * self.weights[0] * int(self.flags.prog)
            return x * self.factor * self.extra()
        def body(self, carry, _): return self.plain(carry), None
    def assign(holder, value): holder.rate = value
    def read(model): return int(CALL)
    def task(model, value):
        jax.numpy.sin(1.0)
        with contextlib.ExitStack() as stack:
            if value != 1:
                WRITE
            return read(model)
"""
WRITES = [
    "stack.enter_context(mock.patch.object(model.options, 'rate', value))",
    "stack.enter_context(mock.patch.dict(model.table, rate=value))",
    "stack.enter_context(mock.patch.object(type(model), 'factor', value))",
    "stack.enter_context(mock.patch.object(model, 'extra', lambda: value))",
    "stack.enter_context(mock.patch.object(model.flags, 'prog', str(value)))",
    "job = model.options, value; assign(*job)",
    "type(model).factor = value",
    "model.options.__init__(value)",
    "list(map(operator.ior, [model.table], [{'rate': value}]))",
    "np.multiply(model.weights, value, model.weights)",
]
CALLS = {
    "jit": ("jax.jit(self.plain)", "model.step(10.0)"),
    "grad": ("jax.jit(self.plain)", "jax.value_and_grad(model.step)(10.0)[0]"),
    "checkpoint": ("jax.checkpoint(self.plain)", "model.step(10.0)"),
    "scan": ("lambda *both: self.body(*both)", "jax.lax.scan(model.step, 10.0, None, 1)[0]"),
    "static": ("None", "STATIC(model, 10.0)"),
}
VALUES = [1, 2, 1, 3]
EXPECTED = [10, 20, 10, 30]


def defined(define, write, call="jit", size=2, log=int):
    wrap, called = CALLS[call]
    text = TEXT.replace("WRAP", wrap).replace("CALL", called).replace("WRITE", write)
    text += "    STATIC = jax.jit(Model.plain, static_argnums=0)\n" * (call == "static")
    code = define(text.replace("SIZE", str(size)))
    code.log = log
    return code


def slow_after_the_first(values):
    first, *others = values
    return [first, *(pytest.param(each, marks=pytest.mark.slow) for each in others)]


def as_task(one, code, way):
    if way == "variable":
        exec("MODEL = Model()\ndef by_variable(value): return task(MODEL, value)", vars(code))
        return code.by_variable
    return functools.partial(code.task, one.put(code.Model()) if way == "handle" else code.Model())


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("way", slow_after_the_first(["argument", "variable", "handle"]))
def test_each_kind_of_write(one, define, write, way):
    task = as_task(one, defined(define, write), way)
    assert [one.submit(task, each).result() for each in VALUES] == EXPECTED
    assert list(one.map(task, VALUES)) == EXPECTED


@pytest.mark.parametrize("call", list(CALLS)[1:])
@pytest.mark.parametrize("way", slow_after_the_first(["argument", "variable", "handle"]))
def test_each_kind_of_trace(one, define, call, way):
    task = as_task(one, defined(define, WRITES[0], call), way)
    assert [one.submit(task, each).result() for each in VALUES] == EXPECTED


@pytest.mark.parametrize("call", slow_after_the_first(["jit", "grad", "scan", "static"]))
@pytest.mark.parametrize("way", ["argument", "variable"])
def test_tasks_that_change_nothing_share_one_trace(one, define, call, way, tmp_path):
    code = defined(define, WRITES[0], call, log=(log := TraceLog(tmp_path)))
    task = as_task(one, code, way)
    assert {*(one.submit(task, 1).result() for _ in range(3)), *one.map(task, [1] * 3)} == {10}
    log.assert_once_per_process()


@pytest.mark.parametrize("size", [20_000, 200_000])
@pytest.mark.parametrize("way", ["argument", "variable"])
def test_a_large_array_gives_the_right_value_or_an_error(one, define, size, way):
    code = defined(define, WRITES[-1], size=size)
    exec(
        "def at_once(model, value): np.multiply(model.weights, value, model.weights); return read(model)",
        vars(code),
    )
    task = as_task(one, code, way)
    assert one.submit(task, 1).result() == 10
    first = one.submit(task, 2)
    assert "cannot be trusted" in str(first.exception()) if first.exception() else first.result() == 20
    assert [one.submit(task, each).result() for each in VALUES] == EXPECTED
    model = code.Model()
    assert [one.submit(code.at_once, model, each).result() for each in VALUES] == EXPECTED


CLOSURES = """
    import jax, numpy as np
    from unittest import mock
    def make():
        rate, table = 1, {"rate": 1}
        def set_rate(value):
            nonlocal rate
            rate = value
        return set_rate, table, jax.jit(lambda x: x * rate * table["rate"])
    set_rate, TABLE, energy = make()
    SCALE, MADE = 1, None
    def scaled(x): return x * SCALE * TABLE["rate"]
    kept = jax.checkpoint(scaled)
    def by_setter(value, _):
        set_rate(value)
        return int(energy(10))
    def by_argument(value, table):
        table["rate"] = value
        return int(energy(10))
    def by_globals(value, _):
        with mock.patch.dict(globals(), SCALE=value):
            return int(kept(10))
    def in_a_fill(value, _):
        global MADE
        if MADE is None:
            MADE = jax.jit(scaled)
        with mock.patch.dict(TABLE, rate=value):
            return int(MADE(10))
"""


@pytest.mark.parametrize("task", ["by_setter", "by_argument", "by_globals", "in_a_fill"])
def test_variables_and_closures(one, define, task):
    code = define(CLOSURES)
    assert [one.submit(getattr(code, task), each, code.TABLE).result() for each in VALUES] == EXPECTED


@pytest.mark.parametrize("held", ["whole", "row", "overlapping"])
def test_a_view_of_an_array_that_a_jit_has_captured(one, held):
    grid = np.ones((3, 2))
    captured, given = {
        "whole": (grid, grid[1]),
        "row": (grid[1:2], grid.reshape(-1)[2:]),
        "overlapping": (grid[:2], grid.reshape(-1)[2:]),
    }[held]
    energy = jax.jit(lambda: 10 * captured.max())

    def task(value, array):
        array[0] = value
        return int(energy())

    assert [one.submit(task, each, given).result() for each in VALUES] == EXPECTED
    assert list(one.map(task, VALUES, [given] * 4)) == EXPECTED


def test_arrays_in_a_partial_and_in_a_tuple(one):
    first, second, third = np.ones(20_000), np.ones(20_000), np.ones(20_000)
    energy = jax.jit(
        functools.partial(lambda a, pair: a[0] * pair[0][0] * pair[1][0], first, (second, third))
    )

    def task(a, b, c, value):
        a[0], b[0], c[0] = value, 5, 2
        return int(energy())

    assert [one.submit(task, first, second, third, each).result() for each in VALUES] == EXPECTED


def test_a_thread_that_the_task_starts(one, define):
    code = defined(define, WRITES[0])
    exec(
        "import concurrent.futures\n"
        "def read(model):\n"
        "    with concurrent.futures.ThreadPoolExecutor(1) as thread:\n"
        "        return int(thread.submit(model.step, 10.0).result())",
        vars(code),
    )
    model = code.Model()
    assert [one.submit(code.task, model, each).result() for each in VALUES] == EXPECTED


@pytest.fixture(scope="module")
def threads():
    with opened("dask", 1, threads=3) as ex:
        yield ex


AT_ONCE = """
    import time, jax
    from unittest import mock
    SCALE = 1
    class Model:
        def __init__(self): self.rate, self.step = 1, jax.jit(self.plain)
        def plain(self, x): return x * self.rate * SCALE
    def read(model):
        found = set()
        for size in range(1, 4):
            found.add(int(model.step(jax.numpy.full(size, 10))[0]))
            time.sleep(0.01)
        return found
    def by_attribute(model, value):
        model.rate = value
        return read(model)
    def by_variable(model, value):
        global SCALE
        SCALE = value
        return read(model)
    def by_patch(model, value):
        with mock.patch.object(model, "rate", value):
            return read(model)
"""


@pytest.mark.parametrize("write", slow_after_the_first(["by_attribute", "by_variable", "by_patch"]))
def test_tasks_on_other_threads_do_not_see_the_change(threads, define, write):
    code = define(AT_ONCE)
    model, values = code.Model(), [1, 2, 1, 3, 4, 1] * 2
    calls = [(code.read, model) if each == 1 else (getattr(code, write), model, each) for each in values]
    for future, value in zip([threads.submit(*each) for each in calls], values, strict=True):
        if write == "by_patch" and value != 1 and future.exception():
            assert "while another task was using that jit" in str(future.exception())
        else:
            assert future.result() == {10 * value}
