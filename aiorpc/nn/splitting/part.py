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

from aiorpc import _torch
from aiorpc.nn.packets import Packet
from aiorpc.nn.splitting import exchange, host, outputs, reach, variables
from aiorpc.nn.splitting.contents import is_split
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
from aiorpc.nn.splitting.obstacles import Obstacles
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
        self._obstacles: dict[int, Obstacles] = {}
        self._classes = {key: type(each) for key, each in inside.items()}
        self._not_drawing: set[int] = set()  # The modules that drew no random numbers when they last ran.
        self._has_changed_variables = False
        self._last_pass = -1
        self._needing_gradients = WeakIdKeyDictionary()  # Among the tensors that were assigned here.
        self._lock = threading.RLock()
        # A request has a number, and names the last one whose changes both sides have.
        self._numbers, self._latest, self._agreed = itertools.count(1), 0, 0
        self._variables = variables.Sender(
            reach.Reach(set(map(host.class_to_send, modules))),
            functools.partial(_pack, site, self._attributes, is_split),
        )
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
            return known.first(lambda: self._variables.up_to_date().uses_a_split_model)

    def run(
        self, steps: list[Step], ends: list[int], *, holds_changes_back: bool, is_after_backward: bool = False
    ) -> tuple[Any, int, Callable[[], None]]:
        """Returns the last result, how many steps ran, and a function that applies what was held back.

        Once a step has changed an attribute or a global, the worker stops at the next of the `ends`.
        """
        device = exchange.device_of(steps[:1], self._device)
        with self._lock:
            self._send_changes()
            writer = self._writer_for(steps)
            reply, roots = self._ask(
                steps, writer.request((steps, ends, is_after_backward)), writer.code, device
            )
            known = {MODULES: self._attributes, ARGUMENTS: steps, VARIABLES: roots}
            result, count, *changes, written = Reader(self._site, device, StandIn, known).reply(reply)
            changes = exchange.checked(*changes)
            for target in variables.are_in_both(roots, steps, [*changes[0], *changes[1]]):
                exchange.refuse_two_routes(target)
            apply = functools.partial(self._apply, self._latest, roots, *changes)
            if not (is_held_back := holds_changes_back and count is not None and any(changes)):
                apply()
            for row in written:
                self._tensors[row].spread_from(self._site)
            if count is None:
                exchange.wait_for(self._host.call(Host.raise_error))
            # The steps that did not run are taken to be like it, or each would cut another long chain short.
            expected = [index for index, _, _ in steps[count - 1 :]]
            (self.changing.update if any(changes[1:]) else self.changing.difference_update)(expected)
            self._has_changed_variables |= bool(changes[1])  # A checkpoint does that again in backward.
        if self._has_changed_variables or self._variables.reach.runs_in_backward:
            for node in {getattr(each, "grad_fn", None) for each in reply[0][1] if torch.is_tensor(each)} - {
                None
            }:
                node.register_prehook(self._surround_backward)  # type: ignore[union-attr]
        return result, count, apply if is_held_back else _do_nothing

    def _surround_backward(self, _grads: Any) -> None:
        """Hooks and custom Functions on the worker use attributes and globals too."""

        def catch_up(is_after_backward: bool) -> None:
            with self._lock, torch.no_grad():
                self._changed_here.update(enumerate(self._modules))
                self.run([], [], holds_changes_back=False, is_after_backward=is_after_backward)

        if (number := _torch.backward_pass_id()) != self._last_pass:
            self._last_pass = number
            catch_up(False)
            _torch.after_backward_pass(lambda: catch_up(True))

    def _writer_for(self, steps: list[Step]) -> Writer:
        """An argument that is also among the modules' attributes has to stay one object."""
        kind, known = Writer, self._only_modules
        values = outputs.flat(each for _, args, kwargs in steps for each in (*args, *kwargs.values()))
        if any(self._attributes.has(id(each)) and not isinstance(each, torch.Tensor) for each in values):
            held = self._attributes.objects_under(self._modules[index] for index, _, _ in steps)
            named = (
                *self._modules,
                *(each for each in held if not isinstance(each, torch.Tensor | nn.Module)),
            )
            kind, known = ChangeWriter, self._attributes.naming_only(named)
        return kind(self._site, {MODULES: known}, fetches=lambda each: each.is_locked)

    def _ask(
        self, steps: list[Step], request: Request, code: list[Any], device: torch.device
    ) -> tuple[Reply, list[Any]]:
        called = {index for index, _, _ in steps}
        try:
            update = self._variables.update(code)
            roots = self._variables.roots()
            reply, has_drawn = exchange.ask(
                self._host,
                host.run,
                *(request, self._next_numbers(), update, *self._variables.script_classes),
                device_type=device.type,
                may_draw=not called <= self._not_drawing,
                all_generators=self._variables.reach.uses_other_generators,
            )
        except BaseException:
            self._variables.forget()
            raise
        (self._not_drawing.difference_update if has_drawn else self._not_drawing.update)(called)
        return reply, roots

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
            self._not_drawing.clear()
        self._changed_here.clear()

    def _look_at(self, modules: Sequence[nn.Module]) -> Snapshot:
        return Snapshot(modules, exchange.exempting(self._is_outside))

    def _note_tensors_given(self, held: list[Any], is_known: Callable[[int], bool]) -> None:
        for each in held:
            is_new = isinstance(each, torch.Tensor) and not is_known(id(each))
            if is_new and (each.requires_grad or isinstance(each, nn.Parameter)):
                self._needing_gradients[each] = None

    def _inspect(self, held: list[Any]) -> Obstacles:
        return Obstacles(held, self._is_outside, self._needing_gradients, self._classes)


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
