"""What goes wrong. Each fault undoes itself before it returns."""

import asyncio
import contextlib
import os
import signal


def _a_while(random):
    """In seconds. With a `peer_timeout` of 1, some silences end before the other side gives up."""
    return random.uniform(0.05, 1.6)


async def _replace(cluster, member, random, end):
    async with member.busy:
        if member.proxy is not None:
            member.proxy.upstream = None
        await end()
        await asyncio.sleep(random.uniform(0, 0.3))
        await cluster.restart(member)


async def kill_worker(cluster, random):
    worker = random.choice(cluster.workers)
    await _replace(cluster, worker, random, worker.kill)


async def close_worker(cluster, random):
    worker = random.choice(cluster.workers)
    await _replace(cluster, worker, random, worker.close)


async def kill_client(cluster, random):
    client = random.choice(cluster.clients)
    await _replace(cluster, client, random, client.kill)


async def freeze(cluster, random):
    member = random.choice(cluster.members)
    async with member.busy:
        with contextlib.suppress(ProcessLookupError):  # The next inspection reports it.
            os.kill(member.process.pid, signal.SIGSTOP)
            await asyncio.sleep(_a_while(random))
            os.kill(member.process.pid, signal.SIGCONT)


def _some_connections(cluster, random):
    connections = [each for worker in cluster.workers for each in worker.proxy.connections]
    return random.sample(connections, min(random.randint(1, 4), len(connections)))


async def cut(cluster, random):
    for flows in _some_connections(cluster, random):
        for flow in flows:
            flow.cut()


async def stall(cluster, random):
    seconds = _a_while(random)
    for flows in _some_connections(cluster, random):
        for flow in random.sample(flows, random.randint(1, 2)):
            flow.stall(seconds)
    await asyncio.sleep(seconds)


async def delay(cluster, random):
    seconds = _a_while(random)
    for flows in _some_connections(cluster, random):
        for flow in flows:
            flow.delay(seconds, each=random.uniform(0.005, 0.1))
    await asyncio.sleep(seconds)


async def cut_tcp(cluster, random):
    client = cluster.clients[-1]
    async with client.busy:
        await client.ask("cut_sockets")


async def cancel(cluster, random):
    client = random.choice(cluster.clients)
    async with client.busy:
        await client.ask("cancel", random.choice([0.3, 1]))


OUTAGES = [cut, cut_tcp, stall, delay]
FAULTS = [kill_worker, close_worker, kill_client, freeze, cancel, *OUTAGES]
