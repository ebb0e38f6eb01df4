"""The public functions. A framework is imported only once a caller has handed in something of its own."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

from leanlstm import sources
from leanlstm.calls.streaming import AUTO
from leanlstm.compress import check_rank, rewrite_part
from leanlstm.compress.graphs import recipe_targets, rewrite_parts
from leanlstm.core import LSTM, Network, Plan, Recipe
from leanlstm.core.files import Archive, ModelFile, read_archive, write_archive
from leanlstm.core.format.atomic import PathLike, check_path
from leanlstm.core.patterns import Patterns
from leanlstm.formats.file_kinds import ONLY_AS_MODELS, refuse_foreign
from leanlstm.runtime import PackedGraph, PackedNetwork, model_file
from leanlstm.runtime.model import PackedModel

if TYPE_CHECKING:
    import torch

    from leanlstm.formats.keras import KerasNetworks
    from leanlstm.formats.onnx import Session
    from leanlstm.formats.onnx.reading import Source as OnnxSource
    from leanlstm.inspection.layers import Inspection
    from leanlstm.inspection.verdict import Verdict
    from leanlstm.search import Result

Host = TypeVar("Host")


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
        _check_recipe(recipe)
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
        _check_recipe(recipe)
        if (search := sys.modules.get("leanlstm.search")) and isinstance(source, search.Result):
            state, dynamic_shapes = source._state if state is None else state, dynamic_shapes or source._dynamic_shapes
            source = source._whole or source.model
            dynamic_shapes = None if isinstance(source, PackedModel) else dynamic_shapes
        _check_dynamic_shapes(source, dynamic_shapes)
        if sources.kind_of(source) == "leanlstm":
            source = _load_whole(ModelFile(source))
            if source is None:
                raise ValueError(
                    "the file holds weights without a graph, as one saved from PyTorch or an Engine does; use load"
                )
        graph, state = sources.graph_of(source, sample, state, dynamic_shapes)
        if recipe is not None:
            graph = graph.with_parts(rewrite_parts(recipe_targets(graph), recipe))
        super().__init__(PackedGraph.of(graph, threads=threads), state, threads)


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
    _check_recipe(recipe)
    _check_session_options(model, session_options)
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
        train: (input, target) batches that can be iterated again and again, to fine-tune on.
        loss: `loss(output, target)`, for `train`.
        techniques: some of "precision", "svd", "cp", "width", "depth", "sparsity" and "activations"; all by default.
        plan: a plan, or the path of a saved one, to fit and check in place of a search.
        minutes: the most time to take. The search ends sooner when nothing more can be gained.
        seed: decides which samples are held back, and the order of training.
        threads, include, exclude, inplace, session_options: as for `accelerate`.
        device: where to fine-tune a PyTorch model, such as "cuda"; by default, where the model is. Timing and
            checking stay on this CPU, and the result is there too.
        dynamic_shapes: as for a `Model`, which takes them, and `state`, from the result.

    Returns:
        The `model` and its `plan`. If nothing faster keeps to the budget, the model is the original, and the
        result's `notes` say why.
    """
    start = perf_counter()
    from leanlstm import search  # with rich, which a program that only loads a model need not import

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
    clock, pairs = search.Clock(job.minutes, start), None if state == AUTO else cast("Mapping[str, str]", state)
    _check_session_options(model, session_options)
    _check_dynamic_shapes(model, dynamic_shapes)
    for name, value in {"train": train, "device": device}.items():
        if value is not None and (sources.is_onnx(model) or isinstance(model, PackedModel)):
            raise ValueError(f"{name}= needs a PyTorch model: an ONNX or Keras one, or a Model, cannot be fine-tuned")
    if sources.is_only_a_model(model) or (state == AUTO and sources.is_onnx(model)):
        if inplace or include is not None or exclude is not None:
            raise ValueError("inplace=, include= and exclude= do not apply to a Model, a Keras file or state='auto'")
        from leanlstm.search.hosts.model import ModelHost

        whole = Model(model, state=AUTO if state == AUTO else None, threads=threads)
        return search.optimize(ModelHost(whole, call=call, state=pairs, source=model), job, clock)
    if sources.is_onnx(model):
        sources.onnx(model, inplace=inplace)
        from leanlstm.search.hosts.onnx import OnnxHost

        trials = OnnxHost(
            model,
            call=call,
            state=pairs,
            include=include,
            exclude=exclude,
            threads=threads,
            timed=plan is None,
            options=session_options,
        )
        return replace(search.optimize(trials, job, clock), _state=state)
    if pairs is not None:
        raise ValueError("state= names the inputs and outputs of an ONNX model; for a PyTorch one, carry it in call=")
    if sources.pytorch(model).may_have_its_own_cell(model) and include is exclude is None:
        from leanlstm.search.hosts.loops import LoopHost

        loops = LoopHost(model, call, threads, dynamic_shapes)
        return replace(search.optimize(loops, job, clock), _whole=loops.result, _state=state)
    from leanlstm.search.hosts.pytorch import TorchHost

    with TorchHost(
        model, call=call, include=include, exclude=exclude, threads=threads, inplace=inplace, device=device
    ) as host:
        return replace(search.optimize(host, job, clock), _state=state, _dynamic_shapes=dynamic_shapes)


