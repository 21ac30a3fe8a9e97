"""What the runtime knows of an `RRef`."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn, TypeVar

from aiorpc.codec import Reference
from aiorpc.concurrency.future import ignore_failure
from aiorpc.errors import RefLost, SerializationError
from aiorpc.protocol.handoff import RefRow
from aiorpc.protocol.owned import OwnedValue
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime.scope import DEFAULT_OPTIONS, CallOptions

R = TypeVar("R", bound="Ref")

NO_ORIGINAL: Any = object()
RELEASED = "the ref was released"


class _Watchable:
    __slots__ = ("__weakref__",)


@dataclasses.dataclass(slots=True, eq=False)
class Handle(_Watchable):
    place: OwnedValue | RemoteRef | None  # None once it has been released.
    token: Any = None  # Autograd's tie to the call that made the value.
    by_value: bool = False
    options: CallOptions = DEFAULT_OPTIONS
    original: Any = NO_ORIGINAL  # What `RRef(value)` was given, if others must use a stand-in for it.
    streamed: bool = False
    receiver: RemoteRef | None = None  # See `Request.receiver`.

    def peek(self) -> OwnedValue | RemoteRef:
        if self.place is None:
            raise RefLost(RELEASED)
        return self.place

    def use(self) -> OwnedValue | RemoteRef:
        place = self.place or self.peek()
        if not place.used:
            place.used = True
            if place.created is not None:
                ignore_failure(place.created)  # This use will report it.
        return place

    def row(self) -> RefRow:
        """The ref as a message carries it. Its receiver will come after the methods that are under way."""
        place = self.use()
        earlier = next(iter(place.calls.copy().values()), None) if place.calls else None
        return RefRow(place, self.by_value, False, self.streamed, earlier is not None and earlier.confirm())


class Ref(Reference):
    """A user's object with a `Handle`. The name keeps that out of the way of the user's own attributes."""

    __slots__ = ("__handle__",)

    __handle__: Handle

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise SerializationError(
            "an RRef cannot be pickled outside a call: the copy would not keep its value alive. "
            "Pass it as an argument or a result, or save `ref.to_here()`."
        )


def make_ref(kind: type[R], handle: Handle) -> R:
    ref = kind.__new__(kind)
    ref.__handle__ = handle
    return ref


def copy_ref(ref: R, **changes: Any) -> R:
    """Another handle on the same value, to be released by itself."""
    ref.__handle__.use()
    twin = make_ref(type(ref), dataclasses.replace(ref.__handle__, **changes))
    if attributes := getattr(ref, "__dict__", None):
        vars(twin).update(attributes)
    return twin
