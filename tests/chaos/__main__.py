"""Runs calls, streams, ref hand-offs and training while processes and connections fail.

It fails on a hang, a wrong value, an unexpected or logged error, a handler that ran twice, or a table that
does not return to zero. The seed fixes the order of the faults and each client's dice, but not the timing.
"""

import argparse
import asyncio
import collections
import functools
import itertools
import random
import sys

import aiorpc
from tests.chaos import training
from tests.chaos.cluster import Cluster
from tests.chaos.faults import FAULTS, OUTAGES

_FAULTS_BETWEEN_INSPECTIONS = 10 * len(FAULTS)
_MEAN_GAP = 0.3


async def inject(seed, total, kinds, cluster):
    dice, counts = random.Random(seed), collections.Counter()
    await cluster.inspect_at_rest()
    for start in range(0, total, _FAULTS_BETWEEN_INSPECTIONS):
        await cluster.play()
        size = min(_FAULTS_BETWEEN_INSPECTIONS, total - start)
        deck = dice.sample(list(itertools.islice(itertools.cycle(kinds), size)), size)
        running = []
        try:
            for fault in deck:
                await asyncio.sleep(dice.uniform(0, 2 * _MEAN_GAP))
                running.append(asyncio.create_task(fault(cluster, random.Random(dice.random()))))
                counts[fault.__name__] += 1
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
        await cluster.inspect()
        succeeded = cluster.outcomes["succeeded"]
        print(f"{counts.total()} faults, {succeeded} scenarios succeeded, all tables empty", flush=True)
    print("faults:", ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--outages", action="store_true", help="only short cuts and stalls; no call may fail")
    help = "train under Recovery, and compare with an undisturbed run"
    parser.add_argument("--recovery", nargs="?", const="llama", choices=training.KINDS, help=help)
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    if options.recovery:
        return training.run(options.recovery, options.seed, options.faults)
    return aiorpc.run(run_cluster(options))


async def run_cluster(options):
    kinds, limits = (
        (OUTAGES, aiorpc.Limits()) if options.outages else (FAULTS, aiorpc.Limits(peer_timeout=1.0))
    )
    cluster = Cluster(
        seed=options.seed, limits=limits, concurrency=3, with_faults=True, with_losses=not options.outages
    )
    return await cluster.run(functools.partial(inject, options.seed, options.faults, kinds))


if __name__ == "__main__":
    sys.exit(main())
