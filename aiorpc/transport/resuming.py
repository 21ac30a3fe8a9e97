"""The client's and the worker's part in resuming a session, and in telling whether the other is alive."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Coroutine
from typing import Any

from aiorpc.concurrency.future import Future, add_listener
from aiorpc.concurrency.loops import Loop
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, NotFound, RpcError
from aiorpc.protocol.outbox import Envelope
from aiorpc.protocol.session import Session
from aiorpc.transport import tcp
from aiorpc.transport.grpc_client import ClientStream, Refused, Target
from aiorpc.transport.interfaces import FrameTransport
from aiorpc.transport.link import Link
from aiorpc.transport.resumable import TICKS, UNNUMBERED_TAG, Resumable
from aiorpc.transport.streams import FrameStream
from aiorpc.transport.tcp_lane import TcpAttempt, TcpListener, TcpOffer
from aiorpc.v1 import exchange_pb2 as pb

SESSION_KEY = "aiorpc-session-bin"

# How many dials it may take for a proxy to lead to one replica, or away from one.
DIALS_THROUGH_A_PROXY = 8

_SECRET_BYTES = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_PROBES = 4


class ClientEnd(Resumable):
    def __init__(self, session: Session, loop: Loop, link: Link, target: Target, *, wants_tcp: bool) -> None:
        super().__init__(session, loop, link)
        self.may_have_proxy = False
        self._link, self._target, self._wants_tcp = link, target, wants_tcp
        self._secret = b""
        self._has_own_port = False  # Whether this has dialled the port on which the worker itself listens.
        self._is_direct = False  # Then a refused dial means that the worker is gone, and not just a proxy.
        self._redialling: asyncio.Task[None] | None = None
        self._probing: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def carry(self, stream: ClientStream) -> None:
        """Uses the stream, and closes it afterwards."""
        self._start(self._close_after(self.use(stream), stream))

    async def _close_after(self, released: Future[None], stream: ClientStream) -> None:
        try:
            await released
        finally:
            await stream.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := self.loop.start_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def hello(self) -> dict[str, Any]:
        peer = self.session.peer
        assert peer is not None
        self.may_have_proxy = may_have_proxy(self._target.address, peer)
        return {
            "resumable": {
                "peer_timeout": self.session.limits.peer_timeout,
                "follows_goodbye": self.may_have_proxy,
            }
        }

    def on_hello(self, hello: pb.Hello) -> None:
        if not hello.HasField("resumable"):
            super().on_hello(hello)
            return
        self._secret, self._has_own_port = (
            hello.resumable.secret,
            hello.resumable.port == self._target.address.port,
        )
        self._is_direct = self._has_own_port and not self.may_have_proxy
        self.allow_resuming(hello.resumable.peer_timeout)
        add_listener(self.session.opened, lambda _: self._try_tcp(hello.tcp_offer))

    def _try_tcp(self, offer: pb.TcpSocket.Offer) -> None:
        # Another port is a proxy's or a tunnel's, which somebody has put there for a reason.
        is_wanted = self._wants_tcp and self._has_own_port and self._link.transport is self and tcp.AVAILABLE
        if (
            is_wanted
            and offer.port
            and self.tcp is None
            and self.grpc is not None
            and not self.session.closed
        ):
            self.tcp = TcpAttempt(self, self.session.limits, self._target, offer)

    def move_to(self, transport: FrameTransport, notice: Envelope) -> None:
        self._is_direct = True  # The worker's other port is on the same host.
        super().move_to(transport, notice)

    def on_resume(self, resume: pb.Resume, received: int) -> None:
        if resume.requested:
            self.on_cut()
        elif self.is_cut:
            self.say({"resume": {}})
            self.resume(received)
            self._try_tcp(resume.tcp_offer)

    def on_cut(self) -> None:
        if self._redialling is None:
            self._redialling = self._start(self._redial())

    def cut(self) -> None:
        super().cut()
        self.on_cut()  # Also if it was a stream on which it was about to resume.

    async def _redial(self) -> None:
        """Without a cut, the old stream is used until the new one has answered."""
        pause, dials, strangers = _FIRST_PAUSE, 0, 0
        try:
            while not self.session.closed and (self.is_cut or dials < DIALS_THROUGH_A_PROXY):
                dials += 1
                try:
                    await self._dial_again()
                    return
                except RpcError as error:
                    strangers += self.is_cut and not isinstance(error, Disconnected)
                    is_gone = isinstance(error, Refused) and self._is_direct
                    if self.is_cut and (
                        is_gone or strangers >= (DIALS_THROUGH_A_PROXY if self.may_have_proxy else 1)
                    ):
                        self.give_up(Disconnected(f"the connection to {self.session.label} broke: {error}"))
                        return
                    if isinstance(error, Disconnected):
                        await asyncio.sleep(pause)
                        pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._redialling = None

    async def _dial_again(self) -> None:
        stream = ClientStream(self._target, metadata=[(SESSION_KEY, self._secret)])
        try:
            first = await self._first_frame(stream)
            if not first or first[0] != UNNUMBERED_TAG:
                raise NotFound("another worker has the address")
        except BaseException:
            await stream.close()
            raise
        self.is_cut = True
        self.carry(stream)

    async def _first_frame(self, stream: ClientStream) -> bytes | None:
        """After a cut the wait has a limit, or a dial would sit out TCP's ever longer pauses.

        Otherwise it has none: a busy worker would drop the old stream for one that was given up long ago.
        """
        peeking, seconds = asyncio.create_task(stream.peek()), max(self.session.limits.peer_timeout / 4, 1)
        try:
            while True:
                was_cut = self.is_cut
                if (await asyncio.wait([peeking], timeout=seconds))[0]:
                    return peeking.result()
                if was_cut:
                    raise Disconnected(f"{self._target.address} did not answer within {seconds:g} s")
        finally:
            peeking.cancel()
            await asyncio.gather(peeking, return_exceptions=True)

    def on_tick(self) -> None:
        """A proxy answers gRPC's pings for a frozen worker, and a busy one misses its heartbeats too."""
        super().on_tick()
        if self.may_have_proxy and not self.is_cut and self.silent_ticks >= TICKS // 2:
            if self._probing is None:
                self._probing = self._start(self._probe())
            elif self.silent_ticks > TICKS:
                self.give_up(Disconnected(f"{self.session.label} has stopped answering (peer_timeout)"))

    async def _probe(self) -> None:
        if await self._target.answers(_PROBES, self.session.limits.peer_timeout) and not self.is_cut:
            self.silent_ticks = 0
        self._probing = None

    def close(self) -> None:
        super().close()
        for task in filter(None, (self._redialling, self._probing)):
            task.cancel()

    async def wait_closed(self) -> None:
        await super().wait_closed()
        if self._tasks:
            await asyncio.wait(self._tasks)


