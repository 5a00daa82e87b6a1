"""What is sent gives the same answer as the local call."""

import dataclasses
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from checks import assert_same, run_script, until
from samples import SAMPLES, X
from tracing import traced_once_per_worker

import safeexec

pytestmark = pytest.mark.slow_on("spawn")

SCALE = 2.0
SEEN = []


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow_on("loky")
@pytest.mark.slow_on(
    "numba_functions", "flax_linen_module", "flax_nnx_module", "equinox_module", unless="pool"
)
def test_same_answer_and_no_second_trace(ex, name):
    function, *args = SAMPLES[name]()
    with traced_once_per_worker(ex) as submit:
        results = [submit(function, *args) for _ in range(5)]
    for result in results:
        assert_same(result, function(*args))


def test_jit_options_arrive(remote):
    def donates(jitted):
        x = jnp.ones(3) + 1
        jitted(x)
        return x.is_deleted()

    assert remote.submit(donates, jax.jit(lambda x: 2 * x, donate_argnums=0)).result()
    assert not remote.submit(donates, jax.jit(lambda x: 2 * x)).result()
    unknown = jax.jit(lambda x: x, compiler_options={"no_such_option": True})
    assert "no_such_option" in str(remote.submit(unknown, 1.0).exception())


def test_jit_as_a_result(remote):
    jitted = remote.submit(lambda n: {"f": jax.jit(lambda x, k: n * x**k, static_argnums=1)}, 3).result()["f"]
    assert type(jitted) is type(jax.jit(abs))
    assert jitted(2.0, 2) == 12


def test_ahead_of_time_objects(remote):
    matrix = np.float32([[2, 1], [1, 3]])
    lowered = jax.jit(lambda x: {"r": jnp.linalg.qr(x + matrix)[1]}).lower(matrix)
    compiled = lowered.compile()
    before = remote.stats().compiles
    assert_same(remote.submit(compiled, matrix).result(), compiled(matrix))
    assert_same(remote.submit(lambda low: low.compile()(matrix), lowered).result(), compiled(matrix))
    assert remote.stats().compiles == before


def test_executables_come_back_from_workers(pool):
    def compile_there():
        return jax.jit(lambda x: jnp.sin(x) * 3 + x).lower(X).compile()

    for _ in range(3):
        compiled, expected = pool.submit(compile_there).result(), compile_there()(X)
        there, returned = pool.submit(lambda given: (given(X), given), compiled).result()
        assert_same([compiled(X), there, returned(X)], [expected] * 3)


def test_executable_with_a_callback_says_to_send_the_jit(pool):
    compiled = jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(X).compile()
    with pytest.raises(safeexec.SafeExecError, match="Send the jit"):
        pool.submit(compiled, X).result()


def test_rebinding_reaches_a_jit_that_was_already_sent(remote, monkeypatch):
    offset = 1.0

    def helper(x):
        return SCALE * x

    inner = jax.jit(lambda x: helper(x) + offset)
    outer = jax.jit(lambda x: inner(x))
    assert remote.submit(outer, 1.0).result() == 3
    offset = 2.0
    assert remote.submit(outer, 1.0).result() == 4
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    assert remote.submit(outer, 1.0).result() == 12


def test_what_is_not_under_a_jit_is_read_afresh(remote):
    class Shift:
        by = 1.0

        def __call__(self, x):
            return jax.jit(scaled)(x) + self.by

    weights = np.ones(100_000, np.float32)

    def scaled(x):
        return x * weights.sum()

    shift = Shift()
    assert remote.submit(shift, 1.0).result() == 100_001
    Shift.by = 2.0
    assert remote.submit(shift, 1.0).result() == 100_002
    shift.by, weights[54_321] = 3.0, 11
    assert remote.submit(shift, 1.0).result() == 100_013


def test_no_task_sees_the_changes_of_another(remote):
    class Counter:
        total = 0

    large, double = np.zeros(100_000), jax.jit(lambda x: 2 * x)

    def task(x):
        global FRESH_NAME
        seen = "FRESH_NAME" in globals(), hasattr(task, "mark"), hasattr(Counter, "mark")
        FRESH_NAME = task.mark = Counter.mark = 1
        SEEN.append(x)
        Counter.total += 1
        large[0] += 1
        double(np.ones(x % 3))
        return len(SEEN), Counter.total, float(large[0]), any(seen)

    assert {remote.submit(task, x).result() for x in range(6)} == {(1, 1, 1.0, False)}
    assert set(remote.map(task, range(100))) == {(1, 1, 1.0, False)}


