"""Jobs that the tests of `fit` run in one process or in several. As a script: worker_jobs.py FOLDER JOB ..."""

import gc
import json
import os
import random
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

import leanlstm
from leanlstm.nn import fit
from leanlstm.nn.distributed import bandwidth
from leanlstm.nn.train import checkpoints, decomposition

RANK, WORKERS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PLAIN_SGD = {"optimizer": partial(torch.optim.SGD, lr=0.5), "schedule": lambda optimizer, steps: None}


class Remembering(nn.Module):
    """With all that a restart could lose: dropout, running statistics, and state in a buffer and in an attribute."""

    def __init__(self, **options):
        super().__init__()
        self.norm = nn.BatchNorm1d(12)
        self.lstm = leanlstm.nn.LSTM(6, 32, 2, batch_first=True, dropout=0.2, **options)
        self.head = nn.Linear(32, 1)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.ones(40, 40))
        self.register_buffer("h", None, persistent=False)
        self.register_buffer("offset", torch.randn(1))
        self.c = None

    def forward(self, x):
        y, (h, c) = self.lstm(self.norm(x), None if self.h is None or not self.training else (self.h, self.c[0]["c"]))
        if self.training:
            self.h, self.c = h.detach(), [{"c": c.detach()}]
        return self.gain * self.head(y[:, -1])


class Shuffled:
    """This worker's share of 13 batches, in an order that is drawn for each pass."""

    def __init__(self):
        inputs = torch.randn(13, 8, 12, 6, generator=torch.Generator().manual_seed(0))
        self.all = [(x, x[:, -3:, :1].sum(1)) for x in inputs]

    def __iter__(self):
        return iter(random.sample(self.all, len(self.all))[RANK::WORKERS])

    @torch.no_grad()
    def score(self, model):
        return -float(mse_loss(model(self.all[0][0]), self.all[0][1]))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(9, 6), nn.LSTM(6, 10, batch_first=True), nn.Linear(10, 9)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0]).mT


class Mixed(nn.Module):
    """Gradients of many kinds, in several buckets: a few rows of a table, none at all, a scalar, and other types."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(3001, 100), nn.LSTM(100, 30, batch_first=True)
        self.head = nn.Linear(30, 99, dtype=torch.float64)
        self.turn = nn.Parameter(torch.randn(40, 99, dtype=torch.complex64) / 10)
        self.gain, self.unused = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(50, 50))

    def forward(self, ids):
        y = self.head(self.lstm(self.embed(ids))[0][:, -1].double()).float()
        return self.gain * (y.to(self.turn.dtype) @ self.turn.T).abs()


def on_a_slow_link():
    def measure(team, device):  # a Mock would remember the team, and so keep its connections open
        return bandwidth.Costs(1e-4, 32 / 1e7, 1e-4, 2e-9)

    return mock.patch.object(bandwidth, "measure", measure)


def tagged_shares():
    """Two workers' batches: three and two, of unlike rows and steps, with some targets to ignore."""
    torch.manual_seed(5)
    shapes = [(4, 7), (2, 3), (5, 5)], [(1, 9), (6, 4)]
    shares = [[(torch.randint(9, shape), torch.randint(9, shape)) for shape in own] for own in shapes]
    shares[1][1][1][:, 2:] = shares[1][0][1][:] = -100
    return shares


def remembering(stop=None, at=None, layer=None, **options):
    """`stop` is called in the step `at`, or with "switch" in the middle of that."""
    random.seed(0)
    torch.manual_seed(RANK)
    data, calls = Shuffled(), iter(range(10**6))

    def loss(output, target):
        if next(calls) == at:
            stop()
        return mse_loss(output, target)

    factorise = decomposition.factorise
    if at == "switch":
        decomposition.factorise = lambda *arguments: (factorise(*arguments), stop())
    try:
        return fit(Remembering(**layer or {}), data, loss, score=data.score, **{"epochs": 4, **options})
    finally:
        decomposition.factorise = factorise


