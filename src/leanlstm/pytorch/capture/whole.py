"""A whole PyTorch model as a graph, with the trials that whatever is made of that must pass."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanlstm.calls.agreement import Trial, require_agreement, skips_work, unrounded
from leanlstm.calls.outputs import first_non_finite, non_finite_error
from leanlstm.core.arrays import Array
from leanlstm.core.maps.linear_map import is_same_layer
from leanlstm.core.text import escaped
from leanlstm.graph import Graph, Port
from leanlstm.pytorch.capture.aten import IN_ONNX, KNOWN
from leanlstm.pytorch.capture.importer import Choices, Importer
from leanlstm.pytorch.capture.loops import StepsDifferError, Unrolling
from leanlstm.pytorch.capture.nesting import Path, dotted, flattened
from leanlstm.pytorch.capture.operators import CAPTURED
from leanlstm.pytorch.capture.other_calls import disturbed, other_calls, other_lengths
from leanlstm.pytorch.capture.reader import ITEMS, Context, Foreign
from leanlstm.pytorch.capture.recording import Program, Settings, quietly, record
from leanlstm.pytorch.capture.shortening import MOST_CALLS, MOST_SHORTENINGS, SHORTENING, TooLongError, cut, limited
from leanlstm.pytorch.capture.signature import Signature, distinct
from leanlstm.pytorch.capture.state import STARTED, State, followed_axes, name_of, with_rows_of_inputs
from leanlstm.pytorch.capture.values import DTYPES, SharingBuilder, Value
from leanlstm.pytorch.capture.variables import Variables
from leanlstm.pytorch.convolutions import CONVOLUTIONS
from leanlstm.pytorch.copying import CPU, copy_model
from leanlstm.pytorch.obstacles import dtype_name, tensor_obstacle
from leanlstm.pytorch.patching.accelerator import Accelerator, Conversion
from leanlstm.pytorch.patching.classes import slip_in
from leanlstm.pytorch.patching.convert import current_part, uninstall
from leanlstm.pytorch.patching.fast_modules import accelerator_of, stock_class
from leanlstm.pytorch.samples import arrays_in, moved
from leanlstm.pytorch.side_effects import global_generators, seeded
from leanlstm.pytorch.stock import RECURRENT
from leanlstm.pytorch.survey import survey
from leanlstm.pytorch.weights import effective_weights, label, read_part
from leanlstm.runtime import PackedGraph

MOST_OBSTACLES = 40  # in a message
DRAWS = 64  # calls that must agree, of a model that draws from a generator of Python's or NumPy's


def checked_graph(
    model: Any, sample: Any, dynamic_shapes: Any = None
) -> tuple[Graph, dict[str, str], dict[str, Array]]:
    """For the engine, with its state and the sample as it takes it. Its maps keep their forms."""
    if sample is None:
        raise ValueError("a PyTorch model is captured, which takes a sample: Model(model, sample)")
    capture, graph = captured(model, sample, dynamic_shapes)
    for where, reason in capture.unrolling.reasons.items():
        steps = capture.unrolling.seen[where]
        warnings.warn(escaped(f"leanlstm: the loop at {where} keeps its {steps} steps, as {reason}"), stacklevel=4)
    return graph, capture.state, capture.whole_sample


def captured(model: Any, sample: Any, dynamic_shapes: Any) -> tuple["Capture", Graph]:
    """A capture calls the model a dozen times, so a long sample is cut. The graph must take it all the same."""
    length = None
    for _ in range(MOST_SHORTENINGS):
        try:
            capture = Capture(model, sample, dynamic_shapes, shortened=(length, MOST_CALLS))
            graph = capture.for_engine()
            if length is not None:
                PackedGraph.of(graph).run(capture.whole_sample)
        except TooLongError as error:
            length = error.length // SHORTENING
        except Exception:  # a model may refuse a short input in any way
            if length is None:
                raise
            break
        else:
            return capture, graph
    return (capture := Capture(model, sample, dynamic_shapes)), capture.for_engine()


class Capture:
    """
    Args:
        for_onnx: leave it to ONNX to run what the engine cannot, or not as well.
        most_operators: a call with more is not captured.
        shortened: a length for the sample's longest axes, and the most functions that a call of that may take.

    Attributes:
        graph: its parts are without their rounding, where a comparison can be strict.
        parts: those of the model's recurrent and converted layers, as they are stored.
        state: the input that each state output feeds.
        foreign: the calls that the engine cannot run, by the first output of their nodes.
        obstacles: all else that is in the way.
        weight_reads: by the name of each weight, the operators that read it. A converted layer counts as none.
        unrolling: what became of the model's Python loops.
    """

    def __init__(
        self,
        model: Any,
        sample: Any,
        dynamic_shapes: Any = None,
        *,
        for_onnx: bool = False,
        most_operators: float = math.inf,
        shortened: tuple[int | None, float] = (None, math.inf),
    ) -> None:
        copy = copy_model(model, remedy="export the module inside it", device=CPU)
        if not callable(copy):
            raise TypeError(f"this {type(model).__name__} cannot be called; export a module that it holds")
        found = survey(copy)
        for module in found.modules:
            module.training = False
        layers = {name: m for name, m in found.targets.items() if isinstance(m, RECURRENT) or accelerator_of(m)}
        for name, module in layers.items():
            if obstacle := tensor_obstacle(effective_weights(module).values()):
                raise ValueError(f"{label(name)} must be float32 on the CPU to be exported, and it has {obstacle}")
        # A convolution is captured by its weights, which then lead back to its stored form.
        convolutions = {name: layers.pop(name) for name in list(layers) if isinstance(layers[name], CONVOLUTIONS)}
        self._convolutions = [
            (read_part(module, effective_weights(module), name), current_part(module, name))
            for name, module in convolutions.items()
        ]
        self.parts = {name: current_part(module, name) for name, module in layers.items()}
        self._exact = {name: unrounded(part) for name, part in self.parts.items()}
        self._signature = Signature(copy, moved(sample, CPU))
        self._sample, self._open_axes = list(self._signature.inputs.values()), self._signature.open_axes(dynamic_shapes)
        self._sample, first = cut(self._sample, shortened[0]), list[Tensor]()

        def first_call() -> None:
            with limited(self._sample, shortened[1]):
                first.extend(self._plain_call(self._sample).values())

        with seeded():
            self._variables = Variables(copy, first_call)
        self._rounded = None if skips_work(self.parts.values()) or not for_onnx else _arrays(first)
        for module in convolutions.values():
            uninstall(module)
        for name, module in layers.items():
            slip_in(module, CAPTURED[stock_class(module)])
            vars(module)["_leanlstm"] = Accelerator(module, self._exact[name], name, Conversion(threads=1))

        self.unrolling = Unrolling()
        self._settings = Settings({*KNOWN, *ITEMS}, not for_onnx, most_operators, self._variables.code, self.unrolling)
        self._leaves_out = IN_ONNX if for_onnx else frozenset()
        self._outputs: dict[str, Tensor] = {}
        self._looped_axes: set[tuple[int, int]] = set()
        self.obstacles: list[str] = []
        self._carried: list[Path] = []
        self._is_outdated = self._has_every_way = False
        self._state: State
        with seeded():
            unsteady = self._try(sample)
            self._followed: dict[Path, dict[int, tuple[int, int]]] = {}
            self._capture()
            if self.unrolling.rolled and (flaw := self._flaw_of_loops()):
                self.unrolling.leave_all(flaw)
                self._capture()
        self._state.reset()
        self.obstacles += [] if self._carried else unsteady

    def _capture(self) -> None:
        """Again for each loop that turns out to need more care."""
        while True:
            try:
                self._carried = list(self._state.candidates)
                if self._carried:
                    self._find_state()
                if not self._carried and self._state.repeats:
                    self._state.start_afresh()
                self._is_outdated = True
                while self._is_outdated:
                    self._is_outdated = False
                    self._import(final=True)
            except StepsDifferError as error:
                self.unrolling.note(error)
            else:
                return

    def _flaw_of_loops(self) -> str | None:
        """Three steps do not show all that Python can do, so the loops are proved at other lengths."""
        if self.obstacles:
            return self.obstacles[0]
        if self.foreign:  # the engine refuses it either way
            return "ONNX Runtime runs a part of the model" if self._leaves_out else None
        self._state.reset()
        lengths = other_lengths(self._sample, self._looped_axes, max(self.unrolling.rolled.values()))
        trials = [self._trial("the sample", self._sample), *self._trials_of(lengths)]
        self._state.reset()
        try:
            require_agreement(self.graph, [trials[0], *(each._replace(may_refuse=True) for each in trials[1:])])
        except ValueError as error:
            return f"as one loop, {error}"
        return None

    def for_engine(self, *, thorough: bool = True) -> Graph:
        """Raises ValueError with all that is in the way. Unless `thorough`, it is tried on the sample alone."""
        ports = (*self.graph.inputs, *self.graph.outputs)
        kinds = ", ".join(DTYPES.values())
        lacking = [
            f"{port.name!r} is {port.dtype}, and the engine has {kinds}"
            for port in ports
            if port.dtype not in DTYPES.values()
        ]
        lacking += [each.obstacle for each in self.foreign.values()]
        try:
            refuse(self.obstacles + lacking)
            require_agreement(self.graph, self.trials() if thorough else [next(self.trials())])
        except ValueError as error:
            remedy = "leanlstm.optimize and leanlstm.accelerate leave what the engine lacks to PyTorch"
            raise ValueError(f"the model cannot run wholly in the engine, as {error}; {remedy}") from None
        found = self.graph.parts.items()
        stored = {name: own for name, part in found for plain, own in self._convolutions if is_same_layer(part, plain)}
        return self.graph.with_parts(stored | self.parts)

    @property
    def whole_sample(self) -> dict[str, Array]:
        """As the graph takes it."""
        given = _arrays([*self._signature.inputs.values(), *self._state.current(self._carried)])
        return {port.name: array for port, array in zip(self.graph.inputs, given, strict=True)}

    def trials(self) -> Iterator[Trial]:
        """One at a time, since outputs may be large. The calls follow each other, so any memory of them would show."""
        advice = f". A call changes {changed}" if (changed := self._state.changed_names) else ""
        self._state.reset()
        first = self._trial("the sample", self._sample)
        self._state.reset()  # the caller's own variables are among what a call changes
        yield first._replace(rounded=None if self._carried else self._rounded, advice=advice)
        if self._carried:
            self._call(self._sample)
            yield self._trial("a second call with the sample", self._sample)._replace(advice=advice)
        self._state.reset()
        others = other_calls(self._sample, self.graph.inputs[: len(self._sample)])
        for trial in self._trials_of([("other values", disturbed(self._sample))]):
            # A graph that lacks some ways is of use only if they are rare.
            yield trial._replace(advice=advice, may_refuse=self._has_every_way)
        yield from (trial._replace(advice=advice, may_refuse=True) for trial in self._trials_of(others))
        self._state.reset()

    def _trials_of(self, calls: Iterable[tuple[str, Sequence[Tensor]]]) -> Iterator[Trial]:
        for words, tensors in calls:
            try:
                trial = self._trial(words, tensors)
            except Exception:  # a model may refuse an input in any way, of which NaN is one
                continue
            if not any(torch.as_tensor(each).isnan().any() for each in trial.expected):
                yield trial

    def _trial(self, words: str, tensors: Sequence[Tensor]) -> Trial:
        given = _arrays([*tensors, *self._state.current(self._carried)])
        feeds = {port.name: array for port, array in zip(self.graph.inputs, given, strict=True)}
        return Trial(words, feeds, _arrays([*self._call(tensors).values(), *self._state.current(self._carried)]))

    def _call(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        with self._variables.in_place():
            if STARTED in self._carried:
                self._variables.values[STARTED[0]] = True
            return self._plain_call(tensors)

    def _plain_call(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        with quietly(), torch.inference_mode(False), torch.no_grad():
            return {name: each.clone() for name, each in self._signature([each.clone() for each in tensors]).items()}

    def _try(self, sample: Any) -> list[str]:
        """Finds the outputs and the state. Gives an obstacle, if calls with one sample do not all agree."""

        def call(other: bool) -> list[Tensor]:
            found = self._call(disturbed(self._sample) if other else self._sample)
            if not other and not self._outputs:
                self._outputs = found
            return list(found.values())

        generators = global_generators()[1:]
        self._state = State(self._variables.values, call)
        first = list(self._outputs.values())
        if (flaw := first_non_finite(arrays_in(sample))) is not None and any(each.isnan().any() for each in first):
            raise non_finite_error("the sample", flaw)
        draws = any(each.changed() for each in generators)
        if self._state.repeats and all(all(map(torch.equal, first, call(False))) for _ in range(DRAWS * draws)):
            return []
        changed = self._state.changed_names
        causes = f"what it keeps in {changed}, " * bool(changed) + "random numbers, or a state outside the module"
        return [f"its outputs for one sample change between calls, through {causes}"]

    def _find_state(self) -> None:
        """It is the candidates that reach an output, in this call or in a later one."""
        first_call = self._first_call()
        self._followed = dict(zip(self._carried, followed_axes(first_call, len(self._carried)), strict=True))
        results, sources, later_calls = self._import(final=False)
        inputs, outputs = len(self._sample), len(self._outputs)
        live: set[int] = set()
        while True:
            read = [*results[:outputs], *(results[outputs + at - inputs] for at in live)]
            if (found := {at for each in read for at in sources.get(each, ()) if at >= inputs}) == live:
                break
            live = found
        self._carried = [path for at, path in enumerate(self._carried, inputs) if at in live]
        places = [*range(outputs), *(outputs + at - inputs for at in live)]
        if later_calls and not self._state.starts_as_zeros(self._carried, (first_call, later_calls[0]), places):
            self._carried.append(self._state.add_flag())

    def _import(self, *, final: bool) -> tuple[list[int], Mapping[int, frozenset[int]], list[Program]]:
        """Gives the graph's results, the inputs that each value depends on, and the ways through the model."""
        state = [self._state.candidates[path] for path in self._carried]
        names = [
            *self._signature.inputs,
            *distinct(map(name_of, self._carried), [*self._signature.inputs, *self._outputs]),
        ]
        fed = names[len(self._sample) :]
        self.state = dict(zip(distinct((f"{name}_out" for name in fed), [*names, *self._outputs]), fed, strict=True))
        ports = [Port(name, dtype_name(each), None) for name, each in zip(names, self._sample + state, strict=True)]
        self._state.prepare()
        weights = {
            id(each): dotted(path)
            for path, each in flattened(self._signature.model, shared_once=True).items()
            if isinstance(each, Tensor)
        }
        context = Context(SharingBuilder(ports, self._exact), weights, self._leaves_out, {}, [])
        expected = [*self._outputs.values(), *state]
        importer = Importer(partial(self._record, context.obstacles, final), context, names, expected)
        followed = [self._followed.get(path, {}) for path in self._carried]
        carried = [
            with_rows_of_inputs(context.builder, at, each.shape, axes, names[at])
            for at, (each, axes) in enumerate(zip(state, followed, strict=True), len(self._sample))
        ]
        results = importer.results(list(map(Value, [*range(len(self._sample)), *carried])))
        outputs = [
            Port(name, dtype_name(each), (None,) * each.ndim)
            for name, each in zip([*self._outputs, *self.state], expected, strict=True)
        ]
        self.graph = context.builder.finish(outputs, results)
        kept = [node.outputs[0] for node in self.graph.body.walk() if node.op == "foreign"]
        self.foreign: dict[int, Foreign] = {value: context.foreign[value] for value in kept}
        self.obstacles, self._has_every_way = context.obstacles, importer.has_every_way
        self.weight_reads = Counter[str]()
        for program in importer.programs:
            read = [(node, weights[id(each)]) for node, each in program.constants.items() if id(each) in weights]
            self.weight_reads |= Counter(name for node, name in read for _ in node.users)
        if importer.programs:
            shapes = importer.shapes()
            self.obstacles += self._unkept_promises(names, shapes)
            self.graph = replace(
                self.graph, inputs=tuple(port._replace(shape=shape) for port, shape in zip(ports, shapes, strict=True))
            )
        return results, context.builder.sources, importer.programs

    def _first_call(self) -> Program:
        """Its results are the outputs, and the state that it leaves."""

        def function(tensors: list[Tensor]) -> list[Tensor]:
            self._state.install({})
            with self._variables.in_place():
                outputs = self._signature(tensors)
            return [*outputs.values(), *(each.clone() for each in self._state.current(self._carried))]

        self._state.reset()
        return record(function, self._sample, self._open_axes, (), self._settings)

    def _record(self, obstacles: list[str], final: bool, choices: Choices) -> Program:
        def function(tensors: list[Tensor]) -> list[Tensor]:
            given = tensors[len(self._sample) :]
            carried = dict(zip(self._carried, given, strict=True))
            has_started = bool(carried.pop(STARTED, True))  # this is the first choice, if there is the flag
            self._state.install(carried if has_started else {})
            with self._variables.in_place():
                outputs = self._signature(tensors[: len(self._sample)])
            after = self._state.current(carried) + [torch.ones_like(flag) for flag in given[len(carried) :]]
            for path, old, new in zip(self._carried, given, after, strict=True) if final else ():
                if old.shape != new.shape:
                    raise TypeError(f"its state {name_of(path)!r} changes its shape between calls")
            return [*outputs.values(), *after]

        state = [self._state.candidates[path] for path in self._carried]
        axes = [dict.fromkeys(self._followed.get(path, ()), torch.export.Dim.AUTO) for path in self._carried]
        self._state.prepare(first=STARTED in self._carried and choices[:1] == (False,))
        program = record(function, self._sample + state, self._open_axes + axes, choices, self._settings)
        self._looped_axes |= program.looped_axes
        names, hides_more = self._state.surprises()
        obstacles += [f"for some inputs a call changes {name!r}, which the sample does not show" for name in names]
        self._is_outdated |= hides_more
        return program

    def _unkept_promises(self, names: Sequence[str], shapes: Sequence[tuple[int | None, ...]]) -> list[str]:
        """Each axis that dynamic_shapes= demands open, and the model's code fixes."""
        lenient = (None, torch.export.Dim.AUTO, torch.export.Dim.STATIC)
        return [
            f"dynamic_shapes= leaves {name}.shape[{axis}] open, and the model's code fixes it at {shape[axis]}"
            for name, shape, axes in zip(names, shapes, self._open_axes, strict=False)
            for axis, given in (axes.items() if isinstance(axes, dict) else enumerate(axes or ()))
            if shape[axis] is not None and not isinstance(given, int) and given not in lenient
        ]


def refuse(obstacles: Sequence[str]) -> None:
    """Raises ValueError with them all, if there are any."""
    found = [escaped(each) for each in dict.fromkeys(obstacles)]
    if len(found) > MOST_OBSTACLES:
        found[MOST_OBSTACLES:] = [f"and {len(found) - MOST_OBSTACLES} more"]
    if found:
        raise ValueError("; ".join(found))


def _arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [each.detach().clone(memory_format=torch.contiguous_format).numpy() for each in tensors]
