"""Smaller sizes, dropped layers, bands and fast activations, as a search chooses them."""

import copy
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from search_cases import ModelledTimer, Tagger, error_on, forms, optimize, sequences
from torch import nn
from torch.nn import functional
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence

import leanlstm
from leanlstm import Plan, Recipe
from leanlstm.core.plan import Choice
from leanlstm.machine.timing import Laps
from leanlstm.nn.train.distillation import Teacher
from leanlstm.nn.train.mixing import Mixer
from leanlstm.nn.train.teacher_cache import TeacherCache
from leanlstm.search import candidates
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.judge import Judge
from leanlstm.search.training import Training


def taught(model, **options):
    train = [(x, model(x).detach()) for x in sequences(3, inputs=4, batch=16, steps=6)]
    return optimize(model, sequences(inputs=4, steps=6), train=train, loss=mse_loss, **options)


@pytest.fixture(scope="module", params=[False, True], ids=["one way", "both ways"])
def shallow(request):
    torch.manual_seed(0)
    model = Tagger(inputs=4, hidden=24, layers=3, bidirectional=request.param)
    plan = Plan({}, widths={"lstm.l0": 16}, depths={"lstm": 1})
    return model, taught(model, plan=Plan.from_json(plan.to_json()), max_error=0.5)


def test_dropped_layers_keep_their_keys_and_their_state_as_zeros(shallow):
    (model, result), x = shallow, sequences(1, inputs=4)[0]
    fast, cells = result.model, 1 + shallow[0].lstm.bidirectional
    assert (result.plan.depths, result.plan.widths) == ({"lstm": 1}, {"lstm.l0": 16})
    assert "Dropped: lstm.l2." in str(result)
    assert {k: v.shape for k, v in fast.state_dict().items()} == {k: v.shape for k, v in model.state_dict().items()}
    assert not any(weight.any() for name, weight in fast.state_dict().items() if "_l1" in name or "_l2" in name)
    for state in fast.lstm(x, (torch.ones(3 * cells, 2, 24),) * 2)[1]:
        assert (len(state), state[:cells].any(), state[cells:].any()) == (3 * cells, True, False)
    restored = leanlstm.restore(fast)
    assert (type(restored.lstm), restored.lstm.num_layers) == (nn.LSTM, 1)
    Tagger(inputs=4, hidden=24, bidirectional=cells == 2).load_state_dict(restored.state_dict())
    torch.testing.assert_close(restored(x), fast(x))


def test_dropped_layers_stay_dropped_wherever_the_module_goes(shallow, tmp_path):
    (model, result), x = shallow, sequences(1, inputs=4)[0]
    fast, wanted = result.model, result.model(x)
    warnings.filterwarnings("ignore", "leanlstm: running in PyTorch's own operators")
    leanlstm.save(fast, tmp_path / "fast")
    others = [leanlstm.load(tmp_path / "fast", like=each) for each in (model, fast)]
    others += [pickle.loads(pickle.dumps(fast)), leanlstm.accelerate(fast), leanlstm.nn.convert(fast)]
    others += [optimize(fast, sequences(inputs=4), techniques=[]).model]
    for other in others:
        torch.testing.assert_close(other(x), wanted)
    torch.testing.assert_close(copy.deepcopy(fast).double()(x.double()).float(), wanted)  # in PyTorch's operators
    packed, slow = pack_sequence([x[0, :5], x[1]], enforce_sorted=False), copy.deepcopy(fast.lstm).double()
    torch.testing.assert_close(slow(packed.double())[1][0].float(), fast.lstm(packed)[1][0])
    torch.testing.assert_close(slow(x[0].double())[0].float(), fast.lstm(x[0])[0])
    gradients = [torch.autograd.grad(each(x.requires_grad_()).sum(), x) for each in (fast, leanlstm.restore(fast))]
    torch.testing.assert_close(*gradients)
    leanlstm.export_onnx(fast.lstm, tmp_path / "fast.onnx", x)  # it compares every output
    np.testing.assert_allclose(leanlstm.Model(fast, x)(x.detach().numpy()), wanted.detach(), atol=1e-5)
    with pytest.raises(RuntimeError, match="has dropped layers"):
        copy.deepcopy(fast).load_state_dict(model.state_dict())


