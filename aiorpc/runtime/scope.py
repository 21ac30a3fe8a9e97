"""What a handler knows of its call, and hands on to the calls that it makes."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from aiorpc.concurrency.future import Future
from aiorpc.config import check_seconds
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.metadata import Pairs, merged


class Parent(Protocol):
    """A request whose handler is running, as the calls that the handler makes see it."""

    connection: Any
    deadline: float | None
    depth: int
    aborted: BaseException | None
    replied: bool
    hooks: Sequence[HandlerHook]
    members: Sequence[Any]

    @property
    def metadata(self) -> Mapping[str, str]: ...

    @property
    def caller(self) -> str | None: ...

    @property
    def request_id(self) -> str: ...

    @property
    def function(self) -> str | None: ...

    def lock_tokens(self) -> list[bytes]: ...

    def adopt(self, child: Future[Any]) -> None:
        """The child ends with the request, if that is aborted."""


current_request: contextvars.ContextVar[Parent | None] = contextvars.ContextVar(
    "aiorpc.request", default=None
)

UNCHANGED: Any = object()


@dataclasses.dataclass(frozen=True)
class CallOptions:
    timeout: float | None = None
    grad: bool | None = None
    """None follows the calling thread's grad mode."""
    unlinked: bool = False
    """The handler runs with gradients, but none cross the call."""
    metadata: Pairs = ()

    def changed(
        self, timeout: float | None, grad: bool | None, metadata: Mapping[str, str] | None = UNCHANGED
    ) -> CallOptions:
        return CallOptions(
            self.timeout if timeout is UNCHANGED else check_seconds("timeout", timeout),
            self.grad if grad is UNCHANGED else None if grad is None else bool(grad),
            self.unlinked,
            self.metadata
            if metadata is UNCHANGED
            else ()
            if metadata is None
            else merged(self.metadata, metadata),
        )

    def for_refs(self) -> CallOptions:
        """What a ref inherits from the view that made it."""
        return CallOptions(metadata=self.metadata) if self.metadata else DEFAULT_OPTIONS


DEFAULT_OPTIONS = CallOptions()


class Current:
    """The call that is being handled."""

    __slots__ = ("_request",)

    def __init__(self, request: Parent) -> None:
        self._request = request

    @property
    def peers(self) -> Mapping[str, Any]:
        """Clients of this worker's peers, by name."""
        return MappingProxyType(self._request.connection.endpoint.peers)

    @property
    def caller(self) -> str | None:
        """The name of the caller's token, or else of its certificate."""
        return self._request.caller

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._request.metadata

    @property
    def request_id(self) -> str:
        """The metadata "x-request-id", or that of the call which made this one, or else a new one."""
        return self._request.request_id

    @property
    def function(self) -> str | None:
        """The exposed name, with the method if there is one. None for code that the caller has sent."""
        return self._request.function

    @property
    def batch(self) -> list[Current]:
        """In a batched function, each of its calls. `caller` and `metadata` then have only what all share."""
        return [Current(each) for each in self._request.members or [self._request]]

    @property
    def deadline(self) -> float | None:
        """When the call times out, on the clock of `time.monotonic()`."""
        return self._request.deadline

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled, timed out or gone. A long plain handler should poll it."""
        return self._request.aborted is not None


def current() -> Current:
    """Inside a handler, the call that it is handling."""
    request = current_request.get()
    if request is None:
        raise RuntimeError("aiorpc.current() works only inside a handler")
    return Current(request)
