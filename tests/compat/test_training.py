import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from aiorpc.compat import autograd, rpc
from aiorpc.compat.nn import RemoteModule
from aiorpc.compat.optim import DistributedOptimizer
from tests.compat.ranks import in_group, on_each_rank, start, until

watched = []


def layer(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(3, 3)


def weight_gradient(module, context):
    gradient = autograd.get_gradients(context)[module.local_value().weight]
    watched.append(weakref.ref(gradient))
    return gradient


def gradients_are_freed():
    gc.collect()
    return watched and all(each() is None for each in watched)


def backward_from_weight(module, context):
    autograd.backward(context, [module.local_value().weight.mul(2).sum()])


def square(rref):
    return rref.to_here() ** 2


@in_group
def test_gradients_cross_calls_only_inside_a_context():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    outside = rpc.rpc_sync("b", torch.mul, (x, 3))
    assert outside.requires_grad and outside.grad_fn is None
    with autograd.context() as context:
        tripled = rpc.remote("b", torch.mul, (x, 3))
        loss = rpc.rpc_async("c", square, (tripled,)).wait().sum()
        autograd.backward(context, [loss], retain_graph=True)
        autograd.backward(context, [loss])
        assert autograd.get_gradients(context)[x].tolist() == [36, 72]
    assert x.grad is None
    for ask in (autograd.get_gradients, lambda id: rpc.rpc_sync("b", autograd.get_gradients, (id,))):
        with pytest.raises(RuntimeError, match="no open autograd context"):
            ask(context)


@in_group
def test_gradients_flow_through_callbacks_and_refs_that_this_worker_owns():
    x = torch.tensor(2.0, requires_grad=True)
    with autograd.context() as context:
        chained = rpc.rpc_async("b", torch.mul, (x, 3)).then(
            lambda done: rpc.rpc_sync("c", torch.mul, (done.value(), 5))
        )
        own = rpc.remote("a", torch.mul, (x, 7)).local_value()
        lent = rpc.rpc_sync("b", square, (rpc.RRef(x * 10),))
        autograd.backward(context, [chained.wait() + own + lent])
        assert autograd.get_gradients(context)[x] == 15 + 7 + 400


@in_group
def test_a_ref_can_be_the_root_of_a_pass():
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        total = rpc.remote("b", torch.sum, (x,))
        total.backward(context)
        assert autograd.get_gradients(context)[x].tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="needs dist_autograd_ctx_id"):
            total.backward()
    rpc.RRef(x.sum() * 2).backward()
    assert x.grad.tolist() == [2, 2]


@in_group
def test_a_pass_that_a_handler_starts_keeps_its_gradients_until_the_context_ends():
    module = rpc.remote("b", layer, (0,))
    with autograd.context() as context:
        rpc.rpc_sync("b", backward_from_weight, (module, context))
        assert rpc.rpc_sync("b", weight_gradient, (module, context)).eq(2).all()
    until(lambda: rpc.rpc_sync("b", gradients_are_freed))


@in_group
def test_misuse_of_a_context_is_refused():
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        for roots, text in [
            ([], "at least one"),
            ([x * 2], "not a scalar"),
            ([torch.ones(1)], "not computed"),
        ]:
            with pytest.raises(RuntimeError, match=text):
                autograd.backward(context, roots)
        doubled = x * 2
        doubled.register_hook(lambda _: {}["absent"])
        with pytest.raises(RuntimeError, match="KeyError"):
            autograd.backward(context, [doubled.sum()])
        with pytest.raises(TypeError, match="list of tensors"):
            autograd.backward(context, x.sum())
        with pytest.raises(RuntimeError, match="already inside"), autograd.context():
            pass


@in_group
def test_training_across_workers_matches_training_in_one_process():
    local = [layer(seed) for seed in range(3)]
    first, second, last = RemoteModule("b/cpu", layer, (0,)), RemoteModule("rank:2", layer, (1,)), layer(2)
    refs = [*first.remote_parameters(), *second.remote_parameters(), *map(rpc.RRef, last.parameters())]
    optimizer = DistributedOptimizer(torch.optim.Adam, refs, lr=0.1)
    expected = torch.optim.Adam(parameters := [p for each in local for p in each.parameters()], lr=0.1)
    for x in torch.randn(3, 4, 3):
        with autograd.context() as context:
            autograd.backward(context, [last(second.forward_async(first(x)).wait()).square().sum()])
            optimizer.step(context)
        expected.zero_grad()
        torch.nn.Sequential(*local)(x).square().sum().backward()
        expected.step()
    torch.testing.assert_close([ref.to_here() for ref in refs], parameters)
    assert last.weight.grad is None
    with pytest.raises(RuntimeError, match="no open autograd context"):
        optimizer.step(context)
    with pytest.raises(ValueError, match="learning rate"):
        DistributedOptimizer(torch.optim.SGD, refs, lr=-1)


