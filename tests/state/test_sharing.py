"""Objects that share memory on the driver do so in a task, and those that are apart stay apart."""

import numpy as np
import pytest
from engines import opened

import safeexec

pytestmark = pytest.mark.filterwarnings("error::safeexec.SafeExecWarning")


def bump(first, second):
    first += 1
    return second.tolist()


PAIRS = {
    "shifted": lambda a: (a[1:-2], a[2:-1]),
    "reversed": lambda a: (a[:0:-1], a[2:]),
    "crossing": lambda a: (a[:, 1], a[2]),
    "bytes": lambda a: (a[2], a.view("u1")[2, 3:]),
    "windows": lambda a: (a, np.lib.stride_tricks.sliding_window_view(a[1], 2)),
    "apart": lambda a: (a[:, 0], a[:, 1]),
}


@pytest.mark.parametrize("size", [6, 200])
@pytest.mark.parametrize("pair", PAIRS)
def test_views_overlap_without_the_whole_array(one, pair, size):
    def make():
        return PAIRS[pair](np.zeros((size, 6 if pair == "crossing" else size)))

    (first, second), local = make(), bump(*make())
    assert one.submit(bump, first, second).result() == local
    assert list(one.map(bump, [first] * 3, [second] * 3)) == [local] * 3
    assert list(one.map(lambda both: bump(*both), [(first, second)] * 3)) == [local] * 3


def test_views_bring_little_more_than_themselves(one):
    grid, before = np.random.default_rng(0).random((1000, 1000)), one.stats().bytes_sent
    for pair in ((grid[0, 1:], grid[0, :-1]), (grid[:, 0], grid[:, 1]), (grid[0], grid[:, 1])):
        assert one.submit(np.dot, *pair).result() == pytest.approx(np.dot(*pair))
    assert one.stats().bytes_sent - before < 100_000


def test_variables_that_overlap_without_the_whole_array(one, define):
    code = define(
        """
        import numpy as np
        LEFT, RIGHT = (lambda line: (line[:4], dict(part=line[2:])))(np.zeros(6))
        def task(x):
            LEFT[2] += x
            return LEFT.tolist(), RIGHT["part"].tolist()
        """
    )
    for start in (0, 10, 20):
        code.LEFT[:] = code.RIGHT["part"][:] = start
        found = list(one.map(code.task, [1, 2]))
        for x, each in enumerate(found, 1):
            assert each == code.task(x)
            code.LEFT[2] = start


def test_a_map_over_the_rows_of_an_array_that_the_function_holds(one, define):
    code = define(
        """
        import numpy as np
        GRID = np.zeros((3, 2))
        def task(row):
            row += 1
            return GRID.tolist()
        """
    )
    found = list(one.map(code.task, code.GRID)), list(one.map(code.task, list(code.GRID)))
    for index, (first, second) in enumerate(zip(*found, strict=True)):
        alone = one.submit(code.task, code.GRID[index]).result()
        assert first == second == alone == code.task(code.GRID[index])
        code.GRID[:] = 0


def test_a_map_that_writes_to_views_by_keyword(one):
    def clip(whole, part):
        np.clip(whole, 0, 1, out=whole)
        return part.sum()

    wholes = [np.arange(4.0), np.arange(4.0)]
    assert list(one.map(clip, wholes, [each[:3] for each in wholes])) == [2, 2]


def test_a_view_of_a_modules_array_that_a_library_writes_to(one, own):
    text = "import numpy as np, scipy.linalg.blas as blas\nGRID = np.ones((2, 3))\n"
    code = own.load("model", f"{text}def task(row):\n    blas.dscal(5.0, row)\n    return GRID.tolist()")
    assert one.submit(code.task, code.GRID[1]).result() == code.task(code.GRID[1]) == [[1] * 3, [5] * 3]


