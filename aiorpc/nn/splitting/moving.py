"""Moves modules to their workers. The model is changed only once all of them have arrived."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.client import Client, call_options_of, loop_of_client
from aiorpc.codec.specs import span_of
from aiorpc.concurrency.future import Future, finished
from aiorpc.concurrency.gathering import gather
from aiorpc.concurrency.jobs import in_thread
from aiorpc.lowlevel import when_created
from aiorpc.nn.splitting import (
    additions,
    balancing,
    checkpoints,
    gradients,
    memory,
    optimizers,
    patterns,
    placed,
    repair,
    stand_ins,
    state_dicts,
    unread,
)
from aiorpc.nn.splitting.exchange import Location, spec_of
from aiorpc.nn.splitting.host import Host, for_blocking
from aiorpc.nn.splitting.loads import Load, why_not_placed
from aiorpc.nn.splitting.part import Part
from aiorpc.nn.splitting.paths import paths
from aiorpc.nn.splitting.patterns import Destination
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.nn.splitting.unread import Unread

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


def split(
    model: M,
    placement: Mapping[str, Any] | Sequence[Any],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Future[M]:
    """Moves the submodules that `placement` names to workers, and returns `model`, to be used as before.

    `placement` maps paths or `fnmatch` patterns to a client or to `(client, device)`. Given a sequence of
    those, this places the whole model. With a `checkpoint`, a safetensors file or a folder of them, each
    process reads its own tensors, so `model` may be on "meta".

    A stand-in's `data_ptr()` only tells whether two are tied. A custom autograd Function at the caller that
    takes one fetches a whole copy. Callers whose torch settings differ take turns on a worker. With a
    `checkpoint`, tensors take the model's dtypes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"split() takes a torch.nn.Module, not {type(model).__name__}")
    workers = patterns.workers_of(placement)
    move = Move(model, destinations_of(model, placement)) if isinstance(placement, Mapping) else None

    def send() -> tuple[Move, M]:
        own = move or Move(model, destinations_of(model, placement))
        own.send(checkpoint)
        return own, model

    return start(workers, send)


def start(workers: list[Destination], send: Callable[[], tuple[Move, T]]) -> Future[T]:
    """Runs `send` on a thread, and finishes its move unless that has been cancelled."""
    for client, _ in workers:
        patterns.check_takes_code(client, "split()")

    def finish(done: Future[tuple[Move, T]]) -> T:
        move, result = done.value()
        move.finish()
        return result

    return finished(None, loop_of_client(workers[0].client)).then(lambda _: in_thread(send)).then(finish)


