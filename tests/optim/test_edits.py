"""What a program does to an optimizer's insides, and classes that need all of them: right, or refused."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_state, layer
from tests.optim.test_settings import Averaging, backward_both, split_and_whole


@pytest.mark.parametrize(
    "reset",
    [
        lambda it: it.state.clear(),
        lambda it: setattr(it, "state", {}),
        lambda it: it.__setstate__({"state": {}}),
    ],
)
async def test_the_state_can_be_reset(workers, reset):
    model, ours, local, theirs = await split_and_whole(workers, torch.optim.Adam, lr=0.1)
    for step in range(2):
        await backward_both(model, local, step)
        ours.step(), theirs.step()
        reset(ours), theirs.state.clear()
    await assert_same_state(model, local)


async def test_the_states_entries_are_refused(workers):
    _, ours, _, _ = await split_and_whole(workers, torch.optim.Adam, lr=0.1)
    first = ours.param_groups[0]["params"][0]
    uses = [lambda it: it[first], lambda it: it.pop(first, None), lambda it: it.values(), len, list, bool]
    for use in uses:
        with pytest.raises(TypeError, match="load_state_dict"):
            use(ours.state)
    with pytest.raises(TypeError, match="load_state_dict"):
        ours.state = {first: {}}


@pytest.mark.parametrize(
    "edit",
    [
        lambda groups: groups[0]["params"].pop(),
        lambda groups: groups[0]["params"].append(nn.Parameter(torch.ones(2))),
        lambda groups: groups[0].update(params=[nn.Parameter(torch.ones(2))] * 8),
        lambda groups: groups.append({**groups[0], "params": []}),
        lambda groups: groups.clear(),
        lambda groups: groups[0].pop("momentum"),
    ],
)
async def test_regrouping_is_refused_before_the_step(workers, edit):
    model, ours, local, _ = await split_and_whole(workers, torch.optim.SGD, lr=0.1)
    await backward_both(model, local)
    edit(ours.param_groups)
    with pytest.raises(RuntimeError, match=r"cannot be (added, )?removed"):
        ours.step()
    await assert_same_state(model, local)


class ByDefaults(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["weight_decay"] = self.defaults["weight_decay"]
        super().step()


async def test_edited_defaults_and_replaced_groups_reach_the_workers(workers):
    model, _, local, _ = await split_and_whole(workers, torch.optim.SGD, lr=0.1)
    ours = await DistributedOptimizer.create(ByDefaults, model.stages[0], lr=0.1)
    theirs = ByDefaults(local[0].parameters(), lr=0.1)
    for each in (ours, theirs):
        each.defaults.update(weight_decay=0.5, lr=0.3)
        each.param_groups = [{**group, "lr": 0.2} for group in each.param_groups]
    added = ours.add_param_group({"params": model.stages[1]})
    with pytest.raises(RuntimeError, match="await add_param_group"):
        ours.step()
    await added
    theirs.add_param_group({"params": local[1].parameters()})
    await backward_both(model, local)
    ours.step(), theirs.step()
    await assert_same_state(model, local)


async def test_a_setting_that_is_read_while_a_step_writes_it_fails_the_step(workers):
    model, ours, local, _ = await split_and_whole(workers, Averaging, lr=0.1)
    await backward_both(model, local)
    step = ours.step()
    ours.param_groups[0]["lr"] = 1 / (1 + ours.param_groups[0]["k"])
    with pytest.raises(RuntimeError, match="'k' was read"):
        await step
    assert type(copy.copy(ours.param_groups[0])) is dict
    assert pickle.loads(pickle.dumps((await ours.state_dict())["param_groups"]))[0]["k"] == 1


def test_a_thread_waits_for_a_setting_that_a_step_writes(plain_workers):
    module = RemoteModule.create(plain_workers[0], layer(0)).wait()
    ours = DistributedOptimizer.create(Averaging, module, lr=0.1).wait()
    module(torch.ones(4)).wait().sum().backward()
    ours.step()
    assert ours.param_groups[0]["k"] == 1


def gradients_in(optimizer):
    return [each.grad for group in optimizer.param_groups for each in group["params"]]


class Clipping(torch.optim.Adam):
    def step(self):
        nn.utils.clip_grad_norm_([each for group in self.param_groups for each in group["params"]], 1.0)
        super().step()


class ByLargestWeight(torch.optim.SGD):
    def step(self):
        largest = max(each.abs().max().item() for group in self.param_groups for each in group["params"])
        for gradient in gradients_in(self):
            gradient /= largest
        super().step()


class SkippingOverflows(torch.optim.SGD):
    def step(self):
        if all(gradient.isfinite().all() for gradient in gradients_in(self)):
            super().step()


class Noisy(torch.optim.SGD):
    def step(self):
        for gradient in gradients_in(self):
            gradient += torch.randn_like(gradient)
        super().step()


class NoisyAndNormalized(Noisy):
    def step(self):
        norm = nn.utils.get_total_norm(gradients_in(self))
        for gradient in gradients_in(self):
            gradient /= norm
        super().step()


class ClippingLate(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        if self.steps > 20:
            nn.utils.clip_grad_norm_([each for group in self.param_groups for each in group["params"]], 1.0)
        super().step()


class ClippingOnRequest(torch.optim.SGD):
    """It insists on whole blocks."""

    def step(self):
        for group in self.param_groups:
            assert all(len(each) % 4 == 0 for each in group["params"])
            if group.get("max_norm"):
                nn.utils.clip_grad_norm_(group["params"], group["max_norm"])
        super().step()


async def test_coupling_that_is_switched_on_later_is_refused_before_the_step(workers):
    local = nn.Sequential(layer(0, 4, 8), layer(1, 8, 8))
    stages = [await RemoteModule.create(*each) for each in zip(workers, local, strict=False)]
    model = Pipeline(stages, microbatches=1)
    optimizer = await DistributedOptimizer.create(ClippingOnRequest, [model], lr=0.1)
    optimizer.param_groups[0]["momentum"] = 0.9
    await optimizer.step()
    await aiorpc.backward((await model(torch.ones(2, 4))).sum())
    optimizer.param_groups[0]["max_norm"] = 1.0
    for _ in range(2):
        with pytest.raises(TypeError, match="from other parameters too"):
            await optimizer.step()
    await assert_same_state(model, local)


class LayerWise(torch.optim.SGD):
    def step(self):
        for gradient in gradients_in(self):
            gradient /= gradient.norm().item()
        super().step()


@pytest.mark.parametrize(
    "kind",
    [
        Clipping,
        ClippingLate,
        SkippingOverflows,
        ByLargestWeight,
        NoisyAndNormalized,
        functools.partial(Clipping),
    ],
)
async def test_a_class_that_couples_parameters_needs_them_in_one_place(workers, kind):
    with pytest.raises(TypeError, match="from other parameters too"):
        await split_and_whole(workers, kind, lr=0.0)
    module = await RemoteModule.create(workers[0], layer(0))
    optimizer = await DistributedOptimizer.create(kind, module, lr=0.1)
    with pytest.raises(TypeError, match="from other parameters too"):
        await optimizer.add_param_group({"params": layer(1)})
    assert len(optimizer.param_groups) == 1


class PlainAdam(torch.optim.Adam): ...


class PlainAdafactor(torch.optim.Adafactor): ...


@pytest.mark.parametrize("kind", [LayerWise, PlainAdam, PlainAdafactor, Noisy])
async def test_a_class_that_does_not_is_taken(workers, kind):
    model, ours, local, theirs = await split_and_whole(workers, kind, lr=0.1)
    await backward_both(model, local)
    await ours.step(), theirs.step()
    if kind is not Noisy:
        await assert_same_state(model, local)


async def test_stages_that_shared_a_weight_stay_tied_and_copies_of_one_module_do_not(workers):
    local, ids = nn.Sequential(nn.Embedding(7, 4), *[nn.Linear(4, 4)] * 2, nn.Linear(4, 7)), torch.arange(4)
    local[3].weight = local[0].weight
    stages = [await RemoteModule.create(workers[at % 3], each) for at, each in enumerate(local)]
    local[2] = copy.deepcopy(local[1])
    model = Pipeline(stages, microbatches=2)
    ours = await DistributedOptimizer.create(torch.optim.Adam, [model], lr=0.1)
    model.forward_backward(ids, target=ids + 1, loss_fn=cross_entropy)
    ours.step()
    cross_entropy(local(ids), ids + 1).backward()
    torch.optim.Adam(local.parameters(), lr=0.1).step()
    await assert_same_state(model, local)


@pytest.mark.parametrize("embedding_is", ["a local module", "local parameters", "an argument"])
async def test_a_shared_weight_stays_tied_however_it_travels(workers, embedding_is):
    embedding, head, ids = nn.Embedding(7, 4), nn.Linear(4, 7), torch.arange(4)
    head.weight = embedding.weight
    local = copy.deepcopy(nn.Sequential(embedding, head))
    last = await RemoteModule.create(workers[1], nn.Sequential, (head,))
    if embedding_is == "an argument":
        first = await RemoteModule.create(workers[0], nn.Sequential, (embedding,))
        params, hidden = [first], await first(ids)
    else:
        params = [embedding] if embedding_is == "a local module" else list(embedding.parameters())
        hidden = embedding(ids)
    await aiorpc.backward(cross_entropy(await last(hidden), ids + 1))
    await (await DistributedOptimizer.create(torch.optim.Adam, [*params, last], lr=0.1)).step()
    cross_entropy(local(ids), ids + 1).backward()
    torch.optim.Adam(local.parameters(), lr=0.1).step()
    await assert_same_state(last, nn.Sequential(local[1]))


async def test_a_tied_weight_with_a_hook_is_refused(workers):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    remote = await RemoteModule.create(workers[0], second)
    first.weight.register_hook(torch.sign)
    with pytest.raises(ValueError, match="gradient hook"):
        await DistributedOptimizer.create(torch.optim.SGD, [first, remote], lr=0.1)


async def test_copies_of_a_shared_weight_that_have_drifted_are_tied_only_on_request(workers):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    remote = await RemoteModule.create(workers[0], second)
    nn.init.ones_(first.weight)
    with pytest.raises(ValueError, match="differ by now"):
        await DistributedOptimizer.create(torch.optim.SGD, [first, remote], lr=0.1)
    assert not torch.equal((await remote.state_dict())["weight"], first.weight)
    tied = [(first.weight, remote.parameter("weight"))]
    await DistributedOptimizer.create(torch.optim.SGD, [first, remote], tied=tied, lr=0.1)
    assert torch.equal((await remote.state_dict())["weight"], first.weight)
