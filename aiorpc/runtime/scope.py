"""What a handler knows of its call, and hands on to the calls that it makes."""

from __future__ import annotations

import contextvars
import dataclasses
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiorpc.runtime.invocation import Invocation

running_invocation: contextvars.ContextVar[Invocation | None] = contextvars.ContextVar(
    "aiorpc.invocation", default=None
)

UNCHANGED: Any = object()


@dataclasses.dataclass(frozen=True)
class CallOptions:
    timeout: float | None = None
    grad: bool | None = None
    """None follows the calling thread's grad mode."""
    unlinked: bool = False
    """The handler runs with gradients, but none cross the call."""

    def changed(self, timeout: float | None, grad: bool | None) -> CallOptions:
        return CallOptions(
            self.timeout if timeout is UNCHANGED else check_seconds("timeout", timeout),
            self.grad if grad is UNCHANGED else None if grad is None else bool(grad),
            self.unlinked,
        )


DEFAULT_OPTIONS = CallOptions()


def check_seconds(name: str, seconds: float | None) -> float | None:
    """Infinity becomes None."""
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} is a number of seconds or None, not {seconds!r}")
    if math.isnan(seconds) or seconds < 0:
        raise ValueError(f"{name} cannot be {seconds!r}")
    return None if seconds > 1e9 else float(seconds)


class Current:
    """The call that is being handled."""

    __slots__ = ("_invocation",)

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation

    @property
    def peers(self) -> Mapping[str, Any]:
        """Clients of this worker's peers, by name."""
        return MappingProxyType(self._invocation.connection.endpoint.peers)

    @property
    def deadline(self) -> float | None:
        """When the call times out, on the clock of `time.monotonic()`."""
        return self._invocation.deadline

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled, timed out or gone. A long plain handler should poll it."""
        return self._invocation.aborted is not None


def current() -> Current:
    """Inside a handler, the call that it is handling."""
    invocation = running_invocation.get()
    if invocation is None:
        raise RuntimeError("aiorpc.current() works only inside a handler")
    return Current(invocation)
