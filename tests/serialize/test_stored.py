"""`dumps`, `loads`, `spec` and `fingerprint`."""

import contextlib
import functools
import pickle
import pickletools
import pkgutil
import re
import struct
import sys
import threading

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import GOLDEN, assert_same, run_script
from counting import compiles
from samples import SAMPLES, X
from stored_kinds import KINDS

import safeexec
import safeexec.quimb
from safeexec import SafeExecError, _errors, dumps, fingerprint, loads, spec
from safeexec._serialize import migrations


@pytest.mark.parametrize("name", SAMPLES)
def test_round_trips_keep_answer_and_fingerprint(name):
    function, *args = call = SAMPLES[name]()
    before, data = fingerprint(call), dumps(call)
    assert b"TRACEBACK" not in data
    twice = loads(dumps(loads(data)))
    assert fingerprint(twice) == fingerprint(loads(data)) == before
    assert_same(twice[0](*twice[1:]), function(*args))
    if name != "closures_that_share_a_variable":
        assert fingerprint(call) == before


@pytest.mark.slow
def test_fingerprints_hold_in_another_process_with_another_hash_seed(tmp_path):
    calls = {}
    for name, maker in SAMPLES.items():
        with contextlib.suppress(pytest.skip.Exception):
            calls[name] = maker()
    tags = {"alpha", "beta", "gamma", ("delta", 1)}
    calls["sets"] = jax.jit(lambda x: x * len(tags) * ("a" in {"a", "b", "c"}))
    del calls["exported_function_and_integer_cotangent"]  # JAX writes the caller's stack into an export.
    calls.pop("function_checked_by_jaxtyping", None)  # beartype writes addresses into the code it makes.
    (tmp_path / "data").write_bytes(pickle.dumps({name: dumps(call) for name, call in calls.items()}))
    script = """
        import pickle, safeexec, samples
        for name, data in pickle.load(open("data", "rb")).items():
            made = samples.SAMPLES[name]() if name in samples.SAMPLES else safeexec.loads(data)
            print(name, safeexec.fingerprint(safeexec.loads(data)), safeexec.fingerprint(made))
    """
    lines = run_script(script, tmp_path, env={"PYTHONHASHSEED": "123"}).splitlines()
    assert lines == [f"{name} {fingerprint(call)} {fingerprint(call)}" for name, call in calls.items()]


SOURCE = """
import jax, jax.numpy as jnp
OFFSET = 1
def helper(x, power=2):
    return jnp.sin(jnp.cos(x)) ** power
def make(scale):
    return jax.jit(lambda x, n=3: scale * helper(x) + OFFSET + n)
f = make(2.0)
"""


def define(source, file="first.py"):
    scope = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), scope)
    return scope["f"]


def test_moving_a_definition_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "moved_module.py").write_text("\n" * 5 + SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    first = define(SOURCE)
    for moved in (define("\n\n# comment" + SOURCE, "second.py"), __import__("moved_module").f):
        assert fingerprint(moved) == fingerprint(first)
        assert spec(moved) == spec(first)
        assert hash(spec(moved)) == hash(spec(first))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("** power", "** power + 1.0"),
        ("jnp.cos", "jnp.tan"),
        ("OFFSET = 1", "OFFSET = 1.0"),
        ("OFFSET = 1", "OFFSET = True"),
        ("power=2", "power=3"),
        ("n=3", "n=4"),
        ("make(2.0)", "make(2)"),
        ("make(2.0)", "make(jnp.float32(2))"),
        ("+ n)", "+ n, static_argnums=1)"),
        ("+ n)", "+ n, donate_argnums=0)"),
        ("+ n)", "+ n, keep_unused=True)"),
        ("+ n)", "+ n, compiler_options={'xla_cpu_enable_fast_math': True})"),
    ],
)
def test_any_change_of_meaning_changes_the_fingerprint(old, new):
    first, changed = define(SOURCE), define(SOURCE.replace(old, new))
    assert fingerprint(changed) != fingerprint(first)
    assert spec(changed) != spec(first)


