"""What a layer computes, from its configuration. Whatever would change results and is not supported is refused."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from leanlstm.core import GRU, LSTM, Activation, Kind, Variant
from leanlstm.core.cells import RNN_TANH
from leanlstm.formats.keras.config import Entry
from leanlstm.formats.keras.source import Version

ACTIVATIONS = {name: Activation(name) for name in ("sigmoid", "tanh", "relu", "softsign", "softplus")} | {
    "linear": Activation("affine", 1.0),
    "elu": Activation("elu", 1.0),
    "leaky_relu": Activation("leakyrelu", 0.2),
}
HARD_SIGMOID_SLOPES = {2: 0.2, 3: 1 / 6}

LAYERS = {"LSTM": LSTM, "CuDNNLSTM": LSTM, "GRU": GRU, "CuDNNGRU": GRU, "SimpleRNN": RNN_TANH}
CELLS = {"LSTMCell": LSTM, "GRUCell": GRU, "SimpleRNNCell": RNN_TANH}

READ = {"units", "activation", "recurrent_activation", "use_bias", "go_backwards", "zero_output_for_mask"}
# The caller of an engine chooses these: it passes the state, and gets every step's output, in time-major order.
CHOSEN_BY_CALLER = {"return_sequences", "return_state", "stateful", "time_major"}
WITHOUT_EFFECT = {
    *("name", "trainable", "dtype", "autocast", "dynamic", "seed", "dropout", "recurrent_dropout", "unit_forget_bias"),
    *("unroll", "implementation", "use_cudnn", "enable_caching_device", "batch_input_shape", "batch_size"),
    *("input_shape", "input_dim", "input_length"),
}
DROPOUTS = ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "GaussianNoise", "GaussianDropout", "AlphaDropout")
NOISE = ("rate", "stddev", "noise_shape", "data_format")
TRAINING_OPTIONS = {
    "BatchNormalization": ("momentum", "synchronized", "renorm_clipping", "renorm_momentum"),
    **dict.fromkeys(DROPOUTS, NOISE),
}
FLOATS = ("float32", "float64", "float16", "bfloat16")
POLICIES = ("Policy", "PolicyV1", "DTypePolicy", "FloatDTypePolicy")
FOR_TRAINING = ("_initializer", "_regularizer", "_constraint")


class UnsupportedError(Exception):
    """Why a layer is left out."""


class CellSettings(NamedTuple):
    """The last four are None where only the weights tell."""

    activation: Activation
    recurrent_activation: Activation
    family: str | None = None
    reset_after: bool | None = None
    units: int | None = None
    use_bias: bool | None = None

    @classmethod
    def of(cls, activation: Any, recurrent_activation: Any, version: Version) -> "CellSettings":
        return cls(_activation(activation, version), _activation(recurrent_activation, version))

    def variant(self, kind: Kind) -> Variant:
        """Keras has one activation for the gates, and one for everything else."""
        gates = [self.recurrent_activation] * has_gates(kind)
        return Variant((*gates, *[self.activation] * (len(kind.activations) - len(gates))))


class Direction(NamedTuple):
    cells: list[CellSettings]
    go_backwards: bool
    zero_output_for_mask: bool


def has_gates(kind: Kind) -> bool:
    return kind.gate_count > 1


def directions_of(entry: Entry, version: Version, subclasses: Collection[str]) -> list[Direction]:
    """One, or a forward and a backward one."""
    if entry.kind != "Bidirectional" or entry.is_custom:
        return [_direction(entry, version, subclasses)]
    _check_options(entry, "layer", "backward_layer", "merge_mode")
    check_merge_mode(entry.options.get("merge_mode", "concat"))
    forward = _direction(Entry.of(entry.options["layer"]), version, subclasses)
    given = entry.options.get("backward_layer")
    backward = _direction(Entry.of(given), version, subclasses) if given else forward._replace(go_backwards=True)
    if forward.go_backwards or not backward.go_backwards:
        raise UnsupportedError("its forward layer has go_backwards, or its backward layer lacks it")
    return [forward, backward]


def _direction(entry: Entry, version: Version, subclasses: Collection[str]) -> Direction:
    cells, stock = [entry], LAYERS
    if entry.kind == "RNN" and not entry.is_custom:
        _check_options(entry, "cell")
        cells, stock = [Entry.of(entry.options["cell"])], CELLS
        if cells[0].kind == "StackedRNNCells" and not cells[0].is_custom:
            _check_options(cells[0], "cells")
            cells = [Entry.of(each) for each in cells[0].options["cells"]]
    settings = [_cell(cell, stock, version, subclasses) for cell in cells]
    return Direction(settings, *(bool(entry.options.get(key)) for key in ("go_backwards", "zero_output_for_mask")))


def _cell(cell: Entry, stock: Mapping[str, Kind], version: Version, subclasses: Collection[str]) -> CellSettings:
    options, kind = cell.options, None
    if not cell.is_custom and (kind := stock.get(cell.kind)) is not None:
        _check_options(cell, *["reset_after"] * (kind is GRU))
    elif cell.kind not in subclasses:
        raise UnsupportedError(why_not(cell.kind, cell.is_custom))
    # Keras's GRU reset first until it had the option.
    reset_after = options.get("reset_after", cell.kind == "CuDNNGRU" if kind is GRU else None)
    found = CellSettings.of(options.get("activation", "tanh"), options.get("recurrent_activation", "sigmoid"), version)
    return found._replace(
        family=kind.family if kind else None,
        reset_after=reset_after,
        units=options.get("units"),
        use_bias=options.get("use_bias"),
    )


def check_merge_mode(mode: object) -> None:
    if mode != "concat":
        raise UnsupportedError(f"its merge_mode is {mode!r}, and only 'concat' is supported")


def why_not(kind: str, is_custom: bool) -> str:
    if not is_custom and kind.startswith("ConvLSTM"):
        return f"it is a {kind}, not an LSTM, GRU or SimpleRNN"
    remedy = f"if it computes just what LSTM, GRU or SimpleRNN does, pass subclasses=[{kind!r}]"
    return f"the code of {kind} is not in the file; {remedy}"


def compute_type(entry: Entry) -> str:
    """What its dtype policy computes in. For a policy that quantises, or one of the user's, it is the class."""
    policy = (entry.options.get("dtype") if isinstance(entry.options, dict) else None) or "float32"
    if isinstance(policy, dict):
        own = Entry.of(policy)
        policy = own.options["name"] if own.kind in POLICIES and not own.is_custom else f"a {own.title}"
    return str(policy).removeprefix("mixed_")


