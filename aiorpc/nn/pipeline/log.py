"""An entry of a baton's log: what an event has returned, changed or raised."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from aiorpc.errors import SerializationError
from aiorpc.nn import packets
from aiorpc.nn.pipeline.effects import Effect, State
from aiorpc.nn.pipeline.values import Values
from aiorpc.nn.splitting.snapshots import Snapshot, follow
from aiorpc.utils.objects import ATOMS

Mark = tuple[str, list[Any], list[Any]]  # An event's name, its tensors' keys, and its numbers.
Entry = tuple[Mark, int, Any]
Outcome = tuple[Any, Sequence[Effect], Exception | None]

_TENSOR, _PLAIN, _SIZE, _PACKED, _UNSENDABLE, _IN_STATE, _IN_ARGUMENTS = range(7)
_PLAIN_TYPES = ATOMS | {torch.dtype, torch.device}
_BUILT_IN = frozenset({list, dict, set, bytearray})


class Unsendable:
    """Takes the place of a result that exists only on an earlier stage, such as a `grad_fn`."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise SerializationError(f"the forward uses, on a later stage, the result of {self._reason}")


def describe(mark: Mark) -> str:
    return f"{mark[0]} of tensors {mark[1]} and numbers {mark[2]}"


def write(mark: Mark, outcome: Outcome, values: Values, state: State, arguments: Snapshot | None) -> Entry:
    result, effects, error = outcome
    if not effects and error is None:
        if type(result) in _PLAIN_TYPES:
            return mark, _PLAIN, result
        if type(result) is torch.Size:
            return mark, _SIZE, tuple(result)
        is_bare = isinstance(result, torch.Tensor) and not packets.attributes_on(result)
        if is_bare and (name := _name_of(result, values, state))[0] == _TENSOR:
            return mark, *name
    try:
        return mark, _PACKED, _Writer(values, state, arguments).pack(outcome)
    except SerializationError as failure:
        if effects:
            raise SerializationError(
                f"what {mark[0]} has changed cannot go to the next stage: {failure}"
            ) from None
        return mark, _UNSENDABLE, f"{mark[0]}: {failure}"


def read(entry: Entry, values: Values, state: State, arguments: Sequence[Any]) -> Outcome:
    _, kind, data = entry
    if kind == _PACKED:
        return packets.unpack(data, functools.partial(_named, values, state, arguments))
    if kind == _TENSOR:
        return values.at(data), (), None
    return data if kind == _PLAIN else torch.Size(data) if kind == _SIZE else Unsendable(data), (), None


def _name_of(tensor: torch.Tensor, values: Values, state: State) -> tuple[int, Any]:
    if (key := values.known(tensor)) is None and (path := state.now.path_of(tensor)) is not None:
        return _IN_STATE, path
    return _TENSOR, values.add(tensor) if key is None else key


def _named(values: Values, state: State, arguments: Sequence[Any], name: tuple[int, Any]) -> Any:
    kind, where = name
    return (
        values.at(where)
        if kind == _TENSOR
        else follow(state.roots if kind == _IN_STATE else arguments, where)
    )


class _Writer(packets.Packer):
    """Names the tensors, and the objects that the reader has too."""

    def __init__(self, values: Values, state: State, arguments: Snapshot | None) -> None:
        super().__init__()
        self._values, self._state, self._arguments = values, state, arguments

    def name_of(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return _name_of(obj, self._values, self._state)
        if self._arguments is None or isinstance(obj, type):
            return None
        if (path := self._arguments.path_of(obj)) is not None:
            return _IN_ARGUMENTS, path
        return None if (path := self._state.now.path_of(obj)) is None else (_IN_STATE, path)

    def persistent_id(self, obj: Any) -> Any:
        return self.name_of(obj) if type(obj) in _BUILT_IN else None
