"""One optimizer over parameters in any number of processes."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from aiorpc import _torch
from aiorpc.autograd import contexts, fence
from aiorpc.autograd.contexts import Context
from aiorpc.concurrency.future import Future, add_listener, end_of, finished, has_failed
from aiorpc.concurrency.gathering import all_done, gather
from aiorpc.optim import shard
from aiorpc.optim.placement import Part, Placement, Slot, on_loop_of, parse_groups, parse_ties, place
from aiorpc.optim.settings import Exchange, Place, Settings, agreed, fingerprint, settings_of

_ADDED_APART = (
    "the optimizer writes into its param_groups, and a group from add_param_group() has an optimizer of its "
    "own. If what it writes comes from all groups together, as a learning-rate-free optimizer's estimate "
    "does, give them all to create()."
)
# In a state dict, in place of an entry of the optimizer's own that differs between shards.
_BY_PART = "aiorpc.by_parameters"


class DistributedOptimizer(torch.optim.Optimizer):
    """Runs a torch optimizer next to each parameter. Get one from `create`.

    `param_groups` is local. Changes to it go out with the next step, so torch's schedulers drive it, and what
    the optimizer writes there comes back. Methods start at once and keep their order, among themselves and
    with the calls of the remote modules.
    """

    def __init__(
        self, optimizer_class: type[torch.optim.Optimizer], defaults: Settings, placement: Placement
    ) -> None:
        if not isinstance(placement, Placement):
            raise TypeError("use `await DistributedOptimizer.create(...)`")
        # The constructor of the base class insists on local tensors.
        self.__setstate__(
            {
                "defaults": placement.defaults,
                "state": defaultdict(dict),
                "param_groups": placement.param_groups,
            }
        )
        self._optimizer_class = optimizer_class
        self._given_defaults = defaults
        self._parts = placement.parts
        self._ties = placement.ties
        self._exchange = Exchange()
        self._exchange.add(self.param_groups, [part.site for part in self._parts])
        self._overflows: list[Any] | None = None  # While a `GradScaler` steps.
        self._adding: Future[None] = finished(None)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled; save its state_dict()")

    @classmethod
    def create(
        cls,
        optimizer_class: type[torch.optim.Optimizer],
        params: Any,
        *,
        tied: Iterable[Sequence[Any]] = (),
        **defaults: Any,
    ) -> Future[DistributedOptimizer]:
        """Builds `optimizer_class(..., **defaults)` wherever there are parameters.

        `params` holds remote modules, pipelines, parameter RRefs and local parameters, or torch-style groups
        of them. Each pair in `tied` trains as one parameter: the one that comes first in `params`.
        """
        if not callable(optimizer_class):
            raise TypeError(f"expected an optimizer class, not {type(optimizer_class).__name__}")
        if isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.LBFGS):
            raise TypeError("LBFGS needs a closure and all parameters in one process")
        groups, ties = parse_groups(params), parse_ties(tied)

        async def build(_: object) -> DistributedOptimizer:
            optimizer = cls(optimizer_class, defaults, await place(optimizer_class, defaults, groups, ties))
            await all_done(optimizer._spread_values(0, frozen_too=True))
            return optimizer

        return on_loop_of(groups).then(build)

    def step(self, context: Context | None = None) -> Future[None]:  # type: ignore[override]
        """Updates the parameters from `.grad` or, given a context or inside one, from its gradients."""
        context_id = contexts.id_of(context)
        calls = self._collect_gradients(context_id) if self._ties else []
        if self._overflows is None:
            return self._update(calls, context_id, shard.step, context_id)
        return self._update(calls, context_id, shard.step_unless, context_id, self._overflows)

    def train(self) -> Future[None]:
        """Calls the optimizer's `train`, if it has one, as schedule-free optimizers do."""
        return self._update([], 0, shard.switch_mode, "train")

    def eval(self) -> Future[None]:
        """Calls the optimizer's `eval`, if it has one."""
        return self._update([], 0, shard.switch_mode, "eval")

    def zero_grad(self, set_to_none: bool = True) -> Future[None]:  # type: ignore[override]
        """Clears `.grad` or, inside a context, its gradients."""
        context_id = contexts.id_of(None)
        calls = [part.site.repeat(shard.zero_grad, context_id, bool(set_to_none)) for part in self._parts]
        return _fenced(calls, context_id)

    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *,
        context: Context | None = None,
    ) -> Future[torch.Tensor]:
        """Clips by the norm over all parameters, sparse ones included, and returns that norm."""
        context_id = contexts.id_of(context)
        max_norm, norm_type = float(max_norm), float(norm_type)
        calls = self._collect_gradients(context_id)
        norms = [
            part.site.keep(shard.gradient_norms, context_id, norm_type)
            for part in self._parts
            if not part.is_replica
        ]
        total = self._parts[0].site.keep(shard.total_norm, norms, norm_type, error_if_nonfinite)
        calls += [part.site.call(shard.clip_gradients, context_id, max_norm, total) for part in self._parts]
        return _fenced(calls, context_id).then(lambda done: (done.value(), calls[-1].value())[1])

    def state_dict(self) -> Future[dict[str, Any]]:  # type: ignore[override]
        """What the same optimizer would return in one process, given the parameters in the same order."""
        for hook in _torch.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        number = {slot: index for index, slot in enumerate(self._slots())}
        param_groups = [
            {**copy.deepcopy(group), "params": [number[each.slot] for each in group["params"]]}
            for group in self.param_groups
        ]
        parts = [part for part in self._parts if not part.is_replica]
        self._exchange.begin_round(self.param_groups)
        asked = [self._ask_for_state(part) for part in parts]

        def merge(answers: Future[list[dict[str, Any]]]) -> dict[str, Any]:
            merged = _merged(parts, answers.value(), number, param_groups)
            for hook in _torch.optimizer_hooks(self, "state_dict_post"):
                merged = merged if (changed := hook(self, merged)) is None else changed
            return merged

        return gather(asked).then(merge)

    def _ask_for_state(self, part: Part) -> Future[dict[str, Any]]:
        if part.site.revision < 1:
            return part.site.call(shard.state_dict).then(lambda state: {"state": state.value()})
        return self._send(part, shard.whole_state_dict)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Future[None]:  # type: ignore[override]
        """Takes the state of a torch optimizer or of this class, however its parameters were placed."""
        for hook in _torch.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = copy.copy(state_dict)
            state_dict = state_dict if (changed := hook(self, state_dict)) is None else changed
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise TypeError("an optimizer's state dict is a mapping with 'state' and 'param_groups'")
        saved, state = state_dict["param_groups"], state_dict["state"]
        theirs, ours = ([len(group["params"]) for group in each] for each in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(f"the state dict has groups of {theirs} parameters, and the optimizer of {ours}")
        number = dict(
            zip(self._slots(), (index for group in saved for index in group["params"]), strict=True)
        )
        extras = {name: value for name, value in state_dict.items() if name not in ("state", "param_groups")}
        shares = [_extras_for([number[slot] for slot in part.slots], extras) for part in self._parts]
        for group, loaded in zip(self.param_groups, saved, strict=True):
            group.update(copy.deepcopy({name: value for name, value in loaded.items() if name != "params"}))
        self._exchange.begin_round(self.param_groups, everything=True)
        shared = {name: value for name, value in state.items() if not isinstance(name, int)}
        calls = []
        for part, share in zip(self._parts, shares, strict=True):
            own = {at: state[number[slot]] for at, slot in enumerate(part.slots) if number[slot] in state}
            last = (share,) if part.site.revision >= 1 else ()
            calls.append(self._send(part, shard.load_state_dict, own | shared, last=last))

        def finish(loaded: Future[None]) -> None:
            loaded.value()
            for hook in hooks:
                hook(self)

        hooks = _torch.optimizer_hooks(self, "load_state_dict_post")
        return all_done(calls).then(finish) if hooks else all_done(calls)

    def add_param_group(self, param_group: dict[str, Any]) -> Future[None]:  # type: ignore[override]
        """Unlike the other methods, this takes effect only when its future finishes."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not {type(param_group).__name__}")
        groups = parse_groups(param_group)

        async def add(_: object) -> None:
            taken = [slot.key for slot in self._slots()] + [tie.follower_key for tie in self._ties]
            added = await place(
                self._optimizer_class, self._given_defaults, groups, (), len(self.param_groups), taken
            )
            self.param_groups += added.param_groups
            self._exchange.add(self.param_groups, [part.site for part in added.parts])
            self._parts, self._ties = [*self._parts, *added.parts], [*self._ties, *added.ties]

        self._adding = (on_loop_of(groups) if self._adding.done() else self._adding).then(add)
        return self._adding

    def _slots(self) -> list[Slot]:
        return [each.slot for group in self.param_groups for each in group["params"]]

    def _send(
        self, part: Part, method: Callable[..., Any], *args: Any, last: Sequence[Any] = ()
    ) -> Future[Any]:
        """Calls a method whose next argument is the settings that the shard has yet to hear of."""
        exchange, site = self._exchange, part.site
        due = exchange.take_due(site)
        if not due and method is shard.step:
            return site.repeat(method, *args, [{}] * len(part.groups))
        changes = [
            {name: value for name, value in self.param_groups[at].items() if (at, name) in due} if due else {}
            for at in part.groups
        ]
        call = site.call(method, *args, changes, *last)
        if due:
            add_listener(call, lambda done: exchange.put_back(site, due) if has_failed(done) else None)
        return call

    def _update(
        self, before: list[Future[Any]], context_id: int, method: Callable[..., Any], *args: Any
    ) -> Future[None]:
        """Runs a method that moves the parameters. What it writes into the groups shows here at its end."""
        exchange, groups, parts = self._exchange, self.param_groups, self._parts
        number = exchange.begin_round(groups)
        calls = [self._send(part, method, *args) for part in parts]

        def take_writes() -> None:
            written: dict[Any, dict[Place, Any]] = {}
            for part, call in zip(parts, calls, strict=True):
                if not has_failed(call):
                    written[part.site] = writes = {}
                    for (at, name), value in (call.value() or {}).items():
                        writes[part.groups[at], name] = value
            if any(written.values()):
                exchange.end_round(number, groups, written)
                if parts[0].groups != parts[-1].groups:
                    warnings.warn(_ADDED_APART, stacklevel=1)

        after = self._spread_values(context_id) if self._ties else []
        return _fenced([*before, *calls, *after], context_id, take_writes)

    def _collect_gradients(self, context_id: int) -> list[Future[Any]]:
        """Moves each tied parameter's gradient to its leader. Doing it twice changes nothing."""
        calls = []
        for tie in self._ties:
            gradient = tie.follower.keep(shard.take_gradient, context_id, tie.follower_key)
            calls.append(tie.leader.call(shard.add_gradient, context_id, tie.leader_key, gradient))
        return calls

    def _spread_values(self, context_id: int, *, frozen_too: bool = False) -> list[Future[Any]]:
        calls = []
        for tie in self._ties:
            can_skip = not frozen_too and min(tie.leader.revision, tie.follower.revision) >= 1
            value = tie.leader.keep(
                shard.read_unless_frozen if can_skip else shard.read_parameter, tie.leader_key
            )
            calls.append(tie.follower.call(shard.write_parameter, context_id, tie.follower_key, value))
        return calls


def unscale(
    optimizer: DistributedOptimizer, factor: float, context: Context | None
) -> tuple[list[Any], Future[bool]]:
    """For a `GradScaler`. Whether each shard has an infinite or NaN gradient, and whether any has."""
    context_id, parts = contexts.id_of(context), optimizer._parts
    overflows = [part.site.keep(shard.unscale, context_id, factor) for part in parts]
    overall = parts[0].site.call(shard.any_of, overflows)
    _fenced([end_of(overall)], context_id)
    return overflows, overall


def step_unless(
    optimizer: DistributedOptimizer, overflows: list[Any], context: Context | None
) -> Future[None]:
    """The shards decide, so the step keeps its order. It goes through `step`, which schedulers watch."""
    optimizer._overflows = overflows
    try:
        return optimizer.step(context)
    finally:
        optimizer._overflows = None


def _merged(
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
    merged: Settings = {"state": dict(sorted(state.items())) | agreed(shared), "param_groups": param_groups}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        values = [answer.get(name) for answer in answers]
        if all(fingerprint(value) == fingerprint(values[0]) for value in values):
            merged[name] = values[0]
        else:
            numbers = ([number[slot] for slot in part.slots] for part in parts)
            merged[name] = {_BY_PART: list(zip(numbers, values, strict=True))}
    return merged


def _extras_for(numbers: list[int], extras: Settings) -> Settings:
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


def _fenced(
    calls: list[Future[Any]], context_id: int, finish: Callable[[], None] | None = None
) -> Future[None]:
    # The workers keep a context's gradients for these calls, even if its block ends first.
    return fence.add(calls, context_id, context_id and contexts.holds_of(context_id), finish)
