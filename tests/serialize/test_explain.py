import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samples import SAMPLES

import safeexec


class Log:
    def __init__(self):
        self.lock, self.rows = threading.Lock(), (row for row in ())


def line_with(text, part):
    return next(line for line in text.splitlines() if part in line)


def test_tree_of_jits_references_sizes_and_culprits():
    table, small, log, cumsum = np.ones(250_000, np.float32), np.ones(100), Log(), jnp.cumsum

    def model(x, n):
        return cumsum(table) + small + bool(log) + np.pi

    explanation = safeexec.explain({"step": jax.jit(jax.grad(model), static_argnums=1)})
    text = str(explanation)
    assert "static_argnums=(1,)" in line_with(text, "jit model")
    assert "by value" in line_with(text, "function model")
    assert "by reference to jax.numpy.cumsum" in line_with(text, "['cumsum']")
    assert "array float32[250000] [by value, 1.0 MB]" in line_with(text, "['table']")
    largest, culprits = text.split("Largest captured objects:\n")[1].split("Cannot be sent:\n")
    assert ["'table'" in largest.splitlines()[0], "'small'" in largest.splitlines()[1]] == [True, True]
    for attribute in ("lock", "rows"):
        assert "register_reducer" in line_with(culprits, f".__closure__['log'].{attribute}")
    assert "float32[250000]" in explanation._repr_html_()
    assert repr(explanation) == text


@pytest.mark.parametrize("name", SAMPLES)
def test_whatever_can_be_sent_is_explained_without_a_culprit(name):
    text = str(safeexec.explain(SAMPLES[name]()))
    assert text.startswith("obj: tuple")
    assert "CANNOT" not in text.upper()


def test_large_and_cyclic_containers_stay_short():
    cycle = list(range(10_000))
    cycle.append(cycle)
    assert len(str(safeexec.explain(cycle)).splitlines()) < 30


def test_a_bare_call_prints_and_a_used_one_does_not(capsys):
    text = str(safeexec.explain([1]))
    assert capsys.readouterr().out == ""
    safeexec.explain([1])
    assert capsys.readouterr().out == text + "\n"
