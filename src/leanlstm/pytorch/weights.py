"""Between a module's named weights and the part that they stand for."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from leanlstm.compress.narrow import widened, with_zero_layers, without_unused_units
from leanlstm.compress.prune import block_diagonal, diagonal_blocks, sparse_if_mostly_zero
from leanlstm.core import Affine, Cell, Dense, LinearMap, Network, Part, maps_of, qualified, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import gates_of
from leanlstm.pytorch import compat
from leanlstm.pytorch.convolutions import CONVOLUTIONS, matrix_of, weight_of
from leanlstm.pytorch.factored import Factored, is_factored, reshape, stored_names
from leanlstm.pytorch.stock import CELLS, LAYERS, kind_of

AFFINE = (nn.Linear, *CONVOLUTIONS)
ROLES = {"input": "weight_ih", "recurrent": "weight_hh", "gate": "gate_weight", "projection": "weight_hr"}


def to_array(tensor: Tensor) -> Array:
    """A float32 copy. Calling `numpy()` on the tensor itself would mark its memory as lent out for good."""
    return tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format).numpy()


def to_tensor(array: Array, device: torch.device | str = "cpu") -> Tensor:
    """A copy in memory of PyTorch's own, which is the only kind that can be watched cheaply."""
    with torch.inference_mode(False):
        return torch.tensor(array, device=device)


def cell_suffixes(module: nn.Module) -> list[dict[str, str]]:
    """For each layer, its cells' names and the ending of their weights' names."""
    if not isinstance(module, LAYERS):
        return [{"l0": ""}]
    directions = ("", "_reverse") if module.bidirectional else ("",)
    return [{f"l{layer}{way}": f"_l{layer}{way}" for way in directions} for layer in range(module.num_layers)]


def weight_names(module: nn.Module) -> list[str]:
    """In the order that PyTorch's operator takes them, with factors in place of their product. A bias may be None."""
    if isinstance(module, LAYERS):
        return compat.flat_names(module)
    return ["weight_ih", "weight_hh", "bias_ih", "bias_hh"] if isinstance(module, CELLS) else ["weight", "bias"]


def matrix_names(module: nn.Module) -> dict[str, str]:
    """The name of the weight behind each map, by the map's name in `maps_of`. See `stored_names` for its factors."""
    if isinstance(module, AFFINE):
        return {"": "weight"}
    known = weight_names(module)
    return {
        qualified(cell, role): stem + suffix
        for layer in cell_suffixes(module)
        for cell, suffix in layer.items()
        for role, stem in ROLES.items()
        if stem + suffix in known or is_factored(module, stem + suffix)
    }


def live_weights(module: nn.Module) -> dict[str, Tensor]:
    """The tensors that the stock `forward` would use, were it entered now."""
    names = weight_names(module)
    if isinstance(module, LAYERS):
        compat.update_flat_weights(module)
        found = compat.flat_weights(module)
    else:
        found = [getattr(module, name, None) for name in names]
    return {name: tensor for name, tensor in zip(names, found, strict=True) if tensor is not None}


def effective_weights(module: nn.Module) -> dict[str, Tensor]:
    """The tensors that the next call in eval mode would use. Unlike `live_weights`, it is right between calls."""
    with torch.no_grad():
        derived = hooked_weights(module)
        found = {name: derived[name] if name in derived else _read(module, name) for name in weight_names(module)}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def hooked_weights(module: nn.Module) -> dict[str, Tensor]:
    """What PyTorch's pruning and norm hooks will set before the next call; the attributes date from the last."""
    derived = {}
    for hook in compat.forward_pre_hooks(module).values():
        if isinstance(hook, BasePruningMethod):
            derived[compat.pruned_name(hook)] = hook.apply_mask(module)
        elif isinstance(hook, WeightNorm):
            derived[hook.name] = hook.compute_weight(module)
        elif isinstance(hook, SpectralNorm):
            derived[hook.name] = hook.compute_weight(module, do_power_iteration=False)
    return derived


def _read(module: nn.Module, name: str) -> Any:
    if parametrize.is_parametrized(module, name):
        # In train mode merely reading the weight may draw a dropout mask or advance a power iteration.
        modes = {inner: inner.training for inner in module.get_submodule(f"parametrizations.{name}").modules()}
        try:
            for inner in modes:
                inner.training = False
            return getattr(module, name)
        finally:
            for inner, training in modes.items():
                inner.training = training
    # Weight dropout, as AWD-LSTM wrote it, keeps the parameter under this name and sets the weight at each call.
    raw = compat.parameters(module).get(f"{name}_raw")
    return getattr(module, name, None) if raw is None else raw


def read_part(module: nn.Module, weights: Mapping[str, Tensor], name: str) -> Part:
    """The float32 part with these weights. `name` is the module's, for errors.

    A layer of our own may have been grown and pruned, so its unused units and blocks of zeros are left out.
    """
    part = read_whole(module, weights, name)
    if not isinstance(module, Factored) or not isinstance(part, Network):
        return part
    part = without_unused_units(part)
    whole = {key: found.factors[0] for key, found in maps_of(part).items() if len(found.factors) == 1}
    plain = {key: factor for key, factor in whole.items() if type(factor) is Dense}
    gates = gates_of(part)
    return with_maps(part, {key: LinearMap((sparse_if_mostly_zero(f, gates=gates[key]),)) for key, f in plain.items()})


