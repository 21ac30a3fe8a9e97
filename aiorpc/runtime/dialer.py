"""The connection to one worker, made again when it is needed after a loss."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import DecodeError

from aiorpc.concurrency.future import Future, add_listener, run_on
from aiorpc.config import check_device_map, check_seconds
from aiorpc.errors import Disconnected, RpcError
from aiorpc.runtime import hooks
from aiorpc.runtime.connection import Connection, Host
from aiorpc.transport.drivers import DIALS_THROUGH_A_PROXY, ClientDriver, may_have_proxy
from aiorpc.transport.grpc_client import ClientStream, Refused, Starting, Target
from aiorpc.v1 import exchange_pb2 as pb

_ONE_ATTEMPT_SECONDS = 10.0
_STARTING_SECONDS = 0.1


class Dialer:
    def __init__(
        self,
        endpoint: Host,
        target: Target,
        *,
        name: str = "",
        connect_timeout: float | None = None,
        device_map: Mapping[Any, Any] | None = None,
    ) -> None:
        self.endpoint = endpoint
        self.name = name
        self.address = str(target.address)
        self.latest: Connection | None = None
        # For a spawned worker: waits until it runs, and returns a future of how it ends.
        self.await_process: Callable[[], Awaitable[Future[str]]] | None = None
        self._target = target
        self._connect_timeout = check_seconds("connect_timeout", connect_timeout)
        self._device_map = check_device_map(device_map)
        self._lock = threading.Lock()
        self._tasks: dict[asyncio.Task[None], Connection] = {}
        self._lost: Future[str] | None = None  # The fate of the process that an earlier connection lost.
        self._twin: Dialer | None = None
        self._closed = False

    @property
    def is_closed(self) -> bool:
        return self._closed

    def connection(self) -> Connection:
        """A connection that is open or opening, unless the dialer is closed. Any thread may ask."""
        connection = self.latest
        if connection is not None and not connection.closed and not connection.is_superseded:
            return connection
        with self._lock:
            latest = self.latest
            if latest is not None and not latest.closed and not latest.is_superseded:
                return latest
            if latest is not None and latest.cause is not None:
                self._lost = latest.fate
            connection = Connection(
                self.endpoint,
                is_client=True,
                label=f"{self.name} ({self.address})" if self.name else self.address,
                device_map=self._device_map,
                peer_allows_code=None if latest is None else latest.sending.allow_code,
            )
            connection.address, connection.dialer = self.address, weakref.ref(self)
            # Until the hello, this is all that a ref which is handed on can say of its owner.
            connection.refs.peer.name, connection.refs.peer.address = self.name, self.address
            self.latest = connection
        self.endpoint.loop.post(contextvars.Context().run, self._start, connection)
        return connection

    def twin(self, make_endpoint: Callable[[], Host]) -> Dialer:
        """A second dialer of the worker, on an endpoint of its own. Both are closed with this one."""
        with self._lock:
            if self._closed:
                raise self._closed_error()
            self._twin = self._twin or Dialer(
                make_endpoint(),
                self._target,
                name=self.name,
                connect_timeout=self._connect_timeout,
                device_map=self._device_map,
            )
            self._twin.await_process = self.await_process
            return self._twin

    def start_afresh(self) -> None:
        """The worker's process is ending, so further calls wait for a new connection."""
        for dialer in filter(None, (self, self._twin)):
            if dialer.latest is not None and dialer.latest.fate is not None:
                dialer.latest.is_superseded = True

    def has_lost(self, fate: Future[str]) -> bool:
        """Whether the spawned process with this fate has dropped out, and has not answered since."""
        if (latest := self.latest) is None or latest.peer is None:
            return self._lost is fate
        return latest.fate is fate and latest.cause is not None

    def leads_to(self, identity: pb.Identity) -> bool:
        latest = self.latest
        if identity.id and latest is not None and not latest.closed and latest.refs.peer.id:
            return latest.refs.peer.id == identity.id
        return bool(identity.address) and (identity.address == self.address or identity.name == self.name)

    async def close(self) -> None:
        await hooks.prepare_to_close([self.latest])
        with self._lock:
            self._closed, twin, self._twin = True, self._twin, None
        if twin is not None:
            await run_on(twin.endpoint.loop, twin.close_with_endpoint)
        for connection in filter(None, [self.latest, *self._tasks.values()]):
            connection.close(self._closed_error())
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def close_with_endpoint(self) -> None:
        await self.close()
        await self.endpoint.close(str(self._closed_error()))

    def _closed_error(self) -> Disconnected:
        return Disconnected(f"the client of {self.address} is closed")

    def _start(self, connection: Connection) -> None:
        if self._closed or self.endpoint.loop.raw.is_closed():
            connection.close(self._closed_error())
            return
        task = self.endpoint.loop.start_task(self._dial(connection))
        self._tasks[task] = connection
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(lambda _: connection.close(connection.reason))

    async def _dial(self, connection: Connection) -> None:
        seconds = _ONE_ATTEMPT_SECONDS if self._connect_timeout is None else self._connect_timeout
        # While gRPC waits for a worker, it keeps quiet about why each attempt fails.
        hint = "" if self._connect_timeout is None else "; a wrong TLS setting looks the same"
        timeout = Disconnected(f"no worker answered at {self.address} within {seconds:g} s{hint}")

        async def find() -> tuple[ClientStream, bool]:
            if self.await_process is not None:
                connection.follow(await self.await_process())
            timer = self.endpoint.loop.call_later(seconds, connection.close, timeout)
            add_listener(connection.opened, lambda _: timer.cancel())
            is_patient, has_answered = self._connect_timeout is not None, False
            while True:
                try:
                    return await self._find_worker()
                except Disconnected as error:
                    # When it is ready, it drops the connections that were made meanwhile.
                    has_answered |= isinstance(error, Starting)
                    if not (is_patient and has_answered):
                        raise
                await asyncio.sleep(_STARTING_SECONDS)

        finding = asyncio.create_task(find())
        add_listener(connection.ended, lambda _: finding.cancel())
        try:
            await asyncio.wait([finding])
        finally:
            finding.cancel()
        if finding.cancelled():
            return
        if isinstance(error := finding.exception(), RpcError):
            connection.end(Disconnected(str(error)) if isinstance(error, Refused) else error)
            return
        stream, is_draining = finding.result()
        driver = ClientDriver(connection.link, self._target, wants_tcp="tcp" in self.endpoint.lanes)
        if not is_draining:

            def on_draining(_: object) -> None:
                connection.is_superseded |= connection.link.switchboard.may_have_proxy

            add_listener(connection.peer_drains, on_draining)
        driver.carry(stream)
        await connection.run()

    async def _find_worker(self) -> tuple[ClientStream, bool]:
        """Also returns whether it is draining. Behind a proxy, it first looks for one that is not."""
        for dials_left in reversed(range(DIALS_THROUGH_A_PROXY)):
            stream = ClientStream(self._target, wait_for_ready=self._connect_timeout is not None)
            try:
                has_other_replicas, is_draining = self._read_greeting(await stream.peek())
            except BaseException:
                await stream.close()
                raise
            if not (is_draining and has_other_replicas and dials_left):
                break
            await stream.close()
        return stream, is_draining

    def _read_greeting(self, frame: bytes | None) -> tuple[bool, bool]:
        try:
            envelopes = pb.Frame.FromString(frame or b"").envelopes
        except DecodeError:
            return False, False  # The session says what is wrong.
        has_proxy = bool(envelopes) and may_have_proxy(self._target.address, envelopes[0].hello)
        return has_proxy, any(each.HasField("goodbye") for each in envelopes)
