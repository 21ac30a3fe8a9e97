"""Running a worker."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import socket
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from aiorpc import heaps, loops
from aiorpc.addresses import Address
from aiorpc.client import Client
from aiorpc.errors import Disconnected
from aiorpc.executor import Executor
from aiorpc.future import Future
from aiorpc.gateway import Gateway, Health, add_reflection
from aiorpc.jobs import DEFAULT_THREADS
from aiorpc.limits import Limits
from aiorpc.opening import Lifetime, Opening
from aiorpc.rref import RRef
from aiorpc.runtime.catalog import MAX_NAME_LENGTH
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import DeviceMap, Dialer
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.scope import check_seconds
from aiorpc.service import Service
from aiorpc.tls import Tls
from aiorpc.transport import grpc_server, grpc_setup
from aiorpc.transport.grpc_client import Target
from aiorpc.transport.grpc_setup import grpc
from aiorpc.transport.lanes import check_lanes

logger = logging.getLogger("aiorpc")

DEFAULT_GRACE = 30.0
_STOP_SECONDS = 3.0


class Server:
    """A worker that is accepting calls. Get one from `serve`."""

    address: str
    """Where it listens, with the real port."""

    def __init__(self, endpoint: Endpoint, token: str | None, tls: Tls | None) -> None:
        self._endpoint = endpoint
        self._token = token
        self._tls = tls
        self._grace: float | None = DEFAULT_GRACE
        self._hurry = asyncio.Event()
        self._clients = 0
        self._gateway = Gateway(endpoint, token)
        self._health = Health()

    def __repr__(self) -> str:
        return f"<aiorpc.Server on {self.address}>"

    @property
    def name(self) -> str:
        return self._endpoint.identity.name

    def close(self, grace: float | None = DEFAULT_GRACE) -> Future[None]:
        """Refuses new calls, gives the running ones `grace` seconds (None: for ever), and stops.

        A second call with `grace=0` cuts the wait short.
        """
        grace = check_seconds("grace", grace)
        if not self._lifetime.closing:
            self._grace = grace
        elif grace == 0 and not self._endpoint.closed:
            self._endpoint.home.post(self._hurry.set)
        return self._lifetime.close()

    def wait_closed(self) -> Future[None]:
        """Finishes when the server has stopped. Wait for it to serve for ever."""
        return self._lifetime.closed()

    async def _start(self, listen: Address, advertise: str | None, name: str | None) -> None:
        endpoint = self._endpoint
        self._grpc, bound = grpc_server.bind(listen, tls=self._tls, limits=endpoint.limits)
        self.address = str(bound)
        endpoint.identity.address = str(_advertised(bound, advertise))
        endpoint.identity.name = name or endpoint.identity.address
        methods = {
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
            **self._gateway.methods(),
        }
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(grpc_setup.SERVICE, methods)]
        )
        add_reflection(self._grpc, self._token)
        await self._health.start(self._grpc)
        await self._grpc.start()
        self._lifetime = Lifetime(self._shut_down)
        logger.info("worker %s is listening on %s", self.name, self.address)

    def _add_peer(
        self,
        name: str,
        address: str,
        *,
        connect_timeout: float | None = None,
        device_map: DeviceMap | None = None,
    ) -> Client:
        """On the loop. It is dialled when it is first needed."""
        endpoint = self._endpoint
        target = Target(address, token=self._token or "", tls=self._tls, limits=endpoint.limits)
        dialer = Dialer(endpoint, target, name=name, connect_timeout=connect_timeout, device_map=device_map)
        endpoint.dialers[name] = dialer
        endpoint.peers[name] = Client(dialer)
        return endpoint.peers[name]

    async def _exchange(self, _requests: object, context: Any) -> None:
        endpoint = self._endpoint
        await grpc_server.authenticate(context, self._token)
        if endpoint.closed:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is shutting down")
        if self._clients >= endpoint.limits.max_connections:
            reason = f"the worker has too many clients (max_connections={endpoint.limits.max_connections})"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        connection = Connection(endpoint, is_client=False, label=f"client {context.peer()}")
        silent = Disconnected("the client sent no hello")
        timer = endpoint.home.call_later(max(endpoint.limits.peer_timeout, 60), connection.close, silent)
        connection.opened._listen(lambda _: timer.cancel())
        self._clients += 1
        try:
            await connection.run(grpc_server.ServerLink(context))
        finally:
            self._clients -= 1

    async def _shut_down(self) -> None:
        endpoint = self._endpoint
        endpoint.draining = True
        try:
            await self._health.enter_graceful_shutdown()
            if not self._lifetime.abrupt:
                tasks = [asyncio.create_task(self._drain()), asyncio.create_task(self._hurry.wait())]
                await asyncio.wait(tasks, timeout=self._grace, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        finally:
            await endpoint.close(f"worker {self.name} has shut down")
            await self._gateway.close()
            self._health.stop()
            await self._grpc.stop(_STOP_SECONDS)
            endpoint.executor.close()
            logger.info("worker %s has stopped", self.name)

    async def _drain(self) -> None:
        endpoint = self._endpoint
        for connection in endpoint.connections:
            if not connection.is_client:
                connection.announce_draining()
        while (
            endpoint.active
            or self._gateway.in_flight
            or any(each.outbox.unread_bytes for each in endpoint.connections)
        ):
            await endpoint.wait_until_idle(None)
            await asyncio.sleep(0.005)  # Large results may still be on their way out.


def serve(
    service: Service | None,
    listen: str = "127.0.0.1:0",
    *,
    token: str | None = None,
    tls: Tls | None = None,
    insecure: bool = False,
    allow_code: bool = False,
    peers: Mapping[str, str] | Iterable[str] | None = None,
    advertise: str | None = None,
    name: str | None = None,
    limits: Limits | None = None,
    lanes: Iterable[str] | None = None,
    threads: int | None = None,
    profile_operators: bool = False,
) -> Opening[Server]:
    """Opens a `Server` for `service`.

    A worker that allows code or listens beyond loopback needs a `token` (default: `AIORPC_TOKEN`) or client
    certificates, unless `insecure`. `peers` maps names to the addresses of the only workers that it dials,
    and `advertise` is where they reach this one. `threads` is how many plain handlers run at once.
    `profile_operators` lets a client's profile show torch's operators even if this worker allows no code.
    """
    if service is not None and not isinstance(service, Service):
        raise TypeError(f"serve() takes an aiorpc.Service, not {type(service).__name__}")
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads must be a positive int, not {threads!r}")
    if name is not None and not (
        isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()
    ):
        raise ValueError(f"a worker's name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}")
    if tls is not None and not isinstance(tls, Tls):
        raise TypeError(f"tls is an aiorpc.Tls, not {type(tls).__name__}")
    address = Address.parse(listen)
    token = grpc_setup.resolve_token(token)
    _check_safety(address, token, tls, insecure=insecure, allow_code=allow_code)
    _advertised(address, advertise)
    if isinstance(peers, str):
        raise TypeError(f"peers is a dict or a list of addresses, such as [{peers!r}]")
    named_peers = dict(peers) if isinstance(peers, Mapping) else {each: each for each in peers or ()}
    for peer_address in named_peers.values():
        Address.parse(peer_address)
    lanes = check_lanes(lanes)
    heaps.limit_to_one_for_each_core()

    async def open_server() -> Server:
        endpoint = Endpoint(
            loops.nearest(), RRef, allow_code=allow_code, limits=limits, lanes=lanes, service=service
        )
        endpoint.executor = Executor(threads or DEFAULT_THREADS, endpoint.limits.max_threads)
        endpoint.profile_operators = bool(profile_operators)
        server = Server(endpoint, token, tls)
        for peer_name, peer_address in named_peers.items():
            server._add_peer(peer_name, peer_address)
        await server._start(address, advertise, name)
        return server

    return Opening(open_server)


def _check_safety(
    address: Address, token: str | None, tls: Tls | None, *, insecure: bool, allow_code: bool
) -> None:
    authenticates = token is not None or (tls is not None and tls.verify_clients)
    if not authenticates and not insecure and (allow_code or not address.is_loopback):
        risk = "allows code" if allow_code else f"listens on {address}, beyond loopback,"
        raise ValueError(
            f"a worker that {risk} needs a token (token= or AIORPC_TOKEN) or client certificates. "
            "To let anyone in, pass insecure=True (--insecure)."
        )
    if token is not None and tls is None and not address.is_loopback:
        warnings.warn(f"the worker on {address} takes its token unencrypted; give it TLS", stacklevel=3)


def _advertised(bound: Address, advertise: str | None) -> Address:
    """`advertise` may leave the port out, or give 0, to mean the one that is bound."""
    if advertise is None:
        return dataclasses.replace(bound, host=socket.gethostname()) if bound.is_wildcard else bound
    has_port = advertise.startswith("unix:") or (":" in advertise and not advertise.endswith("]"))
    address = Address.parse(advertise if has_port else f"{advertise}:0")
    return address if address.path or address.port else dataclasses.replace(address, port=bound.port)
