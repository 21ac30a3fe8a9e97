"""Workers on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import io
import multiprocessing.util
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, overload

import cloudpickle

from aiorpc.client import Client, add_peer
from aiorpc.cluster import child
from aiorpc.codec import failures
from aiorpc.concurrency import loops
from aiorpc.concurrency.future import Future, end_of, ignore_failure, resolve
from aiorpc.concurrency.jobs import in_thread
from aiorpc.concurrency.opening import Lifetime, Opening
from aiorpc.config import QUIET_GRPC, ConnectOptions, split_options
from aiorpc.errors import Disconnected
from aiorpc.lazy import torch
from aiorpc.rref import RRef
from aiorpc.runtime.endpoint import Endpoint
from aiorpc.service import Service
from aiorpc.transport import grpc_setup
from aiorpc.v1 import exchange_pb2 as pb

_EXIT_SECONDS = child.GRACE + 20

# Unlike multiprocessing's own "spawn", this does not import the parent's script again.
_BOOTSTRAP = """\
import sys
_, fd, parent, *sys.path[:] = sys.argv
del sys.argv[1:]
import signal
signal.signal(signal.SIGINT, lambda *_: None)
from aiorpc.cluster.child import main
main(int(fd), int(parent))
"""


class Workers(Sequence[Client]):
    """A client for each of the workers that `spawn` started. They are named worker0, worker1 and so on."""

    def __init__(self, clients: list[Client], processes: list[_Process], lifetime: Lifetime) -> None:
        self._clients = clients
        self._processes = processes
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
        """None for a worker that is running; minus the signal's number for one that a signal ended."""
        return [process.exit_code() for process in self._processes]

    def close(self) -> Future[None]:
        """Closes the clients, and waits for the workers to end."""
        return self._lifetime.close()


def spawn(
    n: int, service: str | Service | None = None, *, start_method: str = "spawn", **options: Any
) -> Opening[Workers]:
    """Starts `n` local workers that accept any callable and are each other's peers.

    `service` is "module:attr" or a `Service`; `options` are those of `serve` and `connect`. The workers
    share a random token, end with this process, and survive each other.
    """
    if type(n) is not int or n < 1:
        raise ValueError(f"spawn() needs a positive number of workers, not {n!r}")
    if not isinstance(service, str | Service | None):
        raise TypeError(f"spawn() takes 'module:attr' or an aiorpc.Service, not {type(service).__name__}")
    if start_method not in ("spawn", "fork"):
        raise ValueError(f"start_method is 'spawn' or 'fork', not {start_method!r}")
    if taken := options.keys() & {"name", "advertise"}:
        raise TypeError(
            f"spawn() has no option {min(taken)!r}: it names its workers, and finds their addresses"
        )
    options = {"allow_code": True, **options, "token": options.get("token") or secrets.token_urlsafe(32)}
    serving, connecting = split_options("spawn", options)
    dialling, environment = ConnectOptions(**connecting), _environment(n)

    async def open_workers() -> Workers:
        if start_method == "fork" and grpc_setup.has_been_used():
            raise RuntimeError(loops.FORKED)
        if start_method == "fork":
            _name_main_classes()
        endpoint = Endpoint(loops.nearest(), RRef, dialling)
        processes: list[_Process] = []

        async def shut_down() -> None:
            await endpoint.close("the workers are closed")
            for process in processes:
                process.dismiss()
            await asyncio.gather(*(process.ended() for process in processes))

        try:
            for index in range(n):
                settings = {**serving, "name": f"worker{index}"}
                processes.append(_Process(start_method, service, settings, processes, environment))
            clients = await _connect(endpoint, processes, dialling)
        except BaseException:
            await shut_down()
            raise
        return Workers(clients, processes, Lifetime(shut_down))

    return Opening(open_workers)


