"""Named workers that meet through torch's store."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from aiorpc.client import Client
from aiorpc.cluster.activity import Activity
from aiorpc.cluster.membership import ControlService, Membership
from aiorpc.cluster.rendezvous import Rendezvous
from aiorpc.cluster.store import Place
from aiorpc.cluster.trust import Member, Trust, check_name, this_host
from aiorpc.concurrency.future import Future, failed, run_on
from aiorpc.concurrency.jobs import in_thread
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import (
    DeviceMap,
    ServeOptions,
    check_device_map,
    check_seconds,
    split_options,
)
from aiorpc.config.tokens import resolve_token
from aiorpc.errors import DeadlineExceeded, Disconnected
from aiorpc.runtime import devices, hooks
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.server import Server, endpoint_of, serve_catalog
from aiorpc.serving.service import Service

_MEETING_SECONDS = 600.0
_STRAGGLER_SECONDS = 5.0
_LONGEST_TEMP_PATH = 80  # A socket's whole path has to fit in 107 bytes.


class Group:
    """This process's place in a group. `group[name]` is a client of a member, which may be this one."""

    def __init__(self, server: Server, membership: Membership, cleanup: contextlib.AsyncExitStack) -> None:
        self._server = server
        self._membership = membership
        self._endpoint = endpoint_of(server)
        self._activity = Activity(self._endpoint)
        self._cleanup = cleanup
        self._grace: float | None = None
        self._hurry = asyncio.Event()
        self._lifetime = Lifetime(self._shut_down)

    def __repr__(self) -> str:
        return f"<aiorpc.Group: {self.name} among {', '.join(self.names)}>"

    def __getitem__(self, name: str) -> Client:
        try:
            return self._endpoint.peers[name]
        except KeyError:
            raise KeyError(f"the group has no member {name!r}; it has {', '.join(self.names)}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._membership.members

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self._membership.members)

    @property
    def name(self) -> str:
        """This member's name."""
        return self._membership.me.name

    @property
    def rank(self) -> int | None:
        return self._membership.me.rank

    @property
    def names(self) -> list[str]:
        """The names of all members, this one too, by rank."""
        members = list(self._membership.members.values())
        return [each.name for each in sorted(members, key=lambda m: (m.rank is None, m.rank, m.name))]

    def barrier(self) -> Future[None]:
        """Finishes when every member has called it. Fails with `Disconnected` if one dies or closes first."""
        if self._lifetime.closing:
            return failed(Disconnected("the group is closed"))

        return run_on(self._lifetime.loop, self._membership.barrier)

    def close(self, grace: float | None = None) -> Future[None]:
        """Leaves the group once the work is done, or after `grace` seconds. With 0 it leaves at once.

        In a group of fixed size it serves on until every living member is closing and no call is in flight
        among them, and then fails with `Disconnected` if a member died. In an open group it waits only for
        the calls to and from this member.
        """
        grace = check_seconds("grace", grace)
        if not self._lifetime.closing:
            self._grace = grace
        elif grace == 0 and not self._endpoint.closed:
            self._lifetime.loop.post(self._hurry.set)
        return self._lifetime.close()

    async def _shut_down(self) -> None:
        async with self._cleanup:
            if self._lifetime.abrupt or self._grace == 0:
                return
            work, hurry = asyncio.create_task(self._finish_work()), asyncio.create_task(self._hurry.wait())
            try:
                await asyncio.wait([work, hurry], timeout=self._grace, return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
                elif not hurry.done():
                    awaited = ", ".join(sorted(self._membership.awaited)) or "calls in flight"
                    raise DeadlineExceeded(f"{self.name} left after waiting {self._grace:g} s for {awaited}")
            finally:
                work.cancel()
                hurry.cancel()
                await asyncio.wait([work, hurry])

    async def _finish_work(self) -> None:
        membership = self._membership
        membership.attend_only("close")
        if membership.me.world_size is None:
            await self._activity.settle()
            await membership.leave()
            await self._server.close(None)
            return
        # A call can start another on a member that was idle a moment ago. So the work is over only after a
        # round in which no member has done anything since the round before.
        lost: dict[str, Disconnected] = {}
        await membership.gather("close", True, lost)
        while True:
            was_active = await self._activity.settle()
            if not any((await membership.gather("close", was_active, lost)).values()):
                break
        await self._server.close(_STRAGGLER_SECONDS)  # For handlers whose callers have given up.
        if lost:
            raise Disconnected("; ".join(map(str, lost.values())))


def rank_of(group: Group, name: str) -> int | None:
    member = group._membership.members.get(name)
    return None if member is None else member.rank


def also_wait_for(group: Group, work: Callable[[], Iterable[Future[Any]]]) -> None:
    """Makes a graceful close wait for work that is not a call."""
    group._activity.other_work = work


def _leave(group: Group, has_failed: bool) -> Future[Any]:
    if not has_failed and not group._lifetime.closing:
        return group.close()
    # A member that fails does not wait for the others, who may be waiting for it. Its error matters more
    # than that of the close, and whoever has called close() already has been told how it went.
    return group.close(0 if has_failed else None).then(Future.exception)


def join(
    name: str,
    service: Service | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str = "env://",
    **options: Any,
) -> Opening[Group]:
    """Starts a worker called `name`, and meets the rest of its `Group` through torch's store.

    With `env://`, `rank` and `world_size` default to what torchrun sets. Without a `world_size` the group is
    open: members come and go. `options` are those of `serve` and `connect`; `connect_timeout` bounds the
    wait for the others. Members allow code, so a group across hosts needs a token or `insecure=True`.
    """
    device_map = check_device_map(options.pop("device_map", None))
    place = Place.parse(init_method, rank, world_size)
    return join_at(place, name, service, {None: device_map}, options)


def join_at(
    place: Place,
    name: str,
    service: Service | None,
    device_maps: Mapping[Any, DeviceMap],
    options: dict[str, Any],
    prepare: Callable[[Endpoint], None] = lambda _: None,
) -> Opening[Group]:
    """Joins the group at `place`. `device_maps` is by member's name, with the one for all others under None.

    `prepare` gets the endpoint before any member can call it.
    """
    check_name(name)
    if service is not None and not isinstance(service, Service):
        raise TypeError(f"join() takes an aiorpc.Service, not {type(service).__name__}")
    options = {"allow_code": True, "insecure": os.environ.get("AIORPC_INSECURE") == "1", **options}
    timeout = check_seconds("connect_timeout", options.pop("connect_timeout", _MEETING_SECONDS))
    if "peers" in options:
        raise TypeError("join() has no option 'peers': they are the members of the group")
    options = split_options("join", options)[0]
    if not isinstance(options.get("token"), str | None):
        raise TypeError("the members of a group share one token, which is a string")
    token = resolve_token(options.get("token"))
    options["token"] = token or ""
    is_guarded = token or options["insecure"] or getattr(options.get("tls"), "verify_clients", False)
    trust = Trust(token, is_private=not is_guarded and "listen" not in options)
    place = dataclasses.replace(place, is_private=trust.is_private)

    hooks.load()
    device_choice = devices.Choice.here()

    async def open_group() -> Group:
        async with contextlib.AsyncExitStack() as cleanup:
            if trust.is_private:
                where: dict[str, Any] = {
                    "listen": f"unix:{_private_folder(cleanup)}/socket",
                    "insecure": True,
                }
            elif "listen" in options:
                where = {}
            else:
                listen, advertise = await in_thread(place.default_addresses)
                where = {"listen": listen, "advertise": options.get("advertise") or advertise}
            control = ControlService(service)
            server = await serve_catalog(
                control.catalog, ServeOptions(name=name, **options | where), device_choice
            )
            cleanup.push_async_callback(server.close, 0)
            prepare(endpoint_of(server))
            address = endpoint_of(server).identity.address
            me = Member(os.urandom(16).hex(), name, place.rank, place.world_size, address, this_host())
            me = me.signed(token)
            membership = Membership(me, server, Rendezvous(place, me, trust), trust, device_maps)
            cleanup.push_async_callback(membership.close)
            control.membership = membership
            await membership.enter(timeout)
            return Group(server, membership, cleanup.pop_all())

    return Opening(open_group, _leave)


def _private_folder(cleanup: contextlib.AsyncExitStack) -> str:
    parent = os.path.realpath(tempfile.gettempdir())
    if len(os.fsencode(parent)) > _LONGEST_TEMP_PATH:
        parent = os.path.realpath("/tmp")
    folder = tempfile.mkdtemp(prefix="aiorpc-", dir=parent)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
