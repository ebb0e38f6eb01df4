"""Trains a forecaster with Lightning, makes it faster, and saves it so that it runs without PyTorch.

    python examples/lightning_forecaster.py forecaster.safetensors

It needs the extras torch and onnx, and Lightning. The series is made up: two waves and some noise.
"""

import argparse

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import leanlstm

PAST, HORIZON = 48, 6


class Forecaster(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 96, batch_first=True), nn.Linear(96, HORIZON)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("--minutes", type=float, default=0.5)
    args = parser.parse_args()
    torch.manual_seed(0)
    time = torch.arange(2000.0)
    windows = ((time / 4).sin() + (time / 11).sin() / 2 + torch.randn(2000) / 20).unfold(0, PAST + HORIZON, 1)
    past, future = windows[:, :PAST, None], windows[:, PAST:]
    loader = DataLoader(TensorDataset(past[:1600], future[:1600]), 32, shuffle=True)

    model = Forecaster()
    lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False).fit(model, loader)

    result = leanlstm.optimize(model, loader, request=past[:1], max_error=0.02, minutes=args.minutes)
    print(result)
    leanlstm.save(leanlstm.Model(result, past[:1]), args.out)

    forecaster = leanlstm.load(args.out)  # from here on, only NumPy is needed
    errors = forecaster(past[1700:].numpy()) - future[1700:].numpy()
    print(f"mean squared error: {(errors**2).mean():.4f}")


if __name__ == "__main__":
    main()
