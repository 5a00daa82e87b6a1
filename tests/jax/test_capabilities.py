"""A change inside JAX costs one feature. Each capability is removed in turn, on driver and worker alike."""

import collections
import contextlib
import dataclasses
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_same, run_script

import safeexec
from safeexec._jax import compat, config

X = np.float32([1, 2, 3])


def set_fault(name, fault):
    """Make a capability's check fail or, given None, run again."""
    capability = compat.CAPABILITIES[name]
    vars(capability).pop("fault", None)
    capability.warned = False
    if fault:
        capability.fault = fault
    config._carried.cache_clear()


@pytest.fixture(scope="module")
def worker():
    with safeexec.pool(1) as ex:
        yield ex


@contextlib.contextmanager
def removed(name, ex):
    """Gives the texts of the warnings about `name`."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ex.submit(set_fault, name, "removed").result()
        set_fault(name, "removed")
        try:
            yield texts
        finally:
            set_fault(name, None)
            ex.submit(set_fault, name, None).result()
    texts += [str(each.message) for each in caught if repr(name) in str(each.message)]


def test_this_jax_has_every_capability_and_the_check_says_so():
    report = subprocess.run([sys.executable, "-m", "safeexec"], capture_output=True, text=True, timeout=200)
    assert report.returncode == 0, report.stdout + report.stderr
    lines = [" ".join(line.split()) for line in report.stdout.splitlines()]
    assert {f"ok {name}" for name in compat.CAPABILITIES} | {f"ok jax {jax.__version__}"} <= set(lines)
    assert lines[-1] == "Everything works."


@pytest.mark.slow
def test_the_check_fails_when_internals_have_really_changed(tmp_path):
    output = run_script(
        """
        import gc, runpy, jax, jaxlib._jax

        del jaxlib._jax.Traceback
        gc.get_referents = lambda *objects: []
        try:
            runpy.run_module("safeexec", run_name="__main__")
        except SystemExit as end:
            print("exit", end.code)
        """,
        tmp_path,
    )
    text = " ".join(output.split())
    for finding in (
        "reduced jaxpr locations",
        "BROKEN pytree registrations",
        "ok a jit on a worker",
        "exit 1",
    ):
        assert finding in text


@pytest.mark.parametrize("name", compat.CAPABILITIES)
def test_plain_work_needs_no_capability(name, worker):
    power = jax.jit(lambda x, n: {"y": x**n, "same": x}, static_argnums=1)
    weak = jnp.full(3, 2.0)
    with removed(name, worker) as texts, safeexec.wrap(ThreadPoolExecutor(1)) as threads:
        assert worker.submit(abs, -1).result() == 1
        results = [
            ex.submit(power, x, 2).result() for ex in (worker, threads) for x in (jnp.asarray(X), weak)
        ]
        with jax.enable_x64(True):
            wide = [ex.submit(power, np.ones(1), 2).result()["y"].dtype for ex in (worker, threads)]
    assert_same(results, [power(jnp.asarray(X), 2), power(weak, 2)] * 2)
    assert [result["same"].weak_type for result in results] == [False, True] * 2
    assert wide == [np.float64] * 2
    assert len(texts) <= 2  # one from each process
    assert all(compat.CAPABILITIES[name].cost in text and "python -m safeexec" in text for text in texts)


def test_a_jit_in_jaxs_own_form_is_still_traced_once(worker):
    power = jax.jit(lambda x, n: x ** len(n), static_argnames="n")
    before = worker.stats().traces
    with removed("jit options", worker) as texts:
        results = [worker.submit(power, X, "ab").result() for _ in range(3)]
        program = safeexec.freeze(power, X, "ab")
    assert worker.stats().traces - before == 1
    assert_same([*results, program(X)], [jnp.asarray(X**2)] * 4)
    assert texts


def test_a_pmap_whose_options_are_hidden(worker):
    mapped = jax.pmap(lambda x: 2 * x, in_axes=1)
    with removed("pmap options", worker) as texts:
        assert_same(worker.submit(mapped, X[:, None]).result(), mapped(X[:, None]))
    assert texts


def test_hidden_registration_fails_only_the_task_that_needs_it(worker):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Local:
        value: float

    with removed("pytree registrations", worker):
        with pytest.raises(safeexec.SafeExecError, match=r"Local was registered.*python -m safeexec"):
            worker.submit(jax.tree.leaves, Local(1.0)).result()
        assert worker.submit(jax.tree.leaves, Importable(1.0, "unit")).result() == [1.0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Importable:
    value: float
    unit: str = dataclasses.field(metadata={"static": True})


@pytest.mark.parametrize("name", ["programs", "shape constraints"])
def test_programs_that_cannot_work_say_why(name, worker):
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.float32)
    with removed(name, worker), pytest.raises(safeexec.SafeExecError, match=f"{name}.*python -m safeexec"):
        safeexec.freeze(jnp.sin, example)(X)


def test_registrations_of_every_kind_travel(worker):
    class Hidden:
        def __init__(self, value, unit):
            self._value, self._unit = value, unit

        value, unit = property(lambda self: self._value), property(lambda self: self._unit)

    class Keyed:
        def __init__(self, value):
            self.value = value

    class Swapped(collections.namedtuple("Swapped", "a b")):
        pass

    tree_util = jax.tree_util
    tree_util.register_dataclass(Hidden, ["value"], ["unit"])
    tree_util.register_pytree_node(Swapped, lambda s: ((s.b, s.a), None), lambda _, c: Swapped(*c[::-1]))
    tree_util.register_pytree_with_keys(
        Keyed, lambda k: ([(tree_util.GetAttrKey("value"), k.value)], None), lambda _, c: Keyed(*c)
    )

    def paths(tree):
        return [(jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]

    tree = [Hidden(1, "eV"), Keyed(2), Swapped(3, 4)]
    assert worker.submit(paths, tree).result() == paths(tree)
