"""The bounds on what one side of a connection accepts."""

from __future__ import annotations

import dataclasses
import math

GIB = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Bounds on queues, tables and buffers. An error that one of them causes names it."""

    max_message_bytes: int = 32 * GIB
    """The arguments of one call, or one result."""
    max_depth: int = 100
    """How deeply containers nest in a value."""
    max_tensors: int = 1_000_000
    """Tensors and arrays in one message."""
    max_calls_in_flight: int = 65_536
    """Unanswered calls from one client. The client holds further ones back."""
    max_buffered_bytes: int = 16 * GIB
    """The size of one client's unanswered calls, and of the replies that it has not read."""
    max_refs: int = 1_000_000
    """References that one client holds."""
    max_graphs: int = 100_000
    """Autograd graphs that one client holds."""
    max_connections: int = 4096
    """Clients of one worker."""
    max_threads: int = 1024
    """Handler threads, counting those that wait on nested calls."""
    stream_window: int = 16
    """How many items a generator may run ahead of its consumer."""
    shared_memory_bytes: int = 2 * GIB
    """Shared memory for what this side sends on one connection. Only the part in use takes up memory."""
    peer_timeout: float = 8.0
    """Seconds of silence after which the other side counts as dead, and a cut connection as lost."""
    poll_seconds: float = 0.001
    """How long the loop polls for an answer, while answers keep coming that fast. 0 turns it off."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            whole = field.type == "int"
            if isinstance(value, bool) or not isinstance(value, int if whole else (int, float)):
                raise TypeError(f"Limits.{field.name} must be {'an int' if whole else 'a number'}: {value!r}")
            if field.name == "poll_seconds" and value == 0:
                continue
            if not (0 < value < 1 << 63 and math.isfinite(value)):
                raise ValueError(f"Limits.{field.name} must be positive and finite: {value!r}")
