"""Listening for clients."""

from __future__ import annotations

import dataclasses
import errno
import logging
import os
import socket
import stat
from typing import Any, NamedTuple

from aiorpc.config.addresses import Address
from aiorpc.config.tls import Tls
from aiorpc.config.tokens import Table, Tokens, digest
from aiorpc.errors import Disconnected
from aiorpc.limits import Limits
from aiorpc.protocol.frames import check_frame_size
from aiorpc.transport import grpc_setup
from aiorpc.transport.grpc_setup import grpc

MAX_CALL_BYTES = 64 << 20
"""The largest request or response of `Call` and `Stream`, which cannot be cut into chunks."""
_METADATA_BYTES = 96 << 10  # Ours counts characters, of up to four bytes, and has room for tracing.

_EOF = grpc.aio.EOF
_OWN_METHODS = (f"[/{grpc_setup.SERVICE}/", "[/grpc.health.", "[/grpc.reflection.", "[/inference.")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters out the traceback that gRPC logs when a caller leaves just as its answer is being sent."""
    error = record.exc_info[1] if record.exc_info else None
    is_own = any(prefix in record.getMessage() for prefix in _OWN_METHODS)
    return not (is_own and isinstance(error, grpc.aio.InternalError))


def bind(
    address: Address, *, tls: Tls | None, limits: Limits | None, threads: Any = None
) -> tuple[Any, Address]:
    """Returns a server that has not started, and its address with the real port. Raises `OSError`.

    It runs on the loop, unless it is given an executor.
    """
    limits = limits or Limits()
    grpc_setup.claim()
    credentials = None if tls is None else grpc_setup.server_credentials(tls)
    try:
        _probe(address)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None
    waiting = min(limits.max_calls_in_flight + limits.max_connections + 1000, 1 << 30)
    options = {
        **grpc_setup.common_options(limits),
        "grpc.so_reuseport": 0,  # Otherwise two workers silently share a port.
        "grpc.http2.min_ping_interval_without_data_ms": 50,
        "grpc.http2.max_ping_strikes": 0,
        "grpc.max_receive_message_length": MAX_CALL_BYTES,
        # Between the two, gRPC refuses at random. Our own limit gives an error that names it.
        "grpc.max_metadata_size": _METADATA_BYTES,
        "grpc.absolute_max_metadata_size": _METADATA_BYTES + 1,
        # By default gRPC cancels calls at random once a thousand wait for the loop to accept them.
        "grpc.server.max_pending_requests": waiting,
        "grpc.server.max_pending_requests_hard_limit": waiting,
        "grpc.server_max_unrequested_time_in_server": 1 << 24,  # Seconds. It also cancels them after 30.
    }
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    if threads is None:
        server = grpc_setup.servers.server(options=list(options.items()))
        grpc_setup.forget_closed_loops()
    else:
        server = grpc.server(threads, options=list(options.items()))
    try:
        if credentials is None:
            port = server.add_insecure_port(str(address))
        else:
            port = server.add_secure_port(str(address), credentials)
    except RuntimeError:
        raise OSError(errno.EADDRINUSE, f"cannot listen on {address}") from None
    return server, address if address.path else dataclasses.replace(address, port=port)


def _probe(address: Address) -> None:
    """Raises if the address is not free. gRPC gives no reason, and takes over a Unix socket in use."""
    if address.path:
        if not os.path.lexists(address.path):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.bind(address.path)
            os.unlink(address.path)
            return
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            is_socket = stat.S_ISSOCK(os.lstat(address.path).st_mode)
            if not is_socket or probe.connect_ex(address.path) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        return
    problems = []
    candidates = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    for family, kind, _, _, where in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(where)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            problems.append(error)
    if len(problems) == len(candidates):
        raise problems[0]


class Caller(NamedTuple):
    token: bytes  # Its digest, if the worker asks for one.
    token_name: str | None
    certificate: tuple[bytes, ...]  # The names in it.

    @property
    def name(self) -> str | None:
        return self.token_name or (self.certificate[0].decode(errors="replace") if self.certificate else None)

    def is_in(self, table: Table) -> bool:
        return table.is_open or table.names.get(self.token, "") == self.token_name


async def authenticate(context: Any, tokens: Tokens) -> Caller:
    """Aborts the RPC unless it shows a token. Nothing has been read from it yet."""
    table, certificate = tokens.current(), tuple(context.peer_identities() or ())
    if table.is_open:
        return Caller(b"", None, certificate)
    shown = next((value for key, value in context.invocation_metadata() if key == "authorization"), "")
    scheme, _, credential = shown.partition(" ")
    if (key := digest(credential)) not in table.names or scheme.lower() != "bearer":
        reason = "the token is wrong" if shown else "it needs a token (token= or AIORPC_TOKEN)"
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)
    return Caller(key, table.names[key], certificate)


class ServerStream:
    def __init__(self, context: Any) -> None:
        self._context = context

    async def read(self) -> bytes | None:
        try:
            frame = await self._context.read()
        except grpc.aio.BaseError:
            return None
        if frame is _EOF:
            return None
        check_frame_size(len(frame))
        return frame

    async def write(self, frame: bytes) -> None:
        try:
            await self._context.write(frame)
        except grpc.aio.BaseError:
            raise Disconnected("the connection to the client broke") from None