def test_a_map_that_only_reads_such_rows_is_pickled_once(one):
    class Counted:
        times = 0

    def reduce(_):
        Counted.times += 1
        return int, ()

    safeexec.register_reducer(Counted, reduce)
    grid, counted = np.eye(50), Counted()
    assert list(one.map(lambda row: (counted, (grid @ row).sum())[1], grid)) == [1] * 50
    assert list(one.map(lambda row: (counted, (grid @ row).sum())[1], list(grid))) == [1] * 50
    assert list(one.map(lambda row, end: (counted, row[-1] - end[0])[1], grid, grid[:, -1:])) == [0] * 50
    assert Counted.times < 30


CLOSURES = """
    import functools, types
    class Lazy:
        table = None
        @functools.cached_property
        def made(self): return []
    def in_object(box=None):
        box = box or Lazy()
        def task(x):
            if box.table is None:
                box.table = x
            return box.table
        return task
    def in_dict(box=None):
        box = box or dict(table=None)
        def task(x):
            if box["table"] is None:
                box["table"] = x
            return box["table"]
        return task
    def in_property(box=None):
        box = box or [Lazy()]
        return lambda x: (box[0].made.append(x), box[0].made[0])[1]
"""


@pytest.mark.parametrize("name", ["in_object", "in_dict", "in_property"])
def test_closures_that_hold_equal_objects_fill_apart(one, define, name):
    make = getattr(define(CLOSURES), name)
    assert [one.submit(make(), x).result() for x in (1, 2, 3)] == [make()(x) for x in (1, 2, 3)]


@pytest.mark.parametrize("name", ["in_object", "in_dict"])
def test_closures_that_hold_one_object_fill_it_once(one, define, name):
    code = define(CLOSURES)
    make, box = getattr(code, name), code.Lazy() if name == "in_object" else {"table": None}
    assert [one.submit(make(box), x).result() for x in (1, 2)] == [make(box)(x) for x in (1, 2)]


