"""A split model behaves as it does in one process, whatever its modules do."""

import copy
import dataclasses
import os
import pickle
import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc.concurrency.future import block_on
from aiorpc.lowlevel import connection_of
from aiorpc.nn import split
from aiorpc.nn.splitting import unfetched
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import (
    assert_same_split_gradients,
    assert_trains_alike,
    batch,
    layer,
    stack,
    train_once,
    twins,
)
from tests.support import TOKEN


@pytest.mark.parametrize(
    "places", [{"": 0}, {"0": 0, "3": 0}, {"[01]": 0, "[23]": 1}, {"[02]": 0, "[13]": 1}, {"*.0": 1}]
)
def test_any_placement_trains_alike(plain_workers, places):
    assert_trains_alike(*twins(stack(), {path: plain_workers[at] for path, at in places.items()}))


async def test_it_works_on_the_thread_of_an_event_loop(workers):
    theirs = stack()
    model = copy.deepcopy(theirs)
    assert await split(model, {"[01]": workers[0], "2": workers[1]}) is model
    optimizer = await DistributedOptimizer.create(torch.optim.Adam, [model], lr=0.1)
    local = torch.optim.Adam(theirs.parameters(), lr=0.1)
    for seed in range(3):
        optimizer.zero_grad(), local.zero_grad()
        assert_close(train_once(model, batch(seed)), train_once(theirs, batch(seed)))
        await optimizer.step()
        local.step()
    assert_close(model.state_dict(), theirs.state_dict())
    assert_close((await optimizer.state_dict())["state"], local.state_dict()["state"])


class Whereabouts(nn.Module):
    def forward(self, *, label):
        return label, os.getpid()


def test_modules_run_on_their_workers(plain_workers):
    a, b, _ = plain_workers
    model = split(nn.ModuleList([Whereabouts() for _ in range(3)]), {"0": a, "1": b}).wait()
    pids = [a.call(os.getpid).wait(), b.call(os.getpid).wait(), os.getpid()]
    assert [each(label="x") for each in model] == [("x", pid) for pid in pids]
    assert isinstance(model[0], Whereabouts)


class Residual(nn.Module):
    """Keeps, changes and branches on what its layers return."""

    def __init__(self):
        super().__init__()
        first = nn.Sequential(nn.Tanh(), nn.Linear(4, 4))
        self.layers = nn.ModuleList([first, nn.ReLU(inplace=True), layer(1), layer(2), layer(3)])

    def forward(self, inputs):
        first = self.layers[0](inputs)
        inputs += 0
        second = self.layers[2](self.layers[1](first))
        third = self.layers[3](second)
        return self.layers[4](third if third.sum() > 0 else -third) + first + second


