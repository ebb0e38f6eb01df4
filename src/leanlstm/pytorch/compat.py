"""Every private name of PyTorch that we use. Each has a fallback, or raises a clear error where a release lacks it."""

import importlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as registry

ModuleClass = TypeVar("ModuleClass", bound=type)

_REQUIRED: Any = object()


class UnsupportedTorchError(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"leanlstm needs {name}, which PyTorch {torch.__version__} lacks; upgrade leanlstm, or use PyTorch 2.13"
        )


def _function(path: str, fallback: Any = _REQUIRED) -> Any:
    """What `torch` has at that path. Without it or a fallback, a function that raises when it is called."""
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)

    def lacking(*_: object) -> None:
        raise UnsupportedTorchError(f"torch.{path}")

    return found if found is not None else lacking if fallback is _REQUIRED else fallback


def _attribute(name: str) -> Callable[[Any], Any]:
    def read(owner: Any) -> Any:
        if (found := getattr(owner, name, _REQUIRED)) is _REQUIRED:
            raise UnsupportedTorchError(f"the attribute {name} of {type(owner).__name__}")
        return found

    return read


# What a module holds. The results are its own dicts and lists, not copies.

parameters: Callable[[nn.Module], dict[str, Any]] = _attribute("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = _attribute("_buffers")
children: Callable[[nn.Module], dict[str, Any]] = _attribute("_modules")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = _attribute("_forward_pre_hooks")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = _attribute("_forward_hooks")
pruned_name: Callable[[object], str] = _attribute("_tensor_name")  # of a pruning hook
EXTRA_STATE = "_extra_state"  # its key in a state dict


def is_persistent(module: nn.Module, key: str) -> bool:
    return key not in getattr(module, "_non_persistent_buffers_set", ())


def is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.ao.nn.quantized") and "_packed_params" in dir(module)


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules. True where that cannot be told."""
    try:
        return bool(
            module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        ) or bool(
            registry._global_forward_hooks
            or registry._global_forward_pre_hooks
            or registry._global_backward_hooks
            or registry._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def wraps_loading(cls: ModuleClass) -> ModuleClass:
    """Makes a module load its own share of a state dict inside its context manager `_loading(state_dict, prefix)`."""
    around, own = vars(cls)["_loading"], _attribute("_load_from_state_dict")

    def load(self: Any, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        with around(self, state_dict, prefix):
            own(super(cls, self))(state_dict, prefix, *rest, **options)

    cls._load_from_state_dict = load  # type: ignore[attr-defined]
    return cls


# A recurrent layer computes with a flat list of its weights.

FLAT_WEIGHTS = frozenset({"_flat_weights", "_flat_weight_refs"})  # the attributes that follow from its parameters
FLAT_NAMES = "_flat_weights_names"
flat_weights: Callable[[nn.Module], list[Any]] = _attribute("_flat_weights")
flat_names: Callable[[nn.Module], list[str]] = _attribute(FLAT_NAMES)
NAMES_BY_CELL = "_all_weights"
names_by_cell: Callable[[nn.Module], list[list[str]]] = _attribute(NAMES_BY_CELL)
_update, _rebuild = _attribute("_update_flat_weights"), _attribute("_init_flat_weights")


def has_flat_name(module: nn.Module, name: str) -> bool:
    """Any module may be asked, at any stage of its making."""
    return name in vars(module).get(FLAT_NAMES, ())


def update_flat_weights(layer: nn.Module) -> None:
    """If a parameter has been replaced."""
    _update(layer)()


def rebuild_flat_weights(layer: nn.Module, names: Sequence[str] | None = None) -> None:
    if names is not None:
        setattr(layer, FLAT_NAMES, list(names))
    _rebuild(layer)()


def keep_first_cells(layer: nn.RNNBase, count: int) -> None:
    """Removes the weights of the others."""
    cells = names_by_cell(layer)
    for name in (name for names in cells[count:] for name in names):
        del parameters(layer)[name]
    setattr(layer, NAMES_BY_CELL, [list(names) for names in cells[:count]])
    rebuild_flat_weights(layer, [name for names in cells[:count] for name in names])


class WithFlatWeights:
    """What a stock `forward` is given for `self`. The layer itself does not change, so threads may share it."""

    def __init__(self, layer: nn.Module, weights: list[Tensor]) -> None:
        self._layer, self._flat_weights = layer, weights

    def _update_flat_weights(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


# Modes that look into PyTorch's operators.

is_tracing: Callable[[], bool] = _function("_C._is_tracing", _function("jit.is_tracing"))
in_transform: Callable[[], bool] = _function("_C._are_functorch_transforms_active")
_any_autocast = _function("_C._is_any_autocast_enabled", lambda: torch.is_autocast_enabled("cpu"))
_dispatch_modes = _function("_C._len_torch_dispatch_stack", lambda: 1)
_dispatch_mode = _function("_C._get_dispatch_mode")
_tracing_keys = [_function(f"_C._TorchDispatchModeKey.{key}", None) for key in ("PROXY", "FAKE", "FUNCTIONAL")]
_dual_level = _attribute("_current_level")
# Not None inside torch.compile. Dynamo leaves an LSTM's own frame uncompiled, yet would trace each function it calls.
compile_hook: Callable[[], object] = _function("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)
is_batched: Callable[[Tensor], bool] = _function("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
set_grad_enabled: Callable[[bool], object] = _function("_C._set_grad_enabled", torch.set_grad_enabled)


def any_mode() -> bool:
    """A quick screen: false only if none of those modes is on, nor autocast."""
    return is_tracing() or _any_autocast() or in_transform() or _dispatch_modes() or _dual_level(forward_ad) >= 0


def in_export() -> bool:
    return any(key is not None and _dispatch_mode(key) is not None for key in _tracing_keys)


def in_forward_mode() -> bool:
    return _dual_level(forward_ad) >= 0


def mark_constant(function: Callable[..., object]) -> None:
    """As torch.compiler.assume_constant_result, which takes seconds to import. Ignored, it costs a graph break."""
    vars(function)["_dynamo_marked_constant"] = True


# A tensor's memory. Without copy-on-write, weights are compared in full at each call.

lazy_clone: Callable[[Tensor], Tensor] = _function("_lazy_clone", None)
is_copy_on_write: Callable[[Tensor], bool] = _function("_C._is_cow_tensor", lambda tensor: False)
storage_address: Callable[[Tensor], int] = _function("_C._data_address", Tensor.data_ptr)
_use_count = _function("_C._storage_Use_Count", None)
_handle = _attribute("_cdata")
version: Callable[[Tensor], int] = _attribute("_version")
HAS_COPY_ON_WRITE = all(
    _function(path, None) for path in ("_lazy_clone", "_C._is_cow_tensor", "_C._data_address", "_C._storage_Use_Count")
)


def storage_id(tensor: Tensor) -> int:
    return _handle(tensor.untyped_storage())


def storage_owners(tensor: Tensor) -> int:
    return _use_count(_handle(tensor.untyped_storage()))


def sparse_values(tensor: Tensor) -> Tensor:
    """Whether or not it is coalesced."""
    return _attribute("_values")(tensor)()


# Export.

pack_padded: Callable[..., tuple[Tensor, Tensor]] = _function("_pack_padded_sequence")
pad_packed: Callable[..., tuple[Tensor, Tensor]] = _function("_pad_packed_sequence")


def pytree() -> Any:
    return _imported("utils", "_pytree")


def _imported(module: str, name: str) -> Any:
    """These modules take seconds to import, so none is before it is needed."""
    try:
        return getattr(importlib.import_module(f"torch.{module}"), name)
    except (ImportError, AttributeError):
        raise UnsupportedTorchError(f"torch.{module}.{name}") from None


tree_map, tree_leaves = _function("utils._pytree.tree_map"), _function("utils._pytree.tree_leaves")


def holders_of(names: Collection[str], others: Iterable[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Each name and namespace, among PyTorch's and those, under which one of these higher-order operators is found."""
    package = importlib.import_module("torch._higher_order_ops")
    wanted = {id(getattr(package, name)) for name in names if hasattr(package, name)}
    spaces = {id(each): each for each in (vars(torch), vars(package), *others)}.values()
    return [(name, space) for space in spaces for name, value in space.items() if id(value) in wanted]


@contextmanager
def overridden(owner: object, **attributes: Any) -> Iterator[None]:
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)
        for name, value in earlier.items():
            setattr(owner, name, value)


