"""Runs torch's own optimizers where a split model's parameters are.

Each worker has an optimizer of the same class for its part. The user's keeps stand-ins in its `state`, and
what is put there instead, as by `load_state_dict`, goes to the workers before the next step.
"""

from __future__ import annotations

import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc import _torch, autograd, trees
from aiorpc._torch import optimizers, patches
from aiorpc.concurrency.gathering import gather
from aiorpc.errors import RefLost
from aiorpc.lowlevel import is_cut_off
from aiorpc.nn.splitting import exchange, gradients, unfetched
from aiorpc.nn.splitting.exchange import ChangeWriter, Keeping, Reader, Reply, Request, Writer
from aiorpc.nn.splitting.stand_ins import StandIn, locations_of

LOST_WORKER = (
    "a worker of the optimizer is out of reach, so no worker takes the step. Once it is back, load the "
    "model's state and then the optimizer's."
)
_BATCH_BYTES = 8 << 20
_FROM_A_SCALER = ("grad_scale", "found_inf")  # Attributes that a fused optimizer reads.

_parts = WeakIdKeyDictionary()  # By optimizer: its class, parameters and their types then, and its `_Part`s.


def watch_torch() -> None:
    patches.check_steps(_divert_step)


def _divert_step(optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes the step that of the parameters here, with a closure that steps the others."""
    groups = optimizer.param_groups
    if not any(StandIn in map(type, group["params"]) for group in groups):
        return None
    if (kind := _separable_class(optimizer)) is None or any(group.get("differentiable") for group in groups):
        return None
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    local = object.__new__(type(optimizer))
    vars(local).update(vars(optimizer))
    local.param_groups = []

    def step_elsewhere() -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            _step(optimizer, kind)
        for group in optimizer.param_groups:
            if here := [each for each in group["params"] if type(each) is not StandIn]:
                local.param_groups.append({**group, "params": here})
        return loss

    return (local, step_elsewhere), {}


def _separable_class(optimizer: Any) -> type | None:
    """The class whose `step` it has, if that is known to update each parameter by itself."""
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.optim.") or kind.__module__ == "transformers.optimization":
            return None if kind is Optimizer or issubclass(kind, torch.optim.LBFGS) else kind
        if any(callable(each) and name != "__init__" for name, each in vars(kind).items()):
            return None
    return None


def _step(optimizer: Any, kind: type) -> None:
    lists = [[each for each in group["params"] if type(each) is StandIn] for group in optimizer.param_groups]
    earlier, parts = _parts.get(optimizer, ([], []))
    is_regrouped = list(map(len, earlier)) != list(map(len, lists)) or not _are_same(
        chain(*earlier), chain(*lists)
    )
    if is_regrouped or any(is_cut_off(part.stepper) for part in parts):
        _refuse_if_lost(lists, optimizer.state)
        parts = _parts_for(lists, kind, optimizer.defaults)
        _parts[optimizer] = lists, parts
        if not optimizers.has_state_dict_hook(optimizer, _outlive_workers):
            optimizer.register_state_dict_post_hook(_outlive_workers, prepend=True)
    tied = gradients.collect_tied(chain(*lists))
    settings = [
        {name: value for name, value in group.items() if name not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
    extras = {name: getattr(optimizer, name) for name in _FROM_A_SCALER if hasattr(optimizer, name)}
    try:
        for part in parts:
            part.send_edits(optimizer.state)
        calls = [
            part.host.call(_Stepper.step_on, part.stepper.by_value(), settings, extras) for part in parts
        ]
        for part, reply in zip(parts, gather(calls).wait(), strict=True):
            part.take(reply, optimizer.state)
    except BaseException:
        del _parts[optimizer]  # The workers' entries may be ahead of those here.
        raise
    for each in tied:
        if each.requires_grad:
            each.spread_from(each.location.part_id)


def _refuse_if_lost(lists: list[list[StandIn]], state: dict[Any, Any]) -> None:
    """The other workers would take the step without the lost one."""
    for each in trees.leaves((lists, list(state.values())), StandIn):
        if any(is_cut_off(at.store) for at in locations_of(each)):
            raise RefLost(LOST_WORKER)


def forget(optimizer: Any) -> None:
    """Its next step starts from the state that it has here."""
    _parts.pop(optimizer, None)


def _outlive_workers(_optimizer: Any, saved: dict[str, Any]) -> None:
    saved["state"] = trees.replace(saved["state"], unfetched.outliving, StandIn)


def _are_same(some: Any, others: Any) -> bool:
    return all(map(operator.is_, some, others))


def _parts_for(lists: list[list[StandIn]], kind: type, defaults: dict[str, Any]) -> list[_Part]:
    groups: dict[int, list[list[StandIn]]] = defaultdict(lambda: [[] for _ in lists])
    for at, parameters in enumerate(lists):
        for each in parameters:
            groups[id(each.location.store)][at].append(each)
    return [_Part(each, kind, defaults) for each in groups.values()]


class _Part:
    """At the caller, for the parameters in one store."""

    def __init__(self, groups: list[list[StandIn]], kind: type, defaults: dict[str, Any]) -> None:
        self._parameters = list(chain(*groups))
        store, self._id, _, _ = self._parameters[0].location
        self.host = store.with_options(grad=False)
        rows = [array("q", [each.location.row for each in group]).tobytes() for group in groups]
        self.stepper = self.host.remote(_Stepper, self._id, kind, defaults, rows)
        self._known: list[dict[Any, Any]] = [{} for _ in self._parameters]  # The entries that the worker has.

    def send_edits(self, state: dict[Any, Any]) -> None:
        batch, size = {}, 0
        entries = list(map(state.get, self._parameters, [_NONE] * len(self._known)))
        if _are_unchanged(entries, self._known):
            return
        for at, entry in enumerate(entries):
            if not _are_unchanged([entry], [self._known[at]]):
                batch[at] = dict(entry)
                size += sum(each.numel() * each.element_size() for each in trees.leaves(entry, torch.Tensor))
            if batch and (size >= _BATCH_BYTES or at == len(entries) - 1):
                request = Writer(self._id, fetches=lambda _: True).request(batch)
                self.take(
                    self.host.call(_Stepper.take_entries_on, self.stepper.by_value(), request).wait(), state
                )
                batch, size = {}, 0

    def take(self, reply: Reply | None, state: dict[Any, Any]) -> None:
        if reply is not None:
            _, changed = Reader(self._id, self._parameters[0].device, StandIn, {}).reply(reply)
            for at, (keys, values) in changed.items():
                known = self._known[at] = {
                    key: values[key] if key in values else self._known[at][key] for key in keys
                }
                if known or self._parameters[at] in state:
                    state[self._parameters[at]].clear()
                    state[self._parameters[at]].update(known)


_NONE: dict[Any, Any] = {}


def _are_unchanged(entries: Sequence[dict[Any, Any]], known: Sequence[dict[Any, Any]]) -> bool:
    now, then = (chain.from_iterable(map(dict.values, each)) for each in (entries, known))
    return list(map(len, entries)) == list(map(len, known)) and _are_same(now, then)


class _Stepper:
    """On the worker."""

    def __init__(
        self, store: Any, part_id: bytes, kind: Any, defaults: dict[str, Any], rows: list[bytes]
    ) -> None:
        groups = [{**defaults, "params": list(map(store.__getitem__, array("q", each)))} for each in rows]
        self._part_id, self._parameters = part_id, [each for group in groups for each in group["params"]]
        self._optimizer = optimizer = object.__new__(kind)
        Optimizer.__setstate__(
            optimizer, {"defaults": defaults, "state": defaultdict(dict), "param_groups": groups}
        )
        self._groups = groups
        self._reported: list[dict[Any, Any]] = [{} for _ in self._parameters]
        autograd.add_updater(self, store)

    @staticmethod
    def step_on(
        _store: Any, self: _Stepper, settings: list[dict[str, Any]], extras: dict[str, Any]
    ) -> Reply | None:
        optimizer, context = self._optimizer, autograd.native_id()
        groups = zip(settings, self._groups, strict=True)
        optimizer.param_groups = [
            {**own, "params": group["params"]} for own, group in groups if group["params"]
        ]
        vars(optimizer).update(extras)
        try:
            with autograd.updating(self._parameters, context):
                autograd.preserve([each for each in self._parameters if each.grad is not None], context)
                optimizers.step(optimizer)
        finally:
            for name in extras:
                delattr(optimizer, name)
        return self._report(())

    @staticmethod
    def take_entries_on(_store: Any, self: _Stepper, request: Request) -> Reply | None:
        device = self._parameters[0].device
        entries = Reader(self._part_id, device, StandIn, {}).request(*request)
        for at, entry in entries.items():
            own = trees.replace(entry, _of_its_own, torch.Tensor)
            group = next(each for each in self._groups if each["params"])
            if isinstance(own.get("step"), torch.Tensor) and not (
                group.get("fused") or group.get("capturable")
            ):
                own["step"] = own["step"].to(_torch.CPU)
            self._optimizer.state[self._parameters[at]], self._reported[at] = own, {}
        return self._report(entries)

    def _report(self, also: Any) -> Reply | None:
        """For each entry that has changed, its keys and its new values. The tensors stay here."""
        entries = list(map(self._optimizer.state.get, self._parameters, [_NONE] * len(self._reported)))
        if not also and _are_unchanged(entries, self._reported):
            return None
        changed = {}
        for at, (entry, earlier) in enumerate(zip(entries, self._reported, strict=True)):
            if at in also or not _are_unchanged([entry], [earlier]):
                new = {key: value for key, value in entry.items() if earlier.get(key, _NONE) is not value}
                changed[at], self._reported[at] = (list(entry), new), dict(entry)
        return ChangeWriter(self._part_id).reply((Keeping(lambda _: True), changed))


def _of_its_own(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, so that it does not keep a transport's buffer. One that was here already stays shared."""
    return tensor if exchange.is_in_a_store(tensor) else tensor.clone()
