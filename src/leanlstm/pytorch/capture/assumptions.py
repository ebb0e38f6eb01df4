"""Notes what a capture assumes: each time that Python asks about an open size or a tensor's value.

torch.export would also keep what an operator asks while it works out its strides or picks its kernel, such as whether
the batch is 1. The operator's node means the same whatever the answer, so those questions are answered from the sample
and not kept. Only the shape of its result can rest on them, and the node is marked to have that checked.
"""

import linecache
import os
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import sympy
import torch
from torch import Tensor, fx

from leanlstm.pytorch import compat

LIBRARIES = ("leanlstm", "torch", "sympy", "numpy")
LONGEST_LINE = 60  # of the user's code, in a message
MOST_CHOICES = 256  # in one call; a loop that is sent the other way might never end


class Kind(Enum):
    SIZE = auto()  # about the sizes of the inputs
    CHECK = auto()  # about values, where PyTorch would raise otherwise
    CHOICE = auto()  # a branch on a value
    NUMBER = auto()  # a value that became a Python number


class Assumption(NamedTuple):
    holds: sympy.Basic
    kind: Kind
    where: str


class Assumptions:
    """Answers in place of the shape environment of the capture that is under way.

    Args:
        inputs, examples: the tensors that the capture was given, and the real ones that they stand for.
        choices: the ways that the first branches on values are to take. Later ones go as the examples do.

    Attributes:
        made: in order.
        choices: the way that each branch on a value took.
        draws: the symbols of random numbers from 0 to 1.
        assigning: whether the questions come from `x[...] = value`.
        in_function: whether they come from one of PyTorch's functions, and not from the model's own code.
        loop: inside a loop that is to be rolled up, what to call with the reason if its steps might differ.
    """

    def __init__(self, inputs: Sequence[Tensor], examples: Sequence[Tensor], choices: Sequence[bool]) -> None:
        self.made: list[Assumption] = []
        self.choices: list[bool] = []
        self.draws: set[sympy.Symbol] = set()
        self._unkept: list[Any] = []
        self._hints: dict[sympy.Basic, sympy.Basic] = {}
        self._note_hints(inputs, examples)
        self._environment, self._tracer = compat.shape_environment(), compat.proxy_mode().tracer
        self._evaluate, self._forced = self._environment.evaluate_expr, list(choices)
        self._in_operator = self._in_library = self.assigning = self.in_function = False
        self.loop: Callable[[str], NoReturn] | None = None
        self._indices: dict[sympy.Symbol, sympy.Symbol] = {}
        placeholders = self._tracer.graph.find_nodes(op="placeholder")
        self._real = fx.Interpreter(self._tracer.root, garbage_collect_values=False, graph=self._tracer.graph)
        self._real.env = dict(zip(placeholders, examples, strict=True))

    @contextmanager
    def answering(self) -> Iterator[None]:
        with compat.overridden(
            self._environment, evaluate_expr=self._answer, guard_or_defer_runtime_assert=self._check
        ):
            yield

    @contextmanager
    def within(self, *, operator: bool) -> Iterator[list[Any]]:
        """Inside an operator, or else inside the decomposition of one. Gives the answers on which a shape may rest."""
        earlier = self._in_operator, self._in_library
        self._in_operator, self._in_library, self._unkept = operator, True, []
        try:
            yield self._unkept
        finally:
            self._in_operator, self._in_library = earlier

    def add_index(self, symbol: sympy.Symbol, example: int) -> None:
        """Of a loop's step. What is asked of it must have one answer for all steps."""
        self._hints[symbol], self._indices[symbol] = sympy.Integer(example), sympy.Dummy(integer=True, nonnegative=True)

    def example(self, expr: Any) -> Any:
        """Its value for the examples. One that depends on their values takes a real run of what is captured so far."""
        if not expr.free_symbols <= self._hints.keys():
            self._catch_up()
        return expr.xreplace(self._hints)

    def constant(self, tensor: Tensor) -> Tensor | None:
        """Its real values, if they follow from the weights alone."""
        sources = [node := compat.node_of(tensor, self._tracer)]
        for each in sources:
            if each.op == "placeholder":
                return None
            sources += [source for source in each.all_input_nodes if source not in sources]
        self._catch_up()
        return self._real.env[node]

    def _catch_up(self) -> None:
        with compat.outside_capture():
            for node in self._tracer.graph.nodes:
                if node not in self._real.env and ("val" in node.meta or node.op == "get_attr"):
                    self._real.env[node] = self._real.run_node(node)
                    self._note_hints(node.meta.get("val"), self._real.env[node])

    def _answer(self, expr: Any, *args: Any, **options: Any) -> Any:
        if not expr.free_symbols:
            return expr
        if self.assigning and not self._in_library and isinstance(expr, sympy.Eq | sympy.Ne) and 1 in expr.args:
            return sympy.sympify(isinstance(expr, sympy.Ne))  # it would only drop a leading 1, which broadcasts anyway
        if self._indices.keys() & expr.free_symbols:
            # Such as whether it is in range, which the engine checks.
            if self._in_operator or (self.in_function and is_question(expr)):
                answer = expr.xreplace(self._hints)
                return self._evaluate(expr, *args, **options) if answer.free_symbols else answer
            if not (answer := expr.xreplace(self._indices)).free_symbols:
                return answer
            if self.loop is not None:
                self.loop("it branches on its index, or makes a plain number of it")
        is_check = _is_check()
        if self._in_operator and not (is_check and _fixes_a_size(expr)):
            if not is_check or isinstance(expr, sympy.Eq):  # equal sizes might broadcast instead
                self._unkept.append(expr)
            answer = self.example(expr)  # a size that the operator is about to make has none yet
            return self._evaluate(expr, *args, **options) if answer.free_symbols else answer
        if not compat.depends_on_values(expr):
            count = len(self._environment.guards)
            answer = self._evaluate(expr, *args, **options)
            self.made += [Assumption(each.expr, Kind.SIZE, user_line()) for each in self._environment.guards[count:]]
            return answer
        if (answer := compat.evident(self._environment, expr)) is not None:
            return answer
        if expr.is_Relational and expr.rel_op not in ("==", "!=") and {expr.lhs, expr.rhs} & self.draws:
            ends = {expr.xreplace(dict.fromkeys(self.draws, sympy.Float(end))) for end in (0, 1 - 2**-24)}
            if ends in ({sympy.true}, {sympy.false}):  # as for teacher forcing at a ratio of 0
                return ends.pop()
        if not is_question(expr) or self._in_library:
            answer, kind = self.example(expr), Kind.CHECK if self._in_library else Kind.NUMBER
        elif len(self.choices) == MOST_CHOICES:
            raise ValueError(f"a call branches on values more than {MOST_CHOICES} times")
        elif self.loop is not None:
            self.loop("it branches on a value")
        else:
            self.choices.append(self._forced.pop(0) if self._forced else bool(self.example(expr)))
            answer, kind = sympy.sympify(self.choices[-1]), Kind.CHOICE
        holds = sympy.Eq(expr, answer) if not is_question(expr) else expr if answer else negated(expr)
        self.made.append(Assumption(holds, kind, user_line()))
        return answer

    def _check(self, expr: Any, *_: Any, **__: Any) -> bool:
        if self._indices.keys() & expr.free_symbols:
            return True
        if self._in_operator:
            self._unkept += [expr] * isinstance(expr, sympy.Eq)
        elif (known := compat.evident(self._environment, expr)) is None:
            self.made.append(Assumption(expr, Kind.CHECK, user_line()))
        else:
            return bool(known)
        return True

    def _note_hints(self, symbolic: Any, real: Any) -> None:
        if isinstance(symbolic, Tensor):
            self._note_hints(symbolic.shape, real.shape)
        elif isinstance(symbolic, tuple | list):
            for pair in zip(symbolic, real, strict=True):
                self._note_hints(*pair)
        elif (symbol := new_symbol(symbolic)) is not None:
            self._hints.setdefault(symbol, sympy.sympify(real + 0))


