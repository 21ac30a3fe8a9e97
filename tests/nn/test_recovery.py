"""`Recovery`. Most losses here are ended connections, after which a worker is as empty as a new one."""

import asyncio
import collections
import contextlib
import copy
import dataclasses
import gc
import itertools
import logging
import os
import signal
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import aiorpc
from aiorpc import trees
from aiorpc.client import dialer_of
from aiorpc.concurrency.future import end_of
from aiorpc.nn import DataParallel, Pipeline, Recovery, RemoteModule, split
from aiorpc.nn.recovery import driver, history, ring
from aiorpc.optim import DistributedOptimizer
from tests.nn import trainings
from tests.nn.test_split_transformers import llama
from tests.nn.trainings import KINDS, MOMENTS, WIDTH, batches, block, copied, network, place
from tests.support import TOKEN, run_python


def same(got, want):
    assert_close(got, want, rtol=0, atol=0)


def cut(client):
    dialer = dialer_of(client)
    for each in filter(None, (dialer, dialer._twin)):
        connection = each.latest
        connection.loop.post(connection.close, aiorpc.Disconnected("cut by the test"))
        end_of(connection.ended).wait()


def kill(client, number=signal.SIGKILL):
    os.kill(pid := client.stats().wait()["pid"], number)
    return pid


def train(kind, workers, faults=(), *, steps=8, **options):
    """`faults` has, by a step and a moment in it, what to do when that first comes."""
    faults, current = dict(faults), [0]
    training = kind(workers, lambda moment: faults.pop((current[0], moment), bool)())

    def step(number, x):
        current[0] = number
        return training.step(number, x)

    losses = []
    with Recovery(*training.stateful, **{"every": 3, **options}) as recovery:
        for number, x in enumerate(batches(steps)):
            faults.pop((number, "before"), bool)()
            losses.append(recovery.step(step, number, x).wait())
    assert not faults
    return (losses, training.state()), recovery.failures


def without_recovery(kind, workers, steps=8):
    training = kind(workers, bool)
    return [training.step(number, x) for number, x in enumerate(batches(steps))], training.state()


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_at_any_moment_changes_no_bit(plain_workers, kind):
    moments = enumerate(("before", *MOMENTS, "forward", "before"))
    faults = {(at + 1, moment): lambda at=at: cut(plain_workers[at % 2]) for at, moment in moments}
    got, failures = train(kind, plain_workers, faults | {(0, "step"): lambda: cut(plain_workers[1])})
    same(got, without_recovery(kind, plain_workers))
    assert len(failures) == 8


@pytest.mark.parametrize("kind", KINDS[:3])
def test_with_one_worker_the_caller_keeps_the_copy(plain_workers, kind):
    one = plain_workers[:1]
    same(train(kind, one, {(4, "step"): lambda: cut(one[0])})[0], without_recovery(kind, one))


@pytest.mark.heavy
def test_real_deaths_with_restarts_spares_and_a_frozen_worker(caplog):
    with aiorpc.spawn(3, max_restarts=2, limits=aiorpc.Limits(peer_timeout=1.0)) as fleet:
        kind, frozen = trainings.pipelined_model, []
        want = without_recovery(kind, fleet)
        faults = {
            (1, "backward"): lambda: frozen.append(kill(fleet[0], signal.SIGSTOP)),
            (2, "backward"): lambda: os.kill(frozen[0], signal.SIGCONT),
            (5, "step"): lambda: kill(fleet[1]),  # The one that woke is the spare by now.
        }
        with caplog.at_level(logging.WARNING, "aiorpc"):
            got, failures = train(kind, fleet, faults, spares=[fleet[2]])
        same(got, want)
        assert [each[:4] for each in failures] == [("worker0", "worker2", 1, 1), ("worker1", "worker0", 5, 2)]
        assert [each.split(";")[0] for each in caplog.messages if each.startswith("lost")] == [
            "lost worker0 (now worker2) after 1 steps",
            "lost worker1 (now worker0) after 5 steps",
        ]
        kind = trainings.data_parallel
        same(train(kind, fleet, {(4, "backward"): lambda: kill(fleet[0])})[0], without_recovery(kind, fleet))


@pytest.mark.parametrize(
    ("owner", "method", "calls"),
    [
        (history.History, "_save", 2),
        (ring.Ring, "copy", 2),
        (history.History, "restore", 1),
        (driver.Driver, "_run_again", 1),
    ],
)
@pytest.mark.parametrize("kind", [trainings.split_model, trainings.remote_modules])
def test_a_loss_in_a_snapshot_or_a_recovery(plain_workers, monkeypatch, kind, owner, method, calls):
    original, count = getattr(owner, method), []

    def losing(*args, **kwargs):
        count.append(None)
        if len(count) == calls:
            cut(plain_workers[0])
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, losing)
    got, failures = train(kind, plain_workers, {(5, "step"): lambda: cut(plain_workers[1])})
    same(got, without_recovery(kind, plain_workers))
    assert len(failures) == 2


class Simple:
    def __init__(self, workers, **options):
        self.model = place(network(), workers)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.recovery = Recovery(self.model, self.optimizer, **options)

    def step(self, x):
        self.optimizer.zero_grad()
        (loss := F.mse_loss(self.model(x), x)).backward()
        self.optimizer.step()
        return loss.item()

    def state(self):
        return copied(self.model.state_dict()), copy.deepcopy(self.optimizer.state_dict()["state"])


