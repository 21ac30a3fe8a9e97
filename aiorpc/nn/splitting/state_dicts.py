"""A split model's `state_dict()` has, once they are used, real tensors, which pass writes on to the model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from aiorpc import _torch, trees
from aiorpc._torch import modules as insides
from aiorpc.errors import Disconnected, RefLost
from aiorpc.nn.splitting import unfetched
from aiorpc.nn.splitting.stand_ins import StandIn

_AUGMENTED = (
    "add",
    "sub",
    "mul",
    "truediv",
    "div",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_WRITES = {
    "__setitem__",
    "broadcast",
    "all_reduce",
    "reduce",
    "recv",
    *(f"__i{name}__" for name in _AUGMENTED),
}
_KEEP_THE_VALUES = {
    "set_",
    "requires_grad_",
    "detach_",
    "share_memory_",
    "squeeze_",
    "unsqueeze_",
    "t_",
    "transpose_",
}


class _Source(NamedTuple):
    stand_in: weakref.ref[StandIn]
    values: torch.Tensor

    def fetch(self) -> None:
        with self._while_it_exists() as stand_in:
            if stand_in is not None:
                self.values.data.copy_(stand_in)

    def store(self) -> None:
        with self._while_it_exists() as stand_in:
            if stand_in is not None:
                stand_in.copy_(self.values)

    @contextlib.contextmanager
    def _while_it_exists(self) -> Iterator[StandIn | None]:
        """A state dict outlives its model's workers. A conversion, such as `half()`, also ends the link."""
        stand_in = self.stand_in()
        if stand_in is not None and (stand_in.shape, stand_in.dtype) != (
            self.values.shape,
            self.values.dtype,
        ):
            stand_in = None
        with torch.no_grad(), contextlib.suppress(Disconnected, RefLost):
            yield stand_in


class Fetched(torch.Tensor):
    """Has a stand-in's values, or is a view of one that has. All other results are plain tensors."""

    source: _Source

    @staticmethod
    def of(values: torch.Tensor, source: _Source) -> torch.Tensor:
        values.__class__, values.source = Fetched, source  # type: ignore[attr-defined]
        return values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = insides.name_of_operator(func)
        fetched = trees.leaves((args, kwargs), Fetched)
        written = trees.leaves(_targets_of(name, args, kwargs), Fetched)
        for each in written:
            each.source.fetch()  # The model may have been trained since.
        if not all(issubclass(Fetched, each) or issubclass(each, nn.Parameter) for each in types):
            # Another subclass has its say.
            plain_args, plain_kwargs = trees.replace((args, kwargs), Fetched.as_plain_tensor, Fetched)
            result = func(*plain_args, **plain_kwargs)
        else:
            with _torch.ignoring_subclasses():
                result = func(*args, **kwargs)
        for each in written:
            each.source.store()
        if name in ("set data", "set_") and type(args[0]) is Fetched:  # It has other memory now.
            del args[0].source
            args[0].__class__ = torch.Tensor  # type: ignore[assignment]
            return result
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # A write to it could not be passed on.
        with _torch.ignoring_subclasses():
            sources = {_torch.storage_id(each): each.source for each in fetched}
            for each in trees.leaves(result, torch.Tensor):
                if _is_plain(each) and (source := sources.get(_torch.storage_id(each))) is not None:
                    Fetched.of(each, source)
        return result

    def as_plain_tensor(self) -> torch.Tensor:
        with _torch.ignoring_subclasses():
            return self.detach().requires_grad_(self.requires_grad)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.as_plain_tensor())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_plain_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        memo.setdefault(id(memo), []).append(plain := self.as_plain_tensor())
        return plain.__deepcopy__(memo)

    # The codec sends a subclass's class and state by itself.

    def __getstate__(self) -> bool:
        return True

    def __setstate__(self, _state: Any) -> None:
        self.__class__ = torch.Tensor  # type: ignore[assignment]


def _targets_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    is_in_place = (
        name.partition(".")[0].endswith("_") and not name.endswith("__") and name not in _KEEP_THE_VALUES
    )
    first = args[0] if args else next(iter(kwargs.values()), None)
    writes_first = is_in_place or name in _WRITES or kwargs.get("inplace")
    return [first if writes_first else None, kwargs.get("out")]


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided


def fetch_state(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """A hook of `state_dict`. Tied weights share their memory."""
    for name, tensor in insides.own_tensors(module).items():
        key = prefix + name
        if type(tensor) is not StandIn or type(state.get(key)) is not StandIn or state[key] is tensor:
            continue
        earlier = state.get(tensor.last_key)
        if tensor.last_value is not None and earlier is not None and tensor.last_value() is earlier:
            state[key] = earlier.detach()
            continue
        state[key] = unfetched.value_of(tensor, functools.partial(_as_fetched, weakref.ref(tensor)))
        tensor.last_key, tensor.last_value = key, weakref.ref(state[key])
    if not insides.is_inside_state_dict_with(fetch_state, inspect.currentframe()):
        unfetched.close_groups()


def _as_fetched(stand_in: weakref.ref[StandIn], values: torch.Tensor) -> torch.Tensor:
    return Fetched.of(values, _Source(stand_in, values.detach())) if _is_plain(values) else values
