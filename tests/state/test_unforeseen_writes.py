"""A jit sees what its task changes in a way that no bytecode shows, and later tasks do not."""

import functools
import operator

import jax
import numpy as np
import pytest
from checks import until
from engines import opened
from probes import TraceLog, holders, release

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
            x = x * self.options.rate * self.table["rate"] * (x * self.weights)[0] / x * int(self.flags.prog)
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


LATER = """
    import operator, jax, numpy as np
    from unittest import mock
    TABLE, PAIR = {"rate": 1}, (np.ones(2), 0)
    energy, other = jax.jit(lambda x: x * TABLE["rate"]), jax.jit(lambda x: -x * TABLE["rate"])
    total = jax.jit(lambda x: (x * PAIR[0]).sum())
    def read(_=None): return int(energy(10)), int(other(10)), int(total(5))
    def between(value):
        first = int(energy(10))
        with mock.patch.dict(TABLE, rate=value):
            second = int(energy(10)), int(other(10))
        return first, *second, int(energy(10))
    def for_a_while(value):
        list(map(operator.imul, PAIR[:1], [value]))
        try:
            return int(total(5))
        finally:
            list(map(operator.itruediv, PAIR[:1], [value]))
    def by_name(value):
        PAIR[0][...] = value
        return int(total(5))
"""


def test_a_jit_that_was_called_before_the_change_keeps_its_trace_as_in_a_local_call(one, define):
    code, local = define(LATER), define(LATER).between(2)
    found = [one.submit(*each).result() for each in [(code.between, 2), (code.read,)] * 2]
    assert found == [local, (10, -10, 10)] * 2
    assert local == (10, 10, -20, 10)


def test_a_map_on_a_worker_that_has_no_trace_yet(one, define):
    assert list(one.map(as_task(one, defined(define, WRITES[0]), "variable"), VALUES)) == EXPECTED


@pytest.mark.parametrize("write", ["for_a_while", "by_name"])
@pytest.mark.parametrize("where", ["one", "threads"])
def test_jax_does_not_go_on_with_its_copy_of_an_array(request, define, where, write):
    code, ex = define(LATER), request.getfixturevalue(where)
    for value in (2, 1, 3):
        assert [ex.submit(code.read).result()[2], ex.submit(getattr(code, write), value).result()] == [
            10,
            10 * value,
        ]


INDIRECT = """
    import functools, jax, types
    from unittest import mock
    TABLE = {"rate": 1}
    class Term:
        def __init__(self, options): self.rate = options.rate
        def energy(self, x): return x * self.rate
    class Layer:
        def __call__(self, x): return x * TABLE["rate"]
    class Model:
        factor = 1
        def __init__(self):
            self.rate, self.options, self.seen = 1, types.SimpleNamespace(rate=1), 0
            self.step = jax.jit(lambda x: READ)
        def __matmul__(self, x): return x * self.rate
        @classmethod
        def scaled(cls, x): return x * cls.factor
        def note(self, x): self.seen = int(x)
    def task(model, value):
        with mock.patch.object(model, "rate", value), mock.patch.object(model.options, "rate", value):
            with mock.patch.object(Model, "factor", value), mock.patch.dict(TABLE, rate=value):
                return int(model.step(10))
    def called_back(model, value):
        model.step(10 * value)
        jax.effects_barrier()
        return model.seen
"""


@pytest.mark.parametrize("read", ["Term(self.options).energy(x)", "Layer()(x)", "self @ x", "self.scaled(x)"])
def test_reads_that_no_path_shows(one, define, read):
    code = define(INDIRECT.replace("READ", read))
    model = code.Model()
    assert [one.submit(code.task, model, each).result() for each in VALUES] == EXPECTED


def test_a_callback_writes_to_the_tasks_object(one, define):
    code = define(INDIRECT.replace("READ", "jax.debug.callback(self.note, x)"))
    model = code.Model()
    assert [one.submit(code.called_back, model, each).result() for each in VALUES] == EXPECTED


def test_an_equal_value_and_an_array_of_objects_cost_no_trace(one, tmp_path):
    log, table = TraceLog(tmp_path), {"rate": jax.numpy.ones(()), "names": np.array(["a", None])}
    energy = jax.jit(lambda: (log(), table["rate"] * len(table["names"]))[1])

    def task(table):
        list(map(operator.ior, [table], [{"rate": table["rate"] + 0}]))
        return int(energy())

    assert [one.submit(task, table).result() for _ in range(3)] == [2] * 3
    log.assert_once_per_process()


GIVEN = """
    import functools, typing, jax
    from unittest import mock
    TABLE = {"rate": 1, "seed": 0}
    class Model(typing.NamedTuple):
        weight: float
        def __call__(self, x): return self.weight * x * TABLE["rate"]
        def rate(self): return TABLE["rate"]
    def scaled(x): return x * TABLE["rate"]
    step = jax.jit(lambda given, x: USE)
    def read(_=None): return int(step(ARGUMENT, 10))
    def task(value):
        TABLE["rate"] = value
        return read()
    def patched(value):
        with mock.patch.dict(TABLE, rate=value):
            return read()
"""


