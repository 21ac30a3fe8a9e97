"""What `nn`, `optim` and `compat` need of refs and requests beyond the public API. It is not public."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiorpc import codec
from aiorpc.client import with_call_options
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.loops import Loop
from aiorpc.protocol.message import Message
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.rref import RRef, target_of, when_created
from aiorpc.runtime import hooks
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.handles import NO_ORIGINAL, Handle, Ref, make_ref
from aiorpc.runtime.messages import to_message
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import CallOptions, current_request

__all__ = [
    "NO_ORIGINAL",
    "CallOptions",
    "Endpoint",
    "Handle",
    "OwnedValue",
    "Ref",
    "RemoteRef",
    "current_request",
    "make_ref",
    "owned",
    "when_created",
    "with_call_options",
]


def loop_of_ref(ref: Ref) -> Loop:
    """The loop of the connection that its calls take."""
    return target_of(ref).table.connection.loop


def id_of_owner(ref: Ref) -> bytes:
    """Of a ref that has been created."""
    place = target_of(ref)
    return (place.owner or place.table.peer).id


def watch_calls(is_wanted: Callable[[], object], see: Callable[[bytes, Any, Future[Any]], None]) -> None:
    """While it `is_wanted`, `see` gets the worker's id, the function and the future of each new call."""
    hooks.on_call.append(
        (is_wanted, lambda call: see(call.connection.refs.peer.id, call.function, call.future))
    )


class RepeatedCall:
    """`ref.call(method, *args)` without gradients. The arguments must be small, and are encoded once."""

    def __init__(self, ref: RRef[Any], method: Callable[..., Any], *args: Any) -> None:
        self._ref, self._method, self._args = ref, method, args
        self._message: Message | None = None

    def start(self) -> Future[Any]:
        handle = self._ref.__handle__
        target = handle.place
        if not isinstance(target, RemoteRef) or not target.table.connection.sending.allow_code:
            return self._ref.call(self._method, *self._args)
        call = Call(target.table.connection, {}, target)
        if self._message is None:
            handle.use()
            self._message = to_message(codec.encode((self._method, *self._args), call.sending))
        call.function, call.message = self._method, self._message
        if handle.options.metadata:
            call.attach_metadata(handle.options)
        return call.start(handle.options.timeout)
