"""Keeps a remote module, and the group of a `DataParallel`.

A module is saved as its tensors, which stay among the workers, and an outline of the rest. That goes through
the caller, so that a script's classes reach a new worker as they always do.
"""

from __future__ import annotations

import functools
import os
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.client import Client
from aiorpc.codec.definitions import goes_by_value
from aiorpc.concurrency.future import Future
from aiorpc.errors import SerializationError
from aiorpc.lowlevel import repoint
from aiorpc.nn import data_parallel, packets
from aiorpc.nn.recovery import tensors
from aiorpc.nn.recovery.generators import Generators
from aiorpc.nn.recovery.keepers import Action, Keeper, Phase
from aiorpc.nn.recovery.parts import warm_up
from aiorpc.nn.recovery.ring import Share, Worker
from aiorpc.nn.recovery.vault import Row, Vault, kept_in, looking_at
from aiorpc.nn.remote_module import (
    RemoteModule,
    last_mode,
    repoint_parameters,
)
from aiorpc.nn.splitting import host, placed, repair
from aiorpc.rref import RRef

_MODULE, _TENSOR, _CODE = range(3)


class Outline(NamedTuple):
    classes: packets.Packet
    states: packets.Packet
    code: list[Any]  # The script's classes and functions.
    are_parameters: list[bool]


class Saved(NamedTuple):
    note: tuple[int, bytes]
    outline: Outline
    rows: list[Row]
    generators: Generators


class ModuleKeeper(Keeper):
    phase, is_remote = Phase.TENSORS, True

    def __init__(self, ref: RRef[Any], worker: Worker) -> None:
        self.worker, self._ref, self._site = worker, ref, os.urandom(8)
        self._vault = worker.vault  # Of the process that has the module.
        self._latest: Saved | None = None
        self.restore: Action  # Of the latest snapshot.

    def save(self, share: Share) -> Action:
        worker, module = self.worker, self._ref.with_options(grad=False, timeout=None)
        earlier = self._latest.rows if self._latest else []
        saved = self._latest = module.call(_save, worker.vault, (share.number, self._site), earlier).wait()
        share.add(worker, kept_in(saved.rows))

        def restore() -> None:
            if self._vault is not worker.vault:
                repoint(self._ref, worker.vault.remote(_build, saved, worker.device))
                repoint_parameters(self._ref)
                self._vault = worker.vault
            generators = None if worker.is_lodging else saved.generators  # Its host keeps its own.
            module.call(_restore, worker.vault, saved.note, saved.rows, generators, worker.device).wait()

        self.restore = restore
        return restore

    def settle(self) -> None:
        self._mode = last_mode(self._ref)

    def edits(self) -> list[Action]:
        if (mode := last_mode(self._ref)) is None or mode is self._mode:
            return []
        return [lambda: RemoteModule(self._ref).train(*mode).wait()]

    def warm_up(self, spare: Client) -> list[Future[Any]]:
        assert self._latest is not None
        return [spare.call(_import_classes, self._latest.outline._replace(states=(b"", [])))]


class GroupKeeper(Keeper):
    phase, is_remote = Phase.GROUPS, True

    def __init__(self, model: data_parallel.DataParallel, replicas: Sequence[ModuleKeeper]) -> None:
        self._model, self._replicas = model, replicas

    def save(self, share: Share) -> Action:
        state, restores = data_parallel.group_state(self._model), [each.restore for each in self._replicas]

        def restore() -> None:
            workers = [each.worker for each in self._replicas]
            if not any(each.is_lodging for each in workers):
                addresses = [each.client.address for each in workers if each.client]
                data_parallel.regroup(self._model, addresses, state)
                for each in restores:
                    each()

        return restore

    def edits(self) -> list[Action]:
        return [data_parallel.keeping_no_sync(self._model)]


# On the worker.


class _Outliner(packets.Packer):
    def __init__(self, modules: Sequence[nn.Module], found: dict[torch.Tensor, int], code: list[Any]) -> None:
        super().__init__()
        self._modules, self._found, self._code = (
            {id(each): at for at, each in enumerate(modules)},
            found,
            code,
        )

    def name_of(self, obj: Any) -> Any:
        if id(obj) in self._modules:
            return _MODULE, self._modules[id(obj)]
        if issubclass(type(obj), torch.Tensor) and insides.has_data(obj):
            return _TENSOR, self._found.setdefault(obj, len(self._found))
        is_class = issubclass(type(obj), type)
        if goes_by_value(obj) and (is_class or (type(obj) is types.FunctionType and not obj.__closure__)):
            self._code.append(obj)
            return _CODE, len(self._code) - 1
        # By name, since the caller may not be able to import it.
        return (_CODE, pickle.dumps(obj)) if is_class and obj.__module__ != "builtins" else None


