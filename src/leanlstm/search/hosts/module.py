"""What the hosts of PyTorch models share: calls under equal conditions, which can be compared and timed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import torch

from leanlstm.calls.call import Call
from leanlstm.calls.outputs import Outputs
from leanlstm.core.arrays import Array
from leanlstm.machine import changing
from leanlstm.pytorch import compat, samples
from leanlstm.pytorch.copying import CPU, detached_copy
from leanlstm.pytorch.readings import FORMS, Reading, SampleError, readings, with_batch_axis
from leanlstm.pytorch.side_effects import Memory, global_generators, seeded

T = TypeVar("T")


class ModuleHost(ABC):
    """See `TorchHost` for the attributes. `_memory` is of the working model as each trial is to find it."""

    model: Any
    notes: Sequence[str] = ()
    answers: Sequence[Array] = ()
    remembers, longest_stream = False, 0
    _memory: Memory

    def __init__(self, call: Callable[[Any, Any], Any] | None, threads: int) -> None:
        if call is not None and not callable(call):
            raise TypeError(f"call= must be a function of (model, sample), not {type(call).__name__}")
        self._call, self._threads = call, threads
        self._streamed: int | None = None  # calls since the state was put back, while it is being carried

    @abstractmethod
    def capture(self, sample: Any) -> dict[str, list[Call]]:
        """What reached each part during `sample`, in order. A part that was never called has an empty list."""

    def output(self, sample: Any) -> Any:
        """What the model returns for `sample`, under the same conditions as in every other trial."""
        with torch.no_grad(), self.calling(sample) as output:
            return samples.private_copy(output)

    def arrays(self, value: Any) -> Outputs:
        """Those in an output or a sample."""
        return samples.arrays_in(value)

    def with_arrays(self, sample: Any, arrays: Outputs) -> Any:
        """A copy of the sample that has these in place of some of its own `arrays`."""
        own = {path: leaf for path, leaf in samples.leaves(sample) if path in arrays}
        return detached_copy(sample, {id(leaf): _like(leaf, arrays[path]) for path, leaf in own.items()})

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Inside, a model that `remembers` keeps its state from each call of `output` or `capture` to the next."""
        self._recall()
        self._streamed = 0 if self.remembers else None
        try:
            yield
        finally:
            self._streamed = None
            self._memory.recall()

    @contextmanager
    def calling(self, sample: Any, within: AbstractContextManager[None] | None = None) -> Iterator[Any]:
        """The model's output, with its graph if gradients are enabled. What the model changed is put back on exit."""
        with self._equal_conditions(), within or nullcontext():
            yield self._run(samples.moved(sample, CPU))

    def timed(self, sample: Any) -> Callable[[], object]:
        """A call of the working model, with whichever parts are in use when it is made, and as little else as can be.

        One trial shows what the model changes: its input, what it remembers, the global random generators.
        Only those are renewed for each call.
        """
        probe = samples.private_copy(sample)
        with self._equal_conditions(), torch.no_grad():
            input_memory, generators = Memory(probe), global_generators()
            self._bind(probe)()
            changes_input = bool(input_memory.changes())
            remembered = self._memory.changes()
            draws = any(generator.changed() for generator in generators)

        sample = samples.private_copy(sample)
        run = self._bind(sample)
        is_enabled, set_enabled = torch.is_grad_enabled, compat.set_grad_enabled

        def plain(run: Callable[[], object] = run) -> object:
            enabled = is_enabled()
            set_enabled(False)  # torch.no_grad itself would take as long as a step of a small network
            try:
                return run()
            finally:
                set_enabled(enabled)

        def renewed() -> object:
            for record in remembered:
                record.put_back()
            call = self._bind(samples.private_copy(sample)) if changes_input else run
            if not draws:
                return plain(call)
            with seeded():
                return plain(call)

        return changing(renewed if changes_input or remembered or draws else plain, _views(sample))

    def reading(self, sample: Any, *, is_a_row: bool) -> Callable[[Any], Any]:
        """What makes inputs of samples like this one. Only if the model does not take it as it is, is it changed."""
        is_tensor = isinstance(sample, torch.Tensor)
        if self._call is not None or (is_tensor and not is_a_row):
            return lambda each: each
        failure: Exception | None = None
        try:
            self.capture(self.keep(sample))
            return lambda each: each
        except Exception as error:
            failure = error
        if is_a_row:  # the batch is the axis that leaves the layers the most steps
            chosen = max(with_batch_axis(sample), key=lambda each: self._steps_under(each, sample))
            options: Iterable[Reading] = [chosen]
        else:
            options = readings(self.model, sample)
        for option in options:
            if self._steps_under(option, sample):
                self.notes = [f"Each sample {option.meaning}."]
                return option.apply
        problem = f"a {type(sample).__name__} ({type(failure).__name__}: {failure})"
        raise SampleError(f"the model does not take the first sample, {problem}; {FORMS}") from failure

    def _steps_under(self, reading: Reading, sample: Any) -> int:
        """That the recurrent layers take; none if the model fails."""
        try:
            calls = self.capture(self.keep(reading.apply(sample)))
        except Exception:
            return 0
        return sum(len(call.x) for own in calls.values() for call in own if call.x.ndim == 3)

    def check_sample(self, sample: Any, label: str) -> None:  # noqa: B027
        """Only the model itself knows what it takes."""

    def keep(self, sample: Any) -> Any:
        """A copy on the CPU that nothing else can change."""
        return samples.moved(samples.private_copy(sample), CPU)

    def size(self, sample: Any) -> int:
        """How many elements the sample holds."""
        return samples.count_elements(sample)

    @contextmanager
    def threads(self) -> Iterator[None]:
        """Inside, PyTorch has as many threads as the engine."""
        earlier = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(earlier)

    @contextmanager
    def _equal_conditions(self, *, thorough: bool = False) -> Iterator[None]:
        carries = self._streamed is not None
        if not carries:
            self._recall()
        try:
            with seeded():
                yield
        finally:
            if not carries:
                self._memory.recall(thorough=thorough)

    def _run(self, sample: Any) -> Any:
        if self._streamed is None:
            return self._bind(samples.private_copy(sample))()
        try:
            output = self._bind(samples.private_copy(sample))()
        except Exception:  # the state does not fit this sample, which has another batch size, say
            if not self._streamed:
                raise
            self._memory.recall()
            self._streamed = 0
            return self._run(sample)
        self._streamed += 1
        self.longest_stream = max(self.longest_stream, self._streamed)
        return output

    def _bind(self, sample: Any) -> Callable[[], Any]:
        return samples.bind(self.model, sample) if self._call is None else partial(self._call, self.model, sample)

    def _recall(self) -> None:
        self._memory.recall()


def _like(leaf: Any, array: Array) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return array.astype(leaf.dtype)
    tensor = torch.from_numpy(array)
    return (torch.view_as_complex(tensor) if leaf.is_complex() else tensor).to(leaf.dtype)


def _views(sample: Any) -> Iterator[Any]:
    """Of its arrays and tensors, as far as NumPy can show them."""
    for _, leaf in samples.leaves(sample):
        if isinstance(leaf, torch.Tensor):
            with suppress(TypeError, RuntimeError):
                yield leaf.detach().numpy()
        else:
            yield leaf
