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
from leanlstm.nn.train.distillation import Distribution
from leanlstm.nn.train.quantisation import as_rounded
from leanlstm.nn.train.sampled_softmax import SampledSoftmax
from leanlstm.nn.train.trained_maps import TrainedBands, TrainedMap
from leanlstm.search.hosts.pytorch import TorchHost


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
    some = torch.tensor([31, 2, 17])
    for each in bands, whole:
        torch.testing.assert_close(each.applied(x, bias, some), whole.applied(x, bias)[:, some])


def test_a_distribution_pulls_along_its_kullback_leibler_divergence():
    teacher, student = torch.randn(1, 9), torch.randn(1, 9, requires_grad=True)
    wanted = nn.functional.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")
    assert Distribution(teacher).divergence(student.detach()) == pytest.approx(wanted.item())
    outputs, gradients = SampledSoftmax(teacher, torch.Generator()).gradients(student)  # so few are all drawn
    torch.testing.assert_close(torch.autograd.grad(outputs, student, gradients), torch.autograd.grad(wanted, student))


def test_a_sample_of_many_classes_pulls_that_way_on_average():
    generator = torch.Generator().manual_seed(0)
    teacher = 2 * torch.randn(4, 5000, generator=generator)
    teacher[0, 3:] = -torch.inf
    student, total = (teacher + torch.randn(4, 5000, generator=generator)).requires_grad_(), 0
    for _ in range(50):
        sampled = SampledSoftmax(teacher, generator)
        assert len(sampled.classes) < 1200
        assert not sampled.gradients(teacher[:, sampled.classes])[1][0].any()
        outputs, gradients = sampled.gradients(student)
        total += torch.autograd.grad(outputs, student, gradients)[0] / 50
    wanted = student.detach().softmax(-1) - teacher.softmax(-1)
    assert (total - wanted).norm() < 0.1 * wanted.norm()


class Words(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.lstm, self.head, self.ending = nn.LSTM(4, 32), nn.Linear(32, 2048), ending

    def forward(self, x):
        return self.ending(self.head(self.lstm(x)[0]).flatten(0, 1))


@pytest.mark.parametrize(
    ("ending", "selects"),
    [
        (lambda y: y.log_softmax(-1), True),
        (lambda y: y.view(-1, 2048), False),
        (lambda y: torch.cat([y[:, :1] - 5, y[:, 1:]], 1), False),
    ],
)
def test_an_output_layer_computes_only_the_drawn_classes_if_the_model_allows(monkeypatch, ending, selects):
    torch.manual_seed(0)
    model, widths, gradients = Words(ending).requires_grad_(False), set(), SampledSoftmax.gradients
    model.head.weight.mul_(20)
    train = [(x, model(x).argmax(-1)) for x in torch.randn(12, 5, 8, 4)]
    monkeypatch.setattr(SampledSoftmax, "gradients", lambda own, y: widths.add(y.shape[-1]) or gradients(own, y))
    with TorchHost(model) as host:
        host.use(host.parts)
        trainer = host.trainer([], train, nn.functional.cross_entropy, 0, scored=True)
        trained = trainer.train({"head": host.parts["head"]}, 0.0, 0.1, {})
    assert trained["head"] is not host.parts["head"]
    assert max(widths) < 700 if selects else widths == {2048}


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