def with_and_without_a_loss(workers, program):
    """`program` gets a `Simple` and what loses a worker."""
    results = []
    for lose in (bool, lambda: cut(workers[0])):
        simple = Simple(workers)
        with simple.recovery:
            result = program(simple, lose)
        results.append((result, simple.state()))
    same(*results)
    assert simple.recovery.failures
    return simple


def test_a_part_and_its_copy_that_die_together_are_reported(plain_workers):
    simple = Simple(plain_workers)
    with simple.recovery as recovery:
        cut(plain_workers[0]), cut(plain_workers[1])
        with pytest.raises(aiorpc.RefLost, match="and so is its copy"):
            recovery.step(simple.step, *batches(1)).wait()
        with pytest.raises(RuntimeError, match="has given up"):
            recovery.step(print).wait()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 3])
def test_without_a_replacement_the_last_snapshot_can_be_saved(plain_workers, kind, count):
    if count == 1 and kind in KINDS[3:]:
        pytest.skip("it needs several workers")
    with aiorpc.connect(plain_workers[0].address, token=TOKEN, allow_code=True) as doomed:
        workers = [doomed, *plain_workers[1:count]]
        want = without_recovery(kind, workers, 4)[1]
        training = kind(workers, bool)
        with Recovery(*training.stateful, every=4, timeout=0.1) as recovery:
            for number, x in enumerate(batches(6)):
                recovery.step(training.step, number, x).wait()
            recovery._driver._history.promote(waits=True)
            doomed.close().wait()
            with pytest.raises(aiorpc.Disconnected, match=r"in 0.1 s.*after 4 steps, and can be saved"):
                recovery.step(training.step, 6, x).wait()
        same(training.state(), want)
        saved = training.stateful[-3].state_dict()
        saved = saved.wait() if isinstance(saved, aiorpc.Future) else saved
        assert {float(each["step"]) for each in saved["state"].values()} == {2 if kind is KINDS[0] else 4}


def test_a_step_that_always_loses_its_worker_is_given_up(plain_workers):
    simple = Simple(plain_workers)
    before = simple.state()
    with simple.recovery as recovery, pytest.raises(aiorpc.Disconnected, match="10 times in a row"):
        recovery.step(lambda: (cut(plain_workers[1]), simple.step(*batches(1)))).wait()
    same(simple.state(), before)


def test_own_errors_are_not_retried_and_what_they_leave_is_kept(plain_workers):
    def program(simple, lose):
        runs = []

        def fail(x):
            runs.append(simple.step(x))
            simple.model(torch.ones(2, 3))

        first, second = batches(2)
        with pytest.raises(RuntimeError, match="shapes"):
            simple.recovery.step(fail, first).wait()
        lose()
        return simple.recovery.step(simple.step, second).wait(), runs

    with_and_without_a_loss(plain_workers, program)


def test_a_step_runs_again_with_the_arguments_variables_and_modes_of_its_time(plain_workers):
    def program(simple, lose):
        reused, losses, config = torch.empty(12, WIDTH), [], {}
        for number, x in enumerate(batches(4)):
            reused.copy_(x)
            config["power"] = number + 1
            with torch.autocast("cpu", enabled=number == 1):
                call = simple.recovery.step(
                    lambda batch: simple.step(batch["x"].mul_(2) ** config["power"] + number),  # noqa: B023
                    {"x": reused},
                )
            losses.append(call.wait())
            if number == 2:
                lose()
        return losses, number

    with_and_without_a_loss(plain_workers, program)


def test_what_happens_between_steps_is_kept(plain_workers):
    def program(simple, lose):
        losses = []
        for number, x in enumerate(batches(6)):
            losses.append(simple.recovery.step(simple.step, x).wait())
            simple.optimizer.param_groups[0]["lr"] *= 0.5
            simple.model[0][3].p = number / 10
            with torch.no_grad():
                losses.append(simple.model.eval()(x) + simple.model[0][0].weight.norm())
            simple.model.train()
            if number == 1:
                simple.model[1][0].weight.data[0] = 0
            if number == 2:
                simple.step(x)
            simple.model[3][0].weight.data[0] *= 0.5
            simple.model.notes = [number]
            if number >= 4:  # The last one is noticed when the block ends.
                lose()
        return losses

    simple = with_and_without_a_loss(plain_workers, program)
    assert [each.steps_run_again for each in simple.recovery.failures] == [2, 3]


