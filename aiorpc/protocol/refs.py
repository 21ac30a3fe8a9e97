"""The references that cross one connection.

An `OwnedValue` lives while something refers to it. A `RemoteRef` refers, across one connection, to a value or
to another remote ref; the protocol calls it a hold. So a chain of them leads from every handle to its value,
and Python's reference counting does the rest: dropping one sends a release, and a connection that ends drops
all that it kept.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from aiorpc.concurrency.future import Future
from aiorpc.errors import LimitExceeded, ProtocolError, RefLost
from aiorpc.limits import Limits
from aiorpc.protocol.owned import OwnedValue
from aiorpc.v1 import exchange_pb2 as pb


class RemoteRef:
    """Keeps something alive at the other end of `table`, until this object is dropped."""

    __slots__ = (
        "_life",
        "calls",
        "code",
        "code_of_copies",
        "created",
        "id",
        "is_dropped",
        "number",
        "owner",
        "table",
        "used",
    )

    def __init__(
        self, table: RefTable, number: int, ref_id: bytes = b"", owner: pb.Identity | None = None
    ) -> None:
        self.table = table
        self.number = number
        self.id = ref_id
        self.owner = owner  # Absent if the other end is the owner, and does not just relay.
        self.created: Future[Any] | None = None  # The request that makes the hold, if this side sent one.
        self.used = False
        self.is_dropped = False  # Whether the other end is known to have let go, so that no release is due.
        self.code: Any = None  # A `KeptCode`, if the value may hold some of this side's script.
        self.code_of_copies: Any = None  # The part of that which goes wherever the value is passed by value.
        self.calls: dict[int, Any] = {}  # This side's unanswered methods of the value, by number.

    def swap_with(self, other: RemoteRef) -> None:
        """Each refers to the other's value from now on."""
        for name in ("calls", "created", "id", "is_dropped", "number", "owner", "table", "used"):
            own = getattr(self, name)
            setattr(self, name, getattr(other, name))
            setattr(other, name, own)

    def __del__(self) -> None:
        if self.is_dropped:
            return
        if not gc.is_finalized(self):
            self.table.send_release(self.number)
            return
        # The collector is calling, and may yet find this alive: torch can make a live graph look unreachable.
        # It does not see an array, which so ends only when this object is really freed.
        self._life = np.empty(0)
        weakref.finalize(self._life, _release, self.table.weakly, self.number).atexit = False


def _release(table: weakref.ref[RefTable], number: int) -> None:
    if (alive := table()) is not None:
        alive.send_release(number)


# A future stands for a remote ref that this process is about to take, on behalf of a caller that it relays
# for.
Place = OwnedValue | RemoteRef | Future[RemoteRef]


class RefTable:
    """What one end of a connection keeps for the other. Any thread may take a number."""

    def __init__(
        self, connection: Any, send_release: Callable[[int], None], limits: Limits, *, is_client: bool
    ) -> None:
        self.connection = connection
        self.send_release = send_release
        self.weakly = weakref.ref(self)  # One that is made during a collection would outlive its contents.
        self.peer = pb.Identity()
        self.next_number = itertools.count(1 if is_client else 2, 2).__next__
        self.values: dict[int, Place] = {}
        self.graphs: dict[int, Any] = {}
        self.unconfirmed: dict[int, Future[Any]] = {}  # What OPERATION_CONFIRM of a hold has to wait for.
        self._peer_parity = 0 if is_client else 1
        self.max_refs, self._max_graphs = limits.max_refs, limits.max_graphs

    def new_ref(self, ref_id: bytes, owner: pb.Identity | None = None) -> RemoteRef:
        return RemoteRef(self, self.next_number(), ref_id, owner)

    def check_peer_number(self, number: int) -> None:
        if not number or number % 2 != self._peer_parity or number in self.values or number in self.graphs:
            raise ProtocolError(f"{number} is not a number that the other side may pick")

    def too_many_refs(self) -> LimitExceeded:
        return LimitExceeded(f"the connection holds too many refs (max_refs={self.max_refs})")

    def keep_ref(self, number: int, place: Place) -> None:
        if len(self.values) >= self.max_refs:
            raise self.too_many_refs()
        self.values[number] = place

    def keep_graph(self, number: int, graph: Any) -> None:
        if len(self.graphs) >= self._max_graphs:
            raise LimitExceeded(
                f"the connection holds too many autograd graphs (max_graphs={self._max_graphs})"
            )
        self.graphs[number] = graph

    def find_ref(self, number: int) -> Place:
        place = self.values.get(number)
        if place is None:
            raise RefLost("the ref was released, or was never made")
        return place

    def on_release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if self.values.pop(number, None) is None:
                self.graphs.pop(number, None)

    def on_lost(self) -> None:
        self.values, self.graphs = {}, {}
