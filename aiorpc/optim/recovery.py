"""Lets `nn.Recovery` keep a `DistributedOptimizer`. After a loss, all its shards are made anew."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from aiorpc import trees
from aiorpc.concurrency.gathering import gather
from aiorpc.nn.recovery import inventory
from aiorpc.nn.recovery.keepers import Action, Keeper, Phase, Unrepeatable
from aiorpc.nn.recovery.ring import Share, Worker
from aiorpc.nn.recovery.vault import Kept, Vault
from aiorpc.optim.optimizer import DistributedOptimizer, Insides
from aiorpc.optim.placement import Part, Source
from aiorpc.optim.settings import fingerprints, settings_of
from aiorpc.rref import RRef


class OptimizerKeeper(Keeper):
    phase = Phase.OPTIMIZERS

    def __init__(self, optimizer: DistributedOptimizer, kept: inventory.Inventory) -> None:
        self._optimizer, self._insides, self._inventory = optimizer, Insides(optimizer), kept
        self._local: tuple[int, list[torch.Tensor]] = -1, []
        kept.in_shards.append(self._local_parameters)

    def _parts(self) -> list[Part]:
        return [part for each in self._insides.placements for part in each.parts]

    def _local_parameters(self) -> list[torch.Tensor]:
        if self._local[0] != len(self._insides.placements):
            found = [each for part in self._parts() for each in part.shard.local_parameters()]
            self._local = len(self._insides.placements), found
        return self._local[1]

    def _worker_of(self, near: Source) -> Worker | None:
        if not isinstance(near.value, RRef):
            return None
        if near.module is None or (worker := self._inventory.worker_of(near.module)) is None:
            raise ValueError(inventory.NOT_GIVEN.format(near.value.owner))
        return worker

    def save(self, share: Share) -> Action:
        parts, count = self._parts(), len(self._insides.placements)
        workers = [self._worker_of(part.near) for part in parts]
        asked = [
            part.shard.call(
                "hand_state_to", functools.partial(_keep, worker.vault) if worker else copy.deepcopy
            )
            for part, worker in zip(parts, workers, strict=True)
        ]
        states, set_settings = gather(asked).wait(), self._settings()
        for worker, state in zip(workers, states, strict=True):
            if worker is not None:
                share.add(worker, (each.kept for each in trees.leaves(state, _InVault)))

        def restore() -> None:
            self._insides.place_again(count)
            set_settings()
            self._insides.load(
                [
                    functools.partial(_take_out, worker.vault, state)
                    if worker
                    else functools.partial(dict, state)
                    for worker, state in zip(workers, states, strict=True)
                ]
            )

        return restore

    def _settings(self) -> Action:
        optimizer = self._optimizer
        saved = copy.deepcopy([optimizer.defaults, *map(settings_of, optimizer.param_groups)])

        def set_settings() -> None:
            for own, settings in zip([optimizer.defaults, *optimizer.param_groups], saved, strict=True):
                for name in settings_of(own).keys() - settings.keys():
                    del own[name]
                own.update(copy.deepcopy(settings))

        return set_settings

    def _marks(self) -> tuple[Any, Any]:
        groups = [self._optimizer.defaults, *self._optimizer.param_groups]
        return (len(self._insides.placements), self._insides.updates), fingerprints(groups)

    def settle(self) -> None:
        self._settled = self._marks()

    def edits(self) -> list[Action]:
        state, settings = self._marks()
        if state != self._settled[0]:
            raise Unrepeatable("the DistributedOptimizer")
        return [] if settings == self._settled[1] else [self._settings()]


class _InVault:
    def __init__(self, kept: Kept) -> None:
        self.kept = kept


# On the worker.


def _keep(vault: RRef[Vault], state: dict[str, Any]) -> dict[str, Any]:
    keep: Callable[[torch.Tensor], Kept] = vault.local_value().keep
    return copy.deepcopy(trees.replace(state, lambda each: _InVault(keep(each)), torch.Tensor))


def _take_out(vault: RRef[Vault], state: dict[str, Any]) -> dict[str, Any]:
    return trees.replace(state, lambda each: vault.local_value().get(each.kept), _InVault, copy_all=True)


inventory.keepers_by_class[DistributedOptimizer] = OptimizerKeeper
