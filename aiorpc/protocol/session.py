"""One side of a conversation, from the hellos to the goodbye.

Frames go into `receive` and come out of `outbox.next_frame`. A `Link` moves them, and `accept` makes the
objects that run requests. The worker greets first. A session opens once it has the other side's hello and its
link is ready; requests that are made before then wait. It ends with `close`, which says goodbye, or with
`end`, when no goodbye can be said. Either way every request has failed or been answered by then, and no ref
is kept.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable
from typing import Any, Protocol

from aiorpc.codec import failures
from aiorpc.concurrency.future import Future, ignore_failure, reject, resolve
from aiorpc.errors import Disconnected, ProtocolError, RpcError
from aiorpc.limits import Limits
from aiorpc.protocol.outbox import Outbox, Writer
from aiorpc.protocol.received import Accept, ReceivedRequests
from aiorpc.protocol.refs import RefTable
from aiorpc.protocol.sent import SentRequests
from aiorpc.v1 import exchange_pb2 as pb

VERSION = 1

_LONGEST_HELLO = 8192
_LONGEST_IDENTITY = 1024


class Carrier(Writer, Protocol):
    """What a session needs of its link."""

    @property
    def transfers(self) -> Collection[object]:
        """The buffers that are still on their way out."""

    def hello(self) -> dict[str, Any]:
        """Its fields of this side's hello."""

    def on_hello(self, hello: pb.Hello) -> None:
        """It calls `Session.open` when it is ready."""

    def on_envelope(self, body: str | None, envelope: pb.Envelope) -> None:
        """Gets those that the session has no use for."""

    def drop_transfers(self, number: int) -> None:
        """Stops sending the buffers of a request that has been answered."""


class Session:
    link: Any  # A `Carrier`.

    def __init__(
        self, identity: pb.Identity, limits: Limits, accept: Accept, *, is_client: bool, label: str
    ) -> None:
        self.limits = limits
        self.is_client = is_client
        self.label = label
        self.outbox = Outbox(limits.max_message_bytes)
        self.refs = self.outbox.refs = RefTable(self, self.outbox.release_hold, limits, is_client=is_client)
        self.sent = SentRequests(self.outbox, limits)
        self.received = ReceivedRequests(self.outbox, limits, accept)
        self.opened: Future[None] = Future()
        self.ended: Future[None] = Future()
        self.peer_has_left: Future[None] = Future()  # Its goodbye has come, after the end.
        self.peer_drains: Future[None] = Future()
        self.closed = self.says_goodbye = self.peer_is_draining = False
        self.reason: RpcError = Disconnected(f"the connection to {label} was lost")
        self.peer: pb.Hello | None = None
        self._identity = identity
        ignore_failure(self.opened)

    def attach(self, link: Carrier) -> None:
        self.link = self.outbox.writer = link

    # For a subclass.

    def hello(self) -> dict[str, Any]:
        """Further fields of this side's hello."""
        return {}

    def on_hello(self, hello: pb.Hello) -> None: ...

    def on_notice(self, cancel: pb.Cancel) -> None:
        """Gets a cancellation that is not of one request."""

    def on_bundle(self, envelope: pb.Envelope) -> None: ...

    def on_forgotten(self, numbers: Iterable[int]) -> None:
        """Gets the objects of bundles that have been released."""

    # What comes in.

    def receive(self, frame: pb.Frame) -> None:
        """Raises an `RpcError` if the other side has broken the rules. Then `close` the session with it."""
        for envelope in frame.envelopes:
            body = envelope.WhichOneof("body")
            if self.closed:
                if envelope.goodbye.closing:
                    resolve(self.peer_has_left)
            elif self.peer is None:
                if body != "hello":
                    raise ProtocolError("the first envelope is not a hello")
                self._on_hello(envelope.hello)
            elif body == "request":
                self.received.on_request(envelope)
            elif body == "reply":
                if self.link.transfers:
                    self.link.drop_transfers(envelope.id)
                self.sent.on_answer(envelope, True)
            elif body == "item":
                self.sent.on_answer(envelope, False)
            elif body == "release":
                self.refs.on_release(envelope.release.holds)
                if envelope.release.blocks:
                    self.link.on_envelope(body, envelope)
                if envelope.release.kept:
                    self.on_forgotten(envelope.release.kept)
            else:
                self._on_control(body, envelope)

    def _on_control(self, body: str | None, envelope: pb.Envelope) -> None:
        request = self.received.unanswered.get(envelope.id)
        if body == "hello":
            raise ProtocolError("a second hello came")
        if body == "goodbye":
            self._on_goodbye(envelope.goodbye)
        elif body == "lesson":
            self.on_bundle(envelope)
        elif body == "cancel" and not envelope.id:
            self.on_notice(envelope.cancel)
        elif body == "cancel" and request is not None:
            request.abort(asyncio.CancelledError("the caller cancelled the call"))
        elif body == "credit" and request is not None:
            request.on_credit(envelope.credit.items)
        else:
            self.link.on_envelope(body, envelope)

    # The beginning.

    def greet(self) -> None:
        limits = self.limits
        hello = {
            "version": VERSION,
            "identity": self._identity,
            "max_message_bytes": limits.max_message_bytes,
            "max_calls_in_flight": limits.max_calls_in_flight,
            "max_buffered_bytes": limits.max_buffered_bytes,
        }
        self.outbox.put({"hello": hello | self.hello() | self.link.hello()})

    def _on_hello(self, hello: pb.Hello) -> None:
        if hello.version != VERSION:
            raise ProtocolError(f"{self.label} speaks version {hello.version}, and this is {VERSION}")
        if hello.ByteSize() > _LONGEST_HELLO or hello.identity.ByteSize() > _LONGEST_IDENTITY:
            raise ProtocolError("the hello is too long")
        self.peer = hello
        self.refs.peer.CopyFrom(hello.identity)
        if 0 < hello.max_message_bytes < self.outbox.max_message_bytes:
            self.outbox.max_message_bytes = hello.max_message_bytes
        if self.is_client:
            self.greet()
        self.on_hello(hello)
        self.link.on_hello(hello)

    def open(self) -> None:
        if self.peer is not None and not self.opened.done():
            self.sent.open(self.peer)
            resolve(self.opened)

    # The end.

    def announce_draining(self) -> None:
        self.outbox.put({"goodbye": {}})

    def close(self, reason: RpcError, *, is_fault: bool = False) -> None:
        """Answers every request, says goodbye, and fails this side's requests with `reason`."""
        if not self.closed:
            self.received.close(str(reason))
            self.says_goodbye = self.peer is not None or not self.is_client
            self.outbox.finish(
                {"goodbye": {"closing": True, "failure": failures.of_runtime(reason) if is_fault else None}}
            )
            self.end(reason)

    def end(self, reason: RpcError, *, none_ran: bool = False) -> None:
        if self.closed:
            return
        self.closed = True
        self.reason = reason.with_traceback(None)
        if not self.says_goodbye:
            self.outbox.close()
        reject(self.opened, type(reason)(str(reason)))
        self.received.close(str(reason))
        self.sent.close(self.reason, none_ran=none_ran)
        self.refs.on_lost()
        resolve(self.ended)

    def _on_goodbye(self, goodbye: pb.Goodbye) -> None:
        self.peer_is_draining = True
        if not goodbye.closing:
            resolve(self.peer_drains)
        else:
            reason: BaseException = Disconnected(f"{self.label} closed the connection")
            if goodbye.HasField("failure"):
                reason = failures.to_error(goodbye.failure, allow_code=False)
            self.end(reason if isinstance(reason, RpcError) else ProtocolError(str(reason)), none_ran=True)
