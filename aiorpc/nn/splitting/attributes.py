"""Notices changes in the attributes of a part's modules. The caller and the worker each have one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from aiorpc.nn.splitting.exchange import is_on_a_shelf
from aiorpc.nn.splitting.snapshots import Snapshot


class Attributes:
    def __init__(self, modules: Sequence[torch.nn.Module], is_outside: Callable[[Any], bool]) -> None:
        """A module that `is_outside` is not on the worker."""
        self.modules, self._is_outside = modules, is_outside
        self.note_in_step()

    def note_in_step(self) -> None:
        """The other side now has them as they are here."""
        self.snapshot = self.as_they_are()
        self._watches: dict[int, Callable[[], bool]] = {}

    def as_they_are(self) -> Snapshot:
        return Snapshot(
            self.modules, lambda each: (is_on_a_shelf if torch.is_tensor(each) else self._is_outside)(each)
        )

    def may_have_changed(self, index: int) -> bool:
        watches = self._watches
        if index not in watches:
            watches[index] = self.snapshot.watch(self.modules[index])
        return watches[index]()