LIBRARY = """
    import array, collections, ctypes, mmap, types
    import numpy as np

    class Tagged(np.ndarray):
        def __array_finalize__(self, obj):
            self.tag = getattr(obj, "tag", None)

    class Careful(Tagged):
        def __reduce__(self):
            make, args, state = super().__reduce__()
            return make, args, (state, self.tag)
        def __setstate__(self, state):
            super().__setstate__(state[0])
            self.tag = state[1]

    def tagged(array, cls=Tagged):
        array = array.view(cls)
        array.tag = "volts"
        return array

    def shown(obj):
        items = obj.tolist() if hasattr(obj, "tolist") else list(obj)
        return type(obj).__name__, getattr(obj, "tag", None), items

    def both_ways(first, second):
        seen = [shown(first), shown(second)]
        for number, (one, other) in enumerate([(first, second), (second, first)], 7):
            if isinstance(one, np.ma.MaskedArray):
                one[-1] = np.ma.masked
            if not isinstance(one, np.ndarray):
                one[1] = one[-1] = number
            elif one.flags.writeable:
                np.asarray(one)[...] = number
            seen.append(shown(other))
        return seen

    def grid():
        return np.arange(24.0).reshape(4, 6).copy()
"""
# Each is an expression for some memory, and one for two objects over `m`, which is that memory.
SHARING = {
    "masked": ("grid()", "np.ma.array(m[1]), m"),
    "masked twice": ("np.ma.array(grid(), mask=grid() > 20)", "m[:3], m[1:]"),
    "masked whole": ("np.ma.array(grid(), mask=grid() > 20)", "m, m[1]"),
    "mask": ("np.ma.array(grid(), mask=grid() > 20)", "m, m.mask"),
    "matrix": ("grid().view(np.matrix)", "m, m[:, 1]"),
    "recarray": ("np.rec.fromarrays(grid()[:2], names='x,y')", "m, m.y"),
    "subclass": ("tagged(grid())", "m[:, 2], np.asarray(m)[1]"),
    "own pickle": ("tagged(grid(), Careful)", "m, m[1]"),
    "bytearray": ("bytearray(range(32))", "np.frombuffer(m, 'u1', 20), np.frombuffer(m, 'u2', offset=8)"),
    "bytearray itself": ("bytearray(range(32))", "m, np.frombuffer(m, 'u2', offset=8)"),
    "array.array": ("array.array('d', range(6))", "np.frombuffer(m), m"),
    "ctypes": ("(ctypes.c_double * 6)()", "np.frombuffer(m)[1:], np.ctypeslib.as_array(m)[:4]"),
    "pointer": (
        "grid()",
        "m, np.ctypeslib.as_array(m[1].ctypes.data_as(ctypes.POINTER(ctypes.c_double)), [3])",
    ),
    "mmap": ("mmap.mmap(-1, 48)", "np.frombuffer(m)[:4], np.frombuffer(m)[2:]"),
    "mmap as buffer": ("mmap.mmap(-1, 48)", "np.ndarray(4, buffer=m), np.ndarray(4, buffer=m, offset=16)"),
    "memoryview": ("grid()", "m, np.asarray(memoryview(m))[1]"),
    "column": ("grid()", "m[:, 1], m[3]"),
    "part": ("grid()", "m[1:3], m"),
    "shifted": ("grid()", "m[:3], m[2:]"),
    "backwards": ("grid()", "m[::-2, ::-1], m.T[1:]"),
    "read-only": ("grid()", "np.broadcast_to(m[1], (2, 6)), m[:, 2]"),
    "large": ("np.zeros((100, 200))", "m[:60], m[40:]"),
    "objects": ("grid().astype(object)", "m, m[:, 1]"),
    "objects, crossing": ("grid().astype(object)", "m[::-1, 1], m[2]"),
    "objects in a subclass": ("tagged(grid().astype(object))", "m[:3], np.broadcast_to(m[1], (2, 6))"),
    "objects in a field": ("np.zeros(4, 'i1,O,f8')", "m[1:], m['f2']"),
    "record": ("np.zeros(4, 'i4,f8')", "m, m[2]"),
    "record of a recarray": ("np.zeros(4, 'i4,f8').view(np.recarray)", "m[1], m.f1"),
    "record twice": ("np.zeros(4, 'i4,O')", "m[3], m[3]"),
}
PLACES = """
    FIRST, SECOND = make()
    NESTED = (lambda a, b: (types.SimpleNamespace(parts=(a, 1)), {"part": b}))(*make())
    LEFT, RIGHT = NESTED
    def variables(_=None): return both_ways(FIRST, SECOND)
    def first_given(first): return both_ways(first, SECOND)
    def second_given(second): return both_ways(FIRST, second)
    def nested(_=None): return both_ways(LEFT.parts[0], RIGHT["part"])
    def nested_given(given): return both_ways(LEFT.parts[0], given["part"])
    def together(_=None): return both_ways(NESTED[0].parts[0], NESTED[1]["part"])
"""


@pytest.mark.parametrize("kind", SHARING)
def test_any_kind_of_view_shares_its_memory_wherever_it_is_held(one, define, kind):
    memory, pair = SHARING[kind]
    code = define(f"{LIBRARY}\n    def make(): m = {memory}; return {pair}\n{PLACES}")
    local = code.both_ways(*code.make())
    for _ in range(2):  # A module's worker starts with what its own import made, and then gets the driver's.
        first, second = code.FIRST, code.SECOND
        for task, *args in [
            (code.both_ways, first, second),
            (code.variables, 0),
            (code.first_given, first),
            (code.second_given, second),
            (code.nested, 0),
            (code.nested_given, dict(code.RIGHT)),
            (code.together, 0),
            (lambda _, second=second: code.second_given(second), 0),
        ]:
            assert one.submit(task, *args).result() == local, task
            assert list(one.map(task, *([each] * 3 for each in args))) == [local] * 3, task
        code.variables(), code.nested()
        local = code.variables()
        assert code.nested() == local


def test_an_array_over_a_ctypes_structure_that_is_an_argument_too(one, own):
    code = own.load(
        "points",
        "import ctypes\nclass Point(ctypes.Structure):\n    _fields_ = [(n, ctypes.c_double) for n in 'xy']\n"
        "def task(point, array):\n    array += 1\n    return point.y",
    )
    point = code.Point(1, 2)
    assert one.submit(code.task, point, np.frombuffer(point)).result() == 3


