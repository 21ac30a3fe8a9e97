"""`Pool.map` against `ProcessPoolExecutor`, and what a fleet costs as it grows."""

import argparse
import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

import aiorpc
from benchmarks.harness import Contender, duration, medians, print_table

MAPS = ["10,000 ints", "10,000 ints, chunks of 128", "200 x 1 MiB"]
MIB = 1 << 20


def compare_maps(rounds):
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(contextlib.closing(Contender("maps", name)))
            for name in ("aiorpc", "executor")
        }
        rows = []
        for row in MAPS:
            times = medians({name: (pool, row) for name, pool in pools.items()}, rounds, 0.2)
            rows.append([row, *map(duration, times.values()), f"{times['executor'] / times['aiorpc']:.2f}x"])
    print_table(["", "aiorpc", "ProcessPoolExecutor", "ratio"], rows)


def measure_fleet(size, start_method, idle_seconds):
    spawn, value = aiorpc.spawn, torch.zeros(4 * MIB)
    began = time.perf_counter()
    with spawn(size, start_method=start_method) as workers:
        start_up = time.perf_counter() - began
        processes = [psutil.Process(worker.stats().wait()["pid"]) for worker in workers]
        everyone = [psutil.Process(), *processes]
        before = cpu_seconds(everyone)
        time.sleep(idle_seconds)
        idle = (cpu_seconds(everyone) - before) / idle_seconds
        memory = sum(each.memory_full_info().pss for each in processes) / size
        sockets = sum(len(each.net_connections("all")) for each in processes) / size
        aiorpc.broadcast(workers, value).wait()
        after = max(len(each.net_connections("all")) for each in processes)
        sent = sum(
            worker.stats().wait()["bytes_received"] - worker.stats().wait()["bytes_sent"]
            for worker in workers
        )
    return [
        f"{size}, {start_method}",
        f"{start_up / size * 1e3:.0f} ms",
        f"{idle / size:.3%}",
        f"{memory / MIB:.0f} MiB",
        f"{sockets:.0f}",
        after,
        f"{sent / value.nbytes:.2f}",  # What one worker sends, another receives. The rest is the caller's.
    ]


def cpu_seconds(processes):
    """From the scheduler, whose count is finer than a clock tick."""
    total = 0
    for process in processes:
        for thread in process.threads():
            with (
                contextlib.suppress(OSError),
                open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file,
            ):
                total += int(file.read().split()[0])
    return total / 1e9


def in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_fleet, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    parser.add_argument("--only", choices=["map", "size"])
    args = parser.parse_args()
    if args.only != "size":
        compare_maps(1 if args.quick else 3)
    if args.only != "map":
        sizes, seconds = ((2, 4), 1) if args.quick else ((4, 40), 10)
        rows = [in_new_process(size, method, seconds) for method in ("spawn", "fork") for size in sizes]
        header = ["workers", "start-up", "idle CPU", "memory", "sockets", "after a broadcast", "copies sent"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