def threads(folder):
    """Gloo's threads within and after a call, for each way of sending. As the first job, it meets lazy imports."""
    counts = []

    def count():
        counts.append(sum("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")))

    gc.disable()
    with on_a_slow_link():
        for compress in False, None, True:
            remembering(count, 1, compress=compress, checkpoint=folder / f"threads-{compress}")
            count()
    gc.enable()
    return SimpleNamespace(state_dict=lambda: {"counts": torch.tensor(counts).view(3, 2)})


def unequal(folder):
    torch.manual_seed(RANK)
    return fit(Tagger(), tagged_shares()[RANK], cross_entropy, epochs=2, decompose=False, **PLAIN_SGD)


def nothing_to_compress(folder):
    torch.manual_seed(0)
    model, share = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), [(torch.randn(4, 2) + RANK, torch.randn(4, 1))]
    found = [fit(model, share, mse_loss, decompose=False, compress=each, **PLAIN_SGD) for each in (True, False)]
    torch.testing.assert_close(found[0].state_dict(), found[1].state_dict())
    return found[0]


def unbroken(folder):
    return remembering(compress=True)


def measured(folder):
    return remembering()


def pruned(folder):
    return remembering(grow_prune=0.3, compress=True)


def rounded(folder):
    """For each parameter, how far four bits end from whole gradients, and how far those moved it."""
    torch.manual_seed(RANK)
    share = [(torch.randint(3001, (4 + RANK, 5 + step)), torch.rand(4 + RANK, 40)) for step in range(6 - 2 * RANK)]
    torch.manual_seed(0)
    model = Mixed()
    with on_a_slow_link(), mock.patch.object(sys.modules[fit.__module__], "Decomposition", return_value=None):
        whole, four = (fit(model, share, mse_loss, epochs=2, compress=each, **PLAIN_SGD) for each in (False, None))
    found = {
        name: torch.tensor([(other.get_parameter(name) - each).detach().abs().norm() for other in (four, model)])
        for name, each in whole.named_parameters()
    }
    return SimpleNamespace(state_dict=lambda: found)


def rounded_unbroken(folder):
    with on_a_slow_link():
        return remembering()


def interrupted(at, **options):
    """Worker 1 raises in its step `at`, and every step before that is saved."""
    with (
        mock.patch.multiple(checkpoints, INTERVAL=0, PATIENCE=0),
        suppress(ZeroDivisionError if RANK else RuntimeError),
    ):
        remembering(lambda: 1 / 0, at if RANK else None, **options)


def rounded_resumed(folder):
    """It stops before the switch, and again after it."""
    with on_a_slow_link():
        for at in 3, 8:
            interrupted(at, checkpoint=folder / "rounded")
        if RANK == 0:
            (folder / "rounded-midway").write_bytes((folder / "rounded").read_bytes())
        return remembering(checkpoint=folder / "rounded")


def rounded_taken_up(folder):
    with on_a_slow_link():
        return remembering(checkpoint=folder / "rounded-midway")


def compressed_otherwise(folder):
    """From a low rank to four bits and back."""
    with on_a_slow_link():
        for compress in True, None:
            interrupted(2, compress=compress, checkpoint=folder / "otherwise")
        return remembering(compress=True, checkpoint=folder / "otherwise")


def settled(folder):
    """The rates of a job whose loss stays at 1, with gradients that are sent whole, in four bits, and at low rank."""
    rates = []
    hook = register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"]))
    with hook, on_a_slow_link():
        for compress in (False, None, True):
            fit(Remembering(), Shuffled(), lambda output, _: 1 + 0 * output.sum(), epochs=4, compress=compress)
    return SimpleNamespace(state_dict=lambda: {"rates": torch.tensor(rates).view(3, -1)})


