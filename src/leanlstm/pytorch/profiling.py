"""The time that a PyTorch model spends in each kind of layer."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter

from torch import nn

from leanlstm.inspection import verdict
from leanlstm.inspection.verdict import Cost
from leanlstm.pytorch.stock import RECURRENT
from leanlstm.pytorch.survey import survey

KINDS = {
    verdict.RECURRENT: RECURRENT,
    verdict.LINEAR: nn.Linear,
    verdict.CONVOLUTIONS: (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    verdict.MOVEMENT: nn.Embedding,
}


def costs_of(model: object, run: Callable[[], object], runs: int) -> list[Cost]:
    """Of the quickest of some calls of `run`, which makes one request."""
    found = survey(model)
    spent: Counter[tuple[str, bool]] = Counter()

    def note(key: tuple[str, bool], sign: int, *_: object) -> None:
        spent[key] += sign * int(1e9 * perf_counter())

    calls = []
    with ExitStack() as hooks:
        for module in found.modules:
            if kind := next((kind for kind, classes in KINDS.items() if isinstance(module, classes)), None):  # type: ignore[arg-type]
                key = kind, module in found.targets.values()
                hooks.callback(module.register_forward_pre_hook(partial(note, key, -1)).remove)
                hooks.callback(module.register_forward_hook(partial(note, key, 1)).remove)
        for _ in range(runs):
            spent.clear()
            start = perf_counter()
            run()
            calls.append((1e9 * (perf_counter() - start), dict(spent)))
    total, layers = min(calls, key=lambda call: call[0])
    costs = [Cost(kind, time, converted) for (kind, converted), time in layers.items()]
    return [*costs, Cost(verdict.OTHER, total - sum(layers.values()), False)]
