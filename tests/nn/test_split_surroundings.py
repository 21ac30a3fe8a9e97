"""What a placed module shares with its process: memory, globals, settings and random numbers."""

import copy
import io
import random
import sys
import threading
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.nn import RemoteModule, split
from tests.nn import own_layers, own_settings
from tests.nn.models import assert_same_split_gradients, assert_trains_alike, batch, layer, stack, twins
from tests.support import TOKEN


class Running(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture
def placed(plain_workers):
    return lambda function: split(Running(function), {"": plain_workers[0]}).wait()


# State dicts.


def test_a_state_dict_after_a_submodules_has_each_layers_own_weights(plain_workers):
    theirs = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
    ours, _ = twins(theirs, {"0": plain_workers[0], "1": plain_workers[1]})
    for _ in range(5):
        ours[1].state_dict()
        assert_close(ours.state_dict(), theirs.state_dict())


WRITES = {
    "method": lambda value: value.mul_(0.5),
    "operator": lambda value: value.__iadd__(1),
    "item": lambda value: value.__setitem__(0, 3),
    "view": lambda value: value.data.view(-1)[1:].zero_(),
    "out": lambda value: torch.neg(value, out=value),
    "init": nn.init.normal_,
    "list": lambda value: torch._foreach_mul_([value], 2),
    "flag": lambda value: F.relu(value, inplace=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_state_dict_reaches_the_model_as_it_is_by_then(plain_workers, write):
    theirs = stack(2)
    theirs[1][0].weight = theirs[0][0].weight
    models = twins(theirs, {"0": plain_workers[0], "1": plain_workers[1]})
    for model in models:
        value = model.state_dict()["1.0.weight"]
        model[0][0].weight.data.sub_(0.25)
        torch.manual_seed(0)
        write(value)
    assert_close(*(model(batch(0)) for model in models))


def test_a_state_dict_is_saved_copied_and_sent_as_plain_tensors(plain_workers):
    ours, theirs = twins(stack(1), {"0": plain_workers[0]})
    state, file = ours.state_dict(), io.BytesIO()
    torch.save(state, file), file.seek(0)
    copies = [torch.load(file), copy.deepcopy(state), safetensors.torch.load(safetensors.torch.save(state))]
    copies += [{key: value * 1 for key, value in state.items()}, plain_workers[1].call(dict, state).wait()]
    (service := aiorpc.Service()).expose(lambda value: value, name="echo")
    with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        copies.append(client.call("echo", state).wait())
    for each in copies:
        assert_close(dict(each), dict(theirs.state_dict()))
        assert {type(value.zero_()) for value in each.values()} == {torch.Tensor}
    assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(ValueError, match="read-only"):
        state["0.0.bias"].numpy()[0] = 1


def test_giving_a_state_dicts_value_other_memory_leaves_the_model_alone(plain_workers):
    ours, theirs = twins(stack(1), {"0": plain_workers[0]})
    for value in ours.state_dict().values():
        value.data = value.data.half()
        assert value.zero_().dtype is torch.float16
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_state_dict_outlives_the_connection(workers):
    with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        model = split(nn.Linear(2, 2), {"": client}).wait()
        state = model.state_dict()
    assert state["bias"].fill_(2).tolist() == [2, 2]


# Tied weights.


class Renormalizing(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def test_tied_copies_follow_a_write_to_data_and_a_kept_gradient_is_whole(plain_workers):
    theirs = nn.Sequential(Renormalizing(4, 4), nn.Linear(4, 4))
    theirs[1].weight = theirs[0].weight
    found = []
    for model in twins(theirs, {"0": plain_workers[0], "1": plain_workers[1]}):
        model(batch(0)).sum().backward()
        kept = model[0].weight.grad
        model(batch(1)).sum().backward()
        found.append(kept.clone())
    assert_close(*found)


# Views.


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


VIEWS = {
    "flat": torch.flatten,
    "row": lambda x: x[1],
    "transposed": lambda x: x.t()[1:],
    "contiguous": lambda x: x.contiguous(),
    "detached": lambda x: x.detach(),
    "changed": lambda x: x.add_(1)[:2],
}


@pytest.mark.parametrize("layout", [lambda x: x, torch.t, lambda x: x[1:, ::2]], ids=["dense", "t", "gaps"])
def test_a_result_is_a_view_just_where_it_is_in_one_process(placed, layout):
    for name, view in VIEWS.items():
        found = []
        for function in (placed(view), view):
            leaf = batch(0).requires_grad_()
            result = function(layout(whole := leaf * 1))
            result.mul_(3)
            (whole.sum() + result.square().sum()).backward()
            found.append((whole, result, leaf.grad))
        assert_close(*found, msg=name)


def test_a_view_with_a_gradient_of_its_own_keeps_it(placed):
    placed(lambda x: Reversed.apply(x)[0])(leaf := torch.ones(1, requires_grad=True)).backward()
    assert leaf.grad == -1


# Callbacks and globals.


class Schedule:
    temperature, uses = 1.0, 0

    def scaled(self, x):
        self.uses += 1
        return x / self.temperature


def test_a_method_in_an_attribute_shares_its_object(placed):
    model = placed((schedule := Schedule()).scaled)
    schedule.temperature = 4.0
    assert (model(1), schedule.uses) == (0.25, 1)


def test_a_callback_changes_its_closure(placed):
    seen, count = [], 0

    def report(value):
        nonlocal count
        count += 1
        seen.append(value * 2)

    for model, args in [(placed(lambda call, x: call(x)), (report,)), (placed(report), ())]:
        model(*args, leaf := torch.ones((), requires_grad=True))
        seen.pop().backward()
        assert leaf.grad == 2
    assert count == 2


def test_a_local_class_changes_its_closure(plain_workers):
    seen = []

    class Telling(nn.Module):
        def forward(self, x):
            seen.append(x)

    model = split(Telling(), {"": plain_workers[0]}).wait()
    model(1), model(2)
    assert seen == [1, 2]


LOG = []


def logged(given):
    given.append(len(LOG))


def test_a_changed_argument_that_is_also_a_global_is_refused(placed):
    with pytest.raises(RuntimeError, match="by two routes"):
        placed(logged)(LOG)
    assert LOG == []


SCRIPT = """
losses, steps, generator = [], 0, np.random.default_rng(0)

class Router(nn.Linear):
    calls = 0

    def forward(self, x):
        global steps
        steps, Router.calls = steps + 1, Router.calls + 2
        losses.append((y := super().forward(x)).square().mean())
        return y + generator.random()
"""


def test_a_scripts_globals_are_changed_as_in_one_process(plain_workers):
    found = []
    for placement in ({"[01]": plain_workers[0], "2": plain_workers[1]}, None):
        exec(SCRIPT, script := {"__name__": "__main__", "nn": nn, "np": np})
        torch.manual_seed(0)
        model = nn.Sequential(*[script["Router"](4, 4) for _ in range(3)])
        placement and split(model, placement).wait()
        for seed in range(3):
            output = model(batch(seed))
            (output.sum() + sum(script["losses"][-3:])).backward()
            seed == 1 and script["losses"].clear()
        gradients = [each.grad.clone() for each in model.parameters()]
        found.append([output, gradients, script["losses"][:], script["steps"], script["Router"].calls])
        script.clear()
    assert_close(*found)


SCALE, TABLE, LOCK = 1, {"by": 1}, threading.Lock()


def scaled(x):
    with LOCK:
        TABLE["uses"] = TABLE.get("uses", 0) + 1
    return x * SCALE * TABLE["by"] * Schedule.temperature


def test_the_settings_of_the_users_own_module_are_followed(placed, monkeypatch):
    model = placed(scaled)
    monkeypatch.setattr(sys.modules[__name__], "TABLE", {"by": 1})
    assert model(1) == 1
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[__name__], "SCALE", 2)
        patch.setitem(TABLE, "by", 3)
        assert model(1) == 6
    del TABLE["uses"]
    assert (model(1), TABLE["uses"]) == (1, 1)


@pytest.mark.parametrize(
    ("way", "holder", "name"),
    [
        ("global", own_layers, "FACTOR"),
        ("decorator", own_layers, "FACTOR"),
        ("class", own_layers.Base, "factor"),
        ("class", own_layers.Ways, "factor"),
        ("held_module", own_settings, "FACTOR"),
        ("import", own_settings, "FACTOR"),
        ("default", own_layers.options, "factor"),
        ("object_with_a_lock", own_layers.guarded, "factor"),
    ],
)
def test_a_setting_is_followed_however_the_code_finds_it(plain_workers, monkeypatch, way, holder, name):
    model = split(own_layers.Ways(), {"": plain_workers[0]}).wait()
    assert model(way) == 1
    with monkeypatch.context() as patch:
        patch.setattr(holder, name, 3, raising=False)
        assert (model(way), model("identity")) == (3, True)
    assert model(way) == 1


def test_what_was_made_on_the_worker_stays_there(plain_workers):
    def load():
        from tests.nn import own_layers

        own_layers.TABLE = 7

    plain_workers[2].call(load).wait()
    model = split(own_layers.Ways(), {"": plain_workers[2]}).wait()
    assert [model("table"), model("kernel"), model("kernel")] == [7, 4, 4]


def test_an_argument_that_is_also_an_attribute_is_one_object(plain_workers):
    class Counting(nn.Module):
        def forward(self, given):
            given.append(1)
            return len(self.own)

    (model := Counting()).own = []
    split(model, {"": plain_workers[0]}).wait()
    assert [model(model.own), model(model.own), model.own] == [1, 2, [1, 1]]


IN_BACKWARD = """
seen = []

class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: seen.append(grad.item()) or grad * Layer.by)

class Layer(torch.nn.Module):
    def forward(self, x):
        (y := Scaled.apply(x)).register_hook(lambda grad: setattr(self, "gradient", grad))
        return y * 2
"""


@pytest.mark.parametrize("backward", [torch.Tensor.backward, lambda loss: aiorpc.backward(loss).wait()])
def test_backward_shares_attributes_and_globals_too(plain_workers, backward):
    exec(IN_BACKWARD, script := {"__name__": "__main__", "torch": torch})
    model = split(script["Layer"](), {"": plain_workers[0]}).wait()
    for step in (1, 2):
        loss = step * model(leaf := torch.ones((), requires_grad=True))
        script["Layer"].by = 10 * step
        backward(loss)
        assert (model.gradient, leaf.grad, script["seen"][-1]) == (2 * step, 20 * step * step, 2 * step)
    script.clear()


def test_changes_to_a_placed_modules_class_are_followed(plain_workers, monkeypatch):
    ours = split(nn.Sequential(nn.Sequential(nn.Tanh()), own_layers.Ways()), {"*": plain_workers[0]}).wait()
    monkeypatch.setattr(own_layers.Ways, "factor", 1, raising=False)
    type(ours[1]).factor = 3
    assert ours[1]("class") == own_layers.Ways()("class") == 3
    ours[0][0].__class__ = nn.Sigmoid
    with pytest.warns(UserWarning, match="piece by piece"):
        assert ours[0](torch.zeros(())) == 0.5


@pytest.mark.parametrize(
    ("holder", "name"), [(nn.Tanh, "forward"), (nn.Tanh, "__call__"), (F, "linear"), (torch, "tanh")]
)
def test_a_patch_that_the_worker_lacks_is_refused(plain_workers, monkeypatch, holder, name):
    ours, theirs = twins(layer(0), {"": plain_workers[0]})
    ours(batch(0))
    with monkeypatch.context() as patch:
        patch.setattr(holder, name, lambda *args: args[-1])
        for _ in range(2):
            with pytest.raises(RuntimeError, match=rf"{holder.__name__}\.{name} is .*<lambda>"):
                ours(batch(0))
    assert_close(ours(batch(0)), theirs(batch(0)))


def test_a_patch_on_both_sides_is_used(plain_workers):
    def patch(is_on):
        nn.Softsign.forward = (lambda self, x: 2 * x) if is_on else vars(nn.Softsign).get("plain")

    def keep():
        nn.Softsign.plain = nn.Softsign.forward

    model = split(nn.Softsign(), {"": plain_workers[0]}).wait()
    keep(), plain_workers[0].call(keep).wait()
    try:
        patch(True), plain_workers[0].call(patch, True).wait()
        assert model(torch.ones(())) == 2
    finally:
        patch(False), plain_workers[0].call(patch, False).wait()


# Settings.


def settings():
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
    )


class ScaledByDefaultSize(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * torch.get_default_dtype().itemsize)


def test_torchs_settings_hold_in_forward_and_backward_and_not_after(plain_workers, placed):
    model, before = placed(lambda x: (ScaledByDefaultSize.apply(x), settings())), settings()
    try:
        torch.set_default_dtype(torch.float64)
        torch.set_deterministic_debug_mode("error")
        torch.set_float32_matmul_precision("high")
        output, found = model(leaf := torch.ones((), requires_grad=True))
        output.backward()
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_deterministic_debug_mode("default")
        torch.set_float32_matmul_precision("highest")
    assert (found, leaf.grad) == ((torch.float64, True, "high"), 8)
    assert plain_workers[0].call(settings).wait() == before


def test_a_clients_timeout_holds(plain_workers):
    model = split(Running(time.sleep), {"": plain_workers[0].with_options(timeout=1.5)}).wait()
    with pytest.raises(aiorpc.DeadlineExceeded):
        model(1.7)


class SlowInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: time.sleep(1.7) or grad)


def test_a_clients_timeout_holds_in_backward(plain_workers):
    hasty = plain_workers[0].with_options(timeout=1.5)
    output = split(Running(lambda x: SlowInBackward.apply(x)), {"": hasty}).wait()(batch(0).requires_grad_())
    with pytest.raises(aiorpc.DeadlineExceeded):
        output.sum().backward()


# Seeds.


def dropping():
    return nn.Sequential(layer(0), nn.Dropout(), layer(1), nn.Dropout(), nn.Dropout(), layer(2))


def test_dropout_and_initialization_draw_what_one_process_would(plain_workers):
    models = twins(dropping(), {"[0-3]": plain_workers[0], "4": plain_workers[1]})
    for model in models:
        torch.manual_seed(3)
        nn.init.normal_(model[0][0].weight), model[2][0].reset_parameters()
    assert_trains_alike(*models)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_placed_dropout_draws_the_same_twice(plain_workers, use_reentrant):
    models, found = twins(dropping(), {"[0-3]": plain_workers[0], "5": plain_workers[1]}), []
    for model in models:
        torch.manual_seed(0)
        output = checkpoint(model, batch(0).requires_grad_(), use_reentrant=use_reentrant)
        (output * torch.rand(4)).sum().backward()
        found.append((output, torch.rand(2)))
    assert_close(*found)
    assert_same_split_gradients(*models)


def test_a_worker_that_draws_meanwhile_changes_nothing(plain_workers, placed):
    def slowly():
        return [(time.sleep(0.01), torch.rand(()))[1] for _ in range(20)]

    model = placed(slowly)
    other = RemoteModule.create(plain_workers[0], Running(slowly)).wait()()
    torch.manual_seed(0)
    ours = model()
    torch.manual_seed(0)
    assert_close(ours, [torch.rand(()) for _ in range(20)])
    assert not set(map(float, ours)) & set(map(float, other.wait()))


def test_forwards_on_two_threads_draw_different_numbers(plain_workers):
    def slowly():
        time.sleep(0.05)
        return torch.rand(4, dtype=torch.float64).tolist()

    models, drawn = [split(Running(slowly), {"": each}).wait() for each in plain_workers[:2]], []
    threads = [threading.Thread(target=lambda m=m: [drawn.extend(m()) for _ in range(3)]) for m in models]
    [each.start() for each in threads], [each.join() for each in threads]
    assert len({*drawn, *slowly()}) == 28


def test_pythons_and_numpys_generators_are_lent_too(placed):
    def draw():
        return random.random(), np.random.rand()

    found = []
    for function in (placed(draw), draw):
        random.seed(0), np.random.seed(0)
        found.append([function(), draw(), function()])
    assert found[0] == found[1]


def test_a_range_is_a_range_of_numbers(plain_workers):
    model = nn.ModuleDict({"layers": nn.Sequential(*[nn.Linear(1, 1) for _ in range(21)])})
    split(model, {"*.[2-15]": plain_workers[0], "layers.[12][7-8]": plain_workers[1]}).wait()
    moved = [at for at, each in enumerate(model.layers) if type(each.weight) is not nn.Parameter]
    assert moved == [*range(2, 16), 17, 18]


class Shuffling(nn.Module):
    """Moves, shares, nests and drops lists, also in cycles."""

    def __init__(self):
        super().__init__()
        self.lists = [[], []]

    def forward(self, seed):
        rng, every = random.Random(seed), [self.lists]
        for each in every:
            every += [inner for inner in each if not any(inner is known for known in every)]
        for _ in range(3):
            holder = rng.choice(every)
            if holder and rng.random() < 0.4:
                holder.pop(rng.randrange(len(holder)))
            else:
                holder.insert(0, rng.choice([*every, []]))
        return repr(self.lists)


def test_attributes_stay_alike_while_both_sides_rearrange_them(plain_workers):
    for start in range(0, 200, 20):
        ours, theirs = twins(Shuffling(), {"": plain_workers[0]})
        for seed in range(start, start + 20):
            call = Shuffling.forward if seed % 3 == 0 else nn.Module.__call__
            assert call(ours, seed) == theirs(seed) == repr(ours.lists)