def _save(module: nn.Module, vault_ref: RRef[Vault], note: tuple[int, bytes], earlier: list[Row]) -> Saved:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Recovery keeps a torch.nn.Module, not a {type(module).__name__}")
    vault, modules = vault_ref.local_value(), list(module.modules())
    registered = list(dict.fromkeys([*module.parameters(), *module.buffers()]))
    found = {each: at for at, each in enumerate(registered)}
    code: list[Any] = []
    states = (
        list(map(placed.state_of, modules)),
        [(vars(each), insides.hooks_by_kind(each)) for each in registered],
    )
    try:
        classes = _Outliner((), found, code).pack(list(map(host.class_to_send, modules)))
        packed = _Outliner(modules, found, code).pack(states)
    except SerializationError as error:
        raise TypeError(f"Recovery could not rebuild this {type(module).__name__}: {error}") from None
    live = list(found)
    rows = vault.keep_rows(live, earlier)
    _note(vault, note, module, live)
    outline = Outline(classes, packed, code, [isinstance(each, nn.Parameter) for each in live])
    return Saved(note, outline, rows, Generators.read({row.values.device for row in rows}))


def _note(vault: Vault, note: tuple[int, bytes], module: nn.Module, live: list[torch.Tensor]) -> None:
    vault.notes[note] = repair.structure_of(module), live
    vault.watch(note[1], functools.partial(_look, module))


def _look(module: nn.Module, reads_weights: bool) -> Callable[[], bool]:
    structure = repair.structure_of(module)
    live = list(filter(tensors.is_state, repair.objects_in(structure)))
    if reads_weights:
        return looking_at(lambda: live, lambda: tuple(each.training for each in module.modules()))(True)
    has_other_values = looking_at(lambda: live, Generators.mark)(False)
    return lambda: has_other_values() or _differs(structure)


def _differs(structure: Any) -> bool:
    """But for the modes, which the caller sets again."""
    changes = structure.changes() if structure.may_differ(structure.at((0,))) else ()
    return any(
        each.content is not None or each.removed or each.fields.keys() != {"training"} for each in changes
    )


def _restore(
    _module: nn.Module,
    vault: RRef[Vault],
    note: Any,
    rows: list[Row],
    generators: Generators | None,
    onto: str | None,
) -> None:
    structure, live = vault.local_value().notes[note]
    structure.restore()
    vault.local_value().put_back(live, rows)
    if generators is not None:
        generators.write(onto)


def _unpack(packet: packets.Packet, outline: Outline, modules: Sequence[Any], live: Sequence[Any]) -> Any:
    def named(name: tuple[int, Any]) -> Any:
        kind, at = name
        return pickle.loads(at) if type(at) is bytes else (modules, live, outline.code)[kind][at]

    return packets.unpack(packet, named)


def _import_classes(outline: Outline) -> None:
    warm_up(_unpack(outline.classes, outline, (), ()))


def _build(vault: Vault, saved: Saved, onto: str | None) -> nn.Module:
    outline, live = saved.outline, []
    for row, is_parameter in zip(saved.rows, outline.are_parameters, strict=True):
        device = row.values.device if row.values.device == "cpu" else onto or row.values.device
        values = vault.get(row.values).to(device, copy=True)
        live.append(nn.Parameter(values, row.requires_grad) if is_parameter else values)
    modules = host.blank_modules(_unpack(outline.classes, outline, (), ()))
    states, of_tensors = _unpack(outline.states, outline, modules, live)
    host.fill_modules(modules, states)
    for tensor, (attributes, hooks) in zip(live, of_tensors, strict=False):
        vars(tensor).update(attributes)
        for method, each in ((method, each) for method, own in hooks.items() for each in own):
            getattr(tensor, method)(each)
    if onto and (named := _torch.device_of_module(modules[0])) and named.type != "cpu":
        _torch.place_module_on(modules[0], torch.device(onto))
    _note(vault, saved.note, modules[0], live)
    return modules[0]
