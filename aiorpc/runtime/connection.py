"""A session with its link and its codec settings: all that a request needs of the way to one other side."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Protocol

from aiorpc.codec import Options
from aiorpc.concurrency.executor import Executor
from aiorpc.concurrency.future import Future, add_listener, resolve
from aiorpc.concurrency.loops import Loop
from aiorpc.errors import Disconnected, ProtocolError, RpcError, Unauthorized
from aiorpc.limits import Limits
from aiorpc.protocol import releases
from aiorpc.protocol.owned import OwnedValue
from aiorpc.protocol.received import Served
from aiorpc.protocol.session import Session
from aiorpc.runtime import hooks
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.gates import Gate
from aiorpc.runtime.handles import Ref
from aiorpc.runtime.ordering import Lines
from aiorpc.transport.interfaces import Meter
from aiorpc.transport.link import Link
from aiorpc.transport.stream_transport import MemoryStream
from aiorpc.v1 import exchange_pb2 as pb

_EXIT_SECONDS = 1.0
_LAST_WORDS_SECONDS = 0.5

# Those of this process's connections that it dialled.
dialled: set[Connection] = set()


class Host(Protocol):
    """What a connection and its requests need of their `Endpoint`."""

    loop: Loop
    identity: pb.Identity
    limits: Limits
    lanes: tuple[str, ...]
    meters: dict[str, Meter]
    allow_code: bool
    shares_main: bool
    keeps_strides: bool
    profile_operators: bool
    draining: bool
    refusal: str
    device_choice: Any
    on_broken_device: Callable[[str], None] | None
    closed: bool
    service: Catalog
    executor: Executor
    ref_type: type[Ref]
    connections: set[Connection]
    active: set[Any]
    on_answered: list[Callable[[Any, int | None, float], None]]
    tracebacks: bool
    gates: dict[int, Gate]
    idle_watchers: list[Future[None]]

    def accept(self, connection: Connection, envelope: pb.Envelope, request: pb.Request) -> Served: ...

    def add_bundle(self, connection: Connection, envelope: pb.Envelope) -> None: ...

    def connection_to(self, owner: pb.Identity) -> Callable[[], Connection] | None:
        """What dials a ref's owner, if that is a peer."""

    def stats(self) -> dict[str, Any]: ...

    async def close(self, reason: str) -> None: ...


