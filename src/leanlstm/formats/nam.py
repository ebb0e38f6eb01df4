"""Reads an LSTM of Neural Amp Modeler as a graph from a block of mono audio to another."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from leanlstm.core import Cell, LinearMap, Network
from leanlstm.core.format.atomic import PathLike
from leanlstm.core.format.container import FormatError
from leanlstm.graph import Graph, Port, layers
from leanlstm.graph.builder import GraphBuilder

MOST_BYTES = 1 << 26  # a thousand times those that are in use


def import_graph(path: PathLike) -> tuple[Graph, dict[str, str]]:
    """With its state."""
    try:
        if os.path.getsize(path) > MOST_BYTES:
            raise ValueError("it is larger than the limit of 64 MiB")
        return _graph(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"cannot read {os.fsdecode(path)} as a Neural Amp Modeler (NAM) model: {cause}") from None


def _graph(file: dict[str, Any]) -> tuple[Graph, dict[str, str]]:
    if file["architecture"] != "LSTM":
        raise ValueError(f"its architecture is {file['architecture']!r:.40}, and leanlstm reads only 'LSTM'")
    config, weights = file["config"], np.array(file["weights"], np.float32)
    hidden, depth = config["hidden_size"], config["num_layers"]
    if any(config.get(key, 1) != 1 for key in ("input_size", "in_channels", "out_channels")):
        raise ValueError("it has more than one channel, or takes parameters beside the audio")
    if not all(type(each) is int and 0 < each <= weights.size for each in (hidden, depth)):
        raise ValueError("its hidden_size and num_layers must be whole numbers that fit its weights")
    # Each layer has one matrix for its input and its state, a bias, and the h and the c that it starts from.
    sizes = [size * hidden for at in range(depth) for size in (4 * (hidden + (hidden if at else 1)), 4, 1, 1)]
    if weights.shape != (wanted := sum(sizes) + hidden + 1,) or not np.isfinite(weights).all():
        raise ValueError(f"its config needs {wanted} finite weights, and it has {np.isfinite(weights).sum()}")
    *own, head, offset = np.split(weights, np.cumsum([*sizes, hidden]))
    matrices = [np.split(each.reshape(4 * hidden, -1), [-hidden], 1) for each in own[::4]]
    cells = [(Cell(LinearMap.of(a), LinearMap.of(b), bias),) for (a, b), bias in zip(matrices, own[1::4], strict=True)]

    g = GraphBuilder([Port("input", "float32", (None,))])
    g.parts["lstm"] = Network(tuple(cells))
    # A stream starts from zeros, so it carries the difference from the file's first state.
    firsts = [np.stack(own[at::4])[:, None] for at in (2, 3)]
    ports = [g.add_state(name, (depth, 1, hidden)) for name in ("h", "c")]
    state = [g("add", port, first) for port, first in zip(ports, firsts, strict=True)]
    y, *lasts = g.add_layer("recurrent", "lstm", [g("unsqueeze", 0, [1, 2]), None, *state, None], 3)
    output = g("squeeze", layers.linear(g, "head", y, head[None], offset), [1, 2])
    g.next_state |= {port: g("subtract", last, first) for port, last, first in zip(ports, lasts, firsts, strict=True)}
    return g.finish([Port("output", "float32", (None,))], [output]), g.state
