"""What aiorpc assumes about torch's private names."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import unserializable_hook

from aiorpc import _torch
from aiorpc._torch import optimizers
from tests.support import run_python


def leaf():
    return torch.ones(2, requires_grad=True)


def test_modes_can_be_read_and_set():
    with torch.enable_grad():
        _torch.set_modes(False, None, True, was_casting=False)
        assert not torch.is_grad_enabled()
    assert not _torch.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert _torch.is_any_autocast_enabled()


def test_subclasses_can_be_ignored():
    class Marked(torch.Tensor):
        pass

    tensor = torch.ones(2).as_subclass(Marked)
    with _torch.ignoring_subclasses():
        assert type(tensor + 1) is torch.Tensor


def test_a_node_can_ask_about_its_pass():
    x, other, seen = leaf(), leaf(), []

    def look(_grad):
        will_run = _torch.backward_pass_will_run(get_gradient_edge(other).node)
        seen.append((_torch.backward_pass_keeps_graph(), will_run, not _torch.backward_pass_is_whole()))
        ids.add(_torch.backward_pass_id())
        _torch.after_backward_pass(lambda: seen.append("end"))

    ids = set()
    loss = (x * other).sum()
    loss.register_hook(look)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert seen == [(True, False, True), "end", (False, True, False), "end"]
    assert len(ids) == 2


@pytest.mark.parametrize("favoured", [0, 1])
def test_the_ready_node_with_the_highest_priority_runs_first(favoured):
    class Same(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, tensor: tensor.clone())

    order, first = [], _torch.next_priority()
    branches = [Same.apply(leaf()), Same.apply(leaf())]
    assert _torch.next_priority() == first + 2
    for index, branch in enumerate(branches):
        branch.register_hook(lambda _, index=index: order.append(index))
    _torch.set_priority(branches[favoured].grad_fn, 1 << 62)
    (branches[0] + branches[1]).sum().backward()
    assert order[0] == favoured


def test_hooks_can_be_listed():
    def plain(*_):
        pass

    x, marked = leaf(), unserializable_hook(lambda _: None)
    assert _torch.tensor_hooks(x) == []
    x.register_hook(plain)
    x.register_post_accumulate_grad_hook(marked)
    assert [_torch.is_marked_unserializable(hook) for hook in _torch.tensor_hooks(x)] == [False, True]
    module = nn.Linear(1, 1, bias=False)
    module.register_forward_hook(plain)
    module.register_load_state_dict_pre_hook(plain)
    hooks = [
        _torch.unwrap_hook(hook) for table in _torch.module_hook_tables(module) for hook in table.values()
    ]
    assert hooks == [plain, plain]
    assert list(map(id, _torch.own_parameters(module))) == [id(module.weight)]


def test_sparse_parts_are_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True)
    assert [part.tolist() for part in _torch.coo_parts(tensor)] == [[[1, 1]], [2.0, 3.0]]


@pytest.mark.filterwarnings("ignore:.*quantized")
def test_a_quantized_tensor_can_be_made_from_its_bytes():
    original = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 3, torch.quint8)
    scale, zero = torch.tensor(0.5), torch.tensor(3)
    made = _torch.make_quantized(
        _torch.storage_bytes(original), scale, zero, None, size=(4,), dtype=torch.quint8
    )
    assert made.dequantize().tolist() == [0, 1, 2, 3]


def test_containers_can_be_taken_apart_and_rebuilt():
    children, context, rebuild = _torch.take_apart({"a": (1, [2])})
    assert (children, context, rebuild([3])) == ([(1, [2])], ["a"], {"a": 3})
    assert _torch.take_apart("text") is None


def test_the_arguments_of_to_can_be_parsed():
    assert _torch.device_named_by_to("meta", torch.half) == torch.device("meta")
    assert _torch.device_named_by_to(dtype=torch.half) is None


def test_a_state_dict_keeps_its_versions():
    entries, versions = _torch.split_state_dict(nn.BatchNorm1d(1).state_dict())
    assert versions == {"": {"version": 2}}
    assert _torch.split_state_dict(_torch.join_state_dict(entries, versions))[1] == versions


def test_saved_tensors_can_be_inspected_and_replaced():
    x = leaf()
    hidden = x * 1
    assert _torch.view_base(hidden[:1]) is hidden and _torch.view_base(hidden) is hidden
    kept, spoilt = hidden.sin(), hidden.cos()
    (saved,), (other,) = _torch.saved_tensors(kept.grad_fn), _torch.saved_tensors(spoilt.grad_fn)
    assert saved.is_intact() and not saved.is_recomputed and torch.equal(saved.tensor, hidden)
    saved.register_hooks(torch.zeros_like, lambda tensor: tensor)
    hidden.detach().add_(1)
    assert (_torch.version(hidden), other.is_intact()) == (1, False)
    assert saved.tensor is None or isinstance(saved, _torch.saved._OpaqueSaved)
    kept.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_checkpoints_can_be_recognised():
    modern, old = (checkpoint(torch.sin, leaf(), use_reentrant=each).grad_fn for each in (False, True))
    assert [saved.is_recomputed for saved in _torch.saved_tensors(modern)] == [True]
    assert [_torch.is_reentrant_checkpoint(node) for node in (modern, old)] == [False, True]


def test_a_step_without_its_range_still_has_hooks_and_shows_in_a_profile():
    weight, seen = leaf(), []
    weight.grad, optimizer = torch.ones(2), torch.optim.SGD([weight], lr=1.0)
    optimizers.step(optimizer)
    with torch.profiler.profile() as profile:
        optimizers.step(optimizer)
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizers.step(optimizer)
    assert seen == [optimizer] * 4 and weight.tolist() == [-5, -5]


def test_a_gradient_may_be_read_while_another_thread_drops_it():
    script = """
        import sys, threading, torch
        from aiorpc import _torch

        leaf, is_over = torch.ones(1 << 16, requires_grad=True), threading.Event()

        def read():
            while not is_over.is_set():
                if (grad := leaf.grad) is not None:
                    assert grad.untyped_storage().nbytes() == leaf.nbytes
                del grad

        sys.setswitchinterval(1e-5)
        (reader := threading.Thread(target=read)).start()
        for _ in range(3000):
            leaf.grad = torch.ones(1 << 16)
            _torch.drop_gradient(leaf)
        is_over.set()
        reader.join()
        print(leaf.grad)
    """
    assert run_python(script).strip() == "None"
