"""Keeps one worker's part of a split model. Its modules are the caller's, so only tensors are saved."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aiorpc._torch import modules as insides
from aiorpc.client import Client
from aiorpc.concurrency.future import Future
from aiorpc.lowlevel import when_created
from aiorpc.nn.recovery.keepers import Action, Keeper, Phase
from aiorpc.nn.recovery.ring import Share, Worker
from aiorpc.nn.recovery.vault import Row, Vault, kept_in, looking_at
from aiorpc.nn.splitting import placed, repair
from aiorpc.nn.splitting.host import Host, class_to_send
from aiorpc.nn.splitting.part import Part
from aiorpc.nn.splitting.patterns import Destination
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.rref import RRef

Places = list[tuple[RRef[Any], int]]  # Stores, and rows in them.


class PartTensors(Keeper):
    phase, is_remote = Phase.TENSORS, True

    def __init__(self, part: Part, worker: Worker, objects: Callable[[], list[Any]]) -> None:
        """Among the `objects` may be further tensors of the part, such as an optimizer's state."""
        self._part, self._worker, self._objects = part, worker, objects
        self._vault, self._client = worker.vault, worker.client  # Of the process that has the part.
        self._rows: list[Row] = []

    def save(self, share: Share) -> Action:
        part, worker = self._part, self._worker
        own, loose = list(part.tensors), repair.loose_tensors(part, self._objects())
        host = part.host.with_options(grad=False, timeout=None)
        rows, layout = host.call(_save, worker.vault, _places_of(loose), self._rows).wait()
        self._rows = rows
        share.add(worker, kept_in(rows))
        specs = [(each, each.spec, each.device) for each in (*own, *loose)]

        def restore() -> None:
            for tensor, spec, device in specs:
                if tensor.spec != spec:
                    insides.become(tensor, StandIn.at(tensor.location, spec, device))
            if self._vault is worker.vault:
                host.call(_restore, worker.vault, len(own), _places_of(loose), rows).wait()
            else:
                self._rebuild([repair.describe(each) for each, _, _ in specs], loose, rows, layout)

        return restore

    def _rebuild(
        self, described: list[Any], loose: list[StandIn], rows: list[Row], layout: list[int]
    ) -> None:
        part, worker = self._part, self._worker
        device = part.device if part.device in (None, "cpu") else worker.device or part.device
        host = worker.vault.remote(_build, part.id, device, described, rows, layout)
        when_created(host).wait()
        repair.move_to(part, host.with_options(grad=False), loose)
        if worker.client is not self._client:
            for root in part.roots:
                placed.destinations.pop(root, None)
                if worker.client is not None:
                    placed.destinations[root] = Destination(worker.client, device)
        part.device, self._vault, self._client = device, worker.vault, worker.client

    def warm_up(self, spare: Client) -> list[Future[Any]]:
        return [spare.call(warm_up, list(set(map(class_to_send, self._part.modules))))]


class PartModules(Keeper):
    """After all parts have their tensors, since a module may name those of another."""

    phase, is_remote = Phase.MODULES, True

    def __init__(self, part: Part) -> None:
        self._part = part

    def save(self, share: Share) -> Action:
        part = self._part
        modules, tensors, carried = part.modules, part.tensors, part.carried
        return lambda: repair.send_modules(part, modules, tensors, carried)


def _places_of(tensors: Sequence[StandIn]) -> Places:
    return [(each.location.store, each.location.row) for each in tensors]


# On the worker.


def warm_up(_classes: object) -> None:
    importlib.import_module("aiorpc.optim")
    importlib.import_module("torch._dynamo")  # As the first optimizer does.


def _live(host: Host, loose: Places) -> list[torch.Tensor]:
    return [*host.rows(), *(store.local_value()[row] for store, row in loose)]


def _save(host: Host, vault: RRef[Vault], loose: Places, earlier: list[Row]) -> tuple[list[Row], list[int]]:
    """Returns a row for each distinct tensor, and each tensor's row."""
    live = _live(host, loose)
    distinct = {each: at for at, each in enumerate(dict.fromkeys(live))}
    vault.local_value().watch(host.part_id, looking_at(host.all_tensors))
    return vault.local_value().keep_rows(list(distinct), earlier), [distinct[each] for each in live]


def _restore(host: Host, vault: RRef[Vault], count: int, loose: Places, rows: list[Row]) -> None:
    host.keep_tensors(count)
    vault.local_value().put_back(list(dict.fromkeys(_live(host, loose))), rows)


def _build(
    vault: Vault, part_id: bytes, device: str | None, described: list[Any], rows: list[Row], layout: list[int]
) -> Host:
    host = Host(part_id, device)
    first: dict[int, int] = {}
    for at, (row, description) in enumerate(zip(layout, described, strict=True)):
        if first.setdefault(row, at) == at:
            host.take_tensors(
                [(*vault.values_of(rows[row]), *description)], on_cpu=rows[row].values.device == "cpu"
            )
        else:
            host.repeat_row(first[row])
    vault.watch(part_id, looking_at(host.all_tensors))
    return host
