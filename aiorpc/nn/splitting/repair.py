"""Rebuilds a split model's part in another process. The caller's modules and stand-ins stay the same."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from aiorpc._torch import modules as insides
from aiorpc.client import Client
from aiorpc.concurrency.future import Future
from aiorpc.errors import Disconnected, RefLost
from aiorpc.lowlevel import client_of, repoint, when_created
from aiorpc.nn.nesting import RemoteModel
from aiorpc.nn.splitting import checkpoints, fetching, placed
from aiorpc.nn.splitting.exchange import Location
from aiorpc.nn.splitting.host import Host
from aiorpc.nn.splitting.loads import Load
from aiorpc.nn.splitting.part import Part, parts_of
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn, own_attributes
from aiorpc.order import fence
from aiorpc.rref import RRef

_NO_STATE = (types.FunctionType, types.MethodType, RemoteModel, fence.KeepsOrder, Client, Future)


def structure_of(value: Any) -> Snapshot:
    """All that `value` holds, but for the values of tensors. Its paths begin with (0, 0)."""
    return Snapshot([[value]], lambda each: isinstance(each, torch.Tensor), _NO_STATE)


def objects_in(structure: Snapshot) -> list[Any]:
    return structure.objects_under([structure.at((0,))])


def loose_tensors(part: Part, objects: Iterable[Any]) -> list[StandIn]:
    """Those that are on the part's worker but not in its rows, such as a buffer that a forward assigned."""
    stand_ins = (each for each in objects if type(each) is StandIn)
    return [each for each in stand_ins if each.location.part_id == part.id and not each.location.is_locked]


def describe(tensor: StandIn) -> tuple[bool, dict[str, Any], bool]:
    """What `Host.take_tensors` needs besides values and gradients."""
    return isinstance(tensor, nn.Parameter), own_attributes(tensor), bool(tensor.copies)


def move_to(part: Part, host: RRef[Host], loose: Sequence[StandIn]) -> None:
    """`host` has the part's rows, and then the `loose` tensors."""
    store = host.remote(_take_last, len(loose))
    when_created(store).wait()
    repoint(part.host, host)
    for row, tensor in enumerate(loose):
        tensor.location = Location(store, part.id, row)


def send_modules(
    part: Part, modules: Sequence[nn.Module], tensors: Sequence[StandIn], carried: Sequence[nn.Module]
) -> None:
    """Gives the worker the modules as they are here. All parts of their model have to be reachable."""
    with part.lock:
        load = Load(dict.fromkeys(modules, ""), list(tensors), part_id=part.id)
        tree = {*part.tree, *(each for root in part.roots for each in root.modules())}
        part.host.with_options(grad=False).call(Host.take_modules, *load.skeleton(tree)).wait()
        placed.place_all(part, list(modules), tensors, list(carried))


def unsaved_values(model: nn.Module, moving: Iterable[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """Copies of the constants that no state dict has, such as a rotary embedding's frequencies."""
    saved = {each for module in model.modules() for each in insides.saved_tensors(module).values()}
    constants = (each for each in moving if each not in saved and not each.requires_grad and not each.is_meta)
    return {each: fetching.kept(each.detach().to("cpu", copy=True)) for each in constants}


def rebuild_lost_parts(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A hook of `load_state_dict`."""
    if not (lost := [part for part in parts_of(model) if _is_lost(part)]):
        return
    objects = objects_in(structure_of(model))
    names = _names_in(model, prefix)
    held = {each for each in objects if type(each) is StandIn}
    loose = {part: loose_tensors(part, objects) for part in lost}
    values = {part: _values_for(part, loose[part], held, names, state) for part in lost}
    hosts = {part: _new_host(part, [*part.tensors, *loose[part]], values[part]) for part in lost}
    for part in lost:
        move_to(part, hosts[part], loose[part])
    for part in lost:
        send_modules(part, part.modules, part.tensors, part.carried)


def _is_lost(part: Part) -> bool:
    try:
        when_created(part.host).wait()
    except (Disconnected, RefLost):
        return True
    return False


def _names_in(model: nn.Module, prefix: str) -> dict[torch.Tensor, list[str]]:
    names: dict[torch.Tensor, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in insides.saved_tensors(module).items():
            names.setdefault(tensor, []).append(prefix + f"{path}.{name}".removeprefix("."))
    return names


def _values_for(
    part: Part,
    loose: list[StandIn],
    held: set[StandIn],
    names: Mapping[torch.Tensor, list[str]],
    state: Mapping[str, Any],
) -> list[torch.Tensor]:
    values, missing = [], []
    for row, tensor in enumerate([*part.tensors, *loose]):
        keys = names.get(tensor, [])
        found = next((state[key] for key in keys if key in state), None) if keys else part.unsaved.get(row)
        if tensor not in held:  # It has been replaced, and only its row is left.
            values.append(torch.empty(0))
        elif isinstance(found, torch.Tensor) and found.shape == tensor.shape:
            values.append(found)
        else:
            missing.append(repr(keys[0]) if keys else f"an unsaved tensor of shape {list(tensor.shape)}")
    if missing:
        raise RefLost(
            f"the model's part on {part.host.owner} is lost, and the state dict lacks what it takes to "
            f"rebuild it: {checkpoints.some_of(missing)}"
        )
    return values


def _new_host(part: Part, tensors: list[StandIn], values: list[torch.Tensor]) -> RRef[Host]:
    if (client := client_of(part.host)) is None:
        raise RefLost(f"the model's part on {part.host.owner} is lost")
    host = client.with_options(grad=False).remote(Host, part.id, part.device).with_options(grad=False)
    when_created(host).wait()
    for tensor, value in zip(tensors, values, strict=True):
        row = value.detach().to(tensor.dtype), None, tensor.requires_grad, *describe(tensor)
        host.call(Host.take_tensors, [row]).wait()
    return host


def _take_last(host: Host, count: int) -> list[torch.Tensor]:
    rows = host.rows()
    host.keep_tensors(len(rows) - count)
    return rows[len(rows) - count :]
