"""Moves modules to their workers. The model is changed only once all of them have arrived."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc.client import Client, call_options_of, loop_of_client, takes_code, twin_in_background
from aiorpc.codec.specs import span_of
from aiorpc.concurrency.future import Future, finished, ignore_failure
from aiorpc.concurrency.gathering import gather
from aiorpc.concurrency.jobs import in_thread
from aiorpc.errors import SerializationError, Unauthorized
from aiorpc.lowlevel import when_created
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting import balancing, memory, patterns, placed, state_dicts
from aiorpc.nn.splitting.checkpoints import OnDisk, find_on_disk, some_of
from aiorpc.nn.splitting.contents import STAYS_AT_HOME
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, Location, Writer, spec_of
from aiorpc.nn.splitting.host import Host, class_to_send, process_key
from aiorpc.nn.splitting.part import Part
from aiorpc.nn.splitting.patterns import Destination
from aiorpc.nn.splitting.snapshots import Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.rref import RRef

M = TypeVar("M", bound=nn.Module)

_MIRRORED_BYTES = 1 << 20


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
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"split() takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(placement, Mapping):
        destinations = patterns.match(model, placement)
        workers, move = list(destinations.values()), _Move(model, destinations)
    else:
        workers, move = patterns.listed(placement), None
        _check_clients(workers)

    def send() -> _Move:
        own = move or _Move(model, _balanced(model, workers))
        own.send(checkpoint)
        return own

    def finish(done: Future[_Move]) -> Any:
        done.value().finish()
        return model

    return finished(None, loop_of_client(workers[0].client)).then(lambda _: in_thread(send)).then(finish)


def placement(model: nn.Module) -> dict[str, Client]:
    """The client of each module that has been placed, by its path and in the model's order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"placement() takes a torch.nn.Module, not {type(model).__name__}")
    modules = model.named_modules(remove_duplicate=False)
    return {path: placed.destinations[each].client for path, each in modules if each in placed.destinations}


def _balanced(model: nn.Module, workers: list[Destination]) -> dict[str, Destination]:
    asked = [_for_blocking(client).call(memory.room_on, device) for client, device in workers]
    chosen = balancing.balance(model, [memory.Room(*each) for each in gather(asked).wait()])
    first: dict[nn.Module, int] = {}  # A module that has two paths can have only one place.
    return {path: workers[first.setdefault(model.get_submodule(path), at)] for path, at in chosen.items()}


def _check_clients(destinations: Iterable[Destination]) -> None:
    for client, _ in destinations:
        if not takes_code(client):
            raise Unauthorized(
                f"split() needs allow_code=True on the client of {client.name}, "
                "which lets that worker run any code here"
            )


@dataclasses.dataclass
class _Load:
    """The modules and tensors that go to one worker and device."""

    modules: dict[nn.Module, str] = dataclasses.field(default_factory=dict)  # With their paths.
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    carried: list[nn.Module] = dataclasses.field(default_factory=list)  # In attributes, and not placed.
    part_id: bytes = dataclasses.field(default_factory=lambda: os.urandom(8))
    host: RRef[Host] = dataclasses.field(init=False)


