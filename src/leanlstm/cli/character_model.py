"""The demo's model: an ordinary PyTorch module that predicts the next character of Shakespeare."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

DATA = Path(__file__).with_name("demo_data")
WEIGHTS, HELD_OUT = "model.safetensors", "held_out.txt"
ALPHABET = "\n !$&',-.3:;?ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


class CharacterModel(nn.Module):
    """Character ids (batch, steps) to logits (batch, steps, characters) and the state."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), 48)
        self.lstm = nn.LSTM(48, 160, num_layers=2, batch_first=True)
        self.head = nn.Linear(160, len(ALPHABET))

    def forward(self, ids: Tensor, state: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, final = self.lstm(self.embedding(ids), state)
        return self.head(y), final


def trained_model() -> CharacterModel:
    """The model that ships with the package. Its weights are stored in float16 and computed with in float32."""
    model = CharacterModel()
    model.load_state_dict(safetensors.torch.load_file(DATA / WEIGHTS))
    return model.eval()


def held_out_text() -> str:
    return (DATA / HELD_OUT).read_text(encoding="utf-8")


def encode(text: str) -> Tensor:
    if unknown := set(text) - set(ALPHABET):
        raise ValueError(f"the model's alphabet lacks the characters {''.join(sorted(unknown))!r}")
    return torch.tensor([ALPHABET.index(character) for character in text])


def windows(ids: Tensor, steps: int) -> Tensor:
    """Cuts (characters,) into (windows, steps), and drops what is left over."""
    return ids[: len(ids) // steps * steps].view(-1, steps)


def next_character_loss(model: nn.Module, batch: Tensor) -> Tensor:
    """Mean cross-entropy, in nats per character, over (windows, steps)."""
    logits, _ = model(batch[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def generate(model: nn.Module, prompt: str, length: int, *, temperature: float = 0.6, seed: int = 0) -> str:
    """Continues `prompt`. With one seed, two models write the same until their predictions part."""
    generator = torch.Generator().manual_seed(seed)
    ids, state, text = encode(prompt)[None], None, prompt
    for _ in range(length):
        logits, state = model(ids, state)
        ids = torch.multinomial(torch.softmax(logits[:, -1] / temperature, dim=-1), 1, generator=generator)
        text += ALPHABET[int(ids)]
    return text
