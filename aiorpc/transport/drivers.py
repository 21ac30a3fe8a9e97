"""Gives a switchboard its timer and its gRPC streams. A client dials those, and a worker is handed them."""

from __future__ import annotations

import asyncio
import os
import random
from typing import Any

from aiorpc.concurrency.future import Future, add_listener, end_of, resolve
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, NotFound, RpcError
from aiorpc.protocol.frames import UNNUMBERED_TAG
from aiorpc.protocol.switchboard import OPEN, PLAIN, Driver
from aiorpc.transport import tcp_sockets
from aiorpc.transport.grpc_client import ClientStream, Refused, Target
from aiorpc.transport.interfaces import Handshake
from aiorpc.transport.link import Link
from aiorpc.transport.socket_transport import SocketTransport
from aiorpc.transport.stream_transport import FrameStream
from aiorpc.transport.tcp_handshake import TcpListener, TcpOffer, accept_offer
from aiorpc.transport.window import Window
from aiorpc.v1 import exchange_pb2 as pb

SESSION_KEY = "aiorpc-session-bin"

# How many dials it may take for a proxy to lead to one replica, or away from one.
DIALS_THROUGH_A_PROXY = 8

_SECRET_BYTES = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_PROBES = 4
_HOLD_SECONDS = 0.1


class _LoopDriver(Driver, Handshake):
    """The part that a client and a worker share. As a handshake, it agrees on resuming."""

    def __init__(self, link: Link) -> None:
        self.session, self._link, self._board = link.session, link, link.switchboard
        self._timeout = link.session.limits.peer_timeout
        self._window = Window()
        self._timer: asyncio.TimerHandle | None = None
        self._tcp_handshake: TcpOffer | asyncio.Task[None] | None = None
        self._board.driver = self
        link.handshakes.insert(0, self)

    def set_timer(self, seconds: float) -> None:
        _cancel(self._timer)
        self._timer = self._link.loop.call_later(seconds, self._tick)

    def _tick(self) -> None:
        tcp, limit = self._board.transport, self._timeout / 2
        if isinstance(tcp, SocketTransport) and tcp_sockets.seconds_unanswered(tcp.socket) > limit:
            tcp.break_off()
        self._board.on_tick()

    def drop_tcp_handshake(self) -> None:
        _cancel(self._tcp_handshake)
        self._tcp_handshake = None

    def room_for_chunk(self) -> int:
        return 0 if self._window.is_full else self._window.size // 4

    def note_chunk_sent(self, number: int, size: int) -> None:
        self._window.on_sent(number, size)

    def note_confirmed(self, count: int) -> None:
        self._window.on_confirmed(count)

    def _use(self, stream: FrameStream, resumes: bool) -> Future[None]:
        self._window = Window()
        return end_of(self._link.use_stream(stream, resumes=resumes))

    def close(self) -> None:
        _cancel(self._timer)


class ClientDriver(_LoopDriver):
    def __init__(self, link: Link, target: Target, *, wants_tcp: bool) -> None:
        super().__init__(link)
        self._target, self._wants_tcp = target, wants_tcp and tcp_sockets.AVAILABLE
        self._secret = b""
        self._has_own_port = False  # True if this has dialled the port on which the worker itself listens.
        self._dialling: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[None] | None = None
        self._holding: asyncio.TimerHandle | None = None  # While chunks wait for the TCP socket.

    def carry(self, stream: ClientStream, *, resumes: bool = False) -> None:
        """Uses the stream, and closes it afterwards."""

        async def close_after(released: Future[None]) -> None:
            try:
                await released
            finally:
                await stream.close()

        self._link.start_task(close_after(self._use(stream, resumes)))

    def hello(self) -> dict[str, Any]:
        assert self.session.peer is not None
        self._board.may_have_proxy = may_have_proxy(self._target.address, self.session.peer)
        return {"resumable": {"peer_timeout": self._timeout, "follows_goodbye": self._board.may_have_proxy}}

    def on_hello(self, hello: pb.Hello) -> None:
        if hello.HasField("resumable"):
            self._secret = hello.resumable.secret
            self._has_own_port = hello.resumable.port == self._target.address.port
            self._board.allow_resuming(hello.resumable.peer_timeout)
            add_listener(self.session.opened, lambda _: self.connect_tcp(hello.tcp_offer))

    def connect_tcp(self, offer: pb.TcpSocket.Offer) -> None:
        """Calls do not wait for the socket, and large buffers wait only for a moment."""
        board = self._board
        # Another port is a proxy's or a tunnel's, which somebody has put there for a reason.
        is_wanted = self._wants_tcp and self._has_own_port and board.output is board and offer.port
        if is_wanted and self._tcp_handshake is None and board.state is OPEN and not self.session.closed:
            self._holding = self._link.loop.call_later(_HOLD_SECONDS, self._release_chunks)
            self._tcp_handshake = self._link.start_task(self._connect_tcp(offer))

    async def _connect_tcp(self, offer: pb.TcpSocket.Offer) -> None:
        if not await accept_offer(offer, self._target, self._board, self._timeout):
            self._release_chunks()

    def _release_chunks(self) -> None:
        self._holding = None
        self._link.flush_soon()

    def room_for_chunk(self) -> int:
        return super().room_for_chunk() if self._holding is None else 0

    def dial(self) -> None:
        if self._dialling is None:
            self._dialling = self._link.start_task(self._keep_dialling())

    async def _keep_dialling(self) -> None:
        """Dials until a stream resumes. Without a cut it tries only a few times, since the old one works."""
        board, pause, dials, strangers = self._board, _FIRST_PAUSE, 0, 0
        try:
            while not self.session.closed and (board.is_cut or dials < DIALS_THROUGH_A_PROXY):
                dials += 1
                try:
                    return await self._dial_once()
                except RpcError as error:
                    strangers += board.is_cut and not isinstance(error, Disconnected)
                    # Behind a proxy, a refusal may mean only that the proxy is restarting.
                    is_direct = board.has_used_tcp or (self._has_own_port and not board.may_have_proxy)
                    is_gone = is_direct and isinstance(error, Refused)
                    is_replaced = strangers >= (DIALS_THROUGH_A_PROXY if board.may_have_proxy else 1)
                    if board.is_cut and (is_gone or is_replaced):
                        return board.give_up(f"the connection to {self.session.label} broke: {error}")
                    if isinstance(error, Disconnected):
                        await asyncio.sleep(pause)
                        pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._dialling = None

    async def _dial_once(self) -> None:
        stream = ClientStream(self._target, metadata=[(SESSION_KEY, self._secret)])
        try:
            first = await self._first_frame(stream)
            if not first or first[0] != UNNUMBERED_TAG:
                raise NotFound("another worker has the address")
        except BaseException:
            await stream.close()
            raise
        self.carry(stream, resumes=True)

    async def _first_frame(self, stream: ClientStream) -> bytes | None:
        """Waits for the worker's first frame, with a time limit only after a cut.

        Without one, a dial would sit out TCP's ever longer pauses. But while the old stream works, a busy
        worker would drop that for a dial that was given up long ago.
        """
        peeking, seconds = asyncio.create_task(stream.peek()), max(self._timeout / 4, 1)
        try:
            while True:
                was_cut = self._board.is_cut
                if (await asyncio.wait([peeking], timeout=seconds))[0]:
                    return peeking.result()
                if was_cut:
                    raise Disconnected(f"{self._target.address} did not answer within {seconds:g} s")
        finally:
            peeking.cancel()
            await asyncio.gather(peeking, return_exceptions=True)

    def probe(self) -> None:
        async def ask() -> None:
            self._board.on_probed(await self._target.answers(_PROBES, self._timeout))

        self._probing = self._link.start_task(ask())

    def close(self) -> None:
        _cancel(self._timer, self._holding, self._dialling, self._probing)


