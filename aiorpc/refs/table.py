"""The values that a process owns."""

from __future__ import annotations

import os
import weakref
from typing import Any

from aiorpc.errors import ProtocolError
from aiorpc.future import Future
from aiorpc.v1 import exchange_pb2 as pb

ID_BYTES = 16


def new_id() -> bytes:
    """Knowing an id grants access, so it must not be guessable."""
    return os.urandom(ID_BYTES)


class Entry:
    """A value, or the promise of one, or the failure of its creation."""

    __slots__ = (
        "__weakref__",
        "created",
        "endpoint",
        "failure",
        "grad",
        "id",
        "is_given",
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
        self.is_given = False  # By this process's own code, as `RRef(value)`.
        self.is_shared = False  # Whether anyone but its creator has asked for it.
        self.grad = True  # Whether gradients may flow back into the value.
        self.endpoint: Any = None  # Where it was made, and so where its methods run.
        self.created: Future[Any] | None = None  # If it stands for a request that could not be sent.
        self.used = False

    def resolve(self, value: Any) -> None:
        if not self.settled.done():
            self.value = value
            self.settled._succeed(None)

    def fail(self, failure: pb.Failure) -> None:
        if not self.settled.done():
            self.failure = failure
            self.settled._succeed(None)


class Table:
    """Finds entries by id. It keeps none of them alive."""

    def __init__(self) -> None:
        self._entries: weakref.WeakValueDictionary[bytes, Entry] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._entries)

    def create(self, ref_id: bytes, settled: Future[None] | None = None) -> Entry:
        if len(ref_id) != ID_BYTES or ref_id in self._entries:
            raise ProtocolError(f"a new ref needs an unused id of {ID_BYTES} bytes")
        entry = self._entries[ref_id] = Entry(ref_id, settled)
        return entry

    def disown_all(self) -> None:
        """For a forked child, whose copies must not answer for the parent's values."""
        self._entries = weakref.WeakValueDictionary()

    def find(self, ref_id: bytes) -> Entry | None:
        entry = self._entries.get(ref_id)
        if entry is not None:
            entry.is_shared = True
        return entry