def read_whole(module: nn.Module, weights: Mapping[str, Tensor], name: str) -> Part:
    """The same with nothing left out."""
    arrays = {key: to_array(tensor) for key, tensor in weights.items()}
    for key, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{qualified(name, key)} holds NaN or infinity; weights must be finite")
    if isinstance(module, AFFINE):
        return Affine(LinearMap.of(matrix_of(arrays["weight"])), arrays.get("bias"))

    chains = {
        matrix: LinearMap(tuple(Dense(arrays[key]) for key in stored_names(module, matrix)))
        for matrix in matrix_names(module).values()
    }

    def cell(suffix: str) -> Cell:
        maps = {role: chains[stem + suffix] for role, stem in ROLES.items() if stem + suffix in chains}
        zeros = np.zeros(maps["input"].outputs, np.float32)
        kind = kind_of(module)
        bias, own_bias = kind.merged_biases(*(arrays.get(stem + suffix, zeros) for stem in ("bias_ih", "bias_hh")))
        shared = maps["input"], maps["recurrent"], bias, maps.get("projection"), suffix.endswith("_reverse")
        if "gate" not in maps:
            return Cell(*shared, kind=kind, recurrent_bias=own_bias)
        gate = LinearMap((block_diagonal(maps["gate"].dense()),))
        return Cell(*shared, gate, arrays.get(f"gate_bias{suffix}", np.zeros(gate.outputs, np.float32)))

    return Network(tuple(tuple(cell(suffix) for suffix in layer.values()) for layer in cell_suffixes(module)))


def follow_ranks(module: nn.Module, part: Part) -> None:
    """Gives the matrices that `module` holds as factors the ranks that they have in `part`, for values to come."""
    maps = maps_of(part)
    for key, matrix in matrix_names(module).items():
        if is_factored(module, matrix) and key in maps:
            assert isinstance(module, LAYERS)
            first, *rest = maps[key].factors
            reshape(module, matrix, first.outputs if rest else None)


def _stored_values(module: nn.Module, matrix: str, linear_map: LinearMap) -> dict[str, Array]:
    if matrix.startswith(ROLES["gate"]):
        stacked = diagonal_blocks(linear_map.dense())
        if np.count_nonzero(stacked) != np.count_nonzero(linear_map.dense()):
            raise ValueError(f"{matrix} cannot hold a map in which one gate reads another's hidden layer")
        return {matrix: stacked}
    if isinstance(module, CONVOLUTIONS):
        return {matrix: weight_of(module, linear_map.dense())}
    if not is_factored(module, matrix):
        return {matrix: linear_map.dense()}
    return dict(zip(stored_names(module, matrix), linear_map.two_factors(), strict=True))


def whole_form(module: nn.Module, part: Part) -> Part:
    """`part` at the module's own width. In a layer of our own, `read_part` will find the removed units again."""
    return widened(part, closed=isinstance(module, Factored) and module.bias)


def dense_weights(module: nn.Module, part: Part, name: str) -> dict[str, Array]:
    """The values with which `module` computes what `part` does, unaided. See `Cell.bias_pair`."""
    if isinstance(part, Network) and (other := {cell.kind for _, cell in part.cells()} - {kind_of(module)}):
        raise ValueError(
            f"{label(name)} has cells of the kind {kind_of(module).name!r}, and the network for it has "
            f"{other.pop().name!r}; load it without like=, as an Engine"
        )
    if isinstance(part, Network) and part.peculiarities:
        raise ValueError(
            f"the network for {label(name)} has {' and '.join(part.peculiarities)}, "
            f"which PyTorch's {part.kind.family} lacks; load it without like=, as an Engine"
        )
    part = whole_form(module, part)
    part = with_zero_layers(part) if isinstance(part, Network) else part
    maps, names = maps_of(part), matrix_names(module)
    if maps.keys() != names.keys():
        raise ValueError(f"the layers of {label(name)} differ: it has the maps {list(names)}, not {list(maps)}")
    dense: dict[str, Array] = {}
    for key, linear_map in maps.items():
        dense |= _stored_values(module, names[key], linear_map)
    if isinstance(part, Affine):
        return dense if part.bias is None else dense | {"bias": part.bias}
    suffixes = {cell: suffix for layer in cell_suffixes(module) for cell, suffix in layer.items()}
    for key, cell in part.cells():
        if module.bias:
            dense[f"bias_ih{suffixes[key]}"], dense[f"bias_hh{suffixes[key]}"] = cell.bias_pair
            dense |= {} if cell.gate_bias is None else {f"gate_bias{suffixes[key]}": cell.gate_bias}
        elif np.any(cell.bias_pair) or np.any(cell.gate_bias):
            raise ValueError(f"{label(name)} has no biases, but the network that is meant for it has")
    return dense


def differing_weights(module: nn.Module, part: Part, weights: Mapping[str, Tensor], name: str) -> dict[str, Array]:
    """Those of `dense_weights` that `weights` do not hold already. Two biases with the right sum are left be."""
    wanted = dense_weights(module, part, name)
    held = {key: to_array(tensor) for key, tensor in weights.items()}
    shapes = [{key: array.shape for key, array in arrays.items()} for arrays in (held, wanted)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{label(name)} has weights of shapes {shapes[0]}, and cannot take {shapes[1]}")
    for first in [key for key in wanted if key.startswith("bias_ih")]:
        second = first.replace("_ih", "_hh")
        merged = (kind_of(module).merged_biases(each[first], each[second]) for each in (held, wanted))
        if all(map(np.array_equal, *merged)):
            del wanted[first], wanted[second]
    return {key: array for key, array in wanted.items() if not np.array_equal(array, held[key])}


def label(name: str) -> str:
    """A module's name as messages give it."""
    return repr(name) if name else "the model"