def killed(folder):
    """Worker 1 dies before, during and after the switch to factors, in successive starts."""
    checkpoints.INTERVAL = checkpoints.PATIENCE = 0
    start = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    at = [3, "switch", 8, None][start] if RANK == 1 else None
    (folder / f"start-{start}").touch()
    return remembering(partial(os.kill, os.getpid(), signal.SIGKILL), at, compress=True, checkpoint=folder / "killed")


def killed_twice(folder):
    """Each worker dies once. Agents count restarts apart, so files say whose turn it is."""
    checkpoints.INTERVAL = checkpoints.PATIENCE = 0
    turn = len(list(folder.glob("death-*")))

    def die():
        (folder / f"death-{turn}").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    return remembering(die, 5 if turn == 1 - RANK else None, compress=True, checkpoint=folder / "killed-twice")


def given_up(folder):
    """Worker 1 raises, and worker 0 must hear of it."""
    checkpoints.INTERVAL = checkpoints.PATIENCE = 0
    return remembering(lambda: 1 / 0, 9 if RANK == 1 else None, compress=True, checkpoint=folder / "given-up")


def taken_up(folder):
    return remembering(compress=True, checkpoint=folder / "given-up")


def drawn(folder):
    """Goes on from one worker's checkpoint. It seeds torch apart and `random` alike, and returns their last draws."""
    torch.manual_seed(RANK)
    random.seed(0)
    draws = []

    def loss(output, target):
        draws.append([torch.rand(()).item(), random.random()])
        return 1 / (WORKERS > 1 or len(draws) < 3) * mse_loss(output, target)

    fit(nn.Linear(2, 1), [(torch.ones(2), torch.ones(1))] * 2, loss, decompose=False, checkpoint=folder / "drawn")
    return SimpleNamespace(state_dict=lambda: {"draws": torch.tensor(draws[-1])})


def mismatched(folder):
    return remembering(epochs=2 + RANK)


def damaged(folder):
    if RANK == 0:
        (folder / "damaged").write_bytes(b"half of a file")
    return remembering(checkpoint=folder / "damaged")


def stalled(folder):
    """Worker 1 neither answers nor dies, until worker 0 has given up."""
    os.environ["LEANLSTM_TIMEOUT"] = "4"

    def wait():
        signal.signal(signal.SIGALRM, lambda *_: None)
        while not (folder / "stalled-0.json").exists():
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            signal.pause()

    try:
        return remembering(wait, 2 if RANK == 1 else None, compress=False)
    finally:
        del os.environ["LEANLSTM_TIMEOUT"]


def own_group(folder):
    """The user's own process group and DDP, around each of the layer's settings; then `fit` inside that group."""
    store = torch.distributed.FileStore(os.fspath(folder / "store"), WORKERS)
    torch.distributed.init_process_group("gloo", store=store, rank=RANK, world_size=WORKERS)
    for options in {}, {"memory": "compact", "rank": 4}, {"memory": "recompute"}, {"skip": 1e-6}:
        torch.manual_seed(0)
        layer, x = leanlstm.nn.LSTM(6, 20, 2, **options), torch.randn(WORKERS, 150, 3, 6)
        whole = sum(layer(each)[1][0].sum() for each in x) / WORKERS
        expected, wrapped = torch.autograd.grad(whole, list(layer.parameters())), DistributedDataParallel(layer)
        for _ in range(3):
            layer.zero_grad()
            wrapped(x[RANK])[1][0].sum().backward()
            torch.testing.assert_close(tuple(each.grad for each in layer.parameters()), expected, rtol=1e-4, atol=1e-5)
    model = unequal(folder)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return model


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for job in sys.argv[2:]:
        try:
            result = {key: each.tolist() for key, each in globals()[job](folder).state_dict().items()}
        except Exception as error:
            if job.startswith("killed"):
                raise
            result = f"{type(error).__name__}: {error}"
        (folder / f"{job}-{RANK}.json").write_text(json.dumps(result))
