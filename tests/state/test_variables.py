"""The rule for variables, in scripts and modules alike."""

import functools
import textwrap
import threading

import jax
import numpy as np
import pytest
from checks import until
from engines import opened
from probes import TraceLog, holders, release

import safeexec

pytestmark = [
    pytest.mark.slow_on("spawn", "loky", "dask"),
    pytest.mark.filterwarnings("error::safeexec.SafeExecWarning"),
]


def each_way(ex, function, count=40):
    """The results of single tasks, and of a `map` that is sent in batches."""
    return [ex.submit(function, 0).result() for _ in range(3)] + list(ex.map(function, range(count)))


SETTINGS = """
    import argparse, collections, dataclasses, threading
    import numpy as np
    NUMBER, TEXT, ITEMS, NAMES, QUEUE = 1, "a", [1], {"a"}, collections.deque([1])
    CONFIG = {"rate": 1, "clip": None, "debug": False, "layers": [], "inner": {"size": [1]}}
    SMALL, LARGE, ARGS = np.zeros(3), np.zeros(50_000), argparse.Namespace(rate=1, resume=None)
    ALIAS = CONFIG["inner"]
    @dataclasses.dataclass(slots=True)
    class Point: x: int = 1
    class Base: depth, table = 1, {"a": 1}
    class Model(Base):
        def size(self): return 1
    POINT = Point()
    def counter():
        count = 0
        def step(by=0):
            nonlocal count
            count += by
            return count
        return step
    step = counter()
    def helper(): return 1
    def read():
        return repr([
            NUMBER, TEXT, ITEMS, NAMES, QUEUE, CONFIG, SMALL, LARGE.sum(), ARGS, ALIAS is CONFIG["inner"],
            POINT, Model.depth, Base.table, Model().size(), step(), helper(),
        ])
    def task(_):
        global NUMBER, TEXT, ITEMS, helper
        seen = read()
        WRITE
        assert read() != seen
        return seen
"""


@pytest.mark.parametrize(
    "write",
    [
        "NUMBER += 1; TEXT = None; ITEMS = []; helper = lambda: 2",
        "ITEMS.append(2); NAMES.add('b'); QUEUE.pop()",
        "CONFIG.update(clip=1, debug=True, new=1)",
        "CONFIG['layers'].append(1); ALIAS['size'][0] = 2",
        "del CONFIG['rate']",
        "SMALL[0] += 1",
        "LARGE[40_000] += 1",
        "data = LARGE; np.add(data, 1, data)",
        "ARGS.resume = 'here'; ARGS.other = 1; POINT.x = 2",
        "Model.depth = 2",
        "Base.table['b'] = 2; Model.size = lambda self: 2",
        "step(1)",
        "globals()['NUMBER'] = 5",
    ],
)
def test_what_a_task_wrote_over_is_gone(one, define, write):
    code = define(SETTINGS.replace("WRITE", write))
    assert set(each_way(one, code.task)) == {code.read()} == {one.submit(code.read).result()}


@pytest.mark.parametrize("held", ["PARAMS", "STATE['params']", "closure()", "KEY"])
def test_an_array_that_a_task_donated_is_back(one, define, held):
    code = define(
        f"""
        import jax
        PARAMS, STATE, KEY = jax.numpy.ones(3), dict(params=jax.numpy.ones(3)), jax.random.key(0)
        closure = (lambda array: lambda: array)(jax.numpy.ones(3))
        def task(_):
            was_deleted = {held}.is_deleted()
            {held}.delete()  # as a jit does with a donated array whose memory it can use
            return was_deleted
        """
    )
    assert set(each_way(one, code.task, 8)) == {False}


def test_a_task_that_fails_leaves_nothing_behind(remote, define):
    code = define("CONFIG = {'rate': 1}\ndef read(): return CONFIG\ndef fail(): CONFIG['rate'] = 2; 1 / 0")
    assert all(
        isinstance(each.exception(), ZeroDivisionError) for each in [remote.submit(code.fail) for _ in "abcd"]
    )
    assert [each.result() for each in [remote.submit(code.read) for _ in "abcd"]] == [{"rate": 1}] * 4


