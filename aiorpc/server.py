"""Running a worker."""

from __future__ import annotations

import asyncio
import logging
import warnings
from collections.abc import Mapping
from typing import Any, cast

from aiorpc.addresses import Address
from aiorpc.client import add_peer
from aiorpc.concurrency import loops
from aiorpc.concurrency.executor import Executor
from aiorpc.concurrency.future import Future, add_listener
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import DEFAULT_GRACE, DEFAULT_THREADS, ServeOptions, check_seconds, takes
from aiorpc.errors import Disconnected
from aiorpc.gateway import Gateway, Health, add_reflection
from aiorpc.limits import Limits
from aiorpc.rref import RRef
from aiorpc.runtime import hooks
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.service import Service, catalog_of
from aiorpc.transport import grpc_server, grpc_setup
from aiorpc.transport.grpc_setup import grpc

logger = logging.getLogger("aiorpc")

_STOP_SECONDS = 3.0


class Server:
    """A worker that is accepting calls. Get one from `serve`."""

    address: str
    """Where it listens, with the real port."""

    def __init__(self, endpoint: Endpoint, options: ServeOptions) -> None:
        self._endpoint = endpoint
        self._options = options
        self._token = options.token or None
        self._grace: float | None = DEFAULT_GRACE
        self._hurry = asyncio.Event()
        self._clients = 0
        self._gateway = Gateway(endpoint, self._token)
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
            self._endpoint.loop.post(self._hurry.set)
        return self._lifetime.close()

    def wait_closed(self) -> Future[None]:
        """Finishes when the server has stopped. Wait for it to serve for ever."""
        return self._lifetime.closed()

    async def _start(self) -> None:
        endpoint, options = self._endpoint, self._options
        self._grpc, bound = grpc_server.bind(
            Address.parse(options.listen), tls=options.tls, limits=endpoint.limits
        )
        self.address = str(bound)
        endpoint.identity.address = str(options.advertised(bound))
        endpoint.identity.name = options.name or endpoint.identity.address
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
        timer = endpoint.loop.call_later(max(endpoint.limits.peer_timeout, 60), connection.close, silent)
        add_listener(connection.opened, lambda _: timer.cancel())
        self._clients += 1
        try:
            await connection.run(grpc_server.ServerStream(context))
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
        while True:
            if endpoint.active:
                await endpoint.wait_until_idle(None)
            elif behind := [each.outbox for each in endpoint.connections if each.outbox.unread_bytes]:
                await behind[0].progress()  # Large results are still on their way out.
            elif self._gateway.in_flight:
                await self._gateway.idle.wait()
            else:
                return


@takes(ServeOptions)
def serve(service: Service | None, options: ServeOptions) -> Opening[Server]:
    """Opens a `Server` for `service`.

    A worker that allows code or listens beyond loopback needs a `token` (default: `AIORPC_TOKEN`) or client
    certificates, unless `insecure`. `peers` maps names to the addresses of the only workers that it dials,
    and `advertise` is where they reach this one. `threads` is how many plain handlers run at once.
    `profile_operators` lets a client's profile show torch's operators even if this worker allows no code.
    """
    if service is not None and not isinstance(service, Service):
        raise TypeError(f"serve() takes an aiorpc.Service, not {type(service).__name__}")
    return serve_catalog(catalog_of(service), options)


def serve_catalog(catalog: Catalog, options: ServeOptions) -> Opening[Server]:
    if options.token and options.tls is None and not Address.parse(options.listen).is_loopback:
        warnings.warn(
            f"the worker on {Address.parse(options.listen)} takes its token unencrypted; give it TLS",
            stacklevel=4,
        )
    hooks.load()

    async def open_server() -> Server:
        executor = Executor(options.threads or DEFAULT_THREADS, (options.limits or Limits()).max_threads)
        endpoint = Endpoint(loops.nearest(), RRef, options, service=catalog, executor=executor)
        endpoint.profile_operators = bool(options.profile_operators)
        for name, address in cast(Mapping[str, str], options.peers).items():
            add_peer(endpoint, name, address)
        server = Server(endpoint, options)
        await server._start()
        return server

    return Opening(open_server)


def endpoint_of(server: Server) -> Endpoint:
    return server._endpoint
