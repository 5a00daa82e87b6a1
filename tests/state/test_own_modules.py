"""Workers run the driver's version of the user's modules, with the driver's settings."""

import importlib
import os
import sys

import jax
import numpy as np
import probes
import pytest
from checks import run_notebook, until
from engines import opened
from own_modules import advice

pytestmark = [
    pytest.mark.slow_on("spawn", "loky", "dask"),
    pytest.mark.filterwarnings("error::safeexec.SafeExecWarning"),
]


def agree(ex, function, *args):
    results = [future.result() for future in [ex.submit(function, *args) for _ in range(4)]]
    assert results == [function(*args)] * 4
    return results[0]


def test_reload_of_a_package_and_its_submodules(remote, own):
    own.write("lab.__init__", "from .core import energy\nfrom . import units")
    own.write("lab.units", "def scale(): return 2")
    own.write("lab.core", "from . import units\ndef energy(x): return units.scale() * x")
    lab = own.load("lab")
    assert agree(remote, lab.energy, 1) == 2
    own.reload("lab.units", "def scale(): return 3\ndef offset(): return 100")
    assert agree(remote, lab.energy, 1) == 3
    own.reload("lab.core", "from .units import *\ndef energy(x): return scale() * x + offset()")
    assert agree(remote, lambda: (lab.energy(1), lab.core.energy(1))) == (3, 103)
    importlib.reload(lab)
    assert agree(remote, lambda: lab.energy(1)) == 103


def test_a_name_imported_before_a_reload_keeps_the_old_function(remote, own):
    own.load("base", "def f(): return 1")
    user = own.load("user", "from $base import f\ndef g(): return f()")
    own.reload("base", "def f(): return 2")
    assert agree(remote, user.g) == 1
    own.reload("user", "from $base import f\ndef g(): return f()")
    assert agree(remote, user.g) == 2


JITS = """
    import jax
    SCALE = 2.0
    def plain(x): return SCALE * x + {}
    @jax.jit
    def decorated(x): return plain(x)
"""


def test_code_and_settings_under_a_jit(remote, own):
    model = own.load("model", JITS.format(0))
    over_module = jax.jit(lambda x: model.plain(x))

    def results():
        tasks = model.decorated, over_module, jax.jit(model.plain), lambda x: jax.jit(model.plain)(x)
        return {float(y) for task in tasks for y in remote.map(task, [1.0] * 3)}

    assert results() == {2}
    model.SCALE = 5.0
    assert results() == {5}
    own.reload("model", JITS.format(10))
    assert results() == {12}


def test_only_what_lies_under_a_jit_traces_it_again(one, own):
    model = own.load(
        "model", JITS.format(0) + "    GAIN = 1\n    def run(x): return GAIN * float(decorated(x))"
    )
    other = own.load("other", "def f(): return 1")
    assert (one.submit(model.run, 1.0).result(), one.submit(other.f).result()) == (2, 1)
    traces = one.stats().traces
    model.GAIN = 3
    own.reload("other", "def f(): return 2")
    assert (one.submit(other.f).result(), one.submit(model.run, 1.0).result()) == (2, 6)
    assert one.stats().traces == traces


BEFORE = """
    import dataclasses, functools, threading
    LOCK = threading.Lock()
    J = 1
    @dataclasses.dataclass
    class Site:
        spin: int = 1
        @property
        def size(self): return 2 * self.spin + 1
    @functools.cache
    def helper(x, k=2): return k * x
    def energy(x):
        with LOCK:
            return J * helper(x) + Site().size
"""


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("J = 1", "J = 7"),
        lambda text: text.replace("k * x", "k + x + 50"),
        lambda text: text.replace("k=2", "k=9").replace("int = 1", "int = 4"),
        lambda text: text.replace("Site", "Node").replace("helper", "aide"),
        lambda text: text.replace("J = 1", "J = (1 +"),
        lambda text: "    import nump\n" + text,
        lambda text: "",
    ],
    ids=["constant", "body", "defaults", "renamed", "syntax error", "bad import", "emptied"],
)
def test_edited_but_not_reloaded(one, own, edit):
    own.load("model", BEFORE)
    user = own.load("user", "from $model import energy, Site, helper\ndef run(x): return energy(x), Site(3)")
    own.write("model", edit(BEFORE))
    assert agree(one, user.run, 5)[0] == 13


