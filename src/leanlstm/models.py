"""The two public classes, which run in the engine without any framework."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from leanlstm import sources
from leanlstm.compress import check_rank, rewrite_part
from leanlstm.compress.graphs import recipe_targets, rewrite_parts
from leanlstm.core import Network, Recipe
from leanlstm.core.provenance import with_state
from leanlstm.core.recipe import check_recipe
from leanlstm.runtime import PackedGraph, PackedNetwork
from leanlstm.runtime.model import PackedModel

if TYPE_CHECKING:
    import torch


class Engine(PackedNetwork):
    """One LSTM, GRU or plain RNN, packed for this CPU and run on NumPy arrays. Threads may share it.

    >>> engine = Engine(lstm, Recipe(precision="int8"))
    >>> y, state = engine.run(x)  # x is (steps, batch, inputs), whatever the module's batch_first

    Args:
        model: a torch.nn.LSTM, GRU or RNN or one of their cells, accelerated or not; a Network; or another Engine.
            Its weights are copied.
        recipe: how to compress its matrices. By default they stay as they are.
        threads: the most threads that one call may use.
    """

    def __init__(
        self,
        model: "Network | Engine | torch.nn.RNNBase | torch.nn.RNNCellBase",
        recipe: Recipe | None = None,
        *,
        threads: int = 1,
    ) -> None:
        check_recipe(recipe)
        if isinstance(model, Network):
            network = model
        elif isinstance(model, PackedNetwork):
            network = model.network
        else:
            network = sources.pytorch(
                model, "a torch.nn.LSTM, GRU or RNN, one of their cells, or a Network"
            ).network_of(model)
        if recipe is not None:
            check_rank([network], recipe)
        super().__init__(network if recipe is None else rewrite_part(network, recipe), threads=threads)


class Model(PackedModel):
    """A whole model that runs in the engine, on NumPy arrays. Once saved, it loads without any framework.

    >>> model = Model(optimize(module, samples), samples[0])
    >>> y = model(x)

    Args:
        source: a PyTorch model; the path of an ONNX, Keras or NAM file or of a saved session; what `accelerate` or
            `optimize` gave; or another Model. Its matrices stay as they are stored.
        sample: the input of one call, on which a PyTorch model is captured. The result is compared with its source on
            that and on other inputs.
        recipe: how to compress the recurrent and the wide linear layers, unchecked. By default they stay as they are.
        state: the input that each state output feeds in the next call of a `stream`. What a PyTorch or Keras model
            keeps between calls is added to it. "auto" adds all that a model of whole sequences needs to stream.
        threads: the most threads that one call may use.
        dynamic_shapes: for a PyTorch model, its open axes, as for torch.export. By default, all that its code allows.

    Raises:
        ValueError: with all that the engine lacks, or that cannot be captured.
    """

    def __init__(
        self,
        source: Any,
        sample: Any = None,
        *,
        recipe: Recipe | None = None,
        state: Mapping[str, str] | Literal["auto"] | None = None,
        threads: int = 1,
        dynamic_shapes: Any = None,
    ) -> None:
        check_recipe(recipe)
        if (search := sys.modules.get("leanlstm.search")) and isinstance(source, search.Result):
            state, dynamic_shapes = source._state if state is None else state, dynamic_shapes or source._dynamic_shapes
            source = source._whole or source.model
            dynamic_shapes = None if isinstance(source, PackedModel) else dynamic_shapes
        sources.check_dynamic_shapes(source, dynamic_shapes)
        graph, state = sources.graph_of(source, sources.kind_of(source), sample, state, dynamic_shapes)
        if recipe is not None:
            graph = graph.with_parts(rewrite_parts(recipe_targets(graph), recipe))
        record = with_state(sources.record_of(source), state) if recipe is None else None
        super().__init__(PackedGraph.of(graph, threads=threads), state, threads, record)
