"""The caller's side of the modules that one worker has on one device."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from aiorpc import _torch
from aiorpc._torch import modules as insides
from aiorpc._torch import transformers
from aiorpc.nn.splitting import captures, exchange, host, outputs, unfetched, variables
from aiorpc.nn.splitting.attributes import Attributes
from aiorpc.nn.splitting.contents import PLACE, is_split
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, VARIABLES, ChangeWriter, Reader, Reply, Writer
from aiorpc.nn.splitting.host import ChainStep, Host
from aiorpc.nn.splitting.snapshots import Change, Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn, locations_of
from aiorpc.nn.splitting.used_code import UsedCode
from aiorpc.rref import RRef


class _Changes(NamedTuple):
    in_arguments: list[Change]
    in_variables: list[Change]
    in_modules: list[Change]


class Part:
    def __init__(
        self,
        worker: RRef[Host],
        part_id: bytes,
        device: str | None,
        roots: list[nn.Module],
        tree: Iterable[nn.Module],
        place_added: Callable[[Part], bool],
    ) -> None:
        """`roots` are the modules that the placement has named, and `tree` all of their model."""
        self.host, self.id, self.roots, self.tree = worker, part_id, roots, weakref.WeakSet(tree)
        self.device, self.place_added = device, place_added
        self.unsaved: dict[int, torch.Tensor] = {}  # By row, the first values of what no state dict has.
        vars(worker)["_part"] = self
        self.lock = threading.RLock()

    def begin(
        self, modules: Sequence[nn.Module], tensors: Sequence[StandIn], carried: Sequence[nn.Module]
    ) -> None:
        """The worker has just got these. `carried` are modules in attributes."""
        self.modules, self.tensors, self.carried, part_id = modules, tensors, carried, self.id
        self._device = next(
            (each.device for each in tensors), _torch.CPU
        )  # For results of calls without tensors.
        self._has_captures = False
        self._lacks_captures = any(place.captures for each in modules if (place := vars(each).get(PLACE)))
        self._attributes = attributes = Attributes(modules, carried, tensors)
        self._only_modules = Snapshot.of_roots(modules)
        used_code = UsedCode(set(map(host.class_to_send, modules)))
        used_code.add(map(host.class_to_send, (*modules, *carried)))
        used_code.add(
            each for each in attributes.snapshot.objects_under(modules) if not isinstance(each, nn.Module)
        )
        self._variables = variables.Sender(
            used_code, lambda value: _writer(ChangeWriter, part_id, attributes.snapshot, is_split).pack(value)
        )
        # A request has a number, and names the last one whose changes both sides have.
        self._latest = self._agreed = 0
        self._last_pass = -1
        # What the modules, by index, did when they last ran.
        self.changing: set[int] = set()
        self._not_drawing: set[int] = set()
        self._has_changed_variables = False

    def take_captures(self) -> None:
        with self.lock:
            self._lacks_captures |= captures.take_hooks(self.modules)

    def obstacle(self, index: int) -> str | None:
        """Why the module cannot run on the worker as a whole, if so. Ask before each `run` of it."""
        with self.lock:
            return self._attributes.obstacles(index).first(
                lambda: self._variables.up_to_date().uses_a_split_model
            )

    def run(
        self,
        steps: list[ChainStep],
        ends: list[int],
        *,
        holds_changes_back: bool,
        passes_on: bool = False,
        is_after_backward: bool = False,
    ) -> tuple[Any, int, Callable[[], None]]:
        """Returns the last result, how many steps ran, and a function that applies what was held back.

        Once a step has changed an attribute or a global, the worker stops at the next of the `ends`.
        A large result that the caller only `passes_on` stays on the worker until it is used.
        """
        device = exchange.device_of(steps[:1], self._device)
        with self.lock:
            self._attributes.send_changes(self._send)
            if self._lacks_captures:
                exchange.wait_for(self.host.call(Host.take_captures, captures.describe(self.modules)))
                self._lacks_captures, self._has_captures = False, True
            collector = transformers.collector() if self._has_captures else None
            options = ends, passes_on, is_after_backward, captures.outline(collector)
            reply, roots = self._ask(steps, options, device)
            known = {MODULES: self._attributes.snapshot, ARGUMENTS: steps, VARIABLES: roots}
            reader = Reader(self.id, device, StandIn, known)
            result, collected, count, *marked, written = reader.reply(reply)
            unfetched.make_plain(outputs.flat(reader.named))  # An activation that has come back.
            if type(result) is unfetched.Waiting:
                result = result.as_tensor(device)
            for key, items in collected.items() if collector else ():
                collector[key] += items  # type: ignore[index]
            changes = _Changes(*exchange.checked(*marked))
            for target in variables.are_in_both(roots, steps, changes.in_arguments + changes.in_variables):
                exchange.refuse_two_routes(target)
            apply = functools.partial(self._apply, self._latest, roots, changes)
            if not (is_held_back := holds_changes_back and count is not None and any(changes)):
                apply()
            for row in written:
                self.tensors[row].spread_from(self.id)
            if count is None:
                exchange.wait_for(self.host.call(Host.raise_error))
            # The steps that did not run are taken to be like it, or each would cut another long chain short.
            is_changing = changes.in_variables or changes.in_modules
            note = self.changing.update if is_changing else self.changing.difference_update
            note(index for index, _, _ in steps[count - 1 :])
            self._has_changed_variables |= bool(changes.in_variables)  # A checkpoint does so in backward too.
        for node in exchange.nodes_of(reply):
            node.register_prehook(self._surround_backward)
        return result, count, apply if is_held_back else lambda: None

    def _ask(
        self, steps: list[ChainStep], options: tuple[Any, ...], device: torch.device
    ) -> tuple[Reply, list[Any]]:
        called = {index for index, _, _ in steps}
        arguments = outputs.flat([(*args, *kwargs.values()) for _, args, kwargs in steps])
        shared = self._attributes.among(arguments, called)
        writer = _writer(ChangeWriter if shared else Writer, self.id, shared or self._only_modules)
        request = writer.request((steps, *options))
        try:
            update = self._variables.update(writer.code)
            roots = self._variables.roots()
            reply, has_drawn = exchange.ask(
                self.host,
                host.run,
                *(request, self._next_numbers(), update, *self._variables.script_classes),
                device_type=device.type,
                may_draw=not called <= self._not_drawing,
                all_generators=self._variables.used_code.uses_other_generators,
            )
        except BaseException:
            self._variables.forget()
            raise
        (self._not_drawing.difference_update if has_drawn else self._not_drawing.update)(called)
        return reply, roots

    def _send(self, changes: list[Change]) -> None:
        writer = _writer(ChangeWriter, self.id, self._attributes.snapshot, self._attributes.is_outside)
        packet = writer.pack(changes)
        self._variables.used_code.add(writer.code)
        with torch.no_grad():
            exchange.wait_for(self.host.call(Host.take_changes, packet, self._next_numbers()))
        self._agreed = self._latest
        self._not_drawing.clear()

    def _apply(self, number: int, roots: list[Any], changes: _Changes) -> None:
        with self.lock:
            for change in (*changes.in_arguments, *changes.in_variables, *changes.in_modules):
                change.apply()
            self._variables.take(roots, changes.in_variables)
            if self._latest == number:  # Or the worker has undone them since, and gets them from here.
                self._agreed = number
                self._attributes.note_shared(changes.in_modules)

    def _next_numbers(self) -> tuple[int, int]:
        self._latest += 1
        return self._latest, self._agreed

    def _surround_backward(self, _grads: Any) -> None:
        """Hooks, custom Functions and recomputations on the worker use attributes and globals too."""

        def catch_up(is_after_backward: bool) -> None:
            with self.lock, torch.no_grad():
                self._attributes.suspect_all()
                self.run([], [], holds_changes_back=False, is_after_backward=is_after_backward)

        if (number := _torch.backward_pass_id()) != self._last_pass:
            self._last_pass = number
            if self._may_run_own_code() or self._is_ahead_of_worker():
                catch_up(False)
                _torch.after_backward_pass(lambda: catch_up(True))

    def _may_run_own_code(self) -> bool:
        return self._has_changed_variables or self._variables.used_code.runs_in_backward

    def _is_ahead_of_worker(self) -> bool:
        with self.lock:
            return (
                any(map(self._attributes.snapshot.may_differ, self.roots)) or self._variables.have_changed()
            )


def parts_of(model: nn.Module) -> list[Part]:
    modules = list(model.modules())
    found = [place.part for each in modules if (place := vars(each).get(PLACE))]
    tensors = (each for module in modules for each in insides.own_tensors(module).values())
    locations = (at for each in tensors if type(each) is StandIn for at in locations_of(each))
    return list(dict.fromkeys([*found, *(vars(at.store)["_part"] for at in locations if at.is_locked)]))


def _writer(
    kind: type[Writer], part_id: bytes, known: Snapshot, leaves_out: Callable[[nn.Module], bool] | None = None
) -> Writer:
    return kind(part_id, {MODULES: known}, fetches=lambda each: each.is_locked, leaves_out=leaves_out)
