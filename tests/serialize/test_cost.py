"""Work grows in proportion to the input, and nesting has a limit. Work is counted in calls, not timed."""

import itertools
import sys
import threading

import jax
import pytest
import serialization
from serialization import SHAPES, Node

import safeexec
from safeexec._serialize.pickling.nesting import MAX_DEPTH, SURE_DEPTH


def work(obj):
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        serialization.with_safeexec(obj)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize("name", SHAPES)
def test_ten_times_the_input_takes_at_most_fifteen_times_the_calls(name):
    make, _ = SHAPES[name]
    serialization.with_safeexec(make(2))
    assert work(make(200)) <= 15 * work(make(20))


def chain(link, depth):
    end = abs
    for _ in range(depth):
        end = link(end)
    return end


LINKS = {
    "lists": (lambda inner: [inner], lambda outer: outer[0]),
    "objects": (Node, lambda outer: outer.value),
    "closures": (lambda inner: lambda: inner, lambda outer: outer()),
    "jits": (lambda inner: jax.jit(lambda: inner), lambda outer: outer.__wrapped__()),
}


@pytest.mark.parametrize("name", LINKS)
def test_the_deepest_nesting_goes_there_and_back(pool, name):
    link, unlink = LINKS[name]

    def depth(outer):
        return next(n for n in itertools.count(1) if (outer := unlink(outer)) is abs)

    deep, limit = chain(link, SURE_DEPTH), sys.getrecursionlimit()
    there, back = pool.submit(lambda given: (depth(given), given), deep).result()
    assert there == depth(back) == SURE_DEPTH
    assert sys.getrecursionlimit() == limit


@pytest.mark.parametrize("name", LINKS)
def test_deeper_nesting_is_refused(pool, name):
    deep = chain(LINKS[name][0], MAX_DEPTH + 1 if name == "jits" else 100 * MAX_DEPTH)
    errors = []
    thread = threading.Thread(target=lambda: errors.append(pool.submit(id, deep).exception()))
    thread.start()
    thread.join()
    assert isinstance(errors[0], safeexec.SendError)
    assert f"more than {SURE_DEPTH} levels deep" in str(errors[0])


def test_a_chain_of_sixty_jits(pool):
    f = chain(lambda inner: jax.jit(lambda x: inner(x) + 1), 60)
    assert pool.submit(f, 0).result() == 60


def test_jits_that_lead_to_each_other_share_a_blob_and_follow_a_rebinding(pool):
    model, offset = Node(), 0
    model.value = [jax.jit(lambda x, i=i: x * len(model.value) + i + offset) for i in range(30)]
    assert len(safeexec.dumps(model)) < 30 * len(safeexec.dumps(jax.jit(lambda x: x)))
    for offset in (0, 100):
        assert [pool.submit(model.value[i], 1).result() for i in (29, 3)] == [59 + offset, 33 + offset]
    assert pool.submit(lambda f: f, model.value[7]).result() is model.value[7]


def test_a_change_is_seen_among_many_values_that_overlap(pool):
    nodes = [Node(0) for _ in range(300)]
    readers = [lambda x, own=[nodes, i]: x + own[0][own[1]].value for i in range(10)]
    for nodes[9].value in (0, 5):
        assert pool.submit(lambda fs: jax.jit(fs[9])(1), readers).result() == 1 + nodes[9].value


def test_data_that_many_jits_capture_is_not_sent_for_each(pool):
    table = [float(i) for i in range(20_000)]
    jits = [jax.jit(lambda x, i=i: x + table[i]) for i in range(100)]
    outer = jax.jit(lambda x: jits[1](x) + jits[99](x))
    for many in (jits, outer):
        assert len(safeexec.dumps(many)) < 10 * len(safeexec.dumps(table))
    assert pool.submit(lambda: (int(jits[50](1)), int(outer(0)))).result() == (51, 100)
