"""Which addresses a pool has: those that it was given, and those that its DNS names have now."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import itertools
import logging
import socket
import time
from collections.abc import Iterable

from aiorpc.client import Client, dialer_of, loop_of_client, twin_in_background
from aiorpc.cluster.balancer import Balancer
from aiorpc.cluster.join import Group
from aiorpc.concurrency import loops
from aiorpc.concurrency.jobs import in_thread
from aiorpc.concurrency.loops import Loop
from aiorpc.config import PoolOptions
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, RpcError
from aiorpc.runtime.dialer import Dialer
from aiorpc.transport.grpc_client import Target

logger = logging.getLogger("aiorpc")

LOOKUP_SECONDS = 5.0

_DNS = "dns:///"
_FIRST_LOOKUP_PAUSE = 0.25


Replicas = Iterable[str | Client] | Group


class Addresses:
    """Making one checks them, and the credentials."""

    def __init__(self, function: str, given: Replicas, options: PoolOptions) -> None:
        if isinstance(given, str) and not given.strip().startswith(_DNS):
            raise TypeError(f"{function}() takes a list of addresses, such as {given.split(',')!r}")
        if isinstance(given, Client):
            raise TypeError(f"{function}() takes a list of clients, not one")
        self._options = options
        self.clients: list[Client] = []
        self._borrowed: list[Dialer] = []
        self._fixed: list[Target] = []
        self.names: dict[Address, list[Target]] = {}  # With the latest answer for each.
        if isinstance(given, Group):
            given = [given[name] for name in given]
        for text in [given] if isinstance(given, str) else given:
            if isinstance(text, Client):
                self.clients.append(text)
            elif isinstance(text, str) and text.strip().startswith(_DNS):
                name = Target(text.strip().removeprefix(_DNS), options).address
                if name.path:
                    raise ValueError(f"address {text!r} needs a name and a port, such as dns:///workers:7070")
                self.names[name] = []
            else:
                self._fixed.append(Target(text, options))
        if not (self._fixed or self.names or self.clients):
            raise ValueError(f"{function}() needs at least one address")

    def borrow_on(self, loop: Loop) -> None:
        """A pool's calls all run on one loop. The background one can reach a client of any other."""
        if loop is not loops.background() and any(loop_of_client(each) is not loop for each in self.clients):
            raise ValueError("these clients belong to another event loop than the pool does")
        on_loop = (
            each if loop_of_client(each) is loop else twin_in_background(each) for each in self.clients
        )
        self._borrowed = list(map(dialer_of, on_loop))

    async def look_up(self) -> list[Target | Dialer]:
        """A name that cannot be looked up keeps its last addresses. Raises if there are none at all."""
        answers = await asyncio.gather(*map(self._targets_of, self.names), return_exceptions=True)
        problems = []
        for name, answer in zip(self.names, answers, strict=True):
            if isinstance(answer, OSError):
                problems.append(f"cannot look up {name.host}: {answer.strerror}")
            elif isinstance(answer, BaseException):
                raise answer
            else:
                self.names[name] = answer
        targets: list[Target | Dialer] = list(
            itertools.chain(self._fixed, self._borrowed, *self.names.values())
        )
        if not targets:
            raise Disconnected("; ".join(problems))
        return targets

    async def _targets_of(self, name: Address) -> list[Target]:
        options = self._options
        if options.tls is not None:  # The certificate is the name's, whatever address it leads to.
            options = dataclasses.replace(
                options,
                tls=dataclasses.replace(options.tls, server_name=options.tls.server_name or name.host),
            )
        known = {str(target.address): target for target in self.names[name]}
        found = await in_thread(
            lambda: socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM), "aiorpc-dns"
        )
        addresses = sorted({str(Address(str(where[0]), name.port)) for *_, where in found})
        return [known.get(address) or Target(address, options) for address in addresses]


class Discovery:
    """Keeps a balancer's replicas in step with its addresses. All of it runs on the loop."""

    def __init__(self, balancer: Balancer) -> None:
        self.balancer = balancer
        self._changing = asyncio.Lock()
        self._following: asyncio.Task[None] | None = None

    async def use(self, addresses: Addresses) -> None:
        """Returns once the replicas that are left out are closed. If it raises, nothing has changed."""
        addresses.borrow_on(self.balancer.endpoint.loop)
        async with self._changing:
            retired = await self.balancer.use(await self._first_lookup(addresses))
            self._stop_following()
            if addresses.names and not self.balancer.endpoint.closed:
                self._following = contextvars.Context().run(
                    self.balancer.endpoint.loop.start_task, self._follow(addresses)
                )
        await retired

    async def close(self) -> None:
        following = self._following
        self._stop_following()
        await self.balancer.close()
        if following is not None:
            await asyncio.wait([following])

    def _stop_following(self) -> None:
        if self._following is not None:
            self._following.cancel()
        self._following = None

    async def _first_lookup(self, addresses: Addresses) -> list[Target | Dialer]:
        deadline = time.monotonic() + (self.balancer.options.connect_timeout or 0)
        while True:
            try:
                return await addresses.look_up()
            except Disconnected:
                if time.monotonic() >= deadline or self.balancer.endpoint.closed:
                    raise
            await asyncio.sleep(_FIRST_LOOKUP_PAUSE)

    async def _follow(self, addresses: Addresses) -> None:
        while True:
            await asyncio.sleep(LOOKUP_SECONDS)  # DNS tells nobody of a change.
            try:
                targets = await addresses.look_up()
                if {str(each.address) for each in targets} != {
                    each.address for each in self.balancer.replicas
                }:
                    async with self._changing:
                        await self.balancer.use(targets, is_patient=False)
            except (RpcError, OSError, ValueError) as error:
                logger.info("the pool keeps its addresses: %s", error)
