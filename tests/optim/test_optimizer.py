import asyncio
import copy
import io
import threading
import types

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_gradients, assert_same_state, batch, gradients_of, layer


class Split:
    """Three layers, of which the last is local, and the same model in one process."""

    async def start(self, workers):
        self.local = nn.Sequential(layer(0), layer(1), layer(2))
        self.a = await RemoteModule.create(workers[0], self.local[0])
        self.b = await RemoteModule.create(workers[1], self.local[1])
        self.head = copy.deepcopy(self.local[2])
        self.params = [self.a, self.b, *self.head.parameters()]
        return self

    async def loss(self, step):
        return self.head(await self.b(self.a.remote(batch(step)).by_value())).square().sum()

    async def backward(self, step):
        await aiorpc.backward(await self.loss(step))
        self.local(batch(step)).square().sum().backward()

    async def train(self, ours, theirs, steps):
        for step in steps:
            ours.zero_grad()
            theirs.zero_grad()
            await self.backward(step)
            ours.step()
            theirs.step()

    async def assert_equal(self):
        await assert_same_state(self.a, self.local[0])
        await assert_same_state(self.b, self.local[1])
        torch.testing.assert_close(self.head.state_dict(), self.local[2].state_dict())


@pytest.fixture
async def model(workers):
    model = await Split().start(workers)
    yield model
    vars(model).clear()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}), (torch.optim.AdamW, {}), (torch.optim.Adagrad, {})],
)
async def test_steps_that_nobody_awaits_match_one_process(model, kind, settings):
    ours = await DistributedOptimizer.create(kind, model.params, **settings)
    await model.train(ours, kind(model.local.parameters(), **settings), range(4))
    await model.assert_equal()


async def test_a_scheduler_drives_groups_of_parameter_refs(model):
    def groups(named):
        return [
            {"params": [each for name, each in named if "bias" in name], "weight_decay": 0.0},
            {"params": [each for name, each in named if "bias" not in name]},
        ]

    named = [*await model.a.named_parameters(), *await model.b.named_parameters()]
    ours = await DistributedOptimizer.create(
        torch.optim.AdamW, groups([*named, *model.head.named_parameters()]), weight_decay=0.5
    )
    theirs = torch.optim.AdamW(groups(list(model.local.named_parameters())), weight_decay=0.5)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.01], 6) for each in (ours, theirs)]
    for step in range(4):
        await model.train(ours, theirs, [step])
        for scheduler in schedulers:
            scheduler.step()
    await model.assert_equal()
    assert (await ours.state_dict())["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("norm_type", [2.0, 1.0, float("inf")])
@pytest.mark.parametrize("local_first", [False, True])
async def test_clipping_uses_the_norm_over_all_processes(model, norm_type, local_first):
    params = model.params[::-1] if local_first else model.params
    ours = await DistributedOptimizer.create(torch.optim.SGD, params, lr=1.0)
    theirs = torch.optim.SGD(model.local.parameters(), lr=1.0)
    await model.backward(0)
    norm = ours.clip_grad_norm_(0.1, norm_type)
    await ours.step()
    expected = nn.utils.clip_grad_norm_(model.local.parameters(), 0.1, norm_type)
    theirs.step()
    assert expected > 0.1
    torch.testing.assert_close(await norm, expected)
    await model.assert_equal()


async def test_a_norm_that_is_not_finite_raises_on_request(model):
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, model.params, lr=1.0)
    assert await optimizer.clip_grad_norm_(1.0) == 0
    await aiorpc.backward(await model.loss(0) * float("inf"))
    with pytest.raises(RuntimeError, match="norm is"):
        await optimizer.clip_grad_norm_(1.0, error_if_nonfinite=True)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


async def test_checkpoints_pass_between_this_optimizer_and_torchs(model):
    ours = await DistributedOptimizer.create(torch.optim.Adam, model.params, lr=0.05)
    theirs = torch.optim.Adam(model.local.parameters(), lr=0.05)
    await model.train(ours, theirs, range(2))
    from_ours, from_theirs = saved_and_loaded(await ours.state_dict()), saved_and_loaded(theirs.state_dict())
    assert from_ours["param_groups"] == from_theirs["param_groups"]
    torch.testing.assert_close(from_ours["state"], from_theirs["state"])

    ours = await DistributedOptimizer.create(torch.optim.Adam, model.params)
    fresh = torch.optim.Adam(model.local.parameters())
    ours.load_state_dict(from_theirs)
    fresh.load_state_dict(from_ours)
    await model.train(ours, fresh, range(2, 4))
    await model.assert_equal()
    torch.testing.assert_close(from_theirs["state"], theirs.state_dict()["state"])


