"""Translates the nodes of one Program in order, with PyTorch's meaning of views and of writing in place."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from leanlstm.graph import Node, layers
from leanlstm.pytorch import compat
from leanlstm.pytorch.capture.assumptions import Assumption, expression, new_symbol
from leanlstm.pytorch.capture.aten import ELEMENTWISE, OF_COMPLEX, READS_ONLY_SHAPES, ROWWISE, TRANSLATIONS
from leanlstm.pytorch.capture.aten.movement import places, put
from leanlstm.pytorch.capture.aten.spectra import TRANSFORMS
from leanlstm.pytorch.capture.loops import SHOWN
from leanlstm.pytorch.capture.recording import NOTE, ON_LAST_AXIS, Program, name_of, tensors_in
from leanlstm.pytorch.capture.rolling import Roller, While
from leanlstm.pytorch.capture.values import DTYPES, SharingBuilder, Translation, Value
from leanlstm.pytorch.obstacles import dtype_name

ITEMS = ("item", "_local_scalar_dense")
MARKERS = ("leanlstm.step", "leanlstm.steps", "leanlstm.begin_while", "leanlstm.end_while")
FOR_PACKED = ("leanlstm.recurrent", "leanlstm.unpack")


class Foreign(NamedTuple):
    """A call of an operator that the engine cannot run. In the graph, it is a node of the operator "foreign".

    Attributes:
        arguments: its (args, kwargs). The node's inputs are the `inputs_among` them.
        result: what it gave in the capture.
        example: gives a symbolic number's value in the capture.
    """

    target: Any
    arguments: Any
    result: Any
    example: Callable[[Any], Any]
    obstacle: str


class Context(NamedTuple):
    """What the readers of one model share.

    Attributes:
        names: of the module's own tensors, by id.
        leaves_out: names of operators that stay foreign though the engine has them.
        foreign: by the first output of each node.
        obstacles: those that no host could get around.
    """

    builder: SharingBuilder
    names: Mapping[int, str]
    leaves_out: frozenset[str]
    foreign: dict[int, Foreign]
    obstacles: list[str]


def inputs_among(arguments: Any) -> list[Any]:
    """The Values that are not constant, and the symbolic numbers."""
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return [
        each for each in found if isinstance(each, sympy.Basic) or (isinstance(each, Value) and each.constant is None)
    ]


class Reader:
    """`checks` gathers values that the results must wait for, as each raises in a call that breaks an assumption."""

    def __init__(self, program: Program, context: Context, inputs: list[Value]) -> None:
        self.t = Translation(context.builder, {}, program.example)
        self.checks: list[Value] = []
        self._program, self._context = program, context
        self._values: dict[fx.Node, Any] = {}
        self._views: dict[fx.Node, list[fx.Node]] = {}  # by the node that owns their memory
        self._sure: set[fx.Node] = set()
        self._rollers: dict[int, Roller] = {}
        self._whiles: list[While] = []
        for node, value, symbols in zip(program.nodes, inputs, program.symbols, strict=False):
            self._values[node] = replace(value, like=node.meta["val"])
            self._bind(symbols, value)

    def assumptions(self) -> Iterator[Assumption]:
        """Reads all nodes, and gives each assumption as soon as the graph has what it speaks of."""
        waiting = list(self._program.assumptions)[::-1]
        for node in [*self._program.nodes, None]:
            while waiting and (node is None or waiting[-1].holds.free_symbols <= self.t.symbols.keys()):
                yield waiting.pop()
            if node is not None and node not in self._values:
                self._read(node)

    def results(self) -> list[Value]:
        found = [self._value(node) for node in self._program.results]
        if any(map(_is_padded, found)):
            self._context.obstacles.append("it returns the data of a packed sequence; pad that first")
        return found

    def _read(self, node: Any) -> None:
        result, note = node.meta.get("val"), node.meta.get(NOTE)
        if node.op == "get_attr":
            tensor = self._program.constants[node]
            self._values[node] = Value(None, tensor.detach(), tensor, self._context.names.get(id(tensor), ""))
        elif note is not None and name_of(node.target) in ITEMS:
            if (symbol := new_symbol(result)) is not None:
                self.t.symbols[symbol] = self.t.number(self.t.layer(layers.scalar, self._operand(node.args[0])))
        elif note is not None and name_of(node.target) in MARKERS:
            self._values[node] = self._marked(node)
        elif note is not None and tensors_in(result):
            self._values[node] = value = self._computed(node)
            if name_of(node.target) == "copy_":
                self._write(node.args[0], value)
            elif _has_effects(node.target) and torch.Tag.inplace_view not in node.target.tags:
                self._context.obstacles.append(f"{note.origin} at {note.where} writes in place in an unknown way")
            if (root := _owner(node)) is not node:
                self._views.setdefault(root, []).append(node)
            if isinstance(value, Value):
                self._bind(list(map(new_symbol, result.shape)), value)
                if note.measured and note.doubtful:
                    self.checks.append(self._operand(node))

    def _marked(self, node: Any) -> Any:
        t, g, name = self.t, self.t.builder, name_of(node.target)
        args = fx.node.map_arg(node.args, lambda each: self._operand(each, any_shape=True))
        if name == "leanlstm.begin_while":
            self._whiles.append(While(g, list(map(t.number, args[0]))))
            return list(map(Value, self._whiles[-1].arguments))
        if name == "leanlstm.end_while":
            g.label = node.meta[NOTE].where
            return list(map(Value, self._whiles.pop().end(list(map(t.number, args[0])))))
        if name == "leanlstm.steps":
            return Value(self._rollers[args[2]].sequence([each.number for each in args[0]]), like=node.meta["val"])
        count, where, key, shown = args
        if not shown:
            self._rollers[key] = Roller(g, where, t.number(count))
        if shown < SHOWN:
            return Value(self._rollers[key].next_step(), like=node.meta["val"])
        tensors = [each for each in self._values.values() if isinstance(each, Value) and each.like is not None]
        self._rollers[key].end({each.number: each.shape for each in tensors if each.number is not None})
        self.checks[:] = [
            each for each in self.checks if each.number not in g.unusable
        ]  # the last step's stand for all
        return None

    def _bind(self, symbols: list[Any], value: Value) -> None:
        for axis, symbol in enumerate(symbols):
            if symbol is not None and symbol not in self.t.symbols:
                self.t.symbols[symbol] = self.t.number(self.t("gather", self.t("shape", value), axis, 0))

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:  # a view of something that has been written to since
            self._values[node] = self._viewed(node, self._value(_source(node)))
        return self._values[node]

    def _operand(self, node: fx.Node, *, any_shape: bool = False) -> Any:
        """What an operator is given for a node. A tensor has the captured shape, or else the call is refused."""
        result, note = node.meta.get("val"), node.meta.get(NOTE)
        if not tensors_in(result):
            return expression(result)
        value = self._value(node)
        if (
            any_shape
            or node in self._sure
            or not (note and note.doubtful)
            or value.constant is not None
            or value.lengths
        ):
            return value
        wanted = value.shape + [2] * value.like.is_complex()
        t, rank, shape = self.t, len(wanted), self.t("shape", value)
        found = t("slice", t("concatenate", 0, shape, [-1] * (rank + 1)), [0], [rank + 1], None, None)
        reason = f"for these sizes of its inputs, the module was not captured with what {note.origin} gives at "
        checked = t("subtract", t("equal", found, [*wanted, -1]), 1)
        self._sure.add(node)
        self._values[node] = t.require(value, checked, f"{reason}{note.where}: a result of shape", shape)
        return self._values[node]

    def _computed(self, node: Any, first: Value | None = None) -> Any:
        """With `first`, in place of its first argument."""
        name, result, note = name_of(node.target), node.meta["val"], node.meta[NOTE]
        if node.target is operator.getitem:
            whole = self._value(node.args[0]) if first is None else self._computed(node.args[0], first)
            if (value := whole[node.args[1]]) is not None:
                return replace(value, like=result)
            return self._foreign(node, ((), {}), "the engine gives only its first result")
        any_shape = (name in ELEMENTWISE or name in ON_LAST_AXIS) and note.doubtful
        given = node.args[first is not None :], node.kwargs
        args, kwargs = fx.node.map_arg(given, lambda each: self._operand(each, any_shape=any_shape))
        args = args if first is None else (first, *args)
        values = [each for each in inputs_among((args, kwargs)) if isinstance(each, Value)]
        if name in READS_ONLY_SHAPES:  # nothing else would wait for their checks
            self.checks += [self._values[each] for each in node.all_input_nodes if each in self._sure]
        if not inputs_among((args, kwargs)) and _can_be_folded(node.target, name):
            return _folded(node.target, args, kwargs, result)
        self.t.result, self.t.builder.label = result, note.where
        try:
            tensors, left_out = (*tensors_in(result), *(value.like for value in values)), self._context.leaves_out
            is_complex = name in TRANSFORMS or any(each.dtype == torch.complex64 for each in tensors)
            table = TRANSLATIONS if not is_complex else {} if left_out & TRANSFORMS else OF_COMPLEX
            if name not in table or name in left_out:
                raise ValueError("the engine lacks it" + " for complex numbers" * is_complex)
            for each in tensors:
                if each.dtype not in (*DTYPES, torch.complex64):
                    raise ValueError(f"it works on {dtype_name(each)}, and the engine has {', '.join(DTYPES.values())}")
            lengths = self._packing(name, values, node)
            made = table[name](self.t, *args, **kwargs)
            if name in ("add", "sub", "mul", "pow") and result.dtype == torch.int32:
                made = self.t("to_int32", made)  # it wraps around
        except (ValueError, TypeError) as error:
            reason = str(error) if isinstance(error, ValueError) else "the engine lacks it with these arguments"
            return self._foreign(node, (args, kwargs), reason)
        if isinstance(made, list):
            return made
        kept = self.t.builder.constants.get(self.t.number(made))
        if kept is not None:
            return Value(None, torch.tensor(kept, dtype=result.dtype), result, made.name)
        is_same = bool(values) and made is values[0]
        return Value(self.t.number(made), None, result, "", lengths, is_same and made.zero_padded)

    def _packing(self, name: str, values: list[Value], node: fx.Node) -> Value | None:
        """The lengths of the packed sequence that the node works on, row by row."""
        padded = list(filter(_is_padded, values))
        if not padded or name in FOR_PACKED:
            return None
        others = [each for each in values if each not in padded and each.ndim >= padded[0].ndim]
        if name not in ROWWISE or others or len({self.t.number(each.lengths) for each in padded}) > 1:
            note = node.meta[NOTE]
            self._context.obstacles.append(
                f"{note.origin} at {note.where} reads the data of a packed sequence; pad it first"
            )
        return padded[0].lengths

    def _foreign(self, node: fx.Node, arguments: Any, reason: str) -> Any:
        result, note, g = node.meta["val"], node.meta[NOTE], self.t.builder
        tensors, obstacle = tensors_in(result), f"{note.origin} at {note.where}: {reason}"
        try:
            inputs = tuple(map(self.t.number, inputs_among(arguments)))
        except ValueError as error:
            self._context.obstacles.append(f"{note.origin} at {note.where}: {error}")
            inputs = ()
        made = g.add_node(Node("foreign", inputs, (), node.name), [each.is_floating_point() for each in tensors])
        self._context.foreign[made[0]] = Foreign(node.target, arguments, result, self._program.example, obstacle)
        values = [Value(number, like=like) for number, like in zip(made, tensors, strict=True)]
        return values[0] if isinstance(result, Tensor) else values

    def _is_to_come(self, node: fx.Node) -> bool:
        return node not in self._values and bool(tensors_in(node.meta.get("val")))

    def _viewed(self, node: fx.Node, source: Value) -> Any:
        return (
            replace(source, like=node.meta["val"]) if name_of(node.target) == "copy_" else self._computed(node, source)
        )

    def _write(self, target: Any, value: Value) -> None:
        """Through any chain of views, by putting the places of their owner's values through the same chain."""
        root, t = _owner(target), self.t
        whole = self._value(root)
        if _may_be_a_view(root) and any(self._is_to_come(each) for each in root.all_input_nodes[0].users):
            note = root.meta[NOTE]
            self._context.obstacles.append(
                f"it writes to what {note.origin} at {note.where} gives, which is a copy or a view as the sizes are"
            )

        def followed(node: fx.Node) -> Value:
            return every if node is root else self._viewed(node, followed(_source(node)))

        written = value
        if target is not root and not _is_padded(value):
            every = Value(t.number(places(t, whole)), like=whole.like)
            if t.number(at := followed(target)) != every.number:
                written = Value(t.number(put(t, whole, t.cast(at, real=False), value)))
        if (kept := t.builder.constants.get(t.number(written))) is not None:
            written = Value(None, torch.tensor(kept, dtype=whole.like.dtype), name=whole.name)
        if root.op == "get_attr" and (written.constant is None or not written.constant.equal(whole.constant)):
            self._context.obstacles.append(f"a call changes {whole.name or 'a tensor that it keeps'!r} in place")
        for view in self._views.get(root, ()):
            self._values.pop(view, None)
        self._values |= {root: replace(written, like=whole.like), target: value}


