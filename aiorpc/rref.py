"""References to values that stay in another process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from aiorpc import loops, refs
from aiorpc.autograd import deposits
from aiorpc.autograd.tape import Token
from aiorpc.codec import failures
from aiorpc.errors import RefLost
from aiorpc.future import Future, failed, finished
from aiorpc.refs import Entry, Hold
from aiorpc.runtime.call import Call, check_function
from aiorpc.runtime.creation import Creation
from aiorpc.runtime.endpoint import Endpoint, process_name
from aiorpc.runtime.message import Handle, owned
from aiorpc.runtime.scope import DEFAULT_OPTIONS, UNCHANGED, CallOptions, running_invocation
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.v1 import exchange_pb2 as pb

T = TypeVar("T")

Method = str | Callable[..., Any]

_NOT_CUT: Any = object()


class RRef(Handle, Generic[T]):
    """A reference to a value that stays with its owner, and lives as long as a reference to it does.

    `RRef(value)` makes this process the owner. `Client.remote` and `Client.ref` make one that a worker owns.
    A ref can go anywhere in the arguments or the result of a call.
    """

    __slots__ = ("__dict__", "__weakref__")

    _options: CallOptions = DEFAULT_OPTIONS
    _uncut: Any = _NOT_CUT  # What `RRef(value)` was given, if others must use a copy cut from its history.

    def __init__(self, value: T) -> None:
        entry = owned.create(refs.new_id())
        invocation = running_invocation.get()
        entry.endpoint = None if invocation is None else invocation.connection.endpoint
        shared, token = deposits.cut(entry.id, value)
        entry.is_given = True
        entry.resolve(shared)
        self._place, self._by_value, self._token = entry, False, None
        if token is not None:
            self._uncut, self._token = value, Token(entry.id, tensor=token)

    def __repr__(self) -> str:
        if self._place is None:
            return "<aiorpc.RRef: released>"
        return f"<aiorpc.RRef owned by {'this process' if self.is_owner() else self.owner}>"

    def __copy__(self) -> RRef[T]:
        """Another handle on the same value, to be released by itself."""
        twin = self._at(self._use(), self._token)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> RRef[T]:
        return self.__copy__()

    @property
    def owner(self) -> str:
        """The name of the process that has the value."""
        place = self._peek()
        if isinstance(place, Hold):
            return (place.owner or place.route.peer).name or place.route.connection.label
        return process_name() if place.endpoint is None else place.endpoint.identity.name

    def is_owner(self) -> bool:
        return isinstance(self._peek(), Entry)

    def local_value(self) -> T:
        """On the owner, the object itself. If it is still being made, this blocks."""
        if not self.is_owner():
            raise RuntimeError(f"the value is on {self.owner}, not here; use to_here()")
        return self.to_here().wait()

    def to_here(self) -> Future[T]:
        """A copy of the value, or on its owner the value itself."""
        if self._place is None:
            return failed(_released())
        place = self._use()
        if isinstance(place, Entry):
            return self._own_value(place)
        call = Call(place.route.connection, {"operation": pb.OPERATION_FETCH}, place)
        return call.invoke(None, (), {}, self._options, self._token)

    def by_value(self) -> Any:
        """As an argument, arrives as the value. A callee that can reach the owner fetches it from there."""
        return Handle._at(self._use(), self._token, by_value=True)

    def call(self, method: Method, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs a method of the value on its owner.

        Where code is allowed, `method` may be a function, which gets the value as its first argument.
        """
        check_function(method)
        if self._place is None:
            return failed(_released())
        hold = self._hold()
        return Call(hold.route.connection, {}, hold).invoke(method, args, kwargs, self._options, self._token)

    def remote(self, method: Method, /, *args: Any, **kwargs: Any) -> RRef[Any]:
        """Like `call`, but the result stays on the owner."""
        check_function(method)
        hold = self._hold()
        creation = Creation(hold.route.connection, {}, hold)
        creation.invoke(method, args, kwargs, self._options, self._token)
        return creation.handle()

    def stream(self, method: Method, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Like `call`, for a generator."""
        check_function(method)
        hold = self._hold()
        call = StreamCall(hold.route.connection, {}, hold)
        call.invoke(method, args, kwargs, self._options)
        return Stream(call)

    def with_options(self, *, timeout: float | None = UNCHANGED, grad: bool | None = UNCHANGED) -> RRef[T]:
        """Another handle on the same value, whose calls have these options. See `Client.with_options`."""
        view = self.__copy__()
        view._options = self._options.changed(timeout, grad)
        return view

    def release(self) -> None:
        """Drops this handle's claim now, as the end of its last Python reference would."""
        self._place = self._token = None
        self._uncut = _NOT_CUT

    def _with_token(self, token: Token) -> RRef[T]:
        twin = self.__copy__()
        twin._token = token
        return twin

    def _peek(self) -> Entry | Hold:
        if self._place is None:
            raise _released()
        return self._place

    def _created(self) -> Future[None]:
        """Finishes when the value exists, or fails as its creation did."""
        hold = self._hold()
        call = Call(hold.route.connection, {"operation": pb.OPERATION_AWAIT}, hold)
        call.inherit(running_invocation.get(), self._options.timeout)
        return call.start()

    def _hold(self) -> Hold:
        place = self._use()
        return place if isinstance(place, Hold) else _endpoint_of(place).hold_on_own(place)

    def _own_value(self, entry: Entry) -> Future[T]:
        if self._uncut is not _NOT_CUT:
            return finished(self._uncut)
        if not entry.settled.done():
            # As a request, so that a timeout or a cancellation ends the wait.
            return self._created().then(lambda created: (created.value(), entry.value)[1])
        if entry.failure is not None:
            return failed(failures.to_error(entry.failure, allow_code=True))
        return finished(entry.value)


def _released() -> Exception:
    return RefLost("the ref was released")


_fallback: dict[int, Endpoint] = {}


def _endpoint_of(entry: Entry) -> Endpoint:
    """Where the methods of a value that this process owns are run."""
    if entry.endpoint is not None and not entry.endpoint.closed:
        return entry.endpoint
    home = loops.background()
    endpoint = _fallback.get(os.getpid())
    if endpoint is None or endpoint.home is not home:
        endpoint = _fallback[os.getpid()] = Endpoint(home, RRef, allow_code=True)
    return endpoint
