"""The state of an optimizer's shards, as that of one optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from aiorpc.optim.placement import Part, Slot
from aiorpc.optim.settings import Settings, agreed, settings_of
from aiorpc.trees import fingerprint

# In a state dict, in place of an entry of the optimizer's own that differs between shards.
_BY_PART = "aiorpc.by_parameters"


class RemoteState:
    """Stands for `Optimizer.state`, whose entries are next to the parameters."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self.clear = clear

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "a DistributedOptimizer's state stays with its parameters. Reset it with state.clear(), and read "
            "or change it through state_dict() and load_state_dict()."
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = _refuse
    get = items = keys = values = pop = popitem = setdefault = update = copy = _refuse


def merged(
    parts: list[Part],
    answers: list[dict[str, Any]],
    number: dict[Slot, int],
    param_groups: list[dict[str, Any]],
) -> dict[str, Any]:
    """One state dict from those of the shards. `param_groups` are as they were here when it was asked for."""
    state, shared, settings = {}, [], []
    for part, answer in zip(parts, answers, strict=True):
        own = answer.pop("state")
        state.update({number[part.slots[at]]: own.pop(at) for at in list(own) if isinstance(at, int)})
        shared.append(own)  # Some optimizers keep counters there, under names.
        groups = zip(part.groups, answer.pop("param_groups", ()), strict=False)
        settings.append(
            {
                (at, name): value
                for at, group in groups
                if group["params"]
                for name, value in settings_of(group).items()
                if not callable(value)
            }
        )
    for (at, name), value in agreed(settings).items():
        param_groups[at][name] = value
    whole: Settings = {"state": dict(sorted(state.items())) | agreed(shared), "param_groups": param_groups}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        values = [answer.get(name) for answer in answers]
        if all(fingerprint(value) == fingerprint(values[0]) for value in values):
            whole[name] = values[0]
        else:
            numbers = ([number[slot] for slot in part.slots] for part in parts)
            whole[name] = {_BY_PART: list(zip(numbers, values, strict=True))}
    return whole


def extras_for(numbers: list[int], extras: Settings) -> Settings:
    """For the shard that has these parameters, the entries beside "state" and "param_groups"."""
    own = dict(extras)
    for name, value in extras.items():
        if isinstance(value, dict) and _BY_PART in value:
            matches = [each for theirs, each in value[_BY_PART] if theirs == numbers]
            if not matches:
                raise ValueError(
                    f"the state dict's {name!r} loads only with the parameters placed as they were"
                )
            own[name] = matches[0]
    return own