def test_beside_a_lock(one, own):
    text = """
        import threading
        class Service:
            def __init__(self): self.lock, self.level, self.model = threading.Lock(), 1, None
        SERVICE, TABLE = Service(), {"lock": threading.Lock(), "rate": 1}
        def task(_):
            seen = SERVICE.level, SERVICE.model, hasattr(SERVICE, "extra"), TABLE["rate"], len(TABLE)
            SERVICE.level = SERVICE.model = SERVICE.extra = TABLE["rate"] = TABLE["extra"] = 2
            return seen
    """
    assert set(each_way(one, own.load("service", text).task)) == {(1, None, False, 1, 2)}


LOADERS = {
    "none": """
        MODEL = None
        def get():
            global MODEL
            if MODEL is None:
                MODEL = load()
            return MODEL
    """,
    "early return": """
        MODEL = None
        def get():
            global MODEL
            if MODEL:
                return MODEL
            MODEL = load()
            return MODEL
    """,
    "missing": """
        def get():
            global MODEL
            try:
                return MODEL
            except NameError:
                MODEL = load()
            return MODEL
    """,
    "by name": """
        def get():
            if 'MODEL' not in globals():
                globals()['MODEL'] = load()
            return globals()['MODEL']
    """,
    "flag": """
        READY, ITEMS = (False, [])
        def get():
            global READY
            if not READY:
                ITEMS.append(load())
                READY = True
            return ITEMS[0]
    """,
    "dict": """
        MEMO = {}
        def get():
            if 1 not in MEMO:
                MEMO[1] = load()
            return MEMO[1]
    """,
    "handed on": """
        MEMO = {}
        def fill(d):
            if not d:
                d[1] = load()
            return d[1]
        def get():
            return fill(MEMO)
    """,
    "counted": """
        MEMO, N = ({}, {'misses': 0})
        def get():
            if 1 not in MEMO:
                N['misses'] += 1
                MEMO[1] = load()
            return MEMO[1]
    """,
    "cache": """
        get = functools.cache(lambda: load())
    """,
    "class": """
        class A:
            m = None
            @classmethod
            def get(cls):
                cls.m = cls.m or load()
                return cls.m
        def get():
            return A.get()
    """,
    "missing in a class": """
        class A:
            pass
        def get():
            if not hasattr(A, 'm'):
                A.m = load()
            return A.m
    """,
    "attribute": """
        class A:
            def __init__(self):
                self.m = None
            def get(self):
                if self.m is None:
                    self.m = load()
                return self.m
        a = A()
        def get():
            return a.get()
    """,
    "cached_property": """
        class A:
            @functools.cached_property
            def m(self):
                return load()
        a = A()
        def get():
            return a.m
    """,
    "entry": """
        S = {'m': None, 'n': 1}
        def get():
            if S['m'] is None:
                S['m'] = load()
            return S['m']
    """,
    "closure": """
        def once(f):
            memo = {}
            def get():
                if 1 not in memo:
                    memo[1] = f()
                return memo[1]
            return get
        get = once(load)
    """,
    "nonlocal": """
        def once():
            m = None
            def get():
                nonlocal m
                if m is None:
                    m = load()
                return m
            return get
        get = once()
    """,
    "on the function": """
        def get():
            if not hasattr(get, 'm'):
                get.m = load()
            return get.m
    """,
}
LOADING = """
import functools
SIZE, CALLS, UNRELATED = 2, 0, 1
def load():
    log()
    return SIZE**2
{}
def task(_):
    global CALLS
    CALLS += 1
    return get(), CALLS
def other(): return UNRELATED
"""


@pytest.mark.parametrize("loader", LOADERS)
def test_what_is_empty_is_filled_once_until_the_driver_changes_its_source(one, define, loader, tmp_path):
    code, log = define(LOADING.format(textwrap.dedent(LOADERS[loader]))), TraceLog(tmp_path)
    code.log = log
    for loads, code.SIZE in enumerate((2, 3), 1):
        assert set(each_way(one, code.task)) == {(code.SIZE**2, 1)}
        code.UNRELATED += loader != "by name"  # `globals()` reaches every variable.
        assert one.submit(code.other).result() == code.UNRELATED
        assert (one.submit(code.task, 0).result()[0], log.counts().total()) == (code.SIZE**2, loads)


