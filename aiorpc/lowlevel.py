"""What `nn`, `optim` and `compat` need of refs and requests beyond the public API. It is not public."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiorpc.client import with_call_options
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.loops import Loop
from aiorpc.errors import RefLost
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.rref import RRef, target_of, when_created
from aiorpc.runtime import hooks
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.handles import NO_ORIGINAL, Handle, Ref, copy_ref, make_ref
from aiorpc.runtime.mail import Mailbox, Post
from aiorpc.runtime.scope import CallOptions, current_request

__all__ = [
    "NO_ORIGINAL",
    "CallOptions",
    "Endpoint",
    "Handle",
    "Mailbox",
    "OwnedValue",
    "Post",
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


before_closing = hooks.before_closing


def connection_of(ref: Ref) -> object:
    return target_of(ref).table.connection


def id_of_owner(ref: Ref) -> bytes:
    """Of a ref that has been created."""
    place = target_of(ref)
    return (place.owner or place.table.peer).id


def watch_calls(is_wanted: Callable[[], object], see: Callable[[bytes, Any, Future[Any]], None]) -> None:
    """While it `is_wanted`, `see` gets the worker's id, the function and the future of each new call."""
    hooks.on_call.append(
        (is_wanted, lambda call: see(call.connection.refs.peer.id, call.function, call.future))
    )


def under_lock_of(subject: RRef[Any], receiver: RRef[Any]) -> RRef[Any]:
    """A handle that calls the methods of `receiver` in order with those of `subject`, and under its lock.

    `receiver` has to have been made by a method of `subject`, and to exist by now.
    """
    target, hold = target_of(subject), target_of(receiver)
    if hold.table is not target.table:
        raise RefLost("the ref's connection has ended")
    target.calls = subject.__handle__.peek().calls  # They differ if this process owns `subject`.
    return copy_ref(subject, place=target, receiver=hold)
