"""Objects that share memory on the driver do so in a task, and those that are apart stay apart."""

import numpy as np
import pytest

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
    assert Counted.times < 10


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
