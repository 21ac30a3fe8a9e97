"""torch's own optimizers, clipping and saving, on a split model."""

import copy
import functools
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import split
from aiorpc.nn.splitting import fetching
from tests.nn.models import assert_same_split_gradients, batch, stack, twins

WIDTH = 256

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "fused": functools.partial(torch.optim.Adam, lr=0.01, fused=True),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
    "NAdam": torch.optim.NAdam,
    "LBFGS": functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2),
}


@pytest.fixture
def models(plain_workers):
    """One weight is tied across workers, one layer stays here, and one parameter is frozen."""
    model = stack(4)
    model[2][0].weight = model[0][0].weight
    model[1][1].bias.requires_grad_(False)
    return twins(model, {"[01]": plain_workers[0], "2": plain_workers[1]})


def train(model, optimizer, seeds):
    for seed in seeds:

        def closure(seed=seed):
            optimizer.zero_grad()
            (loss := model(batch(seed)).sub(batch(9)).square().mean()).backward()
            clip_grad_norm_(model.parameters(), 0.5)
            return loss

        assert optimizer.step(closure).isfinite()


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_a_resume_match_one_process(models, name):
    states = []
    for model in models:
        first = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
        for seed in range(2):
            train(model, first, [seed])
            schedule.step()
        (second := OPTIMIZERS[name](model.parameters())).load_state_dict(saved_and_loaded(first.state_dict()))
        train(model, second, [2, 3])
        states.append(saved_and_loaded([model.state_dict(), second.state_dict()["state"]]))
    assert_close(*states, rtol=1e-3, atol=1e-4)


def test_edits_of_the_state_and_the_groups_are_followed(models):
    for model in models:
        optimizer = torch.optim.Adam(model[:2].parameters(), lr=0.01)
        train(model, optimizer, [0])
        weight, bias = model[1][0].weight, model[1][0].bias
        optimizer.state[weight]["exp_avg"].mul_(3)
        optimizer.state[bias]["exp_avg_sq"] = torch.ones(4)
        del optimizer.state[model[0][0].bias]
        train(model, optimizer, [1])
        optimizer.add_param_group({"params": model[2][1].parameters(), "lr": 0.1})
        optimizer.register_step_pre_hook(lambda *_, weight=weight: weight.grad.neg_() is None or None)
        model(batch(2)).sum().backward()
        optimizer.step()
    assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-4)


def test_clipping_and_zero_grad(models):
    norms = []
    for model in models:
        model(batch(0)).square().sum().backward()
        norms.append(
            [clip_grad_norm_(model.parameters(), limit, order) for limit, order in ((99, 2), (1, "inf"))]
        )
        clip_grad_value_(model.parameters(), 0.1)
    assert_close(*norms)
    assert_same_split_gradients(*models)
    for set_to_none in False, True:
        for model in models:
            model.zero_grad(set_to_none)
        assert_same_split_gradients(*models)


def traffic(workers):
    return sum(
        stats["bytes_sent"] + stats["bytes_received"] for stats in (each.stats().wait() for each in workers)
    )


@pytest.fixture
def wide(plain_workers):
    return twins(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))), plain_workers[:2])


def test_a_step_moves_no_weights(wide, plain_workers):
    model, optimizer = wide[0], torch.optim.AdamW(wide[0].parameters())
    model(torch.ones(WIDTH)).sum().backward()
    before = traffic(plain_workers)
    clip_grad_norm_(model.parameters(), 0.1), optimizer.step(), optimizer.zero_grad()
    assert traffic(plain_workers) - before < 0.05 * 4 * 4 * WIDTH**2


def test_a_state_dict_fetches_what_is_used_and_keeps_its_moment(wide, plain_workers):
    (model, local), before = wide, traffic(plain_workers)
    state = model.state_dict()
    assert_close(state["1.weight"], local[1].weight.detach())
    assert traffic(plain_workers) - before < 1.5 * 4 * WIDTH**2
    model(torch.ones(WIDTH)).sum().backward()
    torch.optim.SGD(model[:3].parameters(), lr=1).step()
    with torch.no_grad():
        model[3].weight.zero_()
    assert_close(state, local.state_dict())
    model.load_state_dict(state)
    model.state_dict()["2.weight"].mul_(2)
    assert_close(model[2].weight.clone(), local[2].weight * 2)


