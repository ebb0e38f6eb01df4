"""A PyTorch model as a search sees it: named parts to exchange, and calls that can be compared and timed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import nn

from leanlstm.calls.call import KEPT_PACKED, LARGEST_EMBEDDING, Call
from leanlstm.calls.outputs import Outputs
from leanlstm.calls.ways import OtherWays
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.embedded import EmbeddedNetwork, rows_of, without_embedding
from leanlstm.core.patterns import Patterns, listed
from leanlstm.graph import Graph
from leanlstm.nn.train.batches import EndlessBatches
from leanlstm.nn.train.fine_tuning import Trainer
from leanlstm.nn.train.on_device import ModelOnDevice, usable_device
from leanlstm.pytorch import compat, samples
from leanlstm.pytorch.convolutions import CONVOLUTIONS
from leanlstm.pytorch.copying import CPU, copy_model, device_of
from leanlstm.pytorch.embeddings import Embeddings, give_rows
from leanlstm.pytorch.entry_points import EntryPoints
from leanlstm.pytorch.factored import Factored
from leanlstm.pytorch.obstacles import tensor_obstacle
from leanlstm.pytorch.patching.accelerator import Conversion
from leanlstm.pytorch.patching.classes import slip_in
from leanlstm.pytorch.patching.convert import Snapshot, all_or_nothing, install, restore, uninstall
from leanlstm.pytorch.patching.dropped_layers import spare_layers
from leanlstm.pytorch.patching.no_ops import SHORTCUTS, take_shortcuts
from leanlstm.pytorch.side_effects import Memory, seeded
from leanlstm.pytorch.stock import RECURRENT
from leanlstm.pytorch.survey import Survey, survey
from leanlstm.pytorch.tapping import recording_outputs, tapped
from leanlstm.pytorch.traversal import find_modules
from leanlstm.pytorch.weights import effective_weights, label, read_part, to_array
from leanlstm.search.hosts.module import ModuleHost
from leanlstm.search.hosts.whole_model import WholeModel

T = TypeVar("T")


class TorchHost(ModuleHost):
    """Trials run on a copy of the model or, with `inplace`, on the model itself until `close` puts it back.

    Attributes:
        name: What the result calls the model.
        parts: The float32 originals, by module name.
        small_parts: Likewise for the linear layers that are worth taking only because they may read a narrowed layer.
        computed: The parts with a weight that is no plain parameter, and so could not be padded with zeros.
        fixed_depth: The parts whose modules cannot do without a layer.
        other_ways: What could show the parts' values beside the calls that are checked.
        free_embeddings: The rows of those that a network may bring along in another state, by module name.
        answers: Some of the rows that the model gave in the latest `evaluate`, if that called it.
        skipped: The modules that are left alone, each with the reason.
        model: The working model, in eval mode. It computes with the parts last given to `use`.
        remembers: Whether a call changes what the next one gives, as `first_call` found.
        longest_stream: The most calls through which such a state has been carried.
        whole: Whether all of a result runs in the engine, and not only its parts.
        gains_only_as_a_model: Whether `finish` gives the original, and the times are those of a Model.
        notes: What the user should know of how the model is run, once `first_call` is made.
    """

    whole = gains_only_as_a_model = False

    def __init__(
        self,
        model: Any,
        *,
        call: Callable[[Any, Any], Any] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        threads: int = 1,
        inplace: bool = False,
        device: Any = None,
    ) -> None:
        super().__init__(call, threads)
        if any(map(spare_layers, find_modules(model))):
            if inplace:
                raise ValueError("some of this model's layers were dropped; pass leanlstm.restore(model) in its place")
            model = restore(model, inplace=False)
        self.name, home = type(model).__name__, device_of(model)
        self._device = home if device is None else usable_device(device)
        if home != CPU:
            if inplace:
                raise ValueError(f"the result runs on the CPU, so inplace=True does not go with a model on {home}")
            model = copy_model(model, remedy="move it to the CPU first", device=CPU)
        self._whole: WholeModel | None = None
        self._original, self._inplace = model, inplace
        self.model = model if inplace else copy_model(model)
        # Each is read twice, and may be an iterator.
        include, exclude = (None if each is None else listed(each) for each in (include, exclude))
        usual = _float32_only(survey(self.model, include, exclude, convolutions=True))
        usual.require_lstm()
        found = self._survey = _with_small_readers(
            usual, _float32_only(survey(self.model, include, exclude, least_linear=1, convolutions=True))
        )
        if call is None and not callable(self.model):
            raise TypeError(f"a {type(model).__name__} cannot be called; pass call=, a function of (model, sample)")
        self.skipped: dict[str, str] = usual.skipped
        parts = {name: read_part(module, effective_weights(module), name) for name, module in found.targets.items()}
        self.parts: dict[str, Part] = {name: part for name, part in parts.items() if name in usual.targets}
        self.small_parts: dict[str, Part] = {name: part for name, part in parts.items() if name not in usual.targets}

        self.computed = {
            name
            for name, m in found.targets.items()
            if any(compat.parameters(m).get(key) is None for key in effective_weights(m))
        }

        self.fixed_depth = self.computed | {name for name, m in found.targets.items() if isinstance(m, Factored)}

        self.other_ways, self._evaluated = OtherWays(), False
        self._entry_points = EntryPoints(self.model, found, self.other_ways)

        self._embeddings = Embeddings(found, include, exclude)
        self.free_embeddings = self._embeddings.rows

        self._as_given = [Snapshot(module) for module in found.targets.values()]
        self._given_memory = Memory(model) if inplace else None
        self._modes = {module: module.training for module in found.modules}
        self._conversion = Conversion(threads)
        self._in_use: dict[str, Part] = {}
        self._installed: dict[str, dict[Part, Snapshot]] = {name: {} for name in found.targets}
        self._idle = [module for module in found.modules if type(module) in SHORTCUTS]
        self._closed = self._has_shortcuts = False
        try:
            for module in found.modules:
                module.eval()
            for module in found.targets.values():
                uninstall(module)
            self._memory = Memory(self.model, [*found.targets.values(), *self._embeddings.modules.values()])
            self._stock = {name: Snapshot(module) for name, module in found.targets.items()}
        except BaseException:
            self.close()
            raise

    def first_call(self, sample: Any) -> dict[str, list[Call]]:
        """As `capture`. If the model has changed itself, a second call shows whether it `remembers`."""
        with self._equal_conditions(), torch.no_grad():
            with tapped(self._survey.targets) as calls, self._entry_points.watching():
                first = self.arrays(self._bind(samples.private_copy(sample))())
            if self._memory.changes():
                try:
                    with seeded():
                        second = self.arrays(self._bind(samples.private_copy(sample))())
                except Exception:
                    second = {}
                self.remembers = not _are_equal(first, second)
                if not self.remembers:
                    self._entry_points.note_leftovers()
        return calls

    def unprepared(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        """Those that `use` would have to pack."""
        return {name: part for name, part in parts.items() if part not in self._installed.get(name, ())}

    def use(self, parts: Mapping[str, Part]) -> None:
        """Makes the working model compute with exactly `parts`; the modules that it does not name are stock."""
        self._check_names(parts)
        self._recall()
        self._set_shortcuts(bool(parts))
        self._embeddings.use(parts)
        for name, module in self._survey.targets.items():
            part = parts.get(name)
            if part is self._in_use.get(name):
                continue
            self._stock[name].put_back()
            self._in_use.pop(name, None)
            if part is None:
                continue
            recent = self._installed[name]
            if part in recent:
                recent[part] = recent.pop(part)
                recent[part].put_back()
            else:
                with all_or_nothing([module]):
                    install(module, without_embedding(part), name, self._survey.ties, self._conversion)
                recent[part] = Snapshot(module)
                if len(recent) > KEPT_PACKED:
                    del recent[next(iter(recent))]
            self._in_use[name] = part

    use_as_result = use  # the working model is always just what `finish` would make

    def evaluate(self, function: Callable[[Any], T]) -> T:
        """`function(model)`, under those same conditions."""
        watching = nullcontext() if self._evaluated else self._entry_points.watching()
        self.answers, self._evaluated = (), True
        with self._equal_conditions(thorough=True), recording_outputs(self.model) as answers, watching:
            result = function(self.model)
        self.answers = answers
        return result

    def capture(self, sample: Any) -> dict[str, list[Call]]:
        with self._equal_conditions(), torch.no_grad(), tapped(self._survey.targets) as calls:
            self._run(sample)
        return calls

    def edges(self, sample: Any) -> tuple[Graph, dict[int, Array]] | None:
        """The graph that `take_graph` made of that sample, with its values. None if it hides some of the model's work.

        A graph has no edge for an output that is no tensor, for a call that it has folded into a constant, or for a
        weight that the model's code reads itself.
        """
        if (whole := self._whole) is None or len(self.arrays(self.output(sample))) != len(whole.graph.outputs):
            return None
        nodes = Counter(node.part for node in whole.graph.body.walk())
        if any(len(calls) != nodes[name] for name, calls in self.capture(sample).items()):
            return None
        if any(self._is_read_by_other_code(weight, reads) for weight, reads in whole.weight_reads.items()):
            return None
        return whole.graph, whole.values()

    def take_graph(self, sample: Any) -> bool:
        """Captures the whole model on that sample if it can, for `edges` and `timed_whole`."""
        if self._call is None and not self.remembers:
            self.use(self.parts | self.small_parts)
            with self._equal_conditions():
                self._whole = WholeModel.captured(self.model, sample, self._threads)
        return self._whole is not None

    def timed_whole(self, parts: Mapping[str, Part]) -> Callable[[], object] | None:
        """A call of the `Model` that the user could make of those parts, if there is such."""
        if self._whole is None:
            return None
        # The graph holds the original rows, and skips their lookup only for a table of just those.
        embedded = {name: part for name, part in parts.items() if isinstance(part, EmbeddedNetwork)}
        alike = {name: part.with_tables_of(self.free_embeddings[part.embedding]) for name, part in embedded.items()}
        return self._whole.call_with({**parts, **alike})

    def embeddings(self) -> list[Array]:
        """The rows of every embedding in the model."""
        self.use({})
        found = [module.weight for module in self._survey.modules if isinstance(module, nn.Embedding)]
        return [to_array(weight) for weight in found if weight.numel() <= LARGEST_EMBEDDING and not weight.is_meta]

    def trainer(
        self,
        inputs: list[Any],
        train: Iterable[Any] | None,
        loss: Callable[[Any, Any], Any] | None,
        seed: int,
        *,
        scored: bool,
    ) -> Trainer:
        """Fine-tunes parts on `train` or, without it, on the unlabelled `inputs`."""
        batches, on_device = EndlessBatches(inputs, train, seed, labelled=loss is not None), None
        if self._device != CPU and (inputs or train is not None):
            self.use({})
            on_device = ModelOnDevice(self.model, self._call, self._device, batches.take()[0])
        return Trainer(self, self._survey.targets | self._embeddings.modules, batches, loss, scored, on_device)

    def finish(self, parts: Mapping[str, Part]) -> Any:
        """The user's model, or a copy, in the modes it came in and with `parts`. With `inplace`, trials end here."""
        self._check_names(parts)
        if self._inplace:
            self.close()
        model = self._original if self._inplace else copy_model(self._original)
        found = survey(model)
        modules = {name: found.by_name[name] for name in self._survey.targets}
        conversion = Conversion(self._threads, checked=True)
        with all_or_nothing(modules.values()):
            for name, module in modules.items():
                if name in parts:
                    install(module, without_embedding(parts[name]), name, found.ties, conversion)
                else:
                    uninstall(module)
        for name, rows in rows_of(parts).items():
            give_rows(found.by_name[name], rows)
        take_shortcuts(found.modules if parts else ())
        self._entry_points.guard(found, parts)
        return model

    def close(self) -> None:
        """Ends the trials. With `inplace` the model is again as it was given, unless `finish` came first."""
        if self._closed:
            return
        self._closed = True
        self._installed.clear()
        self._set_shortcuts(False)
        self._embeddings.use({})
        if self._given_memory is not None:
            for snapshot in self._as_given:
                snapshot.put_back()
            self._given_memory.recall(thorough=True)
            for module, training in self._modes.items():  # a scripted module keeps its mode out of Memory's sight
                module.training = training

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_read_by_other_code(self, weight: str, reads: int) -> bool:
        """Whether a search may change it, and more operators read it than its own embedding or convolution."""
        owners = {name.rpartition(".")[0] for name in (weight, self._survey.ties.get(weight, weight))}
        own = sum(isinstance(self._survey.by_name.get(name), (nn.Embedding, *CONVOLUTIONS)) for name in owners)
        return reads > own and not owners.isdisjoint(self._survey.targets | self._embeddings.modules)

    def _check_names(self, parts: Mapping[str, Part]) -> None:
        if unknown := [name for name in parts if name not in self._survey.targets]:
            raise ValueError(f"the model has no part {unknown[0]!r}; its parts are {', '.join(map(label, self.parts))}")

    def _recall(self) -> None:
        if self._closed:
            raise RuntimeError("this host is closed")
        self._memory.recall()

    def _set_shortcuts(self, wanted: bool) -> None:
        if wanted and not self._has_shortcuts:
            take_shortcuts(self._idle)
        for module in self._idle if self._has_shortcuts and not wanted else ():
            slip_in(module, None)
        self._has_shortcuts = wanted