CHANGES = {
    "data": lambda model: model[0][0].weight.data[0].zero_(),
    "batch norm": lambda model: model[0](torch.randn(4, WIDTH)),
    "gradient": lambda model: model[0][0](torch.ones(WIDTH)).sum().backward(),
    "attribute": lambda model: setattr(model[3], "extra", nn.Linear(1, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_that_died_with_its_worker_raises(plain_workers, change):
    simple = Simple(plain_workers)
    with simple.recovery as recovery:
        recovery.step(simple.step, *batches(1)).wait()
        CHANGES[change](simple.model)
        cut(plain_workers[0])
        with pytest.raises(RuntimeError, match="changed outside"):
            recovery.step(simple.step, *batches(1)).wait()


def test_calls_of_a_remote_module_between_steps(plain_workers):
    module, x = RemoteModule.create(plain_workers[0], block, (0,)).wait(), torch.randn(4, WIDTH)
    with Recovery(module) as recovery:
        module.eval()
        with torch.no_grad():
            module(x).wait()
        cut(plain_workers[0])
        same(recovery.step(module, x).wait(), block(0).eval()(x))
        module.ref.call(lambda own: own[0].weight.data[0].zero_() is None).wait()
        cut(plain_workers[0])
        with pytest.raises(RuntimeError, match="changed outside"):
            recovery.step(module, x).wait()


def test_saving_generating_and_evaluating_a_peft_model_between_steps(plain_workers, tmp_path):
    import peft

    def trained(lose):
        model = peft.get_peft_model(
            split(llama(), plain_workers[:2]).wait(), peft.LoraConfig(lora_dropout=0.1)
        )
        pipeline, optimizer = Pipeline(model.train(), microbatches=2), torch.optim.AdamW(model.parameters())

        def step(ids):
            optimizer.zero_grad()
            loss = pipeline.forward_backward(input_ids=ids, labels=ids).wait()
            optimizer.step()
            return loss

        with Recovery(model, optimizer) as recovery:
            losses = []
            for _ in range(3):
                losses.append(recovery.step(step, ids := torch.randint(1, 100, (4, 6))).wait())
                model.eval().generate(ids, max_new_tokens=2)
                with torch.no_grad(), model.disable_adapter():
                    model(ids)
                model.train().get_base_model().save_pretrained(tmp_path)
                lose()
        return losses, copied(model.state_dict())

    same(trained(lambda: cut(plain_workers[1])), trained(bool))


def test_a_counter_is_set_back_and_a_flag_is_not(plain_workers):
    def program(simple, lose):
        count, is_due = 0, True

        def step(x):
            nonlocal count, is_due
            count += 1
            if count == 3 and is_due:
                is_due = False
                lose()
            simple.optimizer.param_groups[0]["lr"] = 0.01 * count
            return simple.step(x)

        return [simple.recovery.step(step, x).wait() for x in batches(4)], count

    with_and_without_a_loss(plain_workers, program)


def test_a_state_dict_that_is_kept_outlives_a_worker(plain_workers):
    model = split(nn.Sequential(nn.Linear(200, 200)), {"0": plain_workers[0]}).wait()
    want, best = model[0].weight.clone().detach(), model.state_dict()
    with Recovery(model) as recovery:
        recovery.step(lambda: model[0].weight.data.zero_()).wait()
        cut(plain_workers[0])
    same(best["0.weight"], want)


def test_no_sync_around_a_step(plain_workers):
    def trained(lose):
        model = DataParallel.create(plain_workers, trainings.replica).wait()
        with Recovery(model) as recovery:
            for number, x in enumerate(batches(2)):
                with model.no_sync() if number == 0 else contextlib.nullcontext():
                    recovery.step(lambda x: model(x).wait().square().mean().backward(), x).wait()
            lose()
        return model.replicas[0].ref.call(lambda own: [each.grad for each in own.parameters()]).wait()

    same(trained(lambda: cut(plain_workers[2])), trained(bool))


def test_an_error_that_ends_the_block_after_a_loss_leaves_a_whole_model(plain_workers):
    simple, (x,) = Simple(plain_workers), batches(1)
    with pytest.raises(aiorpc.RefLost), simple.recovery as recovery:
        recovery.step(simple.step, x).wait()
        want = simple.state()
        cut(plain_workers[0])
        simple.model(x)
    same(simple.state(), want)


@pytest.mark.parametrize("interrupts", [1, 2])
def test_ctrl_c_in_a_recovery_finishes_it_and_a_second_leaves_the_snapshot(plain_workers, interrupts):
    simple, left = Simple(plain_workers), []
    states = [simple.state()]

    def step(x):
        loss = simple.step(x)
        if left:
            raise left.pop()
        return loss

    with pytest.raises(KeyboardInterrupt), simple.recovery as recovery:
        for x in batches(3):
            recovery.step(step, x).wait()
        states.append(simple.state())
        cut(plain_workers[0])
        left += [KeyboardInterrupt()] * interrupts
        recovery.step(step, x).wait()
    same(simple.state(), states[-interrupts])


def test_snapshots_in_quick_succession_keep_their_tensors(plain_workers):
    simple = Simple(plain_workers, every=1)
    with simple.recovery as recovery:
        for x in batches(60):
            recovery.step(simple.step, x).wait()
            simple.optimizer.zero_grad()
        assert recovery._driver._history.whole.steps >= 59


def test_a_step_that_gives_another_result_when_it_runs_again_raises(plain_workers):
    simple, left = Simple(plain_workers), list(batches(4))
    with simple.recovery as recovery:
        recovery.step(lambda: simple.step(left.pop())).wait()
        cut(plain_workers[0])
        with pytest.raises(RuntimeError, match="step 0 gave another result"):
            recovery.step(lambda: simple.step(left.pop())).wait()


def test_unfreezing_and_a_new_group_are_taken_back_and_done_again(plain_workers):
    def trained(lose):
        model = place(network(), plain_workers)
        optimizer = DistributedOptimizer.create(torch.optim.Adam, [model[0], model[3]], lr=0.01).wait()

        def step(number, x):
            if number == 2:
                model[1][0].bias.requires_grad_()
                optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.1}).wait()
            optimizer.zero_grad()
            F.mse_loss(model(x), x).backward()
            optimizer.step()

        with Recovery(model, optimizer) as recovery:
            for number, x in enumerate(batches(5)):
                recovery.step(step, number, x).wait()
                optimizer.param_groups[0]["lr"] *= 0.5
                if number == 3:
                    lose()
        return copied(model.state_dict()), optimizer.state_dict().wait()["state"]

    same(trained(lambda: cut(plain_workers[0])), trained(bool))


def test_the_snapshots_are_bounded(plain_workers):
    simple = Simple(plain_workers, every=1)
    with simple.recovery as recovery:
        frozen, counts = set(), []
        for x in batches(6):
            recovery.step(simple.step, x).wait()
            workers = recovery._driver._ring.holders()
            counts.append([each.vault.call(lambda vault: len(vault._tensors)).wait() for each in workers])
            keeper = next(each for each in recovery._driver._inventory.keepers if hasattr(each, "_rows"))
            frozen.add(
                keeper._rows[
                    [each is simple.model[1][0].bias for each in keeper._part.tensors].index(True)
                ].values.key
            )
        one = sum(map(len, recovery._driver._history.whole.share.keys.values()))
    assert len(workers) == 2, "the caller holds a copy"
    assert max(map(max, counts)) <= 2 * one
    assert len(frozen) == 1


def test_a_large_object_that_changes_between_steps_brings_snapshots_forward(plain_workers, monkeypatch):
    class Average:
        def __init__(self):
            self.state = {"values": torch.zeros(100)}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    monkeypatch.setattr(driver, "_MAX_LOGGED_BYTES", 1000)
    simple, average = Simple(plain_workers), Average()
    with Recovery(simple.model, simple.optimizer, average) as recovery:
        for x in batches(8):
            average.state["values"] += 1
            recovery.step(simple.step, x).wait()
        cut(plain_workers[0])
    assert recovery.failures[0].steps_run_again == 2
    same(average.state["values"], torch.full([100], 8.0))


def test_copies_go_to_another_machine():
    class At:
        def __init__(self, host):
            self.client = type("Client", (), {"address": f"{host}:1"})

    own = ring.Ring([])
    own.workers = list(map(At, "aabbcc"))
    neighbours = own.neighbours()
    assert set(neighbours.values()) == set(own.workers)
    assert all(one.client.address != other.client.address for one, other in neighbours.items())


async def test_an_async_step_whose_tasks_go_on_after_the_loss(workers):
    async def trained(faults):
        clients = [await aiorpc.connect(each.address, token=TOKEN, allow_code=True) for each in workers[:2]]
        layers = [await RemoteModule.create(each, trainings.linear, (at,)) for at, each in enumerate(clients)]
        optimizer = await DistributedOptimizer.create(torch.optim.SGD, layers, lr=0.1, momentum=0.9)

        async def one(layer, x, delay):
            await asyncio.sleep(delay)
            await aiorpc.backward(loss := (await layer(x)).square().mean())
            return loss.detach()

        async def step(number, x):
            optimizer.zero_grad()
            if faults.pop(number, False):
                await asyncio.to_thread(cut, clients[0])
            losses = await asyncio.gather(one(layers[0], x, 0), one(layers[1], x, 0.2 * (number == 2)))
            optimizer.step()
            return losses

        async with Recovery(*layers, optimizer) as recovery:
            steps = [recovery.step(step, number, x) for number, x in enumerate(batches(4))]
            with pytest.raises(RuntimeError, match="blocking here"):
                steps[0].wait()
            result = await asyncio.gather(*steps), [await each.state_dict() for each in layers]
        await asyncio.gather(*(each.close() for each in clients))
        return result

    same(await trained({2: True}), await trained({}))


async def test_a_cancelled_step_stops_and_the_next_runs(workers):
    module, has_begun = await RemoteModule.create(workers[0], nn.Identity), asyncio.Event()

    async def stuck():
        has_begun.set()
        await asyncio.Event().wait()

    async with Recovery(module) as recovery:
        first = recovery.step(stuck)
        await has_begun.wait()
        first.cancel()
        assert await recovery.step(lambda: module(torch.ones(1))) == 1


async def test_a_step_that_is_cancelled_before_its_coroutine_starts_leaves_no_warning(workers, recwarn):
    module = await RemoteModule.create(workers[0], nn.Identity)
    made, cancelled = threading.Event(), threading.Event()

    def make():
        made.set()
        cancelled.wait(60)
        return asyncio.sleep(0)

    async with Recovery(module) as recovery:
        first = recovery.step(make)
        await asyncio.to_thread(made.wait, 60)
        first.cancel()
        cancelled.set()
        time.sleep(0.2)  # The loop then gets the start and the cancellation together.
    del first
    gc.collect()
    assert not [each for each in recwarn if "never awaited" in str(each.message)]


SCRIPT = """
    import sys, torch, aiorpc
    from tests.nn.test_recovery import cut
    from tests.support import TOKEN
    import logging; logging.disable(logging.WARNING)

    SCALE = 1

    class Scaled(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1, bias=False)
            torch.nn.init.ones_(self.weight)
            self.weight.register_hook(lambda grad: grad * 10)

        def forward(self, x):
            return super().forward(x) * SCALE

    with aiorpc.connect(sys.argv[1], token=TOKEN, allow_code=True) as client:
        module = aiorpc.nn.RemoteModule.create(client, Scaled).wait()
        weight = module.parameter("weight")
        with aiorpc.nn.Recovery(module) as recovery:
            cut(client)
            recovery.step(lambda: module(torch.ones(1)).wait().backward()).wait()
        SCALE = 3
        print(module(torch.ones(1)).wait().item(), weight.call(lambda own: own.grad.item()).wait())
"""


def test_a_rebuilt_module_keeps_its_hooks_its_refs_and_the_scripts_globals(plain_workers):
    assert run_python(SCRIPT, plain_workers[0].address) == "3.0 10.0\n"


def test_bad_input(plain_workers):
    simple = Simple(plain_workers)
    for arguments, options, error, text in [
        ([], {}, TypeError, "needs the model"),
        ([[simple.model]], {}, TypeError, "one by one"),
        ([aiorpc.Future()], {}, TypeError, "await it"),
        ([simple.model], {"every": 0}, ValueError, "every"),
        ([simple.model], {"timeout": 0}, ValueError, "timeout"),
        ([simple.model], {"spares": plain_workers[2]}, TypeError, "list of clients"),
    ]:
        with pytest.raises(error, match=text):
            Recovery(*arguments, **options)
    with pytest.raises(RuntimeError, match="not open"):
        simple.recovery.step(print)
    ours = DistributedOptimizer.create(torch.optim.SGD, [simple.model]).wait()
    for optimizer in (simple.optimizer, ours):
        with pytest.raises(ValueError, match="was not given"), Recovery(optimizer):
            pass
        with Recovery(simple.model) as recovery, pytest.raises(RuntimeError, match="was not given"):
            recovery.step(optimizer.step).wait()
    local = torch.optim.SGD(simple.model[3].parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(simple.optimizer, 1)
    with simple.recovery as recovery:
        for function in (local.step, lambda: (simple.optimizer.step(), scheduler.step())):
            with pytest.raises(RuntimeError, match="was not given"):
                recovery.step(function).wait()
        with pytest.raises(TypeError, match="pass it the batch"):
            recovery.step(next, batches(1))
        with pytest.raises(RuntimeError, match="cannot start another"):
            recovery.step(recovery.step, print).wait()
    locked = RemoteModule.create(plain_workers[0], nn.Identity).wait()
    locked.ref.call(lambda own: setattr(own, "lock", threading.Lock())).wait()
    with pytest.raises(TypeError, match="could not rebuild"), Recovery(locked):
        pass


# Without `Recovery`.


@pytest.mark.parametrize("is_ours", [False, True])
def test_loading_state_rebuilds_a_lost_part_and_its_optimizer(plain_workers, is_ours):
    def waited(value):
        return value.wait() if isinstance(value, aiorpc.Future) else value

    model = place(network(trainings.drifting_block), plain_workers)
    make = DistributedOptimizer.create if is_ours else lambda kind, params: kind(params)
    optimizer = waited(make(torch.optim.AdamW, model.parameters()))

    def steps():
        for each in model.modules():
            each.calls = 0
        for x in batches(2):
            optimizer.zero_grad()
            F.mse_loss(model(x), x).backward()
            waited(optimizer.step())
        return copied(model.state_dict())

    saved = steps(), copy.deepcopy(waited(optimizer.state_dict()))
    want = steps()
    survivor = model[2][0].bias.clone()
    cut(plain_workers[0])
    with pytest.raises(aiorpc.RefLost, match="no worker takes the step"):
        waited(optimizer.step())
    with pytest.raises(aiorpc.RefLost, match=r"lacks.*'0\.0\.bias'"):
        model.load_state_dict(
            {key: value for key, value in saved[0].items() if key != "0.0.bias"}, strict=False
        )
    same(model[2][0].bias.clone(), survivor)
    model.load_state_dict(saved[0])
    with pytest.raises(aiorpc.RefLost, match="then the optimizer's"):
        waited(optimizer.step())
    waited(optimizer.load_state_dict(saved[1]))
    same(steps(), want)


class Refilled:
    """No container, so its tensor is not copied."""

    def __init__(self):
        self.x = torch.zeros(12, WIDTH)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_that_returns_nothing_raises_if_its_batch_has_changed(plain_workers, kind):
    training, batch = kind(plain_workers, bool), Refilled()

    def step(batch):
        training.step(1, batch.x)

    with Recovery(*training.stateful) as recovery:
        before = training.state()
        for x in batches(2):
            batch.x.copy_(x)
            recovery.step(step, batch).wait()
        cut(plain_workers[0])
        with pytest.raises(RuntimeError, match="step 0 gave another result, loss"):
            recovery.step(step, batch).wait()
    same(training.state(), before)


def test_passes_that_run_again_in_another_order_are_the_same_step(plain_workers):
    model = split(nn.Sequential(trainings.linear(0)), {"0": plain_workers[0]}).wait()
    orders = itertools.chain([(1, 0)], itertools.repeat((0, 1)))

    async def step(*batches):
        for at in next(orders):
            await aiorpc.backward(model(batches[at]).sum())

    with Recovery(model) as recovery:
        recovery.step(step, *batches(2)).wait()
        cut(plain_workers[0])
        recovery.step(step, *batches(2)).wait()
    assert recovery.failures[0].steps_run_again == 1


@dataclasses.dataclass
class Total:
    value: torch.Tensor

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value.copy_(state["value"])


@pytest.mark.parametrize("passed", [lambda x: x, lambda x: x[:], Total, torch.Tensor.numpy])
@pytest.mark.parametrize("kept", [lambda x: x, Total, lambda x: nn.ParameterList([x])])
def test_kept_state_among_the_arguments_is_written_to_again(plain_workers, kept, passed):
    simple, total = Simple(plain_workers), torch.zeros(1)

    def step(x, argument):
        trees.leaves(argument)[0][0] += 1
        return simple.step(x)

    with Recovery(simple.model, simple.optimizer, kept(total)) as recovery:
        for number, x in enumerate(batches(4)):
            if number == 3:
                cut(plain_workers[0])
            recovery.step(step, x, passed(total)).wait()
    assert total.item() == 4


def test_a_kept_dataclass_among_the_arguments_is_not_copied(plain_workers):
    simple, total = Simple(plain_workers), Total(torch.zeros(1))

    def step(x, total):
        total.value = total.value + 1
        return simple.step(x)

    with Recovery(simple.model, simple.optimizer, total) as recovery:
        for number, x in enumerate(batches(4)):
            if number == 3:
                cut(plain_workers[0])
            recovery.step(step, x, total).wait()
    assert total.value.item() == 4


class Rebinding:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_step_reads_an_argument_that_restoring_replaces_as_it_was(plain_workers):
    results = []
    for lose in (bool, lambda: cut(plain_workers[0])):
        simple, arena, total = Simple(plain_workers), torch.zeros(13, WIDTH), torch.zeros(1)
        decay = Rebinding(torch.ones(1))

        def step(x, decay, simple=simple, total=total):
            total.add_(decay)
            simple.step(x)

        with Recovery(simple.model, simple.optimizer, decay, total, arena[0]) as recovery:
            for number, x in enumerate(batches(4)):
                lose() if number == 3 else None
                recovery.step(step, arena[1:].copy_(x), decay.value).wait()
                decay.value.mul_(0.5)
        results.append((total, decay.value, simple.state()))
    same(*results)
    assert recovery.failures and total.item() == 1.875


@pytest.mark.parametrize("make", [lambda: torch.zeros(1), lambda: np.zeros(1), lambda: [0]])
@pytest.mark.parametrize("is_in_place", [True, False])
def test_writes_to_a_part_of_a_kept_object_are_repeated_or_refused(plain_workers, make, is_in_place):
    simple, total = Simple(plain_workers), Rebinding(make())
    if is_in_place:
        total.load_state_dict = lambda state: total.value.__setitem__(slice(None), state["value"])

    def step(x, value):
        value[0] += 1
        return simple.step(x)

    outcome = contextlib.nullcontext() if is_in_place else pytest.raises(RuntimeError, match="whole object")
    with outcome, Recovery(simple.model, simple.optimizer, total) as recovery:
        for number, x in enumerate(batches(4)):
            if number == 3:
                cut(plain_workers[0])
            recovery.step(step, x, total.value).wait()
    assert total.value[0] == (4 if is_in_place else 0)


def test_a_pass_that_runs_only_once_does_not_stop_a_recovery(plain_workers):
    def program(simple, lose):
        is_probed = False

        def step(x):
            nonlocal is_probed
            if not is_probed:
                simple.model[3][0](x).to(torch.float8_e4m3fn).backward(x.to(torch.float8_e4m3fn))
                torch.func.grad(torch.sum)(x)
                is_probed = True
            simple.step(x)

        for number, x in enumerate(batches(3)):
            lose() if number == 2 else None
            simple.recovery.step(step, x).wait()

    with_and_without_a_loss(plain_workers, program)


@pytest.mark.parametrize("make", [dict, collections.UserDict])
def test_an_interrupted_step_writes_to_its_own_arguments_once(plain_workers, make):
    def program(simple, lose):
        carried = make(hidden=torch.ones(12, WIDTH), seen=[], count=Total(torch.zeros(())), rows=np.zeros(1))
        losses = [bool, bool, lose, bool]

        def step(x, carried):
            x.mul_(x.scale).add_(carried.pop("hidden"))
            carried["hidden"] = x.tanh()
            carried["seen"].append(len(carried["seen"]))
            carried["count"].value = carried["count"].value + 1
            carried["rows"] += len(x)
            (losses.pop(0) if losses else bool)()
            simple.step(x)

        for x in batches(4):
            x.scale = 2
            simple.recovery.step(step, x, carried).wait()
        return carried["hidden"], carried["seen"], carried["count"].value, carried["rows"]

    with_and_without_a_loss(plain_workers, program)


def test_a_batch_gets_its_gradient_once(plain_workers):
    def program(simple, lose):
        inputs = [each.requires_grad_() for each in batches(3)]
        for number, x in enumerate(inputs):
            lose() if number == 2 else None
            simple.recovery.step(simple.step, x).wait()
        return [each.grad for each in inputs]

    with_and_without_a_loss(plain_workers, program)


def test_a_generator_that_only_steps_use_is_no_change_between_them(plain_workers):
    simple, generator, held = Simple(plain_workers), torch.Generator(), []
    with Recovery(simple.model, simple.optimizer, generator) as recovery:
        for _ in range(10):
            recovery.step(lambda: simple.step(torch.randn(12, WIDTH, generator=generator))).wait()
            held += [generator.get_state() for _ in range(10)]  # So that the next lies elsewhere.
        assert recovery._driver._history.whole.steps == 0


@pytest.mark.parametrize(
    ("batch", "refill"),
    [
        (torch.zeros(2), lambda batch: batch.numpy().fill(1)),
        (np.zeros(2), lambda batch: batch.fill(1)),
        ({"inputs": [torch.zeros(2)]}, lambda batch: batch.update(inputs=[torch.ones(2)])),
        ([0, 1], list.reverse),
    ],
)
async def test_a_step_whose_batch_is_refilled_before_its_turn_raises(workers, batch, refill):
    module, is_refilled = await RemoteModule.create(workers[0], nn.Identity), asyncio.Event()
    async with Recovery(module) as recovery:
        first, second = recovery.step(is_refilled.wait), recovery.step(pytest.fail, batch)
        refill(batch)
        is_refilled.set()
        await first
        with pytest.raises(RuntimeError, match="changed while its step waited"):
            await second
        assert await recovery.step(len, batch) == len(batch)


async def test_steps_that_wait_may_write_to_kept_state_and_their_own_batches(workers):
    module, rows = await RemoteModule.create(workers[0], nn.Identity), torch.ones(3, 1)
    count, total = torch.zeros(1), Total(torch.zeros(1))

    def step(x, count, totals):
        totals[0].value = totals[0].value + x.mul_(count.add_(1))

    async with Recovery(module, count, total) as recovery:
        await asyncio.gather(*(recovery.step(step, x, count, [total]) for x in rows))
    assert total.value.item() == 6 and rows.view(-1).tolist() == [1, 2, 3]


class Copying:
    """Its state dict shares nothing with it, and lacks its rows."""

    def __init__(self):
        self.totals, self.weights, self.rows = {"n": 0}, [torch.zeros(1)], torch.ones(4, 1)

    def state_dict(self):
        return copy.deepcopy({"totals": self.totals, "weights": self.weights})

    def load_state_dict(self, state):
        self.totals.update(state["totals"])
        self.weights[0].copy_(state["weights"][0])


def test_attributes_of_a_kept_object_are_written_to_once(plain_workers):
    simple, kept = Simple(plain_workers), Copying()

    def step(x, totals, weight, row):
        totals["n"] += len(x)
        weight += row.mul_(2)
        return simple.step(x)

    with Recovery(simple.model, simple.optimizer, kept) as recovery:
        for number, x in enumerate(batches(4)):
            if number == 3:
                cut(plain_workers[0])
            recovery.step(step, x, kept.totals, kept.weights[0], kept.rows[number]).wait()
    assert (kept.totals["n"], kept.weights[0].item(), kept.rows.tolist()) == (48, 8, [[2]] * 4)


@pytest.mark.parametrize("interrupted", [0, 2])
def test_results_weights_and_odd_layouts_among_the_arguments_are_written_to_once(plain_workers, interrupted):
    def program(simple, lose):
        total, weight = torch.zeros(()), nn.Parameter(torch.zeros(1), requires_grad=False)
        scale, losses = torch.ones(1, requires_grad=True), [bool] * interrupted + [lose]

        def step(x, total, weight, factor, odd):
            total += (scale * x).mean()
            weight.data.add_(odd[0] + odd[2].ravel(order="K")[1])
            (losses.pop(0) if losses else bool)()
            return simple.step(x * factor.detach() * weight)

        for x in batches(3):
            odd = x[:1, 0], torch.from_numpy(np.zeros((0, 4))), np.arange(4.0).reshape(2, 2).T
            simple.recovery.step(step, x, total, weight, scale * 2, odd).wait()
            x.resize_(2 * x.numel())
        return total.detach(), weight

    with_and_without_a_loss(plain_workers, program)


async def test_what_another_task_adds_to_an_argument_is_not_taken_back(workers):
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        module, buffer = await RemoteModule.create(client, nn.Identity), collections.deque([0])
        has_begun, has_added = asyncio.Event(), asyncio.Event()

        async def step(buffer):
            has_begun.set()
            await has_added.wait()
            await asyncio.to_thread(cut, client)
            await module(torch.tensor(buffer[0]))

        async with Recovery(module) as recovery:
            learning = recovery.step(step, buffer)
            await has_begun.wait()
            buffer.append(1)
            has_added.set()
            with pytest.raises(RuntimeError, match="another task's"):
                await learning
    assert list(buffer) == [0, 1]


class Holder:
    """Keeps a copy of one attribute, which loading sets back in place or replaces."""

    def __init__(self, kept, load, **others):
        self.kept, self._load = kept, load
        vars(self).update(others)

    def state_dict(self):
        return {"kept": copy.deepcopy(self.kept)}

    def load_state_dict(self, state):
        self._load(self, state["kept"])


def replace_kept(holder, kept):
    holder.kept = kept


def four_steps_with_a_loss(workers, holder, change, argument_of, lost_at=3):
    simple = Simple(workers)

    def step(x, argument):
        change(argument)
        return simple.step(x)

    with Recovery(simple.model, simple.optimizer, holder) as recovery:
        for number, x in enumerate(batches(4)):
            if number == lost_at:
                cut(workers[0])
            recovery.step(step, x, argument_of(holder)).wait()
    assert recovery.failures


def add_to_each(values):
    for each in values:
        each.data.add_(1)


def test_the_weights_of_an_average_are_written_to_once(plain_workers):
    net = nn.Sequential(nn.Sequential(nn.LayerNorm(1)))
    holder = Holder(net, lambda holder, net: holder.kept.load_state_dict(net.state_dict()))
    four_steps_with_a_loss(plain_workers, holder, add_to_each, lambda _: list(net.parameters()))
    assert [each.item() for each in net.parameters()] == [5, 4]


def test_tensors_deep_in_a_kept_object_are_written_to_once(plain_workers):
    shadow = types.SimpleNamespace(groups={"a": [torch.zeros(1)]})
    holder = Holder(shadow, lambda _, saved: shadow.groups["a"][0].copy_(saved.groups["a"][0]))
    four_steps_with_a_loss(plain_workers, holder, add_to_each, lambda _: [*shadow.groups["a"]])
    assert shadow.groups["a"][0].item() == 4


def test_an_attribute_that_is_not_saved_is_written_to_once(plain_workers):
    holder = Holder(0, replace_kept, metrics=[torch.zeros(1)])
    four_steps_with_a_loss(plain_workers, holder, add_to_each, lambda holder: holder.metrics)
    assert holder.metrics[0].item() == 4


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [nn.Parameter(torch.zeros(1))], add_to_each),
        (lambda: types.SimpleNamespace(total=0), lambda meter: setattr(meter, "total", meter.total + 1)),
        (
            lambda: types.SimpleNamespace(sums={"n": 0}),
            lambda meter: meter.sums.update(n=meter.sums["n"] + 1),
        ),
        (lambda: types.SimpleNamespace(sums=np.zeros(2)), lambda meter: np.add(meter.sums, 1, meter.sums)),
        (lambda: [types.SimpleNamespace(rows=[])], lambda meters: meters[0].rows.append(0)),
        (lambda: types.SimpleNamespace(mean=torch.zeros(1 << 17)), lambda ema: ema.mean.data.add_(1)),
        (lambda: types.SimpleNamespace(seen=[*range(2000)]), lambda meter: meter.seen.reverse()),
        (lambda: nn.Sequential(nn.LayerNorm(1)), lambda net: add_to_each(net.parameters())),
        (lambda: np.random.default_rng(0), lambda generator: generator.random()),
    ],
)
def test_writes_to_weights_and_objects_that_loading_replaces_are_refused(plain_workers, make, change):
    with pytest.raises(RuntimeError, match="whole object"):
        four_steps_with_a_loss(
            plain_workers, Holder(make(), replace_kept), change, lambda holder: holder.kept
        )


