"""Maps a function over two processes. The argument is "aiorpc" or "executor"."""

import contextlib
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import aiorpc
from benchmarks.harness import repetitions, requests

ITEMS = {"10,000 ints": range(10_000), "200 x 1 MiB": [torch.full((1 << 18,), float(n)) for n in range(200)]}


def negate(item):
    return -item


def main(library):
    with contextlib.ExitStack() as stack:
        if library == "aiorpc":
            limits = aiorpc.Limits(peer_timeout=3600)  # Being frozen must not look like a death.
            workers = stack.enter_context(aiorpc.spawn(2, start_method="fork", limits=limits))
            pool = stack.enter_context(aiorpc.pool(workers))
        else:
            pool = stack.enter_context(ProcessPoolExecutor(2))
        for row, seconds, times in requests():
            name, _, chunk = row.partition(", chunks of ")
            options = {"chunksize": int(chunk)} if chunk and library == "executor" else {}
            for _ in repetitions(seconds, times):
                # Clones, since torch would move the tensors to shared memory once and for all.
                items = (each.clone() for each in ITEMS[name]) if "MiB" in name else ITEMS[name]
                for last in pool.map(negate, items, **options):  # noqa: B007
                    pass
            assert torch.equal(torch.as_tensor(last), torch.as_tensor(-ITEMS[name][-1]))


if __name__ == "__main__":
    main(sys.argv[1])
