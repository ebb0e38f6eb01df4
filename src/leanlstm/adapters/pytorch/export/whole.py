"""A whole PyTorch model as a graph, with the trials that whatever is made of that must pass."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leanlstm.adapters.agreement import Trial, require_agreement, skips_work, unrounded
from leanlstm.adapters.other_values import other_values
from leanlstm.adapters.outputs import first_non_finite, non_finite_error
from leanlstm.adapters.pytorch.copying import CPU, copy_model
from leanlstm.adapters.pytorch.export.aten import IN_ONNX, TRANSLATIONS
from leanlstm.adapters.pytorch.export.importer import Choices, Importer
from leanlstm.adapters.pytorch.export.nesting import Path, dotted, flattened
from leanlstm.adapters.pytorch.export.operators import CAPTURED
from leanlstm.adapters.pytorch.export.reader import ITEMS, Context, Foreign
from leanlstm.adapters.pytorch.export.recording import Program, Settings, quietly, record
from leanlstm.adapters.pytorch.export.signature import Signature, distinct
from leanlstm.adapters.pytorch.export.state import State, followed_axes, with_rows_of_inputs
from leanlstm.adapters.pytorch.export.values import DTYPES, SharingBuilder, Value
from leanlstm.adapters.pytorch.obstacles import dtype_name, tensor_obstacle
from leanlstm.adapters.pytorch.patching.accelerator import Accelerator, Conversion
from leanlstm.adapters.pytorch.patching.classes import slip_in
from leanlstm.adapters.pytorch.patching.convert import current_part
from leanlstm.adapters.pytorch.patching.fast_modules import accelerator_of, stock_class
from leanlstm.adapters.pytorch.samples import arrays_in, moved
from leanlstm.adapters.pytorch.side_effects import Memory, global_generators, seeded
from leanlstm.adapters.pytorch.stock import RECURRENT
from leanlstm.adapters.pytorch.survey import survey
from leanlstm.adapters.pytorch.weights import effective_weights, label
from leanlstm.core.arrays import Array
from leanlstm.core.graph import Graph, Port
from leanlstm.core.text import escaped

MOST_SHOWN = 8  # values of an input in a message
MOST_OBSTACLES = 40  # in a message
DRAWS = 64  # calls that must agree, of a model that draws from a generator of Python's or NumPy's


def checked_graph(model: Any, sample: Any, dynamic_shapes: Any = None) -> tuple[Graph, dict[str, str]]:
    """For the engine, with its state. Its maps keep their forms."""
    if sample is None:
        raise ValueError("a PyTorch model is captured, which takes a sample: Model(model, sample)")
    capture = Capture(model, sample, dynamic_shapes)
    return capture.for_engine(), capture.state


class Capture:
    """
    Args:
        for_onnx: leave it to ONNX to run what the engine cannot, or not as well.
        most_operators: a call with more is not captured.

    Attributes:
        graph: its parts are without their rounding, where a comparison can be strict.
        parts: those of the model's recurrent and converted layers, as they are stored.
        state: the input that each state output feeds.
        foreign: the calls that the engine cannot run, by the first output of their nodes.
        obstacles: all else that is in the way.
    """

    def __init__(
        self,
        model: Any,
        sample: Any,
        dynamic_shapes: Any = None,
        *,
        for_onnx: bool = False,
        most_operators: float = math.inf,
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
        self.parts = {name: current_part(module, name) for name, module in layers.items()}
        self._exact = {name: unrounded(part) for name, part in self.parts.items()}
        self._signature = Signature(copy, moved(sample, CPU))
        self._sample, self._open_axes = list(self._signature.inputs.values()), self._signature.open_axes(dynamic_shapes)
        self._rounded = None if skips_work(self.parts.values()) or not for_onnx else self._first_outputs()
        for name, module in layers.items():
            slip_in(module, CAPTURED[stock_class(module)])
            vars(module)["_leanlstm"] = Accelerator(module, self._exact[name], name, Conversion(threads=1))

        self._settings = Settings({*TRANSLATIONS, *ITEMS}, not for_onnx, most_operators, {})
        self._leaves_out = IN_ONNX if for_onnx else frozenset()
        self._outputs: dict[str, Tensor] = {}
        self.obstacles: list[str] = []
        self._state: State
        with seeded():
            unsteady = self._try(sample)
            self._carried: list[Path] = list(self._state.candidates)
            if self._carried:
                followed = followed_axes(self._first_call(), len(self._carried))
                self._followed = dict(zip(self._carried, followed, strict=True))
                self._carried = self._live_state()
            self._import(final=True)
        self.obstacles += unsteady if not self._carried else self._state_obstacles()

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
        return self.graph.with_parts(self.parts)

    def trials(self) -> Iterator[Trial]:
        """One at a time, since outputs may be large. The calls follow each other, so any memory of them would show."""
        changed = self._state.changed_names
        advice = f". A call changes {changed}; keep a state in tensors that start as zeros or None" if changed else ""
        self._state.reset()
        yield self._trial("the sample", self._sample)._replace(
            rounded=None if self._carried else self._rounded, advice=advice
        )
        if self._carried:
            yield self._trial("a second call with the sample", self._sample)._replace(advice=advice)
        self._state.reset()
        for words, tensors in self._other_calls():
            try:
                trial = self._trial(words, tensors)
            except Exception:  # a model may refuse an input in any way, of which NaN is one
                continue
            if not any(torch.as_tensor(each).isnan().any() for each in trial.expected):
                yield trial._replace(advice=advice, may_refuse=True)

    def _other_calls(self) -> Iterator[tuple[str, list[Tensor]]]:
        yield "other values", _disturbed(self._sample)
        ports = self.graph.inputs[: len(self._sample)]
        for change in (2, -1):
            resized = [_resized(each, port, change) for each, port in zip(self._sample, ports, strict=True)]
            shapes = ", ".join(
                f"{port.name} of shape {tuple(each.shape)}" for each, port in zip(resized, ports, strict=True)
            )
            yield shapes, resized
            for place, port in enumerate(ports) if change > 0 else ():
                for values in other_values(resized[place].numpy()):
                    shown = (
                        f"{port.name} = {values.tolist()}"
                        if values.size <= MOST_SHOWN
                        else f"other values of {port.name}"
                    )
                    yield f"{shown}, with {shapes}", [*resized[:place], torch.from_numpy(values), *resized[place + 1 :]]
        yield "the sample, after other calls", self._sample

    def _trial(self, words: str, tensors: Sequence[Tensor]) -> Trial:
        given = _arrays([*tensors, *self._state.current(self._carried)])
        feeds = {port.name: array for port, array in zip(self.graph.inputs, given, strict=True)}
        return Trial(words, feeds, _arrays([*self._call(tensors).values(), *self._state.current(self._carried)]))

    def _call(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        with quietly(), torch.inference_mode(False), torch.no_grad():
            return {name: each.clone() for name, each in self._signature([each.clone() for each in tensors]).items()}

    def _first_outputs(self) -> list[Array]:
        """With all its rounding. The model is left as it was."""
        memory = Memory(self._signature.model)
        outputs = _arrays(list(self._call(self._sample).values()))
        memory.recall(thorough=True)
        return outputs

    def _try(self, sample: Any) -> list[str]:
        """Finds the outputs and the state. Gives an obstacle, if calls with one sample do not all agree."""

        def call(disturbed: bool) -> list[Tensor]:
            found = self._call(_disturbed(self._sample) if disturbed else self._sample)
            if not disturbed and not self._outputs:
                self._outputs = found
            return list(found.values())

        generators = global_generators()[1:]
        self._state = State(self._signature.model, call)
        first = list(self._outputs.values())
        if (flaw := first_non_finite(arrays_in(sample))) is not None and any(each.isnan().any() for each in first):
            raise non_finite_error("the sample", flaw)
        draws = any(each.changed() for each in generators)
        if self._state.repeats and all(all(map(torch.equal, first, call(False))) for _ in range(DRAWS * draws)):
            return []
        changed = self._state.changed_names
        causes = f"what it keeps in {changed}, " * bool(changed) + "random numbers, or a state outside the module"
        return [f"its outputs for one sample change between calls, through {causes}"]

    def _live_state(self) -> list[Path]:
        """The candidates that reach an output, in this call or in a later one."""
        results, sources = self._import(final=False)
        inputs, outputs = len(self._sample), len(self._outputs)
        live: set[int] = set()
        while True:
            read = [*results[:outputs], *(results[outputs + at - inputs] for at in live)]
            if (found := {at for each in read for at in sources.get(each, ()) if at >= inputs}) == live:
                return [path for at, path in enumerate(self._carried, inputs) if at in live or self.obstacles]
            live = found

    def _state_obstacles(self) -> list[str]:
        names = [repr(dotted(path)) for path in self._carried if not self._state.starts_at_zero(path)]
        if self.obstacles:
            return [f"a call changes {', '.join(repr(dotted(path)) for path in self._carried)}, which is its state"]
        return [f"its state {', '.join(names)} must start as zeros or None, as a stream's does; reset it first"] * bool(
            names
        )

    def _import(self, *, final: bool) -> tuple[list[int], Mapping[int, frozenset[int]]]:
        """Gives the graph's results, and the inputs that each value depends on."""
        state = [self._state.candidates[path] for path in self._carried]
        names = [
            *self._signature.inputs,
            *distinct(map(dotted, self._carried), [*self._signature.inputs, *self._outputs]),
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
        followed = [self._followed[path] for path in self._carried]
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
        self.obstacles = context.obstacles
        if importer.programs:
            shapes = importer.shapes()
            self.obstacles += self._unkept_promises(names, shapes)
            self.graph = replace(
                self.graph, inputs=tuple(port._replace(shape=shape) for port, shape in zip(ports, shapes, strict=True))
            )
        return results, context.builder.sources

    def _first_call(self) -> Program:
        """Its results are the state that it leaves."""

        def function(tensors: list[Tensor]) -> list[Tensor]:
            self._state.install({})
            self._signature(tensors)
            return [each.clone() for each in self._state.current(self._carried)]

        return self._recorded(self._state.reset, function, self._sample, self._open_axes, ())

    def _recorded(self, prepare: Callable[[], None], *arguments: Any) -> Program:
        """Python's own `len` fixes a size, so code that turns out to call it is given ours, and runs again."""
        known = -1
        while known < (known := len(self._settings.callers_of_len)):
            prepare()
            program = record(*arguments, settings=self._settings)  # type: ignore[misc]
        return program

    def _record(self, obstacles: list[str], final: bool, choices: Choices) -> Program:
        def function(tensors: list[Tensor]) -> list[Tensor]:
            given = tensors[len(self._sample) :]
            self._state.install(dict(zip(self._carried, given, strict=True)))
            outputs = self._signature(tensors[: len(self._sample)])
            after = self._state.current(self._carried)
            for path, old, new in zip(self._carried, given, after, strict=True) if final else ():
                if old.shape != new.shape:
                    raise TypeError(f"its state {dotted(path)!r} changes its shape between calls")
            return [*outputs.values(), *after]

        state = [self._state.candidates[path] for path in self._carried]
        axes = [dict.fromkeys(self._followed[path], torch.export.Dim.AUTO) for path in self._carried]
        program = self._recorded(self._state.prepare, function, self._sample + state, self._open_axes + axes, choices)
        obstacles += [
            f"for some inputs a call changes {name!r}, which the sample does not show"
            for name in self._state.surprises()
        ]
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


def _disturbed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Other values, even for a sample of zeros. Whole numbers only change places, so that they stay valid."""
    generator = torch.Generator().manual_seed(0)
    return [
        each + torch.rand(each.shape, generator=generator, dtype=each.dtype)
        if each.is_floating_point()
        else each.roll(1, -1)
        if each.ndim > 1
        else each
        for each in tensors
    ]


def _resized(tensor: Tensor, port: Port, change: int) -> Tensor:
    """With its own values in their order, so that tokens stay valid and sorted lengths sorted."""
    for axis, (size, fixed) in enumerate(zip(tensor.shape, port.shape or (), strict=True)):
        if fixed is None and size and size + change > 0:
            tensor = tensor.index_select(axis, torch.arange(size + change) * size // (size + change))
    return tensor
