"""What the workers serve. The first argument of a handler is the ticket that identifies its call."""

import asyncio
import contextlib
import time

import torch

import aiorpc

service = aiorpc.Service()
journal = None  # Set when the worker starts.
unfinished = set()  # Tickets of generators and waits whose `finally` has not run.


def pattern(seed, size):
    """Cheap to make, and different at every position and for every seed."""
    return torch.arange(seed, seed + size, dtype=torch.int64)


@contextlib.contextmanager
def _running(ticket):
    journal.ran(ticket)
    unfinished.add(ticket)
    try:
        yield
    finally:
        unfinished.discard(ticket)


@service.expose
def make(ticket, seed, size):
    journal.ran(ticket)
    return pattern(seed, size)


@service.expose
def increment(ticket, tensor):
    journal.ran(ticket)
    return tensor.add_(1)


@service.expose
async def incremented(ticket, tensor):
    journal.ran(ticket)
    return tensor + 1


@service.expose
def fail(ticket):
    journal.ran(ticket)
    raise ValueError(ticket)


@service.expose
def pass_on(ticket, route, value):
    """Blocks on a nested call to each worker of `route`. The last one fetches the value if it is a ref."""
    journal.ran(ticket)
    if route:
        return aiorpc.current().peers[route[0]].call("pass_on", ticket + 1, route[1:], value).wait()
    return value.to_here().wait() if isinstance(value, aiorpc.RRef) else value


@service.expose
async def wait_for_ever(ticket, route):
    with _running(ticket):
        if route:
            await aiorpc.current().peers[route[0]].call("wait_for_ever", ticket + 1, route[1:])
        await asyncio.Event().wait()


@service.expose
def poll_for_ever(ticket, _route):
    with _running(ticket):
        while not aiorpc.current().cancelled:
            time.sleep(0.01)


@service.expose
def count(ticket, seed, size, items):
    with _running(ticket):
        for index in range(items):
            yield pattern(seed + index, size)


@service.expose
async def count_async(ticket, seed, size, items):
    with _running(ticket):
        for index in range(items):
            yield pattern(seed + index, size)


@service.expose
def incremented_each(ticket, tensors):
    with _running(ticket):
        for tensor in tensors:
            yield tensor + 1


@service.expose
def incremented_item(item):
    return increment(*item)


@service.expose
class Shelf:
    def __init__(self, ticket):
        journal.ran(ticket)
        self._items = []

    def put(self, ticket, item):
        journal.ran(ticket)
        self._items.append(item)
        return len(self._items)

    def get(self, ticket, index):
        journal.ran(ticket)
        return self._items[index]


def initial_weight(seed, width):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(width, width, generator=generator, dtype=torch.float64) / width**0.5).requires_grad_()


def descend(weight):
    weight.detach().sub_(weight.grad, alpha=0.01)
    weight.grad = None


@service.expose(grad=True)
class Layer:
    def __init__(self, ticket, seed, width):
        journal.ran(ticket)
        self._weight, self._state = initial_weight(seed, width), 0
        self._hooks = []

    def forward(self, ticket, x):
        journal.ran(ticket)
        y = torch.tanh(x @ self._weight)
        hook = y.register_hook(torch.utils.hooks.unserializable_hook(lambda _: journal.ran(ticket + 1)))
        self._hooks.append(hook)
        return y

    def forget_hooks(self, ticket):
        """A second derivative rightly runs through a node again."""
        journal.ran(ticket)
        for hook in self._hooks:
            hook.remove()

    def recur(self, ticket, x):
        self._state = self.forward(ticket, x + self._state)
        return self._state

    def step(self, ticket):
        journal.ran(ticket)
        descend(self._weight)
        return self._weight.detach()


def stage(seed):
    layer = torch.nn.Linear(16, 16, bias=False)
    layer.weight = torch.nn.Parameter(initial_weight(seed, 16))
    return torch.nn.Sequential(layer, torch.nn.Tanh())


class Residual(torch.nn.Module):
    """Its input skips across the stages."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(map(stage, range(3)))

    def forward(self, x):
        hidden = x
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden + x