async def test_a_checkpoint_of_another_model_is_refused_and_changes_nothing(model):
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, model.params, lr=0.5)
    with pytest.raises(ValueError, match=r"groups of \[4\] parameters, and the optimizer of \[12\]"):
        optimizer.load_state_dict(torch.optim.SGD(layer(0).parameters(), lr=9).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("head_is_local", [False, True])
@pytest.mark.parametrize("in_context", [False, True])
async def test_tied_parameters_train_as_one(workers, head_is_local, in_context):
    local = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    embedding = await RemoteModule.create(workers[0], local[0])
    head = copy.deepcopy(local[1]) if head_is_local else await RemoteModule.create(workers[1], local[1])
    local[1].weight = local[0].weight
    tied = [(embedding.parameter("weight"), head.weight if head_is_local else head.parameter("weight"))]
    ours = await DistributedOptimizer.create(torch.optim.Adam, [embedding, head], tied=tied, lr=0.1)
    theirs = torch.optim.Adam(local.parameters(), lr=0.1)
    tokens = torch.tensor([0, 3, 3, 1])

    async def step():
        ours.zero_grad()
        hidden = await embedding(tokens)
        await aiorpc.backward((head(hidden) if head_is_local else await head(hidden)).square().sum())
        ours.clip_grad_norm_(1.0)
        return ours.step()

    for _ in range(3):
        if in_context:
            with aiorpc.autograd.context():
                stepped = await step()
        else:
            stepped = await step()
        if head_is_local:
            await stepped
        theirs.zero_grad()
        local(tokens).square().sum().backward()
        nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        theirs.step()
    await assert_same_state(embedding, local[0])
    torch.testing.assert_close(
        head.state_dict() if head_is_local else await head.state_dict(), local[1].state_dict()
    )
    torch.testing.assert_close((await ours.state_dict())["state"], theirs.state_dict()["state"])


async def test_sparse_gradients_are_clipped_and_applied(workers):
    local = nn.Embedding(6, 3, sparse=True)
    table = await RemoteModule.create(workers[0], local)
    ours = await DistributedOptimizer.create(torch.optim.SGD, table, lr=1.0)
    rows = torch.tensor([1, 1, 4])
    await aiorpc.backward((await table(rows)).square().sum())
    local(rows).square().sum().backward()
    local.weight.grad = local.weight.grad.to_dense()
    torch.testing.assert_close(await ours.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(local.weight, 0.5))
    ours.step()
    torch.optim.SGD(local.parameters(), lr=1.0).step()
    await assert_same_state(table, local)


async def test_every_replica_steps_and_they_count_once(workers):
    local = layer(0)
    replicas = [await RemoteModule.create(worker, local) for worker in workers[:2]]
    ours = await DistributedOptimizer.create(torch.optim.Adam, types.SimpleNamespace(replicas=replicas))
    theirs = torch.optim.Adam(local.parameters())
    local(batch(0)).sum().backward()
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    for replica in replicas:
        replica.load_state_dict(local.state_dict())
        await aiorpc.backward((await replica(batch(1))).square().sum())
    theirs.zero_grad()
    local(batch(1)).square().sum().backward()
    torch.testing.assert_close(
        await ours.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(local.parameters(), 0.1)
    )
    ours.step()
    theirs.step()
    for replica in replicas:
        await assert_same_state(replica, local)
    torch.testing.assert_close((await ours.state_dict())["state"], theirs.state_dict()["state"])


def sharing(ref):
    return nn.Sequential(ref.local_value())


async def test_a_parameter_of_two_modules_steps_once(workers):
    local = layer(0)
    inner = await RemoteModule.create(workers[0], local)
    outer = await RemoteModule.create(workers[0], sharing, (inner.ref,))
    ours = await DistributedOptimizer.create(
        torch.optim.SGD, Pipeline([inner, outer], microbatches=1), lr=1.0
    )
    await aiorpc.backward((await outer(batch(0))).square().sum())
    ours.step()
    local(batch(0)).square().sum().backward()
    torch.optim.SGD(local.parameters(), lr=1.0).step()
    await assert_same_state(inner, local)


async def test_a_group_can_be_added_later(model):
    ours = await DistributedOptimizer.create(torch.optim.Adam, model.a, lr=0.1)
    theirs = torch.optim.Adam(model.local[0].parameters(), lr=0.1)
    ours.add_param_group({"params": model.b, "lr": 0.01})
    await ours.add_param_group({"params": model.head})
    theirs.add_param_group({"params": model.local[1].parameters(), "lr": 0.01})
    theirs.add_param_group({"params": model.local[2].parameters()})
    await model.train(ours, theirs, range(2))
    await model.assert_equal()
    torch.testing.assert_close((await ours.state_dict())["state"], theirs.state_dict()["state"])
    with pytest.raises(ValueError, match="more than one parameter group"):
        await ours.add_param_group({"params": model.a.parameter("0.bias")})


async def test_named_parameters_keep_their_names(model):
    ours = await DistributedOptimizer.create(torch.optim.SGD, await model.a.named_parameters(), lr=1.0)
    theirs = torch.optim.SGD(model.local[0].named_parameters(), lr=1.0)
    assert await ours.state_dict() == theirs.state_dict()


def wait_for(_module, event):
    assert event.local_value().wait(30)


def set_event(event):
    event.local_value().set()


@pytest.mark.parametrize("plain", [False, True])
async def test_backward_does_not_overtake_zero_grad(workers, plain):
    local = layer(0)
    module = await RemoteModule.create(workers[0], local)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, module, lr=1.0)
    loss = (await module(batch(0))).square().sum()
    event = workers[0].remote(threading.Event)
    busy = module.ref.call(wait_for, event)
    optimizer.zero_grad()
    backward = asyncio.ensure_future(asyncio.to_thread(loss.backward) if plain else aiorpc.backward(loss))
    assert not (await asyncio.wait([backward], timeout=0.2))[0]
    await asyncio.gather(workers[0].call(set_event, event), busy, backward)
    local(batch(0)).square().sum().backward()
    await assert_same_gradients(module, local)


