"""Lets a message name a script's code, in place of carrying it."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any

from aiorpc.concurrency.future import add_listener
from aiorpc.errors import RefLost
from aiorpc.protocol.message import Message
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.messages import to_message
from aiorpc.scripting.bundles import CodeSender, CodeSnapshot


@dataclasses.dataclass
class _Writes:
    """The identities of the variables and objects that one worker has changed."""

    kept: set[int]  # On the latest connection.
    lost: set[int]  # With earlier ones, and not yet reported.


_writes: weakref.WeakKeyDictionary[Any, dict[str, _Writes]] = weakref.WeakKeyDictionary()  # By endpoint.
_lock = threading.Lock()


def send_code(connection: Connection, snapshot: CodeSnapshot, message: Message) -> None:
    sender = connection.code_sender or _new_sender(connection)
    message.kept = snapshot.kept
    message.bundles, size = sender.bundles_for(snapshot, connection.sending)
    message.size += size  # So that it counts against the worker's limits.


def report_lost_state(connection: Connection, snapshot: CodeSnapshot) -> None:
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