def test_a_subclass_keeps_its_attributes_though_one_cannot_be_sent(one, define):
    code = define(
        f"""{LIBRARY}
    import threading
    DATA = tagged(grid())
    DATA.lock, DATA.row = threading.Lock(), DATA[1]
    def task(_):
        with DATA.lock:
            DATA.row += 1
        return shown(DATA)
    """
    )
    for _ in range(2):
        assert list(one.map(code.task, range(2))) == [code.task(0)] * 2


def test_a_masked_array_over_a_copy_on_write_map(one, tmp_path):
    np.arange(4.0).tofile(tmp_path / "data")
    data = np.memmap(tmp_path / "data", float, "c")
    masked = np.ma.array(data, mask=[0, 1, 0, 0], fill_value=9, hard_mask=True)
    seen = one.submit(lambda x: (x.filled().tolist(), x.hardmask, x is np.ma.masked), masked)
    assert seen.result() == ([0, 9, 2, 3], True, False)
    assert one.submit(lambda x: x is np.ma.masked, np.ma.masked).result()
    assert one.submit(bump, data, masked).result() == bump(data, masked)


def test_instances_of_a_subclass_in_a_mapped_file(one, tmp_path):
    class Tagged(np.ndarray):
        pass

    data = np.memmap(tmp_path / "data", float, "w+", shape=(3, 3)).view(Tagged)
    assert one.submit(bump, data[:, 1], data[1]).result() == [0, 1, 0]
    assert data.tolist() == [[0, 1, 0]] * 3


def test_views_around_a_modules_array_leave_the_workers_other_variables_alone(one, own):
    code = own.load(
        "model",
        "import numpy as np\nALL = np.zeros(6)\nHEAD = SAME = ALL[:3]\n__safeexec_local__ = ['ALL']\n"
        "def task(part):\n    part += 1\n    return HEAD.tolist(), SAME is HEAD\n"
        "def rest():\n    return ALL.tolist()",
    )
    for stop in (4, 6, 5):
        code.ALL[3:] = stop
        assert one.submit(code.task, code.ALL[2:stop]).result() == ([0, 0, 1], True)
    assert one.submit(code.rest).result() == [0] * 6


COLUMNS = {
    "rows": "[GRID[:3]]",
    "a list of rows": "[list(GRID[2::-1])]",
    "parts of rows": "[GRID[:3, ::-2]]",
    "unlike rows": "[[GRID[0], GRID[1, 1:]]]",
    "nested": "[[{'a': [row]} for row in GRID[:3]]]",
    "beside text": "[GRID[:3], ['a', 'b', 'c']]",
    "each other": "[(rows := np.ones((3, 4))), rows[:, 1:]]",
    "each other, nested": "[(rows := np.ones((3, 4))), [[row[1:]] for row in rows]]",
    "each other and the function": "[GRID[:3], GRID[:3, 1:]]",
    "a buffer": "[(data := [bytearray(8), bytearray(8)]), [np.frombuffer(each) for each in data]]",
}


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize("columns", COLUMNS)
def test_views_in_a_map_that_only_a_library_writes_to(one, define, columns, rows):
    code = define(
        f"""
        import numpy as np
        GRID = np.ones(({rows}, 4))
        def columns(): return {COLUMNS[columns]}
        def task(row, other=None):
            row = row["a"][0] if isinstance(row, dict) else np.asarray(row)
            np.add(row, 1, row)
            return GRID[:3].tolist(), repr(other), row
        """
    )
    found = [(*rest, row.tolist()) for *rest, row in one.map(code.task, *code.columns())]
    for index, each in enumerate(found):
        *rest, row = code.task(*[column[index] for column in code.columns()])
        assert each == (*rest, row.tolist())
        code.GRID[:] = 1


def test_a_view_stays_one_after_a_call_has_written_elsewhere_in_a_large_variable(one, own):
    text = "import numpy as np\nGRID = np.zeros((3000, 4))\n"
    code = own.load(
        "model", f"{text}def task(row):\n    GRID[-1] += 1\n    return np.shares_memory(row, GRID)"
    )
    row = code.GRID[0]
    assert all(one.map(code.task, code.GRID[:5]))
    assert all(one.map(lambda _: code.task(row), range(5)))