def test_a_worker_without_the_files(remote, one, own):
    own.write("space.pkg.__init__", "from .a import f")
    own.write("space.pkg.a", "from $space.pkg import b\ndef f(x): return b.Box(x + 1)\ndef g(): 1 / 0")
    own.write("space.pkg.b", "import typing\nclass Box(typing.NamedTuple): value: int")
    package = own.load("space.pkg")
    assert one.submit(package.f, 1).result() == package.b.Box(2)  # The driver reads them now.
    own.remove_files()
    assert agree(remote, package.f, 1) == package.b.Box(2)
    assert "def g(): 1 / 0" in str(remote.submit(package.a.g).exception().__cause__)


def test_a_module_whose_file_has_gone_or_never_was(one, own):
    model = own.load("model", BEFORE)
    own.remove_files()
    assert agree(one, model.energy, 5) == 13
    made = sys.modules[own.name("made")] = type(sys)(own.name("made"))
    exec("class A: n = 4\ndef f(): return A.n", vars(made))
    assert agree(one, made.f) == 4


def test_a_module_that_only_the_task_imports(one, own):
    config = own.load("config", "X = 1")
    own.write("late", "import $config as c\ndef f(): return c.X")
    model = own.load("model", "def run():\n    import $late as late\n    return late.f()")
    config.X = 2
    assert one.submit(model.run).result() == 2
    own.write("late", "import $config as c\ndef f(): return 10 * c.X")
    assert one.submit(model.run).result() == 20 == model.run()


SETTINGS = """
    import enum, logging, threading, types
    import numpy as np
    NUMBER, ITEMS, TABLE, ARRAY, NAMES = 1, [1], {"a": {"b": 1}}, np.zeros(50_000), {"x", "y", "z"}
    BYTES, MISSING = bytearray(2), object()
    OPTIONS = types.SimpleNamespace(rate=1)
    class Mode(enum.Enum): FAST, SLOW = 1, 2
    MODE = Mode.FAST
    class Base:
        depth, cache = 1, []
        class Inner: n = 1
        def step(self): return 1
    class Model(Base): pass
    class Service:
        def __init__(self): self.lock, self.log, self.level = threading.Lock(), logging.getLogger("s"), 1
    class Slots:
        __slots__ = ("a",)
    SERVICE, SLOTS, ALIAS = Service(), Slots(), ITEMS
    SLOTS.a = 1
    def make(k): return lambda: k
    HOOK = make(1)
    def helper(k=1, default=MISSING): return k, default is MISSING
    helper.weight = 1
    def read():
        return repr([
            NUMBER, ITEMS, ALIAS is ITEMS, TABLE, ARRAY.sum(), sorted(NAMES), BYTES, OPTIONS, MODE,
            Model.depth, Model.cache, Model.Inner.n, Model().step(), SERVICE.level, SLOTS.a, HOOK(), helper(),
            helper.weight, getattr(Model, "extra", None),
        ])
"""
CHANGES = [
    "m.NUMBER = 1.0",
    "m.ITEMS.append(2)",
    "m.ITEMS = [5]",
    "m.TABLE['a']['b'] = 2",
    "m.TABLE['c'] = m.TABLE.pop('a')",
    "m.ARRAY[31_337] = 1",
    "m.NAMES.add('w')",
    "m.BYTES[0] = 1",
    "m.OPTIONS.rate = 2",
    "m.MODE = m.Mode.SLOW",
    "m.Base.depth = 2",
    "m.Model.depth = 3",
    "del m.Model.depth",
    "m.Base.cache.append(1)",
    "m.Base.Inner.n = 2",
    "m.Base.step = lambda self: 2",
    "m.Model.extra = 1",
    "m.SERVICE.level = 2",
    "m.SLOTS.a = 2",
    "m.HOOK = m.make(2)",
    "m.helper.weight = 2",
    "m.helper.__defaults__ = (2, None)",
    "m.helper.__code__ = (lambda k, default: -k).__code__",
    "m.NUMBER = 1",
]


def test_settings_follow_each_change(remote, own):
    module = own.load("settings", SETTINGS)
    seen = [agree(remote, module.read)]
    for change in CHANGES:
        exec(change, {"m": module})
        seen.append(agree(remote, module.read))
        assert seen[-1] != seen[-2], change


def test_a_part_of_what_cannot_be_sent_keeps_its_change_through_later_ones(one, own):
    module = own.load("settings", SETTINGS)
    for change in ("pass", "m.SERVICE.level = 2", "m.NUMBER = 2", "m.NUMBER = 3"):
        exec(change, {"m": module})
        agree(one, module.read)


def test_settings_changed_before_the_first_task(one, own):
    module = own.load("settings", SETTINGS)
    exec("\n".join(CHANGES), {"m": module})
    agree(one, module.read)


