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
    optimizer = torch.optim.SGD(ddp.parameters(), lr=1e-3)
    images, labels = torch.randn(ROWS, 1, 16, 16), torch.randint(10, (ROWS,))
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(ddp(images), labels).backward()
        optimizer.step()


def serve_under_torchrun():
    """Trains the model that each line of stdin names, and answers with a line."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    models = {name: DistributedDataParallel(factory()) for name, factory in MODELS.items()}
    while True:
        line = [sys.stdin.readline() if rank == 0 else None]
        dist.broadcast_object_list(line)
        if not line[0]:
            break
        steps, name = line[0].strip().split(maxsplit=1)
        train(models[name], rank, REPLICAS, int(steps))
        if rank == 0:
            print("done", flush=True)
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
            if not job.stdout.readline():
                raise SystemExit(f"torchrun ended with status {job.wait()}")

        yield run


def compare(rounds, steps):
    """Both are timed from here, so a step's time includes its share of the call."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # What torchrun does for its own processes.
    with torchrun() as under_torchrun, aiorpc.spawn(REPLICAS) as workers:
        for name, factory in MODELS.items():
            group = DataParallel.create(workers, factory).wait()
            theirs, ours = [], []
            for _ in range(rounds + 1):
                start = time.perf_counter()
                under_torchrun(name, steps)
                middle = time.perf_counter()
                group.run(train, steps).wait()
                theirs.append((middle - start) / steps)
                ours.append((time.perf_counter() - middle) / steps)
            del theirs[0], ours[0]  # The first round warms up.
            ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
            yield name, duration(statistics.median(theirs)), duration(statistics.median(ours)), f"{ratio:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        serve_under_torchrun()
    else:
        rows = list(compare(2, 3) if options.quick else compare(15, 30))
        print_table(("a step on 2 replicas", "torchrun", "DataParallel.run", "time ratio"), rows)


if __name__ == "__main__":
    main()