DERIVED = """
    SIZE, POINTS, READY, CONFIG = 2, None, False, {"dim": 0}
    def points(size=None):
        global SIZE, POINTS
        if size:
            SIZE, POINTS = size, None
        if POINTS is None:
            POINTS = SIZE**2
        return POINTS
    def peek(): return POINTS
    def configure(): CONFIG["dim"] = 7
    def set_up(_):
        global READY
        if not READY:
            configure()
            READY = True
        return CONFIG["dim"]
"""


def test_a_fill_goes_although_the_next_task_cannot_reach_its_source(one, define):
    code = define(DERIVED)
    assert [one.submit(each).result() for each in (code.points, code.peek)] == [4, 4]
    code.SIZE = 3
    assert one.submit(code.peek).result() is None


def test_a_fill_does_not_outlast_what_goes_with_it(one, define):
    code = define(DERIVED)
    assert [one.submit(code.points, size).result() for size in (5, None, 6, None)] == [25, 4, 36, 4]
    assert set(each_way(one, code.set_up)) == {7}


def test_a_cache_does_not_keep_what_came_from_an_override(one, define):
    code = define(
        """
        import functools
        SIZE = 2
        @functools.cache
        def points(): return SIZE**2
        def task(size):
            global SIZE
            SIZE = size or SIZE
            return points()
        """
    )
    assert [one.submit(code.task, size).result() for size in (5, None)] == [25, 4]


OVERRIDES = """
    import functools
    CONFIG, TABLE = {"r": 1, "clip": None}, None
    class Sim:
        def __init__(self): self.r, self.clip = 1, None
        def __call__(self): return CONFIG["r"] * 10
        @functools.cached_property
        def table(self): return self.r * 10
    SIM = Sim()
    @functools.cache
    def cached(): return CONFIG["r"] * 10
    def fill(config):
        global TABLE
        if TABLE is None: TABLE = config["r"] * 10
        return TABLE
    def entry(clip=None):
        if clip is not None: CONFIG["clip"] = clip
        return (CONFIG["clip"] or 1) * 10
    def attribute(clip=None):
        if clip: SIM.clip = clip
        return (SIM.clip or 1) * 10
    def default(r=None):
        CONFIG.update({"clip": r} if r else {})
        if CONFIG["clip"] is None: CONFIG["clip"] = 1
        return CONFIG["clip"] * 10
    def by_local(r=1):
        global TABLE
        CONFIG.update(r=r)
        size = CONFIG["r"]
        if TABLE is None: TABLE = size * 10
        return TABLE
    def by_parameter(r=1):
        CONFIG["r"] = r
        return fill(CONFIG)
    def by_call(r=1):
        global TABLE
        CONFIG["r"] = r
        if TABLE is None: TABLE = SIM()
        return TABLE
    def by_property(r=1):
        SIM.r = r
        return SIM.table
    def by_cache(r=1):
        CONFIG.update(r=r)
        return cached()
    def put_back(r=1):
        old, CONFIG["r"] = CONFIG["r"], r
        try: return (cached() + fill(CONFIG)) // 2
        finally: CONFIG["r"] = old
"""


@pytest.mark.parametrize(
    "name",
    [
        "entry",
        "attribute",
        "default",
        "by_local",
        "by_parameter",
        "by_call",
        "by_property",
        "by_cache",
        "put_back",
    ],
)
def test_an_override_is_neither_kept_nor_hidden_by_a_fill(one, define, name):
    task = getattr(define(OVERRIDES), name)
    calls = [(7,), (), (), (5,), ()]
    assert [one.submit(task, *each).result() for each in calls] == [70, 10, 10, 50, 10]
    assert list(one.map(lambda each: task(*each), calls * 4)) == [70, 10, 10, 50, 10] * 4


@pytest.mark.usefixtures("no_library_state")
def test_a_task_that_could_override_but_does_not_loads_once(one, define, tmp_path):
    text = LOADING.format(textwrap.dedent(LOADERS["none"]))
    code = define(f"{text}def trial(size=None):\n    global SIZE\n    SIZE = size or SIZE\n    return get()")
    code.log = log = TraceLog(tmp_path)
    assert ([one.submit(code.trial).result() for _ in range(4)], log.counts().total()) == ([4] * 4, 1)


