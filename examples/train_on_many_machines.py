"""Trains a small forecaster, alone or with other workers.

    python train_on_many_machines.py OUT
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 train_on_many_machines.py OUT

If it is killed and started again, it goes on from the checkpoint in the folder OUT.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import leanlstm


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 64, batch_first=True), nn.Linear(64, 8)

    def forward(self, past: Tensor) -> Tensor:
        return self.head(self.lstm(past[..., None])[0][:, -1])


def waves(count: int) -> tuple[Tensor, Tensor]:
    """32 values of each, and the 8 that follow."""
    speed, phase = torch.rand(2, count, 1)
    values = torch.sin((0.2 + 0.4 * speed) * torch.arange(40) + 2 * torch.pi * phase)
    return values[:, :32], values[:, 32:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    torch.manual_seed(0)
    data, (past, future) = TensorDataset(*waves(2048)), waves(256)
    share = DataLoader(data, batch_size=32, sampler=DistributedSampler(data, workers, rank))
    model = leanlstm.nn.fit(
        Forecaster(),
        share,
        mse_loss,
        epochs=8,
        score=lambda model: -mse_loss(model(past), future).item(),
        checkpoint=out / "checkpoint.safetensors",
    )
    if rank == 0:
        leanlstm.save(fast := leanlstm.accelerate(model), out / "forecaster.safetensors")
        print(f"mean squared error: {mse_loss(fast(past), future).item():.4f}")


if __name__ == "__main__":
    main()
