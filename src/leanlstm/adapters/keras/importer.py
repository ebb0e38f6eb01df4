"""Reads a whole Sequential or functional model as a graph."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from leanlstm.adapters.keras.assumptions import Assumptions
from leanlstm.adapters.keras.config import Entry, first_uses, layers_of
from leanlstm.adapters.keras.hdf5 import place_of
from leanlstm.adapters.keras.reader import convert, reading
from leanlstm.adapters.keras.settings import FOR_TRAINING, WITHOUT_EFFECT, UnsupportedError
from leanlstm.adapters.keras.source import Source
from leanlstm.adapters.keras.translations import BY_STEP, TRANSLATIONS, Flow, Use, recurrent
from leanlstm.core.arrays import Array
from leanlstm.core.format.atomic import PathLike
from leanlstm.core.graph import Graph, Port, layers
from leanlstm.core.graph.builder import GraphBuilder

MODELS = ("Sequential", "Functional", "Model")
MOST_CALLS = 10_000  # of layers; nested models that are called twice can multiply them
History = tuple[str, int, int]
"""A layer, which of its calls, and which of that call's outputs."""


class RefusalError(UnsupportedError):
    """It names its layer already."""


def import_graph(path: PathLike) -> Graph:
    """Raises FormatError for a damaged file, and ValueError, with the reason, for a model that it cannot give."""
    try:
        with reading(path) as source:
            return Importer(source).graph()
    except UnsupportedError as reason:
        remedy = "leanlstm.read_keras reads the recurrent layers alone"
        raise ValueError(f"{path} cannot run wholly in the engine, as {reason}; {remedy}") from None


class Importer:
    def __init__(self, source: Source) -> None:
        if source.config is None:
            raise UnsupportedError("it holds only weights, and model.save would write the layers too")
        self._source, self._model, self._calls = source, Entry.of(source.config), 0
        if self._model.kind not in MODELS or self._model.is_custom:
            raise UnsupportedError(f"the code of {self._model.kind} is not in the file")
        self._networks, _ = convert(source, Assumptions({}), ())
        described = layers_of(source.config)
        shared = first_uses(described)
        self._places = {each.names: shared.get(each.names, each).place for each in described}
        self._inputs = list(_ports(self._model))
        self._g = GraphBuilder(self._inputs)

    def graph(self) -> Graph:
        given = [Flow(value, len(port.shape or ())) for value, port in enumerate(self._inputs)]
        flows = self._run(self._model, (), given)
        if self._model.kind == "Sequential":
            names = [_children(self._model)[-1]["config"]["name"]] * len(flows)
        else:
            names = [name for name, _, _ in _histories(self._model.options["output_layers"])]
        # A layer may give several outputs.
        names = [f"{name}_{names[:at].count(name)}" if name in names[:at] else name for at, name in enumerate(names)]
        if not all(self._g.is_real(flow.value) for flow in flows):
            raise UnsupportedError("one of its outputs is not of floating-point numbers")
        ports = [Port(name, "float32", (None,) * flow.rank) for name, flow in zip(names, flows, strict=True)]
        return self._g.finish(ports, [flow.value for flow in flows])

    def _run(self, model: Entry, names: tuple[str, ...], inputs: list[Flow]) -> list[Flow]:
        children = _children(model)
        if model.kind == "Sequential":
            for child in children:
                if child["class_name"] != "InputLayer":
                    inputs = self._call(Entry.of(child), (*names, child["config"]["name"]), inputs)
            return inputs
        by_name = {child["name"]: child for child in children}
        given = dict(zip((name for name, _, _ in _histories(model.options["input_layers"])), inputs, strict=True))

        @cache
        def outputs(name: str, call: int) -> list[Flow]:
            if name in given:
                return [given[name]]
            entry = Entry.of(child := by_name[name])
            arguments, keywords = _arguments(child["inbound_nodes"][call])
            if keywords.pop("training", None):
                raise RefusalError(f"the layer {name!r} is called with training=True")
            flows = [flow(each) for each in _histories([arguments, keywords.pop("initial_state", None)])]
            # Keras 3 also writes out the masks that flow by themselves, in operators of its own.
            for mask in _histories(keywords.pop("mask", None)) if entry.kind not in ("Concatenate", "Dot") else ():
                if flows[0].mask is None or not is_inferred(mask):
                    flows[0] = flows[0]._replace(mask=flow(mask).value)
            if unknown := [key for key, value in keywords.items() if value is not None]:
                raise RefusalError(f"the layer {name!r} is called with {unknown[0]!r}, which is not supported")
            if _is_operator(child):
                return [self._operator(entry.kind, name, flows, arguments)]
            return self._call(entry, (*names, name), flows)

        def is_inferred(mask: History) -> bool:
            """Whether it is worked out by operators from nothing but what masking layers read and masks."""
            child = by_name[mask[0]]
            if not _is_operator(child):
                return False
            arguments, _ = _arguments(child["inbound_nodes"][0])
            if child["class_name"] == "NotEqual":
                return (next(_histories(arguments)), arguments[1]) in masked
            return all(map(is_inferred, _histories(arguments)))

        def flow(history: History, *, is_output: bool = False) -> Flow:
            name, call, index = history
            # The call that defined a nested model is not in the file. Keras 3 counts it only among the outputs.
            if name not in given and (is_output or self._major == 2):
                call = max(call - _counts_own_call(Entry.of(by_name[name]), self._major), 0)
            return outputs(name, call)[index]

        masked = [
            (history, child["config"].get("mask_value", 0))
            for child in children
            if child["class_name"] == "Masking" or (child["class_name"] == "Embedding" and child["config"]["mask_zero"])
            for node in child["inbound_nodes"]
            for history in _histories(_arguments(node)[0])
        ]
        return [flow(each, is_output=True) for each in _histories(model.options["output_layers"])]

    def _operator(self, kind: str, name: str, inputs: list[Flow], arguments: Any) -> Flow:
        if kind != "NotEqual" or len(inputs) != 1 or type(arguments[1]) is not int:
            raise RefusalError(f"the operator {name!r}, a {kind}, is not supported; use a layer in its place")
        (x,) = inputs
        return Flow(layers.is_unequal(self._g, x.value, self._g.like(x.value, arguments[1])), x.rank)

    def _call(self, entry: Entry, names: tuple[str, ...], inputs: list[Flow]) -> list[Flow]:
        self._calls += 1
        if self._calls > MOST_CALLS:
            raise ValueError(f"it is too large: it calls layers more than {MOST_CALLS:,} times")
        if entry.kind in MODELS and not entry.is_custom:
            return self._run(entry, names, inputs)
        self._g.label = name = "/".join(names)
        try:
            return self._layer(entry, names, Use(self._g, name, dict(entry.options), inputs, [], self._major))
        except UnsupportedError as reason:
            raise RefusalError(f"the layer {name!r} is not supported: {reason}") from None

    def _layer(self, entry: Entry, names: tuple[str, ...], use: Use) -> list[Flow]:
        if entry.is_recurrent:
            if use.name not in self._networks:
                raise UnsupportedError(self._networks.skipped[use.name])
            return recurrent(use, self._networks[use.name], both=entry.kind == "Bidirectional")
        known = TRANSLATIONS
        if entry.kind == "TimeDistributed" and not entry.is_custom:
            entry, known = Entry.of(entry.options["layer"]), BY_STEP
            use.options = dict(entry.options)
        if entry.is_custom or entry.kind not in known:
            raise UnsupportedError(f"it is a {entry.kind}{', whose code is not in the file' * entry.is_custom}")
        use.weights = self._weights(names)
        result = known[entry.kind](use)
        # An option that is off or empty changes nothing, and each release of Keras adds some.
        options = [key for key, value in use.options.items() if value and key not in WITHOUT_EFFECT]
        if unknown := [key for key in options if not key.endswith(FOR_TRAINING)]:
            raise UnsupportedError(f"it has the option {unknown[0]!r}")
        if use.weights:
            raise UnsupportedError(f"it has more weights than a {entry.kind}")
        return [result]

    def _weights(self, names: tuple[str, ...]) -> list[Array]:
        file = self._source.weights
        if file.names(("model_weights",), "layer_names") is not None:
            group = ("model_weights", *place_of(names[0]))
            listed = map(place_of, file.names(group, "weight_names") or ())
            return [file.floats((*group, *path)) for path in listed if not names[1:] or names[-1] in path[:-1]]
        own = [place for place in file.datasets if place[:-1] == (*self._places[names], "vars")]
        return [file.floats(place) for place in sorted(own, key=lambda place: int(place[-1]))]

    @property
    def _major(self) -> int:
        assert self._source.version is not None
        return self._source.version.major