async def _connect(endpoint: Endpoint, processes: list[_Process], options: ConnectOptions) -> list[Client]:
    for process in processes:
        process.watch()
    addresses = {process.name: await process.receive() for process in processes}
    for process in processes:
        process.pipe.send(addresses)
        await process.receive()
    grpc_setup.claim()
    for name, address in addresses.items():
        add_peer(
            endpoint, name, address, connect_timeout=options.connect_timeout, device_map=options.device_map
        )
    for connection in [dialer.connection() for dialer in endpoint.dialers.values()]:
        await connection.opened
    return list(endpoint.peers.values())


def _environment(workers: int) -> dict[str, str]:
    """Shares the cores out. OpenMP's threads spin while they wait, so too many of them slow everything."""
    return {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // workers, 1)), **QUIET_GRPC, **os.environ}


class _Process:
    def __init__(
        self,
        start_method: str,
        service: Any,
        settings: dict[str, Any],
        siblings: list[_Process],
        environment: dict[str, str],
    ) -> None:
        self.name: str = settings["name"]
        self._settings = b"" if start_method == "fork" else cloudpickle.dumps((service, settings))
        self._child: Any
        self._exited: Future[None] | None = None
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            if start_method == "fork":
                ours = [self.pipe, *(sibling.pipe for sibling in siblings)]
                arguments = (theirs, ours, os.getpid(), (service, settings))
                self._child = multiprocessing.get_context("fork").Process(target=_forked, args=arguments)
                self._child.start()
            else:
                command = [
                    sys.executable,
                    "-c",
                    _BOOTSTRAP,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    *sys.path,
                ]
                self._child = subprocess.Popen(
                    command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=environment
                )
        # At exit, multiprocessing waits for its children, though the loop that dismisses them may be idle.
        self._hang_up = multiprocessing.util.Finalize(None, _hang_up, [self.pipe], exitpriority=0)
        # A large service would fill the pipe before the child reads it, so a thread writes.
        self._sending = in_thread(lambda: self.pipe.send_bytes(self._settings)) if self._settings else None

    def exit_code(self) -> int | None:
        return self._child.poll() if isinstance(self._child, subprocess.Popen) else self._child.exitcode

    async def receive(self) -> Any:
        try:
            if self._sending is not None:
                await self._sending
            await loops.ready(self.pipe.fileno())
            os.set_blocking(self.pipe.fileno(), True)
            message = self.pipe.recv()
        except (EOFError, OSError):
            await self.ended()
            raise Disconnected(f"{self.name} ended with status {self.exit_code()} while starting") from None
        if isinstance(message, bytes):
            raise failures.to_error(pb.Failure.FromString(message), allow_code=True)
        return message

    def dismiss(self) -> None:
        self._hang_up()
        if self._sending is not None:
            ignore_failure(self._sending)
        self.pipe.close()

    def watch(self) -> Future[None]:
        """Its end. This starts a thread, so it comes after the last fork, and before this process exits."""
        if self._exited is None:
            exited = self._exited = Future[None]()
            wait = self._child.wait if isinstance(self._child, subprocess.Popen) else self._child.join
            threading.Thread(
                target=lambda: (wait(), resolve(exited)), name=f"aiorpc-{self.name}", daemon=True
            ).start()
        return end_of(self._exited)

    async def ended(self) -> None:
        timer = asyncio.get_running_loop().call_later(_EXIT_SECONDS, self._child.kill)
        await self.watch()
        timer.cancel()


def _name_main_classes() -> None:
    """cloudpickle knows a class of `__main__` by an id that it picks on first sight.

    Picked before a fork, the id is shared, and a worker's instance comes back as one of the parent's class.
    """
    pickler = cloudpickle.Pickler(io.BytesIO())
    for value in list(vars(sys.modules["__main__"]).values()):
        if issubclass(type(value), type) and value.__module__ == "__main__":
            pickler.reducer_override(value)


def _hang_up(pipe: Connection) -> None:
    # Shut down, not just closed: a forked child of ours may have a copy of the descriptor.
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(pipe.fileno())) as ours:
        ours.shutdown(socket.SHUT_RDWR)


def _forked(pipe: Connection, parents_ends: list[Connection], parent: int, settings: Any) -> None:
    for end in parents_ends:
        end.close()
    child.run(pipe, parent, settings)
