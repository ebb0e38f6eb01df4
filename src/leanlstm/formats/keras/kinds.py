"""Tells a cell's kind from the shapes of its weights, and from what its settings add to that."""

from collections.abc import Sequence

from leanlstm.core import GRU, LSTM, Kind
from leanlstm.core.cells import GRU_RESET_FIRST, RNN_RELU, RNN_TANH
from leanlstm.formats.keras.hdf5 import Hdf5, Place
from leanlstm.formats.keras.settings import CellSettings, UnsupportedError

Shapes = Sequence[tuple[int, ...]]
"""Of a cell's kernel, its recurrent kernel and any bias."""

GATE_ORDERS = {GRU.family: ("update", "reset", "candidate")}  # Keras's, where it is not ours


def shapes_of(file: Hdf5, weights: list[Place]) -> Shapes:
    return [file.shape(each) for each in weights]


def plain_kind(recurrent: tuple[int, ...]) -> Kind | None:
    """The first kind of the family that has a recurrent kernel of this shape."""
    if len(recurrent) != 2:
        return None
    return next((kind for kind in (LSTM, GRU, RNN_TANH) if recurrent[1] == kind.gate_count * recurrent[0]), None)


def stored_kind(shapes: Shapes) -> Kind:
    """As far as the weights tell. A GRU that resets first has one bias, and any other has two."""
    if len(shapes) < 2 or (kind := plain_kind(shapes[1])) is None:
        raise UnsupportedError(f"it is recurrent, but its weights of shapes {shapes} fit no LSTM, GRU or SimpleRNN")
    return GRU_RESET_FIRST if kind is GRU and list(shapes[2:]) == [shapes[1][1:]] else kind


def is_cudnn(shapes: Shapes) -> bool:
    """CuDNN keeps two biases end to end, and that is all that shows its layout."""
    return plain_kind(shapes[1]) in (LSTM, GRU) and list(shapes[2:]) == [(2 * shapes[1][1],)]


def kind_of(shapes: Shapes, settings: CellSettings) -> Kind:
    kind = stored_kind(shapes)
    if settings.family not in (None, kind.family):
        raise UnsupportedError(f"its weights of shapes {shapes} are not those of its class")
    if kind is RNN_TANH and (settings.activation,) == RNN_RELU.activations:
        return RNN_RELU
    if kind.family == GRU.family and settings.reset_after is not None:
        return GRU if settings.reset_after else GRU_RESET_FIRST
    if kind is GRU and not shapes[2:]:
        raise UnsupportedError(
            "it is a GRU without a bias, whose weights do not show reset_after; save the whole model as .keras or .h5"
        )
    return kind
