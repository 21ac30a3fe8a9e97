"""The methods of kept objects follow the script's variables, as its functions do."""

import gc
import weakref

import pytest
import torch

import aiorpc
from aiorpc.nn import RemoteModule

SCRIPT = """
    factor, leaf = 1.0, torch.ones(2, requires_grad=True)
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full((2,), 3.0))
        def forward(self, x): return helper(x) * self.weight
    def helper(x): return x * factor * leaf
    def closure_of(weight): return lambda x: helper(x) * weight
    class Holder:
        def keep(self, function): self.function = function
        def __call__(self, x): return self.function(x)
"""


def given_later(run, worker):
    (holder := worker.remote(run.Holder)).call("keep", run.closure_of(3))
    return holder


async def from_a_handler(run, worker):
    return await worker.call(run("f = lambda: aiorpc.RRef(Scaled())").f)


MAKERS = {
    "class": lambda run, worker: worker.remote(run.Scaled),
    "factory": lambda run, worker: worker.remote(run("f = lambda: torch.nn.Sequential(Scaled())").f),
    "closure": lambda run, worker: worker.remote(run.closure_of, 3),
    "method's result": lambda run, worker: worker.remote(run.Scaled).remote("eval"),
    "given later": given_later,
    "from a handler": from_a_handler,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
async def test_a_method_sees_changed_globals_and_their_gradients_come_home(run, worker, make):
    made = make(run(SCRIPT), worker)
    ref = made if isinstance(made, aiorpc.RRef) else await made
    for factor in (1, 2):
        run.factor, run.leaf.grad = factor, None
        output = await ref.call("__call__", torch.ones(2))
        await aiorpc.backward(output.sum())
        assert (output.tolist(), run.leaf.grad.tolist()) == ([3 * factor**2] * 2, [3 * factor] * 2)
        run.leaf.data *= 2


async def test_so_does_a_method_that_other_code_calls(run, workers):
    ref = workers[0].remote(run(SCRIPT).Scaled)
    run("def use(ref): return ref.call('forward', torch.ones(2)).wait().tolist()")
    for run.factor, user in enumerate([*workers[:2]] * 2):
        assert await user.with_options(grad=False).call(run.use, ref) == [3 * run.factor] * 2


async def test_a_patched_or_deleted_method_is_followed(run, worker):
    ref = worker.remote(run("class A:\n def f(self): return 1\nclass B(A): pass").B)
    results = []
    for change in ("", "", "B.f = lambda self: 2", "del B.f", "A.f = lambda self: 3"):
        run(change)
        results.append(await ref.call("f"))
    assert results == [1, 1, 2, 1, 3]


async def test_a_leaf_in_a_kept_closure_gets_its_gradient_and_is_not_kept_alive(run, worker):
    weight = torch.ones(2, requires_grad=True)
    await (holder := worker.remote(run(SCRIPT).Holder)).call("keep", run.closure_of(weight))
    await aiorpc.backward((await holder.call("__call__", 5.0)).sum())
    assert weight.grad.tolist() == [5, 5]
    watch = weakref.ref(weight)
    del weight
    gc.collect()
    assert watch() is None


async def test_a_remote_module_trains_the_parameters_that_it_took_from_a_global(run, worker):
    run("""
        body = torch.nn.Linear(1, 1)
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body = body
            def forward(self, x): return self.body(x)
    """)
    module = await RemoteModule.create(worker, run.Model)
    await aiorpc.backward(await module(torch.ones(1)))
    assert await module.ref.call(lambda model: model.body.bias.grad) == 1
    assert run.body.bias.grad is None


async def test_a_variable_that_can_no_longer_be_sent_is_named(run, worker):
    ref = worker.remote(run(SCRIPT).Scaled)
    run("factor = threading.Lock()")
    with pytest.raises(aiorpc.SerializationError, match="global factor"):
        await ref.call("forward", 1)


async def test_a_copy_on_another_worker_follows_the_script_too(run, workers):
    ref = workers[0].remote(run(SCRIPT).Scaled)
    copy = workers[1].remote(run("f = lambda it: it").f, ref.by_value())
    for run.factor in (1, 2):
        output = await workers[2].call(run("f = lambda it: it(1)").f, ref.by_value())
        assert output.tolist() == (await copy.call("forward", 1)).tolist() == [3 * run.factor] * 2
        assert (await aiorpc.grad(output.sum(), run.leaf))[0].tolist() == [3 * run.factor] * 2
    for each in workers[1:]:
        await each.call(gc.collect)  # The fetches brought the owner's copy of the class, which is a cycle.


@pytest.mark.filterwarnings("ignore:the .* hook")
async def test_hooks_that_come_and_go_at_home_are_followed(run, worker):
    run("""
        net, factor = torch.nn.Linear(1, 1), 2
        def step():
            net.zero_grad(); (output := net(torch.ones(1))).backward()
            return output.item(), net.bias.grad.item()
    """)
    for change in (
        "",
        "handle = net.register_forward_hook(lambda module, args, output: output * factor)",
        "factor = 3",
        "handle.remove()",
        "handle = net.bias.register_hook(lambda grad: grad * 5)",
        "handle.remove()",
    ):
        assert await worker.call(run(change).step) == run.step(), change


async def test_a_ref_does_not_keep_each_lambda_that_its_methods_are_given(run, worker):
    ref, given = worker.remote(list, [1]), []
    run("def make(): return lambda n: -n")
    for _ in range(5):
        given.append(weakref.ref(key := run.make()))
        await ref.call("sort", key=key)
    gc.collect()
    assert [each() for each in given[1:-1]] == [None] * 3
