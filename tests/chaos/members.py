"""The processes of the cluster. Each obeys the commands that come over its pipe, and exits when it closes."""

import asyncio
import collections
import dataclasses
import faulthandler
import gc
import linecache
import logging
import os
import signal
import socket
import sys
import time
import traceback

import torch

import aiorpc
from aiorpc.autograd.recording import live_graphs
from aiorpc.client import add_peer
from aiorpc.protocol.owned import owned
from aiorpc.utils import malloc
from tests.chaos import handlers
from tests.chaos.journal import Journal
from tests.chaos.scenarios import SCENARIOS, Player

_TOKEN = "chaos"
_LOSSES = (aiorpc.Disconnected, aiorpc.RefLost)


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str
    serial: int  # Differs between a process and its successors.
    seed: int
    folder: str
    listen: str
    addresses: dict  # Of the workers, by name.
    lanes: tuple | None
    limits: aiorpc.Limits
    expect_losses: bool
    patience: float


def main(role, settings, pipe):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    malloc.limit_to_one_for_each_core()  # As in the daemon.
    gc.freeze()
    journal = Journal(settings.folder, settings.name)
    journal.note_logged_errors()
    faulthandler.register(signal.SIGUSR1, journal.stacks_file(os.getpid()))
    faulthandler.enable()
    aiorpc.run(_obey(role(settings, journal), pipe))


async def _obey(member, pipe):
    commands = asyncio.Queue()

    def receive():
        try:
            commands.put_nowait(pipe.recv())
        except (EOFError, OSError):
            os._exit(1)

    asyncio.get_running_loop().add_reader(pipe.fileno(), receive)
    while True:
        command, *args = await commands.get()
        pipe.send(await getattr(member, command)(*args))
        if command == "close":
            return


def _leftovers(endpoints, **counts):
    """The tables that are not empty."""
    counts = collections.Counter(counts, rrefs=len(owned), graphs=len(live_graphs))
    for endpoint in endpoints:
        counts.update(f"handlers of {each.fields.name or each.fields.operation}" for each in endpoint.active)
        for connection in endpoint.connections:
            counts["calls awaiting a reply"] += len(connection.sent)
            counts["holds"] += len(connection.refs.values) + len(connection.refs.graphs)
            counts["unread bytes"] += connection.outbox.unread_bytes
            counts["half-received buffers"] += len(connection.link.deliveries)
            if connection.link.shared_memory.arena is not None:
                counts["lent blocks"] += len(connection.link.shared_memory.arena._lent)
    return {name: count for name, count in counts.items() if count}


class _Role:
    async def count_objects(self):
        """Without the lines of source files, which Python keeps for each file that a stack has shown."""
        entries = [each for each in linecache.cache.copy().values() if len(each) > 1]
        lines = sum(len(lines) for _, modified, lines, _ in entries if modified is not None)
        return sys.getallocatedblocks() - lines


class Worker(_Role):
    def __init__(self, settings, journal):
        self._settings = settings
        handlers.journal = journal

    async def start(self):
        settings = self._settings
        self._server = await aiorpc.serve(
            handlers.service,
            settings.listen,
            name=settings.name,
            token=_TOKEN,
            allow_code=True,
            advertise=settings.addresses.get(settings.name),
            peers=settings.addresses,  # A client without a proxy calls as soon as a restart listens.
            limits=settings.limits,
            lanes=settings.lanes,
            threads=4,
        )
        return self._server.address

    async def meet(self, addresses):
        for name in addresses.keys() - self._settings.addresses.keys():
            add_peer(self._server._endpoint, name, addresses[name])

    async def leftovers(self):
        # No collection here: a worker that is idle has to let go without the collector's help.
        return _leftovers([self._server._endpoint], **{"unfinished handlers": len(handlers.unfinished)})

    async def close(self):
        await self._server.close(grace=0.2)