class ReadsState(Tagger):
    def forward(self, x):
        return self.head(self.lstm(x)[1][0][-1])


def test_a_layer_whose_state_is_read_is_not_dropped():
    plan = Plan({}, depths={"lstm": 1})
    with pytest.raises(ValueError, match="cannot drop layers of lstm: their state is read"):
        taught(ReadsState(inputs=4, layers=2), plan=plan)
    with pytest.raises(ValueError, match="afresh; pass train="):
        optimize(Tagger(layers=2), sequences(), plan=plan)
    with pytest.raises(ValueError, match="it has only 1 layer"):
        optimize(Tagger(), sequences(), plan=Plan({}, depths={"lstm": 2}))


def test_the_search_drops_layers_that_are_not_needed():
    model = Tagger(inputs=4, hidden=24, layers=2)
    result = taught(model, techniques=["depth"], max_error=0.3)
    assert (result.plan.depths, result.plan.widths) == ({"lstm": 1}, {})
    assert error_on(sequences(inputs=4, steps=6), result.model, model) < 0.3


def test_one_unlucky_score_stops_nothing(monkeypatch):
    model, check, unlucky = Tagger(inputs=4, hidden=64), Evaluator.check, []

    def first_of_each_size_fails(self, sized, *arguments, **options):
        trial = check(self, sized, *arguments, **options)
        if sized.narrowed and (not trial.was_trained or sized.widths not in unlucky):
            unlucky.extend([sized.widths] * trial.was_trained)
            trial.score -= 0.25
        return trial

    monkeypatch.setattr(Evaluator, "check", first_of_each_size_fails)
    valid = sequences(4, inputs=4, steps=6)
    result = taught(model, score=lambda each: -error_on(valid, each, model), max_drop=0.25, techniques=["width"])
    assert len(unlucky) > 1
    assert result.plan.widths["lstm.l0"] <= 16


def test_a_near_miss_that_never_passes_leaves_a_wider_model(monkeypatch):
    model, excess = Tagger(inputs=4, hidden=64), Judge.excess

    def only_trained_and_wide(self, trial, *share):
        too_small = trial.sized.narrowed and (not trial.was_trained or trial.sized.widths["lstm.l0"] < 32)
        return 1.01 if too_small else excess(self, trial, *share)

    monkeypatch.setattr(Judge, "excess", only_trained_and_wide)
    valid = sequences(4, inputs=4, steps=6)
    options = {"score": lambda each: -error_on(valid, each, model), "max_drop": 0.5, "minutes": 0.15}
    assert taught(model, techniques=["width"], **options).plan.widths == {"lstm.l0": 32}


def test_a_student_that_is_no_faster_is_not_trained(monkeypatch):
    monkeypatch.setattr(
        ModelledTimer, "requests", lambda self, models: Laps({0: [0.95], 1: [1.0], 2: [0.95], 3: [2.0]})
    )
    result = taught(Tagger(inputs=4, hidden=64), techniques=["width"], max_error=0.01)
    assert not any(trial["recovered"] for trial in result.plan.measured["trials"])


def test_a_student_that_is_faster_only_in_float32_is_trained(monkeypatch):
    monkeypatch.setattr(ModelledTimer, "requests", lambda self, models: Laps({0: [1.0], 1: [1.0], 2: [0.7], 3: [2.0]}))
    result = taught(Tagger(inputs=4, hidden=64), techniques=["width", "precision"], max_error=0.01)
    assert any(trial["recovered"] and trial["widths"] for trial in result.plan.measured["trials"])


