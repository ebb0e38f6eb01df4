"""Which embeddings feed one network and nothing else, and so can be trained with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from leanlstm.compress.narrow import reading
from leanlstm.core import Network, Part
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.stages.tracing import UNCHANGED, Layer


def trace_embeddings(
    host: Host, sample: Any, error: Callable[[], float], layers: Mapping[str, Layer]
) -> dict[str, str]:
    """By network, among those whose first layer can be narrowed. As for units, the columns are shuffled to find out."""
    parts, found = host.parts | host.small_parts, dict[str, str]()
    if not host.free_embeddings:
        return found
    unused = {parts[name].inputs for name, calls in host.capture(sample).items() if not calls}
    for name in (layer.part for layer in layers.values() if layer.number == 0):
        network = parts[name]
        assert isinstance(network, Network)
        for embedding, rows in host.free_embeddings.items():
            # A part that the request does not reach may read it too.
            if name not in found and rows.shape[1] == network.inputs and network.inputs not in unused | {1}:
                roll = partial(np.roll, shift=1, axis=1)
                first = tuple(replace(cell, input=reading(cell.input, roll)) for cell in network.layers[0])
                rolled = replace(network, layers=(first, *network.layers[1:]))
                host.use(parts | {name: EmbeddedNetwork.of(rolled, embedding, roll(rows))})
                if error() <= UNCHANGED:
                    found[name] = embedding
    return found


def with_embeddings(host: Host, parts: Mapping[str, Part], embeddings: Mapping[str, str]) -> dict[str, Part]:
    """`parts`, in which each of those networks brings its embedding along."""
    joined = dict(parts)
    for name, embedding in embeddings.items():
        if type(network := parts.get(name)) is Network:
            joined[name] = EmbeddedNetwork.of(network, embedding, host.free_embeddings[embedding])
    return joined
