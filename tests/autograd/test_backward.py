import asyncio
import dataclasses
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import aiorpc
from aiorpc import RRef
from tests.nn.models import batch, gradients_of, layer
from tests.support import LANES, PATIENCE, TOKEN, both_lanes, stat_reaches

pytestmark = both_lanes

same = torch.testing.assert_close


def leaf(seed=0):
    return batch(seed).requires_grad_()


def gradient(function, seed=0):
    """Of `function(leaf(seed)).sum()`, in one process."""
    tensor = leaf(seed)
    function(tensor).sum().backward()
    return tensor.grad


async def test_plain_backward_works_on_another_thread(workers):
    x = leaf()
    await asyncio.to_thread((await workers[0].call(torch.sin, x)).sum().backward)
    same(x.grad, gradient(torch.sin))


def test_plain_code_uses_plain_backward_and_grad(plain_workers):
    a, b, _ = plain_workers
    x, module = leaf(), a.remote(layer, 0)
    loss = b.call(torch.sum, module.remote("forward", x).by_value()).wait()
    same(torch.autograd.grad(loss, x, retain_graph=True)[0], gradient(layer(0)))
    assert set(module.call(gradients_of).wait().values()) == {None}
    loss.backward()
    same(x.grad, gradient(layer(0)))


async def test_plain_backward_on_the_loop_names_the_awaitable_form(workers):
    x = leaf()
    loss = (await workers[0].call(torch.sin, x)).sum()
    with pytest.raises(RuntimeError, match=r"await aiorpc\.backward"):
        loss.backward()
    await aiorpc.backward(loss)
    same(x.grad, gradient(torch.sin))


async def test_large_gradients_travel_too(workers):
    x = torch.randn(600, 600, requires_grad=True)
    await aiorpc.backward(await workers[1].call(torch.sum, workers[0].remote(torch.sin, x).by_value()))
    same(x.grad, x.cos())


@dataclasses.dataclass
class Bundle:
    items: list
    module: nn.Module


def use_bundle(bundle):
    return Bundle([{"y": bundle.module(bundle.items[0]["x"]) * bundle.items[1]}], None)


async def test_gradients_reach_tensors_parameters_and_modules_in_containers(workers):
    ours, theirs = (Bundle([{"x": leaf()}, nn.Parameter(batch(1))], layer(0)) for _ in range(2))
    await aiorpc.backward((await workers[0].call(use_bundle, ours)).items[0]["y"].sum())
    use_bundle(theirs).items[0]["y"].sum().backward()
    same(
        *([each.items[0]["x"].grad, each.items[1].grad, gradients_of(each.module)] for each in (ours, theirs))
    )


def each_squared(*tensors):
    return [tensor.square() for tensor in tensors]


async def test_unused_outputs_and_calls_leave_gradients_none(workers):
    x, y, z = leaf(0), leaf(1), leaf(2)
    used, later = await workers[0].call(each_squared, x, y)
    unused = await workers[1].call(torch.sin, z)
    await aiorpc.backward(used.sum())
    same([x.grad, y.grad, z.grad], [2 * x, None, None])
    await aiorpc.backward(later.sum())
    same([x.grad, y.grad], [2 * x, 2 * y])
    assert unused.requires_grad


async def test_a_second_pass_needs_retain_graph(workers):
    x = leaf()
    for output in (await workers[0].call(torch.sin, x), await workers[0].remote(torch.sin, x).to_here()):
        x.grad = None
        await aiorpc.backward(output, batch(1), retain_graph=True)
        await aiorpc.backward(output, batch(1))
        with pytest.raises(RuntimeError, match="retain_graph=True"):
            await aiorpc.backward(output, batch(1))
        same(x.grad, 2 * x.cos() * batch(1))


async def test_a_spent_ref_cannot_take_a_new_gradient(workers):
    ref = workers[0].remote(torch.sin, leaf())
    await aiorpc.backward(await workers[1].call(torch.sum, ref.by_value()))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        await aiorpc.backward(await workers[1].call(torch.sum, ref.by_value()))


