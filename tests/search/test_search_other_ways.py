"""A result is right in every way in which it can still be called, or refuses the call."""

import copy
import pickle
import warnings

import pytest
import torch
from search_cases import error_on, optimize, sequences
from torch import nn

import leanlstm
from leanlstm import Plan


@pytest.fixture(autouse=True)
def brief_recovery(monkeypatch):
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 10)


class Classifier(nn.Module):
    """Its head reads 16 of the 64 units, and so does the recurrence."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 64, batch_first=True), nn.Linear(64, 4, bias=False)
        self.lstm.weight_hh_l0.data[:, 16:] = self.head.weight.data[:, 16:] = 0
        self.eval()

    def _features(self, x):
        return self.lstm(x)[0][:, -1]

    def forward(self, x):
        return self.head(self._features(x))


class Helper(Classifier):
    def embed(self, x):
        return self.lstm(x)[0][:, -1]

    def forward(self, x):
        return self.head(self.embed(x))


class Indirect(Classifier):
    @torch.no_grad()
    def embed(self, x):
        return torch.stack([self._features(row[None])[0] for row in x])


class Flag(Classifier):
    def forward(self, x, *, features=False):
        return self._features(x) if features else super().forward(x)


class Primed(Classifier):
    def forward(self, x, state=None):
        return self.head(self.lstm(x, state)[0][:, -1])


class Keeping(Classifier):
    def forward(self, x):
        self.features = self._features(x)
        return self.head(self.features)


class Holder:
    def __init__(self):
        self.net = Classifier()

    def __call__(self, x):
        return self.net(x)

    def embed(self, x):
        return self.net.lstm(x)[0][:, -1]


def hooked():
    model = Classifier()
    model.lstm.register_forward_hook(lambda *_: None)
    return model


def kept(model, x):
    model(x)
    return model.features


@pytest.mark.parametrize(
    ("build", "way", "reason"),
    [
        (Helper, Helper.embed, r"Helper\.embed\(\)"),
        (Indirect, Indirect.embed, r"Indirect\.embed\(\)"),
        (Holder, Holder.embed, r"Holder\.embed\(\)"),
        (Flag, lambda model, x: model(x, features=True), "another value of the argument features"),
        (hooked, lambda model, x: model.lstm(x)[0], "the forward hook of lstm"),
        (Primed, lambda model, x: model(x[:, :2], (torch.ones(1, 2, 64),) * 2), "the model takes state"),
        (Keeping, kept, "the tensors that a call leaves"),
    ],
)
def test_another_way_in_keeps_its_values(build, way, reason):
    model = build()
    result = optimize(model, sequences(36), techniques=None if "the model" not in reason else ["width"])
    assert result.plan.widths == {}
    assert error_on(sequences(), lambda x: way(result.model, x), lambda x: way(model, x)) < 0.05
    (layer,) = result.plan.measured["layers"]
    with pytest.raises(ValueError, match=f"cannot narrow {layer}: {reason}"):
        optimize(model, sequences(), plan=Plan({}, widths={layer: 16}))


def test_what_another_method_shows_is_only_rounded_unless_it_is_checked():
    model = Helper()
    result = optimize(model, sequences(36))
    assert {(each.precision, each.rank, each.density) for each in result.plan.maps.values()} == {("int8", None, None)}
    assert any("do not check Helper.embed()" in note for note in result.notes)
    both = optimize(model, sequences(36), call=lambda each, x: (each(x), each.embed(x)))
    assert not any("do not check" in note for note in both.notes)
    assert error_on(sequences(), both.model.embed, model.embed) < 0.03


def test_logits_that_only_another_method_shows_are_not_estimated():
    class Words(Classifier):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(64, 2048)

        def logits(self, x):
            return self.head(self._features(x))

        def forward(self, x):
            return self.logits(x).amax(-1)

    model = Words()
    fast = optimize(model, sequences(36), max_error=0.05).model
    assert error_on(sequences(), fast.logits, model.logits) < 0.05


def test_methods_that_go_through_forward_or_only_read_settings_allow_narrowing():
    class Polite(Classifier):
        def predict(self, x):
            return self(x).argmax(-1), self.forward(x)

        def first_state(self):
            return torch.zeros(self.lstm.hidden_size)

    assert optimize(Polite(), sequences(), techniques=["width"]).plan.widths == {"lstm.l0": 16}


class Encoder(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = lstm

    def forward(self, x):
        return self.lstm(x)[0][:, -1]


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        parts = Classifier()
        self.encoder, self.top = Encoder(parts.lstm), nn.Sequential(parts.head)

    def forward(self, x):
        return self.top(self.encoder(x))


class Renamed(Nested):
    def forward(self, x):
        return self.top(self.encoder(x))


def test_a_submodule_with_half_of_a_narrowing_runs_only_inside_its_model(tmp_path):
    model, x = Nested().eval(), sequences(1)[0]
    result = optimize(model, sequences(), techniques=["width"])
    assert result.plan.widths == {"encoder.lstm.l0": 16}
    leanlstm.save(result.model, path := tmp_path / "fast.safetensors")
    copies = copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model)), leanlstm.accelerate(result.model)
    for fast in (result.model, *copies, leanlstm.load(path, like=Nested()), leanlstm.load(path, like=Renamed())):
        torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=0)
        for part, given in ((fast.encoder, x), (fast.top, model.encoder(x))):
            with pytest.raises(ValueError, match="narrowed or thinned the units"):
                part(given)
        with fast.encoder.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="forward hook"):
            fast(x)
    torch.testing.assert_close(torch.from_numpy(leanlstm.Model(result, x)(x.numpy())), model(x), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="narrowed or thinned the units"):
        leanlstm.Model(result.model.encoder, x)
    with warnings.catch_warnings(action="ignore"):
        for fast in (torch.compile(result.model, backend="eager"), torch.export.export(result.model, (x,)).module()):
            torch.testing.assert_close(fast(x), model(x), atol=1e-3, rtol=0)
    assert leanlstm.restore(result.model).encoder(x).shape == (2, 64)


def test_a_submodule_with_all_of_a_narrowing_or_one_that_was_checked_can_be_called():
    model, x = nn.Sequential(Classifier(), nn.Tanh()), sequences(1)[0]
    result = optimize(model, sequences(), techniques=["width"])
    assert result.plan.widths
    torch.testing.assert_close(result.model[0](x), model[0](x), atol=1e-3, rtol=0)

    @torch.no_grad()
    def score(each):
        return -float((each.top(each.encoder(x)) - expected).norm())

    nested = Nested().eval()
    expected = nested(x).detach()
    result = optimize(nested, sequences(), score=score, max_drop=0.01, techniques=["width"])
    assert result.plan.widths
    assert score(result.model) > -0.01