class Client(_Role):
    def __init__(self, settings, journal):
        self._settings = settings
        self._journal = journal
        self._player = Player({}, journal, settings.seed, settings.serial)
        self._tasks = []
        self._playing = set()
        self._outcomes = collections.Counter()
        self._resting = False
        self._latest_loss = None
        if settings.expect_losses:
            logging.getLogger("aiorpc").addFilter(_is_not_an_unused_loss)

    async def start(self):
        self._connected = asyncio.gather(*map(self._connect, self._settings.addresses))

    async def _connect(self, name):
        settings = self._settings
        while name not in self._player.clients:
            try:
                self._player.clients[name] = await aiorpc.connect(
                    settings.addresses[name],
                    token=_TOKEN,
                    allow_code=True,
                    limits=settings.limits,
                    lanes=settings.lanes,
                )
            except aiorpc.Disconnected as error:
                self._latest_loss = f"{error} (at {time.strftime('%X')})"
                await asyncio.sleep(0.05)

    async def play(self, concurrency):
        self._resting = False
        self._tasks = [asyncio.create_task(self._keep_playing()) for _ in range(concurrency)]

    async def cancel(self, share):
        for task in self._playing:
            if self._player.random.random() < share:
                task.cancel()

    async def cut_sockets(self):
        """Those of the TCP lane, which goes round the proxies."""
        for client in self._player.clients.values():
            for connection in client._dialer.endpoint.connections:
                if (transport := connection.link.switchboard.transport).lane == "tcp":
                    transport._shut_down(socket.SHUT_RDWR)
                    self._outcomes["TCP sockets cut"] += 1

    async def rest(self):
        """Lets the scenarios in progress end. Returns how many had each outcome since the last rest."""
        self._resting = True
        await self._finish(self._tasks, "hung")
        self._outcomes["workers replaced"], self._player.recoveries = self._player.recoveries, 0
        outcomes, self._outcomes = self._outcomes, collections.Counter()
        return outcomes

    async def recover(self):
        """Without faults, every scenario has to succeed again."""
        await self._finish([asyncio.create_task(self._succeed_at_each())], "never recovered")

    async def leftovers(self):
        self._player.kept_refs.clear()
        self._player.kept_tensors.clear()
        gc.collect()  # The scenarios' own tracebacks form cycles.
        return _leftovers(client._dialer.endpoint for client in self._player.clients.values())

    async def close(self):
        await asyncio.gather(*(client.close() for client in self._player.clients.values()))

    async def _finish(self, tasks, complaint):
        done, pending = await asyncio.wait(tasks, timeout=self._settings.patience)
        for task in pending and (self._playing or pending).copy():
            where = f"{_where(task.get_coro())} (at {time.strftime('%X')})"
            self._journal.problem(f"{complaint}: {where}; latest loss: {self._latest_loss}")
            task.cancel()
        for task in done:
            task.result()

    async def _keep_playing(self):
        await asyncio.shield(self._connected)
        while not self._resting:
            self._playing.add(task := asyncio.create_task(self._play(self._player.random.choice(SCENARIOS))))
            await asyncio.wait([task])
            self._playing.discard(task)
            self._outcomes["cancelled"] += task.cancelled()

    async def _succeed_at_each(self):
        self._player.kept_refs.clear()
        await asyncio.shield(self._connected)
        for scenario in SCENARIOS:
            # A connection that was stalled may be found dead only now.
            while not await self._play(scenario):
                pass

    async def _play(self, scenario):
        try:
            await scenario(self._player)
        except Exception as error:
            loss = _kind_of_loss(error)
            if loss is None or not self._settings.expect_losses:
                self._journal.problem(f"{scenario.__name__}: {traceback.format_exc()}")
            self._latest_loss = f"{error} (at {time.strftime('%X')})"
            self._outcomes[loss or "wrong"] += 1
        else:
            self._outcomes["succeeded"] += 1
            return True
        await asyncio.sleep(0.02)
        return False


def _kind_of_loss(error):
    """The name of the error, if it is one that a fault may cause, here or in a nested call."""
    if isinstance(error, _LOSSES):
        return type(error).__name__
    if type(error) is RuntimeError and "changed outside recovery.step()" in str(error):
        return "unrepeatable"  # By another scenario's step on the same worker.
    if isinstance(error, aiorpc.RemoteError):
        return next((f"nested {kind.__name__}" for kind in _LOSSES if kind.__name__ in error.args[0]), None)
    return None


def _is_not_an_unused_loss(record):
    """A scenario that stops early drops refs unused, and it is right to log that their creation failed."""
    if "nobody looked" not in record.msg:
        return True
    error = record.exc_info[1]
    is_planted = type(error) is ValueError and type(error.args[0]) is int
    return not (is_planted or _kind_of_loss(error))


def _where(coroutine):
    places = []
    while frame := getattr(coroutine, "cr_frame", None):
        places.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
        coroutine = coroutine.cr_await
    return " > ".join(places)