@in_group
def test_a_remote_module_is_a_handle_that_travels():
    module, x = RemoteModule("b", torch.nn.Dropout, kwargs={"p": 1.0}), torch.ones(2)
    assert rpc.rpc_sync("c", lambda handle: handle(x), (module,)).tolist() == [0, 0]
    assert module.eval() is module
    assert RemoteModule.init_from_module_rref("b/cpu", module.get_module_rref())(x).tolist() == [1, 1]
    with pytest.raises(ValueError, match="remote_parameters"):
        module.parameters()
    with pytest.raises(RuntimeError, match="cannot be pickled"):
        torch.save(module, io.BytesIO())
    with pytest.raises(ValueError, match=r"torch\.nn\.Module"):
        RemoteModule("b", list)(x)
    for place, error in [
        ("/cpu", ValueError),
        ("b/cpu/1", ValueError),
        ("b/", RuntimeError),
        ("d", RuntimeError),
    ]:
        with pytest.raises(error):
            RemoteModule(place, layer)


@on_each_rank(2)
def test_data_parallel_averages_the_gradients_of_a_context(rank, url):
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)
    start(rank, url, 2)
    head = layer(1)
    reference, replicated = copy.deepcopy(head), DistributedDataParallel(head)
    watched.append(replicated)  # torch can deadlock if it frees a Gloo group just after a collective.
    batches = torch.arange(12.0).view(2, 2, 3)
    with autograd.context() as context:
        hidden = RemoteModule(f"rank:{1 - rank}", layer, (0,))(batches[rank])
        autograd.backward(context, [replicated(hidden).sum()])
        found = autograd.get_gradients(context)[head.weight]
    (reference(layer(0)(batches)).sum() / 2).backward()
    torch.testing.assert_close(found, reference.weight.grad)
    rpc.shutdown()


class ReturnsRef(torch.nn.Linear):
    def forward(self, x):
        return rpc.RRef(super().forward(x))


@on_each_rank(2)
def test_data_parallel_finds_the_used_parameters_inside_a_ref(rank, url):
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)
    start(rank, url, 2)
    replicated = DistributedDataParallel(ReturnsRef(1, 1), find_unused_parameters=True)
    watched.append(replicated)
    replicated(torch.tensor([2.0 * rank])).local_value().sum().backward()
    assert replicated.module.weight.grad.item() == 1
    rpc.shutdown()


@in_group
def test_a_backward_pass_does_not_take_on_its_callers_modes():
    x, weight = torch.rand(8, 8), torch.rand(8, 8, requires_grad=True)
    (expected,) = torch.autograd.grad((x @ weight).square().sum(), weight)
    with autograd.context() as context:
        loss = (x @ weight).square().sum()
        with torch.inference_mode(), torch.autocast("cpu"):
            autograd.backward(context, [loss])
            assert torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
        found = autograd.get_gradients(context)[weight]
    assert torch.equal(found, expected) and not found.is_inference()


def hook_accumulator(module):
    weight, seen = module.local_value().weight, []
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda grads: (grads[0] * 2,))
    node.register_hook(lambda *_: seen.append(autograd.get_gradients(*context_of_step)[weight].clone()))
    module.local_value().hooked = node, seen


context_of_step = []


def seen_by_hook(module):
    return module.local_value().hooked[1]


def note_context(context):
    context_of_step[:] = [context]


@in_group
def test_hooks_on_an_accumulator_node_run_in_a_context():
    module = rpc.remote("b", layer, (0,))
    rpc.rpc_sync("b", hook_accumulator, (module,))
    with autograd.context() as context:
        rpc.rpc_sync("b", note_context, (context,))
        autograd.backward(context, [module.rpc_sync().forward(torch.ones(3)).sum()])
        (seen,) = rpc.rpc_sync("b", seen_by_hook, (module,))
    assert seen.tolist() == [[2] * 3] * 3


def optimizer_for(modules):
    parameters = [each for module in modules for each in module.remote_parameters()]
    return DistributedOptimizer(torch.optim.SGD, parameters, lr=0.01)


def train_shared(modules, optimizer):
    optimizer = optimizer or optimizer_for(modules)
    for _ in range(30):
        with autograd.context() as context:
            hidden = modules[0](torch.ones(3, requires_grad=True))
            # The gradient of the last bias is 1, whatever the other trainer has done.
            autograd.backward(context, [modules[1](hidden.tanh()).sum()])
            optimizer.step(context)


@in_group
def test_two_trainers_share_the_modules_of_a_parameter_server():
    for server, trainers, has_one_optimizer in ("a", "bc", False), ("b", "cc", True), ("c", "ab", True):
        modules = [RemoteModule(f"{server}/cpu", layer, (seed,)) for seed in range(2)]
        before = modules[1].get_module_rref().to_here().bias.detach().clone()
        optimizer = optimizer_for(modules) if has_one_optimizer else None
        for trainer in [rpc.rpc_async(name, train_shared, (modules, optimizer)) for name in trainers]:
            trainer.wait()
        torch.testing.assert_close(modules[1].get_module_rref().to_here().bias, before - 60 * 0.01)


def slope(module, x):
    return torch.func.grad(lambda x: module.local_value()(x).sum())(x)


@in_group
def test_a_lone_trainers_handlers_may_use_function_transforms():
    module = RemoteModule("b/cpu", layer, (0,))
    optimizer = optimizer_for([module])
    with autograd.context() as context:
        found = rpc.rpc_sync("b", slope, (module.get_module_rref(), torch.ones(3)))
        optimizer.step(context)
    torch.testing.assert_close(found, layer(0).weight.sum(0))
