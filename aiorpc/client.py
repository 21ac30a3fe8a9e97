"""Calling one worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, run_on
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import MAX_NAME_LENGTH, ConnectOptions, takes
from aiorpc.rref import RRef
from aiorpc.runtime import hooks
from aiorpc.runtime.creation import Creation
from aiorpc.runtime.dialer import Dialer
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.outgoing import Call, Query, check_function
from aiorpc.runtime.scope import DEFAULT_OPTIONS, UNCHANGED, CallOptions
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.transport import grpc_setup
from aiorpc.transport.grpc_client import Target
from aiorpc.v1 import exchange_pb2 as pb

Function = str | Callable[..., Any]


class Client:
    """A way to call one worker, from any thread. Get one from `connect`, `spawn` or `join`."""

    def __init__(
        self, dialer: Dialer, lifetime: Lifetime | None = None, options: CallOptions = DEFAULT_OPTIONS
    ) -> None:
        self._dialer = dialer
        self._lifetime = lifetime  # Absent if the endpoint belongs to a server or a group.
        self._options = options

    def __repr__(self) -> str:
        return f"<aiorpc.Client of {self.address}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be sent or saved; in a handler, use aiorpc.current().peers")

    @property
    def address(self) -> str:
        return self._dialer.address

    @property
    def name(self) -> str:
        """The worker's name."""
        latest = self._dialer.latest
        return self._dialer.name or (latest.refs.peer.name if latest else "") or self.address

    def call(self, fn: Function, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Starts `fn(*args, **kwargs)` on the worker, with a snapshot of the arguments.

        `fn` is an exposed name or, where code is allowed, any callable.
        """
        if type(fn) is not str and not callable(fn):
            check_function(fn)
        return Call(self._dialer.connection(), {}).invoke(fn, args, kwargs, self._options)

    def remote(self, fn: Function, /, *args: Any, **kwargs: Any) -> RRef[Any]:
        """Like `call`, but the result stays on the worker. The ref can be used at once."""
        check_function(fn)
        creation = Creation(self._dialer.connection(), {})
        creation.invoke(fn, args, kwargs, self._options)
        return creation.ref()

    def ref(self, name: str) -> RRef[Any]:
        """A ref to an exposed object."""
        if not isinstance(name, str):
            raise TypeError(f"ref() takes the name of an exposed object, not {type(name).__name__}")
        sendable = name[: MAX_NAME_LENGTH + 1].encode(errors="replace").decode()
        creation = Creation(self._dialer.connection(), {"operation": pb.OPERATION_LOOKUP, "name": sendable})
        creation.result.options = self._options.for_refs()
        creation.send()
        return creation.ref()

    def stream(self, fn: Function, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Starts a generator on the worker. It runs only a few items ahead of the consumer."""
        check_function(fn)
        call = StreamCall(self._dialer.connection(), {})
        call.invoke(fn, args, kwargs, self._options)
        return Stream(call)

    def with_options(
        self,
        *,
        timeout: float | None = UNCHANGED,
        grad: bool | None = UNCHANGED,
        metadata: Mapping[str, str] | None = UNCHANGED,
    ) -> Client:
        """A view of this client whose calls have other options.

        `timeout` is in seconds, for each call. `grad=False` is the form of `torch.no_grad()` that is safe
        around an `await`. `metadata` adds strings for the handler's `current().metadata`; None removes all.
        """
        return Client(self._dialer, self._lifetime, self._options.changed(timeout, grad, metadata))

    def stats(self) -> Future[dict[str, Any]]:
        """The worker's counters."""
        return self._ask(pb.OPERATION_STATS)

    def inspect(self) -> Future[dict[str, Any]]:
        """The worker's `calls` with their stacks, its largest `refs` and `graphs`, and its `memory`.

        It needs a worker that allows code, and answers even while all handler threads are busy.
        """
        return self._ask(pb.OPERATION_INSPECT)

    def describe(self) -> Future[list[dict[str, Any]]]:
        """The worker's exposed names, each with its kind, signature, docstring and methods."""
        return self._ask(pb.OPERATION_DESCRIBE)

    def close(self) -> Future[None]:
        """Ends the connection. Calls in flight fail with `Disconnected`, and its refs are lost."""
        if self._lifetime is not None:
            return self._lifetime.close()
        return run_on(self._dialer.endpoint.loop, self._dialer.close)

    def _ask(self, operation: int) -> Future[Any]:
        return Query(self._dialer.connection(), {"operation": operation}).start(self._options.timeout)


def with_call_options(client: Client, options: CallOptions) -> Client:
    return Client(client._dialer, None, options)


def dialer_of(client: Client) -> Dialer:
    return client._dialer


def call_options_of(client: Client) -> CallOptions:
    return client._options


def loop_of_client(client: Client) -> loops.Loop:
    return client._dialer.endpoint.loop


def takes_code(client: Client) -> bool:
    return client._dialer.endpoint.allow_code


def twin_in_background(client: Client) -> Client:
    """A client of the same worker on the background loop, which is closed with this one."""
    own: Any = client._dialer.endpoint
    if own.loop is loops.background():
        return client

    def make_endpoint() -> Endpoint:
        endpoint = Endpoint(loops.background(), RRef, own.options)
        endpoint.shares_main, endpoint.keeps_strides = own.shares_main, own.keeps_strides
        return endpoint

    return Client(client._dialer.twin(make_endpoint), None, client._options)


def add_peer(endpoint: Endpoint, name: str, address: str, **dialling: Any) -> Client:
    """On the loop. It is dialled when it is first needed."""
    dialer = endpoint.dialers[name] = Dialer(
        endpoint, Target(address, endpoint.options), name=name, **dialling
    )
    client = endpoint.peers[name] = Client(dialer)
    return client


@takes(ConnectOptions)
def connect(address: str, options: ConnectOptions) -> Opening[Client]:
    """Opens a `Client` of the worker at `address`. After a loss it dials again on the next call.

    `token` defaults to `AIORPC_TOKEN`. `allow_code` lets the worker send this process pickles. With a
    `connect_timeout`, dialling waits that many seconds for a worker to appear; without, it tries once.
    """
    target = Target(address, options)
    hooks.load()

    async def open_client() -> Client:
        grpc_setup.claim()
        endpoint = Endpoint(loops.nearest(), RRef, options)
        dialer = Dialer(
            endpoint, target, connect_timeout=options.connect_timeout, device_map=options.device_map
        )
        try:
            await dialer.connection().opened
        except BaseException:
            await dialer.close_with_endpoint()
            raise
        return Client(dialer, Lifetime(dialer.close_with_endpoint))

    return Opening(open_client)
