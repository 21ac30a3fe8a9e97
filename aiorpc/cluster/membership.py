"""One member's view of who is in its group. All of it runs on the loop.

A group of fixed size needs the store only to meet. In an open group the store tells a newcomer who is there;
members learn of arrivals and departures from each other, and of deaths from their connections. So the group
outlives the store's host, and signs in again when there is a new one.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from aiorpc.client import Client, add_peer
from aiorpc.cluster.peer import CONTROL, Peer
from aiorpc.cluster.rendezvous import Rendezvous
from aiorpc.cluster.trust import Member, Trust
from aiorpc.config import DeviceMap, Shared
from aiorpc.config.addresses import Address
from aiorpc.errors import Disconnected, LimitExceeded, RpcError
from aiorpc.rref import RRef
from aiorpc.runtime.dialer import Dialer
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.server import Server, endpoint_of
from aiorpc.serving.service import Service, catalog_of
from aiorpc.transport.grpc_client import Target

logger = logging.getLogger("aiorpc")

_WATCH_SECONDS = 0.25
_FAREWELL_SECONDS = 2.0
MAX_OPEN_BARRIERS = 1024


class ControlService:
    """The user's service with one more name, which answers the other members."""

    membership: Membership

    def __init__(self, service: Service | None) -> None:
        own = Service()
        own.expose(self._answer, name=CONTROL)
        self.catalog = catalog_of(service).extended_by(catalog_of(own))

    async def _answer(self, sender: str, what: str, *details: Any) -> Any:
        return await self.membership.answer(sender, what, *details)


