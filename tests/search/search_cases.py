"""Small models, and a search whose decisions do not depend on the speed of the machine that runs the tests."""

from functools import partial

import torch
from torch import nn

from leanlstm import search
from leanlstm.machine import Machine
from leanlstm.machine.description import Level
from leanlstm.machine.timing import Laps
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.timer import Timer


def machine(cache_bytes=1 << 20, memory_rate=1e10, rate=5e10, int8_gain=4):
    levels = Level("L1", 1 << 10, 4e11), Level("L2", cache_bytes, 1e11), Level("memory", None, memory_rate)
    rates = {"float32": rate, "float16": 0.9 * rate, "int8": int8_gain * rate, "int4": 0.8 * int8_gain * rate}
    return Machine("a made-up CPU", "portable", 1, 1, {}, levels, rates, 1e-9, 2e-8, 1e-6)


USUAL = machine()


class ModelledTimer(Timer):
    """The cost model of a fixed machine, in place of all timing."""

    def __init__(self, machine, evaluator, clock):
        self.machine = machine
        super().__init__(evaluator, clock)

    def _probe(self, threads):
        return self.machine

    def requests(self, models):
        return Laps({index: [sized.seconds(selection)] for index, (sized, selection) in enumerate(models)})

    def race(self, sample, trials, seconds, rounds):
        slowest = max((trial.seconds for trial in trials), default=1e-3)
        return Laps({None: [2 * slowest] * 7} | {trial: [trial.seconds] * 7 for trial in trials})

    def race_as_models(self, trials):
        found = super().race_as_models(trials)
        return found and Laps({trial: [trial.seconds] * 7 for trial in found.seconds})

    def laps(self, calls, seconds, *given, **named):
        return super().laps(calls, min(seconds, 0.05), *given, **named)

    take_graph = good_width = time_forms = time_the_rest = lambda *_: None


def optimize(model, samples, *, call=None, inplace=False, exclude=None, minutes=1, machine=USUAL, **options):
    """`leanlstm.optimize` on that machine, or with None on this one."""
    job = search.Job(samples=samples, minutes=minutes, **options)
    with TorchHost(model, call=call, inplace=inplace, exclude=exclude) as host:
        return search.optimize(host, job, search.Clock(minutes), partial(ModelledTimer, machine) if machine else Timer)


class Tagger(nn.Module):
    def __init__(self, inputs=16, hidden=48, layers=1, outputs=4, **options):
        super().__init__()
        self.lstm = nn.LSTM(inputs, hidden, layers, batch_first=True, **options)
        self.head = nn.Linear((self.lstm.proj_size or hidden) * (1 + self.lstm.bidirectional), outputs, bias=False)
        self.eval()

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def sequences(count=12, inputs=16, steps=12, batch=2):
    return [torch.randn(batch, steps, inputs) for _ in range(count)]


@torch.no_grad()
def give_rank(weight, rank, noise=0.0):
    """Makes `weight` a matrix of that rank and of the same size as before, plus a share `noise` of what it was."""
    product = torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1])
    weight.copy_(product * weight.norm() / product.norm() + noise * weight)


@torch.no_grad()
def error_on(samples, model, original):
    found, expected = (torch.cat([each(x).flatten() for x in samples]) for each in (model, original))
    return float((found - expected).norm() / expected.norm())


def forms(result):
    return {name: str(choice) for name, choice in result.plan.maps.items()}


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_untouched(model, weights):
    assert all(type(module).__module__.split(".")[0] != "leanlstm" for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
