import collections
import dataclasses
import pickle
import re
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import GOLDEN, assert_same, run_script
from counting import compiles

import safeexec
from safeexec import Program, SafeExecError, freeze

pytestmark = pytest.mark.slow_on("spawn")

X = np.float32([0.5, -1.0, 2.0])
WEIGHTS = np.linspace(0, 1, 600, dtype=np.float32).reshape(200, 3)
Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    value: float
    power: int = dataclasses.field(metadata={"static": True})


def wave(x):
    return jnp.sum(jnp.sin(x) * 2.5)


def copies(program, folder):
    program.save(folder / "program")
    yield program
    yield Program.from_text(program.text)
    yield Program.from_text(program.text.replace("\n", "\r\n"))
    yield Program.load(folder / "program")
    yield safeexec.loads(safeexec.dumps(program))
    yield pickle.loads(pickle.dumps(program))


FUNCTIONS = {
    "elementwise": wave,
    "captured array": lambda x: jnp.tanh(jnp.asarray(WEIGHTS) @ x).sum(),
    "scan": lambda x: jax.lax.scan(lambda c, y: (c * y + 1, c), 1.0, x)[0],
    "lapack": lambda x: jnp.linalg.svd(jnp.outer(x, x) + jnp.diag(x), compute_uv=False).sum(),
    "special functions": lambda x: jax.scipy.special.erf(x).sum() + jax.lax.top_k(x, 2)[0].sum(),
    "complex": lambda x: jnp.abs(jnp.fft.fft(x * (1 + 2j))).sum(),
    "constant": lambda x: jnp.float32(3),
}


@pytest.mark.slow_on("lapack", "complex", "special functions")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_form_gives_the_value_and_gradient(name, tmp_path):
    function = jax.jit(FUNCTIONS[name])
    original = freeze(function, X)
    for program in copies(original, tmp_path):
        assert program == original
        assert hash(program) == hash(original)
        assert_same(program(X), function(X))
        assert_same(jax.grad(program)(X), jax.grad(function)(X))
    assert_same(jax.jit(jax.value_and_grad(original))(X), jax.value_and_grad(function)(X))


def test_programs_differ_when_their_functions_do():
    assert freeze(wave, X) == freeze(jax.jit(wave), X + 1)
    assert freeze(wave, X) != freeze(lambda x: wave(x) + 1.0, X)
    assert freeze(wave, X) != freeze(wave, X[:2])


def test_text_is_the_program_and_names_no_file(tmp_path):
    program = freeze(wave, X)
    assert program.text.startswith("safeexec program, format 1\n")
    assert "stablehlo.sine" in program.text
    assert "stablehlo.cosine" in program.text
    program.save(tmp_path / "program")
    for stored in (program.text.encode(), (tmp_path / "program").read_bytes()):
        assert b"test_program" not in stored
        assert b".py" not in stored


def test_pytrees_of_every_kind(tmp_path):
    def function(inputs, scaled):
        total = inputs[0, 1] * scaled.value**scaled.power + inputs[2, 3][0]
        return {"pair": Pair(total, None), "more": [Scaled(total, 7), collections.OrderedDict(b=1, a=total)]}

    args = {(0, 1): X, (2, 3): (np.int32(4), None)}, Scaled(np.float32(2), 3)
    for program in copies(freeze(function, *args), tmp_path):
        assert_same(program(*args), jax.jit(function)(*args))
        gradient = jax.grad(lambda s, f=program: f(args[0], s)["pair"].first.sum())(args[1])
        assert_same(gradient, Scaled(jnp.float32(12 * X.sum()), 3))
        with pytest.raises(SafeExecError, match="pytree structure"):
            program(args[0], Scaled(np.float32(2), 4))


def test_equinox_module_in_and_out(tmp_path):
    import equinox as eqx

    model = eqx.nn.Linear(3, 2, key=jax.random.key(0))
    function = jax.grad(lambda m, x: m(x).sum())
    for program in copies(freeze(function, model, X), tmp_path):
        assert_same(program(model, X), function(model, X))