def test_helpers_in_the_users_own_modules_count(tmp_path, monkeypatch):
    (tmp_path / "own_helpers.py").write_text(
        "import threading\nLOCK = threading.Lock()\nk = 1\nf = lambda: LOCK and k"
    )
    monkeypatch.syspath_prepend(tmp_path)
    helpers = __import__("own_helpers")
    jitted = jax.jit(lambda: helpers.f())
    before = fingerprint(jitted)
    helpers.k = 2
    assert fingerprint(jitted) != before


def test_a_spec_is_frozen_when_made_and_rebuilds_a_real_jit():
    weights = np.float32([1, 2])
    jitted = jax.jit(lambda x, n: weights * x**n, static_argnums=1)
    frozen = spec(jitted)
    weights[:] = 0
    assert frozen != spec(jitted)
    rebuilt = pickle.loads(pickle.dumps(frozen)).rebuild()
    assert type(rebuilt) is type(jitted)
    assert_same(rebuilt(2.0, 3), jnp.float32([8, 16]))
    assert {frozen: "found"}[spec(rebuilt)] == "found"
    with pytest.raises(TypeError, match=r"Apply jax\.jit last"):
        spec(jax.grad(jitted))


def test_loading_again_does_not_compile_again():
    data = dumps([jax.jit(lambda x: x * 17.25)])
    first = loads(data)
    first[0](X)
    with compiles() as names:
        second = loads(data)
        second[0](X)
    assert names == []
    assert second is not first


def documented(x):
    """By reference."""
    return x


@pytest.mark.parametrize("function", [lambda x: x, lambda x: jnp.sin(jnp.cos(x)) * X[0], documented, jnp.sin])
def test_a_jit_costs_at_most_200_bytes_more_than_its_function(function):
    assert len(dumps(jax.jit(function))) <= len(cloudpickle.dumps(function)) + 200


@pytest.mark.parametrize("transform", [jax.grad, jax.value_and_grad, jax.vmap, jax.checkpoint, jax.hessian])
def test_jaxs_code_and_file_paths_are_not_copied(transform):
    data = dumps(jax.jit(transform(lambda x: x * x)))
    for foreign in (b"TRACEBACK", b"__tracebackhide__", b"site-packages", str(GOLDEN.parent).encode()):
        assert foreign not in data
    assert len(data) < 2500


def test_what_cannot_be_stored_says_why():
    lock, lowered = threading.Lock(), jax.jit(abs).lower(1.0)
    for function in (dumps, fingerprint):
        with pytest.raises(SafeExecError, match=r"obj\[0\]\.__closure__\['lock'\]"):
            function([jax.jit(lambda: lock)])
    for stage in (lowered, lowered.compile(), jax.jit(abs).trace(1.0)):
        with pytest.raises(SafeExecError, match="Send the jit"):
            dumps(stage)


