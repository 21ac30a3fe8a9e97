"""Workers on this machine."""

from __future__ import annotations

import asyncio
import io
import operator
import secrets
import sys
from collections.abc import Mapping, Sequence
from typing import Any, overload

import cloudpickle

from aiorpc.client import Client, add_peer
from aiorpc.cluster.launch import Launcher, Process, Role
from aiorpc.cluster.supervisor import Supervisor
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import ConnectOptions, split_options
from aiorpc.rref import RRef
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.serving.service import Service
from aiorpc.transport import grpc_setup

Environment = Mapping[str, str]


class Workers(Sequence[Client]):
    """A client for each of the workers that `spawn` started. They are named worker0, worker1 and so on."""

    def __init__(self, clients: list[Client], supervisors: list[Supervisor], lifetime: Lifetime) -> None:
        self._clients = clients
        self._supervisors = supervisors
        self._lifetime = lifetime

    def __repr__(self) -> str:
        return f"<aiorpc.Workers: {', '.join(client.address for client in self)}>"

    def __len__(self) -> int:
        return len(self._clients)

    @overload
    def __getitem__(self, index: int) -> Client: ...

    @overload
    def __getitem__(self, index: slice) -> list[Client]: ...

    def __getitem__(self, index: int | slice) -> Client | list[Client]:
        return self._clients[index]

    @property
    def exit_codes(self) -> list[int | None]:
        """Each worker's exit code: None while it runs, and minus the signal's number if a signal ended it."""
        return [each.process.exit_code() for each in self._supervisors]

    def restart(self, index: int) -> Future[None]:
        """Ends a worker's process, if it still runs, and starts another. The old one's refs are lost.

        Its `Client` and its name among its peers then reach the new one. The client's calls wait for that.

        The old one's calls get two seconds. The new one is never forked, so its `service` has to be
        picklable.
        """
        return self._supervisors[operator.index(index)].restart()

    def close(self) -> Future[None]:
        """Closes the clients, and waits for the workers to end."""
        return self._lifetime.close()


def spawn(
    n: int,
    service: str | Service | None = None,
    *,
    start_method: str = "spawn",
    env: Environment | Sequence[Environment] | None = None,
    max_restarts: int = 0,
    **options: Any,
) -> Opening[Workers]:
    """Starts `n` local workers that accept any callable and are each other's peers.

    `service` is "module:attr" or a `Service`; `options` are those of `serve` and `connect`. The workers
    share a random token, end with this process, and survive each other.

    `env` adds to the environment of all, or of each. One that dies is started again, `max_restarts` times.

    Ctrl-C is left to this process. If `sys.stdout` has been replaced, as in a notebook, their prints go
    there. A worker that has closed waits two seconds for its handlers' threads and children.
    """
    if type(n) is not int or n < 1:
        raise ValueError(f"spawn() needs a positive number of workers, not {n!r}")
    if not isinstance(service, str | Service | None):
        raise TypeError(f"spawn() takes 'module:attr' or an aiorpc.Service, not {type(service).__name__}")
    if start_method not in ("spawn", "fork"):
        raise ValueError(f"start_method is 'spawn' or 'fork', not {start_method!r}")
    if type(max_restarts) is not int or max_restarts < 0:
        raise ValueError(f"max_restarts is a count, not {max_restarts!r}")
    if taken := options.keys() & {"name", "advertise"}:
        raise TypeError(
            f"spawn() has no option {min(taken)!r}: it names its workers, and finds their addresses"
        )
    options = {"allow_code": True, **options, "token": options.get("token") or secrets.token_urlsafe(32)}
    serving, connecting = split_options("spawn", options)
    dialling, launcher = ConnectOptions(**connecting), Launcher(service, n)
    roles = [
        Role({**serving, "name": f"worker{index}"}, own) for index, own in enumerate(_environments(env, n))
    ]

    async def open_workers() -> Workers:
        if start_method == "fork" and grpc_setup.has_been_used():
            raise RuntimeError(loops.FORKED)
        if start_method == "fork":
            _name_main_classes()
        endpoint = Endpoint(loops.nearest(), RRef, dialling)
        supervisors: list[Supervisor] = []

        async def shut_down() -> None:
            await asyncio.gather(*(each.close() for each in supervisors))
            await endpoint.close("the workers are closed")
            await asyncio.gather(*(each.end_process() for each in supervisors))

        forked = (
            Process.start_forked(launcher, role, [each.process for each in supervisors]) for role in roles
        )
        try:
            processes = forked if start_method == "fork" else Process.start_all(launcher, roles)
            for role, process in zip(roles, processes, strict=True):
                supervisors.append(Supervisor(endpoint.loop, launcher, role, process, max_restarts))
            clients = await _connect(endpoint, supervisors, dialling)
        except BaseException:
            await shut_down()
            raise
        return Workers(clients, supervisors, Lifetime(shut_down))

    return Opening(open_workers)


async def _connect(
    endpoint: Endpoint, supervisors: list[Supervisor], options: ConnectOptions
) -> list[Client]:
    for supervisor in supervisors:
        supervisor.watch()
    addresses = {each.process.name: await each.process.receive() for each in supervisors}
    grpc_setup.claim()
    for supervisor, (name, address) in zip(supervisors, addresses.items(), strict=True):
        add_peer(
            endpoint, name, address, connect_timeout=options.connect_timeout, device_map=options.device_map
        )
        supervisor.dialer = endpoint.dialers[name]
        supervisor.dialer.await_process = supervisor.running
        await supervisor.introduce(addresses)
    for connection in [dialer.connection() for dialer in endpoint.dialers.values()]:
        await connection.opened
    return list(endpoint.peers.values())


def _environments(env: Environment | Sequence[Environment] | None, workers: int) -> list[dict[str, str]]:
    each: Any = [env or {}] * workers if env is None or isinstance(env, Mapping) else env
    if not isinstance(each, Sequence) or not all(isinstance(one, Mapping) for one in each):
        raise TypeError(f"env is a mapping, or a list with one for each worker, not {env!r:.80}")
    if len(each) != workers:
        raise ValueError(f"env has {len(each)} mappings for {workers} workers")
    for name, value in (pair for one in each for pair in one.items()):
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"env's names and values are strings, unlike {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} cannot be set to {value!r} in an environment")
    return list(map(dict, each))


def _name_main_classes() -> None:
    """cloudpickle knows a class of `__main__` by an id that it picks on first sight.

    Picked before a fork, the id is shared, and a worker's instance comes back as one of the parent's class.
    """
    pickler = cloudpickle.Pickler(io.BytesIO())
    for value in list(vars(sys.modules["__main__"]).values()):
        if issubclass(type(value), type) and value.__module__ == "__main__":
            pickler.reducer_override(value)