def test_a_state_dict_outlives_the_workers():
    local = nn.Linear(WIDTH, WIDTH)
    with aiorpc.spawn(1) as workers:
        states = []
        for model in split(copy.deepcopy(local), workers).wait(), local:
            optimizer = torch.optim.Adam(model.parameters())
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
            states.append([model.state_dict(), optimizer.state_dict()["state"]])
    assert_close(saved_and_loaded(states[0]), states[1])


def test_unfetched_values_become_parameters_and_are_shared_by_threads(wide):
    model, local = wide
    other, state = copy.deepcopy(local), model.state_dict()
    other.load_state_dict(model.state_dict(), assign=True)
    assert_close(other(torch.ones(WIDTH)), local(torch.ones(WIDTH)))
    with ThreadPoolExecutor(4) as threads:
        sums = list(threads.map(lambda _: [each.sum() for each in state.values()], range(4)))
    assert_close(sums, [[each.sum() for each in local.state_dict().values()]] * 4)


def clear(state, weight):
    for each in (*state.values(), weight.data):
        each.zero_()


def test_a_callee_on_the_owner_gets_its_own_copy(wide, plain_workers):
    model, local = wide
    with torch.no_grad():
        plain_workers[0].call(clear, state := model.state_dict(), model[0].weight).wait()
    assert_close([model.state_dict(), state], [local.state_dict()] * 2)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ x


def test_a_custom_function_here_trains_a_weight_there(models):
    for model in models:
        Product.apply(model(batch(0)), model[0][0].weight).square().sum().backward()
    assert_same_split_gradients(*models)
    assert models[0][0][0].weight.data_ptr() == models[0][2][0].weight.data_ptr()
    assert models[0][0][0].weight.data_ptr() != models[0][1][0].weight.data_ptr()


def test_a_parameter_is_resized_while_a_graph_is_yet_to_be_freed(wide):
    model, _held = wide[0], wide[0](torch.ones(WIDTH))
    model[3].weight.data, model[3].bias.data = torch.ones(2, WIDTH), torch.ones(2)
    model(torch.ones(WIDTH)).sum().backward()
    assert_close(model[3].bias.grad.clone(), torch.ones(2))


def test_values_past_the_budget_are_in_files(wide, monkeypatch):
    monkeypatch.setattr(fetching, "_BUDGET_BYTES", 0)
    state = wide[0].state_dict()
    assert_close(saved_and_loaded(state), wide[1].state_dict())
    with open("/proc/self/maps") as maps:
        assert (
            sum("/aiorpc-" in line and "memfd" not in line and "/dev/shm" not in line for line in maps) >= 4
        )


def sums_of(state, weight):
    return [each.sum() for each in (*state.values(), weight)], type(weight)


def test_weights_go_to_another_worker_without_the_caller(wide, plain_workers):
    model, local = wide
    with torch.no_grad(), aiorpc.profile() as profile:
        sums, kind = plain_workers[2].call(sums_of, model.state_dict(), model[0].weight).wait()
    assert_close(sums, sums_of(local.state_dict(), local[0].weight.detach())[0])
    own = [each for each in profile.events() if each.parent is None]
    assert kind is nn.Parameter and sum(each.bytes_sent + each.bytes_received for each in own) < 4 * WIDTH**2


def test_a_plain_parameter_refuses_data_that_is_on_a_worker(wide):
    (model, local), parameter = wide, nn.Parameter(torch.zeros(1))
    for value in (model.state_dict()["0.weight"], model[0].weight.data):
        with pytest.raises(TypeError, match="clone"):
            parameter.data = value
        parameter.data = value.clone()
        assert_close(parameter, local[0].weight)
