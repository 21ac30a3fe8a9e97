"""Dialling a worker."""

from __future__ import annotations

import asyncio
import contextlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

from aiorpc.config import Shared
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, NotFound, Overloaded, ProtocolError, RpcError, Unauthorized
from aiorpc.limits import Limits
from aiorpc.transport import grpc_setup
from aiorpc.transport.grpc_setup import grpc

_EOF = grpc.aio.EOF

# gRPC tells these failures apart only in its text.
_UNREACHED = re.compile("refused|no such file|unreachable|no route|resol|time", re.IGNORECASE)
_REFUSED = re.compile("connection refused|no such file", re.IGNORECASE)
_UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED")
_MISNAMED = re.compile("Hostname Verification|is not in peer certificate")


class Refused(Disconnected):
    """Nothing listens at the address. Users see a plain `Disconnected` instead."""


class Starting(Refused):
    """The worker is starting, and answers only health checks so far."""


class Target:
    """A worker's address, and the credentials to show it."""

    def __init__(self, address: str, options: Shared) -> None:
        token, tls, limits = options.token, options.tls, options.limits or Limits()
        self.address = Address.parse(address)
        if not self.address.path and not self.address.port:
            raise ValueError(f"address {address!r} has port 0, which cannot be dialled")
        if token and tls is None and not self.address.is_loopback:
            # Without the address, so that a group or a pool warns once and not for each member.
            warnings.warn("the token goes to another host unencrypted; pass tls=", stacklevel=4)
        self._own_token = options.own_token
        self.tls = tls
        self._credentials = None if tls is None else grpc_setup.reloaded(tls, grpc_setup.channel_credentials)
        self._options = {
            **grpc_setup.common_options(limits),
            "grpc.enable_http_proxy": 0,
            "grpc.enable_retries": 0,
            "grpc.use_local_subchannel_pool": 1,
            "grpc.service_config_disable_resolution": 1,
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 500,
        }
        if tls is not None and tls.server_name:
            self._options["grpc.ssl_target_name_override"] = tls.server_name

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {token}"),) if (token := self._own_token()) else ()

    def open_channel(self) -> grpc.aio.Channel:
        grpc_setup.claim()
        target, options = self.address.grpc_target, list(self._options.items())
        if self._credentials is None:
            return grpc_setup.channels.insecure_channel(target, options)
        return grpc_setup.channels.secure_channel(target, self._credentials.get(), options)

    async def answers(self, dials: int, seconds: float) -> bool:
        """Whether the process behind the address answers each of `dials` new connections within `seconds`.

        The question's deadline passes at once, which gRPC's own threads report however busy Python is.
        """

        async def ask() -> None:
            async with self.open_channel() as channel:
                question = channel.unary_unary(f"/{grpc_setup.SERVICE}/Alive")
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await question(b"", metadata=[("grpc-timeout", "1m")])

        asking = [asyncio.create_task(ask()) for _ in range(dials)]
        try:
            return not (await asyncio.wait(asking, timeout=seconds))[1]
        finally:
            for task in asking:
                task.cancel()
            await asyncio.wait(asking)


class ClientStream:
    def __init__(self, target: Target, *, wait_for_ready: bool = False, metadata: Sequence[Any] = ()) -> None:
        self._address = target.address
        self._tls = target.tls
        self._channel = target.open_channel()
        grpc_setup.forget_closed_loops()
        exchange = self._channel.stream_stream(f"/{grpc_setup.SERVICE}/Exchange")
        self._call = exchange(metadata=(*target.metadata, *metadata), wait_for_ready=wait_for_ready)
        self._greeted = False
        self._peeked: list[bytes | None] = []

    async def peek(self) -> bytes | None:
        """The first frame, which `read` then gives too."""
        self._peeked = [await self.read()]
        return self._peeked[0]

    async def read(self) -> bytes | None:
        if self._peeked:
            return self._peeked.pop()
        try:
            frame = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise self._translate(error.code(), error.details()) from None
        if frame is _EOF:
            if (code := await self._call.code()) != grpc.StatusCode.OK:
                raise self._translate(code, await self._call.details())
            return None
        self._greeted = True
        return frame

    async def write(self, frame: bytes) -> None:
        try:
            await self._call.write(frame)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError, grpc.aio.BaseError):
            raise Disconnected(f"the connection to {self._address} broke") from None

    async def close(self) -> None:
        await self._channel.close()

    def _translate(self, code: grpc.StatusCode, details: str | None) -> RpcError:
        if self._greeted:
            return Disconnected(f"the connection to {self._address} broke: {details}")
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return Unauthorized(f"{self._address} refused the connection: {details}")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Overloaded(f"{self._address} refused the connection: {details}")
        if code == grpc.StatusCode.NOT_FOUND:
            return NotFound(f"{self._address} refused the connection: {details}")
        if details == grpc_setup.STARTING:
            return Starting(f"cannot reach a worker at {self._address}: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return ProtocolError(f"{self._address} speaks gRPC but is not an aiorpc worker")
        return self._failed_dial(details or "")

    def _failed_dial(self, details: str) -> RpcError:
        details = details.removeprefix("failed to connect to all addresses; last error: ")
        if _UNTRUSTED.search(details):
            return Unauthorized(f"the certificate of {self._address} is not trusted (Tls.ca): {details}")
        if _MISNAMED.search(details):
            return Unauthorized(f"the certificate of {self._address} has another name (Tls.server_name)")
        if _UNREACHED.search(details):
            hint = ""
        elif self._tls is None:
            hint = " (if it uses TLS, pass tls=)"
        else:
            hint = " (it may want another client certificate, or have been started without tls=)"
        kind = Refused if _REFUSED.search(details) else Disconnected
        return kind(f"cannot reach a worker at {self._address}{hint}: {details}")