class _Move:
    def __init__(self, model: nn.Module, destinations: dict[str, Destination]) -> None:
        self._model, self._destinations = model, destinations
        self._loads: dict[Destination, _Load] = defaultdict(_Load)
        self._names: dict[torch.Tensor, list[str]] = defaultdict(list)
        self._holders: dict[torch.Tensor, list[_Load]] = defaultdict(list)
        self._read_here: dict[torch.Tensor, torch.Tensor] = {}
        for prefix, module in model.named_modules(remove_duplicate=False):
            for name, tensor in insides.own_tensors(module).items():
                if tensor is not None:
                    self._names[tensor].append(f"{prefix}.{name}".removeprefix("."))
        _check_clients(destinations.values())
        for path, destination in destinations.items():
            for inner, module in model.get_submodule(path).named_modules(prefix=path):
                _check_module(inner, module)
                self._loads[destination].modules.setdefault(module, inner)
        self._tree = set(model.modules())
        for load in self._loads.values():
            self._add_what_is_held(load)
        self._check_shared_memory()

    def _add_what_is_held(self, load: _Load) -> None:
        snapshot = Snapshot(
            list(load.modules), lambda each: isinstance(each, torch.Tensor) or each in self._tree
        )
        for each in snapshot.objects_under(load.modules):
            if isinstance(each, nn.Module) and each not in self._tree:
                load.carried.append(each)
            elif isinstance(each, torch.Tensor) and (each in self._names or _has_to_move(each)):
                _check_tensor(self._name_of(each), each)
                load.tensors.append(each)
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

    def send(self, path: str | os.PathLike[str] | None) -> None:
        """Sends the modules, one tensor at a time so that no process needs room for more."""
        stored, building = self._find_on_disk(path), []
        for (client, device), load in self._loads.items():
            host = _for_blocking(client).with_options(grad=False).remote(Host, load.part_id, device)
            when_created(host).wait()
            load.host = host.with_options(grad=None, timeout=call_options_of(client).timeout)
            skeleton = _skeleton_of(load, self._tree)
            for tensor in load.tensors:
                values = stored[tensor] if tensor in stored else tensor.detach()
                kind = tensor.requires_grad, isinstance(tensor, nn.Parameter), vars(tensor)
                is_first, is_tied = self._holders[tensor][0] is load, len(self._holders[tensor]) > 1
                host.call(Host.take_tensor, values, tensor.grad if is_first else None, *kind, is_tied).wait()
            # Not waited for yet: it imports the model's library, which can take seconds.
            building.append(host.call(Host.take_modules, list(map(class_to_send, load.modules)), skeleton))
            ignore_failure(building[-1])
        for each in building:
            each.wait()
        for tensor, source in stored.items():
            if tensor not in self._holders:
                self._read_here[tensor] = source.read(_device_of(tensor))

    def _find_on_disk(self, path: str | os.PathLike[str] | None) -> dict[torch.Tensor, OnDisk]:
        stored = {}
        if path is not None:
            stored = find_on_disk(path, self._model, self._names)
        every = dict.fromkeys([*self._names, *self._holders])
        if empty := [self._name_of(each) for each in every if each.is_meta and each not in stored]:
            cause = "no checkpoint= was given" if path is None else f"not in {path}"
            raise ValueError(
                f"on the meta device and {cause}: {some_of(empty)}. Build a module whose buffers "
                "are not saved outside the meta device."
            )
        return stored

    def finish(self) -> None:
        for tensor, values in self._read_here.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            insides.become(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
        copies = defaultdict(list)
        for load in self._loads.values():
            for row, tensor in enumerate(load.tensors):
                copies[tensor].append(Location(load.host, load.part_id, row, is_locked=True))
        for tensor, locations in copies.items():
            stand_in = StandIn.at(locations[0], spec_of(tensor), _device_of(tensor))
            stand_in.copies = locations if len(locations) > 1 else ()
            insides.become(tensor, stand_in)
        for module in self._model.modules():
            if any(each in copies for each in insides.own_tensors(module).values()) or any(
                module in load.modules for load in self._loads.values()
            ):
                module.register_state_dict_post_hook(state_dicts.fetch_state)
        for load in self._loads.values():
            _place(load)
        for path, destination in self._destinations.items():
            placed.destinations[self._model.get_submodule(path)] = destination


def _place(load: _Load) -> None:
    places = {}
    for index, module in enumerate(load.modules):
        if placed.has_forward(module) and not isinstance(module, placed.Placed):
            places[module] = placed.Place(index)
            placed.place(module, places[module])
    device = next((tensor.device for tensor in load.tensors), _torch.CPU)
    part = Part(load.host, load.part_id, list(load.modules), load.tensors, device, load.carried)  # type: ignore[arg-type]
    for each in places.values():
        each.part = part


def _has_to_move(attribute: torch.Tensor) -> bool:
    """A small constant is kept on both sides, since code outside the model may use it too."""
    is_large = attribute.numel() * attribute.element_size() > _MIRRORED_BYTES
    return attribute.is_leaf and (attribute.requires_grad or attribute.is_meta or is_large)


def _check_module(path: str, module: nn.Module) -> None:
    if isinstance(module, placed.Placed):
        raise ValueError(f"{path!r} is on a worker already")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{path!r} is a script module, which cannot be placed; split the original")


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, StandIn):
        raise ValueError(f"{name} is on a worker already; place all modules that share it in one split()")
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no shape yet; run the model once before it is split")
    if _torch.tensor_hooks(tensor):
        raise ValueError(f"{name} has a gradient hook, which would not run on a worker")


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


def _for_blocking(client: Client) -> Client:
    """A model's forward blocks, also on the thread of an event loop, so it needs a connection on another."""
    is_in_this_process = client.call(process_key).wait() == process_key()
    return client if is_in_this_process else twin_in_background(client)


def _skeleton_of(load: _Load, tree: set[nn.Module]) -> Packet:
    """The modules' attributes, in which modules and tensors are only named."""

    def pack(value: Any) -> Packet:
        known = {MODULES: Snapshot.of_roots(list(load.modules)), ARGUMENTS: Snapshot.of_roots(load.tensors)}
        return Writer(load.part_id, known, leaves_out=tree.__contains__).pack(value)

    states = [
        {name: value for name, value in placed.state_of(module).items() if name not in STAYS_AT_HOME}
        for module in load.modules
    ]
    try:
        return pack(states)
    except SerializationError:
        for path, state in zip(load.modules.values(), states, strict=True):
            for name, value in state.items():
                try:
                    pack(value)
                except SerializationError as error:
                    raise SerializationError(f"{path}.{name}: {error}".removeprefix(".")) from None
        raise
