"""Whether `optimize` keeps to `minutes`, on models for which its single steps are long or many.

    python benchmarks/punctuality.py

A search may take a tenth more than it was given, and one call of the model beyond that.
"""

import time
import warnings

import torch
from report import heading, table
from torch import Tensor, nn

import leanlstm


class Chain(nn.Module):
    def __init__(self, modules: int, width: int, layers: int = 1, pause: float = 0.0) -> None:
        super().__init__()
        self.lstms = nn.ModuleList(nn.LSTM(width, width, layers) for _ in range(modules))
        self.head, self.pause = nn.Linear(width, 10), pause

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.pause)  # stands for the rest of a slow model
        for lstm in self.lstms:
            x = x + lstm(x)[0] if len(self.lstms) > 1 else lstm(x)[0]
        return self.head(x)


MODELS = {
    "2 x 1500 units": ((1, 1500, 2), (0.1, 0.25, 1)),
    "40 modules of 128 units": ((40, 128), (0.1, 0.25, 1)),
    "3 modules, 2 s a call": ((3, 64, 1, 2.0), (0.1, 0.5)),
}


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "leanlstm")
    rows = []
    for name, (sizes, budgets) in MODELS.items():
        torch.manual_seed(0)
        model, samples = Chain(*sizes).eval(), list(torch.randn(24, 35, 1, sizes[1]))
        with torch.no_grad():
            start = time.perf_counter()
            model(samples[0])
            call = time.perf_counter() - start
        for minutes in budgets:
            start = time.perf_counter()
            request = leanlstm.optimize(model, samples, minutes=minutes).plan.measured["request"]
            took, gain = time.perf_counter() - start, request["seconds_before"] / request["seconds_after"]
            rows.append([name, f"{60 * minutes:g}", f"{66 * minutes + call:.1f}", f"{took:.1f}", f"{gain:.1f}x"])
    print(heading(1), table(["model", "seconds given", "limit", "taken", "printed speed-up"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
