"""Recovery: fine-tunes rewritten parts, inside the user's own model, to give the original's outputs again."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from leanlstm.core import Affine, Part, maps_of, qualified
from leanlstm.core.arrays import Array
from leanlstm.core.errors import RecoveryError
from leanlstm.core.network import networks_in
from leanlstm.nn.train.adam import Adam
from leanlstm.nn.train.batches import EndlessBatches
from leanlstm.nn.train.distillation import Distribution, Teacher, output_gradients, teacher_of_logits
from leanlstm.nn.train.graph_model import GraphModel
from leanlstm.nn.train.loop import Diverged, train_steps
from leanlstm.nn.train.on_device import ModelOnDevice
from leanlstm.nn.train.rounds import Round, pruner_of, timed_steps
from leanlstm.nn.train.sampled_softmax import SampledSoftmax
from leanlstm.nn.train.student import AffineStudent, NetworkStudent, Student, standing_in, student_of
from leanlstm.nn.train.teacher_cache import Mixing, TeacherCache
from leanlstm.nn.train.trained_maps import TrainedMap
from leanlstm.pytorch.copying import CPU, copy_model
from leanlstm.pytorch.samples import floating_tensors, moved, private_copy
from leanlstm.pytorch.weights import to_array

MOST_STEPS, MOST_PASSES = 50_000, 40  # in one round; beyond either, more time brings little but overfitting
MOST_PROBES = 64  # batches on which importance and divergence are measured
# Adam's step as a share of a tensor's size: in proportion to the error that is to be undone, within these limits.
RATE_PER_ERROR, RATES = 0.15, (0.002, 0.02)
LEAST_BIAS_SIZE = 0.1
STUDENT_RATE, LEAST_STUDENT_SIZE = 0.02, 0.3  # likewise for a model of another size, which has far to go
STUDENT_DECAY = 0.025  # times the rate; weights that grow unchecked saturate the gates
DROPOUT, PASSES_WITH_DROPOUT = 0.25, 400  # for a student of the labels alone, which would else learn them by heart
LABEL_SHARE = 0.2  # of the target; the original's output is the rest
MANY_CLASSES = 1024


class WorkingModel(Protocol):
    """The user's model, whose parts can be exchanged."""

    def use(self, parts: Mapping[str, Part]) -> None: ...

    def calling(
        self, sample: Any, within: AbstractContextManager[None] | None = None
    ) -> AbstractContextManager[Any]: ...


class LossReading(NamedTuple):
    """`target` is what a student learns from: the loss alone, a softmax in its place, the probabilities of many
    classes, or a loss that needs the labels. `logits` says whether the loss takes a softmax of the one output,
    and `values` whether its labels are real numbers instead."""

    target: Literal["loss", "logits", "distribution", "labels"]
    logits: bool
    values: bool = False


