"""Samples, batches and losses as people have them."""

import numpy as np
import pytest
import torch
from search_cases import Tagger, error_on, optimize
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import leanlstm
from leanlstm.nn.train import batches

X, LABELS = torch.randn(24, 5, 16, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 4


class Last(Tagger):
    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class StepsFirst(Tagger):
    def forward(self, x):
        return self.head(self.lstm(x.permute(1, 0, 2))[0])


class Scaled(Tagger):
    def forward(self, x, scale):
        return super().forward(x * scale[:, None, None])


class OfDict(Tagger):
    def forward(self, batch):
        return super().forward(batch["x"])


class Filling(Tagger):
    def forward(self, x):
        return super().forward(torch.where(x.isnan(), 0, x))


def loader(*fields):
    return DataLoader(TensorDataset(*fields), 2)


@pytest.mark.parametrize(
    ("kind", "samples", "note"),
    [
        (Last, loader(X, LABELS), "has 2 fields, of which the first was taken as the input"),
        (Last, list(zip(X[:, None], LABELS, strict=True)), "has 2 fields, of which the first was taken as the input"),
        (Scaled, loader(X, X[:, 0, 0], LABELS), "has 3 fields, of which the first 2 were taken as inputs"),
        (Last, [{"x": x[None], "label": 1} for x in X], "keywords x, without its other fields"),
        (Last, X, "in the shape (1, 5, 16)"),
        (Last, X.numpy(), "in the shape (1, 5, 16)"),
        (StepsFirst, X, "in the shape (5, 1, 16)"),
        (Last, list(X.numpy()[:, None]), "was made a tensor"),
        (Last, X[:, None], None),
        (OfDict, [{"x": x[None], "label": 1} for x in X], None),
        (Filling, list(X.masked_fill(X > 1.5, torch.nan)[:, None]), None),
    ],
)
def test_each_form_of_samples_is_read_and_a_note_says_how(kind, samples, note):
    result = optimize(kind(), samples, techniques=["precision"])
    assert "int8" in {choice.precision for choice in result.plan.maps.values()}
    said = [each for each in result.notes if each.startswith("Each sample")]
    assert [note in each for each in said] == [True] * bool(note)


def test_a_request_may_be_bare_beside_batches_with_labels():
    model = Last()
    result = optimize(model, loader(X, LABELS), request=X[:1], techniques=["precision"])
    assert 0 < error_on([X], result.model, model) < 0.02


def test_one_dict_is_also_the_input_of_training_and_of_a_model():
    pytest.importorskip("onnx")
    model = leanlstm.nn.fit(OfDict(), [({"x": X}, torch.zeros(24, 5, 4))], nn.MSELoss(), epochs=1, decompose=False)
    np.testing.assert_allclose(leanlstm.Model(model, {"x": X[:1]})(X.numpy()), model({"x": X}).detach(), atol=1e-5)


def test_what_cannot_be_read_says_what_to_pass():
    with pytest.raises(ValueError, match=r"a sample is the input of one call, without a label.*call="):
        optimize(Last(), loader(X[..., :3], LABELS))
    with pytest.raises(ValueError, match=r"sample 1 holds NaN or infinity at \['x'\], and the model does not fill"):
        optimize(OfDict(), [{"x": X[:1]}, {"x": X[:1] * torch.nan}])
    for run in (
        lambda train, loss: optimize(Last(), X[:, None], train=train, loss=loss),
        lambda train, loss: leanlstm.nn.fit(Last(), train, loss),
    ):
        with pytest.raises(TypeError, match=r"pass an instance of it, as in CrossEntropyLoss\(\)"):
            run(loader(X, LABELS), nn.CrossEntropyLoss)
        with pytest.raises(ValueError, match=r"of 3 items; .* as in \(\(x, lengths\), y\)"):
            run(loader(X, LABELS, LABELS), nn.CrossEntropyLoss())
    with pytest.raises(TypeError, match=r"LBFGS needs a closure.*AdamW"):
        leanlstm.nn.fit(Last(), loader(X, LABELS), nn.CrossEntropyLoss(), optimizer=torch.optim.LBFGS)


def test_a_long_count_of_batches_is_announced_once(monkeypatch, capsys):
    class Unsized:
        def __iter__(self):
            return iter(loader(X, LABELS))

    monkeypatch.setattr(batches, "SILENT_SECONDS", 0)
    assert batches.Batches(Unsized()).count == 12
    assert capsys.readouterr().err.count("is counting its batches") == 1
