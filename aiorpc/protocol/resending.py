"""The frames that have to be sent again if a stream is cut, and the count of those that have come."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from aiorpc.errors import ProtocolError

MAX_BYTES = 128 << 20
MAX_FRAMES = 65_536

_CONFIRM_FRAMES = 64
_CONFIRM_BYTES = 1 << 20

# A frame, or the head of a chunk with its data and what keeps that alive. So a chunk is kept without a copy.
Kept = tuple[bytes, memoryview | None, Any]


class FrameLog:
    def __init__(self) -> None:
        self.sent = self.received = self._last_chunk = 0
        self.is_full = False  # Then nothing new may be sent.
        self.owes_confirmation = False
        self._kept: deque[tuple[Kept, int]] = deque()
        self._bytes = self._unconfirmed_frames = self._unconfirmed_bytes = 0

    def __len__(self) -> int:
        return len(self._kept)

    def keep(self, frame: Kept, size: int) -> None:
        self._kept.append((frame, size))
        self.sent += 1
        if frame[1] is not None:
            self._last_chunk = self.sent
        self._bytes += size
        self.is_full = self._bytes >= MAX_BYTES or len(self._kept) >= MAX_FRAMES

    def on_confirmed(self, count: int) -> None:
        if count > self.sent:
            raise ProtocolError(f"the other side confirms {count} frames, of {self.sent}")
        for _ in range(len(self._kept) - (self.sent - count)):
            self._bytes -= self._kept.popleft()[1]
        self.is_full = self._bytes >= MAX_BYTES or len(self._kept) >= MAX_FRAMES

    def blank(self, is_dropped: Callable[[Any], bool]) -> None:
        """Empty frames take the places, and so the numbers, of the chunks with those owners."""
        if self._last_chunk <= self.sent - len(self._kept):
            return
        for index, ((_, data, owner), size) in enumerate(list(self._kept)):
            if data is not None and is_dropped(owner):
                self._kept[index] = (b"", None, None), size

    def to_resend(self, count: int) -> list[tuple[int, Kept]]:
        """Those after the first `count`, with their numbers."""
        self.on_confirmed(count)
        if len(self._kept) != self.sent - count:
            raise ProtocolError("the other side asks again for frames that it has confirmed")
        return [(number, frame) for number, (frame, _) in enumerate(self._kept, count + 1)]

    def on_received(self, size: int, *, is_chunk: bool) -> None:
        self.received += 1
        self._unconfirmed_frames += 1
        self._unconfirmed_bytes += size
        if (
            is_chunk
            or self._unconfirmed_frames >= _CONFIRM_FRAMES
            or self._unconfirmed_bytes >= _CONFIRM_BYTES
        ):
            self.owes_confirmation = True

    def confirm(self) -> int:
        """The count to tell the other side."""
        self.owes_confirmation, self._unconfirmed_frames, self._unconfirmed_bytes = False, 0, 0
        return self.received

    def clear(self) -> None:
        self._kept.clear()
        self._bytes, self.is_full = 0, False
