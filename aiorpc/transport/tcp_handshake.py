"""The handshake of the "tcp" lane, which connects a plain socket between hosts.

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
from typing import cast

from aiorpc.concurrency.loops import ready
from aiorpc.config.addresses import Address
from aiorpc.config.tls import Tls
from aiorpc.protocol.session import Session
from aiorpc.protocol.switchboard import Switchboard
from aiorpc.transport import tcp_sockets
from aiorpc.transport.grpc_client import Target
from aiorpc.transport.grpc_setup import reloaded, ssl_context
from aiorpc.transport.socket_transport import attach
from aiorpc.transport.tls_socket import TlsSocket
from aiorpc.v1 import exchange_pb2 as pb

logger = logging.getLogger("aiorpc")

_SECRET_BYTES = 32
_OFFER_SECONDS = 10
_ATTEMPTS = 3
_MAX_UNPROVEN = 128


async def accept_offer(
    offer: pb.TcpSocket.Offer, target: Target, switchboard: Switchboard, peer_timeout: float
) -> bool:
    """Connects a client to the offer's port and shows the secret. Returns whether that has worked."""
    for _ in range(_ATTEMPTS):
        try:
            attach(await _show_secret(offer, target, peer_timeout), "tcp", switchboard)
            return True
        except (OSError, ValueError) as error:
            logger.debug("no TCP socket to %s: %s", target.address, error)
            # The worker hangs up on a client whose loop was too busy to show the secret in time.
            if not isinstance(error, ConnectionResetError | BrokenPipeError):
                break
    return False


async def _show_secret(offer: pb.TcpSocket.Offer, target: Target, peer_timeout: float) -> socket.socket:
    host, tls = target.address.host, target.tls
    with contextlib.ExitStack() as cleanup:
        stream = cleanup.enter_context(await tcp_sockets.connect(host, offer.port & 0xFFFF))
        tcp_sockets.tune(stream, peer_timeout)
        if tls is not None:
            context, name = ssl_context(tls, is_client=True), tls.server_name or host
            stream = cleanup.enter_context(TlsSocket(stream, context, name))
            await tcp_sockets.attempt(stream, stream.shake_hands)
        tcp_sockets.check_open(stream)
        stream.send(offer.secret[:_SECRET_BYTES])  # A new socket has room for it.
        cleanup.pop_all()
    return stream


class TcpOffer:
    """A worker's secret for one socket, which it takes until the offer expires or its stream ends."""

    def __init__(self, listener: TcpListener, session: Session, switchboard: Switchboard) -> None:
        self.secret = os.urandom(_SECRET_BYTES)
        self._listener, self._session, self._switchboard = listener, session, switchboard
        self._timer = asyncio.get_running_loop().call_later(1, self._count_down, _OFFER_SECONDS)
        listener.offers[_digest(self.secret)] = self

    def _count_down(self, seconds: int) -> None:
        """Counts only the seconds in which both loops run. A program may connect and then load a model."""
        if left := seconds - (self._switchboard.silent_ticks <= 1):
            self._timer = asyncio.get_running_loop().call_later(1, self._count_down, left)
        else:
            self.cancel()

    def cancel(self) -> None:
        self._timer.cancel()
        self._listener.offers.pop(_digest(self.secret), None)

    def take(self, stream: socket.socket) -> bool:
        self.cancel()
        if self._session.closed:
            return False
        tcp_sockets.tune(stream, self._session.limits.peer_timeout)
        attach(stream, "tcp", self._switchboard)
        return True


class TcpListener:
    """Hands each socket to the connection whose secret it shows. A stranger is told nothing."""

    def __init__(self, bound: Address, port: int, tls: Tls | None) -> None:
        self._contexts = (
            None if tls is None else reloaded(tls, functools.partial(ssl_context, is_client=False))
        )
        try:
            self._socket = tcp_sockets.listen(bound.host, port)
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
                stream = self._unproven[task] = TlsSocket(stream, self._contexts.get(), None)
                await tcp_sockets.attempt(stream, stream.shake_hands)
            while missing := _SECRET_BYTES - len(secret):
                if not (more := await tcp_sockets.attempt(stream, functools.partial(stream.recv, missing))):
                    return
                secret += more
            if (offer := self.offers.get(_digest(secret))) is not None and offer.take(stream):
                del self._unproven[task]


async def _cancel_later(task: asyncio.Task[None]) -> None:
    for _ in range(2):  # One half may pass while this loop is too busy to read the secret.
        await asyncio.sleep(_OFFER_SECONDS / 2)
    task.cancel()


def _digest(secret: bytes) -> bytes:
    """The key of an offer. The time that it takes to look a secret up would say something about it."""
    return hashlib.sha256(secret).digest()