@pytest.mark.parametrize(
    "body",
    [
        "return config.X",
        "return getattr(config, name)",
        "return vars(config)[name]",
        "return globals()['config'].X",
        "from $config import X; return X",
        "import importlib; return importlib.import_module('$config').X",
        "return cached()",
    ],
)
def test_ways_to_read_a_setting(one, own, body):
    config = own.load("config", "X = 1")
    head = "import functools, $config as config\n@functools.cache\ndef cached(): return config.X\n"
    model = own.load("model", f"{head}def read(name): {body}")
    for config.X in (2, 3):
        assert one.submit(model.read, "X").result() == config.X
    del config.X
    assert isinstance(one.submit(model.read, "X").exception(), AttributeError | KeyError | ImportError)


def test_a_module_as_an_argument(one, own):
    config = own.load("config", "X = 1")
    for config.X in (2, 3):
        assert one.submit(getattr, config, "X").result() == config.X


def test_each_task_has_the_settings_of_its_submit(remote, own):
    model = own.load("model", "X = 0\ndef read(): return X")
    assert [each.result() for each in [remote.submit(model.read) for model.X in range(30)]] == list(range(30))


def test_overlapping_tasks_do_not_change_a_setting_under_each_other(own, tmp_path):
    model = own.load("model", "import probes\nX = 0\ndef read(at, name): return X, probes.hold(at, name), X")
    with opened("dask", workers=1, threads=3) as ex:
        futures = [ex.submit(model.read, tmp_path, name) for name in "ab"]
        until(lambda: len(probes.holders(tmp_path)) == 2)
        model.X = 1
        futures.append(ex.submit(model.read, tmp_path, "c"))
        until(lambda: futures[-1].running())
        probes.release(tmp_path)
        assert [future.result()[::2] for future in futures] == [(0, 0), (0, 0), (1, 1)]


LAZY = """
    import logging, os, threading
    LOCK, LOG, CACHE, RATE = threading.Lock(), logging.getLogger("lazy"), {}, 1
    _model = None
    def use():
        global _model
        with LOCK:
            _model = _model or object()
            CACHE[len(CACHE)] = os.getpid()
            return id(LOCK), id(LOG), id(_model), len(CACHE), RATE
"""


def test_what_only_the_worker_set_stays_until_the_driver_changes_something(one, own):
    lazy = own.load("lazy", LAZY)
    first = one.submit(lazy.use).result()
    assert one.submit(lazy.use).result() == (*first[:3], 2, 1)
    lazy.RATE = 2
    later = one.submit(lazy.use).result()
    assert (later[:2], later[3:]) == (first[:2], (1, 2))


def test_a_task_does_not_undo_the_drivers_setting(one, own):
    model = own.load("model", "X = 1\ndef read(): return X\ndef spoil():\n    global X\n    X = 9")
    model.X = 3
    one.submit(model.spoil).result()
    assert one.submit(model.read).result() == 3


INITIALISED = """
    import numpy as np
    table, weights, shared, RATE = None, np.zeros(2), {}, 1
    def start(value):
        global table, weights
        table, weights, shared["key"] = value, np.ones(2), value
    def read(): return table, weights.sum(), shared, RATE
"""


@pytest.mark.parametrize("backend", ["pool", "wrapped"])
def test_what_an_initializer_set_stays_until_the_driver_sets_it(backend, own):
    model = own.load("model", INITIALISED)
    model.RATE = 2
    with opened("pool" if backend == "pool" else "spawn", 1, initializer=model.start, initargs=(7,)) as ex:
        assert ex.submit(model.read).result() == (7, 2, {"key": 7}, 2)
        own.reload("model", INITIALISED.replace("{}, 1", "{}, 30"))
        assert ex.submit(model.read).result() == (7, 2, {"key": 7}, 30)
        model.table = 8
        assert ex.submit(model.read).result()[0] == 8


def test_what_cannot_follow_draws_one_warning(one, own):
    model = own.load("model", "SOURCE = None\ndef read(): return SOURCE is None")
    other = own.load("other", "SOURCE = None\ndef read(): return SOURCE is None")
    one.submit(model.read).result()
    model.SOURCE = other.SOURCE = (each for each in "ab")
    for module in (model, other):
        with advice() as texts:
            assert [one.submit(module.read).result() for _ in range(3)] == [True] * 3
        assert len(texts) == 1
        assert f"{module.__name__}.SOURCE" in texts[0]


