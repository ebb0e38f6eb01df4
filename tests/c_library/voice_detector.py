"""A stand-in for Silero's voice detector, with its inputs and outputs. As a script, it writes the example's files."""

import sys
import wave
from pathlib import Path

import numpy as np

import leanlstm
from leanlstm.core import Affine, LinearMap
from leanlstm.graph import Port
from leanlstm.graph.builder import GraphBuilder
from leanlstm.machine.shapes import Shape
from leanlstm.runtime import PackedGraph

CONTEXT, FRAME, RATE = 64, 512, 16000


def detector(units=12, features=8):
    rng = np.random.default_rng(0)
    state = (2, None, units)
    g = GraphBuilder([Port("input", "float32", (None, None)), Port("state", "float32", state), Port("sr", "int64", ())])
    g.parts["front"] = Affine(LinearMap.of(rng.standard_normal((features, 16), np.float32)))
    g.parts["lstm"] = Shape(features, units, 1, 1, 1).random_network(rng)
    g.parts["head"] = Affine(LinearMap.of(rng.standard_normal((1, units), np.float32)))
    pieces = g("transpose", g("reshape", 0, [0, -1, 16], None), [1, 0, 2])
    (x,) = g.add_layer("linear", "front", [g("multiply", pieces, g("divide", g("to_float", 2), float(RATE)))], 1)
    _, h, c = g.add_layer("recurrent", "lstm", [x, None, *g.add_several("split", [1, g.constant(0), None], 2), None], 3)
    chance = g("sigmoid", *g.add_layer("linear", "head", [g("squeeze", h, [0])], 1))
    outputs = [Port("output", "float32", (None, 1)), Port("stateN", "float32", state)]
    graph = g.finish(outputs, [chance, g("concatenate", g.constant(0), h, c)])
    return leanlstm.Model(
        leanlstm.Model._from_engine(PackedGraph.of(graph), {"stateN": "state"}, 1), recipe=leanlstm.Recipe("int8")
    )


def write_wav(path, samples, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())


def windows(samples):
    padded = np.pad(samples / np.float32(32768), (CONTEXT, -len(samples) % FRAME))
    return [padded[None, first : first + CONTEXT + FRAME] for first in range(0, len(samples), FRAME)]


def chances(model, samples):
    stream = model.stream()
    return np.array([stream(window, np.array(RATE))[0, 0] for window in windows(samples)])


def noise(count=5000):
    return np.random.default_rng(1).integers(-20000, 20000, count, np.int16)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    leanlstm.save(model := detector(), folder / "detector.safetensors")
    write_wav(folder / "noise.wav", noise())
    np.savetxt(folder / "chances.txt", chances(model, noise()))