async def test_grad_and_inputs_change_only_what_they_name(workers):
    x, y, module = leaf(0), leaf(1), workers[0].remote(layer, 0)
    loss = (await module.call("forward", x + y)).sum()
    expected = gradient(lambda tensor: layer(0)(tensor + batch(1)))
    with pytest.raises(RuntimeError, match="allow_unused"):
        await aiorpc.grad(loss, [x, leaf()], retain_graph=True)
    found = await aiorpc.grad(loss, [x, leaf()], retain_graph=True, materialize_grads=True)
    same(found, (expected, torch.zeros_like(x)))
    await aiorpc.backward(loss, inputs=[y])
    same([x.grad, y.grad], [None, expected])
    assert set((await module.call(gradients_of)).values()) == {None}


async def test_an_input_that_is_listed_twice_gets_its_gradient_once(workers):
    ours, theirs = leaf(), leaf()
    await aiorpc.backward((await workers[0].call(torch.sin, ours)).sum(), inputs=[ours, ours])
    theirs.sin().sum().backward(inputs=[theirs, theirs])
    same(ours.grad, theirs.grad)


@pytest.mark.parametrize("retains", [False, True])
async def test_an_input_that_is_no_leaf_gets_its_gradient_once(workers, retains):
    ours, theirs = leaf() + 1, leaf() + 1
    if retains:
        ours.retain_grad()
    for _ in range(2):
        await aiorpc.backward((await workers[0].call(torch.sin, ours)).sum(), inputs=[ours])
        theirs.sin().sum().backward(inputs=[theirs])
        same(ours.grad, theirs.grad)


def test_plain_grad_counts_what_a_leaf_gave_through_its_ref(plain_workers):
    x = leaf()
    ref = RRef(x)
    same(torch.autograd.grad(x.sin().sum(), x)[0], x.cos())
    remote = plain_workers[0].call(torch.sum, ref.by_value()).wait()
    same(torch.autograd.grad(remote, x, retain_graph=True, allow_unused=True)[0], torch.ones_like(x))
    loss = remote + x.sin().sum()
    same(torch.autograd.grad(loss, x, retain_graph=True)[0], 1 + x.cos())
    same(aiorpc.grad(loss, x, retain_graph=True).wait()[0], 1 + x.cos())
    loss.backward(inputs=[x], retain_graph=True)
    same(x.grad, 1 + x.cos())
    loss.backward()
    same(x.grad, 2 * (1 + x.cos()))


@pytest.mark.parametrize(
    "pack",
    [lambda t: t, lambda t: {"a": [t]}, lambda t: t[::2], aiorpc.borrow, lambda t: SimpleNamespace(a=t)],
    ids=["alone", "nested", "strided", "borrowed", "pickled"],
)
async def test_a_forward_mode_tangent_is_refused_and_not_dropped(workers, pack):
    x, kept = torch.ones(4), workers[0].remote(list)
    with forward_ad.dual_level():
        refused, plain = kept.call("append", pack(forward_ad.make_dual(x, x))), kept.call("append", pack(x))
    with pytest.raises(aiorpc.SerializationError, match="forward-mode"):
        await refused
    await plain
    assert await kept.call(len) == 1


async def test_a_tangent_in_a_keyword_argument_is_refused_and_a_plain_tensor_is_not(workers):
    x = torch.ones(2)
    with forward_ad.dual_level():
        refused = workers[0].call(torch.stack, tensors=[x, forward_ad.make_dual(x, x)])
        plain = workers[0].call(torch.sum, x)
    with pytest.raises(aiorpc.SerializationError, match="forward-mode"):
        await refused
    assert await plain == 2


async def test_a_tangent_on_a_streamed_item_is_refused(workers):
    def duals():
        with forward_ad.dual_level():
            yield forward_ad.make_dual(torch.ones(2), torch.ones(2))

    with pytest.raises(aiorpc.SerializationError, match="forward-mode"):
        await anext(workers[0].stream(duals))


async def test_sparse_gradients_stay_sparse(workers):
    rows = torch.tensor([1, 1, 3])
    ours, theirs = leaf(), leaf()
    outputs = [await each.call(nn.functional.embedding, rows, ours, sparse=True) for each in workers[:2]]
    await aiorpc.backward(sum(outputs).square().sum())
    (2 * nn.functional.embedding(rows, theirs, sparse=True)).square().sum().backward()
    assert ours.grad.is_sparse
    same(ours.grad.to_dense(), theirs.grad.to_dense())


