"""The caller's side of the modules that one worker has on one device."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc._torch import modules as insides
from aiorpc.nn.splitting import exchange, pending
from aiorpc.nn.splitting.attributes import Attributes
from aiorpc.nn.splitting.exchange import ARGUMENTS, MODULES, ChangeWriter, Reader, Writer
from aiorpc.nn.splitting.host import Host, Step, class_to_send, run
from aiorpc.nn.splitting.snapshots import Change, Snapshot
from aiorpc.nn.splitting.stand_ins import StandIn
from aiorpc.rref import RRef


class Outcome(NamedTuple):
    result: Any
    changes: list[Change]  # In the arguments.
    has_changed_modules: bool


class Part:
    def __init__(
        self,
        host: RRef[Host],
        site: bytes,
        modules: Sequence[nn.Module],
        tensors: Sequence[StandIn],
        device: torch.device,
        carried: Sequence[nn.Module],
    ) -> None:
        """Results go to `device` if their call had no tensor. `carried` are modules in attributes."""
        self.lessons: dict[Hashable, Any] = {}  # See `fusing`. They hold until an attribute is changed here.
        self._host, self._site, self._tensors, self._device = host, site, tensors, device
        inside = {id(each): each for each in (*modules, *carried)}
        self._is_outside = lambda module: id(module) not in inside
        self._attributes = Attributes(modules, self._is_outside)
        self._only_modules = Snapshot.of_roots(modules)
        self._obstacles: dict[int, tuple[str | None, list[Any]]] = {}
        self._needing_gradients = WeakIdKeyDictionary()  # Among the tensors that were assigned here.
        self._note_tensors_given(self._attributes.snapshot, tensors)
        self._lock = threading.RLock()
        # They travel with each request, and bring their attributes and globals up to date.
        classes = dict.fromkeys(map(class_to_send, inside.values()))
        self._script_classes = [each for each in classes if each.__module__ == "__main__"]

    def obstacle(self, index: int) -> str | None:
        """Why the module cannot run on the worker as a whole, if so. This brings the worker up to date."""
        if self._attributes.may_have_changed(index):
            pending.flush()
            with self._lock:
                self._send_changes()
                self._note_in_step()
        if (known := self._obstacles.get(index)) is None:
            known = self._obstacles[index] = self._inspect(self._attributes.modules[index])
        return known[0] or ("a module inside it has a hook" if any(known[1]) else None)

    def run(self, steps: list[Step]) -> Outcome:
        device = exchange.device_of(steps[0], self._device)
        writer = Writer(self._site, {MODULES: self._only_modules}, fetches=lambda each: each.is_locked)
        with self._lock:
            reply = exchange.ask(self._host, run, writer, steps, device.type, *self._script_classes)
            reader = Reader(
                self._site, device, StandIn, {MODULES: self._attributes.modules, ARGUMENTS: steps}
            )
            result, in_arguments, in_modules, written = reader.reply(reply)
            if has_changed_modules := any(in_modules):
                self._send_changes()  # Or they would pass for the worker's.
                exchange.apply_changes(in_modules)
                self._note_in_step()
        if written:
            for row, tensor in enumerate(self._tensors):
                # Batch norm counts as a write only for one of its buffers.
                if tensor.copies and (row in written or not isinstance(tensor, nn.Parameter)):
                    tensor.spread_from(self._site)
        return Outcome(result, exchange.apply_changes(in_arguments), has_changed_modules or bool(written))

    def _send_changes(self) -> None:
        snapshot = self._attributes.snapshot
        if not (changes := snapshot.changes()):
            return
        self.lessons.clear()
        known = snapshot.objects_under(self._attributes.modules)
        self._note_tensors_given(self._attributes.as_they_are(), known)
        writer = ChangeWriter(
            self._site, {MODULES: snapshot}, fetches=lambda each: each.is_locked, leaves_out=self._is_outside
        )
        with torch.no_grad():
            exchange.ask(self._host, Host.take_changes, writer, changes)  # type: ignore[arg-type]

    def _note_tensors_given(self, now: Snapshot, known: Iterable[Any]) -> None:
        old = set(map(id, known))
        for each in now.objects_under(self._attributes.modules):
            is_new = isinstance(each, torch.Tensor) and id(each) not in old
            if is_new and (each.requires_grad or isinstance(each, nn.Parameter)):
                self._needing_gradients[each] = None

    def _note_in_step(self) -> None:
        self._attributes.note_in_step()
        self._obstacles = {}

    def _inspect(self, module: nn.Module) -> tuple[str | None, list[Any]]:
        """Also returns the tables in which a hook would be an obstacle."""
        held = self._attributes.snapshot.objects_under([module])[1:]
        inner = [each for each in held if isinstance(each, nn.Module)]
        if any(map(self._is_outside, inner)):
            return "it holds a module that is not on its worker", []
        if any("forward" in vars(each) for each in inner):
            return "the forward of a module inside it has been replaced", []
        if any(isinstance(each, torch.Tensor) and each in self._needing_gradients for each in held):
            return "it has been given a parameter, or a tensor that needs gradients", []
        return None, [table for each in inner for table in insides.call_hooks(each)]
