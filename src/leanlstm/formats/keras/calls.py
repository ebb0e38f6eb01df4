"""The calls that make up a functional model, as Keras 2 or 3 writes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

TENSORS = ("__tensor__", "__numpy__")


@dataclass(frozen=True)
class History:
    """A tensor: a layer, which of its calls, and which of that call's outputs."""

    layer: str
    call: int
    output: int


@dataclass(frozen=True)
class Constant:
    values: Any
    dtype: str | None = None


class Call(NamedTuple):
    """An argument is any tree of lists and dicts. Its leaves are tensors or plain values."""

    args: list[Any]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, node: Any) -> "Call":
        if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
            return cls(decoded(node["args"]), decoded(node["kwargs"]))
        kwargs: dict[str, Any] = {}
        return cls([decoded(node, kwargs)], kwargs)

    def tensors(self) -> list[History]:
        return [each for each in leaves([self.args, self.kwargs]) if isinstance(each, History)]


def decoded(value: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Keras 2 writes a call's keywords with each tensor of its first argument, from where they go to `kwargs`."""
    if isinstance(value, dict):
        kind = value.get("class_name")
        if kind == "__keras_tensor__":
            return decoded(value["config"]["keras_history"])
        if kind == "__tuple__":
            return decoded(value["items"] if "items" in value else value["config"]["value"], kwargs)
        if kind == "__slice__":
            return slice(*(decoded(value["config"][key]) for key in ("start", "stop", "step")))
        if kind == "__ellipsis__":
            return ...
        if kind in TENSORS:
            return Constant(value["config"]["value"], value["config"]["dtype"])
        return {key: decoded(each, kwargs) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    is_constant = value[:2] == ["_CONSTANT_VALUE", -1]
    if not is_constant and [type(each) for each in value[:3]] != [str, int, int]:
        return [decoded(each, kwargs) for each in value]
    if kwargs is not None and value[3:]:
        kwargs.update(decoded(value[3]))
    return Constant(value[2]) if is_constant else History(*value[:3])


def leaves(tree: Any) -> list[Any]:
    """In the order in which Keras flattens a tree."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [leaf for each in tree for leaf in leaves(each)] if isinstance(tree, list) else [tree]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(function, each) for key, each in tree.items()}
    return [mapped(function, each) for each in tree] if isinstance(tree, list) else function(tree)


def in_order(
    last: list[tuple[str, int]], needs: Callable[[tuple[str, int]], list[tuple[str, int]]]
) -> Iterator[tuple[str, int]]:
    """The calls that lead to the `last`, each after those that it needs. No chain is too long for it."""
    stack = [(each, False) for each in reversed(last)]
    is_done: dict[tuple[str, int], bool] = {}
    while stack:
        call, is_ready = stack.pop()
        if is_ready:
            is_done[call] = True
            yield call
        elif call not in is_done:
            is_done[call] = False
            stack += [(call, True), *((each, False) for each in reversed(needs(call)))]
        elif not is_done[call]:
            raise ValueError(f"it is damaged: the layer {call[0]!r} feeds itself")
