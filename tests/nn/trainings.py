"""Kinds of training for `Recovery`, each with many sorts of state. A step calls `trip` at its moments."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from aiorpc.nn import DataParallel, Pipeline, RemoteModule, split
from aiorpc.optim import DistributedOptimizer, GradScaler

WIDTH = 8
MOMENTS = ("forward", "backward", "step", "end")


class Drifting(nn.Module):
    """Has a counter, a buffer that it replaces, and one that no state dict has."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("ramp", torch.linspace(1, 2, WIDTH), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return (x - self.mean) * self.ramp * (1 + self.calls / 100)


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(WIDTH, WIDTH)


def block(seed):
    return nn.Sequential(linear(seed), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.2))


def drifting_block(seed):
    return block(seed).append(Drifting())


def network(make=block):
    """One weight is tied across workers, one is frozen, and the last block stays with the caller."""
    model = nn.Sequential(*map(make, range(4)))
    model[2][0].weight = model[0][0].weight
    model[1][0].bias.requires_grad_(False)
    return model


def place(model, workers):
    return split(model, {"[01]": workers[0], "2": workers[1 % len(workers)]}).wait()


@dataclasses.dataclass
class Training:
    stateful: list
    step: Callable
    state: Callable
    workers: int = 2


def copied(state):
    return {name: value.clone() for name, value in state.items()}


def split_model(workers, trip):
    """With torch's optimizer and scaler. The gradients of two steps add up."""
    model = place(network(drifting_block), workers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)

    def step(number, x):
        trip("forward")
        loss = F.mse_loss(model(x), x + torch.randn_like(x))
        trip("backward")
        scaler.scale(loss).backward()
        if number % 2:
            scaler.unscale_(optimizer)
            trip("step")
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        else:
            trip("step")
        trip("end")
        return loss.detach()

    return Training([model, optimizer, scheduler, scaler], step, lambda: copied(model.state_dict()))


def _with_ours(trip, params, backward, state, *stateful):
    """Nothing of the optimizer is awaited."""
    optimizer = DistributedOptimizer.create(torch.optim.AdamW, params, lr=0.01).wait()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = GradScaler(init_scale=8, growth_interval=2)

    def step(number, x):
        optimizer.zero_grad()
        trip("forward")
        loss = backward(x, lambda output, target: scaler.scale(F.mse_loss(output, target)))
        scaler.unscale_(optimizer)
        trip("step")
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        trip("end")
        return loss

    return Training([*stateful, optimizer, scheduler, scaler], step, state)


def _pipelined(trip, pipeline):
    def backward(x, loss_fn):
        started = pipeline.forward_backward(x, target=x, loss_fn=loss_fn)
        trip("backward")
        return started.wait()

    return _with_ours(trip, [pipeline], backward, lambda: copied(pipeline.state_dict().wait()), pipeline)


def pipelined_model(workers, trip):
    model = network()
    model[3] = nn.Linear(WIDTH, WIDTH)
    return _pipelined(trip, Pipeline(place(model, workers), microbatches=2))


def pipelined_modules(workers, trip):
    stages = [RemoteModule.create(workers[at % len(workers)], block, (at,)).wait() for at in range(2)]
    return _pipelined(trip, Pipeline(stages, microbatches=2))


def _called(trip, forward):
    def backward(x, loss_fn):
        loss = loss_fn(forward(x), x)
        trip("backward")
        loss.backward()
        return loss.detach()

    return backward


def remote_modules(workers, trip):
    """The workers' own generators decide the dropout. One parameter is the caller's."""
    first, second = (RemoteModule.create(workers[at], drifting_block, (at,)).wait() for at in range(2))
    scale = nn.Parameter(torch.ones(WIDTH))
    params = [{"params": [first, scale]}, {"params": second.parameters().wait(), "weight_decay": 0.5}]
    backward = _called(trip, lambda x: second(first.remote(x).by_value()).wait() * scale)

    def state():
        return [first.state_dict().wait(), second.state_dict().wait(), scale.detach().clone()]

    return _with_ours(trip, params, backward, state, first, second)


def replica():
    return nn.Sequential(block(0), block(1), nn.Linear(WIDTH, WIDTH))


def data_parallel(workers, trip):
    """Three replicas, so that the order of a sum matters."""
    model = DataParallel.create(workers[:3], replica).wait()
    backward = _called(trip, lambda x: model(x).wait())
    training = _with_ours(
        trip, [model], backward, lambda: [each.state_dict().wait() for each in model.replicas], model
    )
    return dataclasses.replace(training, workers=3)


KINDS = [split_model, pipelined_model, pipelined_modules, remote_modules, data_parallel]


def batches(count):
    """They come from the default generator, between the steps."""
    torch.manual_seed(1)
    return (torch.randn(12, WIDTH) for _ in range(count))