def test_results_that_the_model_holds_or_changes(plain_workers):
    assert_trains_alike(*twins(Residual(), {"layers": plain_workers[0]}))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Between(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layers, self.how = stack(), how

    def forward(self, inputs):
        for each in self.layers:
            if self.how == "function":
                inputs = Reversed.apply(each(inputs))
            else:
                inputs = checkpoint(each, inputs, use_reentrant=self.how == "reentrant")
        return inputs


@pytest.mark.parametrize("how", ["function", "reentrant", "checkpoint"])
def test_custom_functions_and_checkpoints_around_placed_modules(plain_workers, how):
    assert_trains_alike(
        *twins(Between(how), {"layers.[012]": plain_workers[0], "layers.3": plain_workers[1]})
    )


def test_buffers_and_modes_follow(plain_workers):
    theirs = nn.Sequential(layer(0), nn.BatchNorm1d(4), layer(1), nn.Dropout(1.0), layer(2))
    ours, _ = twins(theirs, {"[0-3]": plain_workers[0]})
    assert_trains_alike(ours, theirs)
    assert_trains_alike(ours.eval(), theirs.eval())
    for model in (ours, theirs):
        model[3].p = 0.0
        model.train()
    assert_trains_alike(ours, theirs)


def test_frozen_weights_stay_and_thaw(plain_workers):
    theirs = stack()
    theirs[0].requires_grad_(False)
    ours, _ = twins(theirs, {"[012]": plain_workers[0]})
    assert_trains_alike(ours, theirs)
    for model in (ours, theirs):
        model.zero_grad()
        model[0].requires_grad_(True)
        model[1].requires_grad_(False)
    assert_trains_alike(ours, theirs)


@pytest.mark.parametrize("places", [{"0": 0, "2": 1}, {"0": 0}, {"0": 0, "2": 0}])
def test_tied_weights_stay_tied(plain_workers, places):
    theirs = stack(3)
    theirs[2][0].weight = theirs[0][0].weight
    ours, _ = twins(theirs, {path: plain_workers[at] for path, at in places.items()})
    optimizer = DistributedOptimizer.create(torch.optim.AdamW, [ours], lr=0.1).wait()
    local = torch.optim.AdamW(theirs.parameters(), lr=0.1)
    for seed in range(3):
        optimizer.zero_grad().wait(), local.zero_grad()
        assert_close(train_once(ours, batch(seed)), train_once(theirs, batch(seed)))
        assert_close(
            optimizer.clip_grad_norm_(0.1).wait(), nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        )
        optimizer.step().wait(), local.step()
    state = ours.state_dict()
    assert_close(state, theirs.state_dict())
    assert state["0.0.weight"].data_ptr() == state["2.0.weight"].data_ptr()
    for model in (ours, theirs):
        nn.init.constant_(model[0][0].weight, 0.5)
    assert_close(ours(batch(0)), theirs(batch(0)))


def test_torchs_own_optimizer_and_clipping_work(plain_workers):
    models = twins(stack(2), {"0": plain_workers[0], "1": plain_workers[1]})
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for seed in range(2):
            optimizer.zero_grad()
            train_once(model, batch(seed))
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert_close(*(model.state_dict() for model in models))


def test_in_a_context_a_placed_gradient_is_the_contexts(plain_workers):
    theirs = stack(2)
    theirs[1][0].weight = theirs[0][0].weight
    ours, _ = twins(theirs, {"0": plain_workers[0], "1": plain_workers[1]})
    optimizer = DistributedOptimizer.create(torch.optim.SGD, [ours], lr=1.0).wait()

    def clipped_backward(model):
        train_once(model, batch(0))
        model.zero_grad()
        train_once(model, batch(1))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    with aiorpc.autograd.context():
        clipped_backward(ours)
        optimizer.step().wait()
    clipped_backward(theirs)
    torch.optim.SGD(theirs.parameters(), lr=1.0).step()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert ours[0][0].bias.grad is None


def test_a_group_of_parameters_can_be_added(plain_workers):
    ours, theirs = twins(stack(2), {"0": plain_workers[0], "1": plain_workers[1]})
    optimizer = DistributedOptimizer.create(torch.optim.SGD, ours[0].parameters(), lr=0.1).wait()
    local = torch.optim.SGD(theirs[0].parameters(), lr=0.1)
    optimizer.add_param_group({"params": ours[1].parameters(), "lr": 0.5}).wait()
    local.add_param_group({"params": theirs[1].parameters(), "lr": 0.5})
    train_once(ours, batch(0)), train_once(theirs, batch(0))
    optimizer.step().wait(), local.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_penalty_on_the_weights_has_gradients(plain_workers):
    ours, theirs = twins(stack(2), {"0": plain_workers[0]})
    for model in (ours, theirs):
        (model(batch(0)).sum() + sum(each.square().sum() for each in model.parameters())).backward()
    assert_same_split_gradients(ours, theirs)


def test_state_is_loaded_converted_and_copied(plain_workers):
    ours, _ = twins(stack(2), {"0": plain_workers[0]})
    theirs = nn.Sequential(layer(7), layer(8))
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(batch(0)), theirs(batch(0)))
    assert_close(ours.double()(batch(0).double()), theirs.double()(batch(0).double()))
    for whole in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert {type(each) for each in whole.parameters()} == {nn.Parameter}
        assert_close(whole(batch(0).double()), theirs(batch(0).double()))


def test_autocast_applies(plain_workers):
    ours, theirs = twins(stack(), {"[012]": plain_workers[0]})
    for _ in range(2):
        assert_close(ours(batch(0)), theirs(batch(0)))
        with torch.autocast("cpu"):
            assert_close(ours(batch(0)), theirs(batch(0)))
        with torch.inference_mode():
            assert_close(ours(batch(0)), theirs(batch(0)))


@dataclasses.dataclass
class Memory:
    seen: list = dataclasses.field(default_factory=list)
    total: torch.Tensor | None = None


