import functools
import gc
import json
import os
import re
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import probes
import pytest
from checks import on_every_worker, run_script, until
from engines import PROCESS_BACKENDS, opened
from probes import TraceLog

import safeexec

pytestmark = pytest.mark.slow_on("spawn")

X = np.ones(3, np.float32)


def terms(log, count):
    def term(x, index):
        log(index)
        return jnp.sum(x) * (index + 0.5)

    return [jax.jit(jax.value_and_grad(functools.partial(term, index=i))) for i in range(count)]


def step(ex, programs):
    return [float(future.result()[0]) for future in [ex.submit(program, X) for program in programs]]


@pytest.mark.slow_on("dask")
@pytest.mark.parametrize("backend", [*PROCESS_BACKENDS, "thread"])
def test_a_hundred_steps(backend, tmp_path):
    log = TraceLog(tmp_path)
    programs = terms(log, 4)
    with opened(backend) as ex:
        assert step(ex, programs) == [1.5, 4.5, 7.5, 10.5]
        first = ex.stats()
        for _ in range(99):
            assert step(ex, programs) == [1.5, 4.5, 7.5, 10.5]
        last = ex.stats()
    log.assert_once_per_process()
    assert last.tasks - first.tasks == 396
    assert last.traces == log.counts().total()
    assert last.traces == first.traces or backend in ("loky", "spawn")
    assert first.compiles == last.compiles == 4
    assert last.bytes_sent - first.bytes_sent < 396 * 700


def test_workers_that_meet_a_program_at_once_compile_it_once(remote, tmp_path):
    log = TraceLog(tmp_path)
    program = jax.jit(lambda x: log() or x * 1234.5)
    before = remote.stats()
    on_every_worker(remote, lambda: program(X), tmp_path)
    after = remote.stats()
    assert after.traces - before.traces == len(log.counts()) == 2
    assert after.compiles - before.compiles == 1


def test_equal_jits_made_afresh_are_one_program(remote, tmp_path):
    log = TraceLog(tmp_path)
    for _ in range(6):
        assert step(remote, terms(log, 1)) == [1.5]
    log.assert_once_per_process()


def test_an_inner_jit_is_shared_by_the_programs_that_call_it(remote, tmp_path):
    log = TraceLog(tmp_path)
    inner = jax.jit(lambda x: log() or x + 1)
    for n in range(4):
        assert remote.submit(jax.jit(lambda x, n=n: n * inner(x)), 1.0).result() == 2 * n
    log.assert_once_per_process()


@pytest.mark.parametrize("form", ["function", "partial", "object", "scan", "memoised", "static"])
def test_jit_made_inside_the_task(ex, form, tmp_path):
    log, weights = TraceLog(tmp_path), np.float32([2])

    def double(x):
        log()
        return weights[0] * x

    class Doubler:
        def __call__(self, x):
            return double(x)

    def body(carry, _):
        return double(carry), None

    bound, doubler = functools.partial(double), Doubler()
    memoised = functools.cache(lambda: jax.jit(lambda x: double(x)))
    apply = jax.jit(lambda f, x: f(x), static_argnums=0)
    run = {
        "function": lambda x: jax.jit(double)(x),
        "partial": lambda x: jax.jit(bound)(x),
        "object": lambda x: jax.jit(doubler)(x),
        "scan": lambda x: jax.lax.scan(body, x, length=1)[0],
        "memoised": lambda x: memoised()(x),
        "static": lambda x: apply(doubler, x),
    }[form]
    assert [ex.submit(lambda x=x: run(np.float32(x))).result() for x in range(6)] == [0, 2, 4, 6, 8, 10]
    log.assert_once_per_process()


def test_threads_of_one_dask_worker_share_a_trace(tmp_path):
    path = str(tmp_path)

    def double(x):
        TraceLog(path)()
        return 2 * x

    with opened("dask", workers=1, threads=2) as ex:
        assert on_every_worker(ex, lambda: float(jax.jit(double)(1.0)), tmp_path) == [2, 2]
    assert TraceLog(path).counts().total() == 1


@pytest.mark.parametrize("under_jit", [True, False])
def test_a_large_constant_crosses_once_per_worker(remote, under_jit):
    table = np.random.default_rng(under_jit).random(500_000, np.float32)
    functions = [lambda i, n=n: n * jnp.asarray(table)[i] for n in range(3)]
    functions = list(map(jax.jit, functions)) if under_jit else functions
    before = remote.stats().bytes_sent
    futures = [remote.submit(function, i) for i in range(4) for function in functions]
    assert [future.result() for future in futures] == [n * table[i] for i in range(4) for n in range(3)]
    assert table.nbytes < remote.stats().bytes_sent - before < 2.1 * table.nbytes


def test_a_program_stays_with_its_worker_but_none_idles_under_load(tmp_path):
    double = jax.jit(lambda x: 2 * x)

    def task(name=None):
        double(1.0)
        return probes.hold(tmp_path, name, os.getpid()) if name else os.getpid()

    with safeexec.pool(2) as ex:
        assert len({ex.submit(task).result() for _ in range(10)}) == 1
        assert len(set(on_every_worker(ex, task, tmp_path))) == 2