def test_an_object_that_loading_replaces_may_be_read(plain_workers):
    holder, seen = Holder(types.SimpleNamespace(rates=[0.5]), replace_kept), set()
    four_steps_with_a_loss(plain_workers, holder, lambda each: seen.update(each.rates), lambda _: holder.kept)
    assert seen == {0.5}


def test_an_argument_that_is_saved_in_part_is_refused(plain_workers):
    counts = {"saved": torch.zeros(1), "unsaved": torch.zeros(1)}
    holder = Holder(counts["saved"], lambda holder, saved: holder.kept.copy_(saved), counts=counts)
    with pytest.raises(RuntimeError, match="whole object"):
        four_steps_with_a_loss(
            plain_workers, holder, lambda each: add_to_each(each.values()), lambda _: counts
        )


def test_a_sum_that_is_back_at_its_saved_value_is_written_to_again(plain_workers):
    def load(holder, saved):
        holder.kept["sum"].copy_(saved["sum"])
        holder.kept["total"] = saved["total"]

    def add_and_flush(running):
        running.add_(1)
        if running.item() == 3:
            holder.kept["total"] += holder.kept["sum"].item()
            running.zero_()

    holder = Holder({"sum": torch.zeros(1), "total": 0}, load)
    four_steps_with_a_loss(plain_workers, holder, add_and_flush, lambda _: holder.kept["sum"])
    assert holder.kept == {"sum": 1, "total": 3}


