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


class Mixin:
    """Base of the classes that are combined with others. Pickle cannot find the result by name, so it gets a recipe."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(max(int(protocol), 2))
        function, arguments, *rest = reduced
        made_up = type(self)
        if "_made_of" not in vars(made_up):
            return function, arguments, *rest
        own, mixin = vars(made_up)["_made_of"]
        if function is vars(copyreg)["__newobj__"]:
            return blank, (_recipe(own), mixin, *arguments[1:]), *rest
        # The class rebuilds itself in a way of its own, and so comes back as it was before it was accelerated.
        while "_made_of" in vars(own):
            own = vars(own)["_made_of"][0]
        return own if function is made_up else function, tuple(own if a is made_up else a for a in arguments), *rest


class Slipped(Mixin):
    """Base of the classes that are slipped in, and can be taken out again."""


class Innermost(Mixin):
    """The class that has this as a base computes in place of its stock class, so others are slipped in above it."""


def _recipe(made_up: type) -> Any:
    if "_made_of" not in vars(made_up):
        return made_up
    own, mixin = vars(made_up)["_made_of"]
    return _recipe(own), mixin


def _cooked(recipe: Any) -> type:
    return recipe if isinstance(recipe, type) else combined(_cooked(recipe[0]), recipe[1])


def blank(own: Any, mixin: type, *arguments: Any) -> Any:
    """An instance for pickle to fill. Pickles name this function, so it must stay here."""
    made_up: Any = _cooked((own, mixin))
    return made_up.__new__(made_up, *arguments)


@cache
def combined(own: type, mixin: type) -> type:
    """`own` with `mixin` above its stock class. It keeps its name, by which torch.fx and many hosts know it."""
    members = {"__module__": own.__module__, "__qualname__": own.__qualname__, "_made_of": (own, mixin)}
    bases: tuple[type, ...] = (mixin,) if issubclass(mixin, own) else (own, mixin)
    if issubclass(own, Innermost) and issubclass(mixin, Slipped):
        innermost = next(cls for cls in own.__mro__ if Innermost in cls.__bases__)
        slipped = [cls for cls in mixin.__mro__ if issubclass(cls, Slipped)]
        bases = (*slipped, own) if own is innermost else (own, *slipped, innermost)
    return types.new_class(own.__name__, bases, exec_body=lambda namespace: namespace.update(members))


def own_class(module: nn.Module) -> type:
    """The class that the module was made with."""
    found = parametrize.type_before_parametrizations(module)
    return vars(found)["_made_of"][0] if "_made_of" in vars(found) and issubclass(found, Slipped) else found


def slip_in(module: nn.Module, mixin: type | None) -> None:
    """Makes `mixin` the class above the stock one, in place of any other; None leaves none."""
    _set_class(module, own_class(module) if mixin is None else combined(own_class(module), mixin))


def extend(module: nn.Module, layer: type) -> None:
    """Makes a module that has no mixin an instance of `layer` too, which derives from its stock class."""
    own = own_class(module)
    if not issubclass(own, layer):
        _set_class(module, layer if issubclass(layer, own) else _cooked((own, layer)))


def retract(module: nn.Module) -> None:
    """Undoes `extend`. A class of the user's own stays, whatever it derives from."""
    own = own_class(module)
    while "_made_of" in vars(own):
        own = vars(own)["_made_of"][0]
    while own.__module__.startswith("leanlstm."):
        own = own.__bases__[-1]
    _set_class(module, own)


def _set_class(module: nn.Module, wanted: type) -> None:
    if parametrize.is_parametrized(module):
        # torch's own made-up class must stay outermost: it edits that class, and unwinds to its first base.
        wanted = type(type(module).__name__, (wanted,), dict(vars(type(module))))
    module.__class__ = wanted


def reaches_stock_forward(own: type, stock: type) -> bool:
    """Whether each class that overrides `forward` on the way from `own` to `stock` calls `super().forward`."""
    below = own.__mro__[: own.__mro__.index(stock)]
    return all(
        any({"super", "forward"} <= set(code.co_names) for member in vars(cls).values() for code in code_of(member))
        for cls in below
        if "forward" in vars(cls) and not issubclass(cls, Slipped)
    )


def code_of(member: object, depth: int = WRAPPER_DEPTH) -> Iterator[types.CodeType]:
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
            yield from code_of(each, depth - 1)


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never bound
        return None
