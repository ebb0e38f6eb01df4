"""A checkpoint of another job is refused or warned of, and a restart of the same job is neither."""

import random
import shutil
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from factored_hosts import assert_state
from torch import nn
from torch.nn.functional import l1_loss, mse_loss, smooth_l1_loss
from torch.utils.data import DataLoader, Dataset, TensorDataset

from leanlstm import FormatError
from leanlstm.nn import fit
from leanlstm.nn.distributed.workers import Team
from leanlstm.nn.train import checkpoints, fingerprints, serialisation
from leanlstm.nn.train.batches import Batches
from leanlstm.nn.train.identity import Identity, describe
from leanlstm.nn.train.run import Run


class Stopped(Exception):
    pass


class Small(nn.Module):
    def __init__(self, activation=nn.Tanh, batch_first=True, dropout=0.1):
        super().__init__()
        self.lstm = nn.LSTM(3, 8, batch_first=batch_first)
        self.head = nn.Sequential(activation(), nn.Dropout(dropout), nn.Linear(8, 1))

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Doubling(Small):
    def forward(self, x):
        return 2 * super().forward(x)


def examples(count=16, seed=0):
    x = torch.randn(count, 5, 3, generator=torch.Generator().manual_seed(seed))
    return x, x[..., :1] / 2


def listed(count=16, seed=0):
    return list(zip(*(each.split(4) for each in examples(count, seed)), strict=True))


def loader(count=16, seed=0, batch=4):
    return DataLoader(TensorDataset(*examples(count, seed)), batch, shuffle=True)


class Noisy(Dataset):
    def __init__(self, seed=0):
        self.x, self.y = examples(seed=seed)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(3) * random.random(), self.y[index]


class Streamed:
    def __init__(self, count=16, seed=0):
        self.all = listed(count, seed)

    def __iter__(self):
        return iter(random.sample(self.all, len(self.all)))


def weighted(weight):
    return lambda output, target: weight * mse_loss(output, target)


def through(criterion):
    return lambda output, target: criterion(output.flatten(), target.flatten())


def job(path, model=Small, train=listed, loss=mse_loss, seed=0, **options):
    torch.seed() if seed is None else torch.manual_seed(seed)
    return fit(model(), train(), loss, epochs=3, checkpoint=path, **options)


def leave(path, *, steps=None, **arguments):
    """A checkpoint of a job that is finished, or was stopped after `steps`."""
    step = Run.backward

    def stopping(run, batch):
        if run.place.done == steps:
            raise Stopped
        return step(run, batch)

    with pytest.MonkeyPatch.context() as patch, suppress(Stopped):
        patch.setattr(Run, "backward", stopping)
        if steps is not None:
            patch.setattr(checkpoints, "INTERVAL", 0)
            patch.setattr(checkpoints, "PATIENCE", 0)
        return job(path, **arguments)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


finished_or_not = pytest.mark.parametrize("steps", [6, None], ids=["unfinished", "finished"])

REFUSED = {
    "batches in an epoch is 4 in the checkpoint, and 10 in": ({}, {"train": partial(listed, 40)}),
    "examples is 16 in the checkpoint, and 15 in": ({"train": loader}, {"train": partial(loader, 15)}),
    "module head.0, class is Tanh in the checkpoint, and ReLU": ({}, {"model": partial(Small, nn.ReLU)}),
    "module lstm, batch_first is True": ({}, {"model": partial(Small, batch_first=False)}),
    "module head.1, p is 0.1": ({}, {"model": partial(Small, dropout=0.5)}),
}
OPTIONS = {
    "lr is 0.003 in the checkpoint, and 0.1": ({}, {"optimizer": partial(torch.optim.AdamW, lr=0.1)}),
    "clip is 1.0 in the checkpoint, and None": ({}, {"clip": None}),
    "batches in an epoch is 4 in the checkpoint, and 8": ({"train": loader}, {"train": partial(loader, batch=2)}),
}
DOUBTED = {
    "list": ("values in train", {}, {"train": partial(listed, seed=1)}),
    "last batch": ("values in train", {}, {"train": lambda: listed()[:3] + listed(seed=1)[3:]}),
    "tensors": ("values in train", {"train": loader}, {"train": partial(loader, seed=1)}),
    "data set": ("first batch", {"train": lambda: DataLoader(Noisy(), 4)}, {"train": lambda: DataLoader(Noisy(1), 4)}),
    "stream": ("first batch", {"train": Streamed}, {"train": partial(Streamed, seed=1)}),
    "longer stream": ("number of batches", {"train": Streamed}, {"train": partial(Streamed, 40)}),
    "a batch more": ("number of batches", {}, {"train": partial(listed, 20)}),
    "loss": ("loss is mse_loss in the checkpoint, and l1_loss", {}, {"loss": l1_loss}),
    "partial": ("beta=2", {"loss": partial(smooth_l1_loss, beta=1)}, {"loss": partial(smooth_l1_loss, beta=2)}),
    "module": ("reduction='sum'", {"loss": nn.MSELoss()}, {"loss": nn.MSELoss(reduction="sum")}),
    "lambda": ("loss's code", {"loss": lambda a, b: (a - b).norm()}, {"loss": lambda a, b: (a + b).norm()}),
    "weight": ("loss's code", {"loss": weighted(1.0)}, {"loss": weighted(0.5)}),
    "criterion": ("loss's code", {"loss": through(nn.MSELoss())}, {"loss": through(nn.L1Loss())}),
    "score": ("score's code", {"score": lambda model: 1}, {"score": lambda model: 2}),
    "schedule": ("schedule is the default", {}, {"schedule": lambda optimizer, steps: None}),
    "forward": ("model's code", {}, {"model": Doubling}),
    "seed": ("seed is 0 in the checkpoint, and 1", {}, {"seed": 1}),
}


