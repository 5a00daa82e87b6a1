"""Whatever is done to a stored program, reading and calling it gives a result or a SafeExecError.

SAFEEXEC_FUZZ_ROUNDS=100000 makes the fuzzing long, and SAFEEXEC_FUZZ_SEED varies it.
"""

import collections
import contextlib
import dataclasses
import json
import os
import random
import re
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import GOLDEN, run_script

import safeexec
from safeexec import Program, SafeExecError, freeze
from safeexec._program import formats, limits
from safeexec._system import framing

X = np.float32([0.5, -1.0, 2.0])
DEEP = 200_000
Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tagged:
    value: float
    tag: str = dataclasses.field(metadata={"static": True})


def varied(x):
    y = jnp.where(x > 0, jnp.sin(x), 2.5)
    return {"a": Pair(y, None), "b": [Tagged(y.sum(), "t"), collections.OrderedDict(k=x)]}


@pytest.fixture(scope="module")
def text():
    return freeze(varied, X).text


def with_attribute(text, attribute):
    return text.replace("attributes {", f"attributes {{a.b = {attribute}, ", 1)


def with_functions(text, functions):
    return text.replace("  func.func public", "\n".join(functions) + "\n  func.func public", 1)


def calling(caller, callee):
    return f"func.func private @f{caller}() {{ call @f{callee}() : () -> ()\n return }}"


ALIASES = "#a0 = 1\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(100))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: with_attribute(t, "[" * DEEP + "]" * DEEP), "limit of 500"),
        (lambda t: with_attribute(t, '["]", // ]\n' * DEEP), "limit of 500"),
        (lambda t: with_attribute(t, "tuple<" * DEEP), "limit of 500"),
        (lambda t: with_attribute(t, "() -> (" * DEEP), "limit of 500"),
        (lambda t: t.replace("module @", "module {" * DEEP + "module @", 1), "limit of 500"),
        (lambda t: t.replace("results: ", "results: " + "[" * DEEP), "limit of 500"),
        (lambda t: with_attribute(t, f"affine_map<(d) -> ({'-' * DEEP}d)>"), "affine_map"),
        (lambda t: with_attribute(t, "#a100").replace("module @", ALIASES + "module @", 1), "uses #a0"),
        (lambda t: with_attribute(t, "9" * DEEP), "1000 digits"),
        (lambda t: with_functions(t, [calling(0, 0)]), "calls are nested"),
        (lambda t: t.replace('["float32[3]"]', '["float32[b^99999999]"]'), "too large"),
        (lambda t: t.replace('"keys": ["a", "b"]', '"keys": ["a"]'), "differ in number"),
        (lambda t: t.replace('"keys": ["a", "b"]', '"keys": "ab"'), "is a str"),
        (lambda t: t.replace('{"tuple": ["t"]}', '{"tuple": []}'), "cannot build"),
        (lambda t: t.replace('{"tuple": ["t"]}', "7"), "cannot build"),
        (lambda t: t.replace('{"tuple": ["k"]}', "7"), "do not fit"),
        (lambda t: t.replace("static: {}", 'static: {"9": 1}'), "out of range"),
        (lambda t: t.replace("@main", "@main\ud800", 1), "corrupt"),
    ],
)
def test_past_a_limit_or_inconsistent(text, damage, message):
    with pytest.raises(SafeExecError, match=message) as caught:
        Program.from_text(damage(text))(X)
    assert len(str(caught.value)) < 1000


def test_deep_pytrees_within_the_limit_work():
    def nest(x, depth):
        for _ in range(depth):
            x = (x,)
        return x

    program = Program.from_text(freeze(lambda x: nest(x, 240), X).text)
    assert jax.tree.structure(program(X)) == jax.tree.structure(nest(X, 240))
    with pytest.raises(SafeExecError, match="limit of 250"):
        freeze(lambda x: nest(x, 900), X)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.write(formats.ARCHIVE.magic)
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(SafeExecError, match="larger than the limit"):
        Program.load(tmp_path / "sparse")


