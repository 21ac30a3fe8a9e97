"""What an optimizer keeps outside its parameters' state: in its groups, under names, and by hooks."""

import copy

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule
from aiorpc.optim import DistributedOptimizer, GradScaler
from tests.nn.models import assert_same_state, batch, layer

same = torch.testing.assert_close


class Averaging(torch.optim.Optimizer):
    """Keeps state in each of the odd places that schedule-free and other published optimizers use."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0, "is_training": True})
        self.total = 0.0
        self.register_state_dict_post_hook(lambda it, saved: saved | {"total": it.total})
        self.register_load_state_dict_pre_hook(lambda it, saved: setattr(it, "total", saved["total"]))

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for group in self.param_groups:
            group["k"] += 1
            group.setdefault("lr_sum", torch.zeros(())).add_(group["lr"])
            self.total += group["lr"]
            for p in group["params"]:
                p -= (group["lr_sum"] / group["k"] + self.total / self.state["steps"]) * p.grad

    def train(self, mode=True):
        for group in self.param_groups:
            if group["is_training"] != mode:
                group["is_training"] = mode
                for p in group["params"]:
                    p.data.mul_(0.5 if mode else 2)

    def eval(self):
        self.train(False)


async def split_and_whole(workers, optimizer_class, **defaults):
    stages = [await RemoteModule.create(worker, layer, (seed,)) for seed, worker in enumerate(workers[:2])]
    model, local = Pipeline(stages, microbatches=1), nn.Sequential(layer(0), layer(1))
    ours = await DistributedOptimizer.create(optimizer_class, [model], **defaults)
    return model, ours, local, optimizer_class(local.parameters(), **defaults)


async def backward_both(model, local, seed=0):
    await aiorpc.backward((await model(batch(seed))).square().sum())
    local(batch(seed)).square().sum().backward()


def settings(optimizer):
    return [
        {name: value for name, value in group.items() if name != "params"} for group in optimizer.param_groups
    ]


@pytest.mark.parametrize("awaits", [True, False])
async def test_the_optimizer_and_a_scheduler_both_write_to_the_groups(workers, awaits):
    model, ours, local, theirs = await split_and_whole(workers, Averaging, lr=0.1)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (ours, theirs)]
    await backward_both(model, local)
    for _ in range(5):
        last = ours.step()
        if awaits:
            await last
        theirs.step()
        for schedule in schedules:
            schedule.step()
    saved = ours.state_dict()
    await last
    same(await saved, theirs.state_dict())
    same(settings(ours), settings(theirs))
    for stage, expected in zip(model.stages, local, strict=True):
        await assert_same_state(stage, expected)


async def test_a_change_here_wins_over_a_step_that_is_under_way(workers):
    model, ours, local, _ = await split_and_whole(workers, Averaging, lr=0.1)
    await backward_both(model, local)
    step = ours.step()
    ours.param_groups[0]["k"] = 10
    await step
    await ours.step()
    assert ours.param_groups[0]["k"] == 11


async def test_all_of_it_is_loaded_and_the_modes_can_be_switched(workers):
    model, ours, local, theirs = await split_and_whole(workers, Averaging, lr=0.1)
    await backward_both(model, local)
    theirs.step(), theirs.eval()
    for stage, module in zip(model.stages, local, strict=True):
        stage.load_state_dict(module.state_dict())
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for name in ("train", "step", "eval"):
        await getattr(ours, name)()
        getattr(theirs, name)()
        same(settings(ours), settings(theirs))
        await assert_same_state(model.stages[1], local[1])
    same(await ours.state_dict(), theirs.state_dict())


class Normalizing(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            if "normalizes" in group:  # Or it would be refused from the start.
                group["norm"] = nn.utils.get_total_norm([p.grad for p in group["params"]]).item()


async def test_a_statistic_of_all_parameters_cannot_come_from_some(workers):
    model, ours, local, _ = await split_and_whole(workers, Normalizing)
    await backward_both(model, local)
    ours.param_groups[0]["normalizes"] = None  # Nor does this count as switching it on.
    with pytest.raises(RuntimeError, match="'norm' differs between its parts"):
        await ours.step()


class Remembering(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {
            "first": getattr(self, "first", self.param_groups[0]["params"][0].detach())
        }

    def load_state_dict(self, saved):
        self.first = saved["first"] + 1
        super().load_state_dict(saved)


async def test_an_entry_that_differs_between_workers_goes_back_to_each(workers):
    _, ours, local, _ = await split_and_whole(workers, Remembering)
    await ours.load_state_dict(await ours.state_dict())
    saved = await ours.state_dict()
    (entries,) = saved["first"].values()
    same([value for _, value in entries], [stage[0].weight + 1 for stage in local])
    with pytest.raises(ValueError, match="placed as they were"):
        (await DistributedOptimizer.create(Remembering, [local])).load_state_dict(saved)


async def test_state_dict_hooks_run_here(workers):
    _, ours, _, theirs = await split_and_whole(workers, torch.optim.SGD, lr=0.1)
    seen = {ours: [], theirs: []}
    for each in seen:
        each.register_state_dict_pre_hook(lambda it: it.param_groups[0].update(lr=0.2))
        each.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
        each.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
        each.register_load_state_dict_post_hook(lambda it: seen[it].append(it.param_groups[0]["lr"]))
    saved = await ours.state_dict()
    assert saved == theirs.state_dict()
    await ours.load_state_dict(saved)
    theirs.load_state_dict(saved)
    assert seen[ours] == seen[theirs] == [0.2]


async def test_torchs_tools_on_the_placeholders_name_the_fix(workers):
    _, ours, local, _ = await split_and_whole(workers, torch.optim.SGD, lr=0.1)
    placeholders, scaler = ours.param_groups[0]["params"], torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    for tool in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        with pytest.raises(TypeError, match=r"optimizer\.clip_grad_norm_"):
            tool(placeholders, 1.0)
    for tool in (scaler.unscale_, scaler.step):
        with pytest.raises(TypeError, match=r"aiorpc\.optim\.GradScaler"):
            tool(ours)
    assert [each.shape for each in placeholders] == [each.shape for each in local.parameters()]


@pytest.mark.parametrize("clips", [False, True])
async def test_an_overflow_on_one_worker_skips_the_step_on_all(workers, clips):
    model, ours, local, theirs = await split_and_whole(workers, torch.optim.Adam, lr=0.1)
    scaler, torchs = GradScaler(growth_interval=2), torch.amp.GradScaler("cpu", growth_interval=2)

    def overflow(module):
        module[0].bias.grad[0] = torch.inf

    for step in range(5):
        ours.zero_grad(), theirs.zero_grad()
        await aiorpc.backward(scaler.scale((await model(batch(step))).square().sum()))
        torchs.scale(local(batch(step)).square().sum()).backward()
        if step == 1:
            model.stages[1].ref.call(overflow), overflow(local[1])
        if clips:
            scaler.unscale_(ours), torchs.unscale_(theirs)
            ours.clip_grad_norm_(0.5), nn.utils.clip_grad_norm_(local.parameters(), 0.5)
        pending = scaler.step(ours)
        ours.zero_grad()  # It must not overtake the step.
        await pending
        torchs.step(theirs), torchs.update(), scaler.update()
        assert scaler.state_dict() == torchs.state_dict()
    for stage, expected in zip(model.stages, local, strict=True):
        await assert_same_state(stage, expected)
    resumed = GradScaler()
    resumed.load_state_dict(torchs.state_dict())
    assert resumed.get_scale() == torchs.get_scale()
