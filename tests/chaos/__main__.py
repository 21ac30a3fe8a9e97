"""Runs calls, streams, ref hand-offs and training while processes and connections fail.

It fails on a hang, a wrong value, an unexpected or logged error, a handler that ran twice, or a table that
does not return to zero. The seed fixes the order of the faults and each client's dice, but not the timing.
"""

import argparse
import asyncio
import collections
import functools
import random
import sys

import aiorpc
from tests.chaos.cluster import Cluster
from tests.chaos.faults import FAULTS

_FAULTS_BETWEEN_INSPECTIONS = 2 * len(FAULTS)
_MEAN_GAP = 0.4


async def inject(seed, total, cluster):
    dice, counts = random.Random(seed), collections.Counter()
    for start in range(0, total, _FAULTS_BETWEEN_INSPECTIONS):
        await cluster.play()
        deck = dice.sample(FAULTS * 2, _FAULTS_BETWEEN_INSPECTIONS)
        running = []
        try:
            for fault in deck[: total - start]:
                await asyncio.sleep(dice.uniform(0, 2 * _MEAN_GAP))
                running.append(asyncio.create_task(fault(cluster, random.Random(dice.random()))))
                counts[fault.__name__] += 1
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
        await cluster.inspect()
        print(f"{counts.total()} faults, {cluster.outcomes.total()} scenarios, all tables empty", flush=True)
    print("faults:", ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))


async def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000)
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    limits = aiorpc.Limits(peer_timeout=1.0)
    cluster = Cluster(seed=options.seed, limits=limits, concurrency=4, with_faults=True)
    return await cluster.run(functools.partial(inject, options.seed, options.faults))


if __name__ == "__main__":
    sys.exit(aiorpc.run(main()))
