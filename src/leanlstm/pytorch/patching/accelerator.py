"""The packed weights of one module, kept in step with the weights that the module shows."""

import secrets
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from leanlstm.compress import rewrite_map
from leanlstm.compress.narrow import cut_like, first_layers, is_narrowed
from leanlstm.compress.quantise import quantise_like
from leanlstm.core import Affine, Dynamic, LinearMap, Network, Part, Recipe, Sparse, maps_of, qualified, with_maps
from leanlstm.core.network import fast_maps, with_fast_activations
from leanlstm.inspection.layers import describe
from leanlstm.pytorch.factored import Factored, is_deep, stored_names
from leanlstm.pytorch.patching.watch import LOCK, Watch, digest
from leanlstm.pytorch.weights import (
    differing_weights,
    effective_weights,
    label,
    matrix_names,
    read_part,
    read_whole,
    to_tensor,
    whole_form,
)
from leanlstm.runtime import PackedAffine, PackedNetwork, pack

Packed = PackedNetwork | PackedAffine


@dataclass(eq=False)
class Conversion:
    """What the modules that were accelerated together share, so that a model warns once and not once a module."""

    threads: int
    checked: bool = False  # whether the maps were fitted to samples and their accuracy measured
    warned: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(message, stacklevel=2)


def unpack(packed: Packed) -> Part:
    return packed.network if isinstance(packed, PackedNetwork) else packed.affine


