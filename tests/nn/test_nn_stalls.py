"""The default rate of `fit` on a plateau."""

import pytest
import torch
from factored_hosts import Regressor, batches

from leanlstm.nn import fit
from leanlstm.nn.train.stalls import Stalls

DATA = batches(2)


class Stopped(Exception):
    pass


def rates(losses, stop_at=None, **options):
    """The rate of the last step of each epoch that it runs, whose loss is the next of `losses`."""
    made, seen, left = [], [], list(losses)

    def optimizer(parameters):
        made.append(torch.optim.SGD(parameters, 1.0))
        return made[-1]

    def loss(output, target):
        seen.append(made[-1].param_groups[0]["lr"])
        if len(seen) == stop_at:
            raise Stopped
        return 0 * output.sum() + left[(len(seen) - 1) // 2]

    fit(Regressor(), DATA, loss, epochs=20, optimizer=optimizer, decompose=False, **options)
    return seen[1::2]


FALLING = [1 / epoch for epoch in range(1, 21)]
PLATEAU = [*FALLING[:4], 0.25, 0.25, 0.25, *FALLING[4:17]]


def test_the_rate_drops_on_a_plateau_and_comes_back_as_the_loss_falls():
    usual, found = rates(FALLING), rates(PLATEAU)
    assert min(usual[3:10]) > 0.5
    assert found[:5] == usual[:5]
    assert found[5:10] == pytest.approx([0.1, 0.1, 0.1, 0.2, 0.4])
    assert found[10:] == usual[10:]


def test_a_loss_that_rises_with_the_rate_is_no_stall():
    assert rates([1, 2, *FALLING[2:]]) == rates(FALLING)


def test_the_users_schedule_is_left_alone():
    assert set(rates(PLATEAU, schedule=lambda optimizer, steps: None)) == {1.0}


def test_a_restart_on_a_plateau_keeps_the_low_rate(tmp_path):
    with pytest.raises(Stopped):
        rates(PLATEAU, stop_at=13, checkpoint=tmp_path)
    assert rates(PLATEAU[6:], checkpoint=tmp_path) == rates(PLATEAU)[6:]


def test_noise_in_many_short_epochs_is_no_stall():
    stalls = Stalls()
    for epoch in range(300):
        stalls.note_epoch(1 - epoch / 400 + 0.05 * (epoch % 2), 1 / 300, may_stall=True)
        assert stalls.ceiling == 1