async def test_a_sparse_input_gets_its_gradient(workers):
    ours, theirs = (torch.eye(6).to_sparse().requires_grad_() for _ in range(2))
    await aiorpc.backward((await workers[0].call(torch.sparse.mm, ours, batch(0))).sum())
    torch.sparse.mm(theirs, batch(0)).sum().backward()
    same(ours.grad.to_dense(), theirs.grad.to_dense())


def tripled_gradient(x):
    x.register_hook(lambda grad: 3 * grad)
    return x.sin()


async def test_hooks_fire_once_with_the_whole_gradient(workers):
    x, seen = leaf(), []
    hidden = x * 1
    outputs = [await worker.call(tripled_gradient, hidden) for worker in workers[:2]]
    hidden.register_hook(seen.append)
    outputs[0].register_hook(lambda grad: 2 * grad)
    outputs[1].retain_grad()
    await aiorpc.backward(sum(outputs).sum())
    same(seen, [9 * x.cos()])
    same([x.grad, outputs[1].grad], [9 * x.cos(), torch.ones_like(x)])


def changed_in_place(x):
    return x.mul_(2).relu_()


async def test_arguments_and_results_can_be_changed_in_place(workers):
    x = leaf()
    hidden = x * 1
    pending = workers[0].call(changed_in_place, hidden)
    hidden.mul_(5)
    await aiorpc.backward((await pending).sin_().sum() + hidden.sum())
    same(x.grad, gradient(lambda tensor: changed_in_place(tensor * 1).sin() + 5 * tensor))


def overwrites_what_it_saved(x):
    return x.exp().add_(1)


async def test_a_harmful_change_in_place_raises_as_it_does_locally(workers):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        await aiorpc.backward((await workers[0].call(overwrites_what_it_saved, leaf())).sum())


async def test_no_grad_records_nothing(workers):
    with torch.no_grad():
        pending = workers[0].call(torch.sin, leaf())
    with torch.inference_mode():
        inferred = workers[0].call(torch.sin, leaf())
    outputs = [
        await pending,
        await inferred,
        await workers[0].with_options(grad=False).call(torch.sin, leaf()),
    ]
    assert [output.requires_grad for output in outputs] == [False] * 3
    assert (await workers[0].stats())["graphs"] == 0
    with pytest.raises(RuntimeError, match="does not require gradients"):
        await aiorpc.backward(outputs[0].sum())


async def test_autocast_follows_the_call(workers):
    local, module, ours, theirs = layer(0), workers[0].remote(layer, 0), leaf(), leaf()
    with torch.autocast("cpu", torch.bfloat16):
        pending, expected = module.call("forward", ours), local(theirs)
    output = await pending
    assert output.dtype == torch.bfloat16
    await aiorpc.backward(output.float().square().sum())
    expected.float().square().sum().backward()
    same([ours.grad, await module.call(gradients_of)], [theirs.grad, gradients_of(local)], rtol=0, atol=0)


