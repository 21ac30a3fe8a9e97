"""Finds the keepers for the objects that a `Recovery` is given."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from aiorpc.concurrency.future import Future
from aiorpc.nn.data_parallel import DataParallel
from aiorpc.nn.nesting import RemoteModel
from aiorpc.nn.pipeline import Pipeline
from aiorpc.nn.recovery import keepers
from aiorpc.nn.recovery.arguments import State
from aiorpc.nn.recovery.keepers import Action, Keeper, Phase, Structure
from aiorpc.nn.recovery.modules import GroupKeeper, ModuleKeeper
from aiorpc.nn.recovery.parts import PartModules, PartTensors
from aiorpc.nn.recovery.ring import Ring, Share, Worker
from aiorpc.nn.remote_module import RemoteModule
from aiorpc.nn.splitting import optimizers
from aiorpc.nn.splitting.part import parts_of
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.order import fence
from aiorpc.rref import RRef, target_of

# Their state dicts leave something out, or they have none.
_KEPT_WHOLE = (torch.amp.GradScaler, torch.Tensor, torch.Generator, random.Random, np.random.Generator)

NOT_GIVEN = "the optimizer has parameters on {}, of a model that Recovery was not given; pass that too"

keepers_by_class: dict[type, Callable[[Any, Inventory], Keeper]] = {}  # For the layers above.


def check(value: Any) -> None:
    has_state = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    if isinstance(value, type) or not (has_state or isinstance(value, _KEPT_WHOLE)):
        hint = "; await it first" if isinstance(value, Future) else ""
        hint = "; pass its items one by one" if isinstance(value, list | tuple | dict) else hint
        raise TypeError(
            "Recovery takes objects with state_dict() and load_state_dict(), "
            f"not {type(value).__name__}{hint}"
        )


class Inventory:
    def __init__(self, stateful: Sequence[Any], ring: Ring) -> None:
        self.keepers: list[Keeper] = [keepers.Surroundings()]
        # Each lists the parameters of this process that a `DistributedOptimizer` updates.
        self.in_shards: list[Callable[[], Sequence[Any]]] = []
        self._ring = ring
        self._seen: dict[int, Any] = {}
        self._structures: list[Structure] = []
        self._parts: set[bytes] = set()
        self._modules: dict[Hashable, ModuleKeeper] = {}
        self._workers: dict[Hashable, Worker] = {}
        for each in sorted(stateful, key=lambda each: isinstance(each, torch.optim.Optimizer)):
            self._add(each)
        listings = [functools.partial(getattr, each, "objects") for each in self._structures]
        self.keepers.append(keepers.LocalTensors([*self.in_shards, *listings]))
        self.keepers.sort(key=lambda each: (each.phase, each.is_remote))
        # What lists tensors goes before what reads them.
        self.in_saving_order = sorted(self.keepers, key=lambda each: not isinstance(each, Structure))

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def state(self) -> State:
        kept = {id(each): each for keeper in self.in_saving_order for each in keeper.here()}
        listed = [each for keeper in self.keepers for each in keeper.listed()]
        return State(kept, listed, [each for keeper in self.keepers for each in keeper.perhaps_here(kept)])

    def learning_rates(self) -> list[float]:
        groups = (group for each in self._optimizers() for group in each.param_groups)
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]

    def lacks_a_scheduler(self) -> bool:
        """A scheduler of torch's leaves its mark in the groups."""
        has_one = any("initial_lr" in group for each in self._optimizers() for group in each.param_groups)
        return has_one and not any(isinstance(each, keepers.Stateful) for each in self.keepers)

    def check_optimizer(self, optimizer: Any) -> None:
        """Of one that is about to step."""
        if self.has(optimizer):
            return
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        in_models = {id(each) for own in self._structures for each in own.objects}
        sharded = {id(each) for listed in self.in_shards for each in listed()}
        is_remote = isinstance(optimizer, fence.KeepsOrder) or StandIn in map(type, parameters)
        if is_remote or not (in_models - sharded).isdisjoint(map(id, parameters)):
            raise RuntimeError(
                f"this step uses a {type(optimizer).__name__} that Recovery was not given, and so could not "
                "take back; pass it too"
            )

    def _optimizers(self) -> list[Any]:
        return [each for each in self._seen.values() if isinstance(each, torch.optim.Optimizer)]

    def worker_of(self, module: RRef[Any]) -> Worker | None:
        return self._workers.get(target_of(module))

    def _add(self, value: Any) -> None:
        if self.has(value):
            return
        self._seen[id(value)] = value
        if isinstance(value, Pipeline):
            for each in value.stages if value.model is None else [value.model]:
                self._add(each)
        elif isinstance(value, RemoteModule):
            self._add_module(value.ref)
        elif isinstance(value, DataParallel):
            self.keepers.append(GroupKeeper(value, [self._add_module(each.ref) for each in value.replicas]))
        elif kinds := [kind for kind in keepers_by_class if isinstance(value, kind)]:
            self.keepers.append(keepers_by_class[kinds[0]](value, self))
        elif isinstance(value, torch.nn.Module):
            self._add_parts(value)
            self._add_structure(Structure(value, Phase.ATTRIBUTES))
        elif isinstance(value, torch.optim.Optimizer):
            self._add_structure(_TorchOptimizer(value, Phase.OPTIMIZERS))
        elif isinstance(value, _KEPT_WHOLE):
            self._add_structure(Structure(value, Phase.OBJECTS))
        else:
            self.keepers.append(keepers.Stateful(value))

    def _add_module(self, ref: RRef[Any]) -> ModuleKeeper:
        if (place := target_of(ref)) not in self._modules:
            worker = self._workers[place] = self._ring.join(ref)
            self.keepers.append(self._modules.setdefault(place, ModuleKeeper(ref, worker)))
        return self._modules[place]

    def _add_parts(self, model: torch.nn.Module) -> None:
        for part in (each for each in parts_of(model) if each.id not in self._parts):
            self._parts.add(part.id)
            worker = self._workers[target_of(part.host)] = self._ring.join(part.host)
            self.keepers += [PartTensors(part, worker, self._objects), PartModules(part)]

    def _add_structure(self, structure: Structure) -> None:
        self.keepers.append(structure)
        self._structures.append(structure)
        for each in structure.objects:
            if isinstance(each, RemoteModel | fence.KeepsOrder):
                self._add(each)
            elif isinstance(each, torch.optim.Optimizer):
                self._seen[id(each)] = each
            elif isinstance(structure, _TorchOptimizer) and self._is_elsewhere(each):
                raise ValueError(NOT_GIVEN.format(each.location.store.owner))

    def _is_elsewhere(self, value: Any) -> bool:
        return type(value) is StandIn and value.location.part_id not in self._parts

    def _objects(self) -> list[Any]:
        return list({id(each): each for structure in self._structures for each in structure.objects}.values())


class _TorchOptimizer(Structure):
    def save(self, share: Share) -> Action:
        restore_structure, inner = super().save(share), self.objects

        def restore() -> None:
            restore_structure()
            for each in inner:
                if isinstance(each, torch.optim.Optimizer):
                    optimizers.forget(each)

        return restore
