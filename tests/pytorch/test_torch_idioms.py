"""However a module is written, its Model gives its numbers at other sizes and values, or raises."""

import copy
import random

import numpy as np
import pytest
import torch
from python_idioms import BOUNDED, HARD, IDIOMS, OPEN, STATEFUL, Idiomatic

import leanlstm

SIZES = [(1, 1), (1, 7), (2, 2), (3, 6), (5, 1), (2, 9), (9, 13)]
CALLS = 6  # in a row, at each size


def call_of(batch, steps, index=0):
    """The first has small values and no padding, as samples tend to."""
    x, ids = torch.randn(batch, steps, 3), torch.randint(1, 6, (batch, steps))
    return x + (0, 5, -2)[index % 3], ids * (torch.rand(batch, steps) < (1, 0.6)[index % 2])


def refused_sizes(names, sample):
    """Fails at any wrong answer. Raises ValueError if there is no Model."""
    module = Idiomatic(*map(IDIOMS.get, names)).eval()
    model, refused = leanlstm.Model(module, call_of(*sample)), set()
    for size in {sample, *SIZES}:
        original, run = copy.deepcopy(module), model.stream() if model.state else model
        for index in range(CALLS):
            x, ids = call_of(*size, index)
            try:
                found = run(x.numpy(), ids.numpy())
            except ValueError:
                refused.add(size)
                break
            with torch.no_grad():
                expected = original(x, ids).numpy()
            np.testing.assert_allclose(found, expected, 2e-3, 2e-4, strict=True, err_msg=f"{names}, {size}, {index}")
    return refused


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0), random.seed(0)


def sample_for(name):
    return random.Random(name).choice([(1, 7), (3, 6)])


@pytest.mark.parametrize("name", [*OPEN, *STATEFUL])
def test_every_size_and_value_stays_open(name):
    assert not refused_sizes([name], sample_for(name))


@pytest.mark.parametrize("name", BOUNDED)
def test_a_size_outside_the_capture_is_refused(name):
    assert sample_for(name) not in refused_sizes([name], sample_for(name))


@pytest.mark.parametrize("name", HARD)
def test_what_is_hard_to_capture_is_right_or_refused_with_its_cause(name, capfd):
    try:
        refused_sizes([name], sample_for(name))
    except ValueError as error:
        assert any(each in str(error) for each in ("python_idioms.py:", "state", "changes", "other answers"))  # noqa: PT017
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("seed", range(30))
def test_no_mixture_of_idioms_is_wrong(seed):
    chance = random.Random(seed)
    names = [*chance.sample([*OPEN, *BOUNDED], 2), chance.choice([*IDIOMS])]
    chance.shuffle(names)
    try:
        refused_sizes(names, chance.choice(SIZES[:4]))
    except ValueError:
        assert not set(names) <= OPEN.keys()