def _are_equal(one: Outputs, other: Outputs) -> bool:
    return one.keys() == other.keys() and all(
        np.array_equal(array, other[name], equal_nan=array.dtype.kind == "f") for name, array in one.items()
    )


def _with_small_readers(usual: Survey, generous: Survey) -> Survey:
    """Adds the linear layers that take at least as many inputs as some recurrent layer puts out."""
    recurrent: list[Any] = [module for module in usual.targets.values() if isinstance(module, RECURRENT)]
    widths = {module.hidden_size * (1 + getattr(module, "bidirectional", False)) for module in recurrent}
    linear: dict[str, Any] = generous.targets
    targets = {name: m for name, m in linear.items() if name in usual.targets or m.in_features >= min(widths)}
    return replace(usual, targets=targets)


def _float32_only(found: Survey) -> Survey:
    """Leaves out the modules that would run in PyTorch's operators whatever was chosen for them."""
    targets: dict[str, nn.Module] = {}
    skipped = dict(found.skipped)
    for name, module in found.targets.items():
        if obstacle := tensor_obstacle(effective_weights(module).values()):
            skipped[name] = f"the engine does not run {obstacle}; pass model.float().cpu()"
        else:
            targets[name] = module
    return Survey(found.modules, targets, skipped, found.ties)
