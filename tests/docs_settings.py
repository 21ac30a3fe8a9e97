"""For each page, the programs around its fragments, in order. A fragment takes the place of `FRAGMENT`."""

import textwrap

_TRAINING = """
import asyncio, torch, aiorpc
from torch import nn
from torch.testing import assert_close
from aiorpc.nn import DataParallel, RemoteModule
from aiorpc.optim import DistributedOptimizer, GradScaler

local, criterion = nn.Linear(4, 1), nn.MSELoss()
loader = batches = [(torch.randn(6, 4), torch.randn(6, 1)) for _ in range(3)]
x, y = loader[0]
theirs = torch.optim.SGD(local.parameters(), lr=0.1)

def weights_gradient(module):
    return module.weight.grad

async def main():
    async with aiorpc.spawn(2) as workers:
        model = await {create}
        optimizer = await DistributedOptimizer.create(torch.optim.SGD, [model], lr=0.1)
{body}
aiorpc.run(main())
"""


def training(body, create="RemoteModule.create(workers[0], local)"):
    """`model` is a copy of `local` on a worker. They have the optimizers `optimizer` and `theirs`."""
    return _TRAINING.format(create=create, body=textwrap.indent(textwrap.dedent(body), " " * 8))


_LANGUAGE_MODEL = """
import os, torch, aiorpc
from transformers import AutoModelForCausalLM

name, folder, ids = "distilbert/distilgpt2", "saved", torch.arange(32).view(8, 4)
loader = [{"input_ids": ids, "labels": ids}]
"""

SETTINGS = {
    "README": [
        _LANGUAGE_MODEL
        + """
FRAGMENT
before, after = (AutoModelForCausalLM.from_pretrained(each)(**loader[0]).loss for each in (name, folder))
assert after < before
"""
    ],
    "calls": [
        training("""
        FRAGMENT
        outputs, trained = await asyncio.gather(evaluate([x, x]), asyncio.ensure_future(model(x)))
        assert [each.requires_grad for each in (*outputs, trained)] == [False, False, True]
        """)
    ],
    "data-parallel": [
        training(
            """
            FRAGMENT
            sum(criterion(local(x), y) for x, y in batches).backward()
            theirs.step()
            assert_close(await model.state_dict(), local.state_dict())
            """,
            "DataParallel.create(workers, local)",
        ),
        training("""
        class Trainer:
            def step(self, batch):
                torch.distributed.all_reduce(batch)
                return batch.item()

        batches = torch.tensor([[1.0], [2.0]])
        FRAGMENT
        assert losses == [3, 3]
        """),
    ],
    "debugging": [
        """
import types, warnings, pytest, torch, aiorpc

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return types.SimpleNamespace(loss=self.weight.sqrt() * batch)

warnings.simplefilter("ignore")
with aiorpc.spawn(1, env={"PYTHONWARNINGS": "ignore"}) as (worker,):
    model, batch = aiorpc.nn.split(Model(), {"": worker}).wait(), torch.zeros(())
    with pytest.raises(RuntimeError, match="SqrtBackward0"):
        FRAGMENT
"""
    ],
    "gradients": [
        training("""
        critic = model
        x.requires_grad_()
        FRAGMENT
        (local.weight.norm() - 1).square().backward()
        assert_close(await model.ref.call(weights_gradient), local.weight.grad)
        """),
        training("""
        class Cell(nn.Linear):
            def unroll(self, steps):
                yield from map(self, steps)

        cell, steps = workers[0].remote(Cell, 4, 1), [x.requires_grad_(), 2 * x]
        FRAGMENT
        assert len(losses) == 2 and x.grad.any() and (await cell.call(weights_gradient)).any()
        """),
        training("""
        FRAGMENT
        await aiorpc.backward(copy(x).sum())
        assert_close(await model.ref.call(weights_gradient), x.sum(0, keepdim=True))
        """),
    ],
    "groups": [
        """
import os, socket

with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="3", RANK="0")
children = []
for rank in "12":
    if not (pid := os.fork()):
        os.environ["RANK"], children = rank, []
        break
    children.append(pid)
FRAGMENT
assert not any(os.waitpid(each, 0)[1] for each in children)
"""
    ],
    "machines": [
        """
import atexit, re, socket, sys, os, time
from tests.support import ROOT, free_port
from aiorpc.cli import main

os.environ["AIORPC_TOKEN"] = "manual"
addresses = {f"node{number}:7070": f"127.0.0.1:{free_port()}" for number in (1, 2)}
for command in re.findall(r"^node.\\$ aiorpc (.*)", (ROOT / "docs/machines.md").read_text(), re.M):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        os.dup2(writer, 1)
        os._exit(main([addresses.get(word, word) for word in command.split()]))
    atexit.register(lambda pid=pid: os.kill(pid, 15) or os.waitpid(pid, 0))
    assert os.read(reader, 100).startswith(b"listening")
sys.argv += addresses.values()
FRAGMENT
assert all(each.grad.any() for each in model.parameters())
assert [each.stats().wait()["connections"] for each in workers] == [2, 2]  # Ours and its peer's.
"""
    ],
    "optimizer": [
        training("""
        FRAGMENT
        for x, y in loader:
            theirs.zero_grad()
            criterion(local(x), y).backward()
            nn.utils.clip_grad_norm_(local.parameters(), 1.0)
            theirs.step()
        assert_close(checkpoint, local.state_dict())
        """),
        training("""
        scaler, loss = GradScaler("cpu"), criterion(await model(x), y)
        FRAGMENT
        criterion(local(x), y).backward()
        nn.utils.clip_grad_norm_(local.parameters(), 1.0)
        theirs.step()
        assert_close(await model.state_dict(), local.state_dict())
        """),
    ],
    "production": [
        """
import numpy, torch, aiorpc

service, token = aiorpc.Service(), "manual"

@service.expose
def embed(text: str):
    return torch.tensor([len(text)])

with aiorpc.serve(service, token=token, open_inference=True) as server:
    address = server.address
    FRAGMENT
assert vector.tolist() == [5]
"""
    ],
    "recovery": [
        """
import copy, torch, aiorpc
from torch import nn

with aiorpc.spawn(2) as workers:
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    aiorpc.nn.split(model, {"0": workers[0], "1": workers[1]}).wait()
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        (loss := model(torch.ones(2)).square().sum()).backward()
        optimizer.step()
        return loss.item()

    step()
    checkpoint = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    expected = [step(), step()]
    FRAGMENT
    assert [step(), step()] == expected
"""
    ],
    "serving": [
        """
import torch, aiorpc

service, load_model = aiorpc.Service(), torch.nn.Identity
FRAGMENT
with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
    assert client.call("model", 1).wait() == 1
"""
    ],
    "splitting": [
        _LANGUAGE_MODEL
        + """
with aiorpc.spawn(2) as workers:
    FRAGMENT
    assert set(aiorpc.nn.placement(model).values()) == set(workers)
    assert model(ids).logits.dtype is torch.bfloat16
"""
    ],
    "trainers": [
        training("""
        FRAGMENT
        criterion(local(x), y).backward()
        theirs.step()
        assert_close(await model.state_dict(), local.state_dict())
        assert await model.ref.call(weights_gradient) is None
        """)
    ],
    "values": [
        """
import torch, aiorpc

service = aiorpc.Service()
service.expose(torch.sum)

async def main():
    async with aiorpc.serve(service) as server, aiorpc.connect(server.address) as client:
        x = torch.ones(1 << 20)
        FRAGMENT
        assert total == 1 << 20

aiorpc.run(main())
"""
    ],
}
