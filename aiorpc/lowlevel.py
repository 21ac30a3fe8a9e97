"""What `nn`, `optim` and `compat` need of refs and requests beyond the public API. It is not public."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from aiorpc.client import Client, with_call_options
from aiorpc.concurrency.loops import Loop
from aiorpc.errors import RefLost
from aiorpc.protocol.owned import OwnedValue, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.rref import RRef, target_of, when_created
from aiorpc.runtime import hooks, watching
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.handles import NO_ORIGINAL, Handle, Ref, copy_ref, make_ref
from aiorpc.runtime.hooks import HandlerHook
from aiorpc.runtime.mail import Mailbox, Post
from aiorpc.runtime.outgoing import Call
from aiorpc.runtime.scope import CallOptions, current_request
from aiorpc.runtime.sections import Section, add_note

__all__ = [
    "NO_ORIGINAL",
    "Call",
    "CallOptions",
    "Endpoint",
    "Handle",
    "HandlerHook",
    "Mailbox",
    "OwnedValue",
    "Post",
    "Ref",
    "RemoteRef",
    "Section",
    "add_note",
    "current_request",
    "make_ref",
    "owned",
    "watching",
    "when_created",
    "with_call_options",
]


def loop_of_ref(ref: Ref) -> Loop:
    """The loop of the connection that its calls take."""
    return target_of(ref).table.connection.loop


before_closing = hooks.before_closing


def connection_of(ref: Ref) -> object:
    return target_of(ref).table.connection


def is_cut_off(ref: Ref) -> bool:
    """Whether its connection is known to have ended."""
    return target_of(ref).table.connection.closed


def client_of(ref: Ref) -> Client | None:
    """A client of the ref's owner, if this process has dialled that itself."""
    place = target_of(ref)
    dialer = place.table.connection.dialer
    return None if place.owner or dialer is None or dialer() is None else Client(dialer())


def repoint(ref: Ref, new: Ref) -> None:
    """Makes `ref`, and all handles that were copied from it, refer to the value of `new`, which is spent."""
    when_created(new).wait()
    place, other = target_of(ref), target_of(new)
    place.swap_with(other)
    if other.code is not None:
        place.code = other.code.joined_to(place.code)


def id_of_owner(ref: Ref) -> bytes:
    """Of a ref that has been created."""
    place = target_of(ref)
    return (place.owner or place.table.peer).id


def watch_calls(is_wanted: Callable[[], object], see: Callable[[bytes, Call], None]) -> None:
    """While it `is_wanted`, `see` gets each new call, with the id of its worker."""
    hooks.on_call.append((is_wanted, lambda call: see(call.connection.refs.peer.id, call)))


@contextlib.contextmanager
def hooking_handlers(make_hook: Callable[[], HandlerHook]) -> Iterator[None]:
    """In the block, each request to this process gets a hook."""

    def attach(request: Any) -> None:
        request.hooks = (*request.hooks, make_hook())

    hooks.on_request.append(attach)
    try:
        yield
    finally:
        hooks.on_request.remove(attach)


def under_lock_of(subject: RRef[Any], receiver: RRef[Any]) -> RRef[Any]:
    """A handle that calls the methods of `receiver` in order with those of `subject`, and under its lock.

    `receiver` has to have been made by a method of `subject`, and to exist by now.
    """
    target, hold = target_of(subject), target_of(receiver)
    if hold.table is not target.table:
        raise RefLost("the ref's connection has ended")
    target.calls = subject.__handle__.peek().calls  # They differ if this process owns `subject`.
    return copy_ref(subject, place=target, receiver=hold)
