"""How a ref passes from one process to another.

The sender gives the receiver a hold on its own place, so the value is safe from the moment the message
leaves. A receiver that can dial the owner then trades that hold for a direct one, and lets go of the first
only when it has the second. If the sender has methods of the value under way, the receiver first has it
confirm that they stand in line at the owner.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

from aiorpc.concurrency.future import Future, add_listener, end_of
from aiorpc.errors import ProtocolError
from aiorpc.protocol.owned import ID_BYTES, OwnedValue, OwnerTable
from aiorpc.protocol.refs import Place, RefTable, RemoteRef
from aiorpc.v1 import exchange_pb2 as pb

_LONGEST_IDENTITY = 1024


class RefRow(NamedTuple):
    """A row of a message's ref table."""

    place: Place
    by_value: bool = False
    token: bool = False
    streamed: bool = False
    follows_calls: bool | Future[Any] = False  # At the sender, it is done when those calls stand in line.


def give(passed: RefRow, table: RefTable, *, overtaking: bool = False) -> dict[str, Any]:
    """Describes a ref for the other end of `table`. The caller keeps `passed` until the message is written.

    `overtaking` says that the message may arrive before the request that makes the hold.
    """
    place = passed.place
    assert isinstance(place, OwnedValue | RemoteRef)
    ref: dict[str, Any] = {"by_value": passed.by_value, "token": passed.token, "streamed": passed.streamed}
    if passed.follows_calls:
        ref["follows_calls"] = True
    if isinstance(place, RemoteRef):
        if place.table is table and not overtaking:
            return ref | {"hold": place.number, "returning": True}
        ref["owner"] = place.owner or place.table.peer
    else:
        place.is_shared = True
    number = table.next_number()
    table.values[number] = place
    if isinstance(passed.follows_calls, Future):
        table.unconfirmed[number] = confirmed = end_of(passed.follows_calls)
        add_listener(confirmed, lambda _: table.unconfirmed.pop(number))
    return ref | {"hold": number, "id": place.id}


def take(ref: pb.Ref, table: RefTable, owner_table: OwnerTable) -> RefRow | None:
    """Takes up a ref from the other end of `table`. None for a returning one that has been released."""
    place: Place | None
    if ref.returning:
        place = table.values.get(ref.hold)
        if isinstance(place, OwnedValue) and not ref.by_value:
            place.is_shared = True  # The handler may keep it.
    else:
        table.check_peer_number(ref.hold)
        if len(ref.id) != ID_BYTES or ref.owner.ByteSize() > _LONGEST_IDENTITY:
            raise ProtocolError("a ref has a bad id or owner")
        owner = None
        if ref.HasField("owner"):
            owner = pb.Identity()
            owner.CopyFrom(ref.owner)  # The original would keep its whole frame alive.
        place = RemoteRef(table, ref.hold, ref.id, owner)
        if owner is not None and not ref.follows_calls:
            place = owner_table.find(ref.id) or place
    return None if place is None else RefRow(place, ref.by_value, ref.token, ref.streamed, ref.follows_calls)


class Ask(NamedTuple):
    """A request on the hold's connection: OPERATION_ACQUIRE makes the hold, OPERATION_CONFIRM uses it."""

    operation: int
    hold: RemoteRef


def go_direct(relayed: RemoteRef, to_owner: RefTable) -> Generator[Ask, bool, RemoteRef]:
    """Trades a relayed hold for a direct one, if it can. Send in whether each request succeeded."""
    direct = to_owner.new_ref(relayed.id)
    if (yield Ask(pb.OPERATION_ACQUIRE, direct)):
        return direct
    # The hand-off may have overtaken the creation. Once the relay has had an answer, the owner knows the id.
    if not (yield Ask(pb.OPERATION_CONFIRM, relayed)):
        return relayed
    direct = to_owner.new_ref(relayed.id)
    return direct if (yield Ask(pb.OPERATION_ACQUIRE, direct)) else relayed
