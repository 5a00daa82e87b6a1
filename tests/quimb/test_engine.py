"""The native engine against NumPy: every route that a contraction can take, layouts, memory and parts."""

import itertools
import pickle

import counting
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_losses
from graphs import read_function
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend import core
from jax.interpreters import ad
from random_losses import DTYPES, random_array

from safeexec.quimb._autodiff import (
    Graph,
    gradients,
    make_plan,
    ops,
    partition,
    run_with_numpy,
)
from safeexec.quimb._autodiff.cpu.arena import Allocator
from safeexec.quimb._autodiff.graph import ancestors
from safeexec.quimb._autodiff.xla import XlaFunction


def inputs_for(*arrays):
    graph = Graph()
    return [graph.input(array.shape, array.dtype) for array in arrays]


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    tolerance = 100 * np.finfo(actual.dtype).eps * max(1, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def check_contraction(equation, sizes, dtype):
    left, right, out = equation.replace("->", ",").split(",")
    arrays = [
        random_array([sizes[x] for x in labels], dtype, seed)
        for seed, labels in enumerate((left, right, out))
    ]
    x, y, g = nodes = inputs_for(*arrays)
    product = ops.contract(x, left, y, right, out)
    plan = make_plan(nodes, [product, *gradients([product], [x, y], [g])])
    results = plan.load(cache=False, thread_count=2)(*arrays)
    a, b, c = (array.astype(complex) for array in arrays)
    assert_close(results[0], np.einsum(equation, a, b, optimize=True))
    assert_close(results[1], np.einsum(f"{out},{right}->{left}", c, b, optimize=True))
    assert_close(results[2], np.einsum(f"{out},{left}->{right}", c, a, optimize=True))
    return plan, results, arrays


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.slow_on("float64", "complex64")
@pytest.mark.parametrize(
    ("equation", "sizes"),
    [
        ("ik,kj->ij", (37, 45, 19)),
        ("ki,jk->ji", (37, 45, 19)),
        ("k,k->", (1, 1, 70001)),
        ("ik,jk->ij", (3, 5, 1500)),
        ("ikj,kl->ilj", (300, 2, 2, 2)),
        ("ikj,kl->ilj", (128, 1024, 8, 8)),
        ("ikj,ljk->il", (260, 16, 17, 270)),
        ("lik,lkj->lij", (256, 257, 258, 2)),
        ("lik,lkj->lij", (203, 97, 98, 3)),
        ("ki,jk->ij", (50, 301, 400)),
        ("i,j->ji", (9, 70)),
        ("ji,ik->kij", (40, 7, 3)),
    ],
    ids=[
        "tiles",
        "packed",
        "dot",
        "long",
        "gate",
        "threads",
        "blas",
        "batched blas",
        "pieces of rows",
        "pieces of columns",
        "outer",
        "no sum",
    ],
)
def test_routes_of_a_contraction(equation, sizes, dtype):
    plan, results, arrays = check_contraction(equation, dict(zip("ijkl", sizes, strict=False)), dtype)
    again = pickle.loads(pickle.dumps(plan)).load(cache=False, thread_count=1)(*arrays)
    assert all(map(np.array_equal, results, again))


@settings(max_examples=25)
@given(st.randoms(use_true_random=False), st.sampled_from(["float32", "complex128"]))
def test_random_contractions(random, dtype):
    roles = {label: random.choice(["01", "02", "12", "012"]) for label in "abcdefg"[: random.randint(1, 7)]}
    groups = ([label for label, role in roles.items() if side in role] for side in "012")
    equation = "{},{}->{}".format(*("".join(random.sample(group, len(group))) for group in groups))
    check_contraction(equation, {label: random.choice([1, 2, 2, 3, 4, 7]) for label in roles}, dtype)


@settings(max_examples=40)
@given(st.randoms(use_true_random=False), st.sampled_from(["float32", "complex128"]))
def test_random_layouts(random, dtype):
    expected = array = random_array((2, 3, 4, 30), dtype)
    (node,) = (x,) = inputs_for(array)
    for _ in range(6):
        order = random.sample(range(node.ndim), node.ndim)
        first = random.choice([size for size in range(1, 31) if node.size % size == 0])
        key = tuple(
            random.choice([slice(None), slice(None, None, -1), slice(size // 4, None, 2)])
            for size in node.shape
        )
        node, expected = random.choice(
            [
                (ops.transpose(node, order), expected.transpose(order)),
                (ops.reshape(node, (first, node.size // first)), expected.reshape(first, -1)),
                (node[key], expected[key]),
                (node * node[-1] + 1, expected * expected[-1] + 1),
                (ops.stack([node, -node], 1), np.stack([expected, -expected], 1)),
                (
                    node - ops.reshape(ops.transpose(node, order), node.shape),
                    expected - expected.transpose(order).reshape(node.shape),
                ),
            ]
        )
    outputs = make_plan([x], [node, ops.sum(node, [0]), ops.imag(node)]).load(cache=False)(array)
    for output, wanted in zip(outputs, [expected, expected.sum(0), expected.imag], strict=True):
        assert_close(output, wanted)


def test_long_sums_keep_their_precision():
    array = np.full((1 << 22, 2), 0.1, "float32")
    (x,) = inputs_for(array)
    whole, columns = make_plan([x], [ops.sum(x), ops.sum(x, [0])]).load(cache=False)(array)
    np.testing.assert_allclose([whole / 2, *columns], 0.1 * (1 << 22), rtol=1e-4)


def test_an_input_keeps_its_value_and_a_missing_one_is_refused():
    x, y = inputs_for(np.ones(2), np.ones(2))
    run = make_plan([x, y], [x * y]).load(cache=False)
    assert [run([1, 2], [3, 4])[0].tolist(), run([5, 6], None)[0].tolist()] == [[3, 8], [15, 24]]
    with pytest.raises(ValueError, match="not among the plan's inputs"):
        make_plan([x], [x * y])


def test_memory_is_reused():
    (x,) = (node,) = inputs_for(np.ones(1 << 16))
    for _ in range(50):
        node = node * node
    assert make_plan([x], [node]).bytes < 4 * 8 << 16


@given(st.lists(st.tuples(st.integers(1, 300_000), st.integers(0, 9)), max_size=60))
def test_live_places_never_overlap(requests):
    allocator, live = Allocator(), []
    for size, victim in requests:
        live.append((allocator.take(size), size))
        spans = [*sorted(live), (allocator.size, 0)]
        assert all(
            start + length <= following for (start, length), (following, _) in itertools.pairwise(spans)
        )
        if victim < len(live):
            allocator.release(*live.pop(victim))


@pytest.mark.slow
def test_xla_computes_a_whole_graph_as_the_engine_does():
    """This is the route for a GPU."""
    names = ["matmul", "batched", "index", "pad", "largest", "where", "truncation", "qr", "eigh", "cumsum"]
    loss = random_losses.loss_of([(name, 2 + at, 1 + at) for at, name in enumerate(names)])
    arrays = [random_array((3, 3), "complex128", seed) for seed in range(3)]
    nodes = inputs_for(*arrays)
    with jax.enable_x64(True):
        (value,) = read_function(lambda a, b, c: loss([a, b]) + loss([c, a]), *nodes)
    outputs = [value, *gradients([value], nodes)]
    through_xla = XlaFunction(nodes, ancestors(outputs), outputs).load(None)(*arrays)
    for actual, expected in zip(
        through_xla, make_plan(nodes, outputs).load(cache=False)(*arrays), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_xla_gets_like_contractions_as_one():
    nodes = inputs_for(*[np.ones((2, 2), "float32")] * 20)
    outputs = [(a @ b) @ a for a, b in itertools.pairwise(nodes)]
    assert XlaFunction(nodes, ancestors(outputs), outputs)._lowered.as_text().count("dot_general") == 2


def part_sizes(function, *arrays):
    terms = partition.terms_of(read_function(function, *inputs_for(*arrays)))
    return [len(run) for run, _ in partition.into_parts(terms, 0)]


def test_terms_are_kept_together_if_they_are_small_or_share_their_work():
    def apart(*arrays):
        return sum((array @ array).sum() for array in arrays)

    def together(*arrays):
        return sum(jnp.vdot(arrays[0] @ arrays[0] @ arrays[0], array) for array in arrays)

    small, large = ([np.ones((size, size), "float32")] * 4 for size in (4, 500))
    assert (part_sizes(apart, *small), part_sizes(together, *large)) == ([5], [5])
    assert len(part_sizes(apart, *large)) == 4


def test_terms_that_share_work_are_put_side_by_side():
    def interleaved(a, b):
        rows, columns = a @ a @ a, b @ b @ b
        return [(rows if at % 2 else columns)[at].sum() for at in range(8)]

    terms = read_function(interleaved, *inputs_for(*[np.ones((500, 500), "float32")] * 2))
    assert [run for run, _ in partition.into_parts(terms, 0)] == [terms[::2], terms[1::2]]


def test_a_registered_primitive_runs_once_for_value_and_gradient_and_compiles_nothing():
    calls, cube, both = [], core.Primitive("test_cube"), core.Primitive("test_cube_and_slope")
    both.multiple_results = True
    cube.def_abstract_eval(lambda x: x)
    both.def_abstract_eval(lambda x: [x, x])
    ad.primitive_jvps[cube] = lambda xs, dxs: (lambda y, slope: (y, slope * dxs[0]))(*both.bind(*xs))
    run_with_numpy(cube, lambda x: x**3)
    run_with_numpy(both, lambda x: calls.append(x.copy()) or [x**3, 3 * x**2])
    array = np.float32([1, 2])
    nodes = inputs_for(array)
    with counting.compiles() as compiled:
        (value,) = read_function(lambda x: cube.bind(x).sum(), *nodes)
        results = make_plan(nodes, [value, *gradients([value], nodes)]).load(cache=False)(array)
    assert (np.append(*results).tolist(), len(calls), compiled) == ([9, 3, 12], 1, [])
