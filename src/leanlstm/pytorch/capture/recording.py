"""Runs torch.export on a function of tensors. It takes apart each operator that we do not know, where it can."""

import logging
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dis import opname
from functools import cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import sympy
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from leanlstm.pytorch import compat
from leanlstm.pytorch.capture import operators
from leanlstm.pytorch.capture.assumptions import (
    Assumption,
    Assumptions,
    Kind,
    expression,
    is_question,
    is_the_models,
    new_symbol,
    user_line,
)
from leanlstm.pytorch.capture.loops import STEP, Loops, StepsDifferError, Unrolling
from leanlstm.pytorch.capture.stand_ins import FUNCTIONS, WriteOnly, standing_in

aten = torch.ops.aten

LOCK = threading.RLock()
NOTE = "_leanlstm_note"
SIZE_QUERIES = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.shape.__get__, Tensor.ndim.__get__}  # type: ignore[attr-defined]
BROADCASTING = ("matmul", "broadcast_tensors", "masked_fill", "copy_", "where", "scaled_dot_product_attention")
CONDITIONAL = (
    "slice",
    "expand",
    "index",
    "cat",
    "take_along_dim",
    *BROADCASTING,
)  # the formula of their result's shape has cases
ON_LAST_AXIS = ("linear", "leanlstm.affine")  # these take any axes before it
COUNTING = ("split", "split_with_sizes", "chunk", "unbind")  # what these ask decides how many results they have


class Note:
    """What we know of a node beyond what torch.export does.

    Attributes:
        origin: the operator that the model called, of which this one may be a part.
        doubtful: whether the shape of its result may differ from the captured one at other sizes.
        measured: whether Python asked for that shape.
    """

    def __init__(self, origin: str, where: str, *, doubtful: bool) -> None:
        self.origin, self.where, self.doubtful, self.measured = origin, where, doubtful, False


class Program(NamedTuple):
    """One way through the model.

    Attributes:
        nodes: in order, the inputs first.
        constants: the real tensor of each node that reads one.
        symbols: for each axis of each input, its symbol, or None if it was fixed from the start.
        choices: the way that each branch on a value took.
        example: gives the value of a symbolic expression for the sample.
        failure: what the model raised, if it did. The nodes are then all that came before.
    """

    nodes: list[fx.Node]
    constants: dict[fx.Node, Tensor]
    symbols: list[list[sympy.Symbol | None]]
    results: list[fx.Node]
    assumptions: list[Assumption]
    choices: list[bool]
    example: Callable[[Any], Any]
    failure: Exception | None

    @property
    def looped_axes(self) -> set[tuple[int, int]]:
        """Those of the inputs that decide the steps of a loop."""
        counts = [node.args[0] for node in self.nodes if node.target is torch.ops.leanlstm.step.default]
        found = {each for n in counts if isinstance(n, fx.Node) for each in n.meta["val"].node.expr.free_symbols}
        return {(at, axis) for at, own in enumerate(self.symbols) for axis, symbol in enumerate(own) if symbol in found}


class Settings(NamedTuple):
    """
    Attributes:
        known: names of the operators that need not be taken apart.
        decomposes: whether the others are. If not, only those that make a view or change a tensor are.
        most_operators: a capture that gets any longer fails.
        code: the model's own, each with its globals.
        unrolling: which loops are not to be rolled up.
    """

    known: Collection[str]
    decomposes: bool
    most_operators: float
    code: Mapping[CodeType, dict[str, Any]]
    unrolling: Unrolling


def record(
    function: Callable[[list[Tensor]], list[Tensor]],
    examples: Sequence[Tensor],
    open_axes: Sequence[Any],
    choices: Sequence[bool],
    settings: Settings,
) -> Program:
    """The function's weights are constants to torch.export, which so neither swaps nor watches them.

    It is stopped once it has the graph. All that it would go on to do serves a program that PyTorch itself runs.
    """

    class Root(nn.Module):
        def forward(self, tensors: list[Tensor]) -> NoReturn:
            assumptions, tracer = Assumptions(tensors, spare, choices), compat.proxy_mode().tracer
            symbols = [list(map(new_symbol, each.shape)) for each in tensors]
            assumptions.made += _demanded_sizes(open_axes, symbols)
            results, failure = [], None
            with (recorder := _Recorder(assumptions, settings)).recording():
                try:
                    results = [compat.node_of(each, tracer) for each in function(tensors)]
                except Exception as error:  # a model may refuse in any way
                    failure = error
            if failure is None or recorder.loops.failure is not None:
                recorder.loops.end()
            if failure is None and (caught := recorder.errors + WriteOnly.reads):
                failure = CaughtError(caught[0])
            nodes = list(tracer.graph.nodes)
            constants = {node: getattr(tracer.root, node.target) for node in nodes if node.op == "get_attr"}
            made = assumptions.made, assumptions.choices, assumptions.example
            raise _Recorded(Program(nodes, constants, symbols, results, *made, failure))

    real, spare = ([each.detach().clone(memory_format=torch.contiguous_format) for each in examples] for _ in range(2))
    with quietly(), compat.sizes_of_one_stay_open(), torch.inference_mode(False), torch.no_grad():
        try:
            torch.export.export(Root(), (real,), dynamic_shapes=(list(open_axes),), strict=False)
        except _Recorded as stop:
            return stop.args[0]
        except StepsDifferError:
            raise
        except Exception as error:
            raise ValueError(f"torch.export does not take it: {str(error).partition('The error above')[0]}") from error
    raise AssertionError("torch.export has not called the model")