def test_an_output_layer_gets_bands_and_keeps_its_frequent_words(monkeypatch):
    monkeypatch.setattr(candidates, "EXACT_OUTPUTS", ())  # a preview is a near tie, which the clock would decide

    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 64), nn.Linear(64, 2048)

        def forward(self, x):
            return self.head(self.lstm(x)[0]).flatten(0, 1)

    model, frequent = Words().requires_grad_(False), torch.arange(0, 2048, 40)
    model.head.bias[frequent] += 12
    model.head.weight.mul_(30)
    model.lstm.weight_ih_l0.mul_(15), model.lstm.weight_hh_l0.mul_(6)
    batches = [(x, torch.multinomial(model(x).softmax(-1), 1)[:, 0]) for x in sequences(8, inputs=4, batch=8)]

    def score(each):
        return -sum(functional.cross_entropy(each(x), model(x).softmax(-1)) for x, _ in batches[:3]) / 3

    # Outputs are weighed, but nothing is trained: the clock would decide how far that gets.
    monkeypatch.setattr(Training, "choose_teacher", lambda training: setattr(training, "is_possible", False))
    options = {"train": batches, "loss": functional.cross_entropy, "score": score, "max_drop": 0.02}
    samples = [x for x, _ in batches]
    assert optimize(model, samples, techniques=["svd"], **options).plan.maps["head"].bands
    plan = Plan({"head": Choice(rank=8, bands=((128, 64),))})
    result = optimize(model, samples, plan=Plan.from_json(plan.to_json()), **options | {"max_drop": 100})
    assert result.plan.maps["head"].bands == ((128, 64),)
    errors = (result.model(samples[-1]) - model(samples[-1])).abs().mean(0)
    assert errors[frequent].mean() < errors.mean() / 100


def test_fast_activations_are_taken_where_they_gain_and_the_budget_allows():
    model, samples = Tagger(inputs=4, hidden=16), sequences(inputs=4, steps=40)
    result = optimize(model, samples, techniques=["activations"])
    assert forms(result) == {"lstm.l0.input": "float32", "lstm.l0.recurrent": "float32, fast activations"}
    assert 1e-6 < error_on(samples, result.model, model) < 2e-3
    assert "fast" not in str(forms(optimize(model, samples, techniques=["activations"], max_error=1e-5)))
    assert "fast" not in str(forms(optimize(model, samples, techniques=["precision"])))
    fast = leanlstm.accelerate(model, Recipe(activations="fast"))
    fast.load_state_dict({name: weight / 2 for name, weight in model.state_dict().items()})
    assert leanlstm.Engine(fast.lstm).network.layers[0][0].fast_activations


def test_mixing_blends_floats_splices_ids_and_leaves_lengths():
    mixer = Mixer(0)
    one, other = (
        (torch.full((2, 40), value), torch.full((2, 40), float(value)), torch.full((2,), value)) for value in (1, 3)
    )
    assert mixer.mixed(one) is None
    ids, floats, lengths = mixer.mixed(other)
    assert 0 < (ids == 1).sum() <= (ids == 3).sum()
    assert 2 <= floats.min() == floats.max() < 3
    assert lengths.tolist() == [3, 3]


def test_a_wide_mixture_varies_each_feature_about_its_mean():
    mixer, centres = Mixer(0), torch.tensor([1000.0, -5.0, 7.0])
    wave = torch.linspace(-1, 1, 20)[None, :, None] * torch.tensor([1.0, 1.0, 0.0])
    mixer.mixed(centres + wave)
    mixtures = torch.cat([mixer.mixed(centres + wave, widely=True) for _ in range(200)])
    torch.testing.assert_close(mixtures.mean(1), centres.expand(200, 3), atol=1e-3, rtol=0)
    first, second, constant = (mixtures[:, -1] - centres).T
    assert first.min() < 0.5 < 2 < first.max()
    assert abs(torch.corrcoef(torch.stack([first, second]))[0, 1]) < 0.3
    assert not constant.any()


def test_a_wide_mixture_of_powers_is_never_negative():
    mixer = Mixer(0)
    mixtures = [mixer.mixed(torch.randn(2, 9, 4).square(), widely=True) for _ in range(20)]
    assert min(each.min() for each in mixtures[1:]) == 0


def test_a_mixture_that_the_teacher_cannot_answer_is_not_taught():
    def answer(sample, target):
        return sample, Teacher((1 - sample.abs()).sqrt(), target, None)

    batches = SimpleNamespace(take=lambda: (2 * torch.rand(2, 9, 4) - 1, None))
    cache = TeacherCache(batches, answer, 0)
    assert all(cache.take(mixing="widely").teacher.outputs[0].isfinite().all() for _ in range(30))


