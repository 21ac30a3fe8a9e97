"""A training step through `DataParallel.run`, against the same loop under plain torchrun."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aiorpc
from aiorpc.nn import DataParallel
from benchmarks.harness import duration, print_table

REPLICAS = 2
ROWS = 64


def conv_net():
    layers = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 12 * 12, 10))


def mlp():
    layers = [nn.Linear(16 * 16, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


MODELS = {"conv net": conv_net, "MLP": mlp}


def train(ddp, rank, world_size, steps):
    start = time.process_time()
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-3)
    images, labels = torch.randn(ROWS, 1, 16, 16), torch.randint(10, (ROWS,))
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(images), labels).backward()
        optimizer.step()
    return time.process_time() - start


def serve_under_torchrun():
    """Trains the model that each line of stdin names, and answers with the CPU time."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    models = {name: DistributedDataParallel(factory()) for name, factory in MODELS.items()}
    while True:
        line = [sys.stdin.readline() if rank == 0 else None]
        dist.broadcast_object_list(line)
        if not line[0]:
            break
        steps, name = line[0].strip().split(maxsplit=1)
        cpu = train(models[name], rank, REPLICAS, int(steps))
        if rank == 0:
            print(cpu, flush=True)
    dist.destroy_process_group()


@contextlib.contextmanager
def torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={REPLICAS}", "-m", "benchmarks.data_parallel", "--as-rank"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as job:

        def run(name, steps):
            print(steps, name, file=job.stdin, flush=True)
            if not (answer := job.stdout.readline()):
                raise SystemExit(f"torchrun ended with status {job.wait()}")
            return float(answer)

        yield run


def timed(run, *args):
    """Seconds on the clock, taken here so as to include the call, and CPU seconds of rank 0."""
    start = time.perf_counter()
    cpu = run(*args)
    return time.perf_counter() - start, cpu


def compare(rounds, steps):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # What torchrun does for its own processes.
    with torchrun() as under_torchrun, aiorpc.spawn(REPLICAS) as workers:
        for worker in workers:
            # Linux shares a busy machine out by session, and torchrun gives each rank its own.
            worker.call(os.setsid).wait()
        # All at the start, as under torchrun: malloc tunes itself to the largest block freed so far.
        groups = {name: DataParallel.create(workers, factory).wait() for name, factory in MODELS.items()}

        def on_workers(name, steps):
            return groups[name].run(train, steps).wait()[0]

        for name in MODELS:
            pairs = [
                [timed(run, name, steps) for run in (under_torchrun, on_workers)] for _ in range(rounds + 1)
            ]
            del pairs[0]  # The first round warms up.
            times = [statistics.median(pair[side][0] for pair in pairs) / steps for side in (0, 1)]
            ratios = [
                statistics.median(ours[kind] / theirs[kind] for theirs, ours in pairs) for kind in (0, 1)
            ]
            yield name, *map(duration, times), *(f"{ratio:.2f}" for ratio in ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        serve_under_torchrun()
    else:
        rows = list(compare(2, 3) if options.quick else compare(15, 30))
        print_table(("a step on 2 replicas", "torchrun", "DataParallel.run", "time ratio", "CPU ratio"), rows)


if __name__ == "__main__":
    main()
