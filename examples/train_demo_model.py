"""Trains the model that `leanlstm demo` ships, in about three minutes on one core.

    python examples/train_demo_model.py input.txt src/leanlstm/cli/demo_data

`input.txt` is Andrej Karpathy's Tiny Shakespeare. Its end is never trained on, and ships as the demo's held-out text.
"""

import argparse
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from leanlstm.cli.character_model import ALPHABET, FEATURES, HELD_OUT, LAYERS, UNITS, WEIGHTS, encode, windows

HELD_OUT_CHARACTERS = 40_000
BATCH, STEPS = 32, 64


class CharacterModel(nn.Module):
    """Character ids (batch, steps) to logits (batch, steps, characters) and the state."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), FEATURES)
        self.lstm = nn.LSTM(FEATURES, UNITS, LAYERS, batch_first=True)
        self.head = nn.Linear(UNITS, len(ALPHABET))

    def forward(self, ids: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, final = self.lstm(self.embedding(ids), state)
        return self.head(y), final


def next_character_loss(model: nn.Module, batch: Tensor) -> Tensor:
    logits, _ = model(batch[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def train(ids: torch.Tensor, updates: int) -> CharacterModel:
    model = CharacterModel()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 8e-3, total_steps=updates, pct_start=0.1)
    for update in range(1, updates + 1):
        starts = torch.randint(len(ids) - STEPS, (BATCH, 1))
        loss = next_character_loss(model, ids[starts + torch.arange(STEPS + 1)])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if update % 100 == 0:
            print(f"update {update} of {updates}: loss {loss.item():.3f}", flush=True)
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the text to learn")
    parser.add_argument("folder", type=Path, help="where the weights and the held-out text go")
    parser.add_argument("--updates", type=int, default=1800)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8")
    cut = text.find("\n\n", max(len(text) - HELD_OUT_CHARACTERS, 0)) + 2  # between two speeches
    if cut < HELD_OUT_CHARACTERS:
        parser.error(f"{args.text} needs at least {2 * HELD_OUT_CHARACTERS} characters, in paragraphs")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # gradients that fade through time would slow training down
    model = train(torch.from_numpy(encode(text[:cut])), args.updates)

    args.folder.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.half() for name, tensor in model.state_dict().items()}  # halves the package's size
    (args.folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))
    (args.folder / HELD_OUT).write_text(text[cut:], encoding="utf-8")
    with torch.no_grad():
        loss = next_character_loss(model, torch.from_numpy(windows(encode(text[cut:]), 256)))
    print(f"held-out loss {loss:.3f} nats per character")


if __name__ == "__main__":
    main()
