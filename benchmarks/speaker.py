"""A real model through `optimize`, beside the int8 of PyTorch and of ONNX Runtime.

    python benchmarks/speaker.py FOLDER

The model is Resemble AI's speaker encoder, Resemblyzer. FOLDER holds its state dict as `encoder.safetensors`, and
`mels.npz` with the arrays `calibration` and `test`: (windows, 160, 40) mel spectra of different speakers from
LibriSpeech (Panayotov et al., 2015). Neither is part of this repository.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from peers import peers, race
from report import heading, microseconds, table
from torch import Tensor, nn

import leanlstm
from leanlstm.machine.shapes import SHAPES


class SpeakerEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 256, 3, batch_first=True)
        self.linear = nn.Linear(256, 256)

    def forward(self, mels: Tensor) -> Tensor:
        _, (h, _) = self.lstm(mels)
        return self.embed(h[-1])

    def embed(self, h: Tensor) -> Tensor:
        return nn.functional.normalize(torch.relu(self.linear(h)), dim=1)


def load(folder: Path) -> tuple[SpeakerEncoder, Tensor, Tensor]:
    """The model, and its calibration and test windows."""
    weights, spectra = folder / "encoder.safetensors", folder / "mels.npz"
    for path in (weights, spectra):
        if not path.is_file():
            raise SystemExit(f"{path} is missing")
    model = SpeakerEncoder().eval()
    model.load_state_dict(safetensors.torch.load_file(weights))
    with np.load(spectra) as mels:
        return model, torch.from_numpy(mels["calibration"]), torch.from_numpy(mels["test"])


def peer_encoders(model: SpeakerEncoder) -> dict[str, Callable[[Tensor], Tensor]]:
    """Each peer runs the LSTM, which is all but the whole of the work, and leaves the small head in float32."""
    lstm = nn.LSTM(40, 256, 3).eval()  # the peers take steps first
    lstm.load_state_dict(model.lstm.state_dict())
    x = np.zeros((160, 1, 40), np.float32)  # every peer reads this one array

    def encode(call: Callable[[], np.ndarray], window: Tensor) -> Tensor:
        x[:, 0] = window[0].numpy()
        return model.embed(torch.tensor(call()[-1]))

    calls = peers(lstm, SHAPES["speaker"], x, threads=1)
    return {name: partial(encode, call) for name, call in calls.items() if name != "torch"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=1)
    args = parser.parse_args()

    torch.set_num_threads(1)
    model, *windows = load(args.folder)
    calibration, test = (each.split(1) for each in windows)

    start = time.perf_counter()
    result = leanlstm.optimize(model, calibration, max_error=0.04, minutes=args.minutes)
    print(result, f"optimize took {time.perf_counter() - start:.0f} s", sep="\n\n", end="\n\n")

    encoders = {"torch": model, **peer_encoders(model), "leanlstm": result.model}
    with torch.inference_mode():
        times = race({name: partial(encoder, test[0]) for name, encoder in encoders.items()})
        embeddings = {name: torch.cat([encoder(window) for window in test]) for name, encoder in encoders.items()}
    rows = []
    for name, took in times.items():
        cosines = torch.cosine_similarity(embeddings[name], embeddings["torch"])
        speed = f"{times['torch'] / took:.2f}x"
        rows.append([name, microseconds(took), speed, f"{cosines.mean():.5f}", f"{cosines.min():.5f}"])
    header = ["runtime", "microseconds", "against PyTorch", "mean cosine", "lowest cosine"]
    print(heading(1), f"One window a call; cosines over {len(test)} test windows:", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
