import pytest
import torch

import aiorpc
from tests.devices import standin
from tests.support import TOKEN


@pytest.fixture
def device(pytestconfig):
    return torch.device(pytestconfig.getoption("device"), 0)


@pytest.fixture
def second(device):
    """The first again, on a machine that has only one."""
    return torch.device(device.type, min(1, torch.accelerator.device_count() - 1))


@pytest.fixture
def counters(device):
    if device.type != "sim":
        pytest.skip("only the stand-in counts its copies")
    return standin.load()


@pytest.fixture
async def mapped(workers, device, second):
    """A client of the first worker, on which tensors of `device` arrive on `second`."""
    options = {"token": TOKEN, "allow_code": True, "device_map": {device: second}}
    async with aiorpc.connect(workers[0].address, **options) as client:
        yield client


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    return device
