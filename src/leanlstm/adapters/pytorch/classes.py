"""Slips a class into a module's method order just above its stock class, and takes it out again.

There it catches a subclass's `super().forward`, and the module stays an instance of all that it was.
"""

import copyreg
import types
from collections.abc import Iterator
from functools import cache
from typing import Any, SupportsIndex

from torch import nn
from torch.nn.utils import parametrize

WRAPPER_DEPTH = 4  # decorators that are looked through in search of a call to the parent


class Slipped:
    """Base of the classes that are slipped in. Pickle cannot find a made-up class by name, so it gets a recipe."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(max(int(protocol), 2))
        function, arguments, *rest = reduced
        made_up = type(self)
        if "_made_of" not in vars(made_up):
            return function, arguments, *rest
        own, front = vars(made_up)["_made_of"]
        if function is vars(copyreg)["__newobj__"]:
            return blank, (own, front, *arguments[1:]), *rest
        # The class rebuilds itself in a way of its own, and so comes back as it was before it was accelerated.
        return own if function is made_up else function, tuple(own if a is made_up else a for a in arguments), *rest


def blank(own: type, front: type, *arguments: Any) -> Any:
    """An instance for pickle to fill. Pickles name this function, so it must stay here."""
    made_up: Any = combined(own, front)
    return made_up.__new__(made_up, *arguments)


@cache
def combined(own: type, front: type) -> type:
    """`own` with `front` above its stock class. It keeps its name, by which torch.fx and many hosts know it."""
    members = {"__module__": own.__module__, "__qualname__": own.__qualname__, "_made_of": (own, front)}
    bases = (front,) if issubclass(front, own) else (own, front)
    return types.new_class(own.__name__, bases, exec_body=lambda namespace: namespace.update(members))


def own_class(module: nn.Module) -> type:
    """The class that the module was made with."""
    found = parametrize.type_before_parametrizations(module)
    return vars(found)["_made_of"][0] if "_made_of" in vars(found) else found


def slip_in(module: nn.Module, front: type | None) -> None:
    """Makes `front` the class above the stock one, in place of any other; None leaves none."""
    wanted = own_class(module) if front is None else combined(own_class(module), front)
    if parametrize.is_parametrized(module):
        # torch's own made-up class must stay outermost: it edits that class, and unwinds to its first base.
        wanted = type(type(module).__name__, (wanted,), dict(vars(type(module))))
    module.__class__ = wanted


def reaches_stock_forward(own: type, stock: type) -> bool:
    """Whether each class that overrides `forward` on the way from `own` to `stock` calls `super().forward`."""
    below = own.__mro__[: own.__mro__.index(stock)]
    return all(
        any({"super", "forward"} <= set(code.co_names) for member in vars(cls).values() for code in _code_of(member))
        for cls in below
        if "forward" in vars(cls) and not issubclass(cls, Slipped)
    )


def _code_of(member: object, depth: int = WRAPPER_DEPTH) -> Iterator[types.CodeType]:
    """The code of a function, of those that it defines, and of those that it wraps."""
    inner: list[object] = []
    if isinstance(member, types.CodeType):
        yield member
        inner = list(member.co_consts)
    elif isinstance(member, types.FunctionType):
        inner = [member.__code__, *(_contents(cell) for cell in member.__closure__ or ())]
    elif callable(member) and not isinstance(member, type):
        inner = [getattr(member, "__wrapped__", None)]
    if depth:
        for each in inner:
            yield from _code_of(each, depth - 1)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never bound
        return None