@pytest.mark.parametrize(
    "loader", ["none", "early return", "missing", "flag", "dict", "class", "attribute", "entry"]
)
def test_an_override_spoils_no_fill_that_has_nothing_to_do_with_it(one, define, loader, tmp_path):
    trial = "def trial(rate):\n    CONFIG.update(rate=rate)\n    return get() * CONFIG['rate']"
    code = define(f"{LOADING.format(textwrap.dedent(LOADERS[loader]))}CONFIG = {{'rate': 1}}\n{trial}")
    code.log = log = TraceLog(tmp_path)
    results = [one.submit(code.trial, 2).result(), *one.map(code.trial, range(3, 6))]
    assert (results, log.counts().total()) == ([8, 12, 16, 20], 1)


@pytest.mark.parametrize("source", ["READER()", "HOLDER.config['r']", "size", "FIRST", "Sim()()"])
def test_a_fill_goes_with_an_override_that_it_reads_in_a_roundabout_way(one, define, source):
    code = define(
        f"""
        import functools, types
        CONFIG, FIRST, TABLE = dict(r=1), None, None
        READER, HOLDER = functools.partial(lambda c: c["r"], CONFIG), types.SimpleNamespace(config=CONFIG)
        class Sim:
            def __call__(self): return CONFIG["r"]
        def task(r):
            global FIRST, TABLE
            CONFIG["r"] = r
            size = r
            if FIRST is None: FIRST = CONFIG["r"]
            if TABLE is None: TABLE = {source}
            return TABLE
        """
    )
    assert [one.submit(code.task, r).result() for r in (7, 1)] == [7, 1]


def test_a_modules_memoryview_stays_one(one, own):
    code = own.load("model", "VIEW = memoryview(bytearray(8)).cast('d')\ndef read(): return VIEW.tolist()")
    for code.VIEW[0] in (0, 1.5):
        assert one.submit(code.read).result() == code.read()


def test_splitting_a_key_spoils_no_fill(one, define, tmp_path):
    text = LOADING.format(textwrap.dedent(LOADERS["none"])) + "import jax\nKEY = jax.random.key(0)\n"
    code = define(f"{text}def draw(_):\n    global KEY\n    KEY, _ = jax.random.split(KEY)\n    return get()")
    code.log = log = TraceLog(tmp_path)
    assert (set(each_way(one, code.draw, 4)), log.counts().total()) == ({4}, 1)


def test_closures_of_one_function_fill_apart(one):
    def make(scale):
        memo = {}
        return lambda x: memo.setdefault("first", scale * x)

    assert [one.submit(make(scale), x).result() for scale, x in ((1, 2), (2, 2), (2, 3))] == [2, 4, 6]


def test_variables_go_on_sharing_an_object(one, define):
    code = define(
        """
        CONFIG = {"rate": 1}
        MODEL = {"size": 1, "parts": [CONFIG]}
        def task(rate):
            CONFIG["rate"] = rate
            return MODEL["parts"][0]["rate"]
        """
    )
    for code.CONFIG["rate"], code.MODEL["size"] in ((1, 1), (2, 1), (2, 2)):
        assert list(one.map(code.task, [3, 4])) == [3, 4]


@pytest.mark.parametrize("size", [3, 20_000])
def test_an_array_and_its_views_stay_one(one, define, size):
    code = define(
        f"""
        import numpy as np
        GRID = np.zeros(2 * {size}).reshape(2, -1)
        ROW, NET = GRID[1, ::-1], dict(flat=np.zeros(4), other=GRID.T)
        NET["bias"] = NET["flat"][2:]
        def task(x):
            ROW[0] += x
            NET["flat"] += x
            return GRID[1, -1], NET["other"][-1, 1], NET["bias"][0]
        """
    )
    for start in (0, 10):
        code.GRID[:] = code.NET["flat"][:] = start
        assert list(one.map(code.task, [1, 2, 3])) == [(start + x,) * 3 for x in (1, 2, 3)]


