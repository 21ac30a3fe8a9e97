"""The caller's side of a split model in a pipeline: it sends each stage a copy, and takes their changes."""

from __future__ import annotations

import functools
import inspect
import marshal
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.codec import definitions
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.jobs import in_thread
from aiorpc.nn import packets
from aiorpc.nn.pipeline import copies
from aiorpc.nn.pipeline.feeds import payload_of
from aiorpc.nn.splitting import additions, ambient, balancing, contents, host, placed, variables
from aiorpc.nn.splitting.contents import PLACE, is_split
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, VARIABLES, ChangeWriter, Reader, Writer
from aiorpc.nn.splitting.part import parts_of
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn, locations_of
from aiorpc.nn.splitting.used_code import UsedCode
from aiorpc.order import fence
from aiorpc.rref import RRef
from aiorpc.scripting.shortcuts import snapshot_of

_CHANGED_TWICE = (
    "the model or loss_fn changes its own state, and so has an earlier call that was still under way. Await "
    "each call before the next."
)


class Original:
    """For as long as the pipeline lasts."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        additions.place_in(model)
        self.hosts: dict[bytes, RRef[Any]] = {}  # By the ids of their parts, in the order of the forward.
        for module in balancing.in_order_of_use(model):
            if (place := vars(module).get(PLACE)) is not None:
                self.hosts.setdefault(place.part.id, place.part.host)
        for location in (each for tensor in _stand_ins(model) for each in locations_of(tensor)):
            self.hosts.setdefault(location.part_id, location.store)
        if not self.hosts:
            raise ValueError("no part of the model is on a worker; call aiorpc.nn.split() first")
        self.used_code = UsedCode(set(map(host.class_to_send, model.modules())))
        self.changes_taken = 0

    def without_cache(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A transformers model would fill a key-value cache, which is of no use here and has to travel."""
        model = getattr(self.model, "get_base_model", lambda: self.model)()
        caches = getattr(getattr(model, "config", None), "use_cache", False)
        if caches and "use_cache" in inspect.signature(model.forward).parameters:
            return {"use_cache": False, **kwargs}
        return kwargs