def _is_padded(value: Value) -> bool:
    return value.lengths is not None


def _may_be_a_view(node: Any) -> bool:
    return node.op == "call_function" and name_of(node.target) in ("contiguous", "reshape", "flatten")


def _has_effects(target: Any) -> bool:
    return target is not operator.getitem and compat.mutates(target)


def _can_be_folded(target: Any, name: str) -> bool:
    is_pure = (name == "detach_" or not compat.mutates(target)) and torch.Tag.nondeterministic_seeded not in target.tags
    return is_pure and not name.startswith("leanlstm.") and "empty" not in name


def _folded(target: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Any operator on constants is left to PyTorch."""
    names: list[str] = []

    def constant(each: Any) -> Any:
        if isinstance(each, Value):
            names.append(each.name)
        return each.constant if isinstance(each, Value) else each

    args, kwargs = fx.node.map_aggregate((args, kwargs), constant)
    made, name = target(*args, **kwargs), next(filter(None, names), "")
    return (
        Value(None, made, result, name)
        if isinstance(made, Tensor)
        else [Value(None, each, None, name) for each in made]
    )


def _source(node: Any) -> Any:
    """The node of which this one is a view, if it is one."""
    call = node.args[0] if node.target is operator.getitem else node
    first: Any = next(iter(call.args), None)
    own = node.meta.get("val")
    theirs = first.meta.get("val") if isinstance(first, fx.Node) else None
    if not (isinstance(own, Tensor) and isinstance(theirs, Tensor)):
        return None
    # Each use of a weight has a stand-in of its own, so memory tells nothing there.
    is_of_a_weight = first.op == "get_attr" and call.target.is_view
    return first if is_of_a_weight or compat.storage_id(own) == compat.storage_id(theirs) else None


def _owner(node: fx.Node) -> fx.Node:
    while (source := _source(node)) is not None:
        node = source
    return node