def test_a_missing_module_is_an_import_error(tmp_path, monkeypatch):
    (tmp_path / "vanishing.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    data = safeexec.dumps(__import__("vanishing").f)
    monkeypatch.undo()
    del sys.modules["vanishing"]
    with pytest.raises(safeexec.LoadError, match="No module named 'vanishing'") as caught:
        safeexec.loads(data)
    assert isinstance(caught.value, ImportError)


def test_damaged_data_is_refused():
    whole = dumps(jax.jit(lambda x: x + 1))
    truncated = [whole[:size] for size in range(len(whole))]
    flipped = [whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in range(len(whole))]
    for data in [*truncated, *flipped, whole + b"\0", pickle.dumps(1)]:
        with pytest.raises(SafeExecError, match=r"truncated|corrupt"):
            loads(data)
    with pytest.raises(SafeExecError, match="Upgrade safeexec"):
        loads(whole[:4] + struct.pack("<H", 2) + whole[6:])
    with pytest.raises(TypeError, match="bytes"):
        loads("text")


def golden_object():
    names = ["static_and_donated_arguments", "jitted_method", "registered_pytrees", "enums_and_sentinels"]
    names += ["memoised_helpers", "closures_that_share_a_variable", "weak_types_keys_and_odd_dtypes", "pmap"]
    calls = {name: SAMPLES[name]() for name in names}
    large, error = np.arange(20_000, dtype=np.float32), KeyError("key")
    calls["data"] = (jax.jit(lambda: large.sum() + len(error.args)),)
    calls["spec"] = functools.partial(lambda s, x: s.rebuild()(x), spec(jax.jit(lambda x: -x))), X
    calls["program"] = safeexec.freeze(lambda x: x + 1, X), X
    return calls


@pytest.mark.parametrize("minor", [11, 13])
def test_golden_files_of_format_1(minor):
    data = (GOLDEN / f"dumps-1-python3.{minor}.bin").read_bytes()
    if minor != sys.version_info.minor:
        with pytest.raises(SafeExecError, match=rf"Python 3\.{minor}.*Python 3\.{sys.version_info.minor}"):
            loads(data)
        return
    if jax.__version_info__ >= (0, 12):  # It refers to a function inside JAX, which has changed since.
        with pytest.raises(_errors.VersionError, match="Install the same JAX version"):
            loads(data)
        return
    stored = loads(data)
    for name, (function, *args) in golden_object().items():
        loaded, expected = stored[name][0](*stored[name][1:]), function(*args)
        assert_same(jax.tree.leaves(loaded), jax.tree.leaves(expected))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the files hold bytecode of Python 3.11")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_stored_by_the_first_release_still_works(kind):
    stored, *stored_args = loads((GOLDEN / "dumps-1-python3.11" / f"{kind}.bin").read_bytes())
    function, *args = KINDS[kind]()
    assert_same(jax.tree.leaves(stored(*stored_args)), jax.tree.leaves(function(*args)))


# Every name of safeexec's that stored bytes may hold. A line is never removed.
STORED_NAMES = {
    tuple(line.split()) for line in (GOLDEN.parent / "support" / "stored_names.txt").read_text().splitlines()
}


@pytest.mark.parametrize("kind", KINDS | SAMPLES)
def test_stored_bytes_hold_only_names_from_the_table(kind):
    assert _own_names(dumps((KINDS | SAMPLES)[kind]())) <= STORED_NAMES


def test_the_table_has_every_public_name_and_error():
    found = [getattr(safeexec, name) for name in safeexec.__all__ if name != "__version__"]
    found += [getattr(safeexec.quimb, name) for name in safeexec.quimb.__all__]
    classes = [value for value in vars(_errors).values() if isinstance(value, type)]
    found += [cls for cls in classes if cls.__module__ == _errors.__name__]
    names = _own_names(dumps(found))
    assert len(names) == len(set(found))
    assert names <= STORED_NAMES


def test_every_name_in_the_table_leads_to_code():
    assert [
        name for name in STORED_NAMES if not callable(pkgutil.resolve_name(":".join(migrations.today(*name))))
    ] == []


def _own_names(data):
    """Each string that names a module of safeexec's, with the string after it, in the pickles of `data`."""
    found = set()
    for start in (match.start() for match in re.finditer(rb"\x80[\x04\x05]\x95", data)):
        memo, strings, top = [], [], None
        for code, argument, _ in pickletools.genops(data[start:]):
            if code.name == "MEMOIZE":
                memo.append(top)
                continue
            top = memo[argument] if code.name.endswith("BINGET") else argument
            if code.name in ("STACK_GLOBAL", "TUPLE2") and all(type(s) is str for s in strings[-2:]):
                found.add((strings[-2], strings[-1].partition(".")[0]))
            strings.append(top)
    return {name for name in found if name[0].startswith("safeexec")}


def test_data_without_bytecode_opens_on_any_python():
    loaded = loads((GOLDEN / "dumps-1-data.bin").read_bytes())
    assert_same(loaded["sine"](loaded["x"]), jnp.sin(X))


def test_a_masked_array_counts_by_data_mask_and_fill_value():
    arrays = [np.ma.array([1.0, 2], **options) for options in ({}, {"mask": [0, 1]}, {"fill_value": 0})]
    prints = [safeexec.fingerprint(array) for array in arrays]
    assert len(set(prints)) == 3
    assert [safeexec.fingerprint(safeexec.loads(safeexec.dumps(array))) for array in arrays] == prints