def placement(model: nn.Module) -> dict[str, Client]:
    """The client of each module that has been placed, by its path and in the model's order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"placement() takes a torch.nn.Module, not {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    return {path: placed.destinations[each].client for path, each in modules if each in placed.destinations}


def destinations_of(model: nn.Module, placement: Any) -> dict[str, Destination]:
    """For a list of workers, this blocks."""
    if isinstance(placement, Mapping):
        return patterns.match(model, placement)
    workers = patterns.workers_of(placement)
    asked = [for_blocking(client).call(memory.room_on, device) for client, device in workers]
    chosen = balancing.balance(model, [memory.Room(*each) for each in gather(asked).wait()])
    first: dict[nn.Module, int] = {}  # A module that has two paths can have only one place.
    return {path: workers[first.setdefault(model.get_submodule(path), at)] for path, at in chosen.items()}


class Move:
    def __init__(self, model: nn.Module, destinations: dict[str, Destination]) -> None:
        self._model, self._destinations = model, destinations
        self._loads: dict[Destination, Load] = defaultdict(Load)
        self._names: dict[torch.Tensor, list[str]] = defaultdict(list)
        self._holders: dict[torch.Tensor, list[Load]] = defaultdict(list)
        self._read_here: dict[torch.Tensor, torch.Tensor] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for name, tensor in insides.own_tensors(module).items():
                if tensor is not None:
                    self._names[tensor].append(f"{prefix}.{name}".removeprefix("."))
        for path, destination in destinations.items():
            for inner, module in model.get_submodule(path).named_modules(prefix=path):
                _check_module(inner, module)
                self._loads[destination].modules.setdefault(module, inner)
                paths[module] = self._loads[destination].modules[module]
        self._tree = set(model.modules())
        for load in self._loads.values():
            self._add_what_is_held(load)
        self._check_shared_memory()

    def _add_what_is_held(self, load: Load) -> None:
        load.tensors = load.find_held(self._tree, self._names.__contains__)
        for each in load.tensors:
            if (reason := why_not_placed(each)) is not None:
                raise ValueError(f"{self._name_of(each)} {reason}")
            self._holders[each].append(load)

    def _name_of(self, tensor: torch.Tensor) -> str:
        names = self._names.get(tensor)
        return repr(names[0]) if names else f"an attribute of shape {list(tensor.shape)}"

    def _check_shared_memory(self) -> None:
        by_storage = defaultdict(list)
        for tensor in {*self._names, *self._holders}:
            is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
            if is_plain and tensor.numel() and not tensor.is_meta:
                by_storage[_torch.storage_id(tensor)].append(tensor)
        for tensors in by_storage.values():
            for one, other in itertools.combinations(tensors, 2):
                if (one in self._holders or other in self._holders) and _overlap(one, other):
                    raise ValueError(
                        f"{self._name_of(one)} and {self._name_of(other)} share memory, which they would not "
                        "on a worker. To tie them, assign one parameter to both modules."
                    )

    def send(self, path: str | os.PathLike[str] | None, progress: Callable[[int], Any] | None = None) -> None:
        """The workers load at once, a few tensors at a time. `progress` makes a bar for so many bytes."""
        self._values = values = self._find_values(path)
        senders, building = [], []
        for (client, device), load in self._loads.items():
            host = for_blocking(client).with_options(grad=False).remote(Host, load.part_id, device)
            when_created(host).wait()
            load.host = host.with_options(grad=None, timeout=call_options_of(client).timeout)
            ties = {
                each: self._holders[each][0] is load for each in load.tensors if len(self._holders[each]) > 1
            }
            senders.append(load.send_tensors(load.tensors, values, ties))
            building.append((host, load.skeleton(self._tree)))
        total = sum(
            each.numel() * each.element_size() for load in self._loads.values() for each in load.tensors
        )
        with contextlib.nullcontext() if progress is None else progress(total) as bar:
            for batches in itertools.zip_longest(*senders):
                for call, size in filter(None, batches):
                    call.wait()
                    if bar is not None:
                        bar.update(size)
        gather([host.call(Host.take_modules, *skeleton) for host, skeleton in building]).wait()
        for tensor in (each for each in self._names if each not in self._holders):
            if type(source := values.get(tensor, tensor)) is Unread:
                self._read_here[tensor] = unread.Reader().read(source.recipe, _device_of(tensor))
            elif source is not tensor:
                self._read_here[tensor] = source.to(_device_of(tensor))

    def _find_values(self, path: str | os.PathLike[str] | None) -> dict[torch.Tensor, torch.Tensor]:
        values = {} if path is None else checkpoints.find(path, self._model, self._names)
        every = dict.fromkeys([*self._names, *self._holders])
        if empty := [self._name_of(each) for each in every if each.is_meta and each not in values]:
            cause = "no checkpoint= was given" if path is None else f"not in {path}"
            raise ValueError(
                f"on the meta device and {cause}: {checkpoints.some_of(empty)}. Build a module whose buffers "
                "are not saved outside the meta device."
            )
        return values

    def finish(self) -> None:
        gradients.watch_torch()
        optimizers.watch_torch()
        stand_ins.watch_torch()
        for tensor, values in self._read_here.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            _forget_recipe(tensor)
            insides.become(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
        unsaved = repair.unsaved_values(self._model, self._holders)
        copies = defaultdict(list)
        for load in self._loads.values():
            for row, tensor in enumerate(load.tensors):
                copies[tensor].append(Location(load.host, load.part_id, row, is_locked=True))
        for tensor, locations in copies.items():
            spec = spec_of(tensor, self._values.get(tensor, tensor).dtype)
            stand_in = StandIn.at(locations[0], spec, _device_of(tensor))
            _forget_recipe(tensor)
            stand_in.copies = locations if len(locations) > 1 else ()
            insides.become(tensor, stand_in)
        for module in self._model.modules():
            if any(each in copies for each in insides.own_tensors(module).values()) or any(
                module in load.modules for load in self._loads.values()
            ):
                module.register_state_dict_post_hook(state_dicts.fetch_state)
        for destination, load in self._loads.items():
            own = (path for path, each in self._destinations.items() if each == destination)
            part = Part(
                load.host,
                load.part_id,
                destination.device,
                list(map(self._model.get_submodule, own)),
                self._tree,
                additions.place_added,
            )
            part.unsaved = {row: unsaved[each] for row, each in enumerate(load.tensors) if each in unsaved}
            placed.place_all(part, list(load.modules), load.tensors, load.carried)
        self._model.register_load_state_dict_pre_hook(repair.rebuild_lost_parts)
        for path, destination in self._destinations.items():
            placed.destinations[self._model.get_submodule(path)] = destination


def _check_module(path: str, module: nn.Module) -> None:
    if isinstance(module, placed.Placed):
        raise ValueError(f"{path!r} is on a worker already")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{path!r} is a script module, which cannot be placed; split the original")


def _forget_recipe(tensor: torch.Tensor) -> None:
    if type(tensor) is Unread:
        del tensor.noted


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Two that both have gaps may only be interleaved, as the columns of one matrix are."""
    (start, end), (other_start, other_end) = (
        [
            (each.storage_offset() + more) * each.element_size()
            for more in (0, span_of(each.shape, each.stride()))
        ]
        for each in (one, other)
    )
    return start < other_end and other_start < end and (one.is_contiguous() or other.is_contiguous())


def _device_of(tensor: torch.Tensor) -> torch.device:
    return _torch.CPU if tensor.is_meta else tensor.device
