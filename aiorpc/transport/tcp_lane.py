"""The "tcp" lane: between hosts, a connection's frames move from its gRPC stream to a plain socket.

gRPC copies large data several times, and passes each message through threads of its own. The stream stays
open beside the socket. It has authenticated the client, and a secret that is sent over it ties the socket to
it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import logging
import os
import socket
import ssl
from typing import Any, cast

from aiorpc.concurrency.loops import ready
from aiorpc.config.addresses import Address
from aiorpc.config.tls import Tls
from aiorpc.errors import ProtocolError
from aiorpc.limits import Limits
from aiorpc.transport import tcp
from aiorpc.transport.grpc_client import Target
from aiorpc.transport.grpc_setup import reloaded, ssl_context
from aiorpc.transport.sockets import SocketTransport
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_SECRET_BYTES = 32
_OFFER_SECONDS = 10
_ATTEMPTS = 3
_HOLD_SECONDS = 0.1
_MAX_UNPROVEN = 128
_MOVED = {"tcp_socket": {"moved": True}}


class TcpSide:
    """What both sides have in common. It belongs to one stream."""

    def __init__(self, owner: Any, limits: Limits) -> None:
        self._owner = owner  # A `Resumable`.
        self._peer_timeout = limits.peer_timeout
        self._transport: SocketTransport | None = None  # Until the other side has moved.
        self._timer: asyncio.TimerHandle | None = None

    def on_moved(self) -> None:
        transport, self._transport = self._transport, None
        if transport is None:
            raise ProtocolError("the other side has moved to a TCP socket that is not there")
        if self._owner.writer is not transport:
            self._owner.move_to(transport, _MOVED)
        transport.start_reading()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _adopt(self, stream: socket.socket) -> SocketTransport:
        transport = self._transport = SocketTransport(stream, "tcp", self._owner)
        self._owner.add_transport(transport)
        self._watch(stream, transport)
        return transport

    def _watch(self, stream: socket.socket, transport: SocketTransport) -> None:
        timeout = self._peer_timeout
        self._timer = asyncio.get_running_loop().call_later(timeout / 8, self._watch, stream, transport)
        if self._owner.writer is transport and tcp.seconds_unanswered(stream) > timeout / 2:
            transport.break_off()


class TcpAttempt(TcpSide):
    """The client's side. Calls do not wait for it, and large buffers only for a moment."""

    def __init__(self, owner: Any, limits: Limits, target: Target, offer: pb.TcpSocket.Offer) -> None:
        super().__init__(owner, limits)
        self._dialled, self._tls = target.address, target.tls
        owner.hold_chunks(_HOLD_SECONDS)
        self._task = asyncio.create_task(self._connect(offer.port & 0xFFFF, offer.secret[:_SECRET_BYTES]))

    def close(self) -> None:
        super().close()
        self._task.cancel()

    async def _connect(self, port: int, secret: bytes) -> None:
        for _ in range(_ATTEMPTS):
            try:
                self._adopt(await self._prove(port, secret))
                return
            except (OSError, ValueError) as error:
                logger.debug("no TCP socket to %s: %s", self._dialled, error)
                # The worker hangs up on a client whose loop was too busy to show the secret in time.
                if not isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLEOFError):
                    break
        self._owner.release_chunks()

    async def _prove(self, port: int, secret: bytes) -> socket.socket:
        with contextlib.ExitStack() as cleanup:
            stream = cleanup.enter_context(await tcp.connect(self._dialled.host, port))
            tcp.tune(stream, self._peer_timeout)
            if self._tls is not None:
                context = ssl_context(self._tls, is_client=True)
                name = self._tls.server_name or self._dialled.host
                stream = cleanup.enter_context(
                    context.wrap_socket(stream, server_hostname=name, do_handshake_on_connect=False)
                )
                await tcp.attempt(stream, stream.do_handshake)
            tcp.check_open(stream)
            stream.sendall(secret)
            cleanup.pop_all()
        return stream