@pytest.mark.slow
def test_views_of_a_modules_array_on_the_threads_of_one_worker(own):
    code = own.load(
        "model",
        "import time, numpy as np\nGRID = np.zeros((2, 3))\nCOLUMN = GRID[:, 0]\n"
        "def task(row):\n    np.add(row, 1, row)\n    time.sleep(0.02)\n    return COLUMN.sum(), row[1]",
    )
    with opened("dask", workers=1, threads=3) as ex:
        futures = []
        for number in range(9):
            code.GRID[0, 1] = number
            futures.append(ex.submit(code.task, code.GRID[0]))
        assert [each.result() for each in futures] == [(1, number + 1) for number in range(9)]


@pytest.mark.parametrize("wrap", ["{}", "[{}]", "(1, dict(deep=[{}]))"])
def test_an_item_of_a_map_is_the_object_that_its_function_holds(one, define, wrap):
    code = define(
        f"""
        import functools
        CONFIG, BYTES = dict(sizes=[1], seen={{2}}), bytearray(2)
        def wrap(item): return {wrap.format("item")}
        def find(item):
            while type(item) is tuple or (type(item) is list and item != [1]):
                item = item[-1]["deep"] if type(item) is tuple else item[0]
            return item
        def task(item): return [find(item) is each for each in (CONFIG, *CONFIG.values(), BYTES)]
        def holding(held): return lambda item: find(item) is held
        """
    )
    for item in (code.CONFIG, *code.CONFIG.values(), code.BYTES, {"other": 1}):
        items = [code.wrap(item)] * 2
        for task in (code.task, code.holding(item)):
            assert list(one.map(task, items)) == list(map(task, items))


def test_a_map_that_is_sent_call_by_call_starts_from_the_drivers_generator(one):
    rng, config = np.random.default_rng(0), {"rate": 1}
    draws = one.map(lambda given: (given is config) * rng.random(), [config] * 2)
    assert next(draws) == np.random.default_rng(0).random()


def test_a_record_alone_can_be_written_to(one):
    def task(record):
        record["f0"] += 1
        return record

    table = np.zeros(3, "i4,f8")
    found = list(one.map(task, table))
    assert [task(each).tolist() for each in found] == [task(task(each)).tolist() for each in table]


def test_objects_that_hold_views_of_their_own_array(one, define):
    code = define(
        """
        import types, numpy as np
        class Board(np.ndarray): pass
        def make(cls=np.ndarray):
            board = np.empty((2, 2), object).view(cls)
            for row, column in np.ndindex(2, 2):
                board[row, column] = types.SimpleNamespace(board=board, row=board[row])
            return board
        BOARD = make()
        def task(board):
            cell = board[1, 0]
            cell.row[1] = 5
            return cell.board is board, cell.row[0] is cell, board[1, 1], BOARD[1, 1] == 5
        """
    )
    for board in (code.make(), code.make(code.Board), code.BOARD):
        assert [one.submit(code.task, board).result() for _ in range(2)] == [code.task(board)] * 2


INSIDE = {
    "sparse": ("scipy.sparse.csr_array(np.eye(3))", "m.data"),
    "sparse, a view": ("scipy.sparse.csr_array(np.eye(3))", "m.data[1:]"),
    "chain": ("collections.ChainMap({0: 1})", "m.maps[0]"),
    "user list": ("collections.UserList([1])", "m.data"),
    "deque": ("collections.deque([[1], [2]])", "m[1]"),
    "tuple": ("(1, ([1],))", "m[1][0]"),
    "odd key": ("collections.OrderedDict({1j: [1], 2j: [2]})", "m[2j]"),
    "array of objects": ("np.array([None, {0: 1}])", "m[1]"),
    "partial": ("functools.partial(max, [1])", "m.args[0]"),
    "method": ("collections.UserList([1]).copy", "m.__self__.data"),
    "wide": ("[[n] for n in range(1500)]", "m[-1]"),
    "wide closure": ("(lambda rows: lambda: rows)([[n] for n in range(1500)])", "m()[-1]"),
}


