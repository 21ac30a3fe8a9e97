"""A checkpoint's recomputation draws what its forward drew, and nobody else notices."""

import asyncio
import concurrent.futures
import functools
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import aiorpc
from aiorpc._torch import generators
from tests.autograd.masks import check_overlapping_checkpoints, dropout
from tests.support import PATIENCE, TOKEN, run_python

same = torch.testing.assert_close
both_kinds = pytest.mark.parametrize("reentrant", [False, True])


def ones():
    return torch.ones(256, requires_grad=True)


@both_kinds
async def test_checkpoints_may_overlap_on_a_worker(workers, reentrant):
    await check_overlapping_checkpoints(workers[0], "cpu", reentrant)


def pausing(x, barrier):
    """Lets `draw_in_the_pause` come between its two draws."""
    x = dropout(x)
    barrier.wait(PATIENCE), barrier.wait(PATIENCE)
    return dropout(x)


def draw_in_the_pause(barrier, seed=None):
    barrier.wait(PATIENCE)
    if seed is not None:
        torch.manual_seed(seed)
    drawn = torch.rand(256)
    barrier.wait(PATIENCE)
    return drawn


@both_kinds
@pytest.mark.parametrize("seed", [None, 5])
async def test_a_handler_beside_a_recomputation_draws_on_from_where_the_generator_was(
    workers, reentrant, seed
):
    worker, x = workers[0], ones()
    barrier = worker.remote(threading.Barrier, 2).by_value()
    await worker.call(lambda: torch.manual_seed(0) and None)
    y, first = await asyncio.gather(
        worker.call(checkpoint, pausing, x, barrier, use_reentrant=reentrant),
        worker.call(draw_in_the_pause, barrier),
    )
    _, second = await asyncio.gather(aiorpc.backward(y.sum()), worker.call(draw_in_the_pause, barrier, seed))
    same(x.grad, y.detach())

    torch.manual_seed(0)
    half, expected_first = dropout(ones()), torch.rand(256)
    same((y, first), (dropout(half), expected_first))
    if seed is not None:
        torch.manual_seed(seed)
    same((second, await worker.call(torch.rand, 4)), (torch.rand(256), torch.rand(4)))


def nested(x):
    return dropout(aiorpc.current().peers["worker1"].call(dropout, x).wait())


async def on_the_loop(x):
    await asyncio.sleep(0)
    return dropout(x)


def reseeding(x):
    x = dropout(x)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return dropout(x)


def on_a_helper_thread(x):
    with concurrent.futures.ThreadPoolExecutor(1) as helper:
        return dropout(x * helper.submit(torch.rand, 256).result())


def checkpointing(x):
    return checkpoint(dropout, x, use_reentrant=False)


@both_kinds
@pytest.mark.parametrize(
    "handler", [dropout, nested, on_the_loop, reseeding, on_a_helper_thread, checkpointing]
)
def test_a_checkpoint_around_a_call_changes_nothing(plain_workers, reentrant, handler):
    def forward(x, scale):
        twice = plain_workers[0].call(handler, plain_workers[0].remote(handler, x).by_value()).wait()
        return dropout(twice) * scale

    def train(run):
        torch.manual_seed(0)
        for index, worker in enumerate(plain_workers):
            worker.call(lambda seed: torch.manual_seed(seed) and None, index + 1).wait()
        x, scale = ones(), ones()
        outputs = [run(x, scale) for _ in range(2)]
        sum(outputs).sum().backward()
        return (
            outputs,
            x.grad,
            scale.grad,
            [each.call(torch.rand, 2).wait() for each in plain_workers],
            torch.rand(2),
        )

    same(train(functools.partial(checkpoint, forward, use_reentrant=reentrant)), train(forward))


def test_a_relayed_call_is_replayed_too(plain_workers):
    options = {"token": TOKEN, "allow_code": True}
    with aiorpc.connect(plain_workers[0].address, **options) as stranger:
        layer = stranger.call(lambda: aiorpc.current().peers["worker1"].remote(nn.Dropout)).wait()
        x, scale = ones(), ones()
        y = checkpoint(lambda x: layer.call("forward", x).wait() * scale, x, use_reentrant=False)
        y.sum().backward()
    same((x.grad, scale.grad), (y.detach(), y.detach()))


def test_a_recomputation_on_another_worker_raises_only_if_it_draws(plain_workers):
    def through(handler):
        replicas, x = iter(plain_workers), ones()
        checkpoint(
            lambda x: next(replicas).call(handler, x).wait().square(), x, use_reentrant=False
        ).sum().backward()
        return x.grad

    same(through(torch.neg), torch.full((256,), 2.0))
    with pytest.raises(RuntimeError, match="recomputation of a checkpoint draws random numbers"):
        through(dropout)


def test_a_random_batched_function_cannot_be_recomputed():
    service = aiorpc.Service()
    service.expose(lambda x: [dropout(each) for each in x], name="noise", batch=aiorpc.Batch())
    with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        y = checkpoint(lambda x: client.call("noise", x.detach()).wait() * x, ones(), use_reentrant=False)
        with pytest.raises(RuntimeError, match="batched function"):
            y.sum().backward()
    assert not generators.gate.users, "random operators would take the lock for good"


def test_a_selective_checkpoint_may_leave_a_draw_out(plain_workers):
    def forward(x):
        return dropout(x * torch.randn(3).sum())

    x, contexts = (
        ones(),
        functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.randn.default]),
    )
    y = checkpoint(forward, x, use_reentrant=False, context_fn=contexts)
    y.sum().backward()
    same(x.grad, y.detach())


def test_a_program_without_calls_has_the_numbers_that_it_has_without_aiorpc():
    script = """
        import torch, aiorpc
        from torch import nn
        from torch.utils.checkpoint import checkpoint

        def numbers():
            torch.manual_seed(0)
            block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, activation=nn.RReLU())
            compiled = torch.compile(nn.Dropout(), backend="aot_eager")

            def forward(x):
                draws = torch.randperm(8), torch.randint(9, (8,)), torch.poisson(x * x), torch.normal(x, 1)
                noise = sum(draws).detach() + torch.multinomial(torch.ones(9), 8) + torch.randn_like(x)
                return checkpoint(block, compiled(x) * noise, use_reentrant=False)

            x, found = torch.randn(3, 2, 8, requires_grad=True), []
            for reentrant in (False, True):
                checkpoint(forward, x, use_reentrant=reentrant).square().sum().backward()
                found += [x.grad.clone(), torch.rand(3)]
                found += [torch.vmap(torch.rand_like, randomness="different")(x)]
            return found + [p.grad for p in block.parameters()]

        expected = numbers()
        torch.compiler.reset()
        with aiorpc.serve(aiorpc.Service()):
            torch.testing.assert_close(numbers(), expected, rtol=0, atol=0)
    """
    run_python(script)
