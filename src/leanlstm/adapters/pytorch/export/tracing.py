"""A PyTorch model as standard ONNX, or as a graph. This module imports onnx, so the package does not import it."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, tee
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.adapters.onnx import operator_export
from leanlstm.adapters.onnx.agreement import skips_work, unrounded
from leanlstm.adapters.onnx.builder import OPSET
from leanlstm.adapters.onnx.export import Trial, check_file, write_checked
from leanlstm.adapters.onnx.standard import graph_of_trace, without_sample_sizes
from leanlstm.adapters.onnx.whole import graph_of_placeholders
from leanlstm.adapters.outputs import first_non_finite, non_finite_error
from leanlstm.adapters.pytorch import compat
from leanlstm.adapters.pytorch.copying import CPU, copy_model
from leanlstm.adapters.pytorch.export.open_axes import enlarged_sample, resized_samples
from leanlstm.adapters.pytorch.export.open_values import varied_samples
from leanlstm.adapters.pytorch.export.padding import ExplicitPadding
from leanlstm.adapters.pytorch.export.placeholders import TRACED
from leanlstm.adapters.pytorch.obstacles import tensor_obstacle
from leanlstm.adapters.pytorch.patching.accelerator import Accelerator, Conversion
from leanlstm.adapters.pytorch.patching.classes import slip_in
from leanlstm.adapters.pytorch.patching.convert import current_part
from leanlstm.adapters.pytorch.patching.fast_modules import accelerator_of, stock_class
from leanlstm.adapters.pytorch.samples import arguments_of, arrays_in, leaves, moved, parameters_of
from leanlstm.adapters.pytorch.stock import CELLS, RECURRENT, kind_of
from leanlstm.adapters.pytorch.survey import survey
from leanlstm.adapters.pytorch.weights import effective_weights, label
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.core.graph import Graph
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel
from leanlstm.runtime.onnx_slot import DOMAIN

pytree = compat.pytree()

MOST_SHOWN = 8  # values of an input in a message
FROZEN_VALUES = (
    ". A trace keeps what Python read from the sample through int(...), .item(), .tolist(), NumPy or an if; "
    "use tensor operations such as torch.where, or pass a plain Python value, which becomes a constant"
)


class Flattened(nn.Module):
    """Calls a model with the tensors of a sample, in order, and gives those of its output. All else is constant.

    Attributes:
        tensors, input_names: the sample's.
        output_names: of the latest call.
    """

    def __init__(self, model: Any, modules: Iterable[nn.Module], sample: Any) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)  # the tracer must know the parameters of a holder that is no module
        self._model = lambda *positional, **named: model(*positional, **named)
        arguments = arguments_of(model, sample)
        found, self._layout = pytree.tree_flatten_with_path(arguments, _is_packed)
        self._leaves = [leaf for _, leaf in found]
        if any(map(_is_packed, self._leaves)):
            raise ValueError("ONNX has no packed sequences; take padded inputs and lengths, and pack them in forward")
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        if not self.tensors:
            raise ValueError("the sample holds no tensor; give a tensor, a tuple (positional) or a dict (keywords)")
        paths = [path for path, leaf in found if isinstance(leaf, Tensor)]
        self.input_names = _distinct(_input_name(model, path) for path in paths)
        self.output_names: list[str] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        positional, named = pytree.tree_unflatten(filled, self._layout)
        with ExplicitPadding() if compat.is_tracing() else nullcontext():
            output = self._model(*positional, **named)
        if any(map(_is_packed, pytree.tree_leaves(output, _is_packed))):
            raise ValueError("ONNX has no packed sequences; pad the one that the model returns")
        found = [(path, leaf) for path, leaf in leaves(output) if isinstance(leaf, Tensor)]
        if not found:
            raise ValueError("the model returns no tensor")
        self.output_names = _distinct([*self.input_names, *(f"output{path}" for path, _ in found)])[len(tensors) :]
        return tuple(leaf for _, leaf in found)

    def arrays(self, tensors: Sequence[Tensor]) -> list[Array]:
        with torch.no_grad():
            return [each.detach().numpy().copy() for each in self(*(each.detach().clone() for each in tensors))]

    def feeds(self, tensors: Sequence[Tensor]) -> dict[str, Array]:
        return {name: each.detach().clone().numpy() for name, each in zip(self.input_names, tensors, strict=True)}


class Trace(NamedTuple):
    """An ONNX graph with a placeholder for each of the `parts`, and the `trials` that it must pass."""

    content: bytes
    parts: dict[str, Part]
    trials: Iterable[Trial]
    feeds: dict[str, Array]


def export_onnx(model: Any, path: PathLike, sample: Any) -> None:
    if sample is None:
        raise ValueError("a PyTorch model is traced, which takes a sample: export_onnx(model, path, sample)")
    content, parts, trials, _ = traced(model, sample, "nothing was written")
    write_checked(graph_of_trace(content, parts), path, trials)


def export_with_operator(model: Any, path: PathLike, sample: Any) -> None:
    """One node if the whole model runs in the engine, and otherwise one for each call of a layer that does."""
    if sample is None:
        raise ValueError("a PyTorch model is traced, which takes a sample: export_onnx(model, path, sample)")
    trace = traced(model, sample, "nothing was written")
    trials, repeated = tee(trace.trials)
    try:
        graph = graph_of_placeholders(*trace._replace(trials=trials))
    except ValueError:
        exact = {name: unrounded(part) for name, part in trace.parts.items()}
        check_file(_with_operator(trace.content, exact), (each._replace(rounded=None) for each in repeated))
        write_atomically(path, check_file(_with_operator(trace.content, trace.parts), ()))
    else:
        operator_export.export_with_operator(PackedModel(PackedGraph.of(graph)), path, trace.feeds)


def _with_operator(content: bytes, parts: Mapping[str, Part]) -> ModelProto:
    return operator_export.with_weights_inside(without_sample_sizes(ModelProto.FromString(content)), parts)


def checked_graph(model: Any, sample: Any) -> Graph:
    """The whole model for the engine. Its maps keep their forms."""
    if sample is None:
        raise ValueError("a PyTorch model is traced, which takes a sample: Model(model, sample)")
    return graph_of_placeholders(*traced(model, sample, "there can be no Model"))


def traced(model: Any, sample: Any, outcome: str) -> Trace:
    """`outcome` begins the message of a failure."""
    copy = copy_model(model, remedy="export the module inside it", device=CPU)
    if not callable(copy):
        raise TypeError(f"this {type(model).__name__} cannot be called; export a module that it holds")
    found = survey(copy)
    for module in found.modules:
        module.training = False
    modules = {name: m for name, m in found.targets.items() if isinstance(m, RECURRENT) or accelerator_of(m)}
    for name, module in modules.items():
        if obstacle := tensor_obstacle(effective_weights(module).values()):
            raise ValueError(f"{label(name)} must be float32 on the CPU to be exported, and it has {obstacle}")
    parts = {name: current_part(module, name) for name, module in modules.items()}
    flat = Flattened(copy, found.modules, moved(sample, CPU))
    outputs = flat.arrays(flat.tensors)
    if (flaw := first_non_finite(arrays_in(sample))) is not None and any(np.isnan(each).any() for each in outputs):
        raise non_finite_error("the sample", flaw)

    calls: Counter[str] = Counter()
    for name, module in modules.items():
        slip_in(module, TRACED[stock_class(module)])
        vars(module)["_leanlstm"] = Accelerator(module, unrounded(parts[name]), name, Conversion(threads=1))
        if isinstance(module, RECURRENT):
            module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
    rounded = None if skips_work(parts.values()) else outputs
    trials = [Trial("the sample", flat.feeds(flat.tensors), flat.arrays(flat.tensors), rounded)]
    advice = _advice([name for name, count in calls.items() if count > 1], modules)
    axes: dict[str, dict[int, str]] = {}
    others = list(resized_samples(flat.arrays, flat.tensors))
    enlarged = enlarged_sample(flat.arrays, flat.tensors, (each.axes for each in others))
    for resized in others + ([enlarged] if enlarged else []):
        feeds = flat.feeds(resized.tensors)
        trials.append(Trial(f"{_shapes(feeds)}, which the model accepts", feeds, resized.outputs, advice=advice))
        for index, axis in resized.axes:
            axes.setdefault(flat.input_names[index], {})[axis] = f"{flat.input_names[index]}_axis_{axis}"
    varied = _varied_trials(flat, enlarged.tensors if enlarged else None)
    return Trace(_trace(flat, axes, outcome), parts, chain(trials, varied), trials[0].feeds)


def _varied_trials(flat: Flattened, enlarged: Sequence[Tensor] | None) -> Iterator[Trial]:
    """One at a time, since outputs may be large. Whole numbers and flags are varied at both sizes."""
    whole = [place for place, each in enumerate(flat.tensors) if not each.is_floating_point()]
    for place, tensors, outputs in chain(
        varied_samples(flat.arrays, flat.tensors, whole if enlarged else ()),
        varied_samples(flat.arrays, enlarged or flat.tensors, range(len(flat.tensors))),
    ):
        feeds, name = flat.feeds(tensors), flat.input_names[place]
        shown = f"{name} = {feeds[name].tolist()}" if feeds[name].size <= MOST_SHOWN else f"other values of {name}"
        yield Trial(f"{shown}, which the model accepts with {_shapes(feeds)}", feeds, outputs, advice=FROZEN_VALUES)


def _shapes(feeds: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} of shape {value.shape}" for name, value in feeds.items())


def _trace(flat: Flattened, axes: Mapping[str, Mapping[int, str]], outcome: str) -> bytes:
    """By the exporter that is built on TorchScript, since the other needs onnxscript."""
    content: Any = io.BytesIO()
    flat.arrays(flat.tensors)  # for the names of the sample's own outputs
    with warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", category=vars(torch.jit)["TracerWarning"], module=r"leanlstm\.")
        try:
            torch.onnx.export(
                flat.eval(),
                tuple(each.detach().clone() for each in flat.tensors),
                content,
                input_names=flat.input_names,
                output_names=flat.output_names,
                dynamic_axes=axes,
                opset_version=OPSET,
                custom_opsets={DOMAIN: 1},
                autograd_inlining=False,
                dynamo=False,
            )
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"{outcome}, as PyTorch cannot export the model: {reason}") from error
    return content.getvalue()


def _advice(looped: list[str], modules: Mapping[str, nn.Module]) -> str:
    if looped:
        family = kind_of(modules[looped[0]]).family
        kind = f"{family}Cell" if isinstance(modules[looped[0]], CELLS) else family
        return (
            f". The {kind} {label(looped[0])} is called in a Python loop, which a trace unrolls to the sample's "
            f"length; export one step with its state, or give the whole sequence to an nn.{family}"
        )
    return (
        ". A trace keeps the sample's value of len(x), int(...) and Python's loops and branches; "
        "use x.shape[...] and tensor operations"
    )


def _is_packed(value: object) -> bool:
    return isinstance(value, PackedSequence)


def _input_name(model: Any, path: Sequence[Any]) -> str:
    """The parameter's name, and then the way into its value."""
    named, (first, *rest) = path[0].idx, path[1:]
    if named:
        return pytree.keystr((first, *rest))
    parameters = parameters_of(model).values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return (names[first.idx] if first.idx < len(names) else "input") + pytree.keystr(tuple(rest))


def _distinct(paths: Iterable[str]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = re.sub(r"\W+", "_", path).strip("_")
        name = name if name.isidentifier() else f"input_{name}"
        while name in names:
            name += "_"
        names.append(name)
    return names