def expression(number: Any) -> Any:
    """A symbolic number as sympy has it. A plain one, or one whose value is settled, as it is."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    expr = number.node.expr
    return int(expr) if expr.is_Integer else expr


def negated(expr: Any) -> Any:
    """Unlike sympy's own, which takes "not more" for "at most", it holds for NaN."""
    return expr.args[0] if isinstance(expr, sympy.Not) else sympy.Not(expr, evaluate=False)


def is_question(expr: Any) -> bool:
    """Whether it is true or false, and no number."""
    return bool(expr.is_Boolean or expr.is_Relational)


def new_symbol(number: Any) -> sympy.Symbol | None:
    """The symbol that a size or an item stands for, if it is nothing more. A flag is a symbol that equals 1."""
    expr = compat.first_expression(number)
    expr = expr.lhs if isinstance(expr, sympy.Eq) and expr.rhs == 1 else expr
    return expr if isinstance(expr, sympy.Symbol) else None


def user_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the model's own code, among those frames or else on the stack."""
    for frame, number in _stack() if frames is None else frames:
        if frame.f_globals.get("__name__") == "leanlstm.pytorch.capture.signature":
            break
        if is_the_models(frame):
            file = frame.f_code.co_filename
            code = textwrap.shorten(linecache.getline(file, number).replace('"', "'"), LONGEST_LINE, placeholder=" ...")
            return f"{os.path.basename(file)}:{number}" + f" ({code})" * bool(code)
    return "PyTorch's own code"


def is_the_models(frame: FrameType) -> bool:
    """Code of no module is the user's if it has a file, since libraries generate theirs from text."""
    module = frame.f_globals.get("__name__")
    return is_users(module) if module else not frame.f_code.co_filename.startswith("<")


def is_users(module: str) -> bool:
    """Whether that Python module belongs to no library that we know."""
    package = module.partition(".")[0]
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def _stack() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _is_check() -> bool:
    """Whether the question comes from `torch._check`, which raises unless it holds."""
    return any(frame.f_code.co_name == "expect_true" for (frame, _), _ in zip(_stack(), range(8), strict=False))


def _fixes_a_size(expr: Any) -> bool:
    """As a weight's shape does. Whether a size is 1 is asked for the sake of strides."""
    sides = sorted(expr.args, key=lambda each: each.is_Symbol) if isinstance(expr, sympy.Eq) else ()
    return bool(sides and sides[0].is_Integer and sides[0] != 1 and sides[1].is_Symbol)
