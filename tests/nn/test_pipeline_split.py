"""Pipelines of split models, whose own forward runs on the workers."""

import copy
import functools
import importlib
import os
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import linear, mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from aiorpc.nn import Pipeline, placement, split
from aiorpc.optim import DistributedOptimizer, GradScaler
from tests.languages.conftest import require
from tests.nn import architectures
from tests.nn.models import assert_same_split_gradients, batch, layer, stack, twins
from tests.support import ROOT, run_python

PENALTIES = []


class Model(nn.Module):
    """Three layers, and any forward."""

    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c = map(layer, range(3))
        self.gain, self.run = nn.Parameter(torch.full((4,), 1.5)), run
        self.register_buffer("table", torch.arange(4.0))

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def skips(m, x):
    first = m.a(x)
    return m.c(m.b(first) + x) * first * m.gain + m.table


def in_place(m, x):
    h, total = m.a(x).clone(), torch.FloatTensor(len(x), 4).zero_()
    total += h
    h[:, 0] = 1
    h = m.b(h) * 1
    total[:, 1:] += h[:, 1:]
    return m.c(h.relu_()) + total


def branches(m, x):
    h = m.a(x)
    rows = [m.b(row) if row[0].item() > 0 else row for row in h]
    return m.c(torch.stack(rows))


def catches(m, x):
    try:
        h = m.a(x[:, :3])
    except RuntimeError:
        h = m.a(x)
    with torch.no_grad():
        gate = m.b(h)
    return m.c(h) * gate


def in_containers(m, x):
    kept = {"h": (m.a(x), x.shape, x.dtype)}
    values, order = m.b(kept["h"][0]).sort(1)
    return m.c(values.to(kept["h"][2])).reshape(kept["h"][1]) + kept["h"][0].gather(1, order)


def with_views(m, x):
    h = m.a(x) * 1
    first = h[:, :1]
    h += m.b(x)
    return m.c(h.view(-1, 2, 2).relu_().flatten(1)) * first


FORWARDS = {
    "views": with_views,
    "skips": skips,
    "in place": in_place,
    "branches": branches,
    "catches": catches,
    "containers": in_containers,
    "temporaries": lambda m, x: m.a(x) * m.b(x) + m.c(x),
    "laps": lambda m, x: m.a(m.b(m.c(m.b(m.a(x))))),
    "out of order": lambda m, x: m.a(m.c(x)),
    "tied by hand": lambda m, x: linear(m.c(m.b(m.a(x))), m.a[0].weight),
    "weights of two stages": lambda m, x: m.c(m.b(x) @ (m.a[0].weight @ m.b[0].weight)),
    "a weight as an argument": lambda m, x: m.a(x) @ m.c(m.b[0].weight),
    "children": lambda m, x: m.c.forward(m.b[0](m.a(x))),
    "function": lambda m, x: m.c(Reversed.apply(m.b(Reversed.apply(m.a(x)) * 2))),
    "vmap": lambda m, x: m.c(m.b(torch.vmap(torch.cumsum, (0, None))(m.a(x), 0))),
    "checkpoint": lambda m, x: m.c(checkpoint(lambda h: m.b(m.a(h).sin()), x, use_reentrant=False)),
    "reentrant": lambda m, x: checkpoint(lambda h: m.c(m.b(h)), m.a(x), use_reentrant=True),
}


@pytest.fixture
def thirds(plain_workers):
    return dict(zip("abc", plain_workers, strict=True))


def assert_steps_alike(pipeline, local, loss_fn=mse_loss, **tolerances):
    for seed in range(2):
        ours, theirs = (batch(seed, 7).requires_grad_() for _ in range(2))
        loss = pipeline.forward_backward(ours, target=batch(9, 7), loss_fn=loss_fn).wait()
        (expected := loss_fn(local(theirs), batch(9, 7))).backward()
        assert_close((loss, ours.grad), (expected.detach(), theirs.grad), **tolerances)
    assert_same_split_gradients(pipeline.model, local, **tolerances)


@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward_trains_as_in_one_process(thirds, name):
    model, local = twins(Model(FORWARDS[name]), thirds)
    assert_steps_alike(Pipeline(model, microbatches=3), local)


def test_a_forward_may_import_a_module_that_makes_tensors(thirds, tmp_path):
    (tmp_path / "late_table.py").write_text("import torch\nTABLE = torch.ones(4).cumsum(0)")

    def load():
        sys.path.append(str(tmp_path))
        try:
            return importlib.import_module("late_table").TABLE
        finally:
            sys.path.pop()

    thirds["b"].call(load).wait()
    model, local = twins(Model(lambda m, x: m.c(m.b(m.a(x) * load())) + load()), thirds)
    assert_steps_alike(Pipeline(model, microbatches=1), local)


