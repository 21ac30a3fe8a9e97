"""Running a worker."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import math
import time
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from aiorpc.client import add_peer
from aiorpc.concurrency import loops
from aiorpc.concurrency.executor import Executor
from aiorpc.concurrency.future import Future, add_listener, end_of
from aiorpc.concurrency.gathering import all_done
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import DEFAULT_GRACE, DEFAULT_THREADS, ServeOptions, check_seconds, takes
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, Unauthorized
from aiorpc.gateway import INFERENCE_SERVICE, Gateway, Health, Inference, Starting, add_reflection
from aiorpc.limits import Limits
from aiorpc.rref import RRef
from aiorpc.runtime import devices, hooks, logs
from aiorpc.runtime.catalog import Catalog
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.serving.lifespans import Lifespans
from aiorpc.serving.service import Service, catalog_of
from aiorpc.transport import grpc_server, grpc_setup, tcp_sockets
from aiorpc.transport.descriptors import OUT_OF_DESCRIPTORS, DescriptorWatch
from aiorpc.transport.drivers import SESSION_KEY, WorkerDriver
from aiorpc.transport.grpc_setup import grpc
from aiorpc.transport.listeners import stop_listening
from aiorpc.transport.tcp_handshake import TcpListener

logger = logging.getLogger("aiorpc")

_STOP_SECONDS = 3.0
_LAST_CALLS_SECONDS = 1.0
_TICK_SECONDS = 1.0
_LEAVING_SECONDS, _QUIET_SECONDS, _LOOK_SECONDS = 2.0, 0.5, 0.02


class _Session(NamedTuple):
    driver: WorkerDriver
    caller: grpc_server.Caller
    life: asyncio.Task[None]


class Server:
    """A worker that is accepting calls. Get one from `serve`."""

    address: str
    """Where it listens, with the real port."""

    def __init__(self, endpoint: Endpoint, options: ServeOptions) -> None:
        self._endpoint = endpoint
        self._options = options
        self._tokens = options.tokens
        self._descriptors = DescriptorWatch()
        self._lifespans = Lifespans(endpoint.service)
        self._grace: float | None = DEFAULT_GRACE
        self._hurry = asyncio.Event()
        self._sessions: dict[bytes, _Session] = {}  # By the digest of each one's secret.
        self._tcp: TcpListener | None = None
        self._gateway = Gateway(endpoint, self._tokens)
        self._health = Health(endpoint.limits.max_connections)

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
        address = Address.parse(self._options.listen)
        try:
            if self._endpoint.service.lifespans:
                with contextlib.closing(Starting(self._options)) as starting:
                    address = starting.address
                    await self._lifespans.enter(self._endpoint.device_choice)
            await self._listen(address)
        except BaseException:
            await self._lifespans.leave()
            raise

    async def _listen(self, address: Address) -> None:
        endpoint, options = self._endpoint, self._options
        self._grpc, bound = grpc_server.bind(address, tls=options.tls, limits=endpoint.limits)
        self.address, self._bound = str(bound), bound
        endpoint.identity.address = str(options.advertised(bound))
        endpoint.identity.name = options.name or endpoint.identity.address
        methods = {
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
            **self._gateway.methods(),
        }
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(grpc_setup.SERVICE, methods)]
        )
        if options.open_inference:
            self._grpc.add_generic_rpc_handlers([Inference(endpoint, self._gateway).handler()])
        add_reflection(self._grpc, self._tokens, with_inference=options.open_inference)
        self._health.start(self._grpc, [INFERENCE_SERVICE] if options.open_inference else [])
        await self._grpc.start()
        if "tcp" in endpoint.lanes and tcp_sockets.AVAILABLE and not bound.path:
            try:
                self._tcp = TcpListener(bound, options.tcp_port, options.tls)
            except OSError:
                await self._grpc.stop(None)
                raise
        self._lifetime = Lifetime(self._shut_down)
        endpoint.on_broken_device = self._give_up_on_device
        self._tick()
        logger.info("worker %s is listening on %s", self.name, self.address)

    def _give_up_on_device(self, reason: str) -> None:
        """Only a new process can use it again, so this one says that it needs to be replaced."""
        endpoint = self._endpoint
        endpoint.on_broken_device = None
        endpoint.refusal = f"has to be restarted, since its device is broken ({reason})"
        logger.error("worker %s %s", self.name, endpoint.refusal)
        self._health.drain(is_alive=False)
        self._gateway.takes_calls = False
        if not endpoint.draining:
            endpoint.draining = True
            self._announce_draining()

    def _announce_draining(self) -> None:
        for connection in self._endpoint.connections:
            if not connection.is_client and not connection.is_gateway:
                connection.announce_draining()

    def _tick(self) -> None:
        self._timer = self._endpoint.loop.call_later(_TICK_SECONDS, self._tick)
        self._descriptors.has_room()  # For its warning, since a client that is not accepted cannot be told.
        if self._tokens.path is not None:
            self._drop_revoked_clients()

    def _drop_revoked_clients(self) -> None:
        self._gateway.drop_revoked(table := self._tokens.current())
        for session in list(self._sessions.values()):
            if not session.caller.is_in(table):
                session.driver.session.close(Unauthorized("the token is no longer valid"), is_fault=True)

    async def _exchange(self, _requests: object, context: Any) -> None:
        endpoint = self._endpoint
        caller = await grpc_server.authenticate(context, self._tokens)
        if endpoint.closed:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the worker is shutting down")
        stream = grpc_server.ServerStream(context)
        if (secret := dict(context.invocation_metadata()).get(SESSION_KEY)) is not None:
            session = self._sessions.get(hashlib.sha256(secret).digest())
            if (
                session is None
                or (session.caller.token_name, session.caller.certificate)
                != (caller.token_name, caller.certificate)
                or not session.driver.can_resume
            ):
                await context.abort(
                    grpc.StatusCode.NOT_FOUND, "the session has ended, or is another worker's"
                )
            else:
                await session.driver.carry(stream, resumes=True)
        elif len(self._sessions) >= endpoint.limits.max_connections:
            reason = f"the worker has too many clients (max_connections={endpoint.limits.max_connections})"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, reason)
        elif not self._descriptors.has_room():
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, OUT_OF_DESCRIPTORS)
        else:
            await self._begin_session(f"client {context.peer()}", caller).carry(stream)

    def _begin_session(self, label: str, caller: grpc_server.Caller) -> WorkerDriver:
        loop, connection = self._endpoint.loop, Connection(self._endpoint, is_client=False, label=label)
        connection.caller = caller.name
        driver = WorkerDriver(connection.link, self._bound.port, self._tcp, self._options.max_connection_age)
        silent = Disconnected("the client sent no hello")
        timer = loop.call_later(max(connection.limits.peer_timeout, 60), connection.close, silent)
        add_listener(connection.opened, lambda _: timer.cancel())
        key, life = hashlib.sha256(driver.secret).digest(), loop.start_task(connection.run())
        self._sessions[key] = _Session(driver, caller, life)
        life.add_done_callback(lambda _: self._sessions.pop(key))
        return driver

    async def _shut_down(self) -> None:
        endpoint = self._endpoint
        endpoint.draining = True
        for connection in endpoint.connections:
            connection.takes_last_calls = connection.expects_last_calls = (
                connection.peer.resumable.follows_goodbye if connection.peer else not connection.is_client
            )
        try:
            self._health.drain()
            if not self._lifetime.abrupt:
                tasks = [asyncio.create_task(self._drain()), asyncio.create_task(self._hurry.wait())]
                await asyncio.wait(tasks, timeout=self._grace, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        finally:
            self._gateway.takes_calls, endpoint.on_broken_device = False, None
            await endpoint.close(f"worker {self.name} has shut down")
            self._timer.cancel()
            if self._tcp is not None:
                await self._tcp.close()
            await self._gateway.close()
            self._health.stop()
            await self._grpc.stop(_STOP_SECONDS)
            if self._sessions:
                await asyncio.wait([session.life for session in self._sessions.values()])
            endpoint.executor.close()
            await self._lifespans.leave()
            logger.info("worker %s has stopped", self.name)

    async def _drain(self) -> None:
        endpoint = self._endpoint
        self._announce_draining()
        await self._turn_stock_callers_away()
        await self._finish_calls()
        while followers := [each for each in endpoint.connections if each.expects_last_calls]:
            for connection in followers:
                connection.expects_last_calls = False
            ended = end_of(all_done([each.ended for each in followers]))
            await asyncio.wait([ended], timeout=_LAST_CALLS_SECONDS)  # type: ignore[type-var]
            await self._finish_calls()

    async def _turn_stock_callers_away(self) -> None:
        """Their proxies pass a refusal on to them, and only avoid a worker that takes no connections.

        So they are served until the earlier calls are over, and then for as long as they take to go.
        """
        endpoint, gateway, began = self._endpoint, self._gateway, time.monotonic()
        earlier, longest = set(endpoint.active), _LOOK_SECONDS
        grace = math.inf if self._grace is None else self._grace

        def time_to_admit() -> float:
            """A call that the end of the grace would cut is better refused. One may take twice as long."""
            nonlocal longest
            now = time.monotonic()
            calls = (each for each in endpoint.active if each.connection.is_gateway and not each.is_stream)
            longest = max(longest, now - min((each.began for each in calls), default=now))
            return began + min(grace * 0.75, grace - 2 * longest) - now

        def needs_port() -> bool:
            """A Python client that is cut off comes back for its results."""
            return any(not each.connection.is_gateway for each in earlier)

        while earlier and time_to_admit() > (0 if needs_port() else min(_LEAVING_SECONDS, grace / 4)):
            await asyncio.sleep(_LOOK_SECONDS)
            earlier &= endpoint.active
        is_in_use = gateway.takes_calls and time.monotonic() - gateway.last_call < 2 * _LEAVING_SECONDS
        if is_in_use and not needs_port() and not self._bound.path:
            await stop_listening(self._bound.host, self._bound.port)
            closed = time.monotonic()
            quiet = _QUIET_SECONDS if gateway.last_call > began else _LOOK_SECONDS
            while time_to_admit() > 0 and time.monotonic() < min(
                max(gateway.last_call, closed) + quiet, closed + _LEAVING_SECONDS
            ):
                await asyncio.sleep(_LOOK_SECONDS)
        gateway.takes_calls = False

    async def _finish_calls(self) -> None:
        endpoint = self._endpoint
        while True:
            if endpoint.active:
                await endpoint.wait_until_idle(None)
            elif behind := [each.outbox for each in endpoint.connections if each.outbox.unread_bytes]:
                await behind[0].progress()  # Large results are still on their way out.
            elif self._gateway.in_flight:
                await self._gateway.idle.wait()
            else:
                break
        # A cut would lose the results that have been sent but have not arrived.
        await asyncio.gather(*[session.driver.wait_confirmed() for session in self._sessions.values()])
        if endpoint.active:
            await self._finish_calls()


@takes(ServeOptions)
def serve(service: Service | None, options: ServeOptions) -> Opening[Server]:
    """Opens a `Server` for `service`.

    A worker that allows code or listens beyond loopback needs a `token` (default: `AIORPC_TOKEN`) or client
    certificates, unless `insecure`. `peers` maps names to the addresses of the only workers that it dials,
    and `advertise` is where they reach this one. `threads` is how many plain handlers run at once.
    `profile_operators` lets a client's profile show torch's operators even if this worker allows no code.
    `tcp_port` is the port of the "tcp" lane; 0 picks one. After `max_connection_age` seconds, a client
    moves to a new stream, and loses nothing.

    `token` may be a dict of names to tokens, or the `Path` of a file that is read again when it changes.
    `access_log` is True or "json". Without `tracebacks`, only the worker's log has them.
    """
    if service is not None and not isinstance(service, Service):
        raise TypeError(f"serve() takes an aiorpc.Service, not {type(service).__name__}")
    return serve_catalog(catalog_of(service), options)


def serve_catalog(
    catalog: Catalog, options: ServeOptions, device_choice: devices.Choice | None = None
) -> Opening[Server]:
    if options.token and options.tls is None and not Address.parse(options.listen).is_loopback:
        warnings.warn(
            f"the worker on {Address.parse(options.listen)} takes its token unencrypted; give it TLS",
            stacklevel=4,
        )
    hooks.load()
    device_choice = device_choice or devices.Choice.here()

    async def open_server() -> Server:
        executor = Executor(options.threads or DEFAULT_THREADS, (options.limits or Limits()).max_threads)
        endpoint = Endpoint(loops.nearest(), RRef, options, service=catalog, executor=executor)
        endpoint.profile_operators = bool(options.profile_operators)
        endpoint.device_choice = device_choice
        endpoint.tracebacks = bool(options.tracebacks)
        if options.access_log:
            endpoint.on_answered.append(logs.AccessLog(as_json=options.access_log == "json"))
        for name, address in cast(Mapping[str, str], options.peers).items():
            add_peer(endpoint, name, address)
        server = Server(endpoint, options)
        await server._start()
        return server

    return Opening(open_server)


def endpoint_of(server: Server) -> Endpoint:
    return server._endpoint