def proxy_mode() -> Any:
    """The mode that makes a node of each operator, in the capture that is under way."""
    return _imported("fx.experimental.proxy_tensor", "get_proxy_mode")()


def dispatching(mode: Any, dispatch: Callable[..., Any]) -> Any:
    """Inside, `dispatch` gets the mode's operators. PyTorch demands a method of the mode."""
    return overridden(mode, __torch_dispatch__=MethodType(lambda _, *args, **named: dispatch(*args, **named), mode))


def shape_environment() -> Any:
    return _imported("_guards", "detect_fake_mode")().shape_env


def sizes_of_one_stay_open(wanted: bool = True) -> Any:
    """Otherwise an axis of 1 is fixed, and code that asks whether an open one is 1 is told no, with nothing noted."""
    return importlib.import_module("torch.fx.experimental._config").patch(backed_size_oblivious=wanted)


@contextmanager
def outside_capture() -> Iterator[None]:
    with _imported("utils._python_dispatch", "_disable_current_modes")(), _function("_C.DisableTorchFunction")():
        yield


def depends_on_values(expr: Any) -> bool:
    return bool(_imported("fx.experimental.symbolic_shapes", "free_unbacked_symbols")(expr))


def evident(environment: Any, expr: Any) -> Any:
    """Its value, if that follows from what the environment knows already."""
    return _attribute("_maybe_evaluate_static")(environment)(expr)


def first_expression(number: Any) -> Any:
    """A symbolic number as it was made, before anything was learnt of it. None for a plain one."""
    return getattr(getattr(number, "node", None), "_expr", None)


def is_fake(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def mutates(operator: Any) -> bool:
    return _attribute("_schema")(operator).is_mutable


def core_decompositions() -> dict[Any, Callable[..., Any]]:
    return _imported("_decomp", "_core_aten_decompositions_post_autograd")()


def node_of(tensor: Tensor, tracer: Any) -> Any:
    """The node that gives a tensor now. One that no operator has made becomes a constant."""
    slot = _imported("fx.experimental.proxy_tensor", "get_proxy_slot")(tensor, tracer, None)
    return tracer.create_arg(tensor) if slot is None else slot.proxy.node


def has_stock_convolution(module: Any) -> bool:
    """Whether the method through which a convolution's `forward` works is PyTorch's own."""
    return getattr(module._conv_forward, "__func__", None) in (
        torch.nn.Conv1d._conv_forward,
        torch.nn.Conv2d._conv_forward,
    )
