"""The values that a process owns."""

from __future__ import annotations

import os
import weakref
from typing import Any

from aiorpc.concurrency.future import Future, resolve
from aiorpc.errors import ProtocolError
from aiorpc.utils.forking import on_fork
from aiorpc.v1 import exchange_pb2 as pb

ID_BYTES = 16


def new_id() -> bytes:
    """Knowing an id grants access, so it must not be guessable."""
    return os.urandom(ID_BYTES)


class OwnedValue:
    """A value, or the promise of one, or the failure of its creation."""

    __slots__ = (
        "__weakref__",
        "calls",
        "created",
        "endpoint",
        "failure",
        "grad",
        "id",
        "is_settled",
        "is_shared",
        "settled",
        "used",
        "value",
    )

    def __init__(self, ref_id: bytes, settled: Future[None] | None = None) -> None:
        self.id = ref_id
        self.value: Any = None
        self.failure: pb.Failure | None = None
        self.settled: Future[None] = settled or Future()
        self.is_settled = False
        self.is_shared = False  # Whether anyone but its creator has asked for it.
        self.grad = True  # Whether gradients may flow back into the value.
        self.endpoint: Any = None  # Where it was made, and so where its methods run.
        self.created: Future[Any] | None = None  # If it stands for a request that could not be sent.
        self.used = False
        self.calls: dict[int, Any] = {}  # This process's unanswered methods of the value, by number.

    def resolve(self, value: Any) -> None:
        if not self.is_settled:
            self.value, self.is_settled = value, True
            resolve(self.settled, None)

    def fail(self, failure: pb.Failure) -> None:
        if not self.is_settled:
            self.failure, self.is_settled = failure, True
            resolve(self.settled, None)


class OwnerTable:
    """Finds values by id. It keeps none of them alive."""

    def __init__(self) -> None:
        self._values: weakref.WeakValueDictionary[bytes, OwnedValue] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._values)

    def create(self, ref_id: bytes, settled: Future[None] | None = None) -> OwnedValue:
        if len(ref_id) != ID_BYTES or ref_id in self._values:
            raise ProtocolError(f"a new ref needs an unused id of {ID_BYTES} bytes")
        value = self._values[ref_id] = OwnedValue(ref_id, settled)
        return value

    def disown_all(self) -> None:
        """For a forked child, whose copies must not answer for the parent's values."""
        self._values = weakref.WeakValueDictionary()

    def find(self, ref_id: bytes) -> OwnedValue | None:
        value = self._values.get(ref_id)
        if value is not None:
            value.is_shared = True
        return value


# One table for the process, since an `RRef(value)` belongs to no particular endpoint.
owned = OwnerTable()
on_fork(after_in_child=owned.disown_all)