@pytest.mark.parametrize("argument_of", [lambda holder: holder.kept, lambda holder: [*holder.kept]])
@pytest.mark.parametrize("lost_at", [0, 3])
def test_a_second_reference_does_not_hide_that_loading_replaces(plain_workers, argument_of, lost_at):
    weights = [torch.zeros(1)]
    holder = Holder(weights, replace_kept, callback=types.SimpleNamespace(watched=weights))
    with pytest.raises(RuntimeError, match="whole object"):
        four_steps_with_a_loss(plain_workers, holder, add_to_each, argument_of, lost_at)


def test_a_replaced_object_that_changes_between_steps_is_refused(plain_workers):
    def advanced(holder):
        holder.kept.rate += 1
        return holder.kept

    holder = Holder(types.SimpleNamespace(rate=0), replace_kept)
    with pytest.raises(RuntimeError, match="whole object"):
        four_steps_with_a_loss(plain_workers, holder, lambda each: each.rate, advanced)


def test_a_module_in_a_state_dict_keeps_what_is_written_between_steps(plain_workers):
    holder = Holder(nn.LayerNorm(1), replace_kept)
    four_steps_with_a_loss(plain_workers, holder, bool, lambda _: add_to_each(holder.kept.parameters()))
    assert holder.kept.bias.item() == 4