class Trainer:
    """Only the parts' own factors and biases are trained, and in `distil` the embeddings that they bring along.
    The model stays in eval mode, and its other weights fixed.

    Unless the result is to be `scored`, its budget is a distance from the original, which the labels could only add to.
    Training runs in the search's `host` or, if there is a copy of the model `on_device`, in that. So does the loss.

    Attributes:
        teacher: the parts whose outputs are the target: the originals, or faster ones that are as good.
    """

    def __init__(
        self,
        host: Any,
        modules: Mapping[str, nn.Module],
        batches: EndlessBatches,
        loss: Callable[[Any, Any], Any] | None,
        scored: bool,
        on_device: ModelOnDevice | GraphModel | None = None,
    ) -> None:
        self._label_share, self._batches = LABEL_SHARE if scored else 0.0, batches
        self._measured: WorkingModel = host
        self._host: WorkingModel = on_device or host
        self._device = CPU if on_device is None else on_device.device
        self._named = modules if on_device is None else {name: on_device.modules[name] for name in modules}
        is_module = isinstance(loss, nn.Module) and any(
            each.device != self._device for each in loss.state_dict().values()
        )
        self._loss = copy_model(loss, remedy="pass a function", device=self._device) if is_module else loss
        self.teacher: Mapping[str, Part] = host.parts
        self._other_ways = host.other_ways
        self._generator = torch.Generator().manual_seed(0)
        sampled = partial(SampledSoftmax, generator=self._generator)
        self._answered = TeacherCache(batches, partial(self._answer, of_many=sampled), batches.seed)
        if batches.is_given:
            self._try_a_batch()

    def importance(self, parts: Mapping[str, Part], seconds: float) -> dict[str, Array]:
        """By map, how much the loss depends on each output; or else how much random sums of the model's outputs do.

        That is the squared gradient of its weights. For a linear layer it is the mean size of its own gradient, which
        for a word is about how likely that is, and so tells even those apart that no batch holds.
        """
        with _training():
            students = self._students(parts)
            maps = self._maps(students)
            linear = {name: each for name in parts if isinstance(each := students[self._named[name]], AffineStudent)}
            sums = {
                name: each.tensors[-1].new_zeros(len(each.tensors[-1]), dtype=torch.float64)
                for name, each in maps.items()
            }
            for _ in timed_steps(seconds, lambda: min(self._batches.count or MOST_PROBES, MOST_PROBES)):
                sample, target = self._batches.take()
                for student in linear.values():
                    student.outputs = []
                with self._calling(students, sample) as output:
                    watched = [(name, each.tensors[-1]) for name, each in maps.items() if name not in linear]
                    watched += [
                        (name, y) for name, each in linear.items() for y in each.outputs or () if y.requires_grad
                    ]
                    found = torch.autograd.grad(self._probe(output, target), [t for _, t in watched], allow_unused=True)
                for (name, _), gradient in zip(watched, found, strict=True):
                    if gradient is not None and name in linear:
                        sums[name] += gradient.abs().reshape(-1, gradient.shape[-1]).sum(dim=0)
                    elif gradient is not None:
                        sums[name] += gradient.double().square().sum(dim=1)
        return {name: to_array(total / (total.max() or 1)) for name, total in sums.items()}

    def pulls(self, parts: Mapping[str, Part], seconds: float) -> dict[str, Array]:
        """By map, the size of the mean gradient of each input's weights, as training would see it."""
        self._host.use(self.teacher)
        with _training():
            students = self._students(parts)
            tensors = {name: trained.tensors[0] for name, trained in self._maps(students).items()}
            sums = [torch.zeros_like(tensor) for tensor in tensors.values()]
            for _ in timed_steps(seconds, lambda: MOST_PROBES):
                for total, gradient in zip(sums, self._gradients(students, list(tensors.values())), strict=True):
                    total += gradient
        return {name: to_array(total.norm(dim=0)) for name, total in zip(tensors, sums, strict=True)}

    def divergence(self, parts: Mapping[str, Part], seconds: float) -> Callable[[], float] | None:
        """A function that measures how far the working model is from `parts` in the eyes of the loss, on as
        many batches as take `seconds`. None without a loss."""
        if self._loss is None:
            return None
        self._host.use(parts)
        with _training():
            answered = [self._answer(*self._batches.take()) for _ in timed_steps(seconds, lambda: MOST_PROBES)]

        def measure() -> float:
            total = 0.0
            for sample, teacher in answered:
                with torch.no_grad(), self._measured.calling(sample) as output:
                    total += teacher.divergence(moved(output, self._device))
            return total / len(answered)

        return measure

    def train(
        self,
        parts: Mapping[str, Part],
        seconds: float,
        error: float,
        densities: Mapping[str, float],
        caution: float = 1.0,
        *,
        by_labels: bool = False,
    ) -> dict[str, Part]:
        """`parts` after one round whose rate falls to nothing within `seconds`. `error` is theirs at the start.

        Sparse maps stay sparse, and on the way are thinned out to their `densities`. The rate is divided by `caution`.
        """
        networks = networks_in(parts)
        fixed = set() if any(map(_drops_weights, networks.values())) else set(networks)
        fixed = fixed if any(map(_drops_weights, parts.values())) else set()  # the fault is then the rounding's
        rate = min(max(RATE_PER_ERROR * error, RATES[0]), RATES[1]) / caution
        fixed |= self._other_ways.exposed.keys()
        return self._round(parts, seconds, rate, densities, by_labels=by_labels, fixed=fixed)

    def distil(
        self, parts: Mapping[str, Part], seconds: float, *, rate_scale: float, by_labels: bool = False
    ) -> dict[str, Part]:
        """Likewise for float32 parts of another size: on mixed inputs too, or else `by_labels` alone."""
        return self._round(parts, seconds, rate_scale * STUDENT_RATE, {}, resized=True, by_labels=by_labels)

    @property
    def leaves_outputs_open(self) -> bool:
        """Whether the loss is one such as CTC, to which quite different outputs are equally right."""
        return self._loss is not None and self._reading.target == "logits"

    @property
    def reads_logits(self) -> bool:
        """Whether the loss takes a softmax of the model's one output."""
        return self._loss is not None and self._reading.logits

    @property
    def predicts_values(self) -> bool:
        return self._loss is not None and self._reading.values

    @cached_property
    def _reading(self) -> LossReading:
        sample, target = self._batches.take()
        try:
            with _training(), torch.no_grad(), self._host.calling(sample) as output:
                teacher = Teacher(output, self._placed(target), self._loss)
                logits = teacher.reads_logits and bool(teacher.outputs[0].isfinite().all())
                if logits and teacher.outputs[0].shape[-1] >= MANY_CLASSES:
                    return LossReading("distribution", logits)
                # Classes are labelled 0 and 1, or -1 and 1.
                values = not logits and any(bool((each != each.sign()).any()) for each in floating_tensors(target))
                if teacher.needs_labels(output):
                    return LossReading("logits" if logits else "labels", logits, values)
                return LossReading("loss", logits, values)
        except Exception:  # such as a loss that takes no other example's target
            return LossReading("labels", False)

    def _round(
        self,
        parts: Mapping[str, Part],
        seconds: float,
        rate: float,
        densities: Mapping[str, float],
        *,
        resized: bool = False,
        by_labels: bool = False,
        fixed: Collection[str] = (),
    ) -> dict[str, Part]:
        start, least_size = perf_counter(), LEAST_STUDENT_SIZE * resized
        mixing = self._mixing(resized=resized)
        self._host.use(self.teacher)
        with _training():
            students = self._students(parts)
            self._leave_out_padding(students)
            sizes: dict[Tensor, float] = {}
            for name, student in zip(parts, students.values(), strict=True):
                own = {tensor: least_size for each in student.maps.values() for tensor in each.tensors}
                own |= dict.fromkeys(student.biases, max(least_size, LEAST_BIAS_SIZE))
                if resized and isinstance(student, NetworkStudent) and student.rows is not None:
                    own[student.rows] = least_size
                for tensor, least in own.items():
                    if tensor.requires_grad_(name not in fixed).requires_grad:
                        sizes[tensor] = max(_size(tensor), least)
            pruner = pruner_of(self._maps(students), densities)
            distilled = partial(self._gradients, students, mixing=mixing, head=self._head(students))
            gradients = self._of_labels(students) if by_labels else distilled
            # Under the noise of dropout, an eigenbasis does harm.
            updater = Adam(sizes, rotates=resized and not by_labels, decay=STUDENT_DECAY * resized)
            task, most = Round(updater, pruner, rate, gradients), partial(self._most_steps, by_labels=by_labels)
            self._answered.begin()
            try:
                for _ in train_steps(task, timed_steps(seconds - (perf_counter() - start), most)):
                    pass
            except Diverged as problem:
                raise RecoveryError(f"it diverged: {problem} at step {task.steps}; check loss= and train=") from None
            pruner.finish()
        try:
            return {n: parts[n] if n in fixed else students[self._named[n]].finished() for n in parts}
        except ValueError as problem:
            raise RecoveryError(f"it diverged: {problem}") from None

    def _mixing(self, *, resized: bool) -> Mixing:
        """The training set alone teaches too little, as the teacher knows it by heart. Classes are learnt at their
        borders, between two examples. Real values must be right wherever later inputs may lie."""
        target, _, values = self._reading
        if target == "labels" or not (resized or target == "logits"):
            return None
        return "widely" if values else "between"

    def _try_a_batch(self) -> None:
        """Shows a mistake in `train` or `loss` at once, and not after minutes of search."""
        with _training():
            sample, target = self._batches.take()
            try:
                with torch.no_grad(), self._host.calling(sample) as output:
                    if self._loss is not None:
                        float(self._loss(output, self._placed(target)))
            except Exception as error:
                rule = "loss(model(input), target) must give one number"
                rule = "without loss=, the model must take a batch as it is" if self._loss is None else rule
                raise ValueError(
                    f"{rule}, but on the first batch of train= it raised {type(error).__name__}: {error}"
                ) from error

    def _placed(self, target: Any) -> Any:
        return moved(private_copy(target), self._device)

    def _most_steps(self, *, by_labels: bool) -> int:
        passes = PASSES_WITH_DROPOUT if by_labels else MOST_PASSES
        return min(MOST_STEPS, passes * (self._batches.count or MOST_STEPS))

    def _students(self, parts: Mapping[str, Part]) -> dict[nn.Module, Student]:
        return {self._named[name]: student_of(part, name, self._named, self._device) for name, part in parts.items()}

    def _maps(self, students: Mapping[nn.Module, Student]) -> dict[str, TrainedMap]:
        taught = {name: students[module] for name, module in self._named.items() if module in students}
        return {qualified(name, key): each for name, student in taught.items() for key, each in student.maps.items()}

    def _leave_out_padding(self, students: Mapping[nn.Module, Student]) -> None:
        """If the model's own code gives the same outputs without it."""
        networks = [each for each in students.values() if isinstance(each, NetworkStudent) and each.is_narrowed]
        if networks:
            sample, _ = self._batches.take()
            padded, same = self._outputs(students, sample), False
            for network in networks:
                network.pads = False
            with suppress(Exception):
                same = _are_close(self._outputs(students, sample), padded)
            for network in networks:
                network.pads = not same

    def _head(self, students: Mapping[nn.Module, Student]) -> AffineStudent | None:
        """The layer that gives the logits of many classes, if the model's own code takes any selection of them."""
        if self._reading.target != "distribution":
            return None
        sample, _ = self._batches.take()
        (every,) = self._outputs(students, sample)
        some = torch.randperm(count := every.shape[-1], generator=self._generator)[: count // 2].to(every.device)
        for layer in students.values():
            if isinstance(layer, AffineStudent) and layer.can_select and layer.maps[""].source.outputs == count:
                with suppress(Exception), layer.selecting(some):
                    found = [each.log_softmax(-1) for each in self._outputs(students, sample)]
                    if _are_close(found, [every[..., some].log_softmax(-1)]):
                        return layer
        return None

    def _outputs(self, students: Mapping[nn.Module, Student], sample: Any) -> list[Tensor]:
        with _explained(), torch.no_grad(), self._host.calling(sample, standing_in(students)) as output:
            return floating_tensors(private_copy(output))

    def _answer(self, sample: Any, target: Any, of_many: Callable[[Any], Any] = Distribution) -> tuple[Any, Any]:
        """The sample, and its teacher. `of_many` makes that of many classes."""
        made = {"logits": teacher_of_logits, "distribution": of_many}.get(self._reading.target)
        with _explained(), torch.no_grad(), self._host.calling(sample) as output:
            return private_copy(sample), made(output) if made else Teacher(output, self._placed(target), self._loss)

    @contextmanager
    def _calling(self, students: Mapping[nn.Module, Student], sample: Any) -> Iterator[Any]:
        with _explained(), self._host.calling(sample, standing_in(students)) as output:
            if not any(tensor.requires_grad for tensor in floating_tensors(output)):
                raise RecoveryError("no gradient reaches the model's output: it is no tensor, or is made under no_grad")
            yield output

    def _probe(self, output: Any, target: Any) -> Tensor:
        if self._loss is not None:
            return self._loss(output, self._placed(target))
        outputs = [torch.where(tensor.isfinite(), tensor, 0) for tensor in floating_tensors(output)]
        sums = [
            (tensor * torch.randn(tensor.shape, generator=self._generator).to(tensor.device)).sum()
            for tensor in outputs
        ]
        return torch.stack([each / (t.detach().norm() or 1) for each, t in zip(sums, outputs, strict=True)]).sum()

    def _of_labels(self, students: Mapping[nn.Module, Student]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        """The gradients of the loss itself, for students that have dropout from here on."""

        def dropout(rows: Tensor) -> Tensor:
            kept = torch.rand(rows.shape, generator=self._generator, device="cpu").ge_(DROPOUT).div_(1 - DROPOUT)
            return rows * kept.to(rows)

        def gradients(tensors: list[Tensor]) -> Sequence[Tensor]:
            sample, target = self._batches.take()
            with self._calling(students, sample) as output:
                return torch.autograd.grad(self._probe(output, target), tensors, materialize_grads=True)

        for student in students.values():
            if isinstance(student, NetworkStudent):
                student.dropout = dropout
        return gradients

    def _gradients(
        self,
        students: Mapping[nn.Module, Student],
        tensors: list[Tensor],
        *,
        mixing: Mixing = None,
        head: AffineStudent | None = None,
    ) -> tuple[Tensor, ...]:
        sample, teacher, mixed = self._answered.take(mixing=mixing)
        if isinstance(teacher, SampledSoftmax):
            within, pulled = head.selecting(teacher.classes) if head else nullcontext(), teacher.gradients
        else:
            softened = mixing is not None and self._reading == LossReading("loss", logits=True)
            share = 0.0 if mixed else self._label_share
            within, pulled = nullcontext(), partial(output_gradients, teacher, label_share=share, softened=softened)
        with within, self._calling(students, sample) as output:
            outputs, gradients = pulled(output)
            return torch.autograd.grad(outputs, tensors, gradients, materialize_grads=True)


def _are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    return all(a.shape == b.shape and torch.allclose(a, b, 1e-4, 1e-5) for a, b in zip(found, expected, strict=True))


def _drops_weights(part: Part) -> bool:
    maps = [part.preview.map] if isinstance(part, Affine) and part.preview is not None else maps_of(part).values()
    return any(len(each.factors) > 1 or each.density is not None for each in maps)


def _size(tensor: Tensor) -> float:
    """The root mean square of the weights that are not zero."""
    return float(tensor.detach().norm()) / math.sqrt(int(tensor.count_nonzero()) or 1)


@contextmanager
def _training() -> Iterator[None]:
    """Gradients on, whatever the caller's mode. Fading gradients become subnormal numbers, which are very slow."""
    flushing = not torch.tensor(1e-39, dtype=torch.float32).mul(1).item()
    torch.set_flush_denormal(True)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_flush_denormal(flushing)


@contextmanager
def _explained() -> Iterator[None]:
    """A model that runs may still not train, and that must not cost the user what the search has found."""
    try:
        yield
    except RecoveryError:
        raise
    except Exception as error:
        raise RecoveryError(f"a training step raised {type(error).__name__}: {error}") from error