class CaughtError(Exception):
    """Where the model went on after an error, which other inputs might not raise."""


class _Recorded(Exception):
    pass


def is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or an `assert` of the model's made it, and not something that cannot be captured."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return False
    module = last.tb_frame.f_globals.get("__name__", "")
    return is_the_models(last.tb_frame) or module == "torch" or module.startswith(("torch.nn.", "torch.distributions."))


def obstacle_of(error: Exception) -> str:
    if isinstance(error, CaughtError):
        return f"the model catches an error of {error}, so its way depends on more than can be captured"
    cause = str(error).strip().partition("\n")[0]
    where = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    return f"{where} cannot be captured: {type(error).__name__}: {cause}"


@contextmanager
def quietly() -> Iterator[None]:
    """Without warnings, or the logs of PyTorch's exporters. Their settings are global, so threads take turns."""
    with LOCK, warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for name, logger in list(logging.root.manager.loggerDict.items()):
            if name.startswith(("torch.", "onnxscript", "onnx_ir")) and isinstance(logger, logging.Logger):
                stack.enter_context(compat.overridden(logger, disabled=True))
        yield


def name_of(operator: Any) -> str:
    """Without its overload. Ours begin with "leanlstm."."""
    return str(getattr(operator, "overloadpacket", None) or operator.__name__).removeprefix("aten.")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