def test_a_kept_object_may_hold_odd_things(plain_workers):
    odd = nn.Linear(1, 1)
    odd.parameters = odd.buffers = []
    holder = Holder(0, replace_kept, others=[odd, weakref.proxy(nn.ReLU())], sums=[torch.zeros(1)])
    four_steps_with_a_loss(plain_workers, holder, add_to_each, lambda _: holder.sums)
    assert holder.sums[0].item() == 4


@pytest.mark.parametrize("change", [add_to_each, len])
def test_finished_steps_keep_no_copies_of_an_average(plain_workers, change):
    def count_copies():
        return sum(type(each) is nn.Parameter and each.shape == (7, 13) for each in gc.get_objects())

    simple, net = Simple(plain_workers), nn.Linear(13, 7)
    average = types.SimpleNamespace(state_dict=net.state_dict, load_state_dict=net.load_state_dict)

    def step(x, weights):
        change(weights)
        return simple.step(x)

    with Recovery(simple.model, simple.optimizer, average) as recovery:
        before = count_copies()
        for x in batches(4):
            recovery.step(step, x, list(net.parameters())).wait()
        gc.collect()
        assert count_copies() <= before


async def test_a_kept_loader_may_not_refill_the_batch_of_a_step_that_waits(workers):
    module, is_refilled = await RemoteModule.create(workers[0], nn.Identity), asyncio.Event()
    loader = Holder(0, replace_kept, buffer=torch.zeros(1))
    async with Recovery(module, loader) as recovery:
        first, second = recovery.step(is_refilled.wait), recovery.step(pytest.fail, loader.buffer)
        loader.buffer.add_(1)
        is_refilled.set()
        await first
        with pytest.raises(RuntimeError, match="changed while its step waited"):
            await second
