"""Starts, steers and inspects the processes."""

import asyncio
import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import time

from tests.chaos import members
from tests.chaos.journal import Journal
from tests.chaos.proxy import Proxy

# The fork server imports but never connects, so its children may use gRPC, and start in milliseconds.
_processes = multiprocessing.get_context("forkserver")
# torch imports the last two for the first optimizer and the first backward pass.
_PRELOADED = ["tests.chaos.members", "torch._dynamo", "torch.fx.experimental.symbolic_shapes"]

PATIENCE = 60.0


class Broken(Exception):
    """The run cannot go on."""


class Member:
    """A worker or a client, through all its restarts."""

    def __init__(self, name, role, lanes):
        self.name = name
        self.role = role
        self.lanes = lanes
        self.proxy = None
        self.address = None
        self.process = None
        self.busy = asyncio.Lock()  # Held by the fault that is working on it.

    def launch(self, settings):
        self._pipe, theirs = _processes.Pipe()
        self.process = _processes.Process(target=members.main, args=(self.role, settings, theirs))
        with theirs:
            self.process.start()

    async def ask(self, command, *args):
        try:
            self._pipe.send((command, *args))
            await _readable(self._pipe.fileno(), f"{self.name} does not answer {command!r}")
            return self._pipe.recv()
        except (EOFError, OSError):
            raise Broken(f"{self.name} died by itself, with exit code {await self.exit_code()}") from None

    async def exit_code(self):
        if self.process.exitcode is None:
            await _readable(self.process.sentinel, f"{self.name} does not exit")
        self.process.join()
        self._pipe.close()
        return self.process.exitcode

    async def kill(self):
        if self.process.exitcode is not None:
            raise Broken(f"{self.name} died by itself, with exit code {self.process.exitcode}")
        self.process.kill()
        await self.exit_code()

    async def close(self):
        await self.ask("close")
        if code := await self.exit_code():
            raise Broken(f"{self.name} closed with exit code {code}")


async def _readable(descriptor, complaint):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await asyncio.wait_for(ready.wait(), 2 * PATIENCE)
    except asyncio.TimeoutError:
        raise Broken(complaint) from None
    finally:
        loop.remove_reader(descriptor)


class Cluster:
    """Three workers and four clients. The last worker has no Unix socket.

    Of the clients, one has only gRPC, and the last one goes round the proxies, by the TCP lane.
    """

    def __init__(self, *, seed, limits, concurrency, with_faults, with_losses):
        lanes = [None, None, ("grpc", "tcp", "shm")]
        self.workers = [Member(f"worker{at}", members.Worker, each) for at, each in enumerate(lanes)]
        for at, worker in enumerate(self.workers):
            # No other socket has this host, so a successor finds the port free.
            worker.address = f"127.0.{os.getpid() % 250 + 1}.{at + 1}:0"
        lanes = [None, None, ("grpc",), ("grpc", "tcp")]
        self.clients = [Member(f"client{at}", members.Client, each) for at, each in enumerate(lanes)]
        self.members = [*self.workers, *self.clients]
        self.limits = limits
        self.outcomes = collections.Counter()
        self._seed = seed
        self._concurrency = concurrency
        self._with_faults, self._with_losses = with_faults, with_losses
        self._addresses = {}
        self._serials = itertools.count(1)

    async def run(self, script):
        """Starts everything, runs `script(self)`, prints the verdict, and returns the exit code."""
        _processes.set_forkserver_preload(_PRELOADED)
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Journal(folder)) as self.journal:
            try:
                await self._start()
                await script(self)
                for member in reversed(self.members):
                    await member.close()
            except Broken as error:
                self.journal.problem(str(error))
                await self._print_stacks()
            finally:
                await self._stop()
            return self._verdict()

    async def _start(self):
        for worker in self.workers if self._with_faults else ():
            worker.proxy = Proxy()
            await worker.proxy.start()
            self._addresses[worker.name] = worker.proxy.address
        for worker in self.workers:
            self._addresses.setdefault(worker.name, await self._launch(worker))
        for worker in self.workers:
            await worker.ask("meet", self._addresses)
        for worker in self.workers if self._with_faults else ():
            worker.proxy.upstream = worker.address
        for client in self.clients:
            await self._launch(client)

    async def _launch(self, member):
        member.launch(
            members.Settings(
                name=member.name,
                serial=next(self._serials),
                seed=self._seed,
                folder=str(self.journal.folder),
                listen=member.address,
                addresses=self._addresses if member is not self.clients[-1] else self._own_addresses(),
                lanes=member.lanes,
                limits=self.limits,
                expect_losses=self._with_losses,
                patience=PATIENCE,
            )
        )
        member.address = await member.ask("start")
        return member.address

    def _own_addresses(self):
        return {worker.name: worker.address for worker in self.workers}

    async def restart(self, member):
        await self._launch(member)
        if member in self.workers:
            member.proxy.upstream = member.address
        else:
            await member.ask("play", self._concurrency)

    async def play(self):
        await self._tell_clients("play", self._concurrency)

    async def inspect(self):
        """Ends the load and checks that nothing hangs, everything works, and nothing is left.

        It has to come between faults, because a later fault would end a hung call and empty a leaking table.
        """
        self.outcomes += sum(await self._tell_clients("rest"), collections.Counter())
        self._stop_at_problems()
        await self.inspect_at_rest()

    async def inspect_at_rest(self):
        await self._tell_clients("recover")
        deadline = time.monotonic() + PATIENCE
        while left := {each.name: found for each in self.members if (found := await each.ask("leftovers"))}:
            if time.monotonic() > deadline:
                raise Broken(f"tables did not return to zero: {left}")
            await asyncio.sleep(0.05)
        self._stop_at_problems()

    def _stop_at_problems(self):
        if self.journal.problems():
            raise Broken("stopped early")

    async def _tell_clients(self, *command):
        return await asyncio.gather(*(client.ask(*command) for client in self.clients))

    async def _print_stacks(self):
        """Through a signal, which a process obeys even if its loop is stuck."""
        alive = [each for each in self.members if each.process and each.process.exitcode is None]
        for member in (each for each in self.members if each.process and each not in alive):
            print(f"\n{member.name} has ended with exit code {member.process.exitcode}")
        for member in alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(member.process.pid, signal.SIGUSR1)
        await asyncio.sleep(1)
        for member in alive:
            print(f"\nthe threads of {member.name}:\n{self.journal.stacks(member.process.pid)}")

    async def _stop(self):
        for member in self.members:
            if member.process is not None and member.process.exitcode is None:
                member.process.kill()
                member.process.join()
            if member.proxy is not None:
                await member.proxy.close()

    def _verdict(self):
        self.journal.audit()
        print("scenarios:", ", ".join(f"{count} {name}" for name, count in self.outcomes.most_common()))
        print(f"handlers run: {len(self.journal.tickets('ran'))}")
        problems = self.journal.problems()
        for problem in problems[:20]:
            print(f"\n{problem}")
        print(f"FAILED: {len(problems)} problems" if problems else "PASSED")
        return int(bool(problems))
