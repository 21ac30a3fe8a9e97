"""What only a real GPU has: its own kernels, its memory, and its failures."""

import asyncio
import copy
import gc

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import RemoteModule, split
from aiorpc.optim import DistributedOptimizer, GradScaler
from tests.devices.test_values import echo
from tests.nn.models import batch, gradients_of, layer, stack
from tests.support import eventually, run_python

pytestmark = pytest.mark.usefixtures("cuda")
same = torch.testing.assert_close


@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.nested.nested_tensor([x[:2], x[2:]]),
        lambda x: torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged),
    ],
    ids=["coo", "csr", "float8", "conjugate", "channels_last", "quantized", "nested", "jagged"],
)
async def test_every_form_of_tensor_travels(workers, mapped, device, make):
    def parts(tensor):
        return tensor.unbind() if tensor.is_nested else tensor

    sent = make(batch(0).to(device))
    same(parts(await mapped.call(echo, sent)), parts(sent), rtol=0, atol=0)
    same(parts(await workers[0].call(echo, sent)), parts(sent.cpu()), rtol=0, atol=0)


async def test_a_recurrent_layer_with_flattened_weights_trains(mapped, device):
    local, x = nn.LSTM(4, 4, 2).to(device), batch(0).to(device)
    remote = await RemoteModule.create(mapped, local)
    await aiorpc.backward((await remote(x))[0].sum())
    local(x)[0].sum().backward()
    same(await remote.ref.call(gradients_of), gradients_of(local))
    same(await remote.state_dict(), local.state_dict(), check_device=False)


@pytest.mark.parametrize("settings", [{}, {"fused": True}, {"capturable": True}], ids=str)
async def test_mixed_precision_skips_overflows_and_resumes_from_a_checkpoint(workers, device, settings):
    async def start(worker):
        remote = await RemoteModule.create(worker, stack, device=device)
        return remote, await DistributedOptimizer.create(torch.optim.AdamW, [remote], lr=0.01, **settings)

    local, (remote, ours) = stack().to(device), await start(workers[0])
    theirs = torch.optim.AdamW(local.parameters(), lr=0.01, **settings)
    our_scaler, their_scaler = GradScaler(init_scale=2.0**22), torch.amp.GradScaler(init_scale=2.0**22)
    for step in range(16):
        if step == 12:
            weights, state = await remote.state_dict(), await ours.state_dict()
            remote, ours = await start(workers[1])
            await remote.load_state_dict(weights)
            await ours.load_state_dict(state)
        ours.zero_grad(), theirs.zero_grad()
        with torch.autocast("cuda", torch.float16):
            pending, expected = remote(batch(step)), local(batch(step).to(device))
        await aiorpc.backward(our_scaler.scale((await pending).to(device).float().square().mean()))
        their_scaler.scale(expected.float().square().mean()).backward()
        await our_scaler.step(ours)
        their_scaler.step(theirs)
        our_scaler.update(), their_scaler.update()
    assert 2.0**12 < our_scaler.get_scale() == their_scaler.get_scale() < 2.0**22
    same(await remote.state_dict(), local.state_dict(), check_device=False)


async def test_a_compiled_module_trains(workers, device):
    remote = await RemoteModule.create(workers[2], lambda: torch.compile(layer(0).to(device)), device=device)
    local = layer(0)
    await aiorpc.backward((await remote(batch(0))).square().sum())
    local(batch(0)).square().sum().backward()
    found = await remote.ref.call(gradients_of)
    same(list(found.values()), list(gradients_of(local).values()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
async def test_a_split_transformer_trains_and_generates(workers, device, autocast):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    local, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(1, 64, (2, 8), device=device)
    placement = {"transformer.h.0": (workers[0], device), "transformer.h.1": (workers[1], device)}
    model = await split(copy.deepcopy(local.to(device)), placement)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        ours, theirs = (each(ids, labels=ids).loss for each in (model, local))
    ours.backward(), theirs.backward()
    same(ours, theirs)
    same(model.lm_head.weight.grad, local.lm_head.weight.grad)
    same(*(each.generate(ids, max_new_tokens=4, do_sample=False) for each in (model, local)))


def allocated():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


async def test_calls_refs_and_graphs_give_their_memory_back(mapped, device):
    async def use():
        x = torch.ones(1 << 20, device=device, requires_grad=True)
        ref = mapped.remote(torch.exp, x)
        await mapped.call(torch.exp, x)
        await aiorpc.backward((await mapped.call(torch.sin, ref.by_value())).sum())

    async def is_as_before():
        return allocated() <= here and await mapped.call(allocated) <= there

    here, there = allocated(), await mapped.call(allocated)
    await use()
    await eventually(is_as_before)


async def test_a_full_gpu_fails_only_the_call(device):
    async with aiorpc.spawn(1, device_map={device: device}) as (worker,):
        share = (64 << 20) / torch.cuda.get_device_properties(device).total_memory
        await worker.call(torch.cuda.set_per_process_memory_fraction, share)
        with pytest.raises(torch.OutOfMemoryError):
            await worker.call(torch.ones, 1 << 25, device=device)
        with pytest.raises(aiorpc.SerializationError, match="OutOfMemoryError"):
            await worker.call(len, torch.ones(1 << 25, device=device))
        assert await worker.call(len, torch.ones(1 << 20, device=device)) == 1 << 20


@pytest.mark.parametrize("on_the_loop", [False, True])
async def test_a_kernel_that_fails_after_its_handler_returned_fails_the_call(device, on_the_loop):
    def out_of_range():
        table, index = torch.ones(4, device=device), torch.tensor([9], device=device)
        return table[index]

    async def out_of_range_on_the_loop():
        return out_of_range()

    async with aiorpc.spawn(1) as (worker,):
        with pytest.raises(Exception, match="device-side assert"):
            await asyncio.wait_for(worker.call(out_of_range_on_the_loop if on_the_loop else out_of_range), 60)
        with pytest.raises(aiorpc.Disconnected, match="device is broken"):
            await worker.call(abs, -1)


async def test_a_profile_has_the_operators_of_a_handler(mapped, device):
    async with aiorpc.profile(operators=True) as profile:
        await mapped.call(torch.relu, torch.ones(4, device=device))
    (event,) = profile.events()
    assert "aten::relu" in [each.name for each in event.operators]


def test_training_on_the_cpu_leaves_the_gpu_alone():
    script = """
        import torch, aiorpc
        from torch.utils.checkpoint import checkpoint
        from aiorpc.nn import RemoteModule
        from aiorpc.optim import DistributedOptimizer

        def has_context():
            return torch.cuda.is_initialized() or torch._C._cuda_hasPrimaryContext(0)

        with aiorpc.spawn(1) as (worker,), aiorpc.profile(operators=True):
            model = RemoteModule.create(worker, torch.nn.Linear, (300, 300)).wait()
            optimizer = DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1).wait()
            x = torch.ones(300, 300, requires_grad=True)
            checkpoint(lambda x: model(x).wait().sin(), x, use_reentrant=False).sum().backward()
            aiorpc.backward(model(x).wait().sum()).wait()
            optimizer.step().wait()
            print(has_context(), worker.call(has_context).wait())
    """
    assert run_python(script) == "False False\n"