def test_a_modules_variable_that_the_task_holds_too_is_one_object(one, own):
    code = own.load(
        "model",
        """
        import numpy as np
        CONFIG, MEMO, GRID = {"rate": 1, "inner": {"rate": 1}}, {}, np.zeros(3)
        def corner(): return GRID[-1]
        def total(): return CONFIG["rate"] + CONFIG["inner"]["rate"]
        def double(config):
            config["rate"] *= 2
            return total()
        def size(): return len(MEMO)
        """,
    )
    config, memo = code.CONFIG, code.MEMO  # as by `from model import CONFIG, MEMO`

    def trial(rate):
        config["rate"] = rate
        return code.total()

    def remember(key):
        memo[key] = None
        return code.size()

    grid, edge = code.GRID, code.GRID[1:]
    assert one.submit(lambda: (edge.fill(4), grid[-1], code.corner())).result() == (None, 4, 4)
    for held in (config, config["inner"]):
        assert [one.submit(code.double, held).result(), *one.map(code.double, [held] * 3)] == [3] * 4
    assert [one.submit(trial, 5).result(), *one.map(trial, [6, 1, 7])] == [6, 7, 2, 8]
    assert [one.submit(remember, key).result() for key in "abc"] == [1, 2, 3]
    assert one.submit(code.total).result() == code.total() == 2


JITS = """
    import jax
    SCALE, CONFIG, CALLS, TRACES = 1, {"shift": 0}, 0, 0
    class Units: size = 1
    def plain(x):
        global TRACES
        TRACES += 1
        log()
        return SCALE * Units.size * x + CONFIG["shift"]
    energy = jax.jit(plain)
    def read(): return int(RUN(10))
    def count(_):
        global CALLS
        CALLS += 1
        return read()
    def set_scale(value):
        global SCALE
        SCALE = value
        return read()
    def set_size(value):
        Units.size = value
        return read()
    def update(value):
        CONFIG.update(shift=value)
        return read()
    STATS = {"size": 1}
    def note(value):
        STATS["size"] = value
        return read()
    def by_setattr(value):
        setattr(Units, "size", value)
        return read()
    def by_globals(value):
        globals()["SCALE"] = value
        return read()
    def put(table, key, value): table[key] = value
    def by_helper(value):
        config = CONFIG
        put(config, "shift", value)
        return read()
"""


@pytest.mark.parametrize("run", ["energy", "jax.jit(plain)"])
def test_a_jit_sees_what_the_task_has_set_and_the_next_task_does_not(one, define, run, tmp_path):
    code, log = define(JITS.replace("RUN", run)), TraceLog(tmp_path)
    code.log = log
    assert set(each_way(one, code.count)) == set(each_way(one, code.note)) == {10}
    log.assert_once_per_process()
    scaling = code.set_scale, code.set_size, code.by_setattr, code.by_globals
    for task in (*scaling, code.update, code.by_helper):
        expected = [30, 50] if task in scaling else [13, 15]
        assert list(one.map(task, [3, 5])) == expected
        assert one.submit(code.read).result() == 10


WRITTEN = """
    import functools, heapq, jax, numpy as np
    W, TABLE = np.array([2.0, 1.0]), None
    def plain():
        log()
        return W[0] * 10
    jitted, cached = jax.jit(plain), functools.cache(lambda: plain())
    def filled():
        global TABLE
        if TABLE is None:
            TABLE = plain()
        return TABLE
    def read(_=None): return float(READ())
    def task(x):
        WRITE
        return read()
"""
READS = ["jitted", "filled", "cached"]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    "write",
    [
        "np.copyto(W, x)",
        "np.full(2, 9.0).clip(x, x, out=W)",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("np.multiply(W, x, out=W)", "w = W; w.fill(x)", "np.add.at(W, 0, x)", "W.sort()")
        ),
    ],
)
def test_a_librarys_write_is_not_hidden_by_earlier_work(one, define, read, write):
    code, local = (define(WRITTEN.replace("READ", read).replace("WRITE", write)) for _ in range(2))
    code.log = local.log = int
    found = [one.submit(*each).result() for each in ((code.read,), (code.task, 3), (code.read,))]
    assert found == [20, local.task(3), 20]


@pytest.mark.parametrize("read", ["filled", "cached"])
def test_a_write_that_the_code_does_not_show_fails_if_earlier_work_may_hide_it(one, define, read):
    text = WRITTEN.replace("READ", read).replace("WRITE", "np.add(W, x, W)")
    code, local = define(text), define(text)
    code.log = local.log = int
    assert one.submit(code.read).result() == 20
    with pytest.raises(safeexec.SafeExecError, match=r"changed an array in W\b"):
        one.submit(code.task, 3).result()
    assert [one.submit(code.task, 3).result(), one.submit(code.read).result()] == [local.task(3), 20]


