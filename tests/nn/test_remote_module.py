import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import RemoteModule
from tests.nn.models import assert_same_gradients, assert_same_state, batch, layer


async def test_forward_and_backward_match_the_local_module(workers):
    local, remote = layer(3, outputs=2), await RemoteModule.create(workers[0], layer, (3,), {"outputs": 2})
    ours, theirs = batch(0).requires_grad_(), batch(0).requires_grad_()
    output = await workers[1].call(torch.square, remote.remote(input=ours).by_value())
    torch.testing.assert_close(output, local(theirs).square())
    await aiorpc.backward(output.sum())
    local(theirs).square().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    await assert_same_gradients(remote, local)


async def test_methods_keep_their_order_without_being_awaited(workers):
    local, remote = nn.BatchNorm1d(4), await RemoteModule.create(workers[0], nn.BatchNorm1d, (4,))
    outputs = []
    for module in (local, remote):
        module(batch(0))
        module.eval()
        module.to(torch.float64)
        outputs.append(module(batch(1).double()))
        module.train()
        module(batch(2).double())
    torch.testing.assert_close(await outputs[1], outputs[0])
    await assert_same_state(remote, local)


async def test_a_state_dict_is_torchs_own(workers):
    local, remote = nn.BatchNorm1d(4), await RemoteModule.create(workers[0], nn.BatchNorm1d, (4,))
    local(batch(0))
    assert await remote.load_state_dict(local.state_dict()) == ([], [])
    state = await remote.state_dict()
    assert (type(state), state._metadata) == (type(local.state_dict()), local.state_dict()._metadata)
    torch.testing.assert_close(state, local.state_dict())
    state["extra"] = state.pop("bias")
    with pytest.raises(RuntimeError, match="Missing key"):
        await remote.load_state_dict(state)
    keys = await remote.load_state_dict(state, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["bias"], ["extra"])


async def test_a_parameter_ref_is_the_parameter_itself(workers):
    local, remote = layer(0), await RemoteModule.create(workers[0], layer, (0,))
    named = await remote.named_parameters()
    assert [name for name, _ in named] == [name for name, _ in local.named_parameters()]
    there = await workers[1].call(torch.sum, named[0][1].by_value())
    await aiorpc.backward(there + (await remote.parameter("0.bias").to_here()).square().sum())
    (local[0].weight.sum() + local[0].bias.square().sum()).backward()
    await assert_same_gradients(remote, local)


class DeviceOfInputs(nn.Module):
    def forward(self, pair, *, named):
        return [tensor.device.type for tensor in (*pair, named)]


async def test_inputs_follow_the_module_to_its_device(workers):
    module = await RemoteModule.create(workers[0], DeviceOfInputs, device="meta")
    module.to(torch.float64)
    assert await module([batch(0), batch(1)], named=batch(2)) == ["meta"] * 3
    module.to("cpu")
    assert await module([batch(0)], named=batch(2)) == ["cpu"] * 2


async def test_an_exposed_class_needs_no_code():
    service = aiorpc.Service()
    service.expose(nn.Linear, methods=["forward"], grad=True)
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        module = await RemoteModule.create(client, "Linear", (4, 2))
        inputs = batch(0).requires_grad_()
        await aiorpc.backward((await module(inputs)).sum())
        assert inputs.grad.shape == (6, 4)
        with pytest.raises(aiorpc.Unauthorized, match="allow_code"):
            await module.state_dict()


async def test_a_failed_creation_fails_its_future(workers):
    with pytest.raises(TypeError, match="returned a list"):
        await RemoteModule.create(workers[0], list)
    with pytest.raises(TypeError, match="in_features"):
        await RemoteModule.create(workers[0], nn.Linear)
    with pytest.raises(RuntimeError, match="nonsense"):
        await RemoteModule.create(workers[0], nn.ReLU, device="nonsense")
    with pytest.raises(TypeError, match="tuple or a list"):
        RemoteModule.create(workers[0], nn.ReLU, batch(0))
    with pytest.raises(TypeError, match="wraps an RRef"):
        RemoteModule(nn.ReLU())
