"""Calls spread over replicas of one service."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from aiorpc import codec, loops
from aiorpc.client import Function
from aiorpc.cluster.balancer import Balancer
from aiorpc.cluster.replica import Replica
from aiorpc.codec.failures import Failed
from aiorpc.errors import Disconnected, Overloaded, RpcError
from aiorpc.future import Future
from aiorpc.limits import Limits
from aiorpc.opening import Lifetime, Opening
from aiorpc.rref import RRef
from aiorpc.runtime.call import Call, check_function
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.dialer import DeviceMap, Dialer
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.message import NOTHING
from aiorpc.runtime.scope import DEFAULT_OPTIONS, UNCHANGED, CallOptions, check_seconds
from aiorpc.runtime.stream import Stream, StreamCall
from aiorpc.tls import Tls
from aiorpc.transport import grpc_setup
from aiorpc.transport.grpc_client import Target

_FOR_EVER = 1e9


class Pool:
    """Sends each call to the least-loaded live replica, from any thread. Get one from `pool`.

    A call moves to another replica only if it is certain not to have run.
    """

    def __init__(
        self, balancer: Balancer, lifetime: Lifetime, options: CallOptions = DEFAULT_OPTIONS
    ) -> None:
        self._balancer = balancer
        self._lifetime = lifetime
        self._options = options

    def __repr__(self) -> str:
        return f"<aiorpc.Pool of {', '.join(each.address for each in self._balancer.replicas)}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Pool cannot be sent or saved")

    @property
    def live(self) -> list[str]:
        """The addresses of the replicas that are taking calls now."""
        return [each.address for each in self._balancer.replicas if each.is_live]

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
        return Pool(self._balancer, self._lifetime, self._options.changed(timeout, grad))

    def close(self) -> Future[None]:
        """Ends every connection. Calls in flight fail with `Disconnected`."""
        return self._lifetime.close()


def pool(
    addresses: Iterable[str],
    *,
    token: str | None = None,
    tls: Tls | None = None,
    allow_code: bool = False,
    connect_timeout: float | None = None,
    limits: Limits | None = None,
    lanes: Iterable[str] | None = None,
    device_map: DeviceMap | None = None,
) -> Opening[Pool]:
    """Opens a `Pool` of the workers at `addresses`, of which one must be up. The options are `connect`'s.

    The others are dialled until they answer. While none is live, a call waits `connect_timeout` seconds
    for one; without that, a second and at least one more dial of each.
    """
    if isinstance(addresses, str):
        raise TypeError(f"pool() takes a list of addresses, such as {addresses.split(',')!r}")
    patience = check_seconds("connect_timeout", connect_timeout)
    if connect_timeout is not None and patience is None:
        patience = _FOR_EVER
    settings = limits if isinstance(limits, Limits) else Limits()
    targets = [Target(address, token=token, tls=tls, limits=settings) for address in addresses]
    if not targets:
        raise ValueError("pool() needs at least one address")

    async def open_pool() -> Pool:
        grpc_setup.claim()
        endpoint = Endpoint(loops.nearest(), RRef, allow_code=allow_code, limits=limits, lanes=lanes)
        for target in targets:
            endpoint.dialers[str(target.address)] = Dialer(endpoint, target, device_map=device_map)
        balancer = Balancer(endpoint, endpoint.dialers.values(), patience)
        try:
            await balancer.open()
        except BaseException:
            await balancer.close()
            raise
        return Pool(balancer, Lifetime(balancer.close))

    return Opening(open_pool)


class _MovingCall(Call):
    """Keeps its snapshot until it ends. It has one future, deadline and autograd node wherever it goes."""

    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._replica = balancer.choose_any()
        self._snapshot = NOTHING
        self._tried: list[Connection] = []
        self._search: Future[Replica] | None = None
        assert self._replica.connection is not None
        super().__init__(self._replica.connection, {})

    # On the calling thread.

    def sending(self) -> codec.Options:
        # A block of shared memory would become the first replica's.
        return dataclasses.replace(self.connection.sending, allocate=self.connection.lanes.private.allocate)

    def start(self) -> Future[Any]:
        self._snapshot = self.message
        for buffer in self.message.buffers:
            buffer.borrowed = True
        self._replica.calls.add(self.future)
        self.future._listen(self._on_end)
        return super().start()

    # On any thread.

    def _on_end(self, future: Future[Any]) -> None:
        self._replica.calls.discard(future)
        self._snapshot = NOTHING
        if self._search is not None:
            self.connection.home.post(self._search.cancel)

    # On the loop.

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Failed):
            error = self.error_for(error.failure)
        was_turned_away = isinstance(error, Disconnected | Overloaded) or self.connection.closed
        if was_turned_away and isinstance(error, RpcError) and not error.maybe_ran:
            self.answered, self.parcel = True, None
            self._tried.append(self.connection)
            # Later, because the connection still has the call in its table, under its present number.
            self.connection.home.post_later(self._look_further, error)
        else:
            super().fail(error)

    def _look_further(self, error: RpcError) -> None:
        self._replica.calls.discard(self.future)
        if self.future.done():
            return
        if isinstance(error, Overloaded) and self._balancer.choose(self._tried) is None:
            super().fail(error)
            return
        if self._timer is None:
            self.start_timer()
        self._search = self._balancer.find(self._tried)
        self._search._listen(self._move)

    def _move(self, found: Future[Replica]) -> None:
        self._search = None
        if found._has_failed():
            found._copy_to(self.future)
            return
        replica = self._replica = found.value()
        connection, self.message = replica.connection, self._snapshot
        assert connection is not None
        replica.calls.add(self.future)
        if self.future.done():  # Checked last, since another thread may cancel at any moment.
            replica.calls.discard(self.future)
            return
        if self._timer is not None:
            self._timer.cancel()
        self.connection, self.number, self.answered = connection, connection.route.next_number(), False
        connection.calls.admit(self)


class _MovingStream(_MovingCall, StreamCall):
    pass