@pytest.mark.parametrize("kind", INSIDE)
def test_a_part_of_a_variable_is_itself_wherever_it_lies(one, define, kind):
    whole, part = INSIDE[kind]
    code = define(
        f"""
        import collections, functools, numpy as np{", scipy.sparse" * ("scipy" in whole)}
        def part(m): return {part}
        WHOLE = {whole}
        OTHER = dict(part=part(WHOLE))
        def given(x):
            x[0] += 1
            return part(WHOLE)[0]
        def held(_): return given(OTHER["part"])
        """
    )
    for _ in range(2):
        for task in (code.given, code.held):
            part = code.part(code.WHOLE)
            assert [one.submit(task, part).result(), *one.map(task, [part] * 2)] == [task(part)] * 3


def test_what_a_librarys_object_leaves_out_of_its_pickle_is_sent_with_the_task(one, own):
    text = "import http.cookies\nITEM = http.cookies.Morsel()\ndef task(x): return x, ITEM.key"
    code = own.load("model", text)
    code.ITEM.cache = [1]
    assert one.submit(code.task, code.ITEM.cache).result() == code.task(code.ITEM.cache)


def test_an_equal_copy_of_a_view_is_no_view(one, define):
    code = define(
        """
        import numpy as np
        GRID = np.zeros((3, 2))
        ROW, OTHER = GRID[0], dict(row=GRID[1])
        def task():
            GRID[...] += 1
            found = ROW.tolist(), OTHER["row"].tolist()
            GRID[...] -= 1
            return found
        """
    )
    for change in (
        "ROW = ROW.copy()",
        "ROW = GRID[0]",
        "OTHER['row'] = OTHER['row'].copy()",
        "GRID = GRID.copy()",
        "OTHER['row'] = ROW = GRID[2]",
    ):
        exec(change, vars(code))
        assert [one.submit(code.task).result() for _ in range(2)] == [code.task()] * 2, change


@pytest.mark.parametrize("value", ["dict(n=1)", "dict()"])
@pytest.mark.parametrize("is_used_before", [False, True])
@pytest.mark.parametrize("start", ["B = A", "B = dict(A)"])
def test_equal_variables_are_one_object_only_if_they_are_on_the_driver(
    one, define, start, is_used_before, value
):
    code = define(
        f"""
        A = {value}
        {start}
        C, D = [dict(n=1)], (dict(n=1),)
        def task():
            A["new"] = C[0]["new"] = 1
            found = "new" in B, "new" in D[0], A is B, C[0] is A
            A.pop("new"), C[0].pop("new", None)
            return found
        """
    )
    changes = ["B = dict(B) if A is B else A"] * 3 + ["D = tuple(C)", "C[0] = dict(C[0])"]
    for change in ["pass"] * is_used_before + changes + ["C[0] = A", "A = dict(A)"] * ("n" in value):
        exec(change, vars(code))
        assert [one.submit(code.task).result() for _ in range(2)] == [code.task()] * 2, change


def test_an_empty_part_stays_shared_after_the_driver_changes_its_holder(one, define):
    code = define(
        """
        LOG = []
        STATE = dict(log=LOG, seen=set(), step=0)
        OTHER = dict(seen=STATE["seen"])
        def task():
            LOG.append(1), OTHER["seen"].add(1)
            found = len(STATE["log"]), len(STATE["seen"]), STATE["step"]
            LOG.clear(), OTHER["seen"].clear()
            return found
        """
    )
    for change in ("pass", "STATE['step'] = 1", "LOG = []", "OTHER['seen'] = set()"):
        exec(change, vars(code))
        assert [one.submit(code.task).result() for _ in range(2)] == [code.task()] * 2, change


def test_a_fill_in_place_of_a_shared_empty_part_is_kept(one, own):
    code = own.load(
        "model",
        """
        import types
        CACHE = {}
        BOX = types.SimpleNamespace(cache=CACHE, step=0)
        def task(x):
            if not BOX.cache:
                BOX.cache = {"first": x}
            return BOX.cache["first"], len(CACHE)
        def other(x): return task(x)
        """,
    )
    code.BOX.step = 1
    tasks = list(enumerate([code.task, code.other] * 2))
    assert [one.submit(task, x).result() for x, task in tasks] == [task(x) for x, task in tasks]


