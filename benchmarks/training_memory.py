"""Whether memory stays flat while a small MLP on two workers trains. Exits with 1 if it does not."""

import argparse
import contextlib
import os
import sys

import psutil
import torch
from torch import nn

import aiorpc
from aiorpc.nn import RemoteModule
from aiorpc.optim import DistributedOptimizer

MIB = 1 << 20
SAMPLES = 10
# From the second sample on. Over 10,000 steps, a leak of 600 bytes a step exceeds it.
ALLOWED_GROWTH = 4 * MIB


async def measure(steps: int) -> list[list[int]]:
    """The resident memory of the caller and each worker, `SAMPLES` times."""
    async with aiorpc.spawn(2) as workers:
        first = await RemoteModule.create(workers[0], nn.Sequential(nn.Linear(64, 128), nn.ReLU()))
        second = await RemoteModule.create(workers[1], nn.Linear, (128, 10))
        optimizer = await DistributedOptimizer.create(torch.optim.Adam, [first, second])
        processes = [psutil.Process(), *[psutil.Process((await each.stats())["pid"]) for each in workers]]
        inputs, labels = torch.randn(32, 64), torch.randint(10, (32,))
        print(f"{'step':>7} {'loss':>9} {'caller':>8} {'worker0':>8} {'worker1':>8}  (MiB)  refs graphs")
        samples = []
        for step in range(1, steps + 1):
            # Odd steps take the other ways: a context, and an activation that passes through the caller.
            with aiorpc.autograd.context() if step % 2 else contextlib.nullcontext():
                hidden = await first(inputs) if step % 2 else first.remote(inputs).by_value()
                loss = nn.functional.cross_entropy(await second(hidden), labels)
                optimizer.zero_grad()
                await aiorpc.backward(loss)
                await optimizer.step()
            if step % (steps // SAMPLES) == 0:
                samples.append([process.memory_info().rss for process in processes])
                stats = [await each.stats() for each in workers]
                refs, graphs = (sum(each[key] for each in stats) for key in ("rrefs", "graphs"))
                sizes = " ".join(f"{size / MIB:8.1f}" for size in samples[-1])
                print(f"{step:7} {loss.item():9.2g} {sizes} {refs:12} {graphs:6}", flush=True)
        return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="100 steps in place of 10,000")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # The workers share this machine's cores.
    torch.set_num_threads(1)
    samples = aiorpc.run(measure(100 if parser.parse_args().quick else 10_000))
    growth = max(last - early for early, last in zip(samples[1], samples[-1], strict=True))
    print(f"largest growth after warm-up: {growth / MIB:.1f} MiB (allowed: {ALLOWED_GROWTH / MIB:.0f})")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
