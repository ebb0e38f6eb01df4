"""The public functions, which only hand on. A framework is imported only for a model of its own."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from leanlstm import sources
from leanlstm.core import Network, Plan, Recipe
from leanlstm.core.files import Archive, write_archive
from leanlstm.core.format.atomic import PathLike, check_path
from leanlstm.core.patterns import Patterns
from leanlstm.core.provenance import CUSTOM, RELATIVE
from leanlstm.core.recipe import check_recipe
from leanlstm.dispatch import loading
from leanlstm.formats.file_kinds import refuse_foreign
from leanlstm.models import Engine as Engine  # pickles name these two here
from leanlstm.models import Model as Model
from leanlstm.runtime import PackedNetwork
from leanlstm.runtime.model import PackedModel

if TYPE_CHECKING:
    from leanlstm.formats.keras import KerasNetworks
    from leanlstm.formats.onnx import Session
    from leanlstm.formats.onnx.reading import Source as OnnxSource
    from leanlstm.inspection.layers import Inspection
    from leanlstm.search import Result

Host = TypeVar("Host")


@overload
def accelerate(
    model: "OnnxSource",
    recipe: Recipe | None = None,
    *,
    session_options: Any = None,
    threads: int = 1,
    include: Patterns = None,
    exclude: Patterns = None,
) -> "Session": ...
@overload
def accelerate(
    model: Host,
    recipe: Recipe | None = None,
    *,
    threads: int = 1,
    include: Patterns = None,
    exclude: Patterns = None,
    inplace: bool = False,
) -> Host: ...
def accelerate(
    model: Any,
    recipe: Recipe | None = None,
    *,
    threads: int = 1,
    include: Patterns = None,
    exclude: Patterns = None,
    inplace: bool = False,
    session_options: Any = None,
) -> Any:
    """A copy of `model` whose LSTMs, GRUs, RNNs, their cells and wide linear layers run in the engine.

    >>> fast = accelerate(model)  # the same numbers, sooner
    >>> faster = accelerate(model, Recipe(precision="int8"), exclude="head")
    >>> session = accelerate("model.onnx")  # used as ONNX Runtime's

    Args:
        model: a recurrent layer or cell of PyTorch, or any object that holds some; or an ONNX model, as its
            path, its bytes or a ModelProto.
        recipe: how to compress the weights. By default they stay as they are.
        threads: the most threads that one call of a module may use.
        include: shell-style patterns of module names. Only these modules, and those inside them, are converted.
            The ONNX nodes that it names are converted even where the engine measures slower.
        exclude: likewise, for modules to leave as they are.
        inplace: convert `model` itself, as one that cannot be copied needs. A failure leaves it as it was.
        session_options: for an ONNX model, your own onnxruntime.SessionOptions. Our operators are registered in them.

    Raises:
        ValueError: if there is no recurrent layer to convert, or a weight is not finite.
    """
    check_recipe(recipe)
    sources.check_session_options(session_options, for_onnx=sources.is_onnx(model))
    if sources.is_onnx(model):
        return sources.onnx(model, inplace=inplace).accelerate(
            model, recipe, threads=threads, include=include, exclude=exclude, options=session_options
        )
    return sources.pytorch(model).accelerate(
        model, recipe, threads=threads, include=include, exclude=exclude, inplace=inplace
    )


def optimize(
    model: Any,
    samples: Iterable[Any],
    *,
    call: Callable[[Any, Any], Any] | None = None,
    state: Mapping[str, str] | Literal["auto"] | None = None,
    request: Any = None,
    max_error: float = 0.02,
    error: Callable[[Any, Any], Any] | None = None,
    score: Callable[[Any], Any] | None = None,
    max_drop: float = 0.0,
    train: Iterable[Any] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    techniques: Iterable[str] | None = None,
    plan: Plan | PathLike | None = None,
    minutes: float = 2,
    seed: int = 0,
    threads: int = 1,
    include: Patterns = None,
    exclude: Patterns = None,
    inplace: bool = False,
    session_options: Any = None,
    device: Any = None,
    dynamic_shapes: Any = None,
) -> "Result":
    """The fastest form of `model` on this CPU that keeps its accuracy. Ctrl-C returns the best that was checked so far.

    >>> result = optimize(model, samples)
    >>> print(result)
    >>> fast = result.model

    Args:
        model: a recurrent layer or cell of PyTorch, or any object that holds some; an ONNX model; the path of a
            Keras file; or a Model. A Keras file gives a Model.
        samples: inputs of whole calls, unlabelled: tensors, tuples (positional) or dicts (keywords).
            A third of them is held back for checking.
        call: `call(model, sample)`, where the way in is not `model(sample)`.
        state: except for PyTorch, the input that each of its state outputs feeds in the next call. A sample is then
            a whole clip: a list of calls, or arrays with a further first axis. With "auto", as for a `Model`, it may
            also be a whole sequence, and a file gives a Model.
        request: the input whose latency counts; the first sample by default.
        max_error: without `score`, the error allowed on the samples that are held back. It also limits the share
            of ids, flags or characters that change. A matrix whose loss the check would not notice stays in float32.
        error: `error(reference, output)` for one sample, of which the largest counts. By default, the relative L2
            error over all held-back samples together, for each floating output, and then the largest of those.
        score: `score(model)`, higher being better, on validation data of your own.
        max_drop: how far the score may fall, in its units.
        train: (input, target) batches that can be iterated again and again, to fine-tune on. An input has the form
            of a sample. Any model can be fine-tuned, but that needs PyTorch.
        loss: `loss(output, target)` on tensors, for `train`. Without it a batch is an input alone, and the model
            learns from the original's outputs.
        techniques: some of "precision", "svd", "cp", "width", "depth", "sparsity" and "activations"; all by default.
        plan: a plan, or the path of a saved one, to fit and check in place of a search.
        minutes: the most time to take. The search ends sooner when nothing more can be gained.
        seed: decides which samples are held back, and the order of training.
        threads, include, exclude, inplace, session_options: as for `accelerate`.
        device: where to fine-tune, such as "cuda"; by default, where the model is. Timing and checking
            stay on this CPU, and the result is there too.
        dynamic_shapes: as for a `Model`, which takes them, and `state`, from the result.

    Returns:
        The `model` and its `plan`. If nothing faster keeps to the budget, the model is the original, and the
        result's `notes` say why.
    """
    from leanlstm import search  # with rich, which a program that only loads a model need not import
    from leanlstm.dispatch import recording, searching

    job = search.Job(
        samples=samples,
        request=request,
        max_error=max_error,
        error=error,
        score=score,
        max_drop=max_drop,
        train=train,
        loss=loss,
        techniques=techniques,
        plan=Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan,
        minutes=minutes,
        seed=seed,
        threads=threads,
    )
    source = recording.source_of(model)
    result = searching.optimize(
        model,
        job,
        call=call,
        state=state,
        include=include,
        exclude=exclude,
        inplace=inplace,
        session_options=session_options,
        device=device,
        dynamic_shapes=dynamic_shapes,
    )
    recording.record(result, source, RELATIVE if error is None else CUSTOM, state)
    return result


def inspect(model: Any, sample: Any = None) -> "Inspection":
    """What is or would be replaced in `model`, whether it runs fast now, and what is skipped and why. Print it.

    For the result of a search, its `provenance` has the CPU, the budget, the error and a digest of the source.
    Given the input of one call, it also takes a few seconds to find where the time goes and what could be gained.
    """
    from leanlstm.dispatch import inspecting

    return inspecting.inspect(model, sample)


def restore(model: Host, *, inplace: bool = False) -> Host:
    """A copy of `model` with stock modules again, which hold the dense equivalent weights.

    With `inplace`, `model` itself is restored, as one that cannot be copied needs.
    A session gives one whose graph has standard operators alone, as `export_onnx` writes it.
    """
    if sources.is_session(model):
        return sources.onnx(inplace=inplace).restore(model)
    return sources.pytorch(model).restore(model, inplace=inplace)


def export_onnx(
    model: object, path: PathLike, sample: Any = None, *, operator: bool = False, dynamic_shapes: Any = None
) -> None:
    """Writes ONNX, which runs without Python. A failure leaves `path` as it was.

    >>> export_onnx(fast, "fast.onnx", sample)

    In standard ONNX all weights are float32, but narrowed layers stay narrow, and input maps and output layers keep
    their low rank. The file is first run in ONNX Runtime and compared with `model`, also at other sizes.

    Args:
        model: a PyTorch model; a session that leanlstm made; or an Engine or a Network, whose file has the input x,
            the optional inputs h0 and c0, and the outputs y, h and c. Only an LSTM has c0 and c.
        path: the file.
        sample: the input of one call, as for `optimize`; for an Engine, x or (x, state). Only a PyTorch model
            needs one.
        operator: write the engine's part as leanlstm's own operator, with its weights inside. The file then keeps
            its speed in any process that registers the operator library. A Model can be written only so.
        dynamic_shapes: as for a `Model`.

    Raises:
        ValueError: if the model has no form in ONNX, or the file would not give its answers.
    """
    check_path(path)
    sources.check_dynamic_shapes(model, dynamic_shapes)
    source = model.network if isinstance(model, PackedNetwork) else model
    if operator and (isinstance(source, Network | PackedModel) or sources.is_session(source)):
        sources.onnx().export_with_operator(source, path, sample)
    elif isinstance(source, PackedModel):
        raise TypeError("a Model has no form in standard ONNX; pass operator=True, or export what it was made from")
    elif isinstance(source, Network):
        sources.onnx().export_network(source, path, sample)
    elif sources.is_session(source):
        sources.onnx().export_session(source, path, sample)
    else:
        sources.pytorch(source, "an Engine, a PyTorch model or a session that leanlstm made")
        from leanlstm.pytorch.capture import to_onnx

        (to_onnx.export_with_operator if operator else to_onnx.export_onnx)(source, path, sample, dynamic_shapes)


def save(model: object, path: PathLike) -> None:
    """Writes an Engine, or a model with all its weights, as safetensors. A failure leaves `path` as it was."""
    if isinstance(model, PackedNetwork | Network):
        archive = Archive({"": model if isinstance(model, Network) else model.network})
    elif isinstance(model, PackedModel):
        archive = model._archive()
    elif sources.is_session(model):
        archive = sources.onnx().to_archive(model)
    else:
        archive = sources.pytorch(model, "an Engine, a PyTorch model or a session that leanlstm made").to_archive(model)
    write_archive(archive, path)
    if os.fsdecode(path).lower().endswith(".onnx"):
        warnings.warn(
            f"leanlstm: {os.fsdecode(path)} is not an ONNX file, since save always writes safetensors, which only "
            "leanlstm.load opens; leanlstm.export_onnx writes ONNX",
            stacklevel=2,
        )


@overload
def load(
    path: PathLike, *, like: None = None, name: str | None = None, threads: int = 1, session_options: Any = None
) -> Any: ...
@overload
def load(path: PathLike, *, like: "OnnxSource", threads: int = 1, session_options: Any = None) -> "Session": ...
@overload
def load(path: PathLike, *, like: Host, threads: int = 1, inplace: bool = False) -> Host: ...
def load(
    path: PathLike,
    *,
    like: Any = None,
    name: str | None = None,
    threads: int = 1,
    inplace: bool = False,
    session_options: Any = None,
) -> Any:
    """Reads what `save` wrote. It runs no code from the file. What was saved from a Model loads as one.

    >>> fast = load("fast.safetensors", like=Tagger())  # the whole model again
    >>> engine = load("fast.safetensors")  # its LSTM alone, without PyTorch

    Args:
        path: the file.
        like: a model of the saved structure, or its ONNX file. Its weights do not matter, and may be on the meta
            device.
        name: without `like`, the module name of the recurrent layer to load, if the file has several.
        threads: the most threads that one call may use.
        inplace: fill `like` itself and not a copy. A failure leaves it as it was.
        session_options: as for `accelerate`. With them, a file saved from a session loads as one without `like`.

    Raises:
        FormatError: if the file is damaged or was not written by `save`.
    """
    check_path(path)
    refuse_foreign(path)
    if like is not None:
        return loading.load_like(path, like, name, threads, inplace=inplace, options=session_options)
    if session_options is not None:
        return loading.load_session(path, name, threads, inplace=inplace, options=session_options)
    return loading.load_alone(path, name, threads, inplace=inplace)


def read_keras(
    path: PathLike,
    *,
    activation: str | Mapping[str, str] | None = None,
    recurrent_activation: str | Mapping[str, str] | None = None,
    go_backwards: bool | Mapping[str, bool] | None = None,
    zero_output_for_mask: bool | Mapping[str, bool] | None = None,
    merge_mode: str | Mapping[str, str] | None = None,
    keras_version: str | None = None,
    subclasses: str | Iterable[str] = (),
) -> "KerasNetworks":
    """The LSTM, GRU and SimpleRNN layers of a file of Keras 2 or 3. It runs no code from the file.

    >>> networks = read_keras("model.keras")
    >>> y, state = Engine(networks["lstm"]).run(x, mask=mask)  # x is (steps, batch, inputs)

    Args:
        path: a .h5, .hdf5, .keras or .weights.h5 file.
        activation, recurrent_activation, go_backwards, zero_output_for_mask, merge_mode: as in Keras, for layers of
            which the file holds only the weights; one value, or a dict by layer name. Keras's defaults are otherwise
            assumed, with a warning.
        keras_version: "2" or "3", for the slope of "hard_sigmoid" where the file has no version.
        subclasses: names of your own classes that compute just what one of Keras's layers or cells does.

    Raises:
        FormatError: if the file is damaged, too large or of another kind.
        ValueError: if it has no recurrent layer that can be used, or an argument applies to no layer.
    """
    from leanlstm.formats import keras

    return keras.read_keras(
        path,
        activation=activation,
        recurrent_activation=recurrent_activation,
        go_backwards=go_backwards,
        zero_output_for_mask=zero_output_for_mask,
        merge_mode=merge_mode,
        keras_version=keras_version,
        subclasses=subclasses,
    )
