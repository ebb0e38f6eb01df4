"""The three things that `load` can make of a file: a model like the user's, a session, or a Model or an Engine."""

from typing import Any

from leanlstm import sources
from leanlstm.core import LSTM
from leanlstm.core.files import ModelFile, read_archive
from leanlstm.core.format.atomic import PathLike
from leanlstm.models import Engine, Model
from leanlstm.runtime import model_file


def load_like(path: PathLike, like: Any, name: str | None, threads: int, *, inplace: bool, options: Any) -> Any:
    sources.check_session_options(options, for_onnx=sources.is_onnx(like))
    if name is not None:
        raise ValueError("name= picks one layer for an Engine, and like= loads the whole model; pass only one")
    if sources.is_onnx(like):
        return sources.onnx(inplace=inplace).from_archive(read_archive(path), like, threads=threads, options=options)
    pytorch = sources.pytorch(like)
    return pytorch.from_archive(read_archive(path), like, threads=threads, inplace=inplace, trainable=_trainable)


def load_session(path: PathLike, name: str | None, threads: int, *, inplace: bool, options: Any) -> Any:
    if name is not None or inplace:
        raise ValueError("session_options= loads a whole session, so it goes with neither name= nor inplace=")
    sources.check_session_options(options, for_onnx=True)
    return sources.onnx().from_archive(read_archive(path), None, threads=threads, options=options)


def load_alone(path: PathLike, name: str | None, threads: int, *, inplace: bool) -> Any:
    if inplace:
        raise ValueError("inplace=True fills the model given as like=, and none was given")
    file = ModelFile(path)
    if name is None and model_file.holds_model(file):
        return sources.saved_whole(file, Model, threads)
    kinds = file.kinds
    if name is None and len(kinds) == 1:
        (name,) = kinds
    if name not in kinds:
        problem = "pass name= to pick one" if name is None else f"none is called {name!r}"
        layers = "LSTMs" if set(kinds.values()) == {LSTM} else "recurrent layers"
        raise ValueError(f"{path} holds {f'the {layers} {list(kinds)}; {problem}' if kinds else 'no LSTM, GRU or RNN'}")
    return Engine._from_file(file, name, threads=threads)


def _trainable(stock: type) -> type | None:
    from leanlstm.nn.layers.conversion import TRAINABLE

    return TRAINABLE.get(stock)
