"""A queue in which a client that floods delays only itself."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    """Keeps the order of each sender's items, and serves the senders in rotation. It has no lock."""

    __slots__ = ("_lines", "waiting")

    def __init__(self) -> None:
        self.waiting: dict[T, Hashable] = {}  # Each item, with its sender.
        self._lines: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()

    def __len__(self) -> int:
        return len(self.waiting)

    def put(self, item: T, sender: Hashable, *, first: bool = False) -> None:
        line = self._lines.get(sender)
        if line is None:
            line = self._lines[sender] = OrderedDict()
        line[item] = None
        self.waiting[item] = sender
        if first:
            line.move_to_end(item, last=False)
            self._lines.move_to_end(sender, last=False)

    def take(self) -> T:
        sender = next(iter(self._lines))
        line = self._lines[sender]
        item = line.popitem(last=False)[0]
        del self.waiting[item]
        if line:
            self._lines.move_to_end(sender)
        else:
            del self._lines[sender]
        return item

    def remove(self, item: T) -> bool:
        """Returns whether the item was waiting."""
        if item not in self.waiting:
            return False
        sender = self.waiting.pop(item)
        line = self._lines[sender]
        del line[item]
        if not line:
            del self._lines[sender]
        return True
