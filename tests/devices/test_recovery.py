import pytest
import torch
from torch import nn
from torch.nn import functional as F

from aiorpc.nn import Recovery, RemoteModule, split
from aiorpc.optim import DistributedOptimizer
from tests.nn.test_recovery import cut, same
from tests.nn.trainings import batches, copied, linear


def dropping(seed):
    return nn.Sequential(linear(seed), nn.Dropout(0.2))


def where(module):
    return {each.device for each in module.parameters()}


@pytest.mark.parametrize("has_spare", [False, True])
def test_a_part_and_a_module_are_rebuilt_on_their_device(plain_workers, device, second, has_spare):
    def trained(lose):
        model = split(nn.Sequential(dropping(0), dropping(1)), {"0": (plain_workers[0], device)}).wait()
        head = RemoteModule.create(plain_workers[0], dropping, (2,), device=device).wait()
        other = RemoteModule.create(plain_workers[1], nn.Identity).wait()
        own = torch.optim.Adam(model.parameters())
        ours = DistributedOptimizer.create(torch.optim.Adam, [head]).wait()

        def step(x):
            own.zero_grad(), ours.zero_grad()
            F.mse_loss(head(model(x)).wait().cpu(), x).backward()
            own.step(), ours.step()

        spares = [(plain_workers[2], second)] * has_spare
        with Recovery(model, head, other, own, ours, every=2, spares=spares) as recovery:
            for number, x in enumerate(batches(5)):
                recovery.step(step, x).wait()
                if number == 2:
                    lose()
        state = {name: value.cpu() for name, value in head.state_dict().wait().items()}
        return (copied(model.state_dict()), state), head.ref.call(where).wait(), head.ref.owner

    state, devices, owner = trained(lambda: cut(plain_workers[0]))
    assert devices == {second if owner == "worker2" else device}
    same(state, trained(bool)[0])
