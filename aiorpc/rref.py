"""References to values that stay in another process."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from aiorpc.codec import failures
from aiorpc.concurrency import device_streams, loops
from aiorpc.concurrency.future import Future, failed, finished
from aiorpc.config import Shared
from aiorpc.errors import RefLost
from aiorpc.lazy import imported
from aiorpc.protocol.owned import OwnedValue, new_id, owned
from aiorpc.protocol.refs import RemoteRef
from aiorpc.runtime import hooks
from aiorpc.runtime.creation import Creation
from aiorpc.runtime.endpoint import Endpoint, process_name
from aiorpc.runtime.handles import NO_ORIGINAL, RELEASED, Handle, Ref, copy_ref, make_ref
from aiorpc.runtime.ordering import is_busy
from aiorpc.runtime.outgoing import Call, Fetch, Query, check_function
from aiorpc.runtime.scope import UNCHANGED, current_request
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.v1 import exchange_pb2 as pb

T = TypeVar("T")

Method = str | Callable[..., Any]


class RRef(Ref, Generic[T]):
    """A reference to a value that stays with its owner, and lives as long as a reference to it does.

    `RRef(value)` makes this process the owner. `Client.remote` and `Client.ref` make one that a worker owns.
    A ref can go anywhere in the arguments or the result of a call.
    """

    __slots__ = ("__dict__", "__weakref__")

    def __init__(self, value: T) -> None:
        own, request = owned.create(new_id()), current_request.get()
        own.endpoint = None if request is None else request.connection.endpoint
        self.__handle__ = Handle(own)
        if hooks.pending and imported("torch"):
            hooks.load()
        for share in hooks.on_share:
            value = share(self.__handle__, value)
        device_streams.hand_over(device_streams.current())
        own.resolve(value)

    def __repr__(self) -> str:
        if self.__handle__.place is None:
            return "<aiorpc.RRef: released>"
        return f"<aiorpc.RRef owned by {'this process' if self.is_owner() else self.owner}>"

    def __copy__(self) -> RRef[T]:
        """Another handle on the same value, to be released by itself."""
        return copy_ref(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> RRef[T]:
        return copy_ref(self)

    @property
    def owner(self) -> str:
        """The name of the process that has the value."""
        place = self.__handle__.peek()
        if isinstance(place, RemoteRef):
            return (place.owner or place.table.peer).name or place.table.connection.label
        return process_name() if place.endpoint is None else place.endpoint.identity.name

    def is_owner(self) -> bool:
        return isinstance(self.__handle__.peek(), OwnedValue)

    def local_value(self) -> T:
        """On the owner, the object itself, without its lock. If it is still being made, this blocks."""
        if not self.is_owner():
            raise RuntimeError(f"the value is on {self.owner}, not here; use to_here()")
        place: Any = self.__handle__.use()
        return self._own_value(place).wait()

    def to_here(self) -> Future[T]:
        """A copy of the value, or on its owner the value itself."""
        handle = self.__handle__
        if handle.place is None:
            return failed(RefLost(RELEASED))
        place = handle.use()
        if isinstance(place, OwnedValue):
            if not place.calls and not (place.is_settled and is_busy(place.value)):
                return self._own_value(place)
            turn = Fetch.take_turn(target_of(self), handle.options.timeout)
            return turn.then(lambda taken: (taken.value(), self._own_value(place).value())[1])
        call = Call(place.table.connection, {"operation": pb.OPERATION_FETCH}, place)
        return call.invoke(None, (), {}, handle.options, handle)

    def by_value(self) -> Any:
        """As an argument, arrives as the value. A callee that can reach the owner fetches it from there."""
        return make_ref(Ref, Handle(self.__handle__.use(), self.__handle__.token, by_value=True))

    def call(self, method: Method, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs a method of the value on its owner.

        Where code is allowed, `method` may be a function, which gets the value as its first argument.
        """
        if type(method) is not str and not callable(method):
            check_function(method)
        handle = self.__handle__
        if (target := handle.place) is None:
            return failed(RefLost(RELEASED))
        if not isinstance(target, RemoteRef) or not target.used:
            target = target_of(self)
        return Call(target.table.connection, {}, target).invoke(method, args, kwargs, handle.options, handle)

    def remote(self, method: Method, /, *args: Any, **kwargs: Any) -> RRef[Any]:
        """Like `call`, but the result stays on the owner."""
        check_function(method)
        target = target_of(self)
        creation = Creation(target.table.connection, {}, target)
        creation.invoke(method, args, kwargs, self.__handle__.options, self.__handle__)
        return creation.ref()

    def stream(self, method: Method, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Like `call`, for a generator."""
        check_function(method)
        target = target_of(self)
        call = StreamCall(target.table.connection, {}, target)
        call.invoke(method, args, kwargs, self.__handle__.options)
        return Stream(call)

    def with_options(
        self,
        *,
        timeout: float | None = UNCHANGED,
        grad: bool | None = UNCHANGED,
        metadata: Mapping[str, str] | None = UNCHANGED,
    ) -> RRef[T]:
        """Another handle on the same value, whose calls have these options. See `Client.with_options`."""
        return copy_ref(self, options=self.__handle__.options.changed(timeout, grad, metadata))

    def release(self) -> None:
        """Drops this handle's claim now, as the end of its last Python reference would."""
        self.__handle__ = Handle(None)

    def _own_value(self, own: OwnedValue) -> Future[T]:
        if self.__handle__.original is not NO_ORIGINAL:
            return finished(self.__handle__.original)
        if not own.settled.done():
            # As a request, so that a timeout or a cancellation ends the wait.
            return when_created(self).then(lambda created: (created.value(), own.value)[1])
        if own.failure is not None:
            return failed(failures.to_error(own.failure, allow_code=True))
        return finished(own.value)


def when_created(ref: Ref) -> Future[None]:
    """Finishes when the value exists, or fails as its creation did."""
    target = target_of(ref)
    query = Query(target.table.connection, {"operation": pb.OPERATION_AWAIT}, target)
    return query.start(ref.__handle__.options.timeout)


def leaves_of_code(ref: Ref) -> list[Any]:
    """The script's tensors that require gradients, and that the value's methods can reach.

    As arguments of a method, they arrive as the very tensors that the code uses there.
    """
    code = getattr(ref.__handle__.place, "code", None)
    try:
        return [] if code is None else code.snapshot_with(()).differentiable
    except Exception:  # The next call says why.
        return []


def target_of(ref: Ref) -> RemoteRef:
    """What a request names to act on the value."""
    place = ref.__handle__.use()
    return place if isinstance(place, RemoteRef) else _endpoint_of(place).ref_to_own(place)


_fallback: dict[int, Endpoint] = {}


def _endpoint_of(own: OwnedValue) -> Endpoint:
    """Where the methods of a value that this process owns are run."""
    if own.endpoint is not None and not own.endpoint.closed:
        return own.endpoint
    loop = loops.background()
    endpoint = _fallback.get(os.getpid())
    if endpoint is None or endpoint.loop is not loop:
        endpoint = _fallback[os.getpid()] = Endpoint(loop, RRef, Shared(token="", allow_code=True))
    return endpoint
