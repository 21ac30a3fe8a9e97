"""aiorpc under load: small calls beside a large one, many calls, many clients, and peak memory."""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import torch

import aiorpc
from benchmarks.harness import duration, print_table

GIB = 1 << 30
TOKEN = "benchmark"
LANES = {"default": None, "tcp": ("grpc", "tcp"), "grpc": ("grpc",)}
TINY = torch.ones(4)

service = aiorpc.Service()
service.expose(lambda value: value, name="echo")
service.expose(lambda tensor: int(tensor[-1]), name="last")


@service.expose
def resident_bytes():
    """Now, and at the peak since the last call."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return [int(status[key].split()[0]) * 1024 for key in ("VmRSS", "VmHWM")]


@service.expose
def touch(tensor):
    """Reads every page, since shared pages count as resident only once they have been read."""
    return int(tensor[::4096].max())


async def latency_beside_a_transfer(worker, large, transfers):
    times = []
    for _ in range(transfers):
        transfer = worker.call("last", aiorpc.borrow(large))
        while not transfer.done():
            start = time.perf_counter()
            await worker.call("echo", TINY)
            times.append(time.perf_counter() - start)
        assert await transfer == 1
    return statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[98], max(times)


async def peak_over_idle(worker, large):
    """The sender's, and the receiver's."""
    idle = resident_bytes()[0], (await worker.call("resident_bytes"))[0]
    assert await worker.call("touch", large) == 1
    peaks = resident_bytes()[1], (await worker.call("resident_bytes"))[1]
    return [f"{(peak - before) / large.nbytes:.2f}x" for peak, before in zip(peaks, idle, strict=True)]


async def cost_per_call(clients, calls):
    start = time.perf_counter()
    futures = [clients[index % len(clients)].call("echo", TINY) for index in range(calls)]
    for future in futures:
        await future
    return (time.perf_counter() - start) / calls


async def scaling(worker, rounds):
    async with contextlib.AsyncExitStack() as stack:
        many = [
            await stack.enter_async_context(aiorpc.connect(worker.address, token=TOKEN)) for _ in range(200)
        ]
        cases = {
            "1,000 in flight, 1 client": ([worker], 1000, 10),
            "100,000 in flight, 1 client": ([worker], 100_000, 1),
            "1,000 in flight, 200 clients": (many, 1000, 10),
        }
        times = {name: [] for name in cases}
        for _ in range(rounds):
            for name, (clients, calls, repeats) in cases.items():
                times[name] += [await cost_per_call(clients, calls) for _ in range(repeats)]
    costs = [statistics.median(each) for each in times.values()]
    rows = [
        [name, duration(cost), f"{cost / costs[0]:.2f}x"] for name, cost in zip(cases, costs, strict=True)
    ]
    print_table(["", "a call", "ratio"], rows)


async def main(quick):
    large = torch.ones(GIB // 8 if quick else GIB, dtype=torch.uint8)
    rows = []
    for lane, lanes in LANES.items():
        async with aiorpc.spawn(1, "benchmarks.load:service", token=TOKEN, lanes=lanes) as (worker,):
            await worker.call("touch", torch.ones(8192, dtype=torch.uint8))
            peaks = await peak_over_idle(worker, large)
            latencies = await latency_beside_a_transfer(worker, large, 1 if quick else 5)
            rows.append([lane, *map(duration, latencies), *peaks])
    print(f"A tiny call while a borrowed {large.nbytes / GIB:g} GiB crosses the same connection:\n")
    print_table(["lane", "median", "p99", "worst", "sender's peak", "receiver's peak"], rows)
    del large
    async with aiorpc.spawn(1, "benchmarks.load:service", token=TOKEN) as (worker,):
        await scaling(worker, 1 if quick else 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller and shorter, to see that it runs")
    aiorpc.run(main(parser.parse_args().quick))
