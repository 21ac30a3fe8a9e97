"""Throughput of the MiniLM example for concurrent one-sentence callers, with and without `Batch`."""

import argparse
import asyncio
import itertools
import statistics
import time

import aiorpc
from benchmarks.harness import duration, print_table
from docs.examples.embed_client import SENTENCES

SERVICE = "docs.examples.embed_worker:service"


async def measure(embed, callers, seconds):
    """Returns sentences a second and the median latency. Each caller has one call in flight."""
    sentences, latencies = itertools.cycle(SENTENCES), []
    start = time.perf_counter()

    async def caller():
        while (asked := time.perf_counter()) < start + seconds:
            await embed(next(sentences))
            latencies.append(time.perf_counter() - asked)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return len(latencies) / (time.perf_counter() - start), statistics.median(latencies)


async def main(rounds, seconds):
    # Handler threads compete with torch's own, so the unbatched function also gets a try with one.
    async with aiorpc.spawn(1, SERVICE) as (default,), aiorpc.spawn(1, SERVICE, threads=1) as (serial,):
        contenders = {
            "unbatched": lambda sentence: default.call("embed", [sentence]),
            "unbatched, threads=1": lambda sentence: serial.call("embed", [sentence]),
            "Batch(32)": lambda sentence: default.call("embed_one", sentence),
        }
        rows = []
        for callers in (32, 1):
            samples = {name: [] for name in contenders}
            for _ in range(rounds + 1):
                for name, embed in contenders.items():
                    samples[name].append(await measure(embed, callers, seconds))
            # The first round only warms up.
            medians = {
                name: [statistics.median(column) for column in zip(*found[1:], strict=True)]
                for name, found in samples.items()
            }
            best = max(rate for name, (rate, _) in medians.items() if name.startswith("unbatched"))
            for name, (rate, latency) in medians.items():
                rows.append([callers, name, f"{rate:.0f}", duration(latency), f"{rate / best:.2f}x"])
    print_table(["callers", "handler", "sentences/s", "median latency", "against best unbatched"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, too short to trust")
    aiorpc.run(main(1, 0.5) if parser.parse_args().quick else main(5, 2.0))