class Membership:
    def __init__(
        self,
        me: Member,
        server: Server,
        rendezvous: Rendezvous,
        trust: Trust,
        device_maps: Mapping[Any, DeviceMap],
    ) -> None:
        self.me = me
        self.members: dict[str, Member] = {}
        self.awaited: set[str] = set()  # Who has not come to the latest meeting.
        self._server = server
        self._rendezvous = rendezvous
        self._trust = trust
        self._device_maps = device_maps
        self._peers: dict[str, Peer] = {}
        self._dropped: list[Dialer] = []
        self._known = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._has_left = False
        # Connections of their own keep the group's messages from counting as work, or queueing behind it.
        endpoint = self._endpoint = endpoint_of(server)
        options = Shared(token="", allow_code=endpoint.allow_code, limits=endpoint.limits, lanes=("grpc",))
        self._control = Endpoint(endpoint.loop, RRef, options)

    async def enter(self, timeout: float | None) -> None:
        self._add(self.me)
        members = await self._rendezvous.meet(timeout)
        for member in members:
            self._add(member)
        self._known.set()
        if self.me.world_size is None:
            await asyncio.gather(*map(self._greet, list(self._peers.values())))
            self._watcher = asyncio.create_task(self._watch())
        else:
            await self.gather("join", None)

    async def gather(
        self, topic: str, value: Any, lost: dict[str, Disconnected] | None = None
    ) -> dict[str, Any]:
        """Every member's value, by name. Members that are gone go into `lost` or, without it, raise."""
        values = {self.me.name: value}
        peers = [each for each in self._peers.values() if each.member.name not in (lost or ())]
        awaited = self.awaited = {each.member.name for each in peers}

        async def meet(peer: Peer) -> None:
            name = peer.member.name
            try:
                values[name] = await peer.meet(topic, value)
            except Disconnected as error:
                if lost is None:
                    raise
                lost[name] = error
            awaited.discard(name)

        tasks = [asyncio.create_task(meet(each)) for each in peers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return values

    async def barrier(self) -> None:
        for peer in self._peers.values():
            if peer.barriers_behind >= MAX_OPEN_BARRIERS:
                raise LimitExceeded(
                    f"{peer.member.name} has yet to come to {MAX_OPEN_BARRIERS} earlier barriers"
                )
        await self.gather("barrier", None)

    def attend_only(self, topic: str) -> None:
        for peer in self._peers.values():
            peer.attend_only(topic)

    async def answer(self, sender: str, what: str, *details: Any) -> Any:
        await self._known.wait()
        if what == "hello":
            member = Member(**details[0])
            if self._has_left or self.me.world_size is not None:
                raise Disconnected(f"{self.me.name} takes no new members")
            if objection := self._trust.objection(self.me, member):
                raise objection
            if details[1] != self.me.id:
                raise Disconnected(f"another member has taken over the address of {self.me.name}")
            return self._add(member)
        peer = self._peers.get(sender)
        if what == "goodbye":
            return self._drop(peer) if peer else None
        if peer is None:
            raise Disconnected(f"{self.me.name} does not count the caller among its group")
        return await peer.on_meet(*details)

    async def leave(self) -> None:
        if self._has_left:
            return
        self._has_left = True
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        await self._rendezvous.close()
        if self.me.world_size is None:
            farewells = (
                asyncio.wait_for(each.tell("goodbye"), _FAREWELL_SECONDS) for each in self._peers.values()
            )
            await asyncio.gather(*farewells, return_exceptions=True)

    async def close(self) -> None:
        try:
            await self.leave()
        finally:
            await self._control.close("the group is closed")
            await asyncio.gather(*(dialer.close() for dialer in self._dropped))

    def _add(self, member: Member) -> None:
        earlier = self.members.get(member.name)
        if earlier == member:
            return
        if earlier == self.me:
            raise RuntimeError(member.clash_with(earlier))
        if earlier is not None:
            self._drop(self._peers[earlier.id])
        server, name = self._server, member.name
        is_me = member == self.me
        address = server.address if is_me and _is_dialable(server.address) else member.address
        add_peer(
            self._endpoint, name, address, device_map=self._device_maps.get(name, self._device_maps.get(None))
        )
        self.members[name] = member
        if not is_me:
            dialer = self._control.dialers[name] = self._control_dialer(member)
            self._peers[member.id] = Peer(self.me, member, Client(dialer))

    def _control_dialer(self, member: Member) -> Dialer:
        return Dialer(self._control, Target(member.address, self._endpoint.options), name=member.name)

    def _drop(self, peer: Peer) -> None:
        """Removes a member. Its connections stay, since one that is leaving still finishes its calls."""
        if self._peers.pop(peer.member.id, None) is None:
            return
        name, endpoint = peer.member.name, self._endpoint
        del self.members[name], endpoint.peers[name]
        dialers = [*self._dropped, endpoint.dialers.pop(name), self._control.dialers.pop(name)]
        self._dropped = [each for each in dialers if each.latest is not None and not each.latest.closed]

    async def _greet(self, peer: Peer) -> None:
        try:
            await peer.greet()
        except RpcError:
            self._drop(peer)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                await self._look_around()
            except RuntimeError as error:
                logger.debug("%s cannot sign in again: %s", self.me.name, error)

    async def _look_around(self) -> None:
        listed = await self._rendezvous.attend() or []
        for member in listed:
            if member.name not in self.members and not self._trust.objection(self.me, member):
                await self._reconsider(member)
        # A greeting reconnects, which finds a death, and makes this member known to one that had lost it.
        dialers = self._control.dialers
        cut_off = [each for each in self._peers.values() if not _is_connected(dialers[each.member.name])]
        await asyncio.gather(*map(self._greet, cut_off))

    async def _reconsider(self, member: Member) -> None:
        """A member that is on the member list but not known here is dead, or was out of reach for a while."""
        dialer = self._control_dialer(member)
        try:
            await Peer(self.me, member, Client(dialer)).greet()
        except RpcError:
            await self._rendezvous.strike(member)
        else:
            if member.name not in self.members:
                self._add(member)
        finally:
            await dialer.close()


def _is_connected(dialer: Dialer) -> bool:
    return dialer.latest is not None and not dialer.latest.closed


def _is_dialable(address: str) -> bool:
    return not Address.parse(address).is_wildcard
