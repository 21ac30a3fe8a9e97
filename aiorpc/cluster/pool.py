"""Calls spread over replicas of one service."""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Iterable
from typing import Any

from aiorpc.client import Function
from aiorpc.cluster.balancer import Balancer
from aiorpc.cluster.discovery import Addresses, Discovery
from aiorpc.cluster.replica import Replica
from aiorpc.codec.failures import Failed
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, add_listener, copy_outcome, has_failed, run_on
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import PoolOptions, takes
from aiorpc.errors import Disconnected, Overloaded, RpcError, without_frames
from aiorpc.protocol.message import NOTHING
from aiorpc.rref import RRef
from aiorpc.runtime import hooks
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.outgoing import Call, check_function
from aiorpc.runtime.scope import DEFAULT_OPTIONS, UNCHANGED, CallOptions
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.runtime.teaching import Syllabus
from aiorpc.transport import grpc_setup


class Pool:
    """Sends each call to the least-loaded live replica, from any thread. Get one from `pool`.

    A call moves to another replica only if it is certain not to have run.
    """

    def __init__(
        self, discovery: Discovery, lifetime: Lifetime, options: CallOptions = DEFAULT_OPTIONS
    ) -> None:
        self._discovery = discovery
        self._balancer = discovery.balancer
        self._lifetime = lifetime
        self._options = options

    def __repr__(self) -> str:
        return (
            f"<aiorpc.Pool of {', '.join(dict.fromkeys(each.address for each in self._balancer.replicas))}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("a Pool cannot be sent or saved")

    @property
    def live(self) -> list[str]:
        """The addresses of the replicas that are taking calls now."""
        return list(dict.fromkeys(each.address for each in self._balancer.replicas if each.is_live))

    def call(self, fn: Function, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `Client.call`."""
        check_function(fn)
        return _MovingCall(self._balancer).invoke(fn, args, kwargs, self._options)

    def stream(self, fn: Function, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Like `Client.stream`. Once its generator has started, a stream stays with its replica."""
        check_function(fn)
        call = _MovingStream(self._balancer)
        call.invoke(fn, args, kwargs, self._options)
        return Stream(call)

    def with_options(self, *, timeout: float | None = UNCHANGED, grad: bool | None = UNCHANGED) -> Pool:
        """Like `Client.with_options`. The timeout covers all of a call's attempts."""
        return Pool(self._discovery, self._lifetime, self._options.changed(timeout, grad))

    def update(self, addresses: Iterable[str]) -> Future[None]:
        """Makes these the pool's addresses. Replicas that are left out finish their calls first.

        If none of them is live, it fails and the pool stays as it was.
        """
        wanted = Addresses("update", addresses, self._balancer.options)
        return contextvars.Context().run(run_on, self._lifetime.loop, lambda: self._discovery.use(wanted))

    def close(self) -> Future[None]:
        """Ends every connection. Calls in flight fail with `Disconnected`."""
        return self._lifetime.close()


@takes(PoolOptions)
def pool(addresses: Iterable[str], options: PoolOptions) -> Opening[Pool]:
    """Opens a `Pool` of the workers at `addresses`, of which one must be up. The options are `connect`'s.

    The others are dialled until they answer. While none is live, a call waits `connect_timeout` seconds
    for one; without that, a second and at least one more dial of each.

    "dns:///name:port" stands for every address of the name, as they change. `connections` is how many are
    opened to each address, so that a proxy leads to several replicas.
    """
    wanted = Addresses("pool", addresses, options)
    hooks.load()

    async def open_pool() -> Pool:
        grpc_setup.claim()
        discovery = Discovery(Balancer(Endpoint(loops.nearest(), RRef, options), options))
        try:
            await discovery.use(wanted)
        except BaseException:
            await discovery.close()
            raise
        return Pool(discovery, Lifetime(discovery.close))

    return Opening(open_pool)


class _MovingCall(Call):
    """Keeps its snapshot until it ends. It has one future, deadline and autograd node wherever it goes."""

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._replica = balancer.choose_any()
        self._snapshot = NOTHING
        self._syllabus: Syllabus | None = None
        self._turned_away: RpcError | None = None
        self._tried: list[Connection] = []
        self._search: Future[Replica] | None = None
        assert self._replica.connection is not None
        super().__init__(self._replica.connection, {})
        # A block of shared memory would become the first replica's.
        self.sending = dataclasses.replace(self.sending, allocate=self.connection.link.chunks.allocate)

    # On the calling thread.

    def on_taught(self, syllabus: Syllabus) -> None:
        self._syllabus = syllabus

    def send(self) -> Future[Any]:
        self._snapshot = self.message
        for buffer in self.message.buffers:
            buffer.borrowed = True
        self._replica.calls.add(self.future)
        add_listener(self.future, self._on_end)
        return super().send()

    # On any thread.

    def _on_end(self, future: Future[Any]) -> None:
        self._replica.forget(future)
        self._snapshot, self._syllabus = NOTHING, None
        if self._search is not None:
            self.connection.loop.post(self._search.cancel)

    # On the loop.

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Failed):
            error = self.error_for(error.failure)
        was_turned_away = isinstance(error, Disconnected | Overloaded) or self.connection.closed
        if was_turned_away and isinstance(error, RpcError) and not error.maybe_ran:
            self.answered, self.is_queued, self.is_sent = True, False, False
            self._tried.append(self.connection)
            # Later, because the connection still has the call in its table, under its present number.
            self.connection.loop.post_later(self._look_further, error)
        else:
            super().fail(error)

    def _look_further(self, error: RpcError) -> None:
        self._replica.forget(self.future)
        self._turned_away = error
        if self.future.done():
            return
        if isinstance(error, Overloaded) and self._balancer.choose(self._tried) is None:
            super().fail(error)
            return
        self._search = self._balancer.find(self._tried)
        add_listener(self._search, self._move)

    def _move(self, found: Future[Replica]) -> None:
        self._search = None
        if has_failed(found):
            copy_outcome(found, self.future)
            return
        replica = self._replica = found.value()
        connection, self.message = replica.connection, self._snapshot
        assert connection is not None
        if self._syllabus is not None and not self._teach_again(self._syllabus, connection):
            return
        replica.calls.add(self.future)
        if self.future.done():  # Checked last, since another thread may cancel at any moment.
            replica.forget(self.future)
            return
        self.connection, self.number, self.answered = connection, connection.refs.next_number(), False
        connection.sent.add(self)
        if self.message.filled is not None:
            add_listener(
                self.message.filled, lambda _: connection.loop.post_later(connection.sent.send_backlog)
            )

    def _teach_again(self, syllabus: Syllabus, connection: Connection) -> bool:
        """If the code has changed in place since the call was made, there is no snapshot to move."""
        assert self._turned_away is not None
        if not connection.keeps_code:
            self._tried.append(connection)
            self._look_further(self._turned_away)
            return False
        try:
            if not syllabus.is_still_true():
                raise self._turned_away
            self.message = dataclasses.replace(self.message)
            syllabus.teach(connection, self.message)
        except Exception as error:
            super().fail(without_frames(error))
            return False
        return True


class _MovingStream(_MovingCall, StreamCall):
    pass