@pytest.mark.parametrize("read", READS)
@pytest.mark.usefixtures("no_library_state")
def test_handing_an_array_to_a_library_that_reads_it_makes_nothing_again(one, define, read, tmp_path):
    write = "np.sort(W); np.copyto(np.empty(2), W); repr(W); np.add(W, x, out=np.empty(2))"
    code = define(WRITTEN.replace("READ", read).replace("WRITE", write))
    code.log = log = TraceLog(tmp_path)
    assert {*(one.submit(code.task, x).result() for x in range(3)), *one.map(code.task, range(3))} == {20}
    log.assert_once_per_process()


STATIC = """
    import functools, jax
    class Sim:
        def __init__(self): self.coupling, self.params = 1, 1
        @functools.partial(jax.jit, static_argnums=0)
        def energy(self, tree):
            log()
            return self.coupling * tree["params"]
    SIM = Sim()
    def read(sim=None): return int((sim or SIM).energy({"params": 1}))
    def in_variable(value):
        SIM.coupling = value
        return read()
    def in_argument(sim, value):
        sim.coupling = value
        return read(sim)
    def by_name(sim, value):
        setattr(sim, "".join(["coup", "ling"]), value)
        return read(sim)
    def beside(value):
        SIM.params = int(SIM.energy({"params": value}))
        return SIM.params
    double = jax.jit(lambda x: (log("double"), 2 * x)[1])
    def in_new_object(value):
        sim = Sim()
        sim.coupling = value
        return int(double(sim.energy({"params": 1})))
"""


@pytest.mark.parametrize("name", ["in_variable", "in_argument", "by_name"])
def test_a_jit_sees_what_the_task_sets_in_a_static_argument(one, define, name):
    code, values = define(STATIC), [2, 1, 3]
    code.log = int
    task = code.in_variable if name == "in_variable" else functools.partial(getattr(code, name), code.Sim())
    assert [one.submit(task, each).result() for each in values] == list(one.map(task, values)) == values
    assert one.submit(code.read).result() == 1


def test_setting_what_a_jit_does_not_read_of_its_static_argument_traces_nothing(one, define, tmp_path):
    code = define(STATIC)
    code.log = log = TraceLog(tmp_path)
    assert [one.submit(code.beside, each).result() for each in range(4)] == [0, 1, 2, 3]
    log.assert_once_per_process()


def test_a_static_argument_that_the_task_makes_costs_other_jits_no_trace(one, define, tmp_path):
    code = define(STATIC.replace("log()", "pass"))
    code.log = log = TraceLog(tmp_path)
    assert [one.submit(code.in_new_object, each).result() for each in range(3)] == [0, 2, 4]
    log.assert_once_per_process()


def test_a_cache_sees_the_environment_that_its_task_sets(one, define):
    code = define(
        """
        import functools, os
        @functools.cache
        def setting(): return os.environ["TRIAL"]
        def trial(value):
            os.environ["TRIAL"] = value
            return setting()
        """
    )
    assert [one.submit(code.trial, each).result() for each in "12314"] == [*"12314"]


def test_a_method_beside_others_that_use_what_cannot_be_sent(one, own, tmp_path):
    code = own.define(
        "script",
        """
        import threading
        GUARD, SCALE = threading.Lock(), 2
        class Model:
            lock = threading.RLock()
            def predict(self, x): return SCALE * x
            def locked(self):
                with GUARD, self.lock: return GUARD.locked()
            def save(self): LOG.write("saved")
        """,
    )
    with (tmp_path / "log").open("w") as code.LOG:
        model = code.Model()
        assert (one.submit(model.predict, 3).result(), one.submit(model.locked).result()) == (6, True)
        with pytest.raises(safeexec.SendError, match=r"LOG, a TextIOWrapper that Model\.save uses"):
            one.submit(model.save).result()
    lock = threading.Lock()
    assert isinstance(one.submit(lambda: lock).exception(), safeexec.SendError)