def inspect(model: Any, sample: Any = None) -> "Inspection":
    """What is or would be replaced in `model`, whether it runs fast now, and what is skipped and why. Print it.

    Given the input of one call, it also takes a few seconds to find where the time goes and what could be gained.
    """
    from leanlstm.calls.sessions import ModelSession
    from leanlstm.inspection.layers import inspect_packed, inspect_parts

    if (kind := sources.kind_of(model)) in ONLY_AS_MODELS:
        model = Model(model)
    elif kind == "leanlstm":
        file = ModelFile(model)
        if (whole := _load_whole(file)) is None:
            if sample is not None:
                raise ValueError(f"a sample needs a whole model, and {model} holds only layers; load it with like=")
            return inspect_parts(file.archive().parts, {}, os.path.getsize(model), converted=True)
        model = whole
    if isinstance(model, PackedModel):
        constants = sum(each.nbytes for each in model._engine.outline().constants.values())
        found = inspect_packed(ModelSession(model), constants, "constants")
    else:
        found = (sources.onnx() if sources.is_onnx(model) else sources.pytorch(model)).inspect(model)
    return found if sample is None else replace(found, verdict=_verdict(model, sample))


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
    _check_dynamic_shapes(model, dynamic_shapes)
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
        archive = model_file.to_archive(model.graph, model.state)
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
    if like is None and session_options is not None:
        if name is not None or inplace:
            raise ValueError("session_options= loads a whole session, so it goes with neither name= nor inplace=")
        sources.onnx().check_options(session_options)
        return sources.onnx().from_archive(read_archive(path), None, threads=threads, options=session_options)
    if like is not None:
        _check_session_options(like, session_options)
        if name is not None:
            raise ValueError("name= picks one layer for an Engine, and like= loads the whole model; pass only one")
        if sources.is_onnx(like):
            return sources.onnx(inplace=inplace).from_archive(
                read_archive(path), like, threads=threads, options=session_options
            )
        return sources.pytorch(like).from_archive(
            read_archive(path), like, threads=threads, inplace=inplace, trainable=_trainable
        )
    if inplace:
        raise ValueError("inplace=True fills the model given as like=, and none was given")
    file = ModelFile(path)
    if name is None and model_file.holds_model(file):
        return _load_model(file, threads)
    kinds = file.kinds
    if name is None and len(kinds) == 1:
        (name,) = kinds
    if name not in kinds:
        problem = "pass name= to pick one" if name is None else f"none is called {name!r}"
        layers = "LSTMs" if set(kinds.values()) == {LSTM} else "recurrent layers"
        raise ValueError(f"{path} holds {f'the {layers} {list(kinds)}; {problem}' if kinds else 'no LSTM, GRU or RNN'}")
    return Engine._from_file(file, name, threads=threads)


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


def _verdict(model: Any, sample: Any) -> "Verdict":
    from leanlstm.calls.sessions import ModelSession
    from leanlstm.search import verdicts
    from leanlstm.search.hosts.model import ModelHost

    if isinstance(model, PackedModel):
        stateless = model._from_engine(model._engine, None, model.threads)
        return verdicts.of_session(ModelSession(model), sample, None, ModelHost(stateless))
    if sources.is_session(model):
        return verdicts.of_session(model, sample, None if model.engine else "this session leaves some to ONNX Runtime")
    if sources.is_onnx(model):
        return verdicts.of_onnx(model, sample)
    return verdicts.of_pytorch(model, sample, lambda given, recipe: Model(model, given, recipe=recipe))


def _load_model(file: ModelFile, threads: int) -> Model:
    model = Model._from_engine(*model_file.open_model(file, threads), threads)
    model._digest = file.native.digest
    return model


def _load_whole(file: ModelFile, threads: int = 1) -> "Model | Session | None":
    """None for a file that holds layers without a graph."""
    if model_file.holds_model(file):
        return _load_model(file, threads)
    return sources.onnx().from_archive(file.archive(), None, threads=threads) if "onnx" in file.notes else None


def _check_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"the recipe must be a Recipe, such as Recipe(precision='int8'), not {recipe!r}")


def _check_dynamic_shapes(model: object, dynamic_shapes: object) -> None:
    if dynamic_shapes is not None and (
        sources.is_onnx(model) or isinstance(model, PackedModel | PackedNetwork | Network)
    ):
        raise ValueError("dynamic_shapes= is for a PyTorch model; any other says itself which of its sizes are open")


def _trainable(stock: type) -> type | None:
    from leanlstm.nn.layers.conversion import TRAINABLE

    return TRAINABLE.get(stock)


def _check_session_options(model: object, options: object) -> None:
    if options is not None and (not sources.is_onnx(model) or sources.is_only_a_model(model)):
        raise ValueError("session_options= is for an ONNX model, which ONNX Runtime runs")
    if options is not None:
        sources.onnx().check_options(options)
