"""Tables, previews, shared projections and CP inside a module: they survive whatever the module goes through."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from random_networks import assert_same_part, random_map, random_network, with_shared_projections, with_table
from torch import nn

import leanlstm
from leanlstm.core import Preview
from leanlstm.pytorch.patching.accelerator import Conversion
from leanlstm.pytorch.patching.convert import current_part, install


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(11, 6), nn.LSTM(6, 20, 2), nn.Linear(20, 900)

    def forward(self, words):
        return self.head(self.lstm(self.embed(words))[0])


WORDS = torch.arange(10).reshape(5, 2)


def planned(rng, network=None):
    """A model whose LSTM has a table and whose output layer has a preview, and those two parts."""
    model = Model().eval()
    network = with_table(network or current_part(model.lstm, "lstm"), model.embed.weight.detach().clone().numpy())
    head = replace(current_part(model.head, "head"), preview=Preview(random_map(rng, 900, 20, "int8", 4), 8))
    parts, conversion = {"lstm": network, "head": head}, Conversion(1)
    for name, part in parts.items():
        install(model.get_submodule(name), part, name, {}, conversion)
    return model, parts


def assert_has(model, parts):
    for name, part in parts.items():
        assert_same_part(current_part(model.get_submodule(name), name), part)


@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize("way", ["copy", "pickle", "file", "accelerate", "state dict"])
def test_round_trips(rng, tmp_path, way, factored):
    network = with_shared_projections(random_network(rng, 6, 20, precision="int8", ranks=(5,), cp=0.5))
    model, parts = planned(rng, network if factored else None)
    expected = model(WORDS)
    if way == "file":
        leanlstm.save(model, tmp_path / "model.safetensors")
        model = leanlstm.load(tmp_path / "model.safetensors", like=Model())
    elif way == "state dict":
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    else:
        ways = {"copy": copy.deepcopy, "pickle": lambda m: pickle.loads(pickle.dumps(m))}
        model = ways.get(way, leanlstm.accelerate)(model)
    assert torch.equal(model(WORDS), expected)
    assert_has(model, parts)


def test_the_forms_are_named(rng):
    model, _ = planned(rng, random_network(rng, 6, 20, precision="int8", ranks=(5,), cp=1))
    assert [entry.form for entry in leanlstm.inspect(model).modules] == [
        "int8 of CP rank 5 with a table, int8 of CP rank 5",
        "estimated in int8 of rank 4, top 8 exact",
    ]


def test_restore_gives_the_exact_layer(rng):
    model, parts = planned(rng)
    plain = leanlstm.restore(model)
    assert torch.equal(plain.head.weight, torch.tensor(parts["head"].map.dense()))
    assert ((model(WORDS) - plain(WORDS)).abs() < 1e-6).sum(-1).min() >= 8


def test_a_table_follows_edits_on_either_side(rng):
    model, _ = planned(rng)
    model.head = nn.Identity()
    model.lstm.weight_ih_l0.data.mul_(2)
    model.lstm.bias_hh_l0.data.add_(1)
    model.embed.weight.data[3] = 1
    torch.testing.assert_close(model(WORDS), leanlstm.restore(model)(WORDS), atol=1e-5, rtol=0)
    assert current_part(model.lstm, "lstm").layers[0][0].input.table is not None


def test_a_preview_outlives_a_new_bias_but_not_new_weights(rng):
    model, parts = planned(rng)
    saved = copy.deepcopy(model.state_dict())
    model.head.bias.data.add_(1)
    assert current_part(model.head, "head").preview is not None
    model.head.weight.data.mul_(2)
    with pytest.warns(UserWarning, match="head.weight changed, so its quick estimate no longer applies"):
        torch.testing.assert_close(model(WORDS), leanlstm.restore(model)(WORDS), atol=1e-5, rtol=0)
    model.load_state_dict(saved)
    assert_has(model, parts)