class TcpOffer(TcpSide):
    """The worker's side."""

    def __init__(self, owner: Any, limits: Limits, listener: TcpListener) -> None:
        super().__init__(owner, limits)
        self._listener = listener
        self.secret = os.urandom(_SECRET_BYTES)
        listener.offers[_digest(self.secret)] = self
        self._timer = asyncio.get_running_loop().call_later(1, self._expire, _OFFER_SECONDS)

    def _expire(self, seconds: int) -> None:
        """Counts only the seconds in which both loops run. A program may connect and then load a model."""
        if left := seconds - (self._owner.silent_ticks <= 1):
            self._timer = asyncio.get_running_loop().call_later(1, self._expire, left)
        else:
            self.close()

    def close(self) -> None:
        super().close()
        self._listener.offers.pop(_digest(self.secret), None)

    def take(self, stream: socket.socket) -> bool:
        self.close()
        if self._owner.session.closed:
            return False
        tcp.tune(stream, self._peer_timeout)
        self._owner.move_to(self._adopt(stream), _MOVED)
        return True


class TcpListener:
    """Hands each socket to the connection whose secret it shows. A stranger is told nothing."""

    def __init__(self, bound: Address, port: int, tls: Tls | None) -> None:
        self._contexts = (
            None if tls is None else reloaded(tls, functools.partial(ssl_context, is_client=False))
        )
        try:
            self._socket = tcp.listen(bound.host, port)
        except OSError as error:
            raise OSError(
                error.errno, f"cannot listen on port {port} (tcp_port): {os.strerror(error.errno or 0)}"
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self.offers: dict[bytes, TcpOffer] = {}
        self._unproven: dict[asyncio.Task[None], socket.socket] = {}
        self._accepting = asyncio.create_task(self._accept())

    async def close(self) -> None:
        tasks = [self._accepting, *self._unproven]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            await ready(self._socket.fileno())
            try:
                stream = self._socket.accept()[0]
            except BlockingIOError:
                continue
            except OSError:  # No descriptor is free, and nothing will say when one is.
                await asyncio.sleep(1)
                continue
            if not self.offers:
                stream.close()
                continue
            if len(self._unproven) >= _MAX_UNPROVEN:
                next(iter(self._unproven)).cancel()
            task = asyncio.create_task(self._admit(stream))
            self._unproven[task] = stream
            timer = asyncio.create_task(_cancel_later(task))
            task.add_done_callback(functools.partial(self._forget, timer))

    def _forget(self, timer: asyncio.Task[None], task: asyncio.Task[None]) -> None:
        timer.cancel()
        if (stream := self._unproven.pop(task, None)) is not None:
            stream.close()

    async def _admit(self, stream: socket.socket) -> None:
        task, secret = cast(asyncio.Task[None], asyncio.current_task()), b""
        with contextlib.suppress(OSError):
            stream.setblocking(False)
            if self._contexts is not None:
                stream = self._unproven[task] = self._contexts.get().wrap_socket(
                    stream, server_side=True, do_handshake_on_connect=False
                )
                await tcp.attempt(stream, stream.do_handshake)
            while len(secret) < _SECRET_BYTES:
                if not (
                    more := await tcp.attempt(
                        stream, functools.partial(stream.recv, _SECRET_BYTES - len(secret))
                    )
                ):
                    return
                secret += more
            if (offer := self.offers.get(_digest(secret))) is not None and offer.take(stream):
                del self._unproven[task]


async def _cancel_later(task: asyncio.Task[None]) -> None:
    for _ in range(2):  # One half may pass while this loop is too busy to read the secret.
        await asyncio.sleep(_OFFER_SECONDS / 2)
    task.cancel()


def _digest(secret: bytes) -> bytes:
    """Looking the secret itself up would take a time that says something about it."""
    return hashlib.sha256(secret).digest()
