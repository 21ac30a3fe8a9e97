"""How much of the large buffers may be on its way over the gRPC stream.

Too little leaves a long link idle. Too much makes small calls, and gRPC's own pings, wait behind it. So the
window is twice what the link carries in its shortest round trip, as the confirmations show it.
"""

from __future__ import annotations

from collections import deque
from time import monotonic

SMALLEST, LARGEST = 128 << 10, 64 << 20

_FIRST = 256 << 10
_SLACK_SECONDS = 0.002  # For the time that the two loops take to get round to a confirmation.
_DECAY = 0.95


class Window:
    def __init__(self) -> None:
        self.size = _FIRST
        self._sent = self._confirmed = 0
        # For each chunk on its way: its frame's number, its end, when it left, and what was confirmed then.
        self._chunks: deque[tuple[int, int, float, int]] = deque()
        self._rate, self._round_trip = 0.0, float("inf")

    @property
    def is_full(self) -> bool:
        return self._sent - self._confirmed >= self.size

    def on_sent(self, number: int, size: int) -> None:
        self._sent += size
        self._chunks.append((number, self._sent, monotonic(), self._confirmed))

    def on_confirmed(self, frames: int) -> None:
        while self._chunks and self._chunks[0][0] <= frames:
            _, self._confirmed, left_at, confirmed_then = self._chunks.popleft()
            seconds, carried = max(monotonic() - left_at, 1e-6), self._confirmed - confirmed_then
            self._round_trip = min(self._round_trip, seconds)
            # A sender that had little to send has learnt nothing of the link's limit.
            self._rate = max(carried / seconds, self._rate * (_DECAY if 2 * carried >= self.size else 1))
            self.size = min(max(int(self._rate * (2 * self._round_trip + _SLACK_SECONDS)), SMALLEST), LARGEST)
