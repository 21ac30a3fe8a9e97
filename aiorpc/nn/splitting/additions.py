"""Moves what has been added to placed modules, such as adapters, to their worker."""

from __future__ import annotations

import torch
from torch import nn

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.nn.splitting import loads, placed, state_dicts
from aiorpc.nn.splitting.contents import PLACE
from aiorpc.nn.splitting.exchange import Location, spec_of
from aiorpc.nn.splitting.host import Host
from aiorpc.nn.splitting.part import Part, parts_of
from aiorpc.nn.splitting.paths import paths
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.order import fence


def place_in(model: nn.Module) -> None:
    for part in parts_of(model):
        place_added(part)


def place_added(part: Part) -> bool:
    """Returns whether there was anything, and all of it could move."""
    with part.lock:
        load = loads.Load(part_id=part.id)
        load.host = part.host
        for root in part.roots:
            for path, module in root.named_modules(prefix=paths.get(root, "")):
                paths[module] = load.modules.setdefault(module, path)
        known, own = set(part.modules), set(map(id, part.tensors))
        modules = [each for each in load.modules if each not in known]
        held = (each for module in load.modules for each in insides.own_tensors(module).values())
        tensors = [each for each in dict.fromkeys(held) if each is not None and id(each) not in own]
        if not (modules or any(isinstance(each, nn.Parameter) for each in tensors)):
            return False
        if not all(map(_can_move_module, modules)) or not all(map(_can_move, tensors)):
            return False
        fence.wait()
        tree = {*part.tree, *load.modules}
        load.find_held(tree, lambda _: True)
        load.tensors = [*part.tensors, *tensors]
        skeleton = load.skeleton(tree)
        host = part.host.with_options(grad=False)
        host.call(Host.keep_tensors, len(part.tensors)).wait()
        for call, _ in load.send_tensors(tensors, {}, {}):
            call.wait()
        host.call(Host.take_modules, *skeleton).wait()
        for row, tensor in enumerate(tensors, len(part.tensors)):
            location = Location(part.host, part.id, row, is_locked=True)
            insides.become(tensor, StandIn.at(location, spec_of(tensor), tensor.device))
        for module in modules:
            module.register_state_dict_post_hook(state_dicts.fetch_state)
        for module in known.difference(load.modules):
            if (place := vars(module).get(PLACE)) is not None and place.part is part:
                placed.unplace(module)
        placed.place_all(part, list(load.modules), load.tensors, load.carried)
        return True


def _can_move_module(module: nn.Module) -> bool:
    return not isinstance(module, placed.Placed | torch.jit.ScriptModule)


def _can_move(tensor: torch.Tensor) -> bool:
    """Not while a graph or a view has it: those would go on with the old one."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_leaf and not tensor.is_meta
    return is_plain and loads.why_not_placed(tensor) is None and _torch.is_unshared(tensor)