class Remembering(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.layer, self.calls = layer(seed), 0

    def forward(self, inputs, memory, log, counter):
        outputs = self.layer(inputs)
        memory.total = outputs if memory.total is None else memory.total + outputs
        memory.seen.append(len(memory.seen))
        log[len(log)] = outputs.sum()
        counter += 1
        self.calls += 1
        return outputs + memory.total


def test_changes_to_arguments_and_attributes_come_back(plain_workers):
    models = twins(
        nn.ModuleList(map(Remembering, range(3))), {"[01]": plain_workers[0], "2": plain_workers[1]}
    )
    found = []
    for model in models:
        hidden, memory, log, counter = batch(0), Memory(), {}, torch.zeros(2)
        for each in [*model, *model]:
            hidden = each(hidden, memory, log, counter=counter)
        (memory.total.sum() + log[0]).backward()
        found.append(
            [hidden, memory.total.clone(), memory.seen, log, counter, [each.calls for each in model]]
        )
    assert_close(*found)
    assert_same_split_gradients(*models)


def test_hooks_run_at_the_caller(plain_workers):
    ours, theirs = twins(stack(), {"[012]": plain_workers[0]})
    ours(batch(0))
    seen = []
    for model in (ours, theirs):
        model[1].register_forward_hook(lambda _module, _args, output: (seen.append(output), output * 2)[1])
    assert_trains_alike(ours, theirs)
    assert_close(seen[::2], seen[1::2])
    for model in (ours, theirs):
        model[0][0].register_forward_hook(lambda _module, _args, output: -output)
    with pytest.warns(UserWarning, match="piece by piece.* has a hook"):
        assert_trains_alike(ours, theirs)


def test_a_module_that_is_replaced_later_is_used(plain_workers):
    ours, theirs = twins(stack(2), {"[01]": plain_workers[0]})
    for model in (ours, theirs):
        model(batch(0))
        model[0][0] = layer(9)

    assert_trains_alike(ours, theirs)


def test_an_error_reaches_the_caller_and_the_model_goes_on(plain_workers):
    ours, theirs = twins(stack(), {"[012]": plain_workers[0]})
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            ours(torch.ones(2, 3))
        assert_close(ours(batch(0)), theirs(batch(0)))


async def test_a_worker_that_dies_is_an_error():
    async with aiorpc.spawn(1) as (worker,):
        model = await split(stack(), {"[012]": worker})
        model(batch(0))
        os.kill(await worker.call(os.getpid), 9)
        with pytest.raises((aiorpc.Disconnected, aiorpc.RefLost)):
            model(batch(0))


def test_each_process_reads_its_part_of_a_checkpoint(plain_workers, tmp_path):
    a, b, _ = plain_workers
    theirs = nn.Sequential(nn.Linear(4, 1 << 14), nn.Linear(1 << 14, 4), layer(0))
    save_file(theirs.state_dict(), file := tmp_path / "model.safetensors")
    before = a.stats().wait()["bytes_received"]
    ours = split(copy.deepcopy(theirs).to("meta"), {"0": a, "1": b}, checkpoint=file).wait()
    assert a.stats().wait()["bytes_received"] - before < theirs[0].weight.nbytes / 4
    assert_trains_alike(ours, theirs)


def test_a_bad_checkpoint_is_named_and_changes_nothing(plain_workers, tmp_path):
    model, placement = stack(2).to("meta"), {"0": plain_workers[0]}
    state, file = stack(2).state_dict(), tmp_path / "model.safetensors"
    with pytest.raises(ValueError, match=r"no checkpoint= was given: '0\.0\.weight'"):
        split(model, placement).wait()
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        split(model, placement, checkpoint=tmp_path).wait()
    for entries, message in [
        (state | {"1.0.bias": torch.ones(3)}, r"'1.0.bias' is \[3\]"),
        ({key: value for key, value in state.items() if key != "0.0.bias"}, r"lacks '0\.0\.bias'"),
        ({"other": torch.ones(1)}, "none of the model's tensors"),
    ]:
        save_file(entries, file)
        with pytest.raises(ValueError, match=message):
            split(model, placement, checkpoint=tmp_path).wait()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        split(model, placement, checkpoint=file).wait()
    assert all(type(each) is nn.Parameter and each.is_meta for each in model.parameters())


def test_bad_placements_name_the_path(plain_workers):
    (a, b, _), model = plain_workers, stack(2)
    for placement, kind, message in [
        ({"0.blocks.*": a}, ValueError, r"'0.blocks.\*' matches no module. '0' has 0, 1, 2"),
        ({"0": a, "0.1": b}, ValueError, "'0.1' is placed twice"),
        ({"[01]": a, "1": b}, ValueError, "'1' is placed twice"),
        ({}, ValueError, "empty"),
        ({"0": "worker"}, TypeError, "'0' needs a client"),
        ({0: a}, TypeError, "paths such as"),
    ]:
        with pytest.raises(kind, match=message):
            split(model, placement)
    with aiorpc.connect(a.address, token=TOKEN) as careful, pytest.raises(aiorpc.Unauthorized):
        split(model, {"0": careful})
    split(model, {"0": a}).wait()
    with pytest.raises(ValueError, match="'0' is on a worker already"):
        split(model, {"0": b})


def test_what_cannot_move_is_named_and_changes_nothing(plain_workers):
    model, placement = stack(2), {"0": plain_workers[0], "1": plain_workers[1]}
    expected = model(batch(0))
    model[1][0].lock = threading.Lock()
    with pytest.raises(aiorpc.SerializationError, match=r"1\.0\.lock"):
        split(model, placement).wait()
    assert type(model[0][0].weight) is nn.Parameter
    assert_close(model(batch(0)), expected)
    del model[1][0].lock
    model[1][0].weight = nn.Parameter(model[0][0].weight.detach())
    with pytest.raises(ValueError, match="share memory"):
        split(model, placement)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}], ids=str)