@pytest.mark.parametrize(
    "damage",
    [
        lambda t: t.replace("stablehlo.sine", "stablehlo.removed"),
        lambda t: re.sub(r"calling convention: \d+", "calling convention: 1", t),
        lambda t: re.sub(r"calling convention: \d+", "calling convention: 99", t),
        lambda t: re.sub(
            r"stablehlo.sine (%\w+) : (\S+)", r"stablehlo.custom_call @removed(\1) : (\2) -> \2", t, count=1
        ),
    ],
)
def test_what_jax_refuses_names_both_versions(text, damage):
    older = text.replace(f'jax: "{jax.__version__}"', 'jax: "0.4.1"')
    with pytest.raises(SafeExecError, match=f"frozen with JAX 0.4.1, and this is JAX {jax.__version__}"):
        Program.from_text(damage(older))(X)


def test_the_version_that_froze_it_is_kept_but_not_compared(tmp_path):
    program = freeze(lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x), 1.0)
    older = Program.from_text(program.text.replace(f'jax: "{jax.__version__}"', 'jax: "0.4.1"'))
    older.save(tmp_path / "saved")
    assert 'jax: "0.4.1"' in Program.load(tmp_path / "saved").text
    assert (older, hash(older)) == (program, hash(program))
    assert "\njax: " not in Program.load(GOLDEN / "program-1-jax0.10.bin").text


@pytest.mark.parametrize(
    "save", [lambda t: t.replace("\n", "\r"), lambda t: "\ufeff\n" + t.replace("\n", " \r\n\r\n")]
)
def test_text_as_editors_save_it(text, save):
    assert Program.from_text(save(text)).text == text


ODD_VALUES = [
    None,
    True,
    -1,
    1e999,
    "",
    "float32[]",
    "key<x>[]",
    "dict",
    "Partial",
    [],
    {},
    {"tuple": 1},
    [[]],
]


def mutate_json(value, rng):
    if isinstance(value, list | dict) and value and rng.random() < 0.85:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = mutate_json(value[key], rng)
        return value
    return rng.choice([*ODD_VALUES, [value], {"tuple": [value]}])


def mutate_text(text, rng):
    pieces = re.findall(r"\w+|\W", text) if rng.random() < 0.7 else text.splitlines(keepends=True)
    index = rng.randrange(len(pieces))
    pieces[index] = rng.choice(["", rng.choice(pieces), pieces[index] * 2, "0", "[" * 600, "\0"])
    return "".join(pieces)


def fuzz(rounds, seed):
    """Runs in a process of its own, so that a crash is a failure and the caps hold for it alone."""
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    resource.setrlimit(resource.RLIMIT_CPU, (60 + rounds // 10,) * 2)
    rng, outcomes = random.Random(seed), collections.Counter()
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b", constraints=["b >= 2"]), np.float32)
    programs = [freeze(varied, X), freeze(jax.jit(lambda x, n: x[1:] * n, static_argnums=1), symbolic, 2)]
    for _ in range(rounds):
        program, kind = rng.choice(programs), rng.choice(["text", "header", "header", "frames"])
        header, *modules = map(bytes, framing.unpack(formats.ARCHIVE.open(program.__reduce__()[1][0])))
        if kind == "header":
            header = json.dumps(mutate_json(json.loads(header), rng)).encode()
        body = bytearray(b"".join(framing.pack([header, *modules])))
        if kind == "frames":
            body[rng.randrange(28 + len(header))] = rng.randrange(256)
        outcomes["refused"] += 1
        with contextlib.suppress(SafeExecError):
            if kind == "text":
                damaged = Program.from_text(mutate_text(program.text, rng))
            else:
                damaged = Program(formats.from_archive(formats.ARCHIVE.seal([bytes(body)]), {}))
            repr(damaged), safeexec.dumps(damaged), damaged.text, damaged(X)
            outcomes.update(ran=1, refused=-1)
    print(json.dumps(outcomes))


@pytest.mark.slow
def test_fuzzing(tmp_path):
    rounds, seed = (int(os.environ.get(f"SAFEEXEC_FUZZ_{k}", v)) for k, v in (("ROUNDS", 150), ("SEED", 0)))
    source = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import test_damage"
    output = run_script(f"{source}; test_damage.fuzz({rounds}, {seed})", tmp_path, timeout=200 + rounds / 10)
    outcomes = json.loads(output)
    print(outcomes, file=sys.stderr)
    assert outcomes["refused"] > outcomes["ran"] > 0