def checkpointed(module, x, reentrant):
    return checkpoint(module, x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
async def test_a_handler_can_checkpoint(workers, reentrant):
    local, module, ours, theirs = layer(0), workers[0].remote(layer, 0), leaf(), leaf()
    await aiorpc.backward((await module.call(checkpointed, ours, reentrant)).square().sum())
    local(theirs).square().sum().backward()
    same([ours.grad, await module.call(gradients_of)], [theirs.grad, gradients_of(local)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_can_contain_calls(plain_workers, reentrant):
    def region(x):
        return plain_workers[0].call(torch.sin, x.exp()).wait().square()

    for backward in (torch.Tensor.backward, lambda loss: aiorpc.backward(loss).wait()):
        x = leaf()
        backward(checkpointed(region, x, reentrant).sum())
        same(x.grad, gradient(lambda tensor: tensor.exp().sin().square()))


async def slowly_squared(x):
    first = x * 1
    await asyncio.sleep(0)
    return first * x, torch.is_grad_enabled()


async def test_training_and_inference_interleave_on_one_loop(workers):
    async def train(seed):
        x = leaf(seed)
        output, enabled = await workers[0].call(slowly_squared, x)
        await aiorpc.backward(output.sum())
        same([x.grad, enabled], [2 * x, True])

    async def infer(seed):
        output, enabled = await workers[0].with_options(grad=False).call(slowly_squared, leaf(seed))
        assert not output.requires_grad and not enabled

    await asyncio.gather(*(task(seed) for seed in range(10) for task in (train, infer)))


class Counted(nn.Module):
    passes = 0

    def forward(self, x):
        output = x.sin()
        output.register_hook(self.count)
        return output

    def count(self, _grad):
        self.passes += 1


@pytest.mark.parametrize("through_refs", [False, True])
async def test_fifty_residual_layers_run_fifty_remote_passes(workers, through_refs):
    module, x = workers[0].remote(Counted), leaf()
    ours, theirs = workers[1].remote(torch.clone, x) if through_refs else x, x
    for _ in range(50):
        if through_refs:
            ours = workers[1].remote(
                torch.add, ours.by_value(), module.remote("forward", ours.by_value()).by_value()
            )
        else:
            ours = ours + await module.call("forward", ours)
        theirs = theirs + theirs.sin()
    await aiorpc.backward((await ours.to_here() if through_refs else ours).sum())
    same(x.grad, torch.autograd.grad(theirs.sum(), x)[0])
    assert await module.call(getattr, "passes") == 50


def meets_in_backward(x, barrier):
    output = x.sin()
    output.register_hook(lambda grad: (barrier.wait(PATIENCE), grad)[1])
    return output * 1


def test_independent_branches_overlap(plain_workers):
    worker, x = plain_workers[0], leaf()
    barrier = worker.remote(threading.Barrier, 4).by_value()

    outputs = [worker.call(meets_in_backward, x, barrier).wait() for _ in range(2)]
    outputs += [worker.remote(meets_in_backward, x, barrier).to_here().wait() for _ in range(2)]
    sum(output.sum() for output in outputs).backward()
    same(x.grad, 4 * x.cos())


def test_a_threads_first_node_outranks_a_finish(plain_workers):
    worker, found = plain_workers[0], []
    module = worker.remote(layer, 0)
    thread = threading.Thread(target=lambda: found.append(module.call("forward", batch(0)).wait() * 2))
    thread.start()
    thread.join()
    assert found[0].grad_fn._sequence_nr() > 100


async def test_a_graph_is_freed_when_it_is_used_or_dropped(workers):
    worker = workers[0]
    used, dropped = await worker.call(torch.sin, leaf()), await worker.call(torch.sin, leaf())
    assert (await worker.stats())["graphs"] == 2
    await aiorpc.backward(used.sum())
    await stat_reaches(worker, "graphs", 1)
    del dropped
    await stat_reaches(worker, "graphs", 0)


async def test_a_graph_is_freed_when_its_caller_goes(workers):
    async with aiorpc.connect(workers[0].address, token=TOKEN, allow_code=True) as client:
        output = await client.call(torch.sin, leaf())
        assert (await workers[0].stats())["graphs"] == 1
    await stat_reaches(workers[0], "graphs", 0)
    with pytest.raises(aiorpc.Disconnected):
        await aiorpc.backward(output.sum())


def fails_in_backward(x):
    def fail(_grad):
        raise ValueError("no gradient today")

    output = x.sin()
    output.register_hook(fail)
    return output


async def test_an_error_in_backward_reaches_the_caller_and_leaves_no_deposit(workers):
    a, b, c = workers
    x = leaf()
    shared = a.remote(torch.exp, x)
    good, bad = await b.call(torch.sin, shared.by_value()), await c.call(fails_in_backward, shared.by_value())
    with pytest.raises(ValueError, match="no gradient today"):
        await aiorpc.backward((good + bad).sum(), retain_graph=True)
    await aiorpc.backward(good.sum())
    same(x.grad, gradient(lambda tensor: tensor.exp().sin()))


async def test_backward_needs_a_name_exposed_with_grad(lane):
    service = aiorpc.Service()
    service.expose(lambda x: x.sin(), name="open", grad=True)
    service.expose(lambda x: x.sin(), name="closed")
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address, lanes=LANES[lane]) as client:
        x = leaf()
        for output in (await client.call("closed", x), await client.remote("closed", x).to_here()):
            with pytest.raises(RuntimeError, match=r"'closed'.*grad=True"):
                await aiorpc.backward(output.sum() + x.sum())
        x.grad = None
        await aiorpc.backward((await client.call("open", x)).sum())
        same(x.grad, x.cos())


async def test_a_future_in_place_of_a_tensor_says_to_await_it(workers):
    pending = workers[0].call(torch.sum, leaf())
    with pytest.raises(TypeError, match="await it first"):
        aiorpc.backward(pending)
    await pending