class Accelerator:
    """Holds `packed`, which computes with the weights that `watch` knows.

    The maps that it was made with are its plan. It keeps them while the weights are edited, so that weights
    which come back (after `functional_call`, or from a checkpoint) get exactly their own maps again.

    Attributes:
        spare_layers: how many of the module's last layers were dropped.
        token: a name that no other has, not even a copy.
    """

    spare_layers = 0

    def __init__(self, module: nn.Module, part: Part, name: str, conversion: Conversion) -> None:
        weights = effective_weights(module)
        self.name, self.conversion, self.form = name, conversion, describe(part)
        self.broken_ties: dict[str, str] = {}  # from a weight of this module to the tensor that it used to be
        self.being_trained, self.spare_layers = False, getattr(part, "spare_layers", 0)
        self.packed: Any = pack(part, threads=conversion.threads)
        self.watch = Watch.of_private(module, weights)
        # Plain float32 maps follow from the weights, so there is nothing to remember. `form` names all else.
        # So do the units and blocks that a layer of our own leaves out.
        plain = all(len(m.factors) == 1 and m.factors[0].precision == "float32" for m in maps_of(part).values())
        inferred = plain and isinstance(module, Factored) and not conversion.checked
        self._plan: Packed | None = None if self.form == "float32" or inferred else self.packed
        plain_form = "leanlstm.nn.convert" if is_deep(module) else "leanlstm.restore"
        self._remedy = f"Change the weights of {plain_form}(model), then accelerate or optimize that"
        self._planned_digests, self.token = self.watch.digests, secrets.token_hex(8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, token=secrets.token_hex(8))

    @property
    def nbytes(self) -> int:
        spare = 0 if self._plan is None or self._plan is self.packed else self._plan.nbytes
        return self.packed.nbytes + spare + self.watch.nbytes

    def warn_slow(self, obstacle: str) -> None:
        self.conversion.warn_once(f"leanlstm: running in PyTorch's own operators, at their speed, for {obstacle}")

    def refresh(self, module: nn.Module, weights: Mapping[str, Tensor]) -> Any:
        """The packed form of `weights`, made anew if they have changed."""
        with LOCK:
            self.being_trained = False
            if not self.watch.confirm(module, weights):
                watch, values = Watch.of_changed(module, weights)
                if self._plan is not None and watch.digests == self._planned_digests:
                    self.packed = self._plan
                else:
                    part = self._follow_plan(module, values, watch.digests)
                    self.packed = pack(part, threads=self.conversion.threads)
                self.watch = watch
            return self.packed

    def part(self, module: nn.Module) -> Part:
        """What the module would compute with, were it called now."""
        return unpack(self.refresh(module, effective_weights(module)))

    def accept(self, module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Packs weights that are about to be loaded, and returns the dense equivalents of those that it rounded."""
        with LOCK:
            digests = {key: digest(tensor) for key, tensor in weights.items()}
            if digests == self.watch.digests:
                part = unpack(self.packed)
            else:
                part = self._follow_plan(module, weights, digests)
                self.packed = pack(part, threads=self.conversion.threads)
            differing = differing_weights(module, part, weights, self.name)
            rounded = {key: to_tensor(array) for key, array in differing.items()}
            self.watch = Watch(digests | {key: digest(tensor) for key, tensor in rounded.items()})
            return rounded

    def _follow_plan(self, module: nn.Module, weights: Mapping[str, Tensor], digests: Mapping[str, bytes]) -> Part:
        """`weights` as a part whose maps have the planned forms. Those that are as planned keep their own maps."""
        if self._plan is None:
            return read_part(module, weights, self.name)
        part, plan = read_whole(module, weights, self.name), unpack(self._plan)
        if isinstance(plan, Network) and isinstance(part, Network):
            part = with_fast_activations(self._as_deep_as(plan, part), fast_maps(plan))
        if is_narrowed(plan):
            part = self._narrow_as(module, plan, part)
        if isinstance(plan, Affine) and isinstance(part, Affine) and plan.preview is not None:
            if digests["weight"] == self._planned_digests["weight"]:
                return replace(part, preview=plan.preview)
            # The exact layer is always right, where a preview of the old weights would not be.
            self.conversion.warn_once(
                f"leanlstm: {qualified(self.name, 'weight')} changed, so its quick estimate no longer applies and "
                "all its outputs are computed exactly, which is slower; run optimize again"
            )
            return part
        maps, planned = maps_of(part), maps_of(plan)
        for key, weight in matrix_names(module).items():
            if key not in maps:  # a dropped layer's
                continue
            if all(digests[each] == self._planned_digests.get(each) for each in stored_names(module, weight)):
                maps[key] = planned[key]
            else:
                maps[key] = self._round_as(planned[key], maps[key], qualified(self.name, weight))
        return with_maps(part, maps)

    def _as_deep_as(self, plan: Network, edited: Network) -> Network:
        if any(np.any(each) for each in _arrays(edited, len(plan.layers))):
            raise RuntimeError(
                f"{label(self.name)} has dropped layers, and weights for them would be lost. {self._remedy}"
            )
        return first_layers(edited, len(plan.layers))

    def _narrow_as(self, module: nn.Module, plan: Part, edited: Part) -> Part:
        narrow = cut_like(edited, plan)
        if not all(map(np.array_equal, _arrays(whole_form(module, narrow)), _arrays(edited))):
            raise RuntimeError(
                f"{label(self.name)} is narrowed, and weights for its removed units would be lost. {self._remedy}"
            )
        return narrow

    def _round_as(self, planned: LinearMap, edited: LinearMap, name: str) -> LinearMap:
        if len(planned.factors) > len(edited.factors):
            raise RuntimeError(
                f"{name} runs as a chain of {len(planned.factors)} factors, which new dense values would lose. "
                f"{self._remedy}"
            )
        factors = list(edited.factors)
        for index, (old, new) in enumerate(zip(planned.factors, edited.factors, strict=False)):
            if isinstance(old, Sparse):
                factors[index] = sparse = Sparse(new.values, gates=old.gates)
                if sparse.weights > old.weights:
                    raise RuntimeError(
                        f"{name} runs at density {old.density:.2g}, which denser values would lose. {self._remedy}"
                    )
        edited = LinearMap(tuple(factors))
        precision = planned.factors[0].precision
        try:
            rounded = rewrite_map(edited, Recipe(precision=precision))
            if isinstance(last := planned.factors[-1], Dynamic):
                rounded = LinearMap((*rounded.factors[:-1], quantise_like(last, edited.factors[-1].values)))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if self.conversion.checked and precision != "float32":
            self.conversion.warn_once(
                "leanlstm: weights changed after optimize. They keep their precision, but are now rounded without "
                "samples, and the accuracy that was measured no longer applies; run optimize again"
            )
        return replace(rounded, table=planned.table if planned.inputs == edited.inputs else None)


def _arrays(part: Part, first_layer: int = 0) -> list[Any]:
    cells = [] if isinstance(part, Affine) else [cell for layer in part.layers[first_layer:] for cell in layer]
    maps = [part.map] if isinstance(part, Affine) else [each for cell in cells for each in cell.maps().values()]
    biases = [bias for cell in cells for bias in (cell.bias, cell.recurrent_bias, cell.gate_bias)]
    return [factor.values for linear_map in maps for factor in linear_map.factors] + biases