def test_torchs_own_optimizers_keep_a_tie(plain_workers, options):
    model = stack(2)
    model[1][0].weight = model[0][0].weight
    models = twins(model, {"0": plain_workers[0], "1": plain_workers[1]})
    for each in models:
        train_once(each, batch(0))
        torch.optim.AdamW(each.parameters(), lr=0.1, **options).step()
    assert_close(*(each(batch(1)) for each in models))


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_module_trains_alike(plain_workers, kind):
    model = nn.Sequential(getattr(nn.utils.parametrizations, kind)(nn.Linear(4, 4)), layer(0))
    ours, theirs = twins(model, {"[01]": plain_workers[0]})
    assert_trains_alike(ours, theirs)
    assert_close(copy.deepcopy(ours).eval()(batch(0)), theirs.eval()(batch(0)))


def test_a_scripts_class_follows_its_changes(plain_workers):
    script = {"__name__": "__main__", "nn": nn, "SCALE": 1}
    exec("class Scaled(nn.Module):\n  by = 1\n  def forward(self, x): return x * SCALE * self.by", script)
    model = split(nn.Sequential(script["Scaled"]()), {"0": plain_workers[0]}).wait()
    script["SCALE"], script["Scaled"].by = 2, 3
    assert model(torch.ones(1)).item() == 6


def test_the_model_can_be_compiled(plain_workers):
    model = stack()
    model[3][0].weight = model[0][0].weight
    ours, theirs = twins(model, {"[012]": plain_workers[0]})
    ours.compile(backend="eager")
    assert_trains_alike(ours, theirs)
    torch.compiler.reset()


class Tagging(nn.Linear):
    def forward(self, x):
        result = super().forward(x) * x.scale
        x.seen.append(x.scale)
        x.done = True
        del x.scale
        result.scale, result.seen = 3, []
        return result


class Tagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Tagging(4, 4), Tagging(4, 4)

    def forward(self, x):
        (x := x + 1).scale, x.seen = 2, []
        hidden = self.first(x)
        result = self.second(hidden)
        assert (vars(x), vars(hidden)) == ({"seen": [2], "done": True}, {"seen": [3], "done": True})
        return result * result.scale


@pytest.mark.parametrize("second", [0, 1])
def test_attributes_on_tensors_travel_both_ways(plain_workers, second):
    ours, theirs = twins(Tagged(), {"first": plain_workers[0], "second": plain_workers[second]})
    x = batch(0)
    assert_close(ours(x), theirs(x))
    pipeline = aiorpc.nn.Pipeline(ours, microbatches=2)
    loss = pipeline.forward_backward(x, target=x, loss_fn=nn.functional.mse_loss).wait()
    assert_close(loss, nn.functional.mse_loss(theirs(x), x))


def test_another_thread_may_fetch_what_is_held_while_a_state_dict_is_being_made(plain_workers, monkeypatch):
    ours, theirs = twins(nn.Linear(4, 4), {"": plain_workers[0]})
    connections, make, jobs = [connection_of(ours.weight.location.store)], unfetched.Unfetched.of, []

    def make_while_another_fetches(value, like):
        entry = make(value, like)
        if not jobs:
            jobs.append(unfetched.fetch_held(connections))
            block_on(jobs[0], 0.2)
        return entry

    monkeypatch.setattr(unfetched.Unfetched, "of", make_while_another_fetches)
    assert_close(ours.state_dict(), theirs.state_dict())
    jobs[0].wait()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its to_dlpack does not heed the refusal")
def test_c_code_gets_no_pointer_to_values_that_are_on_a_worker(plain_workers):
    ours, _ = twins(nn.Linear(100, 100), {"": plain_workers[0]})
    for tensor in ours.weight.detach(), ours.state_dict()["weight"]:
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(tensor)
