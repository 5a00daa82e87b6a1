"""Both optimisers and every route, on whole problems drawn at random."""

import pytest
import random_problems


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(n, marks=pytest.mark.slow) for n in range(20, 200))]
)
def test_the_reported_loss_is_the_energy_of_the_returned_circuit(seed):
    random_problems.check(seed)
