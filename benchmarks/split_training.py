"""A split model with torch's own optimizer, and its weights on their way to another worker."""

import argparse
import statistics
import time

import torch
from torch import nn

import aiorpc
from aiorpc.optim import DistributedOptimizer
from benchmarks.harness import duration, print_table


def layers(count, width):
    halves = ([nn.Linear(width, width) for _ in range(count // 4)] for _ in range(2))
    return nn.Sequential(*map(Bank, halves))


class Bank(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return sum(layer(x) for layer in self.layers)


def median(work, rounds, prepare=lambda: None):
    times = []
    for _ in range(rounds + 2):
        prepare()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def optimizers(workers, count, width, rounds):
    model = aiorpc.nn.split(layers(count, width), {"0": workers[0], "1": workers[1]}).wait()
    parameters = list(model.parameters())
    own, distributed = (
        torch.optim.AdamW(parameters),
        DistributedOptimizer.create(torch.optim.AdamW, [model]).wait(),
    )

    def backward():
        model(torch.ones(width)).square().sum().backward()

    def step_own():
        nn.utils.clip_grad_norm_(parameters, 1.0)
        own.step()
        own.zero_grad()

    def step_distributed():
        distributed.clip_grad_norm_(1.0)
        distributed.step()
        distributed.zero_grad().wait()

    ours, theirs = (median(each, rounds, backward) for each in (step_own, step_distributed))
    return f"{count:,} parameters", duration(ours), duration(theirs), f"{ours / theirs:.2f}x"


def take_weights(model, state):
    model.load_state_dict(state)


def weights(workers, count, width, rounds):
    model = aiorpc.nn.split(layers(count, width), {"0": workers[0], "1": workers[1]}).wait()
    replica, here = workers[2].remote(layers, count, width), [layers(count, width) for _ in range(2)]
    ours = median(lambda: replica.call(take_weights, model.state_dict()).wait(), rounds)
    local = median(lambda: take_weights(here[0], here[1].state_dict()), rounds)
    size = sum(each.nbytes for each in here[0].parameters()) >> 20
    return f"{size} MiB in {count} tensors", duration(ours), duration(local), f"{local / ours:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round")
    rounds = 1 if parser.parse_args().quick else 9
    torch.set_num_threads(1)
    with aiorpc.spawn(3, start_method="fork") as workers:
        rows = [optimizers(workers, *each, rounds) for each in ((100, 256), (10_000, 8))]
        print_table(
            ["clip, step and zero_grad", "torch's AdamW", "DistributedOptimizer", "time over that"], rows
        )
        rows = [weights(workers, *each, rounds) for each in ((64, 2048), (256, 512))]
        print_table(["weights to another worker", "aiorpc", "in one process", "speed"], rows)


if __name__ == "__main__":
    main()