def _children(model: Entry) -> list[Any]:
    return model.options if isinstance(model.options, list) else model.options["layers"]


def _is_operator(child: Any) -> bool:
    return str(child.get("module", "")).startswith("keras.src.ops")


def _counts_own_call(entry: Entry, major: int) -> bool:
    if entry.kind != "Sequential":
        return entry.kind in MODELS
    return major == 2 and _children(entry)[0]["class_name"] == "InputLayer"


def _ports(model: Entry) -> Iterator[Port]:
    children = _children(model)
    if model.kind == "Sequential":
        entries = [children[0]["config"]]
    else:
        by_name = {child["name"]: child["config"] for child in children}
        entries = [by_name[name] for name, _, _ in _histories(model.options["input_layers"])]
    for options in entries:
        shape, dtype = options.get("batch_shape") or options.get("batch_input_shape"), options.get("dtype", "float32")
        if not isinstance(shape, list) or options.get("sparse") or options.get("ragged"):
            raise UnsupportedError(f"its input {options['name']!r} is not a dense tensor of a known rank")
        if dtype not in ("float32", "int32", "int64", "bool"):
            raise UnsupportedError(f"its input {options['name']!r} has the type {dtype}")
        yield Port(options["name"], dtype, tuple(shape))


def _arguments(node: Any) -> tuple[Any, dict[str, Any]]:
    """Of a call, as Keras 3 or Keras 2 writes it."""
    if isinstance(node, dict):
        return node["args"], dict(node["kwargs"])
    return node, dict(*node[0][3:])


def _histories(value: Any) -> Iterator[History]:
    """The tensors inside lists, tuples and dicts, in the order in which Keras flattens those."""
    if isinstance(value, list) and len(value) in (3, 4) and [type(each) for each in value[:3]] == [str, int, int]:
        yield value[0], value[1], value[2]
    elif isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        yield from _histories(value["config"]["keras_history"])
    elif isinstance(value, dict | list):
        for inner in [value[key] for key in sorted(value)] if isinstance(value, dict) else value:
            yield from _histories(inner)
