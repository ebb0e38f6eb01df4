"""How much any choice between 4 and 8 bits could gain over a random one, with a third of the residual read.

    python benchmarks/tile_choices.py FOLDER SPEAKER

The folders are those of four_bits.py. It simulates the recurrent weights alone, in float32, on validation data.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from four_bits import Case, speaker_case, workload_case
from report import table
from torch import Tensor

from leanlstm.calls.observer import Observer
from leanlstm.compress import quantise_map
from leanlstm.core import Cell
from leanlstm.core.maps.detector import TILE
from leanlstm.search import Clock
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.stages.calibration import grams

WIDE_SHARE, ROWS = 1 / 3, 8


def update(sums: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = sums.unbind(-2)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def slopes(sums: Tensor, c: Tensor) -> Tensor:
    """The squared change of h and c with each gate's sum."""
    with torch.enable_grad():
        state = update(sums := sums.clone().requires_grad_(), c)
        return sum(torch.autograd.grad(each.sum(), sums, retain_graph=True)[0].square() for each in state)


def best_tiles(merit: Tensor) -> Tensor:
    """`merit` is (rows, 1 or gates, units). The result is 1 in the tiles that have the most."""
    tiles = torch.nn.functional.pad(merit, (0, -merit.shape[-1] % TILE)).unflatten(-1, (-1, TILE)).sum(-1)
    chosen = tiles.flatten(1).argsort(descending=True).argsort() < round(WIDE_SHARE * tiles[0].numel())
    return chosen.view_as(tiles).repeat_interleave(TILE, -1)[..., : merit.shape[-1]].float()


class Layer:
    def __init__(self, cell: Cell, gram: np.ndarray) -> None:
        planes = quantise_map(cell.recurrent, "dynamic", gram).factors[-1].planes()
        matrices = cell.input.dense(), cell.recurrent.dense(), *(plane.matrix() for plane in planes)
        self.input, self.exact, self.base, self.residual = (torch.tensor(each.T).float() for each in matrices)
        self.bias, self.reverse, self.merit = torch.tensor(cell.bias), cell.reverse, 0

    def run(self, x: Tensor, exact_x: Tensor, choice: str) -> tuple[Tensor, Tensor]:
        """The outputs with that choice, and the exact ones."""
        h = c = true_h = true_c = torch.zeros(x.shape[1], len(self.exact))
        found, earlier = torch.empty(2, len(x), *h.shape), torch.rand(len(h), 4, len(self.exact))
        for step in reversed(range(len(x))) if self.reverse else range(len(x)):
            narrow, extra, true = (
                each.unflatten(-1, (4, -1))
                for each in (
                    x[step] @ self.input + self.bias + h @ self.base,
                    h @ self.residual,
                    exact_x[step] @ self.input + self.bias + true_h @ self.exact,
                )
            )
            true_h, true_c = update(true, true_c)
            wide = self.choose(choice, narrow, extra, c, (true_h, true_c), earlier)
            earlier = slopes(narrow, c)
            h, c = update(narrow + wide * extra, c)
            found[0, step], found[1, step] = h, true_h
        return found[0], found[1]

    def choose(self, choice: str, narrow: Tensor, extra: Tensor, c: Tensor, true: tuple, earlier: Tensor) -> Tensor:
        def apart(sums: Tensor) -> Tensor:
            return sum((one - other).square() for one, other in zip(update(sums, c), true, strict=True))[:, None]

        if choice == "calibration":
            self.merit += (slopes(narrow, c) * extra.square()).sum(0, keepdim=True)
            return torch.ones(1)
        merits: dict[str, Callable[[], Tensor]] = {
            "random": lambda: torch.rand_like(narrow[:, :1]),
            "oracle": lambda: apart(narrow) - apart(narrow + extra),
            "slopes of the step before": lambda: earlier.sum(1, keepdim=True),
            "fixed tiles": lambda: self.merit.sum(1, keepdim=True),
            "fixed tiles of each gate": lambda: self.merit,
        }
        return best_tiles(merits[choice]())


CHOICES = "random", "oracle", "slopes of the step before", "fixed tiles", "fixed tiles of each gate"


@torch.no_grad()
def errors(case: Case) -> list[float]:
    with TorchHost(case.model, include="lstm") as host:
        host.use(host.parts)
        unseen, seen = (torch.tensor(host.capture(each)["lstm"][0].x[:, :ROWS]) for each in case.samples[:2])
        found = grams(host, Observer(host.parts), case.samples[1:], 60, Clock(10))[0]
        cells = iter(host.parts["lstm"].cells())
        layers = [
            [Layer(cell, found[f"lstm.{name}.recurrent"]) for _, (name, cell) in zip(layer, cells, strict=False)]
            for layer in host.parts["lstm"].layers
        ]

    def error(x: Tensor, choice: str) -> float:
        exact = x
        for layer in layers:
            x, exact = (torch.cat(each, -1) for each in zip(*[own.run(x, exact, choice) for own in layer], strict=True))
        return float((x - exact).norm() / exact.norm())

    error(seen, "calibration")
    return [error(unseen, choice) for choice in CHOICES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speaker", type=Path)
    args, rows = parser.parse_args(), []
    torch.manual_seed(0), torch.set_num_threads(1)
    for name in ("speaker", "language", "speech"):
        random, *others = errors(speaker_case(args.speaker) if name == "speaker" else workload_case(args.folder, name))
        rows.append([name, f"{random:.4f}", *(f"{1 - each / random:.0%}" for each in others)])
    print(table(["error, and how much less than that", *CHOICES], rows))


if __name__ == "__main__":
    main()