def objections(entry: Entry, own: Iterable[str], wording: str = "it has the option {!r}") -> list[str]:
    """To its dtype policy, and to the options that are neither its `own` nor without effect. None sets no option."""
    known = {*WITHOUT_EFFECT, *TRAINING_OPTIONS.get(entry.kind, ()), *own}
    given = [key for key, value in entry.options.items() if value is not None and not key.endswith(FOR_TRAINING)]
    found = [wording.format(key) for key in given if key not in known]
    is_plain = re.fullmatch(r"(b?float|u?int)\d+|bool|string", dtype := compute_type(entry))
    return found if is_plain else [*found, f"its dtype policy is {dtype}"]


def _check_options(entry: Entry, *own: str) -> None:
    if found := objections(entry, [*READ, *CHOSEN_BY_CALLER, *own], "its option {!r} is not supported"):
        raise UnsupportedError(", and ".join(found))


def activation_name(given: Any, known: Collection[str]) -> str:
    name = "linear" if given is None else given
    if isinstance(given, dict):
        entry = Entry.of(given)
        name = entry.options if entry.kind == "function" else entry.title
        if entry.is_custom:
            raise UnsupportedError(f"its activation {name!r} is custom code, which is not loaded")
    if not isinstance(name, str) or name not in known:
        raise UnsupportedError(f"its activation {name!r:.80} is not one of {', '.join(known)}")
    return name


def _activation(given: Any, version: Version) -> Activation:
    if isinstance(given, dict) and (entry := Entry.of(given)).kind == "LeakyReLU" and not entry.is_custom:
        _check_options(entry, "negative_slope", "alpha")
        return Activation("leakyrelu", entry.options.get("negative_slope", entry.options.get("alpha")))
    known = {"hard_sigmoid": Activation("hardsigmoid", HARD_SIGMOID_SLOPES[version.major], 0.5), **ACTIVATIONS}
    return known[activation_name(given, known)]