def test_proxies_files_and_mapped_arrays_are_left_to_the_worker(one, own, tmp_path):
    np.save(tmp_path / "data.npy", np.arange(3))
    model = own.load(
        "model",
        f"""
        import numpy as np
        from os import environ
        class Proxy:
            def __getattribute__(self, name): raise RuntimeError("outside a request")
            def __call__(self): return 1
        PROXY, FILE, DATA = Proxy(), open(__file__), np.load({str(tmp_path / "data.npy")!r}, mmap_mode="r")
        def read():
            import os
            return PROXY(), type(FILE).__name__, DATA.filename is not None, environ is os.environ
        """,
    )
    with model.FILE:
        assert agree(one, model.read) == (1, "TextIOWrapper", True, True)


def test_a_class_keeps_the_base_that_it_had_before_a_reload(one, own):
    own.load("base", "class A:\n    n = 1")
    user = own.load("user", "from $base import A\nclass B(A): pass\nclass C(B): pass\ndef f(): return C.n")
    own.reload("base", "class A:\n    n = 2")
    assert agree(one, user.f) == 1
    user.A.n = 5
    assert agree(one, user.f) == 5
    importlib.reload(user)
    assert agree(one, user.f) == 2


def test_switching_it_off(one, own):
    text = "A = B = 1\ndef read(): return A, B"
    some, none = own.load("some", text), own.load("none", text)
    some.__safeexec_local__, none.__safeexec_local__ = ["A"], True
    some.A = some.B = none.A = none.B = 2
    assert (one.submit(some.read).result(), one.submit(none.read).result()) == ((1, 2), (1, 1))


FRAMEWORKS = """
    import abc, dataclasses, enum, functools, typing
    import equinox as eqx, flax.linen as nn, flax.struct, jax, numba
    T = typing.TypeVar("T")
    class Net(eqx.Module):
        w: float
        def __call__(self, x): return self.w * x
    class Layer(nn.Module):
        n: int = 1
        @nn.compact
        def __call__(self, x): return x * self.n
    @flax.struct.dataclass
    class State: x: float
    @dataclasses.dataclass(frozen=True, slots=True, order=True)
    class Box(typing.Generic[T], abc.ABC): item: T = 1
    class Point(typing.NamedTuple): x: int = 1
    class Flag(enum.Flag): A = 1
    @jax.custom_vjp
    def clip(x): return x
    clip.defvjp(lambda x: (x, None), lambda _, g: (g,))
    @numba.njit
    def quick(x): return x
    @functools.singledispatch
    def show(x): return x
    batched, fast = jax.vmap(clip), eqx.filter_jit(clip)
    def use(): return Net, Layer, State, Box, Point, Flag, clip, quick, show, batched, fast
    AS_MADE, __safeexec_local__ = dict(globals()), ["AS_MADE"]
"""


@pytest.mark.slow
def test_unchanged_definitions_are_left_as_the_import_made_them(one, own):
    def replaced(name):
        module = sys.modules[name]
        return [each for each, obj in module.AS_MADE.items() if vars(module)[each] is not obj]

    module = own.load("frameworks", FRAMEWORKS)
    assert one.submit(lambda: len(module.use())).result() == 11
    assert one.submit(replaced, module.__name__).result() == []


@pytest.mark.slow
def test_ipythons_autoreload(tmp_path):
    path = tmp_path / "model.py"
    text = "import jax\nJ = {}\n@jax.jit\ndef energy(x): return J * x\n"
    text += "class Chain:\n    def size(self): return {}"

    def edit(*values, age):
        return (
            f"open({str(path)!r}, 'w').write({text.format(*values)!r}); os.utime({str(path)!r}, ({age},) * 2)"
        )

    show = "print(ex.submit(lambda c: (c.size(), float(energy(1.0))), chain).result())"
    now = int(os.stat(tmp_path).st_mtime)
    cells = [
        f"%load_ext autoreload\n%autoreload 2\nimport os, sys, safeexec; sys.path.append({str(tmp_path)!r})",
        edit(1, 1, age=now),
        "from model import Chain, energy; chain = Chain(); ex = safeexec.pool(1)",
        *(show, edit(1, 2, age=now + 10), show, edit(3, 4, age=now + 20), "from model import energy", show),
        "ex.shutdown()",
    ]
    printed = "".join(
        each.get("text", "") for each in run_notebook(cells, tmp_path) if each.get("name") == "stdout"
    )
    assert printed.splitlines() == ["(1, 1.0)", "(2, 1.0)", "(4, 3.0)"]
