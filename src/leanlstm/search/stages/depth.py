"""Which networks can do without their last layers, and what then reads the last one that is left."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from leanlstm.compress.narrow import first_layers
from leanlstm.core import Network, Part, qualified
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.stages.tracing import Layer


def trace_depths(host: Host, sample: Any, layers: Mapping[str, Layer]) -> set[str]:
    """Those whose every layer can be narrowed, and whose readers still get values once the last layer is gone.

    A model that reads the state of that layer would be given zeros.
    """
    parts, found = host.parts | host.small_parts, set()
    for name, network in host.parts.items():
        if not isinstance(network, Network) or not network.layers[1:] or name in host.fixed_depth:
            continue
        own = [layers.get(qualified(name, f"l{index}")) for index in range(len(network.layers))]
        if (last := own[-1]) is None or None in own or any(cell.gate is not None for _, cell in network.cells()):
            continue
        host.use(parts | {name: first_layers(network, len(network.layers) - 1)})
        captured = host.capture(sample)
        read = [(captured[part][0].x, at) for key, part in last.readers.items() for at in last.offsets[key]]
        if read and all(np.any(x[..., at : at + network.outputs]) for x, at in read):
            found.add(name)
    return found


def layers_of(parts: Mapping[str, Part], traced: Mapping[str, Layer]) -> dict[str, Layer]:
    """The `traced` layers that `parts` still have. A network's last one has the readers of the original's last."""
    found = {}
    for layer in traced.values():
        network = parts[layer.part]
        assert isinstance(network, Network)
        top = len(network.layers) - 1
        if layer.number < top or layer.number == top + network.spare_layers:
            found[qualified(layer.part, f"l{min(layer.number, top)}")] = layer._replace(number=min(layer.number, top))
    return found
