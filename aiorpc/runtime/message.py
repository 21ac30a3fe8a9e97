"""What a request, a reply or an item carries, on its way out."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn

from aiorpc import refs
from aiorpc.autograd.tape import Linked, Token
from aiorpc.codec import Buffer, Encoded
from aiorpc.codec.devices import Download
from aiorpc.errors import LimitExceeded, RefLost, SerializationError
from aiorpc.future import Future
from aiorpc.jobs import off_the_loop
from aiorpc.refs import Entry, Hold, Passed, Route
from aiorpc.transport.outbox import MAX_INLINE_PAYLOAD, Parcel

# Every value that this process owns. One table, since an `RRef(value)` belongs to no particular endpoint.
owned = refs.Table()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=owned.disown_all)

# The ref and buffer tables ride in the envelope, which has to fit in a frame.
_MAX_TABLE_BYTES = 3 << 20
_BUFFER_ROW_BYTES = 24
_REF_ROW_BYTES = 40


class Handle(Linked):
    """What the runtime knows of an `RRef`."""

    __slots__ = ("_by_value", "_place")

    _place: Entry | Hold | None
    _by_value: bool

    @classmethod
    def _at(cls, place: Entry | Hold, token: Token | None = None, *, by_value: bool = False) -> Any:
        handle = cls.__new__(cls)
        handle._place, handle._token, handle._by_value = place, token, by_value
        return handle

    def _with_token(self, token: Token) -> Linked:
        return self._at(self._use(), token, by_value=self._by_value)

    def _use(self) -> Entry | Hold:
        place = self._place
        if place is None:
            raise RefLost("the ref was released")
        if place.created is not None and not place.used:
            place.used = True
            place.created._ignore_failure()  # This use will report it.
        return place

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SerializationError(
            "an RRef cannot be pickled outside a call: the copy would not keep its value alive. "
            "Pass it as an argument or a result, or save `ref.to_here()`."
        )


class Message:
    __slots__ = ("buffers", "filled", "payload", "refs", "size")

    def __init__(
        self, payload: bytes, buffers: Sequence[Buffer], passed: Sequence[Passed], size: int
    ) -> None:
        self.payload = payload
        self.buffers = buffers
        self.refs = passed
        self.size = size
        self.filled: Future[None] | None = None  # If set, the message is not complete until it is done.

    @staticmethod
    def of(encoded: Encoded) -> Message:
        passed = [Passed(handle._use(), handle._by_value) for handle in encoded.refs] if encoded.refs else ()
        message = Message(encoded.payload, encoded.buffers, passed, encoded.size)
        if encoded.downloads:
            message.filled = off_the_loop(functools.partial(_run_all, deque(encoded.downloads)))
            message.filled._ignore_failure()
        return message

    def parcel(self, fields: dict[str, Any], route: Route, max_bytes: int) -> Parcel:
        """Puts the message in the envelope `fields`. From here on, the other side holds its refs."""
        if self.filled is not None:
            self.filled.value()
        if self.size > max_bytes:
            raise LimitExceeded(f"the message has {self.size} bytes (max_message_bytes={max_bytes})")
        payload, buffers = self.payload, self.buffers
        weight = len(payload)
        if weight > MAX_INLINE_PAYLOAD:
            buffers, weight = [*buffers, Buffer.of_bytes(payload)], 0
            fields["payload_in_buffer"] = True
        elif weight:
            fields["payload"] = payload
        if not buffers and not self.refs:
            return Parcel(fields, buffers, self.size, weight)
        tables = _BUFFER_ROW_BYTES * len(buffers) + sum(_row_bytes(each, route) for each in self.refs)
        if tables > _MAX_TABLE_BYTES:
            raise LimitExceeded(
                f"one message cannot list {len(self.refs)} refs and {len(buffers)} large tensors; split it"
            )
        parcel = Parcel(fields, buffers, self.size, weight + tables)
        if self.refs:
            route.check_room_for_refs(len(self.refs))
            # Requests leave in order, but an answer does not wait for the requests that are held back.
            in_order = "request" in fields
            fields["refs"] = [
                refs.give(each, route, overtaking=not in_order and _is_unconfirmed(each))
                for each in self.refs
            ]
            parcel.keep = self.refs
        return parcel


NOTHING = Message(b"", (), (), 0)


def _run_all(downloads: deque[Download]) -> None:
    try:
        while downloads:
            downloads.popleft().run()  # Each frees its snapshot on the device.
    except Exception as error:
        raise SerializationError(f"cannot copy a tensor from its device: {error}") from None


def _row_bytes(passed: Passed, route: Route) -> int:
    place = passed.place
    if isinstance(place, Hold) and place.route is not route:
        return _REF_ROW_BYTES + (place.owner or place.route.peer).ByteSize()
    return _REF_ROW_BYTES


def _is_unconfirmed(passed: Passed) -> bool:
    place = passed.place
    return isinstance(place, Hold) and place.created is not None and not place.created.done()