async def test_zero_grad_can_keep_the_tensors(model):
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, model.params, lr=1.0)
    await model.backward(0)
    optimizer.zero_grad(set_to_none=False)
    model.local.zero_grad(set_to_none=False)
    await assert_same_gradients(model.a, model.local[0])


async def test_a_step_in_a_context_leaves_grad_alone(model):
    ours = await DistributedOptimizer.create(torch.optim.SGD, model.params, lr=0.1)
    await aiorpc.backward(await model.loss(7))
    before = await model.a.ref.call(gradients_of)
    with aiorpc.autograd.context() as context:
        await context.backward(await model.loss(1))
        ours.zero_grad()
        await model.backward(0)
        ours.step(context)
    torch.optim.SGD(model.local.parameters(), lr=0.1).step()
    await model.assert_equal()
    torch.testing.assert_close(await model.a.ref.call(gradients_of), before)
    with pytest.raises(RuntimeError, match="not open"):
        ours.step(context)


def test_plain_code_trains_too(plain_workers):
    local = layer(0)
    module = RemoteModule.create(plain_workers[0], local).wait()
    ours = DistributedOptimizer.create(torch.optim.SGD, [module], lr=0.1).wait()
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)
    for step in range(3):
        for optimizer, output in [(ours, module(batch(step)).wait()), (theirs, local(batch(step)))]:
            optimizer.zero_grad()
            output.square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(module.state_dict().wait(), local.state_dict())


async def test_bad_arguments_say_what_is_wrong(workers, model):
    async def refused(error, match, params, kind=torch.optim.SGD, **settings):
        with pytest.raises(error, match=match):
            await DistributedOptimizer.create(kind, params, **settings)

    weight, bias = model.a.parameter("0.weight"), model.b.parameter("0.bias")
    await refused(ValueError, "empty parameter list", [])
    await refused(ValueError, "empty parameter list", await RemoteModule.create(workers[0], nn.ReLU))
    await refused(TypeError, "not str", ["weight"])
    await refused(TypeError, "await it first", [model.a.parameters()])
    await refused(TypeError, "not a set", {model.a})
    await refused(TypeError, "not a list", [workers[0].remote(list)])
    await refused(ValueError, "not a leaf", [model.head[0].weight * 2])
    await refused(ValueError, "learning rate", model.params, lr=-1.0)
    await refused(ValueError, "learning rate", [model.a, model.b], lr=-1.0)
    await refused(AttributeError, "nope", [model.a.parameter("nope")])
    await refused(ValueError, "more than one", [{"params": model.a}, {"params": weight}])
    await refused(ValueError, "differ in shape", model.params, tied=[(weight, bias)])
    await refused(TypeError, "not a pair", model.params, tied=(weight, bias))
    await refused(ValueError, "neither", model.head, tied=[(weight, model.b.parameter("0.weight"))])
    await refused(TypeError, "closure", model.params, kind=torch.optim.LBFGS)
    optimizer = await DistributedOptimizer.create(torch.optim.SGD, model.params)
    with pytest.raises(TypeError, match="expected a gradient context"):
        optimizer.step(lambda: None)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
