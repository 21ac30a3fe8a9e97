"""Creates a ref, passes it to another worker and drops it, many times over, with the collector off.

Shows the refs that are left, and the memory of each process, after every tenth of the run.
"""

import argparse
import asyncio
import gc
import time

import psutil
import torch

import aiorpc
from benchmarks.harness import print_table

IN_FLIGHT = 50
MIB = 1 << 20


async def look_at(ref, own):
    return len(await ref.to_here()) + len(await own.to_here())


async def cycles(owner, holder, count):
    async def one_after_another():
        for _ in range(count // IN_FLIGHT):
            # One value is a worker's and one is the caller's, so both ways of owning are covered.
            size = await holder.call(look_at, owner.remote(torch.ones, 256), aiorpc.RRef(torch.ones(256)))
            assert size == 512

    await asyncio.gather(*(one_after_another() for _ in range(IN_FLIGHT)))


async def refs_left(workers, seconds=30):
    """Releases travel in batches, so they trail the last call."""
    deadline = time.monotonic() + seconds
    while True:
        left = sum([(await worker.stats())["rrefs"] for worker in workers])
        if not left or time.monotonic() > deadline:
            return left
        await asyncio.sleep(0.01)


async def main(total):
    async with aiorpc.spawn(2) as workers:
        processes = [psutil.Process(), *[psutil.Process((await each.stats())["pid"]) for each in workers]]
        gc.disable()
        await asyncio.gather(*(worker.call(gc.disable) for worker in workers))
        rows, sizes = [], []
        for tenth in range(1, 11):
            await cycles(*workers, total // 10)
            left = await refs_left(workers)
            sizes.append([process.memory_info().rss / MIB for process in processes])
            rows.append([f"{tenth * total // 10:,}", left, *(f"{size:.1f}" for size in sizes[-1])])
    print_table(["cycles", "rrefs", "caller, MiB", "owner, MiB", "holder, MiB"], rows)
    growth = max(last - first for first, last in zip(sizes[0], sizes[-1], strict=True))
    print(f"largest growth after the first tenth: {growth:.1f} MiB")
    if any(row[1] for row in rows):
        raise SystemExit("refs were left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2,000 cycles, not 100,000")
    aiorpc.run(main(2_000 if parser.parse_args().quick else 100_000))
