"""Reads a whole Sequential or functional model as a graph, by following its calls as Keras does."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from leanlstm.core.format.atomic import PathLike
from leanlstm.formats.keras import arguments, models
from leanlstm.formats.keras.assumptions import Assumptions
from leanlstm.formats.keras.attention import ATTENTION
from leanlstm.formats.keras.calls import Call, History, decoded, in_order, leaves, mapped
from leanlstm.formats.keras.config import Entry
from leanlstm.formats.keras.convolutions import CONVOLUTIONS
from leanlstm.formats.keras.flows import Builder, Flow, Translator, Use
from leanlstm.formats.keras.merging import MERGES
from leanlstm.formats.keras.operators import OPERATORS
from leanlstm.formats.keras.reader import DAMAGE, convert, reading
from leanlstm.formats.keras.settings import FLOATS, UnsupportedError, compute_type, objections
from leanlstm.formats.keras.source import Source
from leanlstm.formats.keras.translations import BY_STEP, TRANSLATIONS, past_steps, recurrent, time_distributed
from leanlstm.formats.keras.weights import Weights
from leanlstm.graph import Graph, Port

MODEL_OPTIONS = ("layers", "input_layers", "output_layers", "build_input_shape")
INPUT_OPTIONS = ("batch_shape", "sparse", "ragged", "optional")
MOST_CALLS = 10_000  # of layers; nested models that are called twice can multiply them
MISNUMBERED = "it is called several times, and Keras before 3.3 does not save which call goes where"
Names = tuple[str, ...]


def import_graph(path: PathLike) -> tuple[Graph, dict[str, str]]:
    """With the state of its stateful layers.

    Raises FormatError for a damaged file, and ValueError, with every reason, for a model that it cannot give.
    """
    try:
        with reading(path) as source:
            return Importer(source).graph()
    except UnsupportedError as reason:
        remedy = "leanlstm.read_keras reads the recurrent layers alone"
        raise ValueError(f"{path} cannot run wholly in the engine, as {reason}; {remedy}") from None


class Importer:
    """A call that is refused gives no outputs. Those after it get a stand-in, and are still checked."""

    def __init__(self, source: Source) -> None:
        if source.config is None:
            raise UnsupportedError("it holds only weights, and model.save would write the layers too")
        self._model, self._calls = Entry.of(source.config), 0
        if not models.is_model(self._model):
            raise UnsupportedError(f"the code of {self._model.title} is not in the file")
        self._networks, _ = convert(source, Assumptions({}), ())
        assert source.version is not None
        self._version, self._weights = source.version, Weights(source)
        self._obstacles: dict[Names, dict[str, None]] = defaultdict(dict)
        self._readers: dict[int, list[Names]] = defaultdict(list)
        self._remasked: list[tuple[Names, int]] = []
        self._inputs = [self._port(each) for each in models.inputs_of(self._model)]
        self._g = Builder(self._inputs)
        self._stand_in = Flow(self._g.unknown(real=True), 3)

    def graph(self) -> tuple[Graph, dict[str, str]]:
        given = [Flow(value, len(port.shape or ()), None, port.dtype) for value, port in enumerate(self._inputs)]
        given = [self._stand_in] * len(given) if self._obstacles else given
        flows = self._run(self._model, (), given)
        if self._model.kind == "Sequential":
            names = [models.name_of(each) for each in models.children_of(self._model)[-1:]] * len(flows)
        else:
            names = [each.layer for each in models.ends_of(self._model, "output_layers")]
        for name, flow in zip(names, flows, strict=False):
            if not flow.is_real:
                self._refuse((name,), f"it gives the model an output of the type {flow.dtype}")
        for model, value in self._remasked:
            if others := [each[-1] for each in self._readers[value] if each[: len(model)] != model]:
                self._refuse(model, f"Keras leaves the mask that it is given on its input, which {others[0]!r} reads")
        if self._obstacles:
            subjects = {names: f"the layer {'/'.join(names)!r}" if names else "the model" for names in self._obstacles}
            listed = (f"{subjects[at]} is not supported: {', and '.join(why)}" for at, why in self._obstacles.items())
            raise UnsupportedError("; ".join(listed))
        # A layer may give several outputs.
        names = [f"{name}_{names[:at].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]
        ports = [Port(name, "float32", (None,) * flow.rank) for name, flow in zip(names, flows, strict=True)]
        return self._g.finish(ports, [flow.value for flow in flows]), self._g.state

    def _refuse(self, names: Names, *reasons: str) -> None:
        for reason in reasons:
            self._obstacles[names][reason] = None

    def _port(self, entry: Entry) -> Port:
        shape, dtype = models.declared(entry)
        name = entry.options["name"]
        if shape is None or entry.options.get("sparse") or entry.options.get("ragged"):
            self._refuse((name,), "its input is not a dense tensor of a known rank")
        if dtype not in ("float32", "int32", "int64", "bool"):
            self._refuse((name,), f"its input has the type {dtype}")
        return Port(name, "float32", ()) if (name,) in self._obstacles else Port(name, dtype, tuple(shape or ()))

    def _run(self, model: Entry, names: Names, inputs: list[Flow]) -> list[Flow]:
        if not isinstance(model.options, list):
            self._refuse(names, *objections(model, MODEL_OPTIONS))
        for child in models.children_of(model):
            if (entry := Entry.of(child)).kind == "InputLayer":
                own = [f"the code of {entry.title} is not in the file"] * entry.is_custom
                self._refuse((*names, models.name_of(child)), *(own or objections(entry, INPUT_OPTIONS)))
        if model.kind != "Sequential":
            return self._functional(model, names, inputs)
        for child in models.children_of(model):
            if (entry := Entry.of(child)).kind != "InputLayer":
                inputs = self._call(entry, (*names, models.name_of(child)), Call([inputs], {})) or [self._stand_in]
        return inputs

    def _functional(self, model: Entry, names: Names, inputs: list[Flow]) -> list[Flow]:
        children = {child["name"]: child for child in models.children_of(model)}
        calls = {name: [Call.of(node) for node in child["inbound_nodes"]] for name, child in children.items()}
        given = dict(zip((each.layer for each in models.ends_of(model, "input_layers")), inputs, strict=True))
        results = {(name, 0): [flow] for name, flow in given.items()}

        def source(tensor: History, *, is_output: bool = False) -> tuple[str, int]:
            # The call that defined a nested model is not in the file. Keras 3 counts it only among the outputs.
            major, count = self._version.major, len(calls[tensor.layer])
            if not is_output and (3, 0) <= self._version.release < (3, 3) and count:
                if count > 1 and (tensor.call >= count or self._version.minor == 2):
                    self._refuse((*names, tensor.layer), MISNUMBERED)
                return tensor.layer, tensor.call if tensor.call < count else 0
            skipped = (is_output or major == 2) and models.counts_own_call(Entry.of(children[tensor.layer]), major)
            return tensor.layer, 0 if tensor.layer in given else max(tensor.call - skipped, 0)

        def flow(leaf: Any, *, is_output: bool = False) -> Any:
            if not isinstance(leaf, History):
                return leaf
            outputs = results[source(leaf, is_output=is_output)]
            return outputs[leaf.output] if outputs else self._stand_in

        def needs(call: tuple[str, int]) -> list[tuple[str, int]]:
            return [] if call[0] in given else [source(each) for each in calls[call[0]][call[1]].tensors()]

        last = models.ends_of(model, "output_layers")
        for name, index in in_order([source(each, is_output=True) for each in last], needs):
            if name not in given:
                call = Call(*(mapped(flow, each) for each in calls[name][index]))
                results[name, index] = self._call(Entry.of(children[name]), (*names, name), call)
        for name in calls if (3, 0) <= self._version.release < (3, 3) else ():
            if any((name, index) not in results for index in range(len(calls[name]))):
                self._refuse((*names, name), MISNUMBERED)
        return [flow(each, is_output=True) for each in last]

    def _call(self, entry: Entry, names: Names, call: Call) -> list[Flow]:
        self._calls += 1
        if self._calls > MOST_CALLS:
            raise ValueError(f"it is too large: it calls layers more than {MOST_CALLS:,} times")
        use, outputs = Use(self._g, "/".join(names), self._version), []
        self._g.label, is_blind = use.name, self._stand_in in leaves(list(call))
        if models.is_model(entry):
            with _noting(use, is_blind):
                remasked = arguments.bind_model(use, entry, arguments.named(use, entry, call))
                self._remasked += [] if is_blind else [(names, value) for value in remasked]
            self._refuse(names, *use.obstacles)
            stand_ins = [self._stand_in] * len(models.inputs_of(entry))
            outputs = self._run(entry, names, stand_ins if is_blind or use.obstacles else use.inputs)
        else:
            is_operator = self._is_operator(entry)
            with _noting(use, is_blind):
                outputs = self._operator(use, entry, call) if is_operator else self._layer(use, entry, names, call)
            self._refuse(names, *use.obstacles)
        return [] if is_blind or use.obstacles or self._stand_in in outputs else outputs

    def _is_operator(self, entry: Entry) -> bool:
        """An .h5 file does not say, and `x + y` is an Add as the layer is. But only a layer can be trained."""
        is_layer = entry.is_custom or "trainable" in entry.options or entry.kind in BY_STEP
        return self._version.major == 3 and not is_layer

    def _operator(self, use: Use, entry: Entry, call: Call) -> list[Flow]:
        options = {key: value for key, value in (entry.options | call.kwargs).items() if key != "name"}
        if entry.kind not in OPERATORS:
            use.obstacles.append(f"it is the operator {entry.kind}")
            return []
        if entry.kind == "GetItem" and call.args[1:]:
            options["key"], call = call.args[1], Call(call.args[:1], {})
        known = _options_of(OPERATORS[entry.kind])
        use.obstacles += [f"it has the option {key!r}" for key in options.keys() - known if options[key] is not None]
        if entry.kind != "Concatenate" and any(isinstance(each, list | dict) for each in call.args):
            raise UnsupportedError("it is given a list in place of a tensor")
        use.inputs = [replace(self._g.flow(each), mask=None) for each in leaves(call.args)]
        return [_translated(OPERATORS[entry.kind], use, options)]

    def _layer(self, use: Use, entry: Entry, names: Names, call: Call) -> list[Flow]:
        inner, known = entry, {**TRANSLATIONS, **CONVOLUTIONS, **ATTENTION, **MERGES}
        if entry.kind == "TimeDistributed" and not entry.is_custom:
            use.obstacles += objections(entry, ["layer"])
            inner, known = Entry.of(entry.options["layer"]), TRANSLATIONS | CONVOLUTIONS
        if entry.is_recurrent and not entry.is_custom:
            both = entry.kind == "Bidirectional"
            options = Entry.of(entry.options["layer"]).options if both else entry.options
            if use.name not in self._networks:
                use.obstacles.append(self._networks.skipped[use.name])
            if options.get("time_major"):
                use.obstacles.append("it is time-major")
        elif inner.is_custom or inner.kind not in known:
            within = " within a TimeDistributed" * (inner is not entry)
            use.obstacles.append(f"it is a {inner.title}{within}{', whose code is not in the file' * inner.is_custom}")
            return []
        else:
            use.obstacles += objections(inner, _options_of(known[inner.kind]))
        arguments.bind(use, entry, arguments.named(use, entry, call))
        if entry.is_recurrent:
            outputs = recurrent(use, self._networks[use.name], options)
        else:
            use.weights = self._weights.of(names)
            layer = partial(_translated, known[inner.kind], use, inner.options)
            if inner is not entry and use.mask is not None and inner.kind in ("Softmax", "GlobalAveragePooling1D"):
                raise UnsupportedError(f"it hands a mask to its {inner.kind}")
            outputs = [layer() if inner is entry or inner.kind in BY_STEP else time_distributed(use, layer)]
            if use.weights:
                raise UnsupportedError(f"it has more weights than a {inner.kind}")
        if inner is not entry:
            outputs = [replace(outputs[0], mask=past_steps(use))]
        if (dtype := compute_type(inner)) not in FLOATS and self._version.major == 3:
            use.obstacles.append(f"it computes in {dtype}")
        for each in use.inputs:
            self._readers[each.value] += [names] * (each.value != outputs[0].value)
        return [replace(each, dtype=dtype) if each.is_real and dtype in FLOATS else each for each in outputs]


@contextmanager
def _noting(use: Use, is_blind: bool) -> Iterator[None]:
    """What goes wrong with a stand-in, or in a call that is refused already, says nothing about the file."""
    try:
        yield
    except UnsupportedError as reason:
        use.obstacles += [] if is_blind or use.obstacles else [str(reason)]
    except (ValueError, *DAMAGE):
        if not is_blind and not use.obstacles:
            raise


def _options_of(translator: Translator) -> list[str]:
    return [key for key, each in inspect.signature(translator).parameters.items() if each.kind is each.KEYWORD_ONLY]


def _translated(translator: Translator, use: Use, options: Mapping[str, Any]) -> Flow:
    return translator(use, **{key: decoded(options[key]) for key in _options_of(translator) if key in options})
