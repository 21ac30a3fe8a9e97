"""What a module becomes at the caller once it has been placed on a worker."""

from __future__ import annotations

import dataclasses
import functools
import types
import warnings
from typing import Any

import torch
from torch import nn

from aiorpc._torch import modules as insides
from aiorpc.nn.splitting import fusing
from aiorpc.nn.splitting.part import Part
from aiorpc.nn.splitting.snapshots import PLACE, cached_by_class
from aiorpc.nn.splitting.stand_ins import StandIn


@dataclasses.dataclass
class Place:
    part: Part = dataclasses.field(init=False)
    index: int
    caller: int  # The id of the module whose forward may put its calls off, or 0.
    has_warned: bool = False

    def runs_here(self) -> bool:
        """Then its own code runs in this process, and calls its children and its tensors on the worker."""
        obstacle = self.part.obstacle(self.index)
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

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is an ordinary module, with the values of its tensors."""
        return _blank, (self.plain_class,), state_of(self)


def _blank(kind: type[nn.Module]) -> nn.Module:
    return object.__new__(kind)


def state_of(module: nn.Module) -> dict[str, Any]:
    # A parametrized module refuses to be pickled, only because its class has no name to be found by.
    has_own = hasattr(module, "__getstate__") and not nn.utils.parametrize.is_parametrized(module)
    state = module.__getstate__() if has_own else vars(module)
    return {name: value for name, value in state.items() if name != PLACE}


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def place(module: nn.Module, where: Place) -> None:
    vars(module)[PLACE] = where
    module.__class__ = _placed_class(type(module))


@cached_by_class
def _placed_class(plain: Any) -> type[nn.Module]:
    @functools.wraps(plain.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It would trace into a call that was put off, when that runs.
            return torch.compiler.disable(run)(self, args, kwargs, may_put_off=False)
        return run(self, args, kwargs, may_put_off=True)

    def run(self: nn.Module, args: Any, kwargs: Any, may_put_off: bool) -> Any:
        where = vars(self)[PLACE]
        if where.runs_here():
            return plain.forward(self, *args, **kwargs)
        return fusing.call(where.part, (where.index, args, kwargs), where.caller if may_put_off else 0)

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """What a class does around forward, such as checkpointing, is done where that runs."""
        return (plain if vars(self)[PLACE].runs_here() else nn.Module).__call__(self, *args, **kwargs)

    members = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    members |= {"plain_class": plain, "forward": forward}
    if plain.__call__ is not nn.Module.__call__:
        members["__call__"] = call
    return types.new_class(plain.__name__, (Placed, plain), exec_body=lambda body: body.update(members))


def fetch_state(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """A hook of `state_dict`, whose values have to be real for files to be written. Ties are kept."""
    for name, tensor in insides.own_tensors(module).items():
        key = prefix + name
        if type(tensor) is not StandIn or type(state.get(key)) is not StandIn or state[key] is tensor:
            continue
        earlier_state, earlier_key = tensor.last_saved
        if earlier_state == id(state) and type(state.get(earlier_key)) is torch.Tensor:
            state[key] = state[earlier_key].detach()
        else:
            state[key], tensor.last_saved = state[key].clone(), (id(state), key)