class _Recorder(TorchFunctionMode):
    """Sees each function that the model calls, and then each operator that the function calls."""

    def __init__(self, assumptions: Assumptions, settings: Settings) -> None:
        super().__init__()
        self._assumptions, self._settings, self._mode = assumptions, settings, compat.proxy_mode()
        self._dispatch, self._origin, self._count = self._mode.__torch_dispatch__, "", 0
        self.errors: list[str] = []  # where PyTorch's functions raised
        self.loops = Loops(assumptions, settings.unrolling)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            self._assumptions.answering(),
            compat.dispatching(self._mode, self._operator),
            standing_in(self._settings.code, self.loops),
            self,
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SIZE_QUERIES and (note := getattr(args[0], NOTE, None)) is not None:
            note.measured |= sys._getframe(1).f_globals.get("__name__") != operators.__name__
        if func in (Tensor.numpy, Tensor.__array__):
            if (constant := self._assumptions.constant(args[0])) is None:
                return WriteOnly("it computes in NumPy with a tensor that depends on the inputs; use tensor operations")
            with compat.outside_capture():
                return func(constant, *args[1:], **(kwargs or {}))
        self._assumptions.assigning, self._assumptions.in_function = func is Tensor.__setitem__, True
        try:
            return self.loops.call(FUNCTIONS.get(func, func), *args, **(kwargs or {}))
        except (RuntimeError, IndexError, ValueError, AssertionError):
            self.errors.append(user_line())
            raise
        finally:
            self._assumptions.assigning = self._assumptions.in_function = False

    def _operator(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, outer = name_of(func), kwargs or {}, self._origin
        if func.namespace == "prim" or name.startswith("sym_"):
            return self._dispatch(func, types, args, kwargs)
        self._origin = outer or name
        try:
            if name in QUESTIONS:
                with self._mode:
                    return bool(QUESTIONS[name](*args, **kwargs).item())
            if (decomposition := self._decomposition(func, name)) is not None:
                with self._mode, self._assumptions.within(operator=False):
                    if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                        return result
            return self._node(func, name, types, args, kwargs)
        finally:
            self._origin = outer

    def _decomposition(self, func: Any, name: str) -> Callable[..., Any] | None:
        if name in self._settings.known or torch.Tag.inplace_view in func.tags:
            return None
        if name.endswith("_") and (pure := _without_mutation(func, name)) is not None:
            return lambda x, *rest, **options: x.copy_(pure(x, *rest, **options))
        if not (self._settings.decomposes or func.is_view or compat.mutates(func)):
            return None
        return _decompositions().get(func, func.decompose)

    def _node(self, func: Any, name: str, types: Any, args: Any, kwargs: Any) -> Any:
        self._count += 1
        if self._count > self._settings.most_operators:
            raise ValueError(f"a call has more than {self._settings.most_operators} operators")
        inputs = tensors_in([*args, *kwargs.values()])
        is_pointwise = torch.Tag.pointwise in func.tags
        if name in BROADCASTING or is_pointwise:
            _fix_broadcast_sizes([each.shape[: -2 if name == "matmul" else None] for each in inputs])
        if name == "slice":
            with self._mode:  # before PyTorch 2.13, a size that is computed outside it cannot be an argument
                args = _within_bounds(*args)
        last = next(iter(reversed(self._mode.tracer.graph.nodes)))
        with (
            self._assumptions.within(operator=name not in COUNTING) as answered,
            compat.sizes_of_one_stay_open(not name.startswith("squeeze")),  # or it would keep an open axis of 1
        ):
            result = self._dispatch(func, types, args, kwargs)
        if isinstance(result, torch.SymFloat) and getattr(getattr(args[0], NOTE, None), "origin", None) == "rand":
            self._assumptions.draws.add(expression(result))
        shapes = {tuple(map(expression, each.shape)) for each in (*inputs, *tensors_in(result)) if each.ndim}
        has_cases = name in CONDITIONAL or is_pointwise or name not in self._settings.known
        doubtful = len(shapes) > 1 and any(has_cases or not is_question(each) for each in answered)
        doubtful |= name.startswith("squeeze") and _may_squeeze_others(*args, **kwargs)
        note = Note(self._origin, user_line(), doubtful=doubtful)
        for node in takewhile(lambda node: node is not last, reversed(self._mode.tracer.graph.nodes)):
            node.meta[NOTE] = note
        note.doubtful |= (is_pointwise or name in ON_LAST_AXIS) and any(
            getattr(each, NOTE, note).doubtful for each in inputs
        )
        for each in tensors_in(result):
            if name != "copy_" and compat.is_fake(each):
                setattr(each, NOTE, note)
                if not any(each is given for given in inputs):
                    setattr(each, STEP, self.loops.current)
        return result


# Operators that give Python an answer about values.
QUESTIONS: dict[str, Callable[..., Tensor]] = {
    "is_nonzero": lambda x: x.ne(0),
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros((), dtype=torch.bool),
    "allclose": lambda *args, **options: torch.isclose(*args, **options).all(),
}


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return compat.core_decompositions()


def _without_mutation(func: Any, name: str) -> Any:
    """The operator that gives what this one writes into its first argument."""
    pure = getattr(aten, f"__{name[3:]}" if name.startswith("__i") else name[:-1], None)
    return pure if compat.mutates(func) else None


def _fix_broadcast_sizes(shapes: Sequence[Sequence[Any]]) -> None:
    """A size that the sample has as 1, against a larger one, is meant to be 1."""
    for axis in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis]
        hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
        for size, hint in zip(sizes, hints, strict=True):
            if hint == 1 and any(other != 1 for other in hints):
                int(size)


def _within_bounds(x: Tensor, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> tuple[Any, ...]:
    """A slice whose size has one formula, also for an axis shorter than what is counted from its end."""
    size = x.shape[axis]
    start, end = (torch.sym_max(size + at, 0) if type(at) is int and at < -1 else at for at in (start, end))
    return x, axis, start, end, step


def _may_squeeze_others(x: Tensor, dim: Any = None) -> bool:
    axes = range(x.ndim) if dim is None else dim if isinstance(dim, list) else [dim]
    return x.ndim > 0 and any(not isinstance(expression(x.shape[axis]), int) for axis in axes)


def _demanded_sizes(open_axes: Iterable[Any], symbols: Iterable[Sequence[Any]]) -> Iterator[Assumption]:
    """What dynamic_shapes= says of each axis: its bounds, and how it follows from another of the same name."""
    roots: dict[str, tuple[Any, Any]] = {}
    for axes, own in zip(open_axes, symbols, strict=True):
        for axis, size in axes.items() if isinstance(axes, dict) else enumerate(axes or ()):
            if own[axis] is None:
                continue
            least, most = (getattr(size, bound, None) for bound in ("min", "max"))
            found = [own[axis] >= least] if isinstance(least, int) else []
            found += [own[axis] <= most] if isinstance(most, int) and most < sys.maxsize - 1 else []
            if name := getattr(getattr(size, "root", size), "__name__", None):
                derived = getattr(size, "fn", lambda root: root)
                step, root = derived(1) - derived(0), own[axis] - derived(0)
                other, other_step = roots.setdefault(name, (root, step))
                found += [sympy.Eq(sympy.Mod(root, step), 0), sympy.Eq(root * other_step, other * step)]
            yield from (Assumption(each, Kind.SIZE, "dynamic_shapes=") for each in found if each != sympy.true)