INITIALIZED = """
    CONFIG, SHARED, LEVEL = {"rate": 1, "worker": 0, "inner": {"a": 1, "b": 1}}, {}, [1]
    def start(value):
        global LEVEL
        CONFIG["worker"] = CONFIG["inner"]["a"] = SHARED["mine"] = value
        LEVEL = [value]
    def task():
        seen = repr((CONFIG, sorted(SHARED.items()), LEVEL))
        CONFIG["worker"] = LEVEL[0] = -1
        return seen
"""


@pytest.mark.parametrize("backend", ["pool", "loky"])
def test_what_an_initializer_set_stays_until_the_driver_changes_that_entry(define, backend):
    code = define(INITIALIZED)
    code.CONFIG["rate"] = 2

    def expect(rate, worker, a, b, shared, level):
        right = repr(
            ({"rate": rate, "worker": worker, "inner": {"a": a, "b": b}}, sorted(shared.items()), [level])
        )
        assert [ex.submit(code.task).result() for _ in range(2)] == [right] * 2

    with opened(backend, 1, initializer=code.start, initargs=(7,)) as ex:
        expect(2, 7, 7, 1, {"mine": 7}, 7)
        code.CONFIG["rate"] = code.CONFIG["inner"]["b"] = code.SHARED["theirs"] = 3
        expect(3, 7, 7, 3, {"mine": 7, "theirs": 3}, 7)
        code.CONFIG["worker"] = code.LEVEL[0] = 4
        expect(3, 4, 7, 3, {"mine": 7, "theirs": 3}, 4)
        code.CONFIG["worker"] = 0
        expect(3, 0, 7, 3, {"mine": 7, "theirs": 3}, 4)


@pytest.mark.slow
def test_on_dask_with_threads_and_client_run(own, tmp_path):
    from engines import raw

    text = """
        import probes, time
        RATE, TABLE, CONFIG = 1, None, {"x": 0}
        def start(rate):
            global RATE, TABLE
            RATE, TABLE = rate, [rate]
        def read(): return RATE, TABLE
        def trial(x, at):
            CONFIG["x"] = x
            probes.hold(at, str(x))
            return CONFIG["x"]
        def through(config, x):
            config["x"] = x
            time.sleep(0.1)
            return CONFIG["x"]
    """
    code = own.load("model", text)
    with raw("dask", workers=1, threads=3) as client, safeexec.wrap(client) as ex:
        for rate in (5, 6):
            client.run(code.start, rate)
            assert [ex.submit(code.read).result() for _ in range(2)] == [(rate, [rate])] * 2
        futures = [ex.submit(code.trial, x, tmp_path) for x in (1, 2, 3)]
        until(lambda: holders(tmp_path))
        release(tmp_path)
        assert [future.result() for future in futures] == [1, 2, 3]
        futures = [ex.submit(code.through, code.CONFIG, x) for x in (1, 2, 3)]
        assert [future.result() for future in futures] == [1, 2, 3]


@pytest.mark.parametrize("start", ["{}", "{'built in': 0}"])
def test_what_a_module_registers_when_a_task_imports_it(one, own, start):
    own.write("plugin", "import $core as core\ncore.REGISTRY['plugin'] = 1")
    text = (
        f"REGISTRY, SIZE = {start}, 1\ndef task(_):\n    import $plugin\n    return SIZE * REGISTRY['plugin']"
    )
    core = own.load("core", text)
    for core.SIZE in (1, 2):
        assert set(each_way(one, core.task, 4)) == {core.SIZE}


def test_a_fill_follows_the_environment_and_context_variables(one, define, monkeypatch):
    code = define(
        """
        import contextvars, functools, os
        UNIT, LABEL = contextvars.ContextVar("unit"), None
        def label():
            global LABEL
            LABEL = LABEL or os.environ["RUN_NAME"] + UNIT.get()
            return LABEL
        @functools.cache
        def cached(): return os.environ["RUN_NAME"] + UNIT.get()
        """
    )
    for name, unit in ("aa", "ba", "bb"):
        monkeypatch.setenv("RUN_NAME", name)
        code.UNIT.set(unit)
        assert one.submit(code.label).result() == one.submit(code.cached).result() == name + unit


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_change_behind_a_read_only_array(one, define, size):
    code, series, buffer = (
        define("DATA = None\ndef total(): return DATA.sum()"),
        np.zeros(size),
        bytearray(size),
    )
    over_buffer = np.frombuffer(buffer, "u1")
    series.flags.writeable = over_buffer.flags.writeable = False
    for code.DATA in (series, np.lib.stride_tricks.sliding_window_view(series, 3), over_buffer):
        for _ in range(2):
            series.flags.writeable = True
            series += 1
            series.flags.writeable = False
            buffer[0] += 1
            assert one.submit(code.total).result() == code.total()