@pytest.mark.parametrize(
    ("label", "are_real"),
    [(torch.clone, True), (lambda y: (100 * y).round(), True), (torch.sign, False), (lambda y: (y > 0).float(), False)],
)
def test_real_labels_are_told_from_yes_or_no(label, are_real):
    model, samples = Tagger(inputs=4, hidden=16), sequences(inputs=4, batch=2, steps=6)
    train = [(x, label(model(x).detach())) for x in samples]
    with TorchHost(model) as host:
        host.first_call(samples[0])
        assert host.trainer(samples, train, mse_loss, 0, scored=True).predicts_values == are_real


@pytest.mark.parametrize("is_ctc", [False, True])
def test_low_rank_trains_on_mixed_inputs_where_no_label_can_teach(is_ctc, monkeypatch):
    def ctc(output, target):
        return functional.ctc_loss(output.log_softmax(-1).transpose(0, 1), target, [6] * 2, [2] * 2)

    mixtures, mixed = [], Mixer.mixed
    monkeypatch.setattr(Mixer, "mixed", lambda *given, **how: mixtures.append(mixed(*given, **how)) or mixtures[-1])
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 12)
    model, samples = Tagger(inputs=4, hidden=16), sequences(inputs=4, batch=2, steps=6)
    train = [(x, torch.tensor([[1, 2], [3, 1]]) if is_ctc else model(x).detach()) for x in samples]
    plan = Plan({"lstm.l0.recurrent": Recipe(rank=1)})
    with pytest.warns(UserWarning, match="over budget"):
        optimize(model, samples, train=train, loss=ctc if is_ctc else mse_loss, plan=plan, max_error=1e-5)
    assert any(each is not None for each in mixtures) == is_ctc


class Transcriber(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(12, 64, 2, batch_first=True), nn.Linear(64, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def transcribed(count):
    """Two words, each of which sounds for three steps on four of the features."""
    words = torch.stack([torch.randperm(3)[:2] for _ in range(count)])
    return functional.one_hot(words).repeat_interleave(3, 1).repeat(1, 1, 4).float(), words + 1


def connectionist(output, target):
    return functional.ctc_loss(output.log_softmax(-1).transpose(0, 1), target, [6] * len(output), [2] * len(output))


@pytest.mark.parametrize(
    ("kind", "maps", "gain"), [("module", {}, 4), ("Model", {}, 4), ("module", {"head": Recipe(rank=1)}, 1)]
)
def test_under_ctc_a_fresh_student_learns_what_its_original_never_knew(kind, maps, gain, monkeypatch):
    model, train, (x, words) = Transcriber().eval(), [transcribed(16) for _ in range(8)], transcribed(64)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    while (loss := connectionist(model(x), words)) > 0.4:  # half-trained
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 300)
    given = torch.Tensor.numpy if kind == "Model" else torch.Tensor.clone
    source = leanlstm.Model(model, x) if kind == "Model" else model

    def score(each):
        with torch.no_grad():
            return -float(connectionist(torch.as_tensor(each(given(x))), words))

    plan = Plan(maps, widths={"lstm.l0": 16}, depths={"lstm": 1})
    trainer = {"train": train, "loss": connectionist, "score": score, "max_drop": 1e-4, "plan": plan}
    result = leanlstm.optimize(source, [given(each) for each, _ in train], minutes=0.6, **trainer)
    assert result.plan.depths == {"lstm": 1}
    assert score(result.model) > score(source) / gain


def test_a_loss_that_needs_the_labels_is_told_from_one_that_does_not():
    def ctc(output, target):
        return functional.ctc_loss(output.log_softmax(-1).transpose(0, 1), target, [6] * 3, [2] * 3)

    output, target = torch.randn(3, 6, 5), torch.tensor([[1, 2], [3, 4], [2, 2]])
    assert Teacher(output, target, ctc).needs_labels(output)
    assert not Teacher(output[:, 0], target[:, 0], functional.cross_entropy).needs_labels(output[:, 0])
