"""What a worker keeps for functions that travel by value, and for a script that made the pool."""

import functools
import os

import jax
import pytest
from checks import run_script, until
from engines import opened
from probes import TraceLog, holders, release

import safeexec

MODEL = None
INDEX = {}
PATH, SCALE, COUNT = "first", 1, 0


@pytest.fixture(scope="module")
def single():
    with safeexec.pool(1, cache=False) as ex:
        yield ex


def loads(log):
    return sum(log.counts().values())


def test_a_lazily_set_global_lasts_until_what_it_came_from_changes(single, tmp_path, monkeypatch):
    log = TraceLog(tmp_path)

    def task(x):
        global MODEL
        if MODEL is None:
            log()
            MODEL = len(PATH)
            INDEX["size"] = MODEL
        return SCALE * x * MODEL + INDEX["size"]

    assert [single.submit(task, 1).result() for _ in range(3)] == [10] * 3
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert (list(single.map(task, [1, 2])), loads(log)) == ([15, 25], 2)
    monkeypatch.setitem(globals(), "PATH", "second")
    assert (list(single.map(task, [1, 2])), loads(log)) == ([18, 30], 3)
    monkeypatch.setitem(globals(), "MODEL", 100)
    monkeypatch.setitem(INDEX, "size", 1)
    assert (single.submit(task, 1).result(), loads(log)) == (201, 3)


def test_jits_see_a_lazily_set_global_and_never_an_old_one(single, tmp_path, monkeypatch):
    log, sent = TraceLog(tmp_path), jax.jit(lambda x: MODEL * x)

    def plain(x):
        return MODEL * x

    def task():
        global MODEL
        if MODEL is None:
            log()
            MODEL = 10 * len(PATH)
        return int(sent(1)), int(jax.jit(plain)(1))

    for path, expected in (("first", 50), ("second", 60)):
        monkeypatch.setitem(globals(), "PATH", path)
        assert [single.submit(task).result() for _ in range(4)] == [(expected, expected)] * 4
    assert loads(log) == 2


def test_no_task_skips_work_whose_effects_are_gone(single):
    class Registry:
        size = 0

    def with_a_class():
        global MODEL
        if MODEL is None:
            MODEL = Registry.size = 3
        return Registry.size

    def with_a_counter():
        global COUNT
        COUNT += 1
        return COUNT

    for task, expected in ((with_a_class, 3), (with_a_counter, 1)):
        assert [single.submit(task).result() for _ in range(3)] == [expected] * 3


@pytest.mark.slow_on("spawn", "loky", "dask")
@pytest.mark.parametrize("maxsize", [None, 4])
def test_a_cache_keeps_its_entries_until_it_is_cleared_or_outdated(remote, tmp_path, maxsize):
    log, offset = TraceLog(tmp_path), 0

    @functools.lru_cache(maxsize)
    def data(name):
        log(name)
        return offset + len(name)

    def run():
        results = [remote.submit(lambda n=n: (os.getpid(), data("abc"))).result() for n in range(6)]
        assert loads(log) == len({pid for pid, _ in results})
        log.path.write_text("")
        return {value for _, value in results}

    assert run() == {3}
    data.cache_clear()
    assert run() == {3}
    offset = 1
    assert run() == {4}


@pytest.mark.slow_on("spawn")
@pytest.mark.slow_on("forkserver", "fork", "multiprocessing")
@pytest.mark.parametrize("backend", ["pool", "spawn", "loky", "forkserver", "fork", "multiprocessing"])
def test_globals_set_by_an_initializer(backend, tmp_path):
    script = """
        import sys
        from engines import opened

        table, scale, state, label = None, 1, {"size": 0}, ["top"]

        class Context:
            depth, items = 0, []

        def fill(value):
            Context.depth, Context.added = 4, 5
            Context.items.append(6)
            state["size"] = value + len(label)

        def initialise(value):
            global table, scale, unbound
            table, scale, unbound = value, 2, 3
            fill(value)

        def read():
            return table, scale, unbound, state["size"], *label, Context.depth, Context.added, *Context.items

        if __name__ == "__main__":
            label[0] = "main"
            with opened(sys.argv[1], 1, initializer=initialise, initargs=(100,)) as ex:
                print(*ex.submit(read).result())
                scale, state["size"], Context.depth = 7, 8, 9
                print(*ex.submit(read).result())
                if sys.argv[1] in ("pool", "spawn"):
                    import jax
                    print(ex.submit(jax.jit(lambda x: table * x + scale), 2).result())
    """
    expected = ["100 2 3 101 main 4 5 6", "100 7 3 8 main 9 5 6"] + ["207"] * (backend in ("pool", "spawn"))
    assert run_script(script, tmp_path, backend).splitlines() == expected


def test_a_class_attribute_is_the_drivers_on_a_worker_that_has_a_jit_and_on_one_that_has_not(one, own):
    code = own.define(
        "script",
        """
        import jax
        class Options:
            rate = 1
        scaled = jax.jit(lambda x: x * Options.rate)
        def first(): return Options.rate, int(scaled(1))
        def last(): return int(scaled(1)), Options.rate
        """,
    )
    for code.Options.rate in (1, 2):
        assert {one.submit(each).result() for each in (code.first, code.last)} == {(code.Options.rate,) * 2}


CLASSES = """
    import time, numpy as np, probes
    SCALE, CONFIG, RNG = 1, {"rate": 1}, np.random.default_rng(0)
    class Model:
        factor = 1
        def value(self): return SCALE * CONFIG["rate"] * self.factor
    class Noisy:
        def draw(self): return RNG.normal()
    def read(_=None): return {Model().value() for _ in range(4) if not time.sleep(0.01)}
    def draw(_): return [Noisy().draw() for _ in range(4) if not time.sleep(0.01)]
    def without_class(): return CONFIG["rate"]
    def together(name, at):
        probes.hold(at, name)
        return Model().value()
    def task(value):
        global SCALE
        WRITE
        return read()
"""


@pytest.fixture(scope="module")
def threads():
    with opened("dask", 1, threads=3) as ex:
        yield ex


@pytest.mark.parametrize(
    "write",
    ["SCALE = value", "CONFIG['rate'] = value", "Model.factor = value", "type(Model()).factor = value"],
)
def test_tasks_on_a_workers_threads_do_not_see_each_others_writes_through_a_class(threads, own, write):
    code = own.define("script", CLASSES.replace("WRITE", write))
    values = [1, 2, 3, 1, 4, 1]
    futures = [threads.submit(code.read if each == 1 else code.task, each) for each in values]
    assert [each.result() for each in futures] == [{each} for each in values]


def test_nor_the_drivers_later_values_or_each_others_generators(threads, one, own):
    code, futures = own.define("script", CLASSES.replace("WRITE", "pass")), []
    for code.CONFIG["rate"] in range(6):
        futures.append(threads.submit(code.read if code.CONFIG["rate"] % 3 else code.without_class))
    assert [each.result() for each in futures] == [0, {1}, {2}, 3, {4}, {5}]
    found = []
    for ex in (threads, one):
        code.RNG = code.np.random.default_rng(0)
        found.append(list(ex.map(code.draw, range(6))))
    assert found[0] == found[1]


def test_those_that_only_read_a_class_run_at_once(threads, own, tmp_path):
    code = own.define("script", CLASSES.replace("WRITE", "pass"))
    futures = [threads.submit(code.together, name, tmp_path) for name in "abc"]
    until(lambda: len(holders(tmp_path)) == 3)
    release(tmp_path)
    assert [each.result() for each in futures] == [1, 1, 1]