@pytest.mark.usefixtures("no_library_state")
def test_fills_follow_jaxs_settings_if_they_may_come_from_jax(one, define):
    code = define(
        """
        import functools, os, jax.numpy as jnp
        MODEL = TEXT = None
        @functools.cache
        def table(): return jnp.ones(1)
        def load():
            global MODEL
            if MODEL is None:
                MODEL = jnp.ones(1)
            return MODEL.dtype, table().dtype
        def read():
            global TEXT
            if TEXT is None:
                TEXT = os.urandom(8)
            return TEXT
        """
    )
    texts = set()
    for is_wide in (False, True, False, True):
        with jax.enable_x64(is_wide):
            assert one.submit(code.load).result() == (jax.numpy.ones(1).dtype,) * 2
            texts.add(one.submit(code.read).result())
    assert len(texts) == 1


HELD = """
    import functools, jax
    CONFIG, HISTORY, MODEL, STEP = {"rate": 1}, [], None, None
    class Holder:
        def __init__(self, held): self.held = held
    TRAINER = Holder(HISTORY)
    cached = functools.cache(lambda: Holder(CONFIG))
    def by_cache(): return cached().held["rate"]
    def by_fill():
        global MODEL
        if MODEL is None:
            MODEL = Holder(dict(**CONFIG))
        return MODEL.held["rate"]
    def by_jit():
        global STEP
        if STEP is None:
            STEP = jax.jit(lambda: CONFIG["rate"])
        return int(STEP())
    def by_default(config=CONFIG): return config["rate"]
    def trial(read, value):
        CONFIG["rate"] = value
        return read()
    def train(count):
        TRAINER.held[:] = range(count)
        return list(HISTORY)
"""


@pytest.mark.parametrize("read", ["by_cache", "by_fill", "by_jit", "by_default"])
def test_what_holds_a_variable_whole_sees_an_entry_that_the_task_sets(one, define, read):
    code = define(HELD)
    read = getattr(code, read)
    for code.CONFIG["rate"] in (1, 5):
        found = [one.submit(code.trial, read, 2), one.submit(read), one.submit(code.trial, read, 3)]
        assert [each.result() for each in found] == [2, code.CONFIG["rate"], 3]


def test_an_empty_list_that_another_variable_holds_stays_one_with_it(one, define):
    code = define(HELD)
    assert [one.submit(code.train, each).result() for each in (2, 3)] == [[0, 1], [0, 1, 2]]


def test_an_initializers_writes_keep_what_is_shared(own):
    code = own.load(
        "data",
        """
        import types, numpy as np
        CONFIG, DATA = {"rate": 1}, np.zeros(4)
        TRAIN, MODEL = DATA[:2], types.SimpleNamespace(config=CONFIG)
        def start():
            DATA[:], CONFIG["path"], MODEL.device = 1, "here", 0
        def task():
            CONFIG["rate"] = 9
            return MODEL.config["rate"], TRAIN.sum(), DATA.sum()
        """,
    )
    with safeexec.pool(1, initializer=code.start) as ex:
        for code.CONFIG["seed"] in range(2):
            assert ex.submit(code.task).result() == (9, 2, 4)


@pytest.mark.parametrize("decorator", ["", "@jax.jit", "@functools.cache"])
def test_a_static_method_follows_its_variables_and_its_replacement(one, define, decorator):
    code = define(
        f"""
        import functools, jax
        RATE = 1
        class Tools:
            @staticmethod
            {decorator or "@(lambda each: each)"}
            def rate(): return RATE
        def task(): return int(Tools.rate())
        """
    )
    for code.RATE in (1, 2):
        assert one.submit(code.task).result() == code.RATE
    code.Tools.rate = staticmethod(lambda: 7)
    assert one.submit(code.task).result() == 7
