"""The caller's side of the modules that one worker has on one device."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch import modules as insides
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting import exchange, host, reach, variables
from aiorpc.nn.splitting.contents import PLACE
from aiorpc.nn.splitting.exchange import (
    ARGUMENTS,
    MODULES,
    VARIABLES,
    ChangeWriter,
    Reader,
    Reply,
    Request,
    Writer,
)
from aiorpc.nn.splitting.host import Host, Step
from aiorpc.nn.splitting.snapshots import Change, Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.rref import RRef


class Part:
    def __init__(
        self,
        worker: RRef[Host],
        site: bytes,
        modules: Sequence[nn.Module],
        tensors: Sequence[StandIn],
        device: torch.device,
        carried: Sequence[nn.Module],
    ) -> None:
        """Results go to `device` if their call had no tensor. `carried` are modules in attributes."""
        self.changing: set[int] = set()  # The modules that are expected to change state, and so end a chain.
        self._host, self._site, self._tensors, self._device = worker, site, tensors, device
        self._modules = modules
        inside = {id(each): each for each in (*modules, *carried)}
        self._is_outside = lambda module: id(module) not in inside
        self._attributes = self._look_at(modules)  # As the worker has them.
        self._only_modules = Snapshot.of_roots(modules)
        self._changed_here: dict[int, nn.Module] = {}
        self._obstacles: dict[int, tuple[str | None, list[Any]]] = {}
        self._needing_gradients = WeakIdKeyDictionary()  # Among the tensors that were assigned here.
        self._lock = threading.RLock()
        # A request has a number, and names the last one whose changes both sides have.
        self._numbers, self._latest, self._agreed = itertools.count(1), 0, 0
        self._variables = variables.Sender(functools.partial(_pack, site, self._attributes, _is_split))
        held = self._attributes.objects_under(modules)
        self._note_tensors_given(held, set(map(id, tensors)).__contains__)
        code = (host.class_to_send(each) if id(each) in inside else each for each in held)
        self._variables.reach.add(each for each in code if not isinstance(each, nn.Module))

    def obstacle(self, index: int) -> str | None:
        """Why the module cannot run on the worker as a whole, if so. Ask before each `run` of it."""
        module = self._modules[index]
        with self._lock:
            if self._attributes.may_differ(module):
                self._changed_here[index] = module
                held = self._look_at([module]).objects_under([module])
                self._note_tensors_given(held, self._attributes.has)
                known = self._inspect(held)
            elif (known := self._obstacles.get(index)) is None:  # type: ignore[assignment]
                known = self._obstacles[index] = self._inspect(self._attributes.objects_under([module]))
        return known[0] or ("a module inside it has a hook" if any(known[1]) else None)

    def run(
        self, steps: list[Step], ends: list[int], *, holds_changes_back: bool
    ) -> tuple[Any, int, Callable[[], None]]:
        """Returns the last result, how many steps ran, and a function that applies what was held back.

        Once a step has changed an attribute or a global, the worker stops at the next of the `ends`.
        """
        device = exchange.device_of(steps[0], self._device)
        writer = Writer(self._site, {MODULES: self._only_modules}, fetches=lambda each: each.is_locked)
        request = writer.request((steps, ends))
        with self._lock:
            self._send_changes()
            reply, roots = self._ask(request, writer.code, device)
            known = {MODULES: self._attributes, ARGUMENTS: steps, VARIABLES: roots}
            result, count, *changes, written = Reader(self._site, device, StandIn, known).reply(reply)
            changes = exchange.checked(*changes)
            # The steps that did not run are taken to be like it, or each would cut another long chain short.
            expected = [index for index, _, _ in steps[count - 1 :]]
            (self.changing.update if any(changes[1:]) else self.changing.difference_update)(expected)
            apply = functools.partial(self._apply, self._latest, roots, *changes)
            if not (is_held_back := holds_changes_back and any(changes)):
                apply()
        for row in written:
            self._tensors[row].spread_from(self._site)
        return result, count, apply if is_held_back else _do_nothing

    def _ask(self, request: Request, code: list[Any], device: torch.device) -> tuple[Reply, list[Any]]:
        try:
            update = self._variables.update(code)
            roots = self._variables.roots()
            return exchange.ask(
                self._host,
                host.run,
                *(request, self._next_numbers(), update, *self._variables.reach.script_classes),
                device_type=device.type,
                all_generators=self._variables.reach.uses_other_generators,
            ), roots
        except BaseException:
            self._variables.forget()
            raise

    def _apply(
        self,
        number: int,
        roots: list[Any],
        in_arguments: list[Change],
        in_variables: list[Change],
        in_modules: list[Change],
    ) -> None:
        with self._lock:
            for change in (*in_arguments, *in_variables, *in_modules):
                change.apply()
            self._variables.take(roots, in_variables)
            if self._latest == number:  # Or the worker has undone them since, and gets them from here.
                self._agree_on(in_modules)

    def _next_numbers(self) -> tuple[int, int]:
        self._latest = next(self._numbers)
        return self._latest, self._agreed

    def _agree_on(self, changes: Sequence[Change]) -> None:
        self._agreed = self._latest
        if changes:
            self._attributes.refresh(changes)
            self._obstacles = {}

    def _send_changes(self) -> None:
        if not (modules := list(self._changed_here.values())):
            return
        if changes := self._attributes.changes_in(self._look_at(modules).objects_under(modules)):
            packet = _pack(self._site, self._attributes, self._is_outside, changes, self._variables.reach)
            with torch.no_grad():
                exchange.wait_for(self._host.call(Host.take_changes, packet, self._next_numbers()))
            self._agree_on(changes)
        self._changed_here.clear()

    def _look_at(self, modules: Sequence[nn.Module]) -> Snapshot:
        return Snapshot(modules, exchange.exempting(self._is_outside))

    def _note_tensors_given(self, held: list[Any], is_known: Callable[[int], bool]) -> None:
        for each in held:
            is_new = isinstance(each, torch.Tensor) and not is_known(id(each))
            if is_new and (each.requires_grad or isinstance(each, nn.Parameter)):
                self._needing_gradients[each] = None

    def _inspect(self, held: list[Any]) -> tuple[str | None, list[Any]]:
        """Takes a module and all under it. Also returns the tables in which a hook would be an obstacle."""
        inner = [each for each in held[1:] if isinstance(each, nn.Module)]
        if any(map(self._is_outside, inner)):
            return "it holds a module that is not on its worker", []
        if any("forward" in vars(each) for each in inner):
            return "the forward of a module inside it has been replaced", []
        if any(isinstance(each, torch.Tensor) and each in self._needing_gradients for each in held):
            return "it has been given a parameter, or a tensor that needs gradients", []
        return None, [table for each in inner for table in insides.call_hooks(each)]


def _pack(
    site: bytes,
    attributes: Snapshot,
    leaves_out: Callable[[nn.Module], bool],
    value: Any,
    code: reach.Reach | None = None,
) -> Packet:
    writer = ChangeWriter(
        site, {MODULES: attributes}, fetches=lambda each: each.is_locked, leaves_out=leaves_out
    )
    packet = writer.pack(value)
    if code is not None:
        code.add(writer.code)
    return packet


def _do_nothing() -> None:
    pass


def _is_split(module: nn.Module) -> bool:
    return any(PLACE in vars(each) for each in module.modules())