@pytest.mark.parametrize("name", ["numbers", "objects"])
def test_a_column_that_pandas_copies_on_write_stays_apart_from_its_frame(one, name):
    def task(frame, column):
        column.iloc[0] = column.iloc[1]
        return frame[name].tolist(), column.tolist()

    frame = pytest.importorskip("pandas").DataFrame({"numbers": [1.0, 2.0], "objects": [(1,), None]})
    assert one.submit(task, frame, frame[name]).result() == task(frame, frame[name])


def test_a_variable_stays_apart_from_its_copy_when_it_is_loaded_again(one, own):
    text = "import numpy as np\nA = B = np.zeros(20_000)\ndef task():\n    B[0] += 1\n    return A[0]"
    code = own.load("model", text)
    assert one.submit(code.task).result() == 1
    code.A = code.A.copy()
    assert [one.submit(code.task).result() for _ in range(3)] == [code.task()] * 3


def test_jits_in_variables_hold_the_object_that_the_driver_has_changed(one, own):
    code = own.load(
        "model",
        """
        import jax
        class Model:
            def __init__(self): self.scale, self.sizes = 1.0, [1]
            def __call__(self, x):
                TRACES[x.dtype] = TRACES.get(x.dtype, 0) + 1
                return x * self.scale
        MODEL, CONFIG, TRACES = Model(), dict(scale=1.0), {}
        __safeexec_local__ = ["TRACES"]
        JITS = jax.jit(MODEL), jax.jit(MODEL.__call__)
        CLOSED = (lambda config: jax.jit(lambda x: x * config["scale"]))(CONFIG)
        def read(): return [float(each(1.0)) for each in (*JITS, CLOSED)], MODEL.scale, sum(TRACES.values())
        def other(): return read()
        def write(scale):
            MODEL.scale = CONFIG["scale"] = scale
            return read()[0]
        """,
    )
    for scale in (1.0, 5.0):
        code.MODEL.scale = code.CONFIG["scale"] = scale
        first, *rest = (one.submit(task).result() for task in (code.read, code.other, code.read))
        assert first[0] == [scale] * 3
        assert rest == [first] * 2
        assert [one.submit(code.write, x).result() for x in (2.0, 3.0)] == [[2.0] * 3, [3.0] * 3]


def test_a_fill_that_holds_another_variable_is_kept(one, own):
    code = own.load(
        "model",
        """
        import types
        TABLE, BOX, FIRST = [1], types.SimpleNamespace(table=None, by=None), None
        def task(x):
            global FIRST
            if BOX.table is None:
                BOX.table = TABLE
            if BOX.by is None:
                BOX.by = x
            if FIRST is None:
                FIRST = [TABLE, x]
            return BOX.table is FIRST[0] is TABLE, BOX.by, FIRST[1]
        def other(x): return task(x)
        """,
    )
    tasks = list(enumerate([code.task, code.other] * 2))
    assert [one.submit(task, x).result() for x, task in tasks] == [task(x) for x, task in tasks]


@pytest.mark.parametrize("array", ["grid()[:, ::2]", "np.ones((200, 200))", "grid().astype(object)"])
def test_a_subclass_keeps_its_attributes_in_a_result(one, define, array):
    code = define(
        f"""{LIBRARY}
    import threading
    def task(is_locked):
        found = tagged({array})
        found.itself, found.lock = found, is_locked and threading.Lock()
        return found
    """
    )
    for is_locked in (False, True):
        found, local = one.submit(code.task, is_locked).result(), code.task(is_locked)
        assert code.shown(found) == code.shown(local)
        assert found.itself is found
        assert (type(found.lock), found.flags.writeable) == (type(local.lock), True)


def test_views_of_strings_arrive_whole(one):
    names = np.array(["long" * 9, "b", "c" * 300], "T")
    sent = names, names[1:], np.ma.array(names, mask=[0, 1, 0])
    assert one.submit(lambda *all: [each.tolist() for each in all], *sent).result() == [
        e.tolist() for e in sent
    ]
