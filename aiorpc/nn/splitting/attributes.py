"""Notices changes in the attributes of a part's modules. The caller and the worker each have one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from aiorpc.nn.splitting.exchange import is_on_a_shelf
from aiorpc.nn.splitting.snapshots import Snapshot


class Attributes:
    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self.modules = modules
        self.note_in_step()

    def note_in_step(self) -> None:
        """The other side now has them as they are here."""
        self.snapshot = Snapshot(
            self.modules, lambda each: isinstance(each, torch.nn.Module) or is_on_a_shelf(each)
        )
        self._watches: dict[int, Callable[[], bool]] = {}

    def may_have_changed(self, index: int) -> bool:
        watches = self._watches
        if index not in watches:
            watches[index] = self.snapshot.watch(self.modules[index])
        return watches[index]()
