"""Lets a message name a script's code, in place of carrying it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from aiorpc import codec
from aiorpc.codec import Encoded
from aiorpc.codec.definitions import goes_by_value
from aiorpc.codec.encoder import Name
from aiorpc.concurrency.future import add_listener, ignore_failure
from aiorpc.errors import RefLost, RpcError, SerializationError
from aiorpc.protocol.message import Message
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.handles import Handle
from aiorpc.runtime.messages import to_message
from aiorpc.runtime.outgoing import Call, Fetch
from aiorpc.scripting import stateless
from aiorpc.scripting.bundles import CodeSender, CodeSnapshot
from aiorpc.scripting.kept_code import kept_code_of
from aiorpc.scripting.object_graph import CannotKeep, holds_any
from aiorpc.scripting.shortcuts import snapshot_of


@dataclasses.dataclass
class _Writes:
    """The identities of the variables and objects that one worker has changed."""

    kept: set[int]  # On the latest connection.
    lost: set[int]  # With earlier ones, and not yet reported.


_writes: weakref.WeakKeyDictionary[Any, dict[str, _Writes]] = weakref.WeakKeyDictionary()  # By endpoint.
_lock = threading.Lock()


def follow_code_of(call: Call, place: Any, by_value: bool, keeps_code: bool) -> None:
    """Brings the code of a ref among the arguments up to date, as the receiver may run its methods."""
    connection = place.table.connection
    if keeps_code and (connection is call.connection or by_value):
        code = place.code if connection is call.connection else place.code_of_copies
        call.code = call.code if code is None else code.joined_to(call.code)
    elif connection.code_sender is not None and not connection.closed:
        with contextlib.suppress(Exception):  # Most receivers run none, and a method from here says why.
            if not connection.code_sender.has_sent(place.code.snapshot_with(())):
                ignore_failure(Fetch.take_turn(place))


def add_to_call(call: Call, encoded: Encoded, value: Any, name: Name) -> Encoded:
    """Gives a call the bundles and numbers of the code that it uses.

    Returns another encoding if the code has to travel inside the message after all.
    """
    named, code = encoded.definitions, call.code
    try:
        snapshot = snapshot_of(named) if code is None else code.snapshot_with(named)
        if not call.may_start_afresh and snapshot.identities:
            _report_lost_state(call.connection, snapshot)
        if named:
            _note_code(call, snapshot, named, value)
        if (data := snapshot.graph.data) and (encoded.has_pickled_any(data) or holds_any(value, data)):
            # An argument is also one of the code's variables, and has to stay the same object.
            encoded = codec.encode_naming(data, value, call.sending)
            call.message = to_message(encoded)
            snapshot = CodeSnapshot([*encoded.definitions, *snapshot.graph.roots[len(named) :]])
        encoded.differentiable += snapshot.differentiable
        encoded.kept_refs = snapshot.graph.refs
        # A bundle brings a ref only once, and this call too has to follow its methods.
        for ref in encoded.kept_refs:
            if ref.__handle__.peek().calls:
                call.message.refs = [*call.message.refs, Handle.row(ref.__handle__)]
        send_code(call.connection, snapshot, call.message)
    except CannotKeep:
        if code is not None and not named:
            raise SerializationError(
                f"the object's code cannot follow the script's variables, because {stateless.UNKEEPABLE}"
            ) from None
        if goes_by_value(call.function):
            value = (stateless.guarded(call.function, stateless.UNKEEPABLE), *value[1:])
        call.message = to_message(encoded := codec.encode(value, call.sending, name))
    except RpcError:
        raise
    except Exception as error:
        parts = {**name(), "the object's code": code and code.roots()}  # type: ignore[operator]
        raise codec.unsendable(value, call.sending, lambda: parts, error) from error
    else:
        call.fields.update(snapshot.fields)
        call.captured = snapshot.captured
        call.on_code_sent(snapshot, encoded.size)
    return encoded


def _note_code(call: Call, snapshot: CodeSnapshot, named: Sequence[Any], value: Any) -> None:
    """Notes the code that the call leaves with its result, and with the object whose method it runs."""
    # aiorpc's own functions take the user's factory first, and keep nothing that a method is given.
    is_internal = str(getattr(call.function, "__module__", "")).startswith("aiorpc.")
    if is_internal and call.target is not None:
        return
    called = getattr(value[1], "factory", value[1]) if is_internal and len(value) > 1 else call.function
    if (new := kept_code_of(snapshot, len(named), called is named[0])) is not None:
        call.own_code, call.code = new, new.added_to(call.code)
        if call.target is not None:
            call.target.code = new.added_to(call.target.code)


def send_code(connection: Connection, snapshot: CodeSnapshot, message: Message) -> None:
    sender = connection.code_sender or _new_sender(connection)
    message.kept = snapshot.kept
    message.bundles, size = sender.bundles_for(snapshot, connection.sending)
    message.size += size  # So that it counts against the worker's limits.


def _report_lost_state(connection: Connection, snapshot: CodeSnapshot) -> None:
    """Raises, once, if the code would start afresh on state that an earlier connection had."""
    lost = (connection.code_sender or _new_sender(connection)).lost
    if lost and (reached := lost.intersection(each.number for each in snapshot.identities)):
        lost -= reached
        raise RefLost(
            f"what {connection.label} had written to this script's variables was lost with the connection. "
            "The next call starts afresh from the values that they have here"
        )


def give_up_state(endpoint: Any, address: str) -> None:
    """Forgets what a worker had written, because the program has asked for a fresh one."""
    _writes.get(endpoint, {}).pop(address, None)


def _new_sender(connection: Connection) -> CodeSender:
    with _lock:
        if (sender := connection.code_sender) is not None:
            return sender
        sender = CodeSender(to_message, connection.outbox.release_kept)
        if connection.address:
            by_address = _writes.setdefault(connection.endpoint, {})
            if (earlier := by_address.get(connection.address)) is not None:
                sender.lost = earlier.lost | earlier.kept
            by_address[connection.address] = _Writes(sender.written, sender.lost)
        connection.code_sender = sender
    add_listener(connection.ended, lambda _: sender.close())
    return sender