class Connection(Session):
    """It can be made, and called on, from any thread before `run`: calls wait for the greeting."""

    link: Link
    is_gateway = False  # That decides for itself which stock calls a draining worker takes.
    address = ""  # If this side has dialled one.
    dialer: Any = None  # A weak reference to the `Dialer` that has.
    caller: str | None = None  # The name of the client's token or certificate.
    code_sender: Any = None  # A `CodeSender`, once this side has sent a script's code.
    fate: Future[str] | None = None  # How the worker's process ends, if this one has started it.
    cause: Future[str] | None = None  # After a loss: the fate, or nothing if the process goes on.
    code_cache: Any = None  # A `CodeCache`, once the other side has.

    def __init__(
        self,
        endpoint: Host,
        *,
        is_client: bool,
        label: str,
        allow_code: bool | None = None,
        lanes: tuple[str, ...] | None = None,
        device_map: Mapping[str, str] | None = None,
        peer_allows_code: bool | None = None,
    ) -> None:
        accept = functools.partial(endpoint.accept, self)
        super().__init__(endpoint.identity, endpoint.limits, accept, is_client=is_client, label=label)
        Link(self, endpoint.loop, endpoint.lanes if lanes is None else lanes, endpoint.meters)
        self.endpoint = endpoint
        self.loop = endpoint.loop
        self.allow_code = endpoint.allow_code if allow_code is None else allow_code
        self.twin: Connection | None = None  # The other end, if it is in this endpoint too.
        # Those that have crossed the goodbye of a draining worker, or that `max_calls_in_flight` held back.
        self.takes_last_calls = self.expects_last_calls = False
        self.is_superseded = False  # Its worker is draining, and a proxy may lead new calls to another.
        self.lines = Lines(self.loop)
        self.decoding: dict[Hashable, Future[None]] = {}  # For each subject, the last async call that is.
        self.turns: dict[Hashable, Future[None]] = {}  # For each subject, the last call in middleware.
        self._device_map = dict(device_map or {})
        self._set_options(self.allow_code if peer_allows_code is None else peer_allows_code)

    async def run(self, stream: MemoryStream | None = None) -> None:
        """Returns when the connection has ended. Without a stream in memory, the link has a gRPC one."""
        if stream is not None:
            self.link.use_stream(stream)
        self.endpoint.connections.add(self)
        if not self.is_client:
            self.greet()
            if self.endpoint.draining and not self.is_gateway:
                self.announce_draining()
        try:
            await self.link.run(awaits_hang_up=stream is None)
        finally:
            self.endpoint.connections.discard(self)
            dialled.discard(self)

    def follow(self, fate: Future[str]) -> None:
        self.fate = fate
        add_listener(fate, lambda _: self.loop.post_later(self._end_with_process))

    def _end_with_process(self) -> None:
        """Its children may keep its sockets open. What it had sent is read first."""
        if not self.closed and not self.loop.raw.is_closed():
            self.loop.call_later(_LAST_WORDS_SECONDS, self.link.on_end, None)

    def end(self, reason: RpcError, *, none_ran: bool = False) -> None:
        if self.fate is not None and not self.closed and not (self.says_goodbye or none_ran):
            self.cause = cause = Future[str](self.loop)
            add_listener(self.fate, lambda fate: resolve(cause, fate.value()))
            if self.loop.raw.is_running():  # The sockets close a moment before the process is gone.
                self.loop.call_later(_EXIT_SECONDS, resolve, cause, "")
            else:
                resolve(cause, "")
        super().end(reason, none_ran=none_ran)

    def hello(self) -> dict[str, Any]:
        return {"allow_code": self.allow_code, "device_map": self._device_map}

    def on_hello(self, hello: pb.Hello) -> None:
        if self.is_client:
            dialled.add(self)
        else:
            self._device_map = dict(hello.device_map)
            self.takes_last_calls &= hello.resumable.follows_goodbye
        self._set_options(hello.allow_code, hello.identity.revision)

    def on_notice(self, cancel: pb.Cancel) -> None:
        for hook in hooks.on_notice:
            hook(cancel)

    def on_bundle(self, envelope: pb.Envelope) -> None:
        self.endpoint.add_bundle(self, envelope)

    def on_forgotten(self, numbers: Iterable[int]) -> None:
        if self.code_cache is not None:
            self.code_cache.release(numbers)

    def _set_options(self, peer_allows_code: bool, revision: int = 0) -> None:
        there = self._device_map
        back = {theirs: ours for ours, theirs in there.items()}
        outward, inward = (there, back) if self.is_client else (back, there)
        self.sending = Options(
            peer_allows_code,
            dataclasses.replace(self.limits, max_message_bytes=self.outbox.max_message_bytes),
            outward,
            self.link.allocate,
            shares_main=self.endpoint.shares_main,
            keeps_strides=self.endpoint.keeps_strides,
            reads_columns=revision >= releases.COLUMNS_FROM,
        )
        self.receiving = Options(self.allow_code, self.limits, inward)
        self.keeps_code = peer_allows_code and not self.endpoint.shares_main

    def offered_service(self, *, while_draining: bool = False) -> Catalog:
        if self.is_client and self.twin is None:
            raise Unauthorized("a client serves only the refs that it has sent")
        if self.endpoint.draining and not (while_draining or self.is_gateway):
            if not self.takes_last_calls:
                raise Disconnected(f"worker {self.endpoint.identity.name} {self.endpoint.refusal}")
            self.expects_last_calls = True
        return self.endpoint.service

    def find_value(self, number: int) -> OwnedValue:
        place = self.refs.values.get(number) or self.refs.find_ref(number)
        if not isinstance(place, OwnedValue):
            raise ProtocolError("this operation cannot be relayed")
        return place