def may_have_proxy(dialled: Address, hello: pb.Hello) -> bool:
    """Whether a worker that can resume has been dialled by an address other than its own."""
    if not hello.HasField("resumable") or dialled.path:
        return False
    own = hello.identity.address
    # A worker on every interface goes by its host's name, and "localhost" is whichever address it has.
    is_alias = dialled.is_loopback and not (own.startswith("127.") and dialled.host.startswith("127."))
    return hello.resumable.port != dialled.port or not (is_alias or own == str(dialled))


class WorkerEnd(Resumable):
    def __init__(
        self,
        session: Session,
        loop: Loop,
        link: Link,
        port: int,
        listener: TcpListener | None,
        max_age: float | None,
    ) -> None:
        super().__init__(session, loop, link)
        self.secret = os.urandom(_SECRET_BYTES)
        self._port, self._listener, self._max_age = port, listener, max_age
        self._ageing: asyncio.TimerHandle | None = None
        self.allow_resuming()  # Until the client's hello says otherwise, since a cut may take that too.

    async def carry(self, stream: FrameStream, *, is_first: bool) -> None:
        """Uses the stream, which begins or resumes the session. Returns when it is done with."""
        self.is_cut = not is_first
        released, own = self.use(stream), self.grpc
        self._ask_to_move_later()
        if not is_first:
            self.silent_ticks = 0
            self.say({"resume": self._offer()})
        try:
            await released
        except asyncio.CancelledError:  # Which is how gRPC tells a server that its client has gone.
            if self.grpc is own:
                self.on_end(None)
            raise

    def hello(self) -> dict[str, Any]:
        resumable = {
            "peer_timeout": self.session.limits.peer_timeout,
            "secret": self.secret,
            "port": self._port,
        }
        return {"resumable": resumable, **self._offer()}

    def _offer(self) -> dict[str, Any]:
        if self._listener is None:
            return {}
        offer = self.tcp = TcpOffer(self, self.session.limits, self._listener)
        return {"tcp_offer": {"port": self._listener.port, "secret": offer.secret}}

    def on_hello(self, hello: pb.Hello) -> None:
        if hello.HasField("resumable"):
            self.allow_resuming(hello.resumable.peer_timeout)
        else:
            super().on_hello(hello)
            if self.tcp is not None:
                self.tcp.close()

    def on_resume(self, resume: pb.Resume, received: int) -> None:
        if self.is_cut:
            self.resume(received)

    def _ask_to_move_later(self) -> None:
        if self._ageing is not None:
            self._ageing.cancel()
        if self._max_age is not None:
            # Clients that came together should not all move together.
            self._ageing = self.loop.call_later(
                self._max_age * (0.9 + 0.1 * os.urandom(1)[0] / 255), self._ask_to_move
            )

    def _ask_to_move(self) -> None:
        if self.is_resumable and not self.is_cut:
            self.say({"resume": {"requested": True}})
        self._ask_to_move_later()

    def close(self) -> None:
        super().close()
        if self._ageing is not None:
            self._ageing.cancel()
