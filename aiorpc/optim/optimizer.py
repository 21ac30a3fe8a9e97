"""One optimizer over parameters in any number of processes."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from aiorpc import _torch
from aiorpc._torch import optimizers
from aiorpc.autograd import Context, holds_of, id_of_context
from aiorpc.concurrency.future import Future, add_listener, failed, has_failed
from aiorpc.concurrency.gathering import all_done, gather
from aiorpc.errors import RefLost
from aiorpc.lowlevel import is_cut_off
from aiorpc.nn import data_parallel
from aiorpc.nn.splitting.optimizers import LOST_WORKER
from aiorpc.optim import coupling, states
from aiorpc.optim.clients import LocalShardClient, end_of_queues
from aiorpc.optim.placement import (
    Part,
    Placement,
    Slot,
    Tie,
    on_loop_of,
    parse_groups,
    parse_ties,
    place,
    refuse_if_coupled,
    renewed,
)
from aiorpc.optim.settings import Place, Settings, SettingsSync, WatchedGroup
from aiorpc.order import fence, operations

T = TypeVar("T")

_REGROUPED = (
    "the parameters in a DistributedOptimizer's param_groups cannot be added, removed or moved. Use "
    "add_param_group(), freeze them with requires_grad_(False), or create a new optimizer."
)


class DistributedOptimizer(torch.optim.Optimizer, fence.KeepsOrder):
    """Runs a torch optimizer next to each parameter. Get one from `create`.

    `param_groups` is local. Changes to it go out with the next step, so torch's schedulers drive it, and what
    the optimizer writes there comes back. Methods start at once and take effect in program order, awaited or
    not.
    """

    def __init__(
        self, optimizer_class: type[torch.optim.Optimizer], defaults: Settings, placement: Placement
    ) -> None:
        if not isinstance(placement, Placement):
            raise TypeError("use `await DistributedOptimizer.create(...)`")
        # The constructor of the base class insists on local tensors.
        super().__setstate__({"defaults": placement.defaults, "param_groups": []})
        self._optimizer_class = optimizer_class
        self._given_defaults = defaults
        self._first_defaults = self._known_defaults = dict(self.defaults)
        self._placements: list[Placement] = []  # One for `create`, and one for each `add_param_group`.
        self._updates = 0  # How many calls that change its state have been started.
        self._parts: list[Part] = []
        self._ties: list[Tie] = []
        self._members: list[list[Any]] = []  # The "params" of each group.
        self._local: list[LocalShardClient] = []
        self._extent = operations.Extent()
        self._sync = SettingsSync()
        self._overflows: list[Any] | None = None  # While a `GradScaler` steps.
        self._adding: Future[None] | None = None
        self._take_in(placement)

    def _take_in(self, placement: Placement) -> None:
        for group in placement.param_groups:
            self._members.append(list(group["params"]))
            if not coupling.is_torchs_own(self._optimizer_class):
                on_read = functools.partial(_on_read, self._sync, self._extent, len(self.param_groups))
                group = WatchedGroup(group, on_read)
            self.param_groups.append(group)
        self._take_shards(placement)

    def _take_shards(self, placement: Placement) -> None:
        self._placements.append(placement)
        shards = [part.shard for part in placement.parts]
        for shard in shards:
            shard.add_to(self._extent)
        self._sync.add(self.param_groups, shards)
        self._parts, self._ties = [*self._parts, *placement.parts], [*self._ties, *placement.ties]
        self._local = [*self._local, *(shard for shard in shards if isinstance(shard, LocalShardClient))]

    async def _place_again(self, count: int) -> None:
        """Makes new shards, without state, for the first `count` placements."""
        placements: list[Placement] = []
        for earlier in self._placements[:count]:
            groups, first = renewed(earlier.given[0]), sum(len(each.param_groups) for each in placements)
            new = await place(self._optimizer_class, self._given_defaults, groups, earlier.given[1], first)
            if _sizes(new.param_groups) != _sizes(self.param_groups[first:][: len(groups)]):
                raise RuntimeError("the optimizer's modules have other parameters than it was made with")
            placements.append(new)
        new_groups = [group for each in placements for group in each.param_groups]
        parts = [part for each in placements for part in each.parts]
        await refuse_if_coupled(self._optimizer_class, self._given_defaults, new_groups, parts)
        del self.param_groups[len(new_groups) :], self._members[len(new_groups) :]
        for members, group in zip(self._members, new_groups, strict=True):
            for placeholder, new_one in zip(members, group["params"], strict=True):
                placeholder.slot = new_one.slot
        self._placements, self._parts, self._ties, self._local = [], [], [], []
        self._known_defaults = self._first_defaults
        self._extent.clear()
        self._sync.forget_shards()
        for each in placements:
            self._take_shards(each)

    @property
    def state(self) -> Any:
        return states.RemoteState(self._clear_state)

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        if state:
            self.state.update(state)
        self._clear_state()

    def _clear_state(self) -> None:
        self._start(
            operations.LOAD, 0, lambda: all_done([part.shard.call("clear_state") for part in self._parts])
        )

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled; save its state_dict()")

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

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
            placement = await place(optimizer_class, defaults, groups, ties)
            await refuse_if_coupled(optimizer_class, defaults, placement.param_groups, placement.parts)
            optimizer = cls(optimizer_class, defaults, placement)
            await all_done(optimizer._spread_values(0, frozen_too=True))
            return optimizer

        return on_loop_of(groups).then(build)

    @optimizers.with_step_hooks
    def step(self, context: Context | None = None) -> Future[None]:  # type: ignore[override]
        """Updates the parameters from `.grad` or, given a context or inside one, from its gradients."""
        context_id = id_of_context(context)
        if self._overflows is not None:
            call: tuple[Any, ...] = "step_unless", context_id, self._overflows
        else:  # A call without arguments has no payload, which makes it much cheaper.
            call = ("step", context_id) if context_id else ("step",)
        return self._start(operations.STEP, context_id, self._update, context_id, *call)

    def train(self) -> Future[None]:
        """Calls the optimizer's `train`, if it has one, as schedule-free optimizers do."""
        return self._start(operations.LOAD, 0, self._update, 0, "switch_mode", "train")

    def eval(self) -> Future[None]:
        """Calls the optimizer's `eval`, if it has one."""
        return self._start(operations.LOAD, 0, self._update, 0, "switch_mode", "eval")

    def zero_grad(self, set_to_none: bool = True) -> Future[None]:  # type: ignore[override]
        """Clears `.grad` or, inside a context, its gradients."""
        context_id = id_of_context(None)
        return self._start(operations.CLEAR, context_id, self._zero_grad, context_id, bool(set_to_none))

    def _zero_grad(self, context_id: int, set_to_none: bool) -> Future[None]:
        args = (context_id, set_to_none) if context_id or not set_to_none else ()
        calls = [part.shard.call("zero_grad", *args) for part in self._parts]
        return _as_update(calls, context_id)

    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *,
        context: Context | None = None,
    ) -> Future[torch.Tensor]:
        """Clips by the norm over all parameters, sparse ones included, and returns that norm."""
        context_id = id_of_context(context)
        arguments = context_id, float(max_norm), float(norm_type), error_if_nonfinite
        return self._start(operations.SCALE, context_id, self._clip, *arguments)

    def _clip(
        self, context_id: int, max_norm: float, norm_type: float, error_if_nonfinite: bool
    ) -> Future[torch.Tensor]:
        calls = self._collect_gradients(context_id)
        norms = [
            part.shard.keep("gradient_norms", context_id, norm_type)
            for part in self._parts
            if not part.is_replica
        ]
        total = self._parts[0].shard.keep("total_norm", norms, norm_type, error_if_nonfinite)
        calls += [part.shard.call("clip_gradients", context_id, max_norm, total) for part in self._parts]
        return _as_update(calls, context_id, calls[-1].value)

    def state_dict(self) -> Future[dict[str, Any]]:  # type: ignore[override]
        """What the same optimizer would return in one process, given the parameters in the same order."""
        for hook in _torch.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        return self._start(operations.READ, 0, self._state_dict)

    def _state_dict(self) -> Future[dict[str, Any]]:
        number = {slot: index for index, slot in enumerate(self._slots())}
        param_groups = [
            {**copy.deepcopy(group), "params": [number[each.slot] for each in group["params"]]}
            for group in self.param_groups
        ]
        parts = [part for part in self._parts if not part.is_replica]
        self._sync.begin_round(self.param_groups)
        asked = [self._send(part, "state_dict") for part in parts]

        def merge(answers: Future[list[dict[str, Any]]]) -> dict[str, Any]:
            merged = states.merged(parts, answers.value(), number, param_groups)
            for hook in _torch.optimizer_hooks(self, "state_dict_post"):
                merged = merged if (changed := hook(self, merged)) is None else changed
            return merged

        return gather(asked).then(merge)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Future[None]:  # type: ignore[override]
        """Takes the state of a torch optimizer or of this class, however its parameters were placed."""
        for hook in _torch.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = copy.copy(state_dict)
            state_dict = state_dict if (changed := hook(self, state_dict)) is None else changed
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
            raise TypeError("an optimizer's state dict is a mapping with 'state' and 'param_groups'")
        if not any(map(_is_closed, self._extent.connections)):
            return self._start(operations.LOAD, 0, self._load_state_dict, state_dict)
        self._check_sizes(state_dict["param_groups"])
        if any(part.near.module is not None and is_cut_off(part.near.module) for part in self._parts):
            return failed(RefLost("a worker of the optimizer is lost; load the split model's state first"))

        async def rebuild(_: object) -> None:
            await self._place_again(len(self._placements))
            await self._load_state_dict(state_dict)

        self._adding = on_loop_of(self._placements[0].given[0]).then(rebuild)
        return self._adding

    def _check_sizes(self, saved: Sequence[Mapping[str, Any]]) -> None:
        if (theirs := _sizes(saved)) != (ours := _sizes(self.param_groups)):
            raise ValueError(f"the state dict has groups of {theirs} parameters, and the optimizer of {ours}")

    def _load_state_dict(self, state_dict: Mapping[str, Any]) -> Future[None]:
        saved, state = state_dict["param_groups"], state_dict["state"]
        self._check_sizes(saved)
        number = dict(
            zip(self._slots(), (index for group in saved for index in group["params"]), strict=True)
        )
        extras = {name: value for name, value in state_dict.items() if name not in ("state", "param_groups")}
        shares = [states.extras_for([number[slot] for slot in part.slots], extras) for part in self._parts]
        for group, loaded in zip(self.param_groups, saved, strict=True):
            group.update(copy.deepcopy({name: value for name, value in loaded.items() if name != "params"}))
        self._sync.begin_round(self.param_groups, everything=True)
        shared = {name: value for name, value in state.items() if not isinstance(name, int)}
        calls = []
        for part, share in zip(self._parts, shares, strict=True):
            own = {at: state[number[slot]] for at, slot in enumerate(part.slots) if number[slot] in state}
            calls.append(self._send(part, "load_state_dict", own | shared, share))

        def finish(loaded: Future[None]) -> None:
            loaded.value()
            for hook in hooks:
                hook(self)

        hooks = _torch.optimizer_hooks(self, "load_state_dict_post")
        return all_done(calls).then(finish) if hooks else all_done(calls)

    def add_param_group(self, param_group: dict[str, Any]) -> Future[None]:  # type: ignore[override]
        """Takes effect when its future finishes. Until then the other methods block or, on a loop, raise."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not {type(param_group).__name__}")
        groups = parse_groups(_edits(self._first_defaults, self.defaults) | param_group)
        optimizer_class = self._optimizer_class

        async def add(_: object) -> None:
            taken = [slot.key for slot in self._slots()] + [tie.follower_key for tie in self._ties]
            added = await place(optimizer_class, self._given_defaults, groups, (), len(self._members), taken)
            whole = [*self.param_groups, *added.param_groups], [*self._parts, *added.parts]
            await refuse_if_coupled(optimizer_class, self._given_defaults, *whole)
            self._take_in(added)

        is_first = self._adding is None or self._adding.done()
        self._adding = (on_loop_of(groups) if is_first else self._adding).then(add)  # type: ignore[union-attr]
        return self._adding

    def _start(
        self, kind: operations.Kind, context_id: int, send: Callable[..., Future[T]], *args: Any
    ) -> Future[T]:
        """Runs `send` in program order. If this thread can block, local parameters are then up to date."""
        extent, local = self._extent, self._local
        if self._adding is not None:
            if not self._adding.done() and not extent.can_block():
                raise RuntimeError(
                    "await add_param_group() or load_state_dict() before the optimizer's next call"
                )
            fence.wait_for([self._adding])
            self._adding, local = None, self._local
        if list(map(_parameters_of, self.param_groups)) != self._members:
            raise RuntimeError(_REGROUPED)
        if kind is operations.STEP and any(map(_is_closed, extent.connections)):
            return fence.start(kind, extent, lambda: failed(RefLost(LOST_WORKER)), context_id)
        self._updates += kind.changes_weights
        if self.defaults != self._known_defaults:
            self._send_defaults()
        if data_parallel.unreduced and kind.reads_gradients and not context_id:
            data_parallel.reduce_gradients(extent)
        send = functools.partial(send, *args)
        if not local:
            return fence.start(kind, extent, send, context_id)
        remainder = functools.partial(end_of_queues, local)
        future = fence.start(kind, extent, send, context_id, blocks=True, remainder=remainder)
        if extent.can_block():
            fence.wait_for([shard.queued for shard in local])
        return future

    def _send_defaults(self) -> None:
        changes, self._known_defaults = _edits(self._known_defaults, self.defaults), dict(self.defaults)
        self._start(
            operations.LOAD,
            0,
            lambda: all_done([part.shard.call("update_defaults", changes) for part in self._parts]),
        )

    def _slots(self) -> list[Slot]:
        return [each.slot for group in self.param_groups for each in group["params"]]

    def _send(self, part: Part, method: str, *args: Any) -> Future[Any]:
        """Calls a method of a shard, with the `changes` of settings that the shard has yet to hear of."""
        sync, shard = self._sync, part.shard
        if not (due := sync.take_due(shard)):
            return shard.call(method, *args)
        changes = [
            {name: value for name, value in self.param_groups[at].items() if (at, name) in due}
            for at in part.groups
        ]
        call = shard.call(method, *args, changes=changes)
        add_listener(call, lambda done: sync.put_back(shard, due) if has_failed(done) else None)
        return call

    def _update(self, context_id: int, method: str, *args: Any) -> Future[None]:
        """Runs a method that moves the parameters. What it writes into the groups shows here at its end."""
        sync, groups, parts = self._sync, self.param_groups, self._parts
        number = sync.begin_round(groups)
        before = self._collect_gradients(context_id) if self._ties and method != "switch_mode" else []
        calls = [self._send(part, method, *args) for part in parts]

        def take_writes() -> None:
            written: dict[Any, dict[Place, Any]] = {}
            for part, call in zip(parts, calls, strict=True):
                if not has_failed(call):
                    written[part.shard] = writes = {}
                    for (at, name), value in (call.value() or {}).items():
                        writes[part.groups[at], name] = value
            if any(written.values()):
                sync.end_round(number, groups, written)

        after = self._spread_values(context_id) if self._ties else []
        return _as_update([*before, *calls, *after], context_id, take_writes)

    def _collect_gradients(self, context_id: int) -> list[Future[Any]]:
        """Moves each tied parameter's gradient to its leader. Doing it twice changes nothing."""
        calls = []
        for tie in self._ties:
            gradient = tie.follower.keep("take_gradient", context_id, tie.follower_key)
            calls.append(tie.leader.call("add_gradient", context_id, tie.leader_key, gradient))
        return calls

    def _spread_values(self, context_id: int, *, frozen_too: bool = False) -> list[Future[Any]]:
        calls = []
        for tie in self._ties:
            value = tie.leader.keep("read_parameter" if frozen_too else "read_unless_frozen", tie.leader_key)
            calls.append(tie.follower.call("write_parameter", context_id, tie.follower_key, value))
        return calls