def test_a_trace_made_after_a_change_is_not_reused(remote):
    class Model:
        scale = None

        def apply(self, x):
            return self.scale * x

    Model.apply = jax.jit(Model.apply, static_argnums=0)

    def task(model, scale):
        model.scale = scale
        return float(model.apply(1.0))

    model = Model()
    assert [remote.submit(task, model, scale).result() for scale in range(4)] == [0, 1, 2, 3]


def test_a_trace_made_after_a_change_to_one_entry_of_a_large_array_is_not_reused(pool):
    table = np.zeros(100_000, np.float32)

    def total(x):
        return x + table.sum()

    def task(value):
        table[54_321] = value
        return float(jax.jit(total)(0.0))

    assert [pool.submit(task, value).result() for value in (1, 2, 0)] == [1, 2, 0]


def test_sharing_within_a_task_survives(remote):
    shared = []
    assert remote.submit(lambda other: other is shared, shared).result()
    twins = [lambda: 1 for _ in range(2)]
    assert remote.submit(lambda pair: pair[0] is not pair[1], twins).result()


def test_a_result_leaves_the_drivers_class_alone(ex, tmp_path):
    class Settings:
        level = 1

        def read(self):
            return SCALE

    method = Settings.read
    future = ex.submit(probes.hold, tmp_path, "a", Settings())
    until(lambda: probes.holders(tmp_path))
    Settings.level = 5
    probes.release(tmp_path)
    assert type(future.result()) is Settings
    assert (Settings.level, Settings.read) == (5, method)


def test_a_class_made_by_the_task_comes_back(remote):
    def task():
        @dataclasses.dataclass
        class Made:
            value: int = 3

        return Made(), Made(4)

    first, second = remote.submit(task).result()
    assert type(first) is type(second)
    assert dataclasses.replace(first, value=4) == second


@pytest.mark.parametrize("size", [10, 30_000, 400_000])
def test_arrays_are_copied_at_submit_and_arrive_as_they_were(remote, size):
    base = np.arange(size * 2.0).reshape(2, size)
    frozen = base.copy()
    frozen.flags.writeable = False
    arrays = [base, base.T, base[:, ::2], frozen, base.astype(jnp.bfloat16), base.astype("datetime64[s]")]
    expected = [array.copy() for array in arrays]

    def task(arrays):
        arrays[0][0, 0] += 1
        return arrays

    future = remote.submit(task, arrays)
    base[:] = -1
    for view in expected[:3]:
        view[0, 0] += 1
    for result, array in zip(future.result(), expected, strict=True):
        assert result.dtype == array.dtype
        assert np.array_equal(result, array)
    assert [result.flags.writeable for result in future.result()[:4]] == [True, True, True, False]


def test_registered_reducer_serves_arguments_and_results(remote):
    class Guarded:
        def __init__(self, value):
            self.value, self.lock = value, threading.Lock()

    assert isinstance(remote.submit(probes.identity, Guarded(1)).exception(), safeexec.SafeExecError)
    safeexec.register_reducer(Guarded, lambda guarded: (Guarded, (guarded.value,)))
    result = remote.submit(lambda guarded: Guarded(guarded.value + 1), Guarded(1)).result()
    assert (type(result), result.value) == (Guarded, 2)
    assert safeexec.loads(safeexec.dumps(result)).value == 2


def test_spawn_pool_inside_a_task(ex):
    def task():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as inner:
            return inner.submit(abs, -2).result()

    assert ex.submit(task).result() == 2


def test_a_script_without_a_main_guard(tmp_path):
    output = run_script(
        """
        import collections, fractions, sys, xml.dom.minidom
        import safeexec
        assert not {"jax", "dask", "distributed", "quimb", "numpy"} & set(sys.modules)
        import psutil, threading
        assert (psutil.Process().children(), threading.active_count()) == ([], 1)
        import jax
        print("top level")
        jax.tree_util.register_pytree_node(
            collections.deque, lambda d: (list(d), None), lambda _, items: collections.deque(items)
        )
        with safeexec.pool(1) as ex:
            print(ex.submit(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName).result())
            print(ex.submit(lambda: "jax" in sys.modules).result())
            print(*ex.submit(jax.jit(lambda d: jax.tree.map(abs, d)), collections.deque([-1, -2])).result())
        """,
        tmp_path,
    )
    assert output.splitlines() == ["top level", "a", "False", "1 2"]
