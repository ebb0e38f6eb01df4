"""What `fit` and the search's fine-tuning share, and the simulated quantisation."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import leanlstm
from leanlstm.compress.bands import fit_bands
from leanlstm.compress.prune import prune
from leanlstm.compress.quantise import quantise
from leanlstm.compress.units import Reader, drop_units, regrow_units
from leanlstm.core import Dense
from leanlstm.nn.train.distillation import Distribution, output_gradients
from leanlstm.nn.train.quantisation import as_rounded
from leanlstm.nn.train.trained_maps import TrainedBands, TrainedMap


@pytest.mark.parametrize("precision", ["float32", "float16", "int8", "int4"])
@pytest.mark.parametrize(("inputs", "density"), [(1, None), (75, None), (64, 0.4)])
def test_simulated_rounding_is_the_real_one_on_any_device(rng, precision, inputs, density):
    factor = Dense(rng.standard_normal((48, inputs), np.float32))
    factor = factor if density is None else prune(factor, density, gates=0)
    real, weight = quantise(factor, precision), torch.tensor(factor.values, requires_grad=True)
    rounded = as_rounded(weight, real)
    assert np.isclose(rounded.detach(), real.matrix(), atol=1e-5).mean() > 0.995  # a tie may fall the other way
    assert torch.autograd.grad(rounded.sum(), weight)[0].eq(1).all()
    assert as_rounded(weight.to("meta"), real).is_meta


def test_bands_train_as_their_whole_matrix_would(rng):
    banded = fit_bands(rng.standard_normal((40, 12), np.float32), 2, [(5, 12), (9, 6)], None, rng.random(40))
    bands, whole = TrainedBands(banded, torch.device("cpu")), TrainedMap(banded, {}, torch.device("cpu"))
    x, bias, pull = torch.randn(3, 12), torch.randn(40, requires_grad=True), torch.randn(3, 40)
    torch.testing.assert_close(bands.applied(x, bias), whole.applied(x, bias))
    gradients = [torch.autograd.grad(each.applied(x, bias), [each.tensors[0], bias], pull) for each in (bands, whole)]
    torch.testing.assert_close(*gradients)
    np.testing.assert_array_equal(bands.finished().dense(), banded.dense())


def test_a_distribution_pulls_along_its_kullback_leibler_divergence():
    teacher, student = torch.randn(1, 9), torch.randn(1, 9, requires_grad=True)
    wanted = nn.functional.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")
    assert Distribution(teacher).divergence(student.detach()) == pytest.approx(wanted.item())
    torch.testing.assert_close(
        output_gradients(Distribution(teacher), student, 0)[1], torch.autograd.grad(wanted, student)
    )


def test_of_two_units_that_repeat_each_other_only_one_goes(rng):
    h = rng.standard_normal((200, 6))
    h[:, 4] = h[:, 1]
    kept = np.ones((1, 6), bool)
    drop_units([Reader(np.eye(6), h.T @ h, np.arange(6))], kept, 5)
    assert (kept[0, [1, 4]].sum(), kept.sum()) == (1, 5)
    regrow_units(np.zeros(6), kept, 6)
    assert kept.all()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 16, batch_first=True)

    def forward(self, x, scale):
        return self.lstm(x)[0] * scale[:, None]


def test_both_take_the_batches_of_a_loader_whose_inputs_are_several(monkeypatch):
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 5)
    loader = DataLoader([((torch.randn(5, 3), torch.rand(1)), torch.randn(5, 16)) for _ in range(48)], 2)
    model = leanlstm.nn.fit(Scaled(), loader, nn.functional.mse_loss, epochs=1, decompose=False)
    plan = leanlstm.Plan({"lstm.l0.recurrent": leanlstm.Recipe(rank=1)})
    samples = [inputs for inputs, _ in loader]
    with pytest.warns(UserWarning, match="over budget"):
        result = leanlstm.optimize(model, samples, train=loader, loss=nn.functional.mse_loss, plan=plan, max_error=1e-4)
    assert any(trial["recovered"] for trial in result.plan.measured["trials"])