@pytest.mark.parametrize("name", ["skips", "laps", "out of order", "checkpoint"])
def test_the_output_of_a_call_has_gradients(thirds, name):
    model, local = twins(Model(FORWARDS[name]), thirds)
    found = []
    for call in (lambda x: Pipeline(model, microbatches=3)(x).wait()), local:
        output = call(x := batch(0, 7).requires_grad_())
        (of_input,) = torch.autograd.grad(output.std(), x, retain_graph=True)
        output.std().backward()
        with torch.no_grad():
            found.append((output, of_input, x.grad, call(x)))
        with pytest.raises(RuntimeError, match="a second time"):
            output.std().backward()
    assert_close(*found)
    assert_same_split_gradients(model, local)


class Noting(nn.Linear):
    def forward(self, x, notes):
        self.latest = (output := super().forward(x)).square().mean()
        self.calls = getattr(self, "calls", 0) + 1
        notes.append(output.abs().mean())
        PENALTIES.append(output.sin().mean())
        return output


def with_side_effects(m, x):
    notes = []
    h = m.c(m.b(m.a(x, notes), notes))
    loss = h.square().mean() + sum(notes) + sum(PENALTIES) + m.a.latest + m.b.latest
    PENALTIES.clear()
    m.table += 1
    return loss


def test_what_modules_change_reaches_later_stages_and_the_caller(thirds):
    local = Model(with_side_effects)
    local.a, local.b = Noting(4, 4), Noting(4, 4)
    model = split(copy.deepcopy(local), thirds).wait()
    seen, pipeline = [], Pipeline(model, microbatches=3)
    model.b.register_forward_hook(lambda _module, _args, output: seen.append(output.detach()))
    for seed in range(2):
        (expected := local(batch(seed, 7))).backward()
        assert_close(pipeline.forward_backward(batch(seed, 7)).wait(), expected.detach())
    assert_same_split_gradients(model, local)
    assert (model.a.calls, model.b.calls, PENALTIES) == (6, 6, [])
    assert_close(model.table, torch.arange(4.0) + 6)
    assert_close(torch.cat(seen[3:]), local.b(local.a(batch(1, 7), []), []))
    PENALTIES.clear()


def test_what_a_hook_has_kept_of_a_call_takes_no_gradient_silently(thirds):
    model, kept = split(Model(skips), thirds).wait(), []
    model.a.register_forward_hook(lambda _module, _args, output: kept.append(output))
    output = Pipeline(model, microbatches=2)(batch(0)).wait()
    with pytest.raises(RuntimeError, match="only from its output"):
        (output + torch.cat(kept)).sum().backward()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.b, self.a, self.calls = layer(1), layer(0), 0

    def forward(self, x, shift):
        self.calls += 1
        return self.b(self.a(x + shift)).square().mean()


def test_nested_calls_run_inside_out_and_a_single_row_goes_to_all(plain_workers):
    model, local = twins(Nested(), plain_workers[:2])
    loss = Pipeline(model, microbatches=3).forward_backward(batch(0), batch(1, 1)).wait()
    assert_close(loss, local(batch(0), batch(1, 1)).detach())
    assert (model.calls, placement(model)["a.0"]) == (3, plain_workers[0])


def test_batch_norm_sees_each_microbatch_wherever_it_is(plain_workers):
    local = nn.Sequential(nn.BatchNorm1d(4), layer(0), nn.BatchNorm1d(4), layer(1), nn.BatchNorm1d(4))
    model = split(copy.deepcopy(local), {"[12]": plain_workers[0], "3": plain_workers[1]}).wait()
    Pipeline(model, microbatches=2).forward_backward(batch(0), target=batch(1), loss_fn=mse_loss).wait()
    for inputs, target in zip(batch(0).chunk(2), batch(1).chunk(2), strict=True):
        (mse_loss(local(inputs), target) / 2).backward()
    assert_close(model.state_dict(), local.state_dict())
    assert_same_split_gradients(model, local)


def test_a_penalty_on_all_weights_counts_once(thirds):
    model, local = twins(Model(skips), thirds)

    def penalized(whole, output, target):
        return mse_loss(output, target) + 0.01 * sum(each.square().sum() for each in whole.parameters())

    loss_fn = functools.partial(penalized, model)
    loss = Pipeline(model, microbatches=3).forward_backward(batch(0, 7), target=batch(1, 7), loss_fn=loss_fn)
    (expected := penalized(local, local(batch(0, 7)), batch(1, 7))).backward()
    assert_close(loss.wait(), expected.detach())
    assert_same_split_gradients(model, local)


def by_process(m, x):
    return m.c(m.b(m.a(x) * os.getpid()))


