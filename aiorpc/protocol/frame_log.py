"""The frames that have been sent and not confirmed, which have to be sent again after a cut."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from aiorpc.errors import ProtocolError

MAX_BYTES = 128 << 20
MAX_FRAMES = 65_536

# The size, and a frame or the head of a chunk. A chunk also has its data, as a view, and that view's owner.
Kept = tuple[int, bytes, memoryview | None, Any]


class FrameLog:
    def __init__(self) -> None:
        self.sent = 0  # The number of the newest frame.
        self.is_full = False  # Then nothing new may be sent.
        self._kept: deque[Kept] = deque()
        self._bytes = self._newest_chunk = 0

    def __len__(self) -> int:
        return len(self._kept)

    def keep(self, size: int, head: bytes, data: memoryview | None = None, owner: Any = None) -> None:
        self._kept.append((size, head, data, owner))
        self.sent += 1
        if data is not None:
            self._newest_chunk = self.sent
        self._bytes += size
        self.is_full = self._bytes >= MAX_BYTES or len(self._kept) >= MAX_FRAMES

    def confirm(self, count: int) -> None:
        """Forgets the first `count` frames of the session."""
        if count > self.sent:
            raise ProtocolError(f"the other side confirms {count} frames, of {self.sent}")
        for _ in range(len(self._kept) - (self.sent - count)):
            self._bytes -= self._kept.popleft()[0]
        self.is_full = self._bytes >= MAX_BYTES or len(self._kept) >= MAX_FRAMES

    def blank(self, is_dropped: Callable[[Any], bool]) -> None:
        """Replaces the chunks of some owners with empty frames, which keep their numbers."""
        if self._newest_chunk > self.sent - len(self._kept):
            for index, (size, _, data, owner) in enumerate(list(self._kept)):
                if data is not None and is_dropped(owner):
                    self._kept[index] = size, b"", None, None

    def after(self, count: int) -> list[tuple[int, Kept]]:
        """The frames that follow the first `count`, which have been confirmed, with their numbers."""
        if len(self._kept) != self.sent - count:
            raise ProtocolError("the other side asks again for frames that it has confirmed")
        return list(enumerate(self._kept, count + 1))