class Copies:
    """For one step."""

    target_stage: int | None = None

    def __init__(self, original: Original, loss_fn: Any, device_type: str) -> None:
        self._original, self._changes_seen = original, original.changes_taken
        modules, stages = list(original.model.modules()), list(original.hosts)
        hooks = [hook for each in modules for hook in copies.hooks_of(each)]
        own = (each for module in modules for each in insides.own_tensors(module).values())
        if any(type(each) is not StandIn and each is not None and each.requires_grad for each in own):
            fence.wait(lambda each: each.kind.changes_weights)  # Their values are read now.
        self._stand_ins = stand_ins = _stand_ins(original.model)
        known = {MODULES: Snapshot.of_roots(modules), ARGUMENTS: Snapshot.of_roots(stand_ins)}
        classes = list(map(host.class_to_send, modules))
        distinct = {kind: index for index, kind in enumerate(dict.fromkeys(classes))}
        value = list(map(_state_of, modules)), loss_fn
        writer = Writer(b"", known)
        packet = writer.pack(value)

        original.used_code.add(distinct)
        self._variables = sender = variables.Sender(original.used_code, _pack_variables)
        origins, keys, of_variables = sender.update(writer.code)
        used_code = original.used_code = sender.used_code
        if used_code.uses_a_split_model and _in_classes(used_code):
            raise RuntimeError(
                "in a pipeline, the model's code cannot reach a split model through a global; use an "
                "attribute"
            )
        self._variable_roots = roots = [sender.roots()[0], *used_code.script_classes]
        if vars(roots[0]) or roots[1:]:  # What the model shares with those has to stay one object.
            packet = ChangeWriter(b"", {**known, VARIABLES: Snapshot(roots, lambda _: True)}).pack(value)
        self._roots = [*modules, [loss_fn, *hooks], *roots]

        self._tensors = list(packet[1])
        parameters = [row for row, each in enumerate(packet[1]) if isinstance(each, nn.Parameter)]
        payload, leaves = payload_of(packet)
        variables_payload, more = payload_of(of_variables) if of_variables else (None, [])
        by_value = list(filter(definitions.goes_by_value, [*distinct, *used_code.script_classes]))
        in_script = list(snapshot_of(by_value).differentiable) if by_value else []
        layout = (
            [distinct[each] for each in classes],
            [stages.index(vars(each)[PLACE].part.id) if PLACE in vars(each) else -1 for each in modules],
            [
                (each.spec, {stages.index(at.part_id): at.row for at in locations_of(each)})
                for each in stand_ins
            ],
            parameters,
            (device_type, ambient.settings(), used_code.uses_other_generators),
            (origins, keys),
        )
        shared = marshal.dumps(layout), list(distinct), payload, variables_payload, roots[1:], in_script
        self.arguments = [(copies.Copy, *shared)] * len(stages)
        self.leaves = [[*leaves, *more, *in_script]] * len(stages)
        self.loss_fn = b"" if loss_fn is None else Writer(b"", known).pack(loss_fn)[0]

    def take(self, changes: list[Any], may_get_gradients: bool) -> Future[Any] | None:
        reports = [copies.Report(*each) for each in changes]
        written: dict[int, torch.Tensor] = {}
        for row, values in (item for each in reports for item in each.tensors.items()):
            if not contents.are_equal(written.setdefault(row, values), values):
                raise RuntimeError(
                    "the model writes, on several stages, to a tensor that is not placed. Place its module."
                )
        reader = Reader(b"", _torch.CPU, StandIn, {MODULES: self._roots})
        effects = []
        for data, leaves, rows in filter(None, (each.effects for each in reports)):
            for row in rows if may_get_gradients else ():
                leaves[row].requires_grad_().register_hook(unserializable_hook(_refuse_gradient))
            effects += reader.reply(((data, leaves), None))
        if effects or written:
            if self._original.changes_taken != self._changes_seen:
                raise RuntimeError(_CHANGED_TWICE)
            self._original.changes_taken += 1
        for row, values in written.items():
            contents.overwrite(self._tensors[row], values)
        for effect in effects:
            effect.apply()
        self._variables.take(self._variable_roots, [each.change for each in effects])
        parts = list(self._original.hosts)
        tied = [(row, part) for part, each in zip(parts, reports, strict=True) for row in each.tied]
        if len(dict(tied)) < len(tied):
            raise RuntimeError("the model writes, on several stages, to a tensor that is tied between them")
        return in_thread(functools.partial(self._spread, tied)) if tied else None

    def _spread(self, tied: list[tuple[int, bytes]]) -> None:
        for row, part in tied:
            self._stand_ins[row].spread_from(part)


def _refuse_gradient(grad: torch.Tensor | None) -> None:
    if grad is not None:
        raise RuntimeError(
            "gradients go back into a pipeline only from its output, and not from what a hook or an "
            "attribute has kept. Return this tensor from the forward, or use it in forward_backward's "
            "loss_fn."
        )


def _pack_variables(value: Any) -> packets.Packet:
    return ChangeWriter(b"", leaves_out=is_split).pack(value)


def _in_classes(used_code: UsedCode) -> bool:
    """Whether it is the classes that use a split model. A function's globals travel with the model."""
    of_classes = UsedCode(used_code.script_classes)
    of_classes.add(used_code.script_classes)
    return of_classes.uses_a_split_model


def _stand_ins(model: nn.Module) -> list[StandIn]:
    """The model's tensors that have moved to its workers."""
    found: list[Any] = [each for part in parts_of(model) for each in part.tensors]
    found += [each for module in model.modules() for each in insides.own_tensors(module).values()]
    distinct = {id(each): each for each in found if type(each) is StandIn and each.location.is_locked}
    return list(distinct.values())


def _state_of(module: nn.Module) -> dict[str, Any]:
    return insides.state_to_run(placed.state_of(module))