@pytest.mark.parametrize(
    ("use", "argument"),
    [
        ("given(x)", "Model(1)"),
        ("x * given.rate()", "Model(1)"),
        ("given(x)", "jax.tree_util.Partial(scaled)"),
    ],
)
def test_code_that_a_jit_is_given_as_an_argument(one, define, use, argument):
    code = define(GIVEN.replace("USE", use).replace("ARGUMENT", argument))
    assert list(one.map(code.task, [2, 3, 1])) == [20, 30, 10]
    assert [one.submit(code.patched, each).result() for each in VALUES] == EXPECTED
    for code.TABLE["rate"] in (1, 5, 6):
        assert one.submit(code.read).result() == 10 * code.TABLE["rate"]


def test_what_such_code_does_not_read_costs_no_trace(one, define):
    code = define(GIVEN.replace("USE", "given(x)").replace("ARGUMENT", "Model(1)"))
    assert one.submit(code.read).result() == 10
    before = one.stats().traces
    for code.TABLE["seed"] in range(3):
        assert list(one.map(code.read, range(2))) == [10, 10]
    assert one.stats().traces == before


SWEPT = """
    import enum, functools, typing, jax, numpy as np
    class Mode(enum.Enum):
        ONE, TWO = 1, 2
    def times(factor): return lambda x, factor=factor: x * factor
    OPTION, TABLE = FIRST, np.ones(20_000)
    class Model(typing.NamedTuple):
        weight: float
        def __call__(self, x): return USE
    step = jax.jit(lambda model, x: model(x))
    def read(): return float(step(Model(1), 2.0))
    def fill(value):
        TABLE[:] = value
        return read()
"""


@pytest.mark.parametrize(
    ("use", "first", "second"),
    [
        ("OPTION(x)", "jax.nn.relu", "jax.nn.silu"),
        ("OPTION(x)", "jax.numpy.sin", "jax.numpy.cos"),
        ("OPTION(x)", "functools.partial(jax.numpy.add, 1)", "functools.partial(jax.numpy.add, 2)"),
        ("OPTION(x)", "times(1)", "times(2)"),
        ("x * (OPTION is Mode.TWO)", "Mode.ONE", "Mode.TWO"),
    ],
)
def test_a_sweep_of_what_a_models_method_reads(one, define, use, first, second):
    code = define(SWEPT.replace("USE", use).replace("FIRST", first))
    for each in (first, second, first):
        code.OPTION = eval(each, vars(code))
        assert one.submit(code.read).result() == pytest.approx(float(code.Model(1)(2.0)))


def test_a_large_array_that_a_models_method_reads(one, define):
    code = define(SWEPT.replace("USE", "(x * TABLE)[0]").replace("FIRST", "None"))
    found = [
        one.submit(*each).result() for each in ((code.fill, 3), (code.read,), (code.fill, 4), (code.read,))
    ]
    code.TABLE[0] = 5
    assert [*found, one.submit(code.read).result()] == [6, 2, 8, 2, 10]


@pytest.mark.parametrize("step", ["step", "jax.jit(lambda _, x: x * int(os.environ['RATE']))"])
def test_an_environment_variable_that_a_trace_reads(one, define, monkeypatch, step):
    text = SWEPT.replace("USE", "x * int(os.environ['RATE'])").replace("FIRST", "None")
    code = define(f"{text}    import os\n    step = {step}")
    for rate in (1, 2):
        monkeypatch.setenv("RATE", str(rate))
        assert one.submit(code.read).result() == 2 * rate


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


def test_a_hidden_write_to_a_modules_variable_fails_the_tasks_that_it_overlaps(threads, own, tmp_path):
    code = own.load(
        "shared",
        """
        import operator, probes, time
        TABLE = {"rate": 1}
        def task(value, at):
            probes.hold(at, str(value))
            list(map(operator.ior, [TABLE], [{"rate": value}]))
            time.sleep(0.2)
            return TABLE["rate"]
        def read(): return TABLE["rate"]
        """,
    )
    futures = [threads.submit(code.task, each, tmp_path) for each in (2, 3)]
    until(lambda: len(holders(tmp_path)) == 2)
    release(tmp_path)
    assert all("while others were using it" in str(each.exception()) for each in futures)
    futures = [threads.submit(code.task, each, tmp_path) for each in (2, 3, 4)]
    assert [*(each.result() for each in futures), threads.submit(code.read).result()] == [2, 3, 4, 1]


SHARED_OBJECTS = """
    import argparse, dataclasses, time, probes
    class Net:
        def __init__(self): self.rate = 1
        def __call__(self): return self.rate
    @dataclasses.dataclass
    class Options:
        rate: int = 1
    NET, PARSER, OPTIONS = Net(), argparse.Namespace(rate=1), Options()
    def by_attribute(value):
        NET.rate = value
        time.sleep(0.03)
        return NET()
    def by_method(value):
        PARSER.__init__(rate=value)
        time.sleep(0.03)
        return PARSER.rate
    def read(name, at):
        probes.hold(at, name)
        return OPTIONS.rate
"""


def test_tasks_that_write_to_a_modules_object_take_turns_and_others_do_not(threads, own, tmp_path):
    code = own.load("shared", SHARED_OBJECTS)
    for task in (code.by_attribute, code.by_method):
        assert [each.result() for each in [threads.submit(task, n) for n in (2, 3, 4)]] == [2, 3, 4]
    futures = [threads.submit(code.read, name, tmp_path) for name in "abc"]
    until(lambda: len(holders(tmp_path)) == 3)
    release(tmp_path)
    assert [each.result() for each in futures] == [1, 1, 1]
