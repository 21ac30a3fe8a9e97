"""One `Exchange` stream: its greeting, its envelopes and its end."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from aiorpc.autograd import fence, passes
from aiorpc.autograd.passes import Grads, Pass, Returned
from aiorpc.codec import Options, failures
from aiorpc.errors import Disconnected, ProtocolError, RpcError, Unauthorized
from aiorpc.future import Future
from aiorpc.profiler.spans import Recorder
from aiorpc.refs import Ask, Entry, Hold, Route
from aiorpc.runtime.actors import Lines
from aiorpc.runtime.backward import Backward, BackwardToParameters, UnawaitedBackward, dialled
from aiorpc.runtime.call import Call, Fetch
from aiorpc.runtime.calls import Calls
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.invocation import Invocation
from aiorpc.runtime.invocations import Invocations
from aiorpc.runtime.linking import RemoteGraph, RemoteParameters
from aiorpc.runtime.message import Message
from aiorpc.transport import unix
from aiorpc.transport.inbox import Inbox
from aiorpc.transport.lanes import Lanes
from aiorpc.transport.link import Link, MemoryLink
from aiorpc.transport.move import Move
from aiorpc.transport.outbox import Outbox, Parcel
from aiorpc.transport.polling import Polling
from aiorpc.v1 import exchange_pb2 as pb

if TYPE_CHECKING:
    from aiorpc.runtime.endpoint import Endpoint

logger = logging.getLogger("aiorpc")

PROTOCOL_VERSION = 1

_TICK_SECONDS = 1.0
_GOODBYE_SECONDS = 2.0
_LONGEST_HELLO = 8192


class Connection:
    """It can be made, and called on, from any thread before `run`: calls wait for the greeting."""

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        is_client: bool,
        label: str,
        allow_code: bool | None = None,
        lanes: tuple[str, ...] | None = None,
        device_map: Mapping[str, str] | None = None,
        peer_allows_code: bool | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.home = endpoint.home
        self.is_client = is_client
        self.label = label
        self.allow_code = endpoint.allow_code if allow_code is None else allow_code
        self.twin: Connection | None = None  # The other end, if it is in this endpoint too.
        self.opened: Future[None] = Future(self.home)
        self.opened._ignore_failure()
        self.closed = False
        self.reason: RpcError = Disconnected(f"the connection to {label} was lost")
        self.peer_is_draining = False

        lanes = endpoint.lanes if lanes is None else lanes
        self.lanes = Lanes(lanes, is_client=is_client)
        polling = Polling(self.home, endpoint.limits.poll_seconds)
        self.outbox = Outbox(self.home, self.lanes, endpoint.traffic, polling)
        self.inbox = Inbox(self.lanes, endpoint.traffic, polling, self.outbox.release_block)
        self._takes_socket = "unix" in lanes and unix.AVAILABLE
        on_frame = functools.partial(self.inbox.on_frame, self._on_envelope, endpoint.traffic.unix)
        self._move = Move(self.outbox, on_frame, self._on_socket_error)
        self.route = Route(self, self.outbox.release_hold, endpoint.limits, is_client=is_client)
        self.calls = Calls(self)
        self.invocations = Invocations(self)
        self.lines = Lines()
        self.decoding: dict[Hashable, Future[None]] = {}  # The last async call of each subject that is.

        self.max_message_bytes = endpoint.limits.max_message_bytes
        self._device_map = dict(device_map or {})
        self._set_options(self.allow_code if peer_allows_code is None else peer_allows_code)
        self._peer: pb.Hello | None = None
        self._ended: Future[None] = Future(self.home)
        self._hung_up: Future[None] = Future(self.home)
        self._said_goodbye = False
        self._timer: asyncio.TimerHandle | None = None

    def _set_options(self, peer_allows_code: bool) -> None:
        there = self._device_map
        back = {theirs: ours for ours, theirs in there.items()}
        outward, inward = (there, back) if self.is_client else (back, there)
        endpoint = self.endpoint
        self.sending = Options(
            peer_allows_code,
            dataclasses.replace(endpoint.limits, max_message_bytes=self.max_message_bytes),
            outward,
            self.lanes.allocate,
            shares_main=endpoint.shares_main,
            keeps_strides=endpoint.keeps_strides,
        )
        self.receiving = Options(self.allow_code, self.endpoint.limits, inward)

    @staticmethod
    def without_code(options: Options) -> Options:
        return dataclasses.replace(options, allow_code=False)

    # For calls and invocations.

    def answer(self, fields: dict[str, Any], message: Message, lazily: bool) -> None:
        if not self.closed:
            parcel = message.parcel(fields, self.route, self.max_message_bytes)
            parcel.is_answer = True
            self.outbox.put(parcel, lazily=lazily, alone=len(self.invocations) == 1)

    def offered_service(self, *, while_draining: bool = False) -> Catalog:
        if self.is_client and self.twin is None:
            raise Unauthorized("a client serves only the refs that it has sent")
        if self.endpoint.draining and not while_draining:
            raise Disconnected(f"worker {self.endpoint.identity.name} is shutting down")
        return self.endpoint.service

    def find_entry(self, number: int) -> Entry:
        place = self.route.find_ref(number)
        if not isinstance(place, Entry):
            raise ProtocolError("this operation cannot be relayed")
        return place

    def fetch(
        self, what: Hold | bytes, grad: int, parent: Invocation | None, recorder: Recorder | None
    ) -> Future[Any]:
        """Gets the value of a hold or an id. Fails with `Failed` if the other side does."""
        request: dict[str, Any] = {"operation": pb.OPERATION_FETCH, "grad": grad}
        if isinstance(what, bytes):
            request["ref_id"] = what
        call = Fetch(self, request, what if isinstance(what, Hold) else None)
        call.grad = grad
        call.trace(recorder)
        call.inherit(parent)
        call.scope["origin"] = call.number
        return call.start()

    def backward(self, graph: RemoteGraph, pass_: Pass, grads: Grads) -> Future[Returned]:
        self.home.refuse_to_block()
        return Backward(self, graph, pass_, grads).start()

    def backward_to_parameters(
        self, originals: RemoteParameters, pass_: Pass, grads: Grads, after: list[Future[Any]]
    ) -> Future[Returned]:
        if self.home.would_block_itself():
            return UnawaitedBackward(self, originals, pass_, grads).start_after(after)
        fence.wait_for(after)
        return BackwardToParameters(self, originals, pass_, grads).start()

    def ask(self, ask: Ask) -> Future[None]:
        request: dict[str, Any] = {"operation": ask.operation}
        if ask.operation != pb.OPERATION_ACQUIRE:
            return Call(self, request, ask.hold).start()
        call = Call(self, request | {"hold": ask.hold.number, "ref_id": ask.hold.id})
        call.hold = ask.hold
        return call.start()

    # The life of the stream.

    async def run(self, link: Link) -> None:
        """Returns when the connection has ended. The caller then closes the link."""
        self.endpoint.connections.add(self)
        tasks = [
            asyncio.create_task(self.inbox.run(link, self._on_envelope)),
            asyncio.create_task(self.outbox.run(link)),
        ]
        reader, writer = tasks
        reader.add_done_callback(self._on_reader_done)
        writer.add_done_callback(self._on_writer_done)
        try:
            if not self.is_client:
                self._greet()
                if self.endpoint.draining:
                    self.announce_draining()
            self._timer = self.home.call_later(_TICK_SECONDS, self._tick)
            await self._ended
            if self._said_goodbye:
                # Ending a gRPC stream under the other side's writes makes it lose what it has not read,
                # the goodbye included. So the other side gets the time to hang up first.
                ends: list[Any] = [writer] if isinstance(link, MemoryLink) else [writer, self._hung_up]
                await asyncio.wait(ends, timeout=_GOODBYE_SECONDS)
        finally:
            self._end(self.reason)
            self.outbox.close()
            self._move.close()
            self.lanes.close()
            if self._timer is not None:
                self._timer.cancel()
            self.endpoint.connections.discard(self)
            dialled.discard(self)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def announce_draining(self) -> None:
        self.outbox.put(Parcel({"goodbye": {}}))

    def close(self, reason: RpcError, *, is_fault: bool = False) -> None:
        """Answers every request, says goodbye, and fails every call with `reason`."""
        if self.closed:
            return
        self.invocations.abort_all(str(reason))
        goodbye: dict[str, Any] = {"closing": True}
        if is_fault:
            goodbye["failure"] = failures.of_runtime(reason)
        self._said_goodbye = self._peer is not None or not self.is_client
        self.outbox.finish(Parcel({"goodbye": goodbye}))
        self._end(reason)

    def _end(self, reason: RpcError, *, none_ran: bool = False) -> None:
        if self.closed:
            return
        self.closed = True
        self.reason = reason.with_traceback(None)
        self.opened._fail(type(reason)(str(reason)))
        self.invocations.abort_all(str(reason))
        self.calls.fail_all(none_ran=none_ran)
        self.inbox.close(lambda: Disconnected(str(reason)))
        self.route.on_lost()
        self._ended._succeed(None)

    def _on_reader_done(self, reader: asyncio.Task[None]) -> None:
        self._hung_up._succeed(None)
        self._move.read_the_rest()
        error = None if reader.cancelled() else reader.exception()
        if error is None:
            self._end(self.reason)
        else:
            self._on_read_error(error)

    def _on_socket_error(self, error: Exception) -> None:
        if isinstance(error, Disconnected):
            self._move.read_the_rest()
            self._end(self.reason)
        else:
            self._on_read_error(error)

    def _on_read_error(self, error: BaseException) -> None:
        was_refused = self.is_client and self._peer is None
        if isinstance(error, Disconnected) or (isinstance(error, RpcError) and was_refused):
            self._end(error)
        elif isinstance(error, RpcError):
            logger.warning("closing the connection to %s: %s", self.label, error)
            self.close(error, is_fault=True)
        else:
            logger.error("closing the connection to %s after an internal error", self.label, exc_info=error)
            self.close(ProtocolError(f"internal error: {error!r}"), is_fault=True)

    def _on_writer_done(self, writer: asyncio.Task[None]) -> None:
        error = None if writer.cancelled() else writer.exception()
        # When a link breaks its reader says so too, after the last replies and with the reason.
        if not isinstance(error, Disconnected):
            if error is not None:
                logger.error("cannot write to %s", self.label, exc_info=error)
            self._end(self.reason)

    def _tick(self) -> None:
        self.lanes.tick()
        self._give_memory_back()

    def _give_memory_back(self) -> None:
        arena = self.lanes.arena
        if arena is not None and arena.cool():
            self._timer = self.home.call_later(0.001, self._give_memory_back)
        else:
            self._timer = self.home.call_later(_TICK_SECONDS, self._tick)

    # Envelopes.

    def _on_envelope(self, envelope: pb.Envelope) -> None:
        if self.closed:
            if envelope.goodbye.closing:  # The two goodbyes crossed.
                self._hung_up._succeed(None)
            return
        body = envelope.WhichOneof("body")
        if self._peer is None:
            if body != "hello":
                raise ProtocolError("the first envelope is not a hello")
            self._on_hello(envelope.hello)
        elif body == "request":
            self.invocations.on_request(envelope)
        elif body == "reply":
            self.calls.on_reply(envelope)
        elif body == "release":
            self._on_release(envelope.release)
        elif body == "item":
            self.calls.find(envelope.id).on_item(envelope)
        elif body == "credit":
            self.invocations.on_credit(envelope.id, envelope.credit.items)
        elif body == "cancel":
            self._on_cancel(envelope)
        elif body == "shared_memory":
            self._on_shared_memory(envelope.shared_memory)
        elif body == "unix_socket":
            self._move.on_step(envelope.unix_socket)
            self._open_if_settled()
        elif body == "goodbye":
            self._on_goodbye(envelope.goodbye)
        elif body == "hello":
            raise ProtocolError("a second hello came")

    def _greet(self) -> None:
        limits = self.endpoint.limits
        hello = {
            "version": PROTOCOL_VERSION,
            "identity": self.endpoint.identity,
            "allow_code": self.allow_code,
            "max_message_bytes": limits.max_message_bytes,
            "max_calls_in_flight": limits.max_calls_in_flight,
            "max_buffered_bytes": limits.max_buffered_bytes,
            "shared_memory_secret": self.lanes.secret,
            "device_map": self._device_map,
            "unix_socket": self._takes_socket,
        }
        self.outbox.put(Parcel({"hello": hello}))

    def _on_hello(self, hello: pb.Hello) -> None:
        if hello.version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"{self.label} speaks version {hello.version}, and this is {PROTOCOL_VERSION}"
            )
        if hello.ByteSize() > _LONGEST_HELLO or hello.identity.ByteSize() > 1024:
            raise ProtocolError("the hello is too long")
        self._peer = hello
        self.route.peer.CopyFrom(hello.identity)
        self.max_message_bytes = min(
            self.max_message_bytes, hello.max_message_bytes or self.max_message_bytes
        )
        if self.is_client:
            self._greet()
            dialled.add(self)
        else:
            self._device_map = dict(hello.device_map)
        self._set_options(hello.allow_code)
        offer = self.lanes.offer(hello.shared_memory_secret, self.endpoint.limits.shared_memory_bytes)
        if offer is not None:
            self.outbox.put(Parcel({"shared_memory": {"offer": offer}}))
        if self._takes_socket and hello.unix_socket:
            self._move.begin(is_client=self.is_client)
        self._open_if_settled()

    def _open_if_settled(self) -> None:
        """A client waits for its lanes, so that its first call uses them."""
        assert self._peer is not None
        is_waiting = self.is_client and (self.lanes.is_offering or self._move.is_under_way)
        if not is_waiting and not self.opened.done():
            self.calls.open(self._peer)
            self.opened._succeed(None)

    def _on_shared_memory(self, step: pb.SharedMemory) -> None:
        kind = step.WhichOneof("step")
        if kind == "offer":
            accepted = self.lanes.accept(step.offer.pid, step.offer.fd, self.outbox.release_block)
            self.outbox.put(Parcel({"shared_memory": {"accepted": accepted}}))
        elif kind == "accepted":
            self.lanes.settle_offer(accepted=step.accepted)
            self._open_if_settled()
        elif kind == "placed":
            self.inbox.on_placed(step.placed.buffer, step.placed.block)

    def _on_cancel(self, envelope: pb.Envelope) -> None:
        if envelope.id:
            self.invocations.on_cancel(envelope.id)
        else:
            passes.stop(envelope.cancel.pass_id)

    def _on_release(self, release: pb.Release) -> None:
        self.route.on_release(release.holds)
        if self.lanes.arena is not None:
            for offset in release.blocks:
                self.lanes.arena.take_back(offset)

    def _on_goodbye(self, goodbye: pb.Goodbye) -> None:
        self.peer_is_draining = True
        if not goodbye.closing:
            return
        reason: BaseException = Disconnected(f"{self.label} closed the connection")
        if goodbye.HasField("failure"):
            reason = failures.to_error(goodbye.failure, allow_code=False)
        self._end(reason if isinstance(reason, RpcError) else ProtocolError(str(reason)), none_ran=True)
