"""The demo's model, which predicts the next character of Shakespeare. It needs no framework."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from leanlstm.api import Model
from leanlstm.core import Affine, Cell, LinearMap, Network
from leanlstm.core.arrays import Array
from leanlstm.graph import Port
from leanlstm.graph.builder import GraphBuilder
from leanlstm.runtime import PackedGraph

DATA = Path(__file__).with_name("demo_data")
WEIGHTS, HELD_OUT = "model.safetensors", "held_out.txt"
ALPHABET = "\n !$&',-.3:;?ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
FEATURES, UNITS, LAYERS = 48, 160, 2


def trained_model() -> Model:
    """Character ids (batch, steps) to logits (batch, steps, characters)."""
    weights = {name: each.astype(np.float32) for name, each in safetensors.numpy.load_file(DATA / WEIGHTS).items()}

    def cell(layer: int) -> Cell:
        maps = [LinearMap.of(weights[f"lstm.weight_{role}_l{layer}"]) for role in ("ih", "hh")]
        return Cell(maps[0], maps[1], weights[f"lstm.bias_ih_l{layer}"] + weights[f"lstm.bias_hh_l{layer}"])

    g = GraphBuilder([Port("ids", "int64", (None, None))])
    g.parts["lstm"] = Network(tuple((cell(layer),) for layer in range(LAYERS)))
    g.parts["head"] = Affine(LinearMap.of(weights["head.weight"]), weights["head.bias"])
    x = g("transpose", g("gather", weights["embedding.weight"], 0, g.constant(0)), [1, 0, 2])
    y, _, _ = g.add_layer("recurrent", "lstm", [x, None, None, None, None], 3)
    logits = g.add_layer("linear", "head", [g("transpose", y, [1, 0, 2])], 1)
    graph = g.finish([Port("logits", "float32", (None, None, len(ALPHABET)))], logits)
    return Model._from_engine(PackedGraph.of(graph), None, 1)


def held_out_text() -> str:
    return (DATA / HELD_OUT).read_text(encoding="utf-8")


def encode(text: str) -> Array:
    if unknown := set(text) - set(ALPHABET):
        raise ValueError(f"the model's alphabet lacks the characters {''.join(sorted(unknown))!r}")
    return np.array([ALPHABET.index(character) for character in text], np.int64)


def windows(ids: Array, steps: int) -> Array:
    """Cuts (characters,) into (windows, steps), and drops what is left over."""
    return ids[: len(ids) // steps * steps].reshape(-1, steps)


def next_character_loss(model: Any, batch: Array) -> float:
    """Mean cross-entropy, in nats per character, over (windows, steps)."""
    logits = model(batch[:, :-1])
    return float(
        np.mean(np.logaddexp.reduce(logits, axis=-1) - np.take_along_axis(logits, batch[:, 1:, None], -1)[..., 0])
    )


def generate(model: Any, prompt: str, length: int, *, temperature: float = 0.6, seed: int = 0) -> str:
    """Continues `prompt`. With one seed, two models write the same until their predictions part."""
    text = prompt
    for noise in np.random.default_rng(seed).gumbel(size=(length, len(ALPHABET))):
        text += ALPHABET[np.argmax(model(encode(text)[None])[0, -1] / temperature + noise)]
    return text
