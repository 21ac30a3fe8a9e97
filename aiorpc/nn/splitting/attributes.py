"""The caller's record of the attributes that a worker has for its modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from aiorpc.nn.splitting import exchange
from aiorpc.nn.splitting.obstacles import Obstacles
from aiorpc.nn.splitting.snapshots import Change, Snapshot


class Attributes:
    def __init__(
        self, modules: Sequence[nn.Module], carried: Sequence[nn.Module], tensors: Sequence[torch.Tensor]
    ) -> None:
        """`carried` are modules in attributes, and `tensors` those that have moved to the worker."""
        self.modules = modules
        self._classes = {id(each): type(each) for each in (*modules, *carried)}
        self._carried = carried  # Keeps their ids taken.
        self.snapshot = self._look_at(modules)
        self._suspects: dict[int, nn.Module] = {}  # The modules that may have been changed here.
        self._obstacles: dict[int, Obstacles] = {}
        self._needing_gradients = WeakIdKeyDictionary()  # Among the tensors that were assigned here.
        self._note_tensors_given(self.snapshot.objects_under(modules), set(map(id, tensors)).__contains__)

    def is_outside(self, module: nn.Module) -> bool:
        return id(module) not in self._classes

    def obstacles(self, index: int) -> Obstacles:
        """What keeps a module from running on its worker. Also notes whether it has been changed here."""
        module = self.modules[index]
        if self.snapshot.may_differ(module):
            self._suspects[index] = module
            held = self._look_at([module]).objects_under([module])
            self._note_tensors_given(held, self.snapshot.has)
            return self._inspect(held)
        if index not in self._obstacles:
            self._obstacles[index] = self._inspect(self.snapshot.objects_under([module]))
        return self._obstacles[index]

    def suspect_all(self) -> None:
        self._suspects.update(enumerate(self.modules))

    def send_changes(self, send: Callable[[list[Change]], None]) -> None:
        if modules := list(self._suspects.values()):
            if changes := self.snapshot.changes_in(self._look_at(modules).objects_under(modules)):
                send(changes)
                self.note_shared(changes)
            self._suspects.clear()

    def note_shared(self, changes: Sequence[Change]) -> None:
        """Records that both sides have these changes."""
        if changes:
            self.snapshot.refresh(changes)
            self._obstacles = {}

    def among(self, arguments: Iterable[Any], called: Iterable[int]) -> Snapshot | None:
        """Names the called modules' objects if an argument may be one, which then has to stay one object."""
        ids = self.snapshot.ids()
        if all(isinstance(each, torch.Tensor) for each in arguments if id(each) in ids):
            return None
        held = self.snapshot.objects_under(self.modules[index] for index in called)
        others = [each for each in held if not isinstance(each, torch.Tensor | nn.Module)]
        return self.snapshot.naming_only([*self.modules, *others])

    def _look_at(self, modules: Sequence[nn.Module]) -> Snapshot:
        classes = self._classes
        return Snapshot(modules, exchange.exempting(lambda module: id(module) not in classes))

    def _note_tensors_given(self, held: list[Any], is_known: Callable[[int], bool]) -> None:
        for each in held:
            is_new = isinstance(each, torch.Tensor) and not is_known(id(each))
            if is_new and (each.requires_grad or isinstance(each, nn.Parameter)):
                self._needing_gradients[each] = None

    def _inspect(self, held: list[Any]) -> Obstacles:
        return Obstacles(held, self._needing_gradients, self._classes)
