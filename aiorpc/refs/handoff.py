"""How a ref passes from one process to another.

The sender gives the receiver a hold on its own place, so the value is safe from the moment the message
leaves. A receiver that can dial the owner then trades that hold for a direct one, and lets go of the first
only when it has the second.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, NamedTuple

from aiorpc.errors import ProtocolError
from aiorpc.refs.route import Hold, Place, Route
from aiorpc.refs.table import ID_BYTES, Entry, Table
from aiorpc.v1 import exchange_pb2 as pb

_LONGEST_IDENTITY = 1024


class Passed(NamedTuple):
    """A row of a message's ref table."""

    place: Place
    by_value: bool = False
    token: bool = False


def give(passed: Passed, route: Route, *, overtaking: bool = False) -> dict[str, Any]:
    """Describes a ref for `route`'s other end. The caller keeps `passed` until the message is written.

    `overtaking` says that the message may arrive before the request that makes the hold.
    """
    place = passed.place
    assert isinstance(place, Entry | Hold)
    ref: dict[str, Any] = {"by_value": passed.by_value, "token": passed.token}
    if isinstance(place, Hold):
        if place.route is route and not overtaking:
            return ref | {"hold": place.number, "returning": True}
        ref["owner"] = place.owner or place.route.peer
    else:
        place.is_shared = True
    number = route.next_number()
    route.refs[number] = place
    return ref | {"hold": number, "id": place.id}


def take(ref: pb.Ref, route: Route, table: Table) -> Passed | None:
    """Takes up a ref from `route`'s other end. Returns None for a returning one that has been released."""
    place: Place | None
    if ref.returning:
        place = route.refs.get(ref.hold)
        if isinstance(place, Entry) and not ref.by_value:
            place.is_shared = True  # The handler may keep it.
    else:
        route.check_peer_number(ref.hold)
        if len(ref.id) != ID_BYTES or ref.owner.ByteSize() > _LONGEST_IDENTITY:
            raise ProtocolError("a ref has a bad id or owner")
        owner = None
        if ref.HasField("owner"):
            owner = pb.Identity()
            owner.CopyFrom(ref.owner)  # The original would keep its whole frame alive.
        place = Hold(route, ref.hold, ref.id, owner)
        if owner is not None:
            place = table.find(ref.id) or place
    return None if place is None else Passed(place, ref.by_value, ref.token)


class Ask(NamedTuple):
    """A request to send on the hold's route: OPERATION_ACQUIRE makes the hold, OPERATION_CONFIRM uses it."""

    operation: int
    hold: Hold


def go_direct(relayed: Hold, to_owner: Route) -> Generator[Ask, bool, Hold]:
    """Trades a relayed hold for a direct one, if it can. Send in whether each request succeeded."""
    direct = to_owner.new_hold(relayed.id)
    if (yield Ask(pb.OPERATION_ACQUIRE, direct)):
        return direct
    # The hand-off may have overtaken the creation. Once the relay has had an answer, the owner knows the id.
    if not (yield Ask(pb.OPERATION_CONFIRM, relayed)):
        return relayed
    direct = to_owner.new_hold(relayed.id)
    return direct if (yield Ask(pb.OPERATION_ACQUIRE, direct)) else relayed