def counting_laps(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return m.a(m.b(m.a(x)))


def with_a_pass(m, x):
    h = m.a(x)
    return torch.autograd.grad((h * m.b(h)).sum(), h, create_graph=True)[0]


@pytest.mark.parametrize(
    ("run", "message"),
    [(by_process, "another path"), (counting_laps, "comes back"), (with_a_pass, "backward pass of its own")],
)
def test_what_cannot_be_replayed_is_refused(thirds, run, message):
    model, local = twins(Model(run), thirds)
    with pytest.raises(RuntimeError, match=message):
        Pipeline(model, microbatches=3).forward_backward(batch(0), target=batch(1), loss_fn=mse_loss).wait()
    assert_same_split_gradients(model, local)


def noisy(m, x):
    h = nn.functional.dropout(m.a(x) * random.random())
    return m.c(nn.functional.dropout(m.b(h)) if random.random() < 0.5 else h)


def test_the_callers_seed_decides_and_moves_on_only_if_it_is_used(thirds):
    runs = []
    for seed in 0, 0, 1:
        pipeline = Pipeline(split(Model(noisy), thirds).wait(), microbatches=4)
        torch.manual_seed(seed)
        steps = [
            pipeline.forward_backward(torch.ones(8, 4), target=batch(1, 8), loss_fn=mse_loss) for _ in "ab"
        ]
        runs.append([each.wait().item() for each in steps])
    assert runs[0] == runs[1] and len({*runs[1], *runs[2]}) == 4
    pipeline, before = Pipeline(split(Model(skips), thirds).wait(), microbatches=2), torch.get_rng_state()
    pipeline.forward_backward(batch(0), target=batch(1), loss_fn=mse_loss).wait()
    assert torch.equal(torch.get_rng_state(), before)


def test_steps_with_a_scaler_under_autocast(plain_workers):
    model, local = twins(stack(4), plain_workers[:2])
    pipeline, scaler = Pipeline(model, microbatches=2), GradScaler(init_scale=256.0)
    ours = DistributedOptimizer.create(torch.optim.SGD, [pipeline], lr=0.1).wait()
    theirs = torch.optim.SGD(local.parameters(), lr=0.1)
    for seed in range(3):
        ours.zero_grad(), theirs.zero_grad()
        with torch.autocast("cpu"):
            pipeline.forward_backward(
                batch(seed), target=batch(9), loss_fn=lambda *x: scaler.scale(mse_loss(*x))
            )
            loss = mse_loss(local(batch(seed)), batch(9))
        scaler.step(ours).wait(), scaler.update()
        loss.backward(), theirs.step()
    assert_close(pipeline.state_dict().wait(), local.state_dict(), rtol=0, atol=2e-3)


def test_a_pipeline_needs_a_model_that_is_split():
    with pytest.raises(ValueError, match="split"):
        Pipeline(stack(), microbatches=2)


def llama():
    return architectures.from_transformers("CausalLM", "llama")


def with_lora():
    from peft import LoraConfig, get_peft_model

    model, args, kwargs = llama()
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)), args, kwargs


@pytest.mark.parametrize("make", [llama, with_lora])
def test_a_language_model(plain_workers, make):
    architectures.check(plain_workers, make)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_language_model_with_checkpoints_and_a_count_of_its_own(plain_workers, use_reentrant):
    local, _, kwargs = llama()
    model = split(copy.deepcopy(local), plain_workers).wait()
    kwargs["num_items_in_batch"] = torch.tensor(100)
    for each in model, local:
        each.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    (expected := local(**kwargs).loss).backward()
    assert_close(Pipeline(model, microbatches=3).forward_backward(**kwargs).wait(), expected.detach())
    assert_same_split_gradients(model, local)


def test_a_scripts_classes_share_their_globals_with_its_loss():
    run_python("""
        import copy, torch, aiorpc
        from torch import nn

        EXTRA, scale = [], torch.tensor(2.0, requires_grad=True)

        class Block(nn.Linear):
            def forward(self, x):
                EXTRA.append((y := super().forward(x) * scale).square().mean())
                return y

        def loss_fn(output, target):
            loss = (output - target).square().mean() + sum(EXTRA)
            EXTRA.clear()
            return loss

        with aiorpc.spawn(2, start_method="fork") as workers:
            local, x = nn.Sequential(Block(4, 4), Block(4, 4)), torch.randn(7, 4)
            model = aiorpc.nn.split(copy.deepcopy(local), workers).wait()
            pipeline = aiorpc.nn.Pipeline(model, microbatches=3)
            for _ in range(2):
                (expected := loss_fn(local(x), x)).backward()
                theirs, scale.grad = scale.grad, None
                loss = pipeline.forward_backward(x, target=x, loss_fn=loss_fn).wait()
                torch.testing.assert_close((loss, scale.grad), (expected.detach(), theirs))
                assert not EXTRA
                scale.grad = None
    """)


@pytest.mark.heavy
@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_many_architectures(library):
    tools = ROOT / ".tools" / "timm"
    require(library != "timm" or tools.exists(), "timm")
    source = f"""
        import sys
        sys.path += [{str(tools)!r}] * {library == "timm"}
        from tests.nn import architectures
        sys.exit(architectures.main())
    """
    assert "agree with one process" in run_python(source, library, TRANSFORMERS_VERBOSITY="error")