def test_a_new_combination_of_programs_goes_to_the_worker_that_has_part_of_it(tmp_path):
    log = TraceLog(tmp_path)
    known = terms(log, 2)
    with safeexec.pool(2) as ex:
        step(ex, known)
        for n, index in enumerate([1, 1, 0, 0, 1]):
            new = jax.jit(lambda x, n=n: x + n)
            result = ex.submit(lambda f, g: g(f(X)[0]), known[index], new).result()
            assert result == 3 * (index + 0.5) + n
    assert log.counts().total() == 2


def test_an_idle_worker_takes_over_from_a_holder_that_stays_busy(tmp_path):
    first, second, third = terms(TraceLog(tmp_path), 3)
    with safeexec.pool(2) as ex:
        step(ex, [first]), step(ex, [second]), step(ex, [third])
        blocked = ex.submit(lambda: probes.hold(tmp_path, "a", first(X)))
        until(lambda: probes.holders(tmp_path))
        assert step(ex, [first, second, third]) == [1.5, 4.5, 7.5]
        assert not blocked.done()
        probes.release(tmp_path)


@pytest.mark.slow
def test_loky_keeps_a_worker_that_has_grown():
    def grow():
        probes.ballast = [*getattr(probes, "ballast", ()), np.ones(25_000_000)]
        time.sleep(0.6)  # loky looks once a second
        return os.getpid()

    with opened("loky", workers=1) as ex:
        assert len({ex.submit(grow).result() for _ in range(5)}) == 1


def test_stats_say_why_and_where():
    power = jax.jit(lambda x, n: x**n, static_argnums=1)
    with safeexec.pool(1) as ex:
        for args in [(X, 2), (X, 2), (X[:2], 2), (X[:2], 3)]:
            ex.submit(power, *args).result()
        with jax.default_matmul_precision("highest"), jax.enable_x64(True):
            ex.submit(power, np.ones(2), 3).result()
        stats = ex.stats()
    assert (stats.tasks, stats.traces, stats.compiles) == (5, 4, 4)
    reasons = [entry.reason for entry in stats.compile_log]
    assert reasons[:3] == [
        "first call",
        "argument x changed from float32[3] to float32[2]",
        "static argument n changed from 2 to 3",
    ]
    assert "jax_enable_x64 changed from False to True" in reasons[3]
    assert all(reason in str(stats) for reason in reasons)
    plain = json.loads(json.dumps(stats.to_dict()))
    for table in ("workers", "programs"):
        (row,) = plain[table].values()
        assert row == {name: plain[name] for name in row}
        assert (
            min(row[name] for name in ("bytes_sent", "queue_seconds", "compile_seconds", "run_seconds")) > 0
        )


@pytest.mark.parametrize("backend", ["pool", "thread"])
def test_one_warning_says_what_keeps_changing(backend):
    by_shape = jax.jit(lambda x: x + 1)
    by_static = jax.jit(lambda x, n: x + n, static_argnums=1)
    with opened(backend, workers=1) as ex, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(3):
            ex.submit(by_shape, np.ones(n)).result()
        assert caught == []
        for n in range(12):
            ex.submit(by_shape, np.ones(n)).result()
            ex.submit(by_static, 1.0, n).result()
            ex.submit(jax.jit(lambda x, n=n: x * n), 1.0).result()
            ex.submit(lambda: jax.jit(lambda x: -x)(1.0)).result()
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 4
    for cause in (
        "argument x changed",
        "static argument n changed",
        "captured value n changed",
        "new object",
    ):
        assert sum(cause in message for message in messages) == 1


def test_an_evicted_jit_is_given_as_the_reason():
    double = jax.jit(lambda x: 2 * x)
    with safeexec.pool(1) as ex, pytest.warns(safeexec.SafeExecWarning, match="or was evicted"):  # noqa: PT031
        for _ in range(6):
            assert ex.submit(double, 1.0).result() == 2
            ex.submit(lambda: probes.evict() or gc.collect()).result()
    assert ex.stats().traces == 6


def test_work_that_does_not_repeat_is_not_called_a_repeat():
    import equinox as eqx

    sizes = jax.jit(lambda x: x + 1)

    def task(number):
        eager = [jnp.broadcast_to(1.0, (n,)) * 2 for n in range(1, 7)]
        return sum(sizes(x).sum() for x in eager) + eqx.filter_jit(jnp.multiply)(X, number).sum()

    with safeexec.pool(1) as ex, warnings.catch_warnings(action="error"):
        for number in (2.0, 2.0, 3.0):
            ex.submit(task, number).result()
    reasons = [entry.reason for entry in ex.stats().compile_log]
    assert not [reason for reason in reasons if "new object" in reason or "absent" in reason]
    assert re.fullmatch(r"static argument \S+ changed from 2.0 to 3.0", reasons[-1])


def test_lazy_imports_do_not_void_earlier_traces(tmp_path):
    script = """
        import jax, safeexec
        traces = []
        local, remote = jax.jit(lambda x: traces.append(x) or x), jax.jit(lambda x: -x)
        local(1)
        with safeexec.pool(1) as ex:
            ex.submit(remote, 1).result()
            ex.submit(lambda: __import__("jax.extend") and None).result()
            ex.submit(remote, 1).result()
        safeexec.freeze(remote, 1)(1)
        local(1)
        print(len(traces), ex.stats().traces)
    """
    assert run_script(script, tmp_path).split() == ["1", "1"]