def may_have_proxy(dialled: Address, hello: pb.Hello) -> bool:
    """Whether a worker that can resume has been dialled by an address other than its own."""
    if not hello.HasField("resumable") or dialled.path:
        return False
    own = hello.identity.address
    # A worker on every interface goes by its host's name, and "localhost" is whichever address it has.
    is_alias = dialled.is_loopback and not (own.startswith("127.") and dialled.host.startswith("127."))
    return hello.resumable.port != dialled.port or not (is_alias or own == str(dialled))


class WorkerDriver(_LoopDriver):
    def __init__(self, link: Link, port: int, listener: TcpListener | None, max_age: float | None) -> None:
        super().__init__(link)
        self.secret = os.urandom(_SECRET_BYTES)
        self._port, self._listener, self._max_age = port, listener, max_age
        self._ageing: asyncio.TimerHandle | None = None
        self._all_confirmed: Future[None] = Future()
        self._board.allow_resuming()  # Before the client's hello, since a cut may take that too.

    @property
    def can_resume(self) -> bool:
        return self._board.state is not PLAIN and not self.session.closed

    async def carry(self, stream: FrameStream, *, resumes: bool = False) -> None:
        """Uses the stream, and returns when it is no longer needed."""
        released, own = self._use(stream, resumes), self._board.stream
        self._restart_ageing()
        if resumes:
            self._board.send_resume(**self._offer_tcp())
        try:
            await released
        except asyncio.CancelledError:  # That is how gRPC tells a server that its client has gone.
            if self._board.stream is own:
                self._board.on_end(None)
            raise

    def hello(self) -> dict[str, Any]:
        resumable = {"peer_timeout": self._timeout, "secret": self.secret, "port": self._port}
        return {"resumable": resumable, **self._offer_tcp()}

    def on_hello(self, hello: pb.Hello) -> None:
        if hello.HasField("resumable"):
            self._board.allow_resuming(hello.resumable.peer_timeout)
        else:
            self._board.forbid_resuming()

    def _offer_tcp(self) -> dict[str, Any]:
        if self._listener is None:
            return {}
        offer = self._tcp_handshake = TcpOffer(self._listener, self.session, self._board)
        return {"tcp_offer": {"port": self._listener.port, "secret": offer.secret}}

    def _restart_ageing(self) -> None:
        _cancel(self._ageing)
        if self._max_age is not None:  # With jitter: clients that came together should not move together.
            seconds = self._max_age * random.SystemRandom().uniform(0.9, 1)
            self._ageing = self._link.loop.call_later(seconds, self._on_aged)

    def _on_aged(self) -> None:
        self._board.on_stream_too_old()
        self._restart_ageing()

    def note_confirmed(self, count: int) -> None:
        super().note_confirmed(count)
        if not self._board.log:
            resolve(self._all_confirmed)

    async def wait_confirmed(self) -> None:
        """Returns when a cut could lose no frame, or the client has confirmed none for `peer_timeout`."""
        board = self._board
        while board.log and board.output is board:
            left, self._all_confirmed = len(board.log), Future()
            await asyncio.wait([self._all_confirmed], timeout=board.timeout)  # type: ignore[type-var]
            if len(board.log) == left and not self._all_confirmed.done():
                return

    def close(self) -> None:
        _cancel(self._timer, self._ageing)
        resolve(self._all_confirmed)


def _cancel(*pending: Any) -> None:
    for each in filter(None, pending):
        each.cancel()
