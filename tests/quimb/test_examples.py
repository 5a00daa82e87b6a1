"""The scripts in examples/, run as a user would."""

import re
from pathlib import Path

import pytest
from checks import start_script

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder, *arguments):
    with start_script((EXAMPLES / name).read_text(), folder, *arguments, name=name) as process:
        try:
            output, log = process.communicate(timeout=230)
        finally:
            process.kill()
    assert process.returncode == 0, log
    return output, log


def test_the_main_example_reaches_the_ground_energy(tmp_path):
    output, log = run_example("vqe.py", tmp_path)
    first, final, exact = map(float, re.findall(r"energy +(\S+)", output))
    assert exact < final < 0.999 * exact < first
    assert "Optimising: " in log
    # Whether workers pay depends on what else the machine is doing.
    assert not [line for line in log.splitlines() if "Warning" in line and "A step takes" not in line]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[2], []], ids=["small", "default"])
def test_stock_quimb_on_dask_compiles_each_term_once(arguments, tmp_path):
    output, _ = run_example("stock_quimb_on_dask.py", tmp_path, *arguments)
    first, best = map(float, re.search(r"energy: (\S+) at first, (\S+) after", output).groups())
    terms, tasks, compiles = map(int, re.search(r"(\d+) terms, (\d+) tasks, (\d+) compiles", output).groups())
    assert best < first - 1
    assert compiles <= terms + 2 < tasks / 5