def test_symbolic_batch_size(tmp_path):
    shape = jax.export.symbolic_shape("b, 3", constraints=["b >= 2"])

    def function(x, y):
        return jnp.concatenate([x, y]).mean(1) * x[1, 0]

    example = jax.ShapeDtypeStruct(shape, np.float32)
    for program in copies(freeze(function, example, example), tmp_path):
        for size in (2, 5):
            assert_same(program(WEIGHTS[:size], WEIGHTS[-size:]), function(WEIGHTS[:size], WEIGHTS[-size:]))
    gradients = [jax.grad(lambda x, f=f: f(x, x).sum())(WEIGHTS[:4]) for f in (program, function)]
    assert_same(*gradients)
    with pytest.raises(SafeExecError, match=r"Wrong shape for args\[1\].*b = 2"):
        program(WEIGHTS[:2], WEIGHTS[:3])
    with pytest.raises(ValueError, match="b >= 2"):
        program(WEIGHTS[:1], WEIGHTS[:1])


def test_static_arguments_are_frozen_in():
    program = Program.from_text(freeze(jax.jit(lambda n, x: x**n, static_argnums=0), 3, X).text)
    assert_same(program(X), jnp.asarray(X**3))
    assert_same(program(3, X), jnp.asarray(X**3))
    with pytest.raises(SafeExecError, match="frozen as 3"):
        program(2, X)


def test_random_keys_and_python_numbers():
    def function(key, scale):
        return jax.random.split(key), scale * jax.random.normal(key, (2,))

    key = jax.random.key(1)
    program = Program.from_text(freeze(function, key, 1.0).text)
    assert_same(program(key, 2), jax.jit(function)(key, 2.0))
    assert_same(*(jax.grad(lambda s, f=f: f(key, s)[1].sum())(np.float32(2)) for f in (program, function)))


def test_64_bit_program_stays_64_bit():
    with jax.enable_x64(True):
        program = freeze(lambda x: x + 1e-12, np.ones(2))
    result = np.asarray(Program.from_text(program.text)(np.ones(2)))
    assert result.dtype == np.float64
    assert result[0] == 1 + 1e-12


def test_calls_after_the_first_do_not_compile():
    program = freeze(wave, X)
    program(X)
    with compiles() as names:
        program(X + 1)
    assert names == []


def test_runs_on_any_executor_and_compiles_once(ex):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Local:
        total: float

    program = freeze(lambda x: Local(wave(x)), X)
    before = ex.stats().traces
    for result in list(ex.map(program, [X] * 6)):
        assert_same(result, program(X))
    assert 1 <= ex.stats().traces - before <= 2


def test_edited_text_runs_as_edited_and_refuses_a_gradient(tmp_path):
    edited = Program.from_text(freeze(wave, X).text.replace("2.500000e+00", "5.000000e+00", 1))
    for program in copies(edited, tmp_path):
        assert_same(program(X), 2 * wave(X))
        with pytest.raises(SafeExecError, match="edited"):
            jax.grad(program)(X)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: text.index("--- vjp")],
        lambda text: re.sub(r"checksum: .*\n", "", text),
        lambda text: text.replace("stablehlo.cosine", "stablehlo.sine"),
        lambda text: text[:-20],
    ],
)
def test_missing_or_foreign_vjp_never_gives_a_number(damage):
    program = Program.from_text(damage(freeze(wave, X).text))
    assert_same(program(X), wave(X))
    with pytest.raises(SafeExecError, match="no VJP"):
        jax.grad(program)(X)


