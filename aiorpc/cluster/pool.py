"""Calls spread over replicas of one service."""

from __future__ import annotations

import contextvars
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from aiorpc import lazy
from aiorpc.client import Function, call_options_of, loop_of_client
from aiorpc.cluster.balancer import Balancer
from aiorpc.cluster.discovery import Addresses, Discovery, Replicas
from aiorpc.cluster.failover import FailoverCall, FailoverStream
from aiorpc.cluster.mapping import Results, Workforce
from aiorpc.cluster.seeding import Seeding
from aiorpc.concurrency import loops, modes
from aiorpc.concurrency.future import Future, run_on
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import PoolOptions, takes
from aiorpc.lazy import has_torch
from aiorpc.rref import RRef
from aiorpc.runtime import hooks
from aiorpc.runtime.catalog import is_async
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.runtime.outgoing import check_function
from aiorpc.runtime.scope import DEFAULT_OPTIONS, UNCHANGED, CallOptions
from aiorpc.runtime.stream import Stream
from aiorpc.transport import grpc_setup

_compiled = lazy.module("aiorpc._torch.compiled")


class Pool:
    """Sends each call to the least-loaded live replica, from any thread. Get one from `pool`.

    A call moves to another replica only if it is certain not to have run.

    For that it keeps a copy of the arguments until it ends, but none of a script's variables: if one has been
    changed in place meanwhile, the call fails instead of moving. A timeout covers all attempts.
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
        return FailoverCall(self._balancer).invoke(fn, args, kwargs, self._options)

    def stream(self, fn: Function, /, *args: Any, **kwargs: Any) -> Stream[Any]:
        """Like `Client.stream`. Once its generator has started, a stream stays with its replica."""
        check_function(fn)
        call = FailoverStream(self._balancer)
        call.invoke(fn, args, kwargs, self._options)
        return Stream(call)

    def map(
        self,
        fn: Function,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        retries: int = 0,
        concurrency: int = 2,
    ) -> Results[Any]:
        """The results of `fn(item)`, in order. It reads `items` lazily, a bounded way ahead.

        An item whose worker dies runs again, up to `retries` times. An error of `fn` is never retried, and
        ends the iteration at its item. Each worker has `concurrency` calls at a time. All items
        run with the grad mode, autocast and context of this call.
        """
        check_function(fn)
        for name, count, least in (("retries", retries, 0), ("concurrency", concurrency, 1)):
            if type(count) is not int or count < least:
                raise ValueError(f"{name} is an int of at least {least}, not {count!r}")
        balancer, is_plain_code = self._balancer, not isinstance(fn, str) and not is_async(fn)
        own_modes, context = modes.current(), contextvars.copy_context()
        seeding = None if isinstance(fn, str) else Seeding(fn, len(balancer.replicas) > 1 or retries > 0)

        def start(function: Function, args: tuple[Any, ...], may_renew: bool) -> FailoverCall:
            call, readers_modes = FailoverCall(balancer, retries, may_renew), own_modes.install()
            try:
                context.run(call.invoke, function, args, {}, self._options)
            finally:
                readers_modes.impose()
            return call

        def can_share_calls() -> bool:
            opened = filter(None, (each.connection for each in balancer.replicas))
            return is_plain_code and all(each.keeps_code and each.allow_code for each in opened)

        workforce = Workforce(self._lifetime.loop, start, balancer.live_connections, can_share_calls, seeding)
        return Results(workforce, fn, items, concurrency)

    def with_options(
        self,
        *,
        timeout: float | None = UNCHANGED,
        grad: bool | None = UNCHANGED,
        metadata: Mapping[str, str] | None = UNCHANGED,
    ) -> Pool:
        """Like `Client.with_options`. The timeout covers all of a call's attempts."""
        return Pool(self._discovery, self._lifetime, self._options.changed(timeout, grad, metadata))

    def update(self, addresses: Replicas) -> Future[None]:
        """Makes these the pool's addresses. Replicas that are left out finish their calls first.

        If none of them is live, it fails and the pool stays as it was.

        A replica's connection is closed after its last call, which ends the refs and graphs that were left
        there.
        """
        wanted = Addresses("update", addresses, self._balancer.options)
        return contextvars.Context().run(run_on, self._lifetime.loop, lambda: self._discovery.use(wanted))

    def close(self) -> Future[None]:
        """Ends the connections that it has opened. Calls in flight fail with `Disconnected`."""
        return self._lifetime.close()


@takes(PoolOptions)
def pool(addresses: Replicas, options: PoolOptions) -> Opening[Pool]:
    """Opens a `Pool` of the workers at `addresses`, of which one must be up. The options are `connect`'s.

    The others are dialled until they answer. While none is live, a call waits `connect_timeout` seconds
    for one; without that, a second and at least one more dial of each.

    In place of addresses it takes `Workers`, a `Group` or clients, whose connections it uses and leaves open.

    "dns:///name:port" stands for every address of the name, as they change. `connections` is how many are
    opened to each address, so that a proxy leads to several replicas.
    """
    wanted = Addresses("pool", addresses, options)
    hooks.load()
    if has_torch():
        _compiled.keep_out_of(Pool, Results)

    async def open_pool() -> Pool:
        grpc_setup.claim()
        discovery = Discovery(Balancer(Endpoint(loops.nearest(), RRef, options), options))
        try:
            await discovery.use(wanted)
        except BaseException:
            await discovery.close()
            raise
        inherited = set(map(call_options_of, wanted.clients))
        return Pool(
            discovery, Lifetime(discovery.close), inherited.pop() if len(inherited) == 1 else DEFAULT_OPTIONS
        )

    async def open_beside_clients() -> Pool:
        if all(loop_of_client(each) is loops.nearest() for each in wanted.clients):
            return await open_pool()
        return await run_on(loops.background(), open_pool)

    return Opening(open_beside_clients)
