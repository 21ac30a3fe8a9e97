"""Runs calls, streams, ref hand-offs and training at full load on every lane, and watches every process.

It fails on any error or wrong value, and if a process's memory, objects, threads or descriptors keep growing.
"""

import argparse
import asyncio
import functools
import statistics
import sys
import time
from typing import NamedTuple

import psutil

import aiorpc
from tests.chaos.cluster import Cluster

_SAMPLES = 120


class Gauge(NamedTuple):
    unit: str
    slack: float  # How far a healthy process drifts as its pools fill and empty.


# Python's own count of objects shows a small leak long before resident memory does.
GAUGES = [Gauge("MiB", 16), Gauge("thousand objects", 10), Gauge("threads", 12), Gauge("descriptors", 2)]


async def measure(member):
    """Resident memory includes the pages of the shared-memory lane."""
    objects = await member.ask("count_objects")
    process = psutil.Process(member.process.pid)
    return process.memory_info().rss / 2**20, objects / 1000, process.num_threads(), process.num_fds()


def levels(samples):
    """The median of each quarter of the run."""
    count = len(samples)
    return [statistics.median(samples[at * count // 4 : (at + 1) * count // 4]) for at in range(4)]


def grows(samples, gauge):
    """The first quarter is for warming up."""
    _, second, _, last = levels(samples)
    return last - second > gauge.slack


async def soak(minutes, cluster):
    samples = {member.name: [] for member in cluster.members}
    await cluster.play()
    start = time.monotonic()
    for index in range(1, _SAMPLES + 1):
        await asyncio.sleep(max(start + minutes * 60 * index / _SAMPLES - time.monotonic(), 0))
        if cluster.journal.problems():
            break
        for member in cluster.members:
            samples[member.name].append(await measure(member))
        if index % 12 == 0:
            memory = " ".join(f"{series[-1][0]:.0f}" for series in samples.values())
            print(f"{time.monotonic() - start:5.0f} s, MiB: {memory}", flush=True)
    await cluster.inspect()

    print("\nmedians of each quarter of the run:")
    for name, rows in samples.items():
        cells = []
        for gauge, series in zip(GAUGES, zip(*rows, strict=True), strict=True):
            cells.append(f"{' '.join(f'{level:4.0f}' for level in levels(series))} {gauge.unit}")
            if grows(series, gauge):
                cluster.journal.problem(f"{name} keeps growing: {cells[-1]}")
        print(f"{name}: {' | '.join(cells)}")


async def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be positive")
    cluster = Cluster(
        seed=options.seed, limits=aiorpc.Limits(), concurrency=8, with_faults=False, with_losses=False
    )
    return await cluster.run(functools.partial(soak, options.minutes))


if __name__ == "__main__":
    sys.exit(aiorpc.run(main()))
