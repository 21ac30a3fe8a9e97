"""The cycle collector frees what calls have left behind, and nothing that a backward pass still needs."""

import gc
import weakref

import torch
from torch.utils.checkpoint import checkpoint

import aiorpc
from tests.support import eventually


def taken_for_garbage(make):
    """The tensor, after a collection that thought it unreachable.

    That happens to its node if an operator on another thread starts to use it in the middle of a collection.
    """
    rescued = []

    class Cycle:
        def __del__(self):
            rescued.append(self.tensor)

    cycle = Cycle()
    cycle.tensor, cycle.itself = make(), cycle
    del cycle
    gc.collect()
    return rescued.pop()


def test_a_collection_does_not_release_the_graph_of_a_live_result(plain_workers):
    worker, x = plain_workers[0], torch.ones(2, requires_grad=True)
    y = taken_for_garbage(lambda: settled(worker, worker.call(torch.mul, x, 2).wait()))
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_collection_does_not_release_the_draws_of_a_checkpoint(plain_workers):
    def dropped(x):
        return worker.call(torch.dropout, x, 0.5, True).wait()

    worker, x = plain_workers[0], torch.ones(256, requires_grad=True)
    y = taken_for_garbage(lambda: settled(worker, checkpoint(dropped, x, use_reentrant=True)))
    y.sum().backward()
    assert torch.equal(x.grad, y)


class AsksInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor.to_here().wait(), None


def test_a_collection_does_not_release_a_ref_that_a_users_function_holds(plain_workers):
    worker, x = plain_workers[0], torch.ones(2, requires_grad=True)
    y = taken_for_garbage(lambda: settled(worker, AsksInBackward.apply(x, worker.remote(float, 3))))
    settled(worker, y).sum().backward()
    assert x.grad.tolist() == [3, 3]


def settled(worker, result):
    """A later call leaves the runtime with nothing of this one."""
    worker.stats().wait()
    return result


class Keeper:
    def keep(self, x):
        self.kept = x

    def collect(self):
        self.kept = taken_for_garbage(lambda: vars(self).pop("kept"))

    def doubled(self):
        return 2 * self.kept


def test_a_collection_does_not_cut_a_kept_argument_from_its_history(plain_workers):
    keeper, x = plain_workers[0].remote(Keeper), torch.ones(2, requires_grad=True)
    keeper.call("keep", 3 * x).wait()
    keeper.call("collect").wait()
    keeper.call("doubled").wait().sum().backward()
    assert x.grad.tolist() == [6, 6]


class Hooker:
    def hook(self, module, x):
        module.weight.register_hook(lambda grad: grad * x.mean())
        self.weight = weakref.ref(module.weight)

    def is_free(self):
        gc.collect()
        return self.weight() is None


async def test_a_module_whose_hook_holds_another_argument_is_freed(workers):
    hooker = workers[0].remote(Hooker)
    await hooker.call("hook", torch.nn.Linear(2, 2), torch.ones(2, requires_grad=True))
    await eventually(lambda: hooker.call("is_free"))


async def test_a_closed_servers_object_is_freed_though_it_kept_an_argument():
    async def serve_once():
        service, keeper = aiorpc.Service(), Keeper()
        service.expose(keeper, name="keeper", grad=True)
        async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
            await client.call("keeper.keep", torch.ones(2, requires_grad=True))
        return weakref.ref(keeper)

    def is_free():
        gc.collect()
        return keeper() is None

    keeper = await serve_once()
    await eventually(is_free)
