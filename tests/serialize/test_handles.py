"""A handle, wherever it is in a task, becomes the object as it was put."""

import collections
import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same
from counting import compiles
from samples import X

import safeexec
from safeexec._serialize.handles import Handle, resolve

LEVEL = 1
CURRENT = None
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    item: object


@pytest.fixture(params=["pickled", "resolved"])
def call(request):
    """Runs a task on a worker, or as a thread pool would."""
    if request.param == "pickled":
        pool = request.getfixturevalue("pool")
        return lambda *task: pool.submit(*task).result()

    def here(fn, *args):
        fn, args, kwargs = resolve(fn, args, {})
        return fn(*args, **kwargs)

    return here


def test_a_handle_at_any_depth_is_one_object(call, monkeypatch):
    handle = Handle({"x": X})
    monkeypatch.setitem(globals(), "CURRENT", handle)

    class Holder:
        def __init__(self):
            self.me, self.held = self, handle

        def get(self):
            return self.me.held

    def task(nested, partial, method, default=handle):
        found = [nested["k"][0].right.item, partial(), method(), default, CURRENT]
        return type(handle), [each is handle for each in found]

    nested = {"k": [Pair(0, Box(handle))]}
    assert call(task, nested, functools.partial(lambda h: h, handle), Holder().get) == (dict, [True] * 5)
    assert nested["k"][0].right.item is CURRENT is handle


def test_a_jit_that_captures_a_handle(call):
    table = np.arange(50_000, dtype=np.float32)
    handle = Handle({"table": table})
    lookup = jax.jit(jax.grad(lambda x: x * handle["table"][7]))
    assert [call(lookup, 1.0), call(lambda: 2 * lookup(1.0))] == [7, 14]


def test_each_task_gets_the_object_as_it_was_put(call):
    class Data:
        def __init__(self):
            self.large, self.small, self.device = np.zeros(100_000), [0], jnp.ones(100_000)

    def spoil(data):
        data.large[5] += 1
        data.small[0] += 1
        return float(data.large.sum()), data.small, float(data.device.sum())

    data = Data()
    handle = Handle(data)
    data.large[:] = 9
    assert [call(spoil, handle) for _ in range(4)] == [(1, [1], 100_000)] * 4
    assert len(handle.blobs) == 3
    assert repr(handle) == "<Handle to Data, 1.2 MB>"


def test_functions_keep_their_own_globals_and_classes_follow_the_driver(pool, monkeypatch):
    class Settings:
        rate = 1

    extra = []
    handle = Handle((Settings(), lambda: LEVEL + len(extra)))
    monkeypatch.setitem(globals(), "LEVEL", 2)
    Settings.rate = 5

    def task(put):
        return put[0].rate, put[1](), LEVEL + len(extra)

    assert [pool.submit(task, handle).result() for _ in range(3)] == [(5, 1, 2)] * 3


def static_uses():
    class Settings:
        by = 3

        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            return self.by * x

    @functools.partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["settings"])
    @dataclasses.dataclass
    class State:
        x: jax.Array
        settings: Settings

    return [
        (jax.jit(lambda settings: settings.by * X, static_argnums=0), Settings()),
        (lambda settings: settings.apply(X), Settings()),
        (jax.jit(lambda state: state.settings.by * state.x), State(X, Settings())),
    ]


def test_a_static_argument_is_traced_once_on_a_worker():
    with safeexec.pool(1) as ex:
        for function, obj in static_uses():
            assert_same(ex.submit(function, handle := Handle(obj)).result(), function(obj))
            before = ex.stats().traces
            for again in (handle, Handle(obj), obj):
                assert_same(ex.submit(function, again).result(), function(obj))
            assert ex.stats().traces == before


def test_a_static_argument_is_compiled_once_without_pickling():
    for function, obj in static_uses():
        handle = Handle(obj)
        with compiles() as names:
            results = [fn(*args) for fn, args, _ in (resolve(function, (handle,), {}) for _ in range(3))]
        assert len(names) == 1
        assert_same(results, [function(obj)] * 3)


def test_static_parts_come_back_as_the_drivers_own(pool):
    *_, (_, state) = static_uses()
    assert pool.submit(lambda same: same, Handle(state)).result().settings is state.settings


def test_a_handle_inside_a_handle(call):
    inner = Handle(np.ones(100_000))
    assert call(lambda outer: outer[0].sum(), Handle([inner])) == 100_000


def test_what_cannot_be_put_or_stored_says_why():
    with pytest.raises(safeexec.SendError, match=r"obj\['lock'\]"):
        Handle({"lock": threading.Lock()})
    with pytest.raises(safeexec.SendError, match="Use the object that was put"):
        safeexec.dumps([Handle(1)])
