"""The holds that cross one connection."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from aiorpc.errors import LimitExceeded, ProtocolError, RefLost
from aiorpc.future import Future
from aiorpc.limits import Limits
from aiorpc.refs.table import Entry
from aiorpc.v1 import exchange_pb2 as pb


class Hold:
    """Keeps something alive at the other end of `route`, until this object is dropped."""

    __slots__ = ("created", "id", "number", "owner", "route", "used")

    def __init__(
        self, route: Route, number: int, ref_id: bytes = b"", owner: pb.Identity | None = None
    ) -> None:
        self.route = route
        self.number = number
        self.id = ref_id
        self.owner = owner  # Absent if the other end is the owner, and does not just relay.
        self.created: Future[Any] | None = None  # The request that makes the hold, if this side sent one.
        self.used = False

    def __del__(self) -> None:
        self.route.send_release(self.number)


# A future stands for a hold that this process is about to take, on behalf of a caller that it relays for.
Place = Entry | Hold | Future[Hold]


class Route:
    """One end of a connection. Only the connection's loop changes it; any thread may take a number."""

    def __init__(
        self, connection: Any, send_release: Callable[[int], None], limits: Limits, *, is_client: bool
    ) -> None:
        self.connection = connection
        self.send_release = send_release
        self.peer = pb.Identity()
        self.next_number = itertools.count(1 if is_client else 2, 2).__next__
        self.refs: dict[int, Place] = {}
        self.graphs: dict[int, Any] = {}
        self._peer_parity = 0 if is_client else 1
        self._limits = limits

    def new_hold(self, ref_id: bytes, owner: pb.Identity | None = None) -> Hold:
        return Hold(self, self.next_number(), ref_id, owner)

    def check_peer_number(self, number: int) -> None:
        if not number or number % 2 != self._peer_parity or number in self.refs or number in self.graphs:
            raise ProtocolError(f"{number} is not a number that the other side may pick")

    def check_room_for_refs(self, count: int) -> None:
        if len(self.refs) + count > self._limits.max_refs:
            raise LimitExceeded(f"the connection holds too many refs (max_refs={self._limits.max_refs})")

    def keep_ref(self, number: int, place: Place) -> None:
        self.check_room_for_refs(1)
        self.refs[number] = place

    def keep_graph(self, number: int, graph: Any) -> None:
        if len(self.graphs) >= self._limits.max_graphs:
            raise LimitExceeded(
                f"the connection holds too many autograd graphs (max_graphs={self._limits.max_graphs})"
            )
        self.graphs[number] = graph

    def find_ref(self, number: int) -> Place:
        place = self.refs.get(number)
        if place is None:
            raise RefLost("the ref was released, or was never made")
        return place

    def on_release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if self.refs.pop(number, None) is None:
                self.graphs.pop(number, None)

    def on_lost(self) -> None:
        self.refs, self.graphs = {}, {}
