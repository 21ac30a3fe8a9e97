"""aiorpc under load: too many calls, small ones beside a large one, many clients, and peak memory."""

import argparse
import asyncio
import contextlib
import functools
import statistics
import time
from pathlib import Path

import torch

import aiorpc
from benchmarks.harness import duration, print_table

GIB = 1 << 30
TOKEN = "benchmark"
LANES = {"default": None, "tcp": ("grpc", "tcp"), "grpc": ("grpc",)}
CONCURRENCY, WORK_SECONDS = 4, 0.04
TINY = torch.ones(4)

service = aiorpc.Service()
service.expose(lambda value: value, name="echo")
service.expose(lambda tensor: int(tensor[-1]), name="last")
for name, max_queue in (("shedding", CONCURRENCY), ("queueing", None)):
    service.expose(
        lambda tensor: time.sleep(WORK_SECONDS) or float(tensor.sum()),
        name=name,
        concurrency=CONCURRENCY,
        max_queue=max_queue,
    )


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


async def offer(worker, name, rate, seconds):
    """Calls arrive on schedule, whatever becomes of the earlier ones. Each brings 64 KiB."""
    latencies, shed, pending, value = [], [], set(), torch.ones(1 << 14)
    began, (idle, _) = time.perf_counter(), await worker.call("resident_bytes")

    def note(asked, done):
        pending.discard(done)
        if not done.cancelled():
            (shed if isinstance(done.exception(), aiorpc.Overloaded) else latencies).append(
                time.perf_counter() - asked
            )

    for index in range(int(rate * seconds)):
        await asyncio.sleep(began + index / rate - time.perf_counter())
        pending.add(call := worker.call(name, value))
        call.add_done_callback(functools.partial(note, time.perf_counter()))
    for call in list(pending):
        call.cancel()
    _, peak = await worker.call("resident_bytes")
    p99 = statistics.quantiles(latencies, n=100, method="inclusive")[98]
    cells = [
        duration(statistics.median(latencies)),
        duration(p99),
        duration(statistics.median(shed)) if shed else "",
    ]
    return [f"{len(latencies) / seconds:.0f}", *cells, f"{(peak - idle) / (1 << 20):.0f} MiB"]


async def overload(seconds):
    rows, capacity = [], CONCURRENCY / WORK_SECONDS
    for name, times in (("shedding", 0.5), ("shedding", 1), ("shedding", 10), ("queueing", 10)):
        async with aiorpc.spawn(1, "benchmarks.load:service", token=TOKEN) as (worker,):
            await offer(worker, "shedding", capacity / 2, 0.5)
            queue = CONCURRENCY if name == "shedding" else "none"
            rows.append([f"{times}x", queue, *await offer(worker, name, times * capacity, seconds)])
    print(f"A function that takes {duration(WORK_SECONDS)}, with concurrency={CONCURRENCY}:\n")
    print_table(["load", "max_queue", "done a second", "median", "p99", "a refusal", "worker's growth"], rows)


async def main(quick, only_overload):
    await overload(1 if quick else 8)
    if only_overload:
        return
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
    parser.add_argument("--only-overload", action="store_true")
    aiorpc.run(main(**vars(parser.parse_args())))