def assert_refused(path, message, arguments):
    content = path.read_bytes()
    with pytest.raises(FormatError, match=f"another job: .*{message}"):
        job(path, **arguments)
    assert path.read_bytes() == content


@finished_or_not
@pytest.mark.parametrize("message", REFUSED)
def test_what_no_restart_changes_is_refused(path, steps, message):
    leave(path, steps=steps, **REFUSED[message][0])
    assert_refused(path, message, REFUSED[message][1])


@pytest.mark.parametrize("message", OPTIONS)
def test_an_option_may_change_only_while_steps_are_left(path, message):
    old, new = OPTIONS[message]
    leave(path, steps=6, **old)
    with pytest.warns(UserWarning, match=f"training goes on.*{message}"):
        changed = job(path, **new)
    assert_state(job(path, **new), changed.state_dict())
    assert_refused(path, message.split(" is ")[0], old)


@finished_or_not
@pytest.mark.parametrize("case", DOUBTED)
def test_what_a_restart_might_change_is_warned_of(path, steps, case):
    message, old, new = DOUBTED[case]
    leave(path, steps=steps, **old)
    with pytest.warns(UserWarning, match=f"{'goes on' if steps else 'without training'}.*{message}") as caught:
        job(path, **new)
    assert [each.filename for each in caught] == [__file__]


SAME_DATA = {
    "list in any order": lambda: random.sample(listed(), 4),
    "shuffling loader": loader,
    "augmenting loader": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(
        Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(random.getrandbits(60))
    ),
    "stream": Streamed,
}


@pytest.mark.parametrize("steps", [2, 6])
@pytest.mark.parametrize("data", SAME_DATA)
def test_a_script_without_seeds_restarts_without_a_warning(path, steps, data, capsys):
    leave(path, steps=steps, train=SAME_DATA[data], seed=None, loss=through(nn.MSELoss()))
    job(path, train=SAME_DATA[data], seed=None, loss=through(nn.MSELoss()))
    assert f"at step {steps} of 12\n" in capsys.readouterr().err


def test_drawing_the_first_batch_again_changes_no_bit(path):
    def train():
        random.seed(0)
        return DataLoader(Noisy(), 4, shuffle=True)

    for steps in 2, 5, 9:
        leave(path, steps=steps, train=train)
    assert_state(job(path, train=train), job(None, train=train).state_dict())


def test_a_finished_job_says_so_and_warns_of_ignored_weights(path, capsys):
    trained = leave(path).state_dict()
    assert_state(job(path), trained)
    assert "finished, so its model is returned without training" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="without training: it started from other weights"):
        assert_state(job(path, seed=None), trained)


def test_a_checkpoint_without_a_step_does_not_replace_the_weights(path):
    leave(path, steps=0)
    assert_state(job(path, seed=1, loss=l1_loss), job(None, seed=1, loss=l1_loss).state_dict())


@finished_or_not
def test_a_checkpoint_without_facts_is_held_to_its_length(path, steps):
    leave(path, steps=steps)
    tree = serialisation.from_bytes(path.read_bytes())
    del tree["job"], tree["workers"][0]["first"]
    path.write_bytes(serialisation.to_bytes(tree))
    assert_refused(shutil.copy(path, path.with_name("copy")), "batches", {"train": partial(listed, 40)})
    assert_state(job(path), job(None).state_dict())


class Gathered(Team):
    def __init__(self, shares):
        self.shares = shares

    def everyone(self, value):
        return [Batches(each).facts() for each in self.shares]


def split(workers, **options):
    return [listed(**{"count": 24} | options)[rank::workers] for rank in range(workers)]


@pytest.mark.parametrize(
    ("old", "new", "doubt"),
    [
        (split(2), split(2)[::-1], None),
        (split(2), split(3), None),
        (split(2), split(1), None),
        ([loader()] * 2, [loader(batch=8)] * 3, None),
        (split(2), split(3, seed=1), "values"),
        (split(2), [split(2)[0], split(2, seed=1)[1]], "values"),
        (split(2), split(3, count=48), "amount"),
        ([loader()] * 2, [loader(40)] * 3, "amount"),
    ],
)
def test_workers_may_share_the_same_data_out_anew(old, new, doubt):
    described = describe(Small(), 1.0)
    saved, mine = (Identity(described, Batches(each[0]), 3, Gathered(each)) for each in (old, new))
    mine.compare(saved.facts, {"place": {"epoch": 1}, "steps": 3 * len(old[0])}, len(old))
    assert [doubt in each for each in mine.doubts] == [True] * bool(doubt)


def test_any_value_has_a_digest_of_its_own_whatever_its_layout():
    x, loop = torch.arange(6.0).view(2, 3), []
    loop.append(loop)
    values = [x, x.T, x[:, 0], x[:1, 0], x[0, 1], x[:0], x.bfloat16(), (x * 1j).conj(), x > 0, x.to_sparse()]
    values += [x[0, 1].expand(3), x.numpy(), np.float32(1), np.array([None]), {"x": x}, {"y": x}, "a", 1, loop]
    assert len({fingerprints.digest(each) for each in values}) == len(values)
    assert fingerprints.digest({"a": x.T, "b": object()}) == fingerprints.digest({"b": object(), "a": x.T.contiguous()})
