"""What a model's code changes in Python objects, in a form that another stage, or the caller, can repeat."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from aiorpc.nn.splitting.snapshots import Change, Snapshot


class Effect(NamedTuple):
    change: Change
    appended: Sequence[Any] = ()  # To a list, whose earlier items may differ between stages.

    def apply(self) -> None:
        self.change.apply()
        if self.appended:
            self.change.target.extend(self.appended)


def effects_of(changes: Iterable[Change], snapshot: Snapshot) -> list[Effect]:
    """Call it before the snapshot is refreshed."""
    effects = []
    for change in changes:
        effect = Effect(change)
        if isinstance(change.target, list) and change.content is not None:
            before = snapshot.undoing([change])[0].content
            if len(before) < len(change.content) and all(map(operator.is_, before, change.content)):
                effect = Effect(change._replace(content=None), change.content[len(before) :])
        effects.append(effect)
    return effects


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


class State:
    """The objects of a stage's copy of the model, with what has happened to them in this step."""

    def __init__(self, modules: Sequence[Any], others: Sequence[Any], gather: Callable[[], None]) -> None:
        """`gather` brings the variables of Python modules into `others`."""
        self.roots, self._others, self._gather = [*modules, *others], others, gather
        self.at_start = self.now = Snapshot(self.roots, is_tensor)
        self.in_forward: set[int] = set()  # The ids of the objects that have changed there.
        self.in_backward: set[int] = set()

    @property
    def has_changed(self) -> bool:
        return self.now is not self.at_start

    def changes(self, module: Any) -> list[Change]:
        """Since the last `note`, in what that module's code can reach."""
        self._gather()
        return self.now.changes(self._others if module is None else [module, *self._others])

    def note(self, changes: list[Change], *, is_backward: bool = False) -> None:
        if changes := [each for each in changes if self.now.has(id(each.target))]:
            (self.in_backward if is_backward else self.in_forward).update(id(each.target) for each in changes)
            if not self.has_changed:
                self.now = Snapshot(self.roots, is_tensor)
            else:
                self.now.refresh(changes)

    def since_start(self) -> list[Change]:
        self._gather()
        return self.at_start.changes() if self.has_changed else []
