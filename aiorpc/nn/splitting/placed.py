"""What a module becomes at the caller once it has been placed on a worker."""

from __future__ import annotations

import dataclasses
import functools
import types
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch import modules as insides
from aiorpc.nn.splitting import captures, fusing, obstacles
from aiorpc.nn.splitting.contents import PLACE
from aiorpc.nn.splitting.lookahead import ModuleCall
from aiorpc.nn.splitting.part import Part
from aiorpc.order import fence
from aiorpc.utils.objects import cached_by_class

destinations = WeakIdKeyDictionary()  # Of the modules that a placement has named.


@dataclasses.dataclass
class Place:
    part: Part
    index: int = dataclasses.field(init=False)
    has_warned: bool = False
    captures: dict[int, Any] = dataclasses.field(default_factory=dict)  # Its hooks that `captures` has taken.

    def runs_here(self) -> bool:
        """Whether the module's own code has to run here, and call its children and tensors on the worker."""
        part = self.part
        obstacle, module = part.obstacle(self.index), part.modules[self.index]
        if obstacle in obstacles.ADDITIONS and part.place_added(part):
            obstacle = part.obstacle(self.index)
        if (obstacle is not None or insides.forward_hooks(module)) and captures.are_in(module):
            part.take_captures()
            obstacle = part.obstacle(self.index)
        if obstacle is not None and not self.has_warned:
            self.has_warned = True
            warnings.warn(f"a placed module runs piece by piece, which is slow: {obstacle}", stacklevel=1)
        return obstacle is not None


class Placed(nn.Module):
    """The first base of a subclass of the module's own class. Hooks on it run here, and forward there."""

    plain_class: type[nn.Module]

    def __init_subclass__(cls, **_: Any) -> None:
        """Hides the subclass from libraries that keep a register of them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code such as `Sequential`'s slicing makes new modules of a module's class."""
        return cls.plain_class(*args, **kwargs)

    __deepcopy__ = None  # That of a parametrized module would copy its place too.

    def __repr__(self) -> str:
        text = super().__repr__()
        if (destination := destinations.get(self)) is None:
            return text
        device = "" if destination.device is None else f", {destination.device}"
        return f"[on {destination.client.name}{device}] {text}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles it as an ordinary module, with the values of its tensors."""
        return (
            _blank,
            (self.plain_class,),
            insides.with_forward_hooks(state_of(self), vars(self)[PLACE].captures),
        )


class _PassesAssignmentsOn(type):
    """A metaclass that passes `type(module).name = value` on to the module's own class."""

    def __setattr__(cls, name: str, value: Any) -> None:
        if "plain_class" in vars(cls) and not name.startswith(("__", "_abc")):
            setattr(vars(cls)["plain_class"], name, value)
        else:
            super().__setattr__(name, value)


def _blank(kind: type[nn.Module]) -> nn.Module:
    return object.__new__(kind)


def state_of(module: nn.Module) -> dict[str, Any]:
    # A parametrized module refuses to be pickled, only because its class has no name to be found by.
    has_own = hasattr(module, "__getstate__") and not nn.utils.parametrize.is_parametrized(module)
    state = module.__getstate__() if has_own else vars(module)
    return {name: value for name, value in state.items() if name != PLACE}


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def place_all(part: Part, modules: list[nn.Module], tensors: Sequence[Any], carried: list[nn.Module]) -> None:
    """A module that is in two parts runs in the first."""
    for index, module in enumerate(modules):
        if has_forward(module) and not isinstance(module, Placed):
            vars(module)[PLACE] = Place(part)
            module.__class__ = _placed_class(type(module))
        if (place := vars(module).get(PLACE)) is not None and place.part is part:
            place.index = index
    part.begin(modules, tensors, carried)


def unplace(module: nn.Module) -> None:
    """For one that has been taken out of its part. It runs here, on its stand-ins."""
    del vars(module)[PLACE]
    module.__class__ = vars(type(module))["plain_class"]


@cached_by_class
def _placed_class(plain: Any) -> type[nn.Module]:
    @functools.wraps(plain.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(run)(ModuleCall(self, args, kwargs), may_fuse=False)
        return run(ModuleCall(self, args, kwargs), may_fuse=True)

    def run(call: ModuleCall, may_fuse: bool) -> Any:
        if fusing.is_catching_up():
            return fusing.catch_up(call)
        fence.wait()
        if vars(call.module)[PLACE].runs_here():
            output = plain.forward(call.module, *call.args, **call.kwargs)
            for capture in vars(call.module)[PLACE].captures.values():
                capture(call.module, call.args, output)
            return output
        return fusing.run(call, may_fuse=may_fuse)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Skips what the class does around forward, such as checkpointing, if the worker will do that."""
        runs_here = not fusing.is_catching_up() and vars(self)[PLACE].runs_here()
        return (plain if runs_here else nn.Module).__call__(self, *args, **kwargs)

    members = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    members |= {"plain_class": plain, "forward": forward}
    if plain.__call__ is not nn.Module.__call__:
        members["__call__"] = call
    metaclass = types.new_class(type(plain).__name__, (_PassesAssignmentsOn, type(plain)))
    return metaclass(plain.__name__, (Placed, plain), members)