def test_while_loop_runs_but_has_no_gradient():
    program = freeze(lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x), 1.0)
    assert program(1.0) == 16
    with pytest.raises(SafeExecError, match=r"no VJP.*while_loop"):
        jax.grad(Program.from_text(program.text))(1.0)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda p: p(X[:2]), r"Wrong shape.*float32\[3\].*float32\[2\]"),
        (lambda p: p(X.astype(np.int32)), "Wrong dtype"),
        (lambda p: p(X, X), "pytree structure"),
        (lambda p: p("text"), "arrays and numbers"),
        (lambda p: jax.vmap(p)(WEIGHTS), "vmap"),
        (lambda p: jax.vmap(jax.jit(p))(WEIGHTS), "vmap"),
        (lambda p: jax.jvp(p, (X,), (X,)), "forward mode"),
        (lambda p: jax.jit(jax.jacfwd(p))(X), "forward mode"),
        (lambda p: jax.grad(lambda x: jax.grad(p)(x).sum())(X), "only once"),
        (lambda p: Program.from_text(p.text.replace('"cpu"', '"tpu"'))(X), "platform 'tpu'"),
        (lambda p: Program.from_text(p.text.replace("format 1", "format 2")), "Upgrade safeexec"),
        (lambda p: Program.from_text(p.text.replace("stablehlo.sine", "nonsense")), "not StableHLO"),
        (lambda p: Program.from_text(p.text.replace("float32[3]", "float32[4]")), "differ in types"),
        (lambda p: Program.from_text(p.text.replace("results", "rubbish")), "header"),
        (lambda p: Program.from_text(p.text[:400]), "not StableHLO"),
        (lambda p: Program.from_text(""), "not the whole text"),
        (lambda p: freeze(lambda x: jax.debug.print("{}", x), X), "host callback"),
        (lambda p: freeze(lambda x: jax.pure_callback(np.sin, x, x), X), "host callback"),
    ],
)
def test_misuse_gets_a_clear_error(use, message):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(SafeExecError, match=message):
        use(freeze(wave, X))


def test_damaged_archives_are_refused(tmp_path):
    path = tmp_path / "program"
    freeze(wave, X).save(path)
    assert list(tmp_path.iterdir()) == [path]
    whole = path.read_bytes()
    truncated = [whole[:size] for size in range(0, len(whole), 37)]
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(0, len(whole), 5)]
    for data in [*truncated, *flipped, pickle.dumps(1), safeexec.dumps(1)]:
        path.write_bytes(data)
        with pytest.raises(SafeExecError, match=r"truncated|corrupt"):
            Program.load(path)
    path.write_bytes(whole[:4] + struct.pack("<H", 2) + whole[6:])
    with pytest.raises(SafeExecError, match="Upgrade safeexec"):
        Program.load(path)


def test_loads_in_a_process_that_has_neither_source_nor_pickle(tmp_path):
    program = freeze(lambda x: Pair(FUNCTIONS["lapack"](x), x), X)
    program.save(tmp_path / "saved")
    (tmp_path / "text").write_text(program.text)
    output = run_script(
        """
        import sys, jax, numpy as np, safeexec
        unpickled = []
        sys.addaudithook(lambda event, args: event == "pickle.find_class" and unpickled.append(args))
        x = np.float32([0.5, -1.0, 2.0])
        for program in (safeexec.Program.load("saved"), safeexec.Program.from_text(open("text").read())):
            print(program(x).first, jax.grad(lambda x: program(x).first)(x)[0])
        assert not unpickled
        """,
        tmp_path,
    )
    value, gradient = jax.value_and_grad(FUNCTIONS["lapack"])(X)
    np.testing.assert_allclose(np.float32(output.split()), [value, gradient[0]] * 2, rtol=1e-5)


def golden_function(params, x):
    return {"loss": jnp.sum(jnp.tanh(x @ params["w"]) ** 2), "r": jnp.linalg.qr(params["w"])[1]}


@pytest.mark.parametrize("written_with", ["jax0.10", "jax0.12"])
def test_golden_files_of_format_1(written_with):
    args = {"w": WEIGHTS[::70] + np.eye(3, dtype=np.float32)}, WEIGHTS[:4]
    text = (GOLDEN / f"program-1-{written_with}.txt").read_text()
    with jax.default_device(jax.devices("cpu")[0]):
        for program in (Program.load(GOLDEN / f"program-1-{written_with}.bin"), Program.from_text(text)):
            assert_same(program(*args), golden_function(*args))
            losses = (lambda p, f=f: f(p, args[1])["loss"] for f in (program, golden_function))
            assert_same(*(jax.grad(loss)(args[0]) for loss in losses))
