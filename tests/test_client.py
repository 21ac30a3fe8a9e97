import torch

from tests.support import both_lanes

pytestmark = both_lanes


async def test_a_call_returns_its_result(workers):
    assert torch.equal(await workers[0].call(torch.add, torch.ones(2), 1), torch.full((2,), 2.0))


def test_plain_code_waits_for_a_result(plain_workers):
    assert plain_workers[0].remote(list, "ab").to_here().wait() == ["a", "b"]
