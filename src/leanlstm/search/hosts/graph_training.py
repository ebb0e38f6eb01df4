"""Fine-tuning for the hosts whose candidates run as one graph. Only a search with `train` imports this, and torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanlstm.calls.feeds import Feeder
from leanlstm.core import Part, Plan
from leanlstm.graph import Graph
from leanlstm.graph.passes.stack_layers import stack_layers
from leanlstm.nn.train.batches import EndlessBatches
from leanlstm.nn.train.fine_tuning import Trainer
from leanlstm.nn.train.graph_model import Calling, GraphModel
from leanlstm.nn.train.on_device import usable_device
from leanlstm.pytorch import compat
from leanlstm.pytorch.copying import CPU
from leanlstm.pytorch.graphs.module import GraphModule
from leanlstm.pytorch.samples import moved

pytree = compat.pytree()

HINT = "a batch has the form of a sample, so a size that the graph fixes is the same in both"


class GraphTraining:
    """A host that is given one prepares its graph for training. `plan` is the user's own, if there is one."""

    def __init__(self, device: Any = None, plan: Plan | None = None) -> None:
        self._device = CPU if device is None else usable_device(device)
        self._planned = [] if plan is None else [*plan.maps, *plan.widths]

    def stacked(self, graph: Graph) -> tuple[Graph, list[tuple[str, str]]]:
        """As `stack_layers`. A plan from a search without training names each layer by itself."""
        return stack_layers(graph, [n for n in graph.parts if any(key.startswith(f"{n}.l") for key in self._planned)])

    def trainer(
        self,
        graph: Graph,
        use: Callable[[Mapping[str, Part]], None],
        calling: Calling,
        train: Iterable[Any],
        loss: Callable[[Any, Any], Any] | None,
        seed: int,
        *,
        scored: bool,
    ) -> Trainer:
        here, batches = GraphModel(graph, use, calling), _AsTensors([], train, seed, labelled=loss is not None)
        there = None if self._device == CPU else GraphModel(graph, lambda _: None, calling, self._device)
        return Trainer(here, here.modules, batches, loss, scored, there)

    def feeding(self, feeder: Feeder, session: Callable[[], Any]) -> Calling:
        """For a host whose samples are feeds. `session` gives the one that is in use."""

        @contextmanager
        def calling(sample: Any, module: GraphModule | None) -> Iterator[Any]:
            if isinstance(sample, list) and not feeder.state:  # a DataLoader turns tuples into lists
                sample = tuple(sample)
            try:
                calls = feeder.calls(sample := moved(sample, CPU))
            except ValueError as error:
                raise ValueError(f"a batch does not fit the model: {error}; {HINT}") from None
            results: Any = feeder.run(session() if module is None else SimpleNamespace(call=module), calls)
            outputs = [[torch.as_tensor(each[at]) for each in results] for at in feeder.judged_outputs]
            joined = list(map(_stacked, outputs)) if feeder.is_clip(sample) else [each for (each,) in outputs]
            yield joined[0] if len(joined) == 1 else tuple(joined)

        return calling


class _AsTensors(EndlessBatches):
    def take(self) -> tuple[Any, Any]:
        return pytree.tree_map(_as_tensor, super().take())


def _as_tensor(leaf: Any) -> Any:
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "biuf":
        return leaf
    return torch.from_numpy(np.array(leaf, np.float32 if leaf.dtype.kind == "f" else None, order="C"))


def _stacked(calls: list[Tensor]) -> Tensor | list[Tensor]:
    return torch.stack(calls) if len({each.shape for each in calls}) == 1 else calls