class Overflows(NamedTuple):
    """Whether each shard has an infinite or NaN gradient, and whether any has."""

    of_shards: list[Any]
    overall: Future[bool]


def unscale(
    optimizer: DistributedOptimizer, factor: float, context: Context | None
) -> tuple[Overflows, Future[None]]:
    """Multiplies the gradients by `factor` and looks for overflows, for a `GradScaler`."""
    context_id, made = id_of_context(context), []

    def send() -> Future[None]:
        of_shards = [part.shard.keep("unscale", context_id, factor) for part in optimizer._parts]
        made.append(Overflows(of_shards, optimizer._parts[0].shard.call("any_of", of_shards)))
        return _as_update([made[0].overall], context_id)

    unscaled = optimizer._start(operations.SCALE, context_id, send)
    return made[0], unscaled


def step_unless(
    optimizer: DistributedOptimizer, overflows: list[Any], context: Context | None
) -> Future[None]:
    """Steps unless the shards find an overflow. It goes through `step`, which schedulers watch."""
    optimizer._overflows = overflows
    try:
        return optimizer.step(context)
    finally:
        optimizer._overflows = None


class Insides:
    """What `Recovery` needs of an optimizer."""

    def __init__(self, optimizer: DistributedOptimizer) -> None:
        self._optimizer = optimizer

    @property
    def placements(self) -> list[Placement]:
        fence.wait_for(filter(None, [self._optimizer._adding]))
        return self._optimizer._placements

    @property
    def updates(self) -> int:
        return self._optimizer._updates

    def place_again(self, count: int) -> None:
        optimizer = self._optimizer
        on_loop_of(self.placements[0].given[0]).then(lambda _: optimizer._place_again(count)).wait()

    def load(self, saved: Sequence[Any]) -> None:
        """Calls each shard's `load_saved`, with all the settings that are here."""
        optimizer = self._optimizer
        optimizer._sync.begin_round(optimizer.param_groups, everything=True)
        pairs = zip(optimizer._parts, saved, strict=True)
        all_done([optimizer._send(part, "load_saved", each) for part, each in pairs]).wait()


def _sizes(groups: Sequence[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


_is_closed = operator.attrgetter("closed")
_parameters_of = operator.itemgetter("params")


def _edits(before: Settings, now: Settings) -> Settings:
    return {name: value for name, value in now.items() if name not in before or before[name] is not value}


def _on_read(sync: SettingsSync, extent: operations.Extent, group: int, name: str) -> None:
    """Waits for the task's unfinished steps, which may be writing the setting that is being read."""
    steps = [
        each.future for each in fence.unfinished() if each.extent is extent and each.kind.changes_weights
    ]
    if extent.can_block():
        fence.wait_for(filter(None, steps))
    elif any(steps):
        sync.note_early_read((group, name))


def _as_update(
    calls: list[Future[Any]], context_id: int, finish: Callable[[], Any] | None = None
) -> Future[Any]:
    # The workers keep a context's gradients for these calls, even if its block ends first.
    return fence.hold_passes(calls, context_id, context_id and holds_of(context_id), finish)
