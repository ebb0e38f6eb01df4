import math
from functools import partial

import numpy as np
import pytest
import torch
from factored_hosts import Regressor, assert_state, batches
from torch.nn.functional import mse_loss
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from worker_jobs import remembering

from leanlstm import FormatError
from leanlstm.nn import fit
from leanlstm.nn.train import checkpoints, grow_prune, serialisation


class Stopped(Exception):
    pass


def stop():
    raise Stopped


@pytest.fixture
def every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    monkeypatch.setattr(checkpoints, "PATIENCE", 0)


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({}, [5, "switch", 1, 20]),
        ({"decompose": False, "layer": {"skip": 0.3}}, [13, 9]),
        ({"grow_prune": 0.3}, [4, 7, 11, 20]),
        ({"grow_prune": True}, [9, 3, 6, 9]),
    ],
    ids=str,
)
def test_a_run_that_is_stopped_again_and_again_ends_as_an_unbroken_one(
    options, stops, tmp_path, every_step, monkeypatch
):
    monkeypatch.setattr(grow_prune, "next_good_width", lambda width, most: width + 1)  # so that some units stay out
    for at in stops:
        with pytest.raises(Stopped):
            remembering(stop, at, checkpoint=tmp_path, **options)
    expected = remembering(**options).state_dict()
    assert_state(remembering(checkpoint=tmp_path, **options), expected)
    assert_state(remembering(stop, 0, checkpoint=tmp_path, **options), expected)  # a finished job takes no step
    assert [each.name for each in tmp_path.iterdir()] == ["checkpoint.safetensors"]


class Counting:
    def __init__(self, x, y):
        self.x, self.y, self.random = x, y, np.random.default_rng(0)

    def __iter__(self):
        return ((self.x[rows], self.y[rows]) for rows in self.random.permutation(40).reshape(5, 8))


LOADERS = {
    "global generator": lambda *data: DataLoader(TensorDataset(*data), 8, shuffle=True),
    "own generator": lambda *data: DataLoader(TensorDataset(*data), 8, shuffle=True, generator=torch.Generator()),
    "hidden generator": Counting,
    "nested sampler": lambda *data: DataLoader(
        TensorDataset(*data),
        batch_sampler=BatchSampler(RandomSampler(range(40), generator=torch.Generator()), 8, False),
    ),
}


@pytest.mark.parametrize("within_epochs", [False, True])
@pytest.mark.parametrize("loader", LOADERS)
def test_the_order_of_the_data_and_the_users_schedule_go_on(loader, within_epochs, tmp_path, request):
    def run(at=None, **options):
        torch.manual_seed(0)
        data, calls = LOADERS[loader](torch.randn(40, 5, 6), torch.randn(40, 1)), iter(range(99))
        return fit(
            Regressor(),
            data,
            lambda *pair: stop() if next(calls) == at else mse_loss(*pair),
            epochs=4,
            optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9),
            schedule=lambda optimizer, steps: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps),
            **options,
        )

    if within_epochs:
        request.getfixturevalue("every_step")
    with pytest.raises(Stopped):
        run(12, checkpoint=tmp_path / "new" / "file")
    assert_state(run(checkpoint=tmp_path / "new" / "file"), run().state_dict())


def test_a_changed_rate_counts_from_the_first_step(tmp_path):
    def run(rate, loss):
        options = {"optimizer": partial(torch.optim.SGD, lr=rate), "schedule": lambda optimizer, steps: None}
        return fit(model, batches(2), loss, decompose=False, checkpoint=tmp_path, **options)

    model = Regressor()
    with pytest.raises(Stopped):
        run(1.0, lambda *_: stop())
    assert_state(run(0.0, mse_loss), model.state_dict())


def test_a_damaged_or_foreign_file_is_refused_and_kept(tmp_path):
    path, data = tmp_path / "file", batches(2)
    fit(Regressor(), data, mse_loss, epochs=1, checkpoint=path)
    good = path.read_bytes()
    for model, options, message in [
        (Regressor(), {"epochs": 2}, "epochs is 1 in the checkpoint, and 2 in this call"),
        (Regressor(torch.nn.LSTM(6, 30, 2, batch_first=True)), {"epochs": 1}, r"weight_ih_l0 is .*\(96, 6\)"),
        (Regressor(), {"epochs": 1, "optimizer": torch.optim.Adagrad}, "its optimiser is AdamW"),
    ]:
        with pytest.raises(FormatError, match=message):
            fit(model, data, mse_loss, checkpoint=path, **options)
    torch.save({}, path)
    flipped = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]
    for content, message in [
        (path.read_bytes(), "pickle"),
        (b"", "empty"),
        (good[: len(good) // 2], "cut short"),
        (flipped, "checksum"),
        (good.replace(b'"version":"1"', b'"version":"2"'), "upgrade"),
        (serialisation.to_bytes({"settings": 3}), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(FormatError, match=message):
            fit(Regressor(), data, mse_loss, epochs=1, checkpoint=path)
        assert path.read_bytes() == content


def test_a_path_that_cannot_be_written_fails_before_any_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        fit(Regressor(), batches(), lambda *_: pytest.fail("trained"), checkpoint=tmp_path / "file" / "inside")


def test_every_kind_of_value_comes_back():
    tensors = [torch.tensor(2.0), torch.ones(2, 3).T.bfloat16(), torch.ones(0, 2), torch.tensor([1j]), torch.eye(2) > 0]
    plain = {1: (None, True, "a"), ("b", 2): [-math.inf, 0.1]}
    found = serialisation.from_bytes(serialisation.to_bytes([tensors, plain]))
    torch.testing.assert_close(found[0], tensors, rtol=0, atol=0)
    assert found[1] == plain
    with pytest.raises(TypeError, match="/rule is a function"):
        serialisation.to_bytes({"rule": stop})
